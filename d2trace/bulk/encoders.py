"""One image's text in a results file: a JSON line, or its entries in a COCO results list."""

import os
import sys
from collections.abc import Callable, Sequence

from d2trace.bulk.files import FileIndex
from d2trace.errors import InputError
from d2trace.runtime import coco
from d2trace.runtime.detections import Detections
from d2trace.runtime.predictor import Predictor
from d2trace.runtime.records import to_json, to_record

Encoder = Callable[[Detections, str], str]


def json_line(found: Detections, file: str) -> str:
    return to_json(to_record(found, file))


def coco_encoder(
    predictor: Predictor, annotations: str | os.PathLike[str] | None, chosen: Sequence[int] | None
) -> Encoder:
    """`chosen` holds the category id of each class, if they are not to be matched."""
    outputs, labels = predictor.signature.outputs, predictor.manifest.labels
    if not any(spec.kind == "box" for spec in outputs):
        raise InputError("COCO results hold boxes, and this model has none\n  Use a .jsonl file.")
    if lost := sorted(spec.name for spec in outputs if spec.kind not in coco.RESULT_KINDS):
        print(f"note: only a .jsonl file holds {', '.join(lost)}", file=sys.stderr)
    images: FileIndex | None = None
    category_ids: list[int | None] | None = list(labels.class_ids) or None
    if annotations:
        data = coco.read_annotations(annotations)
        images = FileIndex({entry["file_name"]: entry for entry in data["images"]}, annotations)
        category_ids, how = coco.match_categories(labels, data["categories"], chosen)
        print(f"categories matched {how}", file=sys.stderr)
    else:
        ids = "file paths" if category_ids else "file paths and class indices"
        print(f"note: without --annotations, {ids} stand for the ids", file=sys.stderr)

    def encode(found: Detections, file: str) -> str:
        image = images[file] if images else {"id": file}
        coco.check_size(image, found.image_size, file)
        return ",\n".join(map(to_json, coco.to_results(found, image["id"], category_ids)))

    return encode
