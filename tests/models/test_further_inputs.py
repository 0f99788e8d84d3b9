import json

import numpy as np
import pytest

import d2trace
from d2trace.cli import values
from d2trace.cli.main import main
from d2trace.models.zoo import DEMO_IMAGE, DEMO_WEIGHTS
from tests.capture.own_code.models import Spots, built, spots
from tests.parity import as_predictor


class ByTask(Spots):
    def forward(self, inputs):
        found = self.detect(inputs[0])
        return [{"instances": found[: {"few": 2, "many": 5}[inputs[0]["task"]]]}]


def test_a_fixed_value_reaches_the_graph_and_a_missing_key_is_named():
    model = built(ByTask)
    for task, count in [("few", 2), ("many", 5)]:
        assert len(as_predictor(d2trace.trace(model, inputs={"task": task}))(spots(9))) == count
    with pytest.raises(d2trace.InputError, match="reads 'task'.*\n.*--input task=VALUE"):
        d2trace.trace(model)


@pytest.mark.parametrize(
    "given", [{"image": 1}, {"a": [np.ones(3)]}, {"model.a": 1}, {"a": (1, 2)}, ["task=few"]]
)
def test_what_cannot_be_fixed_is_refused(given):
    with pytest.raises(d2trace.InputError, match="input"):
        d2trace.trace(built(ByTask), inputs=given)


def test_a_value_on_the_command_line_is_json_or_else_text():
    words = ["a=The task is x=y", "a=3", 'a="3"', 'a=["x", true]', "a=", "a=NaN"]
    wanted = ["The task is x=y", 3, "3", ["x", True], "", "NaN"]
    assert [values.named_value(word) for word in words] == [("a", one) for one in wanted]


PROJECT = """
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN

@META_ARCH_REGISTRY.register()
class FindsOneKind(GeneralizedRCNN):
    def forward(self, inputs):
        found = super().forward(inputs)[0]["instances"]
        return [{"instances": found[found.pred_classes == inputs[0]["kind"]]}]
"""


@pytest.mark.slow
def test_the_command_records_a_value_and_verify_uses_it_again(tmp_path, capsys):
    (code := tmp_path / "one_kind.py").write_text(PROJECT)
    out, own = str(tmp_path / "out"), ["--import", str(code)]
    words = ["trace", "--config", "demo", *own, "--format", "onnx", "--output", out]
    words += ["MODEL.META_ARCHITECTURE", "FindsOneKind"]
    for weights in (["--random-weights"], ["--weights", str(DEMO_WEIGHTS)]):
        assert main([*words, *weights]) == 2 and "--input kind=VALUE" in capsys.readouterr().err
    assert main([*words, *weights, "--input", "kind=1"]) == 0
    assert set(d2trace.load(out)(DEMO_IMAGE).classes) == {1}
    assert json.loads((tmp_path / "out/manifest.json").read_text())["source"]["inputs"] == {
        "kind": 1
    }
    assert main(["verify", out, *own]) == 0 and main(["verify", out, "--recorded"]) == 0
    assert main(["verify", out, *own, "--input", "kind=0"]) == 1
