"""The class names that a run has recorded. Where its records disagree, there are none."""

import json
import re
from contextlib import suppress
from pathlib import Path

from d2trace.errors import InputError
from d2trace.manifest import MANIFEST_NAME, Labels, Manifest
from d2trace.models.config.labels import HeadSizes, labels_of_categories
from d2trace.models.runs.log import LOG_NAME, Session, sessions_since

_UNSURE = re.compile(r".{11}\.\.|-?\d*\.\d+")  # what a table has cut short, or printed as a number


def recorded_labels(checkpoint: Path, sha256: str, sizes: HeadSizes) -> tuple[Labels, Path] | None:
    """With the file that they come from."""
    folder = checkpoint.parent
    for file in sorted(folder.glob(f"export/*/{MANIFEST_NAME}")):  # ExportHook's
        with suppress(InputError):
            manifest = Manifest.read(file.parent)
            labels, is_its = manifest.labels, manifest.source.get("weights_sha256") == sha256
            if is_its and (labels.class_names or labels.semantic_names):
                return labels, file
    if not (sessions := sessions_since(folder, checkpoint.name)):
        return None
    session, log = sessions[0], folder / LOG_NAME
    tables = [session.tested_names, session.trained_names]
    records = [(Labels(names), log) for names in tables if not any(map(_UNSURE.fullmatch, names))]
    for labels, source in [*_of_coco_files(session, log), *records]:
        names = labels.class_names
        if names and len(names) == sizes.things and _agree(names, session.trained_names):
            return labels, source
    return None


def _agree(names: list[str], trained: list[str]) -> bool:
    shortened = [(f"{name[:11]}.." if len(name) > 13 else name).strip() for name in names]
    return not trained or shortened == trained


def _of_coco_files(session: Session, log: Path) -> list[tuple[Labels, Path]]:
    """The log has only their paths, so they must not have changed since."""
    found = []
    for name, count in session.coco_files:
        places = [Path(name), log.absolute().parent.parent / name]
        try:
            file = next(filter(Path.is_file, places))
            data = json.loads(file.read_bytes())
            is_older = file.stat().st_mtime <= log.stat().st_mtime
            if len(data["images"]) != count or not (is_older or session.trained_names):
                return []
            found.append((labels_of_categories(data["categories"]), file))
        except (StopIteration, OSError, ValueError, KeyError, TypeError):
            return []
    return found[:1] if all(labels == found[0][0] for labels, _ in found) else []
