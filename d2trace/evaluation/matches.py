"""Results matched with the truth by pycocotools, and the figures that follow from the matches."""

import copy
import io
from collections import defaultdict
from collections.abc import Collection
from contextlib import redirect_stdout
from functools import cached_property
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from d2trace.evaluation.lvis_rules import FREQUENCIES, lvis_matches
from d2trace.evaluation.truth import Truth


class Matches:
    """Of one task, on the images `ids` or on all. Percentages are None where nothing is labelled.

    Without `by_size` there is no AP for small, medium and large objects, and the rest is quicker.
    `cap` is how many detections count in an image: of each class, or by LVIS's rules of all.
    """

    def __init__(
        self,
        truth: Truth,
        results: list[dict[str, Any]],
        task: str,
        cap: int | None = None,
        ids: Collection[int] | None = None,
        by_size: bool = True,
    ) -> None:
        # pycocotools takes an object's size from its box if it has one, so masks go without theirs.
        dropped = "bbox" if task == "segm" else None
        entries = [{key: value for key, value in row.items() if key != dropped} for row in results]
        data = truth.for_task(task)
        with redirect_stdout(io.StringIO()):  # it prints as it goes
            labelled = COCO()
            labelled.dataset = {**data, "info": {}}
            labelled.createIndex()
            found = labelled.loadRes(entries) if entries and not truth.is_lvis else COCO()
            self._run = COCOeval(labelled, found, task)
            params = self._run.params
            params.maxDets, params.imgIds = [cap or len(entries) + 1], sorted(ids or truth.files)
            if task == "keypoints":
                params.kpt_oks_sigmas = truth.sigmas
            if not by_size:
                params.areaRng, params.areaRngLbl = params.areaRng[:1], params.areaRngLbl[:1]
            if truth.is_lvis:
                self._run.evalImgs = lvis_matches(data, entries, params, cap)
                self._run._paramsEval = params
            else:
                self._run.evaluate()
        categories = [labelled.cats[id_] for id_ in params.catIds]
        self._names = [str(one.get("name", one["id"])) for one in categories]
        for n, name in enumerate(list(self._names)):  # each needs a figure of its own
            self._names[n] += f" ({params.catIds[n]})" * (name in self._names[:n])
        self._frequencies = {
            name: np.array([one["frequency"] == name for one in categories])
            for name in FREQUENCIES * truth.is_lvis
        }

    def metrics(self, details: bool = False) -> dict[str, float | None]:
        """Not `summarize`, which knows only COCO's own caps."""
        precision, params = self._precision(), self._run.params
        overall, overlaps = precision[..., 0], params.iouThrs
        parts = {"AP": overall, "AP50": overall[overlaps == 0.5], "AP75": overall[overlaps == 0.75]}
        sizes = list(enumerate(params.areaRngLbl))[1:]
        parts |= {f"AP{size[0]}": precision[..., index] for index, size in sizes}
        parts |= {f"AP{name}": overall[..., chosen] for name, chosen in self._frequencies.items()}
        metrics = {name: _percent(values) for name, values in parts.items()}
        return metrics | self._by_class(overall) | self._best_f1() if details else metrics

    def ap(self, without: Collection[int] = ()) -> dict[str, float | None]:
        """Over all, for each size and for each class, with some images left out."""
        precision, sizes = self._precision(without), self._run.params.areaRngLbl
        names = ["AP", *(f"AP{size[0]}" for size in sizes[1:])]
        figures = {name: _percent(precision[..., index]) for index, name in enumerate(names)}
        return figures | self._by_class(precision[..., 0])

    def _precision(self, without: Collection[int] = ()) -> np.ndarray:
        """By IoU, recall, class and size."""
        run = copy.copy(self._run)
        run.evalImgs = [
            one if one and one["image_id"] not in without else None for one in run.evalImgs
        ]
        with redirect_stdout(io.StringIO()):
            run.accumulate()
        return run.eval["precision"][..., 0]

    def _by_class(self, precision: np.ndarray) -> dict[str, float | None]:
        return {f"AP-{name}": _percent(precision[..., n]) for n, name in enumerate(self._names)}

    @cached_property
    def _matched(self) -> dict[int | None, list[dict[str, Any]]]:
        """By category, and under None for all."""
        whole, matched = self._run.params.areaRng[0], defaultdict(list)
        for one in self._run.evalImgs:
            for key in (None, one["category_id"]) if one and one["aRng"] == whole else ():
                matched[key].append(one)
        return matched

    def _hits(self, category: int | None = None) -> tuple[list[tuple[float, bool]], int]:
        """Each detection's score and whether it is right at an IoU of 0.5; how many objects."""
        matched = self._matched[category]
        objects = sum(int((one["gtIgnore"] == 0).sum()) for one in matched)
        rows = [
            (score, partner > 0)
            for one in matched
            for score, partner, ignored in zip(
                one["dtScores"], one["dtMatches"][0], one["dtIgnore"][0]
            )
            if not ignored
        ]
        return rows, objects

    def precision_and_recall(self) -> dict[str, float | None]:
        """Of all the results, and so at the score threshold that they were found with."""
        figures: dict[str, float | None] = {}
        endings = {f"-{name}": id_ for name, id_ in zip(self._names, self._run.params.catIds)}
        for ending, category in {"": None, **endings}.items():
            rows, objects = self._hits(category)
            right = 100 * int(sum(is_right for _, is_right in rows))
            figures[f"precision{ending}"] = right / len(rows) if rows else None
            figures[f"recall{ending}"] = right / objects if objects else None
        return figures

    def _best_f1(self) -> dict[str, float | None]:
        """With one threshold for all classes."""
        rows, objects = self._hits()
        if not rows or not objects:
            return {"F1": 0.0 if objects else None, "F1 threshold": None}
        scores, right = np.array(sorted(rows, reverse=True)).T
        f1 = 2 * right.cumsum() / (objects + np.arange(1, len(rows) + 1))
        f1[:-1][scores[:-1] == scores[1:]] = 0  # no threshold parts equal scores
        best = int(f1.argmax())
        below = scores[best + 1] if best + 1 < len(scores) else scores[best] - 1e-3
        return {
            "F1": float(f1[best]) * 100,
            "F1 threshold": max(float(scores[best] + below) / 2, 0),
        }


def _percent(values: np.ndarray) -> float | None:
    return float(values[values >= 0].mean()) * 100 if (values >= 0).any() else None
