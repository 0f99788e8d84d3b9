"""Run on each torch release by `make test-versions`."""

import pytest
import torch

import d2trace
from d2trace.torch_export import exporting
from tests.families import build


@pytest.mark.slow
def test_mask_rcnn_exports_on_this_torch(tmp_path):
    assert d2trace.export(build("mask_rcnn"), tmp_path).verification["detections"] >= 10


def test_an_older_torch_is_told_which_version_it_needs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.1.2"))
    with pytest.raises(
        d2trace.InputError, match=r"needs torch {}\.{} ".format(*exporting.OLDEST_TORCH)
    ):
        d2trace.trace("demo")
