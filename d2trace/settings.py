"""Every choice that shapes an export, checked once. Imports no framework."""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ParamSpec, TypeVar

from d2trace.errors import InputError

Fields = ParamSpec("Fields")
Options = TypeVar("Options")
Result = TypeVar("Result")

MAX_SIDE = 32768
STATIC_PATCHES = 32  # the cells of a heat map in which a static graph seeks a keypoint
# mixed is int8, but for the layers that Winograd tiles speed up: those stay in fp32.
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "mixed")
_CALIBRATED = ("int8", "mixed")
TARGETS = ("cpu", "gpu")
_INT8_NEEDS = (
    "int8 and calibration go together\n  Pass --precision int8 --calibrate FOLDER, "
    "with images like those you will run on."
)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """What turns a config into a model, as `build_model` describes it."""

    weights: str | os.PathLike[str] | None = None
    overrides: Sequence[Any] = ()
    random_weights: bool = False
    imports: Sequence[Any] = ()
    trust_code: bool = False
    class_names: str | os.PathLike[str] | Sequence[str] | None = None
    ema: bool = False
    without: Sequence[str] = ()
    inputs: Mapping[str, Any] | None = None

    def given(self, *but: str) -> list[str]:
        """The names of those that are set."""
        return [name for name, value in vars(self).items() if name not in but and value]


@dataclass(frozen=True, kw_only=True)
class TuningOptions:
    """What every way to a graph takes."""

    score_threshold: float | None = None
    skip_passes: Collection[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "skip_passes", tuple(self.skip_passes))
        if self.score_threshold is not None and not 0 <= self.score_threshold <= 1:
            raise InputError(f"the score threshold must be from 0 to 1, not {self.score_threshold}")


@dataclass(frozen=True, kw_only=True)
class GraphOptions(TuningOptions):
    """What decides the graph. A field is a keyword of `d2trace.trace` and of `d2trace.export`."""

    paste_masks: bool = False
    features: bool = False
    class_scores: bool = False
    batch: int | None = None
    static: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch is not None and self.batch < 1:
            raise InputError(f"the batch size must be 1 or more, not {self.batch}")
        if self.static and not (
            len(self.static) == 2 and all(0 < side <= MAX_SIDE for side in self.static)
        ):
            raise InputError(f"a static size is a height and a width from 1 to {MAX_SIDE}")


@dataclass(frozen=True, kw_only=True)
class FileOptions(TuningOptions):
    """What decides the file. A field is a keyword of `d2trace.convert` and of `d2trace.export`."""

    format: str = "graphmodule"
    precision: str = "fp32"
    target: str = "cpu"
    calibrate: str | os.PathLike[str] | None = None
    pixel_range: tuple[float, float] | None = None  # of the sample and calibration images
    max_loss: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision not in PRECISIONS:
            raise InputError(
                f"unknown precision {self.precision!r}\n  Choose from: {', '.join(PRECISIONS)}"
            )
        if self.target not in TARGETS:
            raise InputError(f"unknown target {self.target!r}\n  Choose cpu or gpu.")
        if self.calibrate is not None and self.precision not in _CALIBRATED:
            raise InputError(_INT8_NEEDS)
        if self.max_loss is not None and not self.max_loss >= 0:
            raise InputError(f"the largest loss must be 0 or more, not {self.max_loss}")


@dataclass(frozen=True, kw_only=True)
class ExportOptions(FileOptions, GraphOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision == "mixed" and not self.tuned_for_cpu:
            raise InputError("mixed precision is for CPUs and free sizes\n  Use --precision int8.")

    @property
    def padded(self) -> bool:
        """Whether outputs have a fixed number of rows, and `num_detections` says how many count."""
        return self.batch is not None or self.static is not None

    @property
    def for_accelerators(self) -> bool:
        """Whether the graph keeps to the types and the kind of int8 that TensorRT takes."""
        return self.target == "gpu" or self.static is not None

    @property
    def tuned_for_cpu(self) -> bool:
        """Whether the passes apply that only help fp32 at free sizes on a CPU."""
        return not self.for_accelerators and self.precision in ("fp32", "mixed")


@dataclass(frozen=True, kw_only=True)
class ExportSettings(ExportOptions):
    """The user's options, and what an export adds to them on its way."""

    quantized: bool = False  # the model brings its own int8 scales
    examples: Callable[[], Iterable[dict[str, Any]]] = tuple  # graph inputs, to measure ranges on
    # For verification's twins: changes to the model's code, as in capture/own_code/edits.py.
    forced: tuple[tuple[tuple[str | int, ...], bool], ...] = ()
    numbers: frozenset[tuple[str, int, str, int]] = frozenset()
    square: int = 0  # the length of the short side, in place of the model's own

    def for_model(self, quantized: bool) -> "ExportSettings":
        """These settings, once it is known whether the model is quantized."""
        if not quantized:
            if self.precision in _CALIBRATED and self.calibrate is None:
                raise InputError(_INT8_NEEDS)
            return self
        if self.calibrate is not None or self.precision not in ("fp32", "int8"):
            raise InputError(
                "this model is quantized already, and is exported as int8 with its own scales\n"
                "  Leave out --precision and --calibrate."
            )
        return replace(self, precision="int8", quantized=True)


def pick(kind: type[Options], holder: Any) -> Options:
    """A `kind` of options, from those attributes of `holder` that are its fields."""
    names = (one.name for one in fields(kind))  # type: ignore[arg-type]
    return kind(**{name: getattr(holder, name) for name in names if hasattr(holder, name)})


def takes(
    kind: Callable[Fields, Options],
) -> Callable[[Callable[[Options], Result]], Callable[Fields, Result]]:
    """Callers and editors see the fields of the dataclass `kind`; the function gets one object."""

    def decorate(function: Callable[[Options], Result]) -> Callable[Fields, Result]:
        result = inspect.signature(function).return_annotation
        signature = inspect.signature(kind).replace(return_annotation=result)

        @functools.wraps(function)
        def call(*args: Fields.args, **kwargs: Fields.kwargs) -> Result:
            signature.bind(*args, **kwargs)  # its errors do not speak of the dataclass
            return function(kind(*args, **kwargs))

        vars(call)["__signature__"] = signature
        return call

    return decorate
