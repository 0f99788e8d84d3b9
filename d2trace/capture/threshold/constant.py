"""The model's score threshold, as a named constant of the graph that a loader can change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from d2trace.capture.own_code.ownership import is_own
from d2trace.tracing.source import own_place
from d2trace.tracing.torch_private import pytree

ATTRIBUTE = "test_score_thresh"
# The torch functions that give the same for a number as for a tensor that holds it.
_TAKE_TENSORS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"}
_TAKE_TENSORS |= {"add", "sub", "mul", "div", "truediv", "clamp", "clip", "where"}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OTHER_USES = ["lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "round", "bool", "int", "float"]
_OTHER_USES += ["pos", "trunc", "floor", "ceil", "divmod", "rdivmod"]


def threshold_holders(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if isinstance(getattr(module, ATTRIBUTE, None), (int, float))
    ]


def final_holders(model: nn.Module) -> list[nn.Module]:
    """The last holder, and those that share its value, as the stages of a cascade do."""
    holders = threshold_holders(model)
    return [one for one in holders if one.test_score_thresh == holders[-1].test_score_thresh]


@contextmanager
def threshold_moved(model: nn.Module, threshold: float | None) -> Iterator[None]:
    holders = [] if threshold is None else final_holders(model)
    before = [holder.test_score_thresh for holder in holders]
    for holder in holders:
        holder.test_score_thresh = threshold
    try:
        yield
    finally:
        for holder, value in zip(holders, before):
            holder.test_score_thresh = value


def limits_of(model: nn.Module) -> dict[str, float]:
    """The thresholds of the model's last step."""
    if not (holders := final_holders(model)):
        return {}
    last = holders[-1]
    found = {
        "score": float(last.test_score_thresh),
        "nms": getattr(last, "test_nms_thresh", None),
        "max_detections": getattr(
            last, "test_topk_per_image", getattr(last, "max_detections_per_image", None)
        ),
    }
    return {name: value for name, value in found.items() if isinstance(value, (int, float))}


class AdjustableThreshold:
    """Compared with a tensor, it is what `read` gives. Any other use puts `value` into the graph
    for good, and calls `on_fixed`. It only poses as a float: C code would read a real one unseen.
    """

    __class__ = property(lambda self: float)  # type: ignore[assignment]

    def __init__(
        self, value: float, read: Callable[[], Tensor], on_fixed: Callable[[], None]
    ) -> None:
        self.value, self.read, self.on_fixed = float(value), read, on_fixed

    def __hash__(self) -> int:
        return hash(self._shown())

    def __repr__(self) -> str:
        return repr(self._shown())

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(name)
        return getattr(float(self), name)

    def _shown(self) -> float:
        """The tracer hashes and prints attributes too, to no effect on the graph."""
        if (place := own_place()) is not None and is_own(place.frame.f_globals):
            self.on_fixed()
        return self.value

    def __deepcopy__(self, memo: Any) -> "AdjustableThreshold":
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        takes_tensors = func.__name__.strip("_").removesuffix(".Tensor") in _TAKE_TENSORS
        args, kwargs = pytree.tree_map_only(
            cls, lambda given: given.read() if takes_tensors else float(given), (args, kwargs or {})
        )
        return func(*args, **kwargs)


def _noticing(name: str) -> Callable[..., Any]:
    def use(self: AdjustableThreshold, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented  # so the tensor's own method runs
        self.on_fixed()
        others = pytree.tree_map_only(AdjustableThreshold, float, others)
        return getattr(self.value, name)(*others)

    return use


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHER_USES):
    setattr(AdjustableThreshold, f"__{_name}__", _noticing(f"__{_name}__"))
