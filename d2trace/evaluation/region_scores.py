"""mIoU and PQ, by hotcoco. Each image is counted once, so that any of them can be left out."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from d2trace.evaluation.regions import (
    PANOPTIC,
    SEMANTIC,
    Entry,
    Regions,
    by_image,
    label_map_of,
    of_task,
)

Figures = dict[str, float | None]
LABELLED_ONLY = "mIoU of labelled classes"


class SemanticScores:
    """In percent, under the names that detectron2's `SemSegEvaluator` gives them."""

    def __init__(self, regions: Regions, results: list[Entry], ids: Collection[int]) -> None:
        from hotcoco.metrics import pixel_confusion

        found = by_image(results := of_task(results, SEMANTIC))
        true = {id_: of_task(regions.read(id_)[1], SEMANTIC) for id_ in ids}
        seen = [one["category_id"] for entries in (results, *true.values()) for one in entries]
        self._names = list(regions.names or map(str, range(max(seen, default=0) + 1)))
        count, self._counts = len(self._names), {}
        for id_ in ids:
            size = regions.read(id_)[0]
            wanted, got = (label_map_of(one, size) for one in (true[id_], found.get(id_, [])))
            wanted[wanted < 0] = count
            matrix = pixel_confusion(wanted, got, count, ignore_index=count).astype(np.int64)
            self._counts[id_] = (cells := matrix.nonzero()), matrix[cells]

    def metrics(self, details: bool = False) -> Figures:
        """A class that is predicted and never labelled counts as 0 in `mIoU`, as in detectron2
        v0.6. Its git main leaves that class out, which gives `LABELLED_ONLY`."""
        figures, (labelled, *by_class) = self._figures(), self.ap().items()
        names = {"mIoU": "mIoU", "fwIoU": "fwIoU", "mACC": "mAcc", "pACC": "aAcc"}
        metrics = {ours: _percent(figures[theirs]) for ours, theirs in names.items()}
        if any(iou >= 0 > right for iou, right in zip(figures["IoU"], figures["Acc"])):
            metrics[LABELLED_ONLY] = labelled[1]
        return metrics | dict(by_class) if details else metrics

    def ap(self, without: Collection[int] = ()) -> Figures:
        """Over the labelled classes, where one stray pixel cannot move it far, and for each."""
        figures = self._figures(without)
        ious = np.where(np.array(figures["Acc"]) >= 0, figures["IoU"], -1)
        mean = ious[ious >= 0].mean() if (ious >= 0).any() else -1
        return {"mIoU": _percent(mean), **_by_class("IoU", self._names, ious)}

    def _figures(self, without: Collection[int] = ()) -> dict[str, Any]:
        from hotcoco.metrics import mean_iou

        matrix = np.zeros((len(self._names),) * 2, np.int64)
        for id_, (cells, counts) in self._counts.items():
            matrix[cells] += counts * (id_ not in without)
        return mean_iou(matrix)


class PanopticScores:
    """In percent, under the names that detectron2's `COCOPanopticEvaluator` gives them."""

    def __init__(self, regions: Regions, results: list[Entry], ids: Collection[int]) -> None:
        from hotcoco.panoptic import PanopticEval

        found, self._categories = by_image(of_task(results, PANOPTIC)), list(regions.categories)
        row_of = {one["id"]: row for row, one in enumerate(self._categories)}
        self._counts = {id_: np.zeros((len(row_of), 4)) for id_ in ids}
        for id_, counts in self._counts.items():
            (height, width), true = regions.read(id_)
            sides = [of_task(true, PANOPTIC), found.get(id_, [])]
            sides = [[one for one in side if one["category_id"] in row_of] for side in sides]
            if not (present := {one["category_id"] for side in sides for one in side}):
                continue
            shared = {
                "images": [{"id": id_, "height": height, "width": width}],
                "categories": [self._categories[row_of[category]] for category in present],
            }
            run = PanopticEval(*({**shared, "annotations": _numbered(side)} for side in sides))
            run.evaluate()
            for category, one in run.results()["per_class"].items():
                counts[row_of[category]] = one["iou"], one["tp"], one["fp"], one["fn"]

    def metrics(self, details: bool = False) -> Figures:
        qualities, metrics = self._qualities(), Figures()
        is_thing = np.array([bool(one["isthing"]) for one in self._categories])
        for ending, chosen in (("", True), ("_th", is_thing), ("_st", ~is_thing)):
            rows = qualities[(qualities[:, 0] >= 0) & chosen]
            means = rows.mean(0) if len(rows) else [-1] * 3
            metrics |= {f"{n}{ending}": _percent(v) for n, v in zip(("PQ", "SQ", "RQ"), means)}
        return metrics | self.ap() if details else metrics

    def ap(self, without: Collection[int] = ()) -> Figures:
        values, names = self._qualities(without)[:, 0], [one["name"] for one in self._categories]
        mean = values[values >= 0].mean() if (values >= 0).any() else -1
        return {"PQ": _percent(mean), **_by_class("PQ", names, values)}

    def _qualities(self, without: Collection[int] = ()) -> np.ndarray:
        """PQ, SQ and RQ of each category; -1 where neither side has it."""
        from hotcoco.metrics import panoptic_quality

        totals = np.sum([one * (id_ not in without) for id_, one in self._counts.items()], 0)
        rows = [panoptic_quality(iou, *map(int, counts)) for iou, *counts in totals]
        return np.array(rows).reshape(-1, 3)


def _numbered(entries: Sequence[Entry]) -> list[Entry]:
    return [{**entry, "id": number} for number, entry in enumerate(entries, 1)]


def _by_class(metric: str, names: Sequence[str], values: Any) -> Figures:
    figures: Figures = {}
    for index, (name, value) in enumerate(zip(names, values)):  # each needs a figure of its own
        key = f"{metric}-{name}"
        figures[f"{key} ({index})" if key in figures else key] = _percent(value)
    return figures


def _percent(share: float) -> float | None:
    return float(share) * 100 if share >= 0 else None
