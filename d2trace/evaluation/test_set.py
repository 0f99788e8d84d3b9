"""Finds the files of a config's own test set, for `d2trace trace --run-eval`."""

import os
from typing import Any

from d2trace.errors import InputError
from d2trace.settings import ModelOptions


def test_set_of(config: Any, options: ModelOptions) -> tuple[str, str]:
    """The annotations and the image folder."""
    from detectron2.data import MetadataCatalog

    from d2trace.models.config.loading import load_config

    name = load_config(config, options).settings.test_set
    known = MetadataCatalog.get(name).as_dict() if name in MetadataCatalog.list() else {}
    maps = known.get("sem_seg_root") if known.get("ignore_label") in (255, 65535) else None
    annotations = known.get("json_file") or known.get("panoptic_json") or maps
    if (
        not annotations
        or not (images := known.get("image_root"))
        or not os.path.exists(annotations)
    ):
        cause = (
            f"{annotations} is missing" if annotations else "it is not registered in COCO format"
        )
        raise InputError(
            f"--run-eval cannot read the config's test set ({name}): {cause}\n"
            "  Register it in a file that you pass to --import, or export first and then run "
            "`d2trace eval DIR --annotations JSON --images FOLDER`."
        )
    return os.fspath(annotations), os.fspath(images)
