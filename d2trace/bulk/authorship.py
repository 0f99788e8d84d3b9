"""Tells the results files that d2trace wrote, which it may replace, from anyone else's.

JSON has no comments, and readers of COCO results take no further entry. So a file is known by its
exact form: its keys, their order, its spacing, and numbers that a float32 holds.
"""

import csv
import json
import re
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.errors import InputError

_LONGEST_LINE = 2**30
_RECORD = re.compile(
    r"file( frame time)? height width detections( semantic)?( segments)?( image_extras)?"
)
_DETECTION = re.compile(
    r"class class_name( category_id)? score (rotated_)?box"
    r"( mask)?( keypoints)?( features)?( densepose)?( extras)?"
)
_RESULT = re.compile(r"image_id category_id bbox score( segmentation)?( keypoints)?")
_CSV_HEADER = re.compile(
    r"\ufefffile,(frame,time,)?class,class_name,score,"
    r"(x0,y0,x1,y1|x,y,width,height,degrees)(,mask_area)?\r\n"
)
_DATA_SET_LINE = re.compile(
    rb'(\{"id": \d+, ("image_id": .*"score": \d\.?\d*(e-\d+)?.*|"(file_)?name": .*)\},?'
    rb'|\], "(images|categories)": \[|\]\}|)\n'
)
_JOURNAL = {"run": ["id", "settings"], "done": ["file", "stamp", "text"]}


def require_results(path: Path, wrote: Callable[..., bool]) -> None:
    if path.exists() and not (path.is_file() and wrote(path)):
        raise _refusal(path)


def require_unfinished_run(partial: Path, journal: Path, wrote: Callable[..., bool]) -> None:
    if journal.exists() and not _is_journal(journal):
        raise _refusal(journal)
    if partial.exists():
        is_vouched_for = journal.exists() and journal.stat().st_size > 0
        if not (partial.is_file() and (is_vouched_for or wrote(partial, cut=True))):
            raise _refusal(partial)


def _refusal(path: Path) -> InputError:
    return InputError(
        f"{path} would be replaced, and d2trace did not write it\n"
        "  Choose another name for the results, or move that file away."
    )


def has_csv_form(path: Path) -> bool:
    """A spreadsheet that saves the file again shortens its numbers."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        if not _CSV_HEADER.fullmatch(header := file.readline(200)):
            return not header
        columns = header.split(",")
        try:
            return all(
                len(row) == len(columns) and _are_float32(float(row[columns.index("score")]), [])
                for row in csv.reader(file)
            )
        except (ValueError, csv.Error):
            return False


def has_data_set_form(path: Path, start: str, cut: bool) -> bool:
    """A labelling tool that saves the file again lays it out in its own way."""
    with path.open("rb") as file:
        if file.readline(len(start)) not in (start.encode(), b""):
            return False
        lines = iter(lambda: file.readline(_LONGEST_LINE), b"")
        return cut or all(_DATA_SET_LINE.fullmatch(line) for line in lines)


def has_json_form(path: Path, as_list: bool, cut: bool = False) -> bool:
    """Whether every line is just as d2trace writes it. If `cut`, the last may be unfinished."""
    start, is_entry = (b'{"image_id": ', _is_result) if as_list else (b'{"file": ', _is_record)
    with path.open("rb") as file:
        if as_list and file.readline(3) not in (b"[\n", b""):
            return False
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b"")):
            if as_list and line in (b"\n", b"]\n"):
                continue
            text = line.removesuffix(b"\n").removesuffix(b"," if as_list else b"")
            try:
                entry = json.loads(text)
            except (ValueError, RecursionError):
                follows_ours = as_list or number > 0
                is_last = not line.endswith(b"\n")
                return cut and follows_ours and is_last and start.startswith(text[: len(start)])
            if not (is_entry(entry) and json.dumps(entry).encode() == text):
                return False
    return True


def _is_record(entry: Any) -> bool:
    if isinstance(entry, dict) and list(entry) == ["file", "error"]:
        return str(entry["file"]) in str(entry["error"])
    return (
        _has_keys(entry, _RECORD)
        and isinstance(entry["detections"], list)
        and all(
            _has_keys(found, _DETECTION)
            and _are_float32(found["score"], found.get("box", found.get("rotated_box")))
            for found in entry["detections"]
        )
    )


def _is_result(entry: Any) -> bool:
    return _has_keys(entry, _RESULT) and _are_float32(entry["score"], entry["bbox"])


def _has_keys(entry: Any, keys: re.Pattern[str]) -> bool:
    return isinstance(entry, dict) and keys.fullmatch(" ".join(entry)) is not None


def _are_float32(score: Any, box: Any) -> bool:
    """A model's numbers are. Those that someone typed or rounded are hardly ever."""
    return isinstance(box, list) and all(
        type(number) is float and float(np.float32(number)) == number for number in (score, *box)
    )


def _is_journal(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size == 1:  # SQLite takes one byte for an empty file.
        return False
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            columns = "SELECT name FROM pragma_table_info(?)"
            return all(
                [name for (name,) in database.execute(columns, table)] == _JOURNAL.get(table[0])
                for table in tables.fetchall()
            )
    except sqlite3.OperationalError:  # Such as a lock, held by another run.
        raise
    except sqlite3.DatabaseError:
        return False
