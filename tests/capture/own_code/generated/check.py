"""Exports one program, and compares the file with eager. Shares no code with the verifier."""

import importlib.util
import inspect
import itertools
import re
import sys
import tempfile
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

import d2trace
from d2trace.manifest import Labels
from d2trace.models.info import InputRule, ModelInfo
from tests.capture.own_code.generated import stub
from tests.capture.own_code.generated.sides import Sides

RIGHT, WRONG, CRASHED = "exported and right", "WRONG", "raw traceback"
REFUSED, UNPROVEN, MISMATCH = "refused at capture", "refused as unproven", "caught as a mismatch"
FAULTS = (WRONG, CRASHED)
ALWAYS_COMPARED = 60  # images; of the others, those that take a new path
_numbers = itertools.count()


@dataclass(frozen=True)
class Outcome:
    kind: str
    message: str = ""
    names_line: bool = False
    sides: int = 0  # in the source, including those that nothing can reach
    reached: int = 0

    @property
    def cause(self):
        """The message's gist, alike for programs that fail alike."""
        lines = self.message.strip().splitlines() or [""]
        if self.kind == CRASHED:
            lines = [line for line in lines if re.match(r"[\w.]+(Error|Exception)?: ", line)][-1:]
        gist = next((line for line in lines if "stand in the way" not in line), "")
        return re.sub(r"`[^`]*`|(?<!\w)\d[\w.]*", "_", gist)[:150]


def _as_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1).float()


@cache
def _inputs():
    return [(image, _as_tensor(image)) for image in stub.images()]


def _eager(model, pixels):
    with torch.no_grad():
        (result,) = model([{"image": pixels, "height": pixels.shape[1], "width": pixels.shape[2]}])
    found = result.pop("instances")
    result.update(boxes=found.pred_boxes.tensor, scores=found.scores, classes=found.pred_classes)
    return {name: value.numpy() for name, value in result.items()}


def survey(source):
    """The inputs to compare on, how many sides there are, and how many of them the inputs reach.

    Raises if the program is not valid, which is the grammar's fault.
    """
    sides, chosen, paths = Sides(source), [], set()
    model = sides.program().eval()
    for number, (image, pixels) in enumerate(_inputs()):
        sides.taken.clear()
        outputs = _eager(model, pixels)
        assert all(np.isfinite(value).all() for value in outputs.values()), source
        assert len(set(outputs["scores"])) == len(outputs["scores"]), source
        path = frozenset(sides.taken), len(outputs["scores"]), np.count_nonzero(image)
        if number < ALWAYS_COMPARED or path not in paths:
            chosen.append((image, pixels))
        paths.add(path)
    return chosen, 2 * sides.tests, len(set().union(*(path[0] for path in paths)))


@contextmanager
def built(source, folder):
    """A model from a new file, so that it shares no state with an earlier one."""
    file = folder / f"program_{next(_numbers)}.py"
    file.write_text(source)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        model = module.Program().eval()
        model.d2trace_info = ModelInfo(InputRule("RGB"), Labels(["a", "b", "c"]))
        yield model
    finally:
        del sys.modules[file.stem]


def _difference(expected, found):
    for name, value in expected.items():
        other = found.get(name)
        if other is None or other.shape != value.shape:
            same = False
        elif value.dtype.kind == "f":
            # "real" is a sum whose terms may cancel.
            same = np.allclose(other, value, rtol=1e-5, atol=1e-3 if name == "real" else 1e-7)
        else:
            same = np.array_equal(other, value)
        if not same:
            return (
                f"{name} differs\n  eager: {value.tolist()}\n  file: {np.asarray(other).tolist()}"
            )
    return None


def compared(model, artifact, inputs):
    """How the artifact first differs from the model, or None."""
    # The generator is itself tried on releases with known faults, and some have no such option.
    asks = "trust_code" in inspect.signature(d2trace.load).parameters
    predictor = d2trace.load(artifact, **({"trust_code": True} if asks else {}))
    for image, pixels in inputs:
        expected = _eager(model, pixels)
        try:
            problem = _difference(expected, predictor(image).outputs)
        except Exception as error:
            problem = f"the file fails where eager runs\n  {error!r}"
        if problem:
            height, width = image.shape[:2]
            return f"{problem}\n  {height=}, {width=}, pixels={image[0, : stub.MOST, 0].tolist()}"
    return None


def _samples(source):
    """One everyday image. If the program finds nothing there, one more, as d2trace would ask."""
    model = Sides(source).program().eval()
    first = stub.sample()
    for image, pixels in [(first, _as_tensor(first)), *_inputs()]:
        if len(_eager(model, pixels)["scores"]):
            return [first] if image is first else [first, image]
    return [first]


def _refusal(error):
    if not isinstance(error, d2trace.VerificationError):
        return REFUSED
    return (
        MISMATCH
        if re.search("does not find|differ|fails|cannot open", str(error).split("\n")[0])
        else UNPROVEN
    )


def check(source, format="graphmodule"):
    inputs, sides, reached = survey(source)
    samples = _samples(source)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            with built(source, folder) as model:
                d2trace.export(model, folder / "out", format=format, sample_images=samples)
        except d2trace.D2TraceError as error:
            names_line = bool(re.search(r"program_\d+\.py:\d+", str(error)))
            return Outcome(_refusal(error), str(error), names_line, sides, reached)
        except Exception:
            return Outcome(CRASHED, traceback.format_exc(), False, sides, reached)
        with built(source, folder) as model:
            try:
                problem = compared(model, folder / "out", inputs)
            except Exception:
                return Outcome(CRASHED, traceback.format_exc(), False, sides, reached)
    return Outcome(WRONG if problem else RIGHT, problem or "", False, sides, reached)
