"""`d2trace.tune`: screen shortcuts in eager, race their exports, and publish the winner."""

import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from d2trace.capture.quantized.simulate import is_quantized
from d2trace.capture.working_copy import working_copy
from d2trace.errors import InputError, tell
from d2trace.formats import format_for, get_format
from d2trace.machine import usable_cores
from d2trace.manifest import Manifest
from d2trace.models.handed_over import resolve
from d2trace.models.info import ModelInfo
from d2trace.models.scenes import drawn_scene
from d2trace.models.shortcuts import Shortcuts
from d2trace.publish import staged
from d2trace.runtime.images.depth import PixelRange, checked_range
from d2trace.runtime.images.reading import read_image
from d2trace.settings import ExportSettings, ModelOptions
from d2trace.tracing.state import random_state_kept
from d2trace.verify.detector.reference import Reference
from d2trace.workflows.report.file import Destination, reporting
from d2trace.workflows.tuning.candidates import CandidateRunner
from d2trace.workflows.tuning.data import read_data, unmeasured
from d2trace.workflows.tuning.finals import PLAIN, exact_ones, finalists
from d2trace.workflows.tuning.outcome import publish
from d2trace.workflows.tuning.search import descend, steps_for
from d2trace.workflows.tuning.selection import Selection

_WORK_FOLDER = "tuning"
# Of the time limit. The rest is for what cannot be left out: the race and the winner's checks.
_SCREENING_ENDS, _EXPORTS_END = 0.4, 0.7


def tune(
    model: Any,
    output: str | os.PathLike[str],
    *,
    images: str | os.PathLike[str],
    annotations: str | os.PathLike[str] | None = None,
    max_ap_loss: float = 0.5,
    max_images: int = 150,
    time_limit: float | None = None,
    formats: Sequence[str] = (),
    precisions: Sequence[str] = (),
    category_ids: Sequence[int] | None = None,
    pixel_range: PixelRange | None = None,
    threads: int | None = None,
    report: Destination = None,
    progress: Callable[[str], None] | None = None,
    config: Any = None,
    **model_options: Any,
) -> Manifest:
    """Publish in `output` the fastest artifact that loses at most `max_ap_loss` points of AP.

    `model` is as for `export`, and `model_options` are those of `build_model`. `time_limit` is in
    minutes. The budget also holds on images that the search did not use, and no class or object
    size may collapse; if nothing else fits, the exact model is published. The manifest's `tuning`
    says what was chosen. Without `annotations`, the model's confident detections count as true.
    Label maps have the budget in points of mIoU and PQ. `report` names an HTML file.
    """
    started, say = time.monotonic(), progress or (lambda _message: None)
    threads = usable_cores() if threads is None else threads
    if not 0 <= max_ap_loss <= 100 or threads < 1 or not (time_limit is None or time_limit > 0):
        raise InputError("--max-ap-loss is from 0 to 100; --threads and --time-limit are over 0")

    late = []

    def is_before(share: float) -> bool:
        late.append(time.monotonic() - started >= share * 60 * (time_limit or math.inf))
        return not late[-1]

    format_for(ExportSettings(format=str(PLAIN.format)))
    if not finalists(Shortcuts(), list(formats), list(precisions)):
        raise InputError(
            "this machine can run none of those formats in those precisions\n"
            "  Leave out --format and --precision to try all that it can."
        )
    with staged(output, [name for one in ("onnx", *formats) for name in get_format(one).files]):
        pass  # a folder that cannot take the winner is refused before the search
    if os.path.lexists(home := Path(output).expanduser() / _WORK_FOLDER) and not home.is_dir():
        raise InputError(
            f"{home} is where the search keeps its work, and is no folder\n"
            "  Move it away, or choose another output folder."
        )
    given_range = checked_range(pixel_range)
    before = torch.get_num_threads()
    try:
        with reporting(report, output) as page, random_state_kept():
            say("building the model")
            torch.set_num_threads(threads)
            model, info = resolve(model, config, ModelOptions(**model_options))
            rule, kinds = info.rule, _kinds(model, info)
            read = partial(
                read_image, channels=rule.channels, dtype=rule.pixel_type, pixel_range=given_range
            )
            data = read_data(
                annotations, images, max_images, info.labels, read, kinds, category_ids
            )
            runner = CandidateRunner(model, info, data, home, threads, given_range)
            selection = Selection(runner, max_ap_loss, annotations is not None, say)
            steps = steps_for(model, rule)
            if at_risk := unmeasured(selection.outputs, data.truth.tasks):
                tell(
                    f"nothing measures the model's {' and '.join(at_risk)} here, so its size, "
                    "levels and precision stay as they are"
                )
                steps = {**steps, "size": [], "dropped_levels": []}
            descend(steps, selection.screen, lambda: is_before(_SCREENING_ENDS))
            allowed = ["fp32"] if at_risk or is_quantized(model) else list(precisions)
            wanted = finalists(selection.boldest_confirmed(), list(formats), allowed)
            plain = [PLAIN] if "onnx" in (formats or ["onnx"]) else []
            in_time = selection.try_exports(
                list(dict.fromkeys([*wanted[:1], *plain, *wanted[1:]])),
                lambda number: number <= len(plain) or is_before(_EXPORTS_END),
            )
            if any(late) or not in_time:
                tell("the time limit cut the search short; repeat it to go on")
            return publish(selection, *selection.winner(exact_ones(list(formats))), output, page)
    finally:
        torch.set_num_threads(before)


def _kinds(model: Any, info: ModelInfo) -> set[str]:
    found = None
    if info.proposal_limit is None:
        found = Reference(working_copy(model, None, False), info)(
            info.rule.at_depth(drawn_scene(96, 400, 0, info.rule.channels))
        )
    kinds = {"semantic", "panoptic"} & {*found.outputs} if found is not None else set()
    if found is not None and "scores" in found.outputs and found.boxes.shape[1] == 4:
        present = {"box": True, "mask": found.has_masks, "keypoints": found.keypoints is not None}
        kinds |= {kind for kind in present if present[kind]}
    if not kinds:
        raise InputError(
            "tuning needs a model that finds upright boxes or a label map in an image alone\n"
            "  Export with other sizes yourself, and compare the artifacts with `d2trace bench`."
        )
    return kinds
