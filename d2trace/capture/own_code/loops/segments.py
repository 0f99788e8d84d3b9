"""A panoptic result's list of dicts, as the rows of the graph's `segments`."""

from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.shapes import fresh_size
from d2trace.capture.own_code.loops.containers import items_of
from d2trace.capture.own_code.loops.outlines import Unfit
from d2trace.capture.own_code.loops.rows import SEGMENT_KEYS, Rows
from d2trace.errors import TraceError


def segment_rows(panoptic: Tensor, segments: Any) -> Tensor:
    """Each is (id, is thing, category, detection, area)."""
    if isinstance(segments, Tensor):
        return segments
    if not (items := items_of(segments)):
        return torch.zeros(0, 5, dtype=torch.int64)
    try:
        rows = Rows.of(items)
        table = rows.layout.by_key(rows.tensors)
        columns = [table[key].long() for key in SEGMENT_KEYS]
    except (Unfit, KeyError) as error:
        raise TraceError(
            "this model lists its panoptic segments in a form that a graph cannot return\n"
            f"  Make each a dict of numbers, among them {', '.join(SEGMENT_KEYS)}."
        ) from error
    ids, pixels = columns[0], panoptic.flatten().long()
    detections = table["instance_id"].long() if "instance_id" in table else ids * 0 - 1
    both = torch.cat([pixels, ids])
    least = both.amin(0)
    areas = torch.zeros(fresh_size(both.amax(0) - least + 1, 1), dtype=torch.int64)
    areas = areas.scatter_add(0, pixels - least, torch.ones_like(pixels))
    return torch.stack([*columns, detections, areas.index_select(0, ids - least)], 1)
