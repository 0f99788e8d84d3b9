#!/usr/bin/env python
"""Exports and verifies many models, and writes the zoo's result into docs/support.md.

    python tools/zoo_report.py zoo        every detection config of the installed model zoo
    python tools/zoo_report.py families   a small model of each family, in every format

Results are kept in --results, so a sweep that was stopped goes on where it left off.
"""

import argparse
import gc
import hashlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib import import_module
from pathlib import Path
from typing import Any

from tqdm import tqdm

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

import d2trace  # noqa: E402
from d2trace.formats import uncompiled_formats  # noqa: E402
from d2trace.models.zoo import detection_configs  # noqa: E402

FORMATS = uncompiled_formats()
_RESIZE = "dataloader.test.mapper.augmentations.0"
_SMALL = {
    ".yaml": ["INPUT.MIN_SIZE_TEST", "128", "INPUT.MAX_SIZE_TEST", "192"]
    + ["MODEL.RPN.POST_NMS_TOPK_TEST", "20", "TEST.DETECTIONS_PER_IMAGE", "5"],
    ".py": [f"{_RESIZE}.short_edge_length=128", f"{_RESIZE}.max_size=192"],
}
_FEW_BOXES = [
    "model.proposal_generator.post_nms_topk=[20,20]",
    "model.roi_heads.box_predictor.test_topk_per_image=5",
]


def identity(model: Any, format: str) -> str:
    """Equal for configs that differ only in what no module keeps, such as their schedule."""
    settings = [
        (type(module), name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if not name.startswith(("_", "d2trace_")) and not callable(value)
    ]
    info = model.d2trace_info
    facts = [settings, str(model), info.rule, info.source["state_sha256"], format]
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(facts)).encode()).hexdigest()


def read_rows(results: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, re.findall(r"^\{.*\}$", results.read_text(), re.MULTILINE)))


def attempt(sweep: str, name: str, format: str, results: Path) -> dict[str, Any]:
    gc.set_threshold(100_000)  # as `d2trace trace` does
    row: dict[str, Any] = {"sweep": sweep, "name": name, "format": format}
    try:
        if sweep == "zoo":
            two_stage = name.endswith(".py") and not re.search("fcos|retinanet", name)
            overrides = _SMALL[Path(name).suffix] + _FEW_BOXES * two_stage
            model = d2trace.build_model(name, overrides=overrides, random_weights=True)
        else:
            model = import_module("tests.families").build(name)
        row["model"] = identity(model, format)
        for twin in read_rows(results):
            if twin.get("model") == row["model"] and "error" not in twin:
                return {**twin, **row, "same_as": twin.get("same_as", twin["name"])}
        with tempfile.TemporaryDirectory() as folder:
            report = d2trace.export(model, folder, format=format).verification or {}
        return {**row, "detections": report["detections"], "notes": report["notes"]}
    except Exception as error:  # a sweep lists every gap, whatever its kind
        return {**row, "error": " ".join(str(error).split())[:300] or type(error).__name__}


def in_words(rows: list[dict[str, Any]], wanted: int) -> str:
    """A count, and a line for each failure."""
    failed = [row for row in rows if "error" in row]
    rest = f" The other {wanted - len(rows)} were not run." * (len(rows) < wanted)
    lines = [f"{len(rows) - len(failed)} of the {wanted} verify.{rest}"]
    return "\n".join(lines + [f"- {r['name']}, {r['format']}: {r['error']}" for r in failed])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sweep", choices=("zoo", "families"))
    parser.add_argument("--only", default="", metavar="REGEX", help='matched on "name format"')
    parser.add_argument("--results", type=Path, default=ROOT / "out" / "sweeps.jsonl")
    parser.add_argument("--doc", type=Path, default=ROOT / "docs" / "support.md")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    if args.sweep == "zoo":
        wanted = [(name, "graphmodule") for name in detection_configs()]
    else:
        families = import_module("tests.families")
        wanted = [(n, f) for n in families.FAMILIES if families.is_available(n) for f in FORMATS]
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()

    def finished() -> dict[tuple[str, str], dict[str, Any]]:
        rows = (row for row in read_rows(args.results) if row["sweep"] == args.sweep)
        return {(row["name"], row["format"]): row for row in rows}

    passed = {key for key, row in finished().items() if "error" not in row}
    pending = [key for key in wanted if key not in passed and re.search(args.only, " ".join(key))]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(attempt, args.sweep, *key, args.results) for key in pending]
        for job in tqdm(as_completed(jobs), total=len(jobs), unit="model"):
            with args.results.open("a") as file:
                print("\n" + json.dumps(job.result()), file=file)

    rows = list(finished().values())
    print(text := in_words(rows, len(wanted)))
    if args.sweep == "zoo":
        before, marker, _, _, after = re.split("(<!-- zoo -->)", args.doc.read_text())
        args.doc.write_text(f"{before}{marker}\n{text}\n{marker}{after}")
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
