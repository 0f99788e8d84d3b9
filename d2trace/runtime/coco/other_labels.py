"""Tells which labelling tool wrote a file that is not in COCO's format, for the error."""

from pathlib import Path
from typing import Any

_EXPORT = "Export it from that tool in COCO format."
# The keys that tell a format, in the file's object or in its first member; the name; the advice.
_BY_KEYS = [
    ({"_via_img_metadata"}, "a VGG Image Annotator (VIA) project", "In VIA, export as COCO."),
    ({"project", "file", "metadata"}, "a VGG Image Annotator (VIA) 3 project", _EXPORT),
    ({"filename", "regions"}, "a VGG Image Annotator (VIA) file", "In VIA, export as COCO."),
    ({"shapes", "imagePath"}, "a labelme file", "Convert its folder, such as with labelme2coco."),
    ({"data", "annotations"}, "a Label Studio file", _EXPORT),
    ({"size", "objects"}, "a Supervisely file", _EXPORT),
    ({"image", "annotations"}, "a Create ML file", _EXPORT),
    ({"image_id", "score"}, "a COCO results file", "Pass the labels, not a model's detections."),
    (
        {"file_name", "annotations"},
        "a list of detectron2's data set dicts",
        "Write it with detectron2.data.datasets.coco.convert_to_coco_json.",
    ),
]
_BY_SUFFIX = {".xml": "XML (Pascal VOC or CVAT)", ".txt": "text (YOLO)", ".csv": "a CSV table"}


def other_format(path: Path, content: Any = None) -> str | None:
    """What the file is and what to do, if that is known. `content` is its JSON, if it has any."""
    if content is None:
        name = "a folder" if path.is_dir() else _BY_SUFFIX.get(path.suffix.lower())
        return name and f"{path} is {name}, not a COCO file\n  Export the labels as one COCO JSON."
    members = content.values() if isinstance(content, dict) else content
    first = next(iter(members), None) if isinstance(content, dict | list) else None
    for keys, name, advice in _BY_KEYS:
        if any(isinstance(one, dict) and keys <= one.keys() for one in (content, first)):
            return f"{path} is {name}, not a COCO annotation file\n  {advice}"
    return None
