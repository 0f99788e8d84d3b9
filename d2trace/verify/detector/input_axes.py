"""Asks the eager model what it takes in each further tensor: which axes follow the image, which
may have any length, and whether its entries are the classes."""

from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import nn

from d2trace.capture.working_copy import working_copy
from d2trace.errors import InputError
from d2trace.examples import Arrays, other_values, stretched, summary, with_lengths
from d2trace.manifest import Labels, TensorSpec
from d2trace.models.further_inputs import HELD, does_not_run, held_tensors, map_axes, shape_guesses
from d2trace.models.info import ModelInfo
from d2trace.models.scenes import drawn_scene
from d2trace.settings import ExportSettings
from d2trace.signature import RESIZED_SIDES, SIDES, VOCABULARY, Signature, drawn_proposals
from d2trace.verify.detector.reference import Reference
from d2trace.verify.expected import Expected

Shapes = dict[str, list[Any]]
Axis = tuple[str, int]  # of the input with that name
_SMALL = (96, 400)  # narrow images are quick
_HEIGHTS = (448, 4096)  # of the image that is to outgrow the examples


def with_input_specs(model: nn.Module, info: ModelInfo, settings: ExportSettings) -> ModelInfo:
    """`info` with its `further`. A vocabulary takes away the names of the classes."""
    if not (examples := info.examples):
        return info
    copy = working_copy(model, settings.score_threshold, False)
    for name in (name for name in examples if name.startswith(HELD)):
        _check_held(copy, name, examples[name])
    probe = _Probe(Reference(copy, info), examples, settings.static)
    least = {} if settings.static else probe.free_axes()
    specs = []
    for name, shape in probe.shapes.items():
        own = {axis: least[axis] for axis in shape if axis in least}
        kind = VOCABULARY if probe.is_vocabulary(name, own) else "plain"
        kept = replace(summary(examples[name]), least=own)
        specs.append(TensorSpec(name, examples[name].dtype.name, shape, kind=kind, example=kept))
    if names := [spec.name for spec in specs if spec.kind == VOCABULARY]:
        note = (
            f"the input {names[0]!r} decides what the classes are, so the artifact has no names "
            "for them: a class is a place in that input"
        )
        old = info.labels
        labels = Labels([], [], [], old.keypoint_names, old.skeleton, old.label_divisor)
        notes = [one for one in info.notes if "--class-names" not in one]
        info = replace(info, labels=labels, notes=(*notes, note))
    return replace(info, further=tuple(specs))


def with_input_axes(model: nn.Module, info: ModelInfo) -> ModelInfo:
    """For uses that make no graph of the whole model, and so keep its notes and names."""
    return replace(info, further=with_input_specs(model, info, ExportSettings()).further)


def _check_held(model: nn.Module, key: str, example: np.ndarray) -> None:
    if not (held := held_tensors(model, key)):
        raise InputError(
            f"the model holds no tensor {key.removeprefix(HELD)!r}\n"
            f"  After `{HELD}`, give a name from its state_dict, or the end of one."
        )
    (path, first), *others = held.items()
    if differing := [other for other, value in others if not _is_same(first, value)]:
        raise InputError(
            f"{key} names tensors that differ, such as {path} and {differing[0]}\n"
            f"  Give each an input of its own, as in --input {HELD}{path}=FILE.npy"
        )
    dtype = str(first.dtype).removeprefix("torch.")
    changed = [n for n, (a, b) in enumerate(zip(first.shape, example.shape)) if a != b]
    if (dtype, first.ndim) != (example.dtype.name, example.ndim) or len(changed) > 1:
        raise InputError(
            f"the example of {key} is {example.dtype} of {list(example.shape)}, and the model's "
            f"own is {dtype} of {list(first.shape)}\n  Give it as the model holds it."
        )


def _is_same(one: Any, other: Any) -> bool:
    return one.dtype == other.dtype and one.equal(other)


class _Probe:
    """`shapes` has a number or a name for each axis. `arrays` go with `image`, and give `usual`."""

    def __init__(self, reference: Reference, examples: Arrays, static: Any) -> None:
        self.reference, self.examples = reference, examples
        self.signature = Signature((), rule=asdict(reference.info.rule))
        self.failure: Exception | None = None
        # A map that is looked up at boxes runs with any image smaller than itself.
        heights = [
            one.shape[axes[0]]
            for name, one in examples.items()
            if not name.startswith(HELD) and (axes := map_axes(one.shape))
        ]
        sizes = [static or _SMALL]
        if heights and not static:
            height = int(np.clip(2 * max(heights), *_HEIGHTS))
            sizes += [(height, height // 4)]
        for self.shapes in shape_guesses(examples, *([] if static else [SIDES, RESIZED_SIDES])):
            if all(self._start_at(size) for size in sizes[::-1]):
                return
        assert self.failure is not None
        raise does_not_run(examples, self.failure) from self.failure

    def free_axes(self) -> dict[str, int]:
        """Names them in `shapes`, and gives the least length of each."""
        lengths = {
            (name, axis): length
            for name, shape in self.shapes.items()
            for axis, length in enumerate(shape)
            if isinstance(length, int) and length > 1
        }
        groups = [[axis] for axis in lengths]
        for length, count in Counter(lengths.values()).items():  # as of weights and their biases
            groups += [[axis for axis in lengths if lengths[axis] == length]] * (count > 1)
        least = {}
        for group in groups:
            left = [(name, n) for name, n in group if isinstance(self.shapes[name][n], int)]
            if len(left) < min(len(group), 2):
                continue
            length = lengths[left[0]]
            # A table that is only looked up takes any greater length, so a shorter one must do too.
            shorter = sorted({n for n in (1, 2, length // 2) if n < length})
            if self._at(left, length + 3) is not None and (
                low := next((n for n in shorter if self._does_with(left, n)), None)
            ):
                least[label := "{}_{}".format(*left[0])] = low
                for name, axis in left:
                    self.shapes[name][axis] = label
        return least

    def _does_with(self, axes: list[Axis], length: int) -> bool:
        """A model that has its number of classes elsewhere too may run, and name the wrong ones."""
        if (result := self._at(axes, length)) is None:
            return False
        if max(_classes(result), default=0) < length or not _classes(self.usual):
            return True
        return not any(self._swaps_classes(*axis) for axis in axes)

    def is_vocabulary(self, name: str, least: dict[str, int]) -> bool:
        """If the classes change places with its entries, or end where it does. In doubt it is,
        as a wrong name is worse than none."""
        example = self.arrays[name]
        if example.dtype == bool:  # it can only choose among classes
            return False
        for axis, label in enumerate(self.shapes[name]):
            length = example.shape[axis]
            if label in (*SIDES, *RESIZED_SIDES) or length < 2:
                continue
            if not (found := _classes(self.usual)):
                if label in least or self._has_one_for_each_class(length):
                    return True
            elif self._renames(name, axis) or (
                max(found) < length and self._swaps_classes(name, axis)
            ):
                return True
            elif label in least and max(found) >= least[label]:
                shared = [(n, s.index(label)) for n, s in self.shapes.items() if label in s]
                fewer = self._at(shared, least[label])
                if fewer is not None and max(_classes(fewer)) < least[label]:
                    return True
        return False

    def _renames(self, name: str, axis: int) -> bool:
        """Whether another order of its entries gives the same box another class. That also shows
        where several entries stand for a class. One fraction cannot describe a class."""
        values = self.arrays[name]
        if values.dtype.kind == "f" and np.squeeze(values).ndim < 2:
            return False
        before = _class_by_box(self.usual)
        for other in (np.flip(values, axis), np.roll(values, values.shape[axis] // 2, axis)):
            after = self._run(self.arrays | {name: other.copy()}) if before else None
            classes = {} if after is None else _class_by_box(after)
            if any(classes.get(box, own) != own for box, own in before.items()):
                return True
        return False

    def _has_one_for_each_class(self, length: int) -> bool:
        labels = self.reference.info.labels
        return length - len(labels.class_names or labels.semantic_names) in (0, 1)

    def _swaps_classes(self, name: str, axis: int) -> bool:
        values, before = self.arrays[name], self.usual
        if (values == values.take([0], axis)).all():  # a blank example shows nothing
            others = (one for one in other_values(values) if (one != one.take([0], axis)).any())
            values = next(others, values)
            if (varied := self._run(self.arrays | {name: values})) is None or not _classes(varied):
                return False
            before = varied
        found, order = _classes(before), np.arange(values.shape[axis])
        best = max(found, key=found.__getitem__)
        if not 0 <= best < len(order):
            return False
        # The last may be the background.
        rivals = [n for n in range(max(len(order) - 1, 2)) if n != best]
        weakest = min(rivals, key=lambda n: found.get(n, -np.inf))
        order[[best, weakest]] = weakest, best
        if (after := self._run(self.arrays | {name: values.take(order, axis)})) is None:
            return False
        moved, output = _classes(after), "classes" if len(before) else "semantic"
        # A bias that stays behind may hide the swap, so one vector for each class is enough.
        is_weight = np.squeeze(values).ndim == 2 and self._has_one_for_each_class(len(order))
        has_turned = is_weight or moved.get(weakest, -np.inf) > moved.get(best, -np.inf)
        return has_turned and not np.array_equal(before.outputs[output], after.outputs[output])

    def _start_at(self, size: tuple[int, int]) -> bool:
        rule, sides = self.reference.info.rule, self.signature.sides(*size)
        self.image = rule.at_depth(drawn_scene(*size, 0, rule.channels))
        self.arrays = {
            name: stretched(self.examples[name], [sides.get(axis, axis) for axis in shape])
            for name, shape in self.shapes.items()
        }
        if (usual := self._run(self.arrays)) is not None:
            self.usual = usual
        return usual is not None

    def _at(self, axes: list[Axis], length: int) -> Expected | None:
        """None also if that leaves the model no class to find."""
        arrays = dict(self.arrays)
        for name in dict(axes):
            shape = [length if (name, n) in axes else m for n, m in enumerate(arrays[name].shape)]
            arrays[name] = with_lengths(arrays[name], shape)
        result = self._run(arrays)
        return None if result is None or _classes(self.usual) and not _classes(result) else result

    def _run(self, arrays: Arrays) -> Expected | None:
        """At a threshold of 0, so that the code for detections runs too."""
        takes_proposals = self.reference.info.proposal_limit is not None
        proposals = drawn_proposals(self.image) if takes_proposals else None
        try:
            result = self.reference.at(0.0, self.image, proposals, inputs=arrays)
            floats = (one for one in result.outputs.values() if one.dtype.kind == "f")
            if not all(np.isfinite(one).all() for one in floats):
                raise ValueError("it gives NaN or infinity")
        except InputError:
            raise
        except Exception as error:
            self.failure = self.failure or error
            return None
        return result


def _class_by_box(result: Expected) -> dict[tuple[float, ...], int]:
    """The best one. Boxes are rounded, as the order of a sum shows in their last digits."""
    if (boxes := result.outputs.get("boxes")) is None:
        return {}
    return {(*boxes[n].round(2).tolist(),): result.classes[n] for n in result.scores.argsort()}


def _classes(result: Expected) -> dict[int, float]:
    """Each with its best score, or else its number of pixels."""
    if not len(result) and result.semantic is not None:
        return dict(zip(*(one.tolist() for one in np.unique(result.semantic, return_counts=True))))
    order = result.scores.argsort()
    return dict(zip(result.classes[order].tolist(), result.scores[order].tolist()))
