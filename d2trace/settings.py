"""Every choice that shapes an export, checked once. Imports no framework."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from d2trace.errors import InputError

MAX_SIDE = 32768
# mixed is int8, but for the layers that Winograd tiles speed up: those stay in fp32.
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "mixed")
_CALIBRATED = ("int8", "mixed")
TARGETS = ("cpu", "gpu")
_INT8_NEEDS = (
    "int8 and calibration go together\n  Pass --precision int8 --calibrate FOLDER, "
    "with images like those you will run on."
)


@dataclass(frozen=True)
class ExportSettings:
    """The options of `d2trace.export` that decide what the file holds."""

    format: str = "graphmodule"
    precision: str = "fp32"
    target: str = "cpu"
    paste_masks: bool = False
    features: bool = False
    batch: int | None = None
    static: tuple[int, int] | None = None
    score_threshold: float | None = None
    calibrate: str | os.PathLike[str] | None = None
    pixel_range: tuple[float, float] | None = None  # of the sample and calibration images
    max_loss: float | None = None
    skip_passes: frozenset[str] = frozenset()
    quantized: bool = False  # the model brings its own int8 scales
    examples: Callable[[], Iterable[dict[str, Any]]] = tuple  # graph inputs, to measure ranges on
    # For verification's twins: changes to the model's code, as in tracing/edits.py.
    forced: tuple[tuple[tuple[str | int, ...], bool], ...] = ()
    numbers: frozenset[tuple[str, int, str, int]] = frozenset()

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(
                f"unknown precision {self.precision!r}\n  Choose from: {', '.join(PRECISIONS)}"
            )
        if self.target not in TARGETS:
            raise InputError(f"unknown target {self.target!r}\n  Choose cpu or gpu.")
        if self.calibrate is not None and self.precision not in _CALIBRATED:
            raise InputError(_INT8_NEEDS)
        if self.precision == "mixed" and not self.tuned_for_cpu:
            raise InputError("mixed precision is for CPUs and free sizes\n  Use --precision int8.")
        if self.batch is not None and self.batch < 1:
            raise InputError(f"the batch size must be 1 or more, not {self.batch}")
        if self.static and not (
            len(self.static) == 2 and all(0 < side <= MAX_SIDE for side in self.static)
        ):
            raise InputError(f"a static size is a height and a width from 1 to {MAX_SIDE}")
        if self.score_threshold is not None and not 0 <= self.score_threshold <= 1:
            raise InputError(f"the score threshold must be from 0 to 1, not {self.score_threshold}")
        if self.max_loss is not None and not self.max_loss >= 0:
            raise InputError(f"the largest loss must be 0 or more, not {self.max_loss}")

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
