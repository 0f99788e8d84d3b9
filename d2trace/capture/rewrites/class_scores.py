"""For `--class-scores`: each detection keeps the row of scores that it was chosen from."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from d2trace.errors import InputError
from d2trace.models.structures import Instances
from d2trace.signature import CLASS_SCORES

_FIELD = "d2trace_class_scores"  # until the end, so that the model's own code cannot overwrite it
_is_wanted: ContextVar[bool] = ContextVar("class_scores", default=False)


@contextmanager
def class_scores_kept(wanted: bool) -> Iterator[None]:
    token = _is_wanted.set(wanted)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def with_class_scores(found: Instances, scores: Tensor, rows: Tensor) -> Instances:
    if _is_wanted.get():
        found.set(_FIELD, scores[rows])
    return found


def name_class_scores(outputs: dict[str, Tensor]) -> None:
    if CLASS_SCORES in outputs:
        raise InputError(
            f"the model gives `{CLASS_SCORES}` itself, and they are exported as they are\n"
            "  Leave out --class-scores."
        )
    if _FIELD not in outputs:
        raise InputError(
            "class scores come from detectron2's own R-CNN, Cascade or dense inference, and this "
            "model's results do not\n  Leave out --class-scores. A field that your own code sets "
            "on its Instances is exported too."
        )
    outputs[CLASS_SCORES] = outputs.pop(_FIELD)
