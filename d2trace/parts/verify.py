"""Holds a part's artifact to the eager part. It reads results with code of its own."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from d2trace.errors import VerificationError
from d2trace.manifest import Manifest
from d2trace.parts.arguments import IMAGE_INDEX, Call, is_per_image, tensors_of
from d2trace.parts.axes import has_rows
from d2trace.parts.calls import without_rows
from d2trace.runtime.detections import Detections
from d2trace.torch_export.noise import SEED
from d2trace.tracing.watch import sides_taken
from d2trace.verify.branches import Seen, account, proven_at_export, sides_in_stand_ins, untaken
from d2trace.verify.candidates import Route, routes_to
from d2trace.verify.compare import compare
from d2trace.verify.expected import Expected
from d2trace.verify.matching import array_problem
from d2trace.verify.reading import WithScores, spread
from d2trace.verify.twins import Twins

Arrays = dict[str, np.ndarray]
_RENAMED = {"pred_boxes": "boxes", "proposal_boxes": "boxes", "scores": "scores"}
_RENAMED |= {"pred_classes": "classes", "pred_keypoints": "keypoints", "boxes": "boxes"}


def verify_part(
    part: nn.Module,
    calls: Sequence[Call],
    manifest: Manifest,
    routes: Sequence[Route],
    say: Callable[[str], None],
    not_covered: Sequence[str] = (),
    twins: Twins | None = None,
) -> dict[str, Any]:
    """Raises unless every route gives what `part` gives, in every call."""
    if rows := [spec.name for spec in manifest.inputs if has_rows(spec)]:
        calls = [*calls, without_rows(calls[-1], rows)]
    subject, opened = _Part(part, calls, manifest), {route.name: route.open() for route in routes}
    checked, untried, seen, varied = [], list(not_covered), dict[int, Seen](), False
    for number, call in enumerate(calls):
        say(f"verifying on {call.title}")
        try:
            expected, seen[number] = subject.watched(call)
        except (ValueError, AssertionError, RuntimeError) as error:
            if call.title != "no rows":
                raise
            untried.append(f"no rows, which the part itself refuses: {error}")
            continue
        found = subject.checked(call, expected, opened)
        varied |= any(one.size and np.ptp(one.astype(float)) > 0 for one in found.values())
        checked.append({"name": call.title, "values": sum(one.size for one in found.values())})
    if not varied:
        raise VerificationError(
            "the part gave only empty or constant results, which prove nothing\n"
            "  Pass --sample-image with a picture in which the model finds something, or lower "
            "--score-threshold."
        )
    missing = untaken(manifest.branches, seen.values())
    if twins is None:
        proven = proven_at_export(manifest, missing)
    else:
        wanted = untaken(manifest.branches, seen.values(), with_a_result=True)
        proven = twins.prove(subject, wanted, seen, say)
    return {
        "passed": True,
        "reference": "the eager part",
        "routes": list(opened),
        "calls": checked,
        "notes": [],
        "forced": account(manifest.branches, missing, proven)["forced"],
        "not_covered": untried,
    }


@dataclass(frozen=True)
class _Part:
    """For `Twins`, a case is a place in `calls`."""

    eager: nn.Module
    calls: Sequence[Call]
    manifest: Manifest

    def watched(self, call: Call, stand_ins: bool = True) -> tuple[Any, Seen]:
        with sides_taken(branches := self.manifest.branches) as sides:
            expected = _eager(self.eager, call)
        if stand_ins:
            sides |= sides_in_stand_ins(
                branches, self.eager, lambda: self.watched(call, False)[1].sides
            )
        return expected, Seen(frozenset(sides), any(one.size for one in tree_leaves(expected)))

    def observe(self, case: int, stand_ins: bool) -> Seen:
        expected, seen = self.watched(self.calls[case], stand_ins)
        if any(np.isnan(one).any() for one in tree_leaves(expected)):
            raise VerificationError("the part gives NaN")
        return seen

    def compare(self, case: int, folder: Path, manifest: Manifest) -> None:
        call, opened = (
            self.calls[case],
            {one.name: one.open() for one in routes_to(folder, manifest)},
        )
        replace(self, manifest=manifest).checked(call, _eager(self.eager, call), opened)

    def checked(self, call: Call, expected: Any, opened: dict[str, Any]) -> Arrays:
        """What the artifacts give. Raises unless each gives `expected`."""
        part, manifest = self.eager, self.manifest
        thresholds = {name.removeprefix("fixed_"): v for name, v in manifest.thresholds.items()}
        if hasattr(part, "post_nms_topk"):
            thresholds = {"nms": part.nms_thresh, "max_detections": part.post_nms_topk[False]}
        for route, artifact in opened.items():
            inputs = {name: tensor.numpy().copy() for name, tensor in tensors_of(call).items()}
            try:
                found = artifact(**{spec.name: inputs[spec.name] for spec in manifest.inputs})
            except Exception as error:  # each runtime has its own exception classes
                raise VerificationError(
                    f"the export fails to run on {call.title}\n  {str(error).strip()}"
                ) from error
            if problem := _problem(
                expected, found, inputs, thresholds, partial(_eager, part, call)
            ):
                raise VerificationError(
                    "the export does not give what the part gives\n"
                    f"  on {call.title}, run by {route}: {problem}\n  Nothing was published."
                )
        return found


def _eager(part: nn.Module, call: Call, jitter: tuple[int, float] | None = None) -> Any:
    """Arrays by name, or a list with those of each image. `jitter` is as for a whole model."""
    call = copy.deepcopy(call)  # heads write into their arguments
    generator = torch.Generator().manual_seed(jitter[0] if jitter else 0)
    for value in call.leaves().values() if jitter else ():
        if jitter and isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            noise = 2 * torch.rand(value.shape, generator=generator) - 1
            value += noise * value.abs().max() * jitter[1] / 255
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(SEED)
        result = call.run(part)
    if isinstance(result, tuple):
        rest = [one for one in result if one is not None and (not isinstance(one, dict) or one)]
        result = rest.pop() if len(rest) == 1 else result
    if not is_per_image(result):
        return _arrays(result if hasattr(result, "items") else {"output": result})
    return [_arrays(one.get_fields() if hasattr(one, "has") else {"boxes": one}) for one in result]


def _arrays(members: Any) -> Arrays:
    arrays: Arrays = {}
    for key, value in members.items():
        spread(str(key), value, arrays)
    return arrays


def _problem(
    expected: Any, found: Arrays, inputs: Arrays, thresholds: dict[str, float], rerun: Any
) -> str | None:
    if isinstance(expected, dict):
        return _arrays_problem(expected, found)
    found = dict(found)
    counts = [len(next(iter(one.values()))) for one in expected]
    owners = found.pop(IMAGE_INDEX, np.repeat(np.arange(len(counts)), counts))
    for name in expected[0].keys() - found.keys():  # a field that the part only hands back
        whole = np.concatenate([one[name] for one in expected])
        if any(key.endswith(name) and np.array_equal(whole, inputs[key]) for key in inputs):
            found[name] = whole
    if any(len(rows) != len(owners) for rows in found.values()) or (owners >= len(counts)).any():
        return "the outputs' rows do not fit the images"
    for image, wanted in enumerate(expected):
        got = {name: rows[owners == image] for name, rows in found.items()}
        if wanted.keys() != got.keys() or "boxes" not in map(_RENAMED.get, wanted):
            problem = (
                _arrays_problem(wanted, got) if counts[image] or (owners == image).any() else None
            )
        else:  # ties may change the order of boxes, and which of them are kept
            detections = _detections(Detections, got)
            problem = compare(
                _detections(WithScores, wanted),
                detections,
                list(detections.outputs),
                thresholds,
                partial(_witness, rerun, image),
            ).problem
        if problem:
            return f"image {image + 1}: {problem}"
    return None


def _witness(rerun: Any, image: int, jitter: tuple[int, float]) -> Expected:
    return _detections(WithScores, rerun(jitter)[image])


def _arrays_problem(wanted: Arrays, got: Arrays) -> str | None:
    if wanted.keys() != got.keys():
        return f"outputs: {sorted(got)}, not {sorted(wanted)}"
    return next(filter(None, (array_problem(n, wanted[n], got[n]) for n in wanted)), None)


def _detections(cls: Any, fields: Arrays) -> Any:
    outputs = {_RENAMED.get(name, f"field {name}"): rows for name, rows in fields.items()}
    if "objectness_logits" in fields:
        outputs.setdefault("scores", np.exp(-np.logaddexp(0, -fields["objectness_logits"])))
    detections = cls((1, 1), outputs)
    if "pred_keypoint_heatmaps" in fields:
        detections.heatmaps = torch.tensor(fields["pred_keypoint_heatmaps"])
    return detections
