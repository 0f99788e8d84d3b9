"""The kinds of results file: what an image adds to each, and what stands around that."""

import csv
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from d2trace.errors import InputError, tell
from d2trace.manifest import Manifest
from d2trace.runtime.bulk.files import FileIndex, as_text
from d2trace.runtime.bulk.video import Moment
from d2trace.runtime.coco import results as coco
from d2trace.runtime.coco.annotations import read_annotations
from d2trace.runtime.detections import Detections
from d2trace.runtime.records import to_json, to_record
from d2trace.signature import Signature


class JsonLines:
    """`encode` gives an image's text, which is kept for resuming; `place` turns that into what
    is written next. The other layouts start from this one."""

    start = ""
    holds_failures = True
    index: FileIndex | None = None

    def select(self, found: Detections) -> Detections:
        """The detections that this kind of file holds."""
        return found

    def encode(self, found: Detections, file: str, moment: Moment | None) -> str:
        return to_json(to_record(found, as_text(file), **(moment._asdict() if moment else {})))

    def place(self, text: str, file: str) -> str:
        return text + "\n"

    def end(self) -> str:
        return ""


class CocoResults(JsonLines):
    """`chosen` holds the category id of each class, if they are not to be matched."""

    start, holds_failures = "[\n", False

    def __init__(
        self,
        manifest: Manifest,
        annotations: str | os.PathLike[str] | None,
        chosen: Sequence[int | None] | None,
    ) -> None:
        _check_outputs(manifest, "COCO results hold", coco.RESULT_KINDS)
        self._ids: list[int | None] | None = list(manifest.labels.class_ids) or None
        self._separator = ""
        if annotations:
            data = read_annotations(annotations)
            images = {one["file_name"]: one for one in data["images"]}
            for one in data["images"]:
                if images[one["file_name"]] is not one:
                    raise InputError(
                        f"{annotations} lists {one['file_name']} twice\n  Keep one of its entries."
                    )
            self.index = FileIndex(images, annotations)
            self._ids, how = coco.match_categories(manifest.labels, data["categories"], chosen)
            print(f"categories matched {how}", file=sys.stderr)
        else:
            ids = "file paths" if self._ids else "file paths and class indices"
            tell(f"without --annotations, {ids} stand for the ids")

    def encode(self, found: Detections, file: str, moment: Moment | None) -> str:
        image = self.index[file] if self.index else {"id": as_text(file)}
        coco.check_size(image, found.image_size, file)
        return ",\n".join(map(to_json, coco.to_results(found, image["id"], self._ids)))

    def place(self, text: str, file: str) -> str:
        if text:
            text, self._separator = self._separator + text, ",\n"
        return text

    def end(self) -> str:
        return "\n]\n"


class CocoDataSet(JsonLines):
    """Images, categories and annotations with polygons. File names start from `root`.

    Like the pictures, it holds the scores from `least` up.
    """

    start = '{"info": {"description": "model-labelled"}, "licenses": [], "annotations": [\n'
    holds_failures = False

    def __init__(self, manifest: Manifest, root: str, least: float) -> None:
        _check_outputs(manifest, "a COCO data set holds", coco.RESULT_KINDS, upright=True)
        self._labels, self._root, self._least = manifest.labels, root, least
        self._images: list[str] = []
        self._classes, self._count = set(range(len(manifest.labels.class_names))), 0

    def select(self, found: Detections) -> Detections:
        return found[found.scores >= self._least]

    def encode(self, found: Detections, file: str, moment: Moment | None) -> str:
        return to_json([found.image_size, coco.to_annotations(found)])

    def place(self, text: str, file: str) -> str:
        (height, width), objects = json.loads(text)
        # Named only now, since a resumed run may have more inputs, and so another root.
        name = as_text(Path(os.path.relpath(file, self._root)).as_posix())
        image = {"id": len(self._images) + 1, "file_name": name, "height": height, "width": width}
        self._images.append(to_json(image))
        lines = []
        for entry in objects:
            self._classes.add(label := entry.pop("class"))
            self._count += 1
            ids = {"id": self._count, "image_id": len(self._images), "category_id": self._id(label)}
            lines.append(",\n" * (self._count > 1) + to_json({**ids, **entry}))
        return "".join(lines)

    def end(self) -> str:
        categories = ",\n".join(to_json(self._category(label)) for label in sorted(self._classes))
        images = ",\n".join(self._images)
        return f'\n], "images": [\n{images}\n], "categories": [\n{categories}\n]}}\n'

    def _id(self, label: int) -> int:
        return self._labels.class_ids[label] if label < len(self._labels.class_ids) else label + 1

    def _category(self, label: int) -> dict[str, Any]:
        labels = self._labels
        name = labels.class_names[label] if label < len(labels.class_names) else str(label)
        category: dict[str, Any] = {"id": self._id(label), "name": name, "supercategory": ""}
        if labels.keypoint_names:
            limbs = [[start + 1, end + 1] for start, end in labels.skeleton]
            category |= {"keypoints": labels.keypoint_names, "skeleton": limbs}
        return category


class Csv(JsonLines):
    """A row for each detection. It starts with the mark by which Excel knows UTF-8."""

    holds_failures = False

    def __init__(self, manifest: Manifest, has_video: bool) -> None:
        width = _check_outputs(
            manifest, "a CSV file holds", ("box", "score", "class", "count", "mask")
        )
        self._has_video = has_video
        self._has_masks = any(spec.kind == "mask" for spec in Signature.of(manifest).outputs)
        box = ["x0", "y0", "x1", "y1"] if width == 4 else ["x", "y", "width", "height", "degrees"]
        columns = ["file", *Moment._fields * has_video, "class", "class_name", "score", *box]
        self.start = "\ufeff" + ",".join(columns + ["mask_area"] * self._has_masks) + "\r\n"

    def encode(self, found: Detections, file: str, moment: Moment | None) -> str:
        place = [_as_cell(as_text(file)), *[*(moment or ("", ""))] * self._has_video]
        csv.writer(text := io.StringIO()).writerows(
            [*place, one.class_index, _as_cell(one.class_name or ""), one.score, *one.box.tolist()]
            + ([int(found.mask_patch(row)[2].sum())] if self._has_masks else [])
            for row, one in enumerate(found)
        )
        return text.getvalue()

    def place(self, text: str, file: str) -> str:
        return text


def _as_cell(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe leads it."""
    name = name.encode(errors="backslashreplace").decode()
    return "'" * (name.lstrip().startswith(tuple("=+-@")) or name.startswith(("\t", "\r"))) + name


def _check_outputs(
    manifest: Manifest, holder: str, kinds: Sequence[str], upright: bool = False
) -> int:
    """Gives the number of values in a box."""
    outputs = Signature.of(manifest).outputs
    widths = [int(spec.shape[-1]) for spec in outputs if spec.kind == "box"]
    if not widths or upright and widths[0] != 4:
        boxes = "upright boxes" if upright else "boxes"
        raise InputError(f"{holder} {boxes}, and this model has none\n  Use a .jsonl file.")
    if lost := sorted(spec.name for spec in outputs if spec.kind not in kinds):
        tell(f"only a .jsonl file holds {', '.join(lost)}")
    return widths[0]
