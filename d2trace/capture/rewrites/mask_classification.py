"""The panoptic merge of MaskFormer, Mask2Former and the many models that took over their method.

Those models have other names and score their queries in other ways. So the method is found by its
name in any class, and its own lines around the loop are kept. The merge is replaced only where the
stand-in gives what the method gives on trial inputs.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from d2trace.capture.rewrites.panoptic import histogram, is_among
from d2trace.capture.rewrites.registry import Rewrite, finds_rewrites
from d2trace.capture.rewrites.selection import indices_of

_METHOD = "panoptic_inference"
_THINGS = "thing_dataset_id_to_contiguous_id"
_LOOP_INPUTS = "self, cur_classes, cur_masks, cur_prob_masks"


def merge_queries(
    classes: Tensor,
    masks: Tensor,
    claims: Tensor,
    things: Collection[int],
    least_share: float,
    within_masks: bool,
) -> tuple[Tensor, Tensor]:
    """The map, and the segment list as rows of (id, is thing, category, -1, area).

    Each pixel goes to the query with the highest claim, and with `within_masks` only if its mask
    covers it. A query that wins under `least_share` of its mask's area is dropped. Stuff of one
    class is one segment.
    """
    size = masks.shape[1:]
    # A spare query that never wins, since several runtimes cannot reduce an empty tensor.
    winner = torch.cat([claims, claims.new_full((1, *size), -1)]).argmax(0)
    inside = (torch.cat([masks, masks.new_zeros(1, *size)]) >= 0.5).float()
    classes = torch.cat([classes, classes.new_full((1,), -1)])
    count = classes.shape[0]

    everywhere = torch.ones_like(winner)
    shown = inside.gather(0, winner[None])[0].long() if within_masks else everywhere
    won, kept = (histogram(winner.flatten(), w.flatten(), count) for w in (everywhere, shown))
    area = inside.sum(2).long().sum(1)
    accepted = (area > 0) & (kept > 0) & (won / area.clamp(min=1) >= least_share)

    query, is_thing = torch.arange(count), is_among(classes, things)
    joins = (classes[:, None] == classes) & accepted & ~is_thing
    leader = torch.where(joins, query, query[:, None]).amin(1)
    leads = accepted & (leader == query)
    ids = leads.long().cumsum(0)[leader] * accepted
    areas = histogram(leader, kept * accepted, count)
    rows = torch.stack([ids, is_thing.long(), classes, torch.full_like(ids, -1), areas], 1)
    return (ids[winner] * shown).int(), rows[indices_of(leads)]


@finds_rewrites
def loops_of(model: nn.Module) -> Iterator[Rewrite]:
    for module in model.modules():
        for owner in type(module).__mro__:
            method: Any = vars(owner).get(_METHOD)
            holder = isinstance(method, FunctionType) and _metadata_name(module, method)
            if holder and (stand_in := _panoptic_stand_in(module, method, holder)):
                yield Rewrite(f"{owner.__module__}:{owner.__qualname__}.{_METHOD}", stand_in)


def _metadata_name(module: nn.Module, method: FunctionType) -> str | None:
    """The attribute in which `method` looks up which classes are things."""
    names = method.__code__.co_names if _THINGS in method.__code__.co_names else ()
    return next((name for name in names if hasattr(getattr(module, name, None), _THINGS)), None)


def _things(module: nn.Module, holder: str) -> list[int]:
    return list(getattr(getattr(module, holder), _THINGS).values())


def _panoptic_stand_in(module: nn.Module, method: FunctionType, holder: str) -> Callable | None:
    def merged(within_masks: bool, *args: Any, **kwargs: Any) -> Any:
        self, classes, masks, claims = start(*args, **kwargs)
        things = _things(self, holder)
        return merge_queries(classes, masks, claims, things, self.overlap_threshold, within_masks)

    def agrees(stand_in: Callable) -> bool:
        seen = 0
        for trial in _trials(_things(module, holder)):
            (wanted, listed), (got, rows) = method(module, *trial), stand_in(module, *trial)
            listed = [[s["id"], s["isthing"], s["category_id"]] for s in listed]
            if not torch.equal(wanted, got) or listed != rows[:, :3].tolist():
                return False
            seen += len(listed)
        return seen > 0

    try:
        start = _before_the_loop(method)
        return next(filter(agrees, (partial(merged, True), partial(merged, False))), None)
    except Exception:  # some other method of that name, which is traced as it is
        return None


def _before_the_loop(method: FunctionType) -> Callable[..., Any]:
    """`method`, returning the loop's inputs at the statement that holds the loop."""
    lines, first_line = inspect.getsourcelines(method)
    tree: Any = ast.parse(textwrap.dedent("".join(lines)))
    body = tree.body[0].body
    cut = [any(isinstance(node, ast.For) for node in ast.walk(one)) for one in body].index(True)
    body[cut:] = ast.parse(f"return {_LOOP_INPUTS}").body
    defined: dict[str, Any] = {}
    code = compile(ast.increment_lineno(tree, first_line - 1), method.__code__.co_filename, "exec")
    exec(code, method.__globals__, defined)
    return defined[method.__name__]


def _trials(things: Collection[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Class and mask logits, with masks that overlap by all amounts and classes that repeat."""
    random = torch.Generator().manual_seed(0)
    width = max(things, default=0) + 4
    labels = torch.tensor([*sorted(things)[:2], width - 3, width - 2])
    for queries in (3, 6, 12, 24) * 3:
        classes = labels[torch.randint(len(labels), (queries,), generator=random)]
        sureness = 12 + 12 * torch.rand(queries, 1, generator=random)
        blobs = torch.randn(1, queries, 5, 5, generator=random) * 6 - queries**0.5 - 1
        masks = F.interpolate(blobs, (20, 24), mode="bilinear")[0]
        yield F.one_hot(classes, width) * sureness - 6, masks
