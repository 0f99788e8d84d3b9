"""Run on each torch release by `make test-versions`."""

import pytest
import torch

import d2trace
from d2trace.capture.graph import exporting
from tests.families import build


@pytest.mark.slow
def test_mask_rcnn_exports_on_this_torch(tmp_path):
    assert d2trace.export(build("mask_rcnn"), tmp_path).verification["detections"] >= 10


def test_an_older_torch_is_told_which_version_it_needs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.1.2"))
    with pytest.raises(d2trace.InputError, match=f"needs torch {exporting.TESTED_TORCH[0]} "):
        d2trace.trace("demo")


@pytest.mark.parametrize(("version", "notes"), [("2.10.1+cpu", 0), ("2.99.0a0+git1", 1)])
def test_an_untested_torch_gets_one_line(version, notes, monkeypatch, caplog):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    exporting.require_capture_support()
    exporting.require_capture_support()
    assert caplog.text.count(f"and not on this {version}\n") == len(caplog.records) == notes
