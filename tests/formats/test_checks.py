"""A model's own `assert_fx_safe` checks hold in the formats that have no assertions."""

import onnx
import onnxruntime
import openvino
import pytest
import torch
from torch import nn

import d2trace
from d2trace import assert_fx_safe
from d2trace.capture.graph.shapes import require
from tests.formats.passes.graphs import saved

ODD_TEXT = 'too "bright" \\ für <us>\n& them'


class Checked(nn.Module):
    def forward(self, image):
        assert_fx_safe(image.max() < 100, ODD_TEXT)
        positive, negative, large = image[image > 0], image[image < 0], image[image > 10]
        assert_fx_safe(positive.shape[0] <= 7, "at most seven")
        assert_fx_safe(positive.shape[0] == 4, "exactly four")
        assert_fx_safe(negative.shape[0] == large.shape[0], "as many of each")
        assert_fx_safe((image == 0).sum().item() == 1, "one zero")
        return {"guarded": positive.view(2, 2), "free": image > 0, "bytes": image.abs().byte()}


class TracedTwice(Checked):
    def forward(self, image):
        image = image.clone()
        image[:1].mul_(1)  # a write through a view sends the graph through torch's tracer again
        return super().forward(image)


GOOD = torch.tensor([0.0, 1, 2, 3, 40, -1])
BAD = {
    ODD_TEXT: [0, 1, 2, 3, 400, -1],
    "at most seven": [0, *[1] * 9],
    "exactly four": [0, 1, 2, 3, -1, 40, 5],
    "as many of each": [0, 1, 2, 3, 4, -1],
    "one zero": [0, 0, 1, 2, 3, 4],
}


def stock_runtime(format, folder):
    if format == "onnx":
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        return lambda x: session.run(["free"], {"image": x})
    model = openvino.compile_model(folder / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request = model.create_infer_request()
    return lambda x: (request.start_async([x]), request.wait())


@pytest.mark.parametrize("module", [Checked(), TracedTwice()], ids=["plain", "traced_twice"])
@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_a_false_check_fails_the_call_with_its_message(format, module, tmp_path):
    run = saved(module, GOOD, [0], format, tmp_path)[0]()
    for message, values in BAD.items():
        with pytest.raises(d2trace.InputError) as raised:
            run(torch.tensor(values).float())
        assert message in str(raised.value)
        torch.testing.assert_close(run(GOOD), module(GOOD))
    stock = stock_runtime(format, tmp_path)
    for _ in range(2):  # a runtime may skip work on sizes that it has just seen
        with pytest.raises(Exception, match="one zero"):
            stock(torch.tensor(BAD["one zero"]).float().numpy())


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_a_check_in_a_branch_holds_only_there(format, tmp_path):
    def checked(x):
        assert_fx_safe(x.max() < 100, "too bright")
        return (x * 2,)

    class Branching(nn.Module):
        def forward(self, image):
            sides = checked, lambda x: (x + 1,)
            return {"y": torch.ops.higher_order.cond(image[0] > 0, *sides, (image,))[0]}

    run = saved(Branching(), GOOD, [0], format, tmp_path)[0]()
    assert run(torch.tensor([1.0, 5]))["y"].tolist() == [2, 10]
    assert run(torch.tensor([0.0, 500]))["y"].tolist() == [1, 501]
    with pytest.raises(d2trace.InputError, match="too bright"):
        run(torch.tensor([1.0, 500]))


@pytest.mark.parametrize("format", ["graphmodule", "torchscript", "onnx", "openvino"])
def test_a_check_on_values_or_sizes_holds_in_every_format(format, tmp_path):
    class Dim(nn.Module):
        def forward(self, image):
            assert_fx_safe(image.max() < 100, "too bright")
            assert_fx_safe(image[image < 0].shape[0] < 2, "too dark")
            return {"y": image + 1}

    run = saved(Dim(), GOOD, [0], format, tmp_path)[0]()
    assert torch.equal(run(GOOD)["y"], GOOD + 1)
    for bad in (GOOD * 10, -GOOD):
        with pytest.raises(Exception, match="too bright|too dark|assertion failed"):
            run(bad)


def test_the_tracers_own_facts_cost_nothing(tmp_path):
    class Informed(nn.Module):
        def forward(self, image):
            require(image[image > 0].shape[0] <= 7)
            assert_fx_safe(image.shape[0] == (image + 1).shape[0], "true for any size")
            return {"y": image.relu()}

    saved(Informed(), GOOD, [0], "onnx", tmp_path)
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node] == ["Relu"]


def test_openvino_on_one_thread_reports_each_error_and_recovers(tmp_path):
    class Pairs(nn.Module):
        def forward(self, image):
            return {"y": image[image > 0].reshape(2, 2)}

    run = saved(Pairs(), GOOD, [0], "openvino", tmp_path)[0]()
    for _ in range(2):
        assert run(GOOD)["y"].tolist() == [[1, 2], [3, 40]]
        for _ in range(2):
            with pytest.raises(RuntimeError, match="reshape"):
                run(torch.ones(6))


@pytest.mark.parametrize("stock", [False, True])
def test_off_the_cpu_a_check_is_copied_to_the_host_first(stock, tmp_path, monkeypatch):
    """On a GPU a failed one would end the CUDA context. "cpu:0" takes the path of such a device."""
    run = saved(Checked(), GOOD, [0], "graphmodule", tmp_path)[0](device="cpu:0", stock=stock)
    copied = []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copied.append(tensor) or tensor)
    with pytest.raises(RuntimeError, match="bright"):
        run(GOOD * 10)
    assert [one.item() for one in copied] == [False]
    torch.testing.assert_close(run(GOOD), Checked()(GOOD))
