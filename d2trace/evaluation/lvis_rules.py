"""Matches results with an LVIS file through LVIS's own package, which knows what each image was
checked for. A detection of any other class is neither right nor wrong."""

import logging
from typing import Any

from d2trace.errors import InputError
from d2trace.formats.base import require_extra

MOST_DETECTIONS = 300  # in one image, by the benchmark's definition
FREQUENCIES = ("r", "c", "f")  # of rare, common and frequent classes
# LVIS's names for what pycocotools keeps of one image, class and size.
_COCO_NAMES = {
    "area_rng": "aRng",
    "dt_matches": "dtMatches",
    "dt_scores": "dtScores",
    "dt_ignore": "dtIgnore",
    "gt_ignore": "gtIgnore",
}


def lvis_package() -> Any:
    require_extra("lvis", "lvis")
    # Its import would configure the program's logging, unless the root has a handler.
    logging.root.addHandler(guard := logging.NullHandler())
    try:
        import lvis
    except ImportError as error:
        raise InputError(
            f"the lvis package cannot be imported: {error}\n"
            "  It needs matplotlib and OpenCV; on a server, install opencv-python-headless."
        ) from error
    finally:
        logging.root.removeHandler(guard)
    return lvis


def lvis_matches(
    data: dict[str, Any], results: list[dict[str, Any]], params: Any, cap: int | None
) -> list[dict[str, Any] | None]:
    """What pycocotools' `evaluate` would leave for these `params`. The two packages sum matches up
    in the same way, and LVIS's code for that does not run on today's numpy."""
    lvis = lvis_package()

    class Held:
        """The package's classes open a path; these are given the content."""

        def _load_json(self, name: str) -> Any:
            return {"truth": data, "results": results}[name]

    truth = type("Truth", (Held, lvis.LVIS), {})("truth")
    held_results: Any = type("Results", (Held, lvis.LVISResults), {})
    if results:
        found = held_results(truth, "results", cap or MOST_DETECTIONS)
    else:  # which its constructor cannot take
        found = object.__new__(held_results)
        vars(found).update(vars(truth), dataset={**data, "annotations": []})
        found._create_index()
    run = lvis.LVISEval(truth, found, params.iouType)
    run.params.img_ids, run.params.area_rng = params.imgIds, params.areaRng
    run.evaluate()
    return [one and {_COCO_NAMES.get(k, k): v for k, v in one.items()} for one in run.eval_imgs]
