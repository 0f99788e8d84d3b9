"""A user's own compile of a graph gives what eager gives, on verification's cases."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import d2trace
from d2trace.capture.module import operators
from d2trace.capture.working_copy import working_copy
from d2trace.runtime.detections import Detections
from d2trace.tracing import torch_private
from d2trace.verify.detector.reference import Reference
from d2trace.verify.detector.suite import DetectorSuite
from d2trace.verify.driver import Verifier
from d2trace.verify.routes import Route


@pytest.mark.slow
@pytest.mark.parametrize("how", ["torch.compile", "aoti of the module", "aoti of the file"])
def test_the_compiled_demo_agrees_with_eager(how, tmp_path):
    if how.endswith("file") and torch.__version__ < (2, 14):
        pytest.skip("this torch raises for a convolution whose sizes have no example value")
    manifest = d2trace.export(model := d2trace.build_model("demo"), tmp_path, verify=False)
    module = d2trace.load_module(tmp_path)
    if how == "torch.compile":
        compiled = torch.compile(module, fullgraph=True, dynamic=True)
    else:
        assert torch_private.inductor_codecache  # the loader uses it without importing it
        if how.endswith("file"):
            program = torch.export.load(tmp_path / "model.pt2")
        else:
            free, example = torch.export.Dim.AUTO, torch.zeros(48, 64, 3, dtype=torch.uint8)
            program = torch.export.export(module, (example,), dynamic_shapes=[{0: free, 1: free}])
        compiled = torch_private.aoti_load(torch_private.aoti_compile(program))
        manifest = replace(manifest, thresholds={"fixed_score": manifest.thresholds["score"]})

    def opened(score_threshold=None):
        def run(image):
            module.score_threshold = 0.5 if score_threshold is None else score_threshold
            with torch.no_grad():
                outputs = compiled(torch.tensor(np.ascontiguousarray(image)))
            return Detections(image.shape[:2], {k: v.numpy() for k, v in outputs.items()})

        return run

    suite = DetectorSuite(manifest, Reference(working_copy(model, None, False)), {})
    report = Verifier(suite, [Route(how, opened)]).run()
    assert {0, 1} < {image["detections"] for image in report["images"]}


@pytest.mark.parametrize("kernel, stride, padding", [(3, 2, 1), (1, 2, 0), (2, 2, 0), (3, 3, 1)])
def test_the_pooling_for_compilers_is_torchs(kernel, stride, padding, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    geometry = [kernel] * 2, [stride] * 2, [padding] * 2, [1, 1], False
    for side in range(3, 9):
        maps = torch.randn(1, 2, side, 11 - side) - 3
        assert torch.equal(operators.max_pool2d(maps, *geometry), torch.max_pool2d(maps, *geometry))
