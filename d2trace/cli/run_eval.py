"""`d2trace trace --run-eval`: AP of the new artifact on the config's own test set."""

import argparse
import os

from d2trace.errors import InputError


def test_set_of(args: argparse.Namespace) -> tuple[str, str]:
    """The annotation file and image folder; asked for before the export, which takes a while."""
    from detectron2.data import MetadataCatalog

    from d2trace.models.config import load_config

    name = load_config(args.config, args.overrides, args.imports, args.trust_code).settings.test_set
    known = MetadataCatalog.get(name).as_dict() if name in MetadataCatalog.list() else {}
    annotations, images = known.get("json_file"), known.get("image_root")
    if not annotations or not images or not os.path.isfile(annotations):
        cause = (
            f"{annotations} is missing" if annotations else "it is not registered in COCO format"
        )
        raise InputError(
            f"--run-eval cannot read the config's test set ({name}): {cause}\n"
            "  Register it in a file that you pass to --import, or export first and then run "
            "`d2trace eval DIR --annotations JSON --images FOLDER`."
        )
    return os.fspath(annotations), os.fspath(images)


def print_scores(artifact: str, annotations: str, images: str) -> None:
    from d2trace.evaluation.coco_ap import evaluate, format_scores
    from d2trace.runtime.predictor import load

    print(format_scores(evaluate(load(artifact), annotations, images)))
