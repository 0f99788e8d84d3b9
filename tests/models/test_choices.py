"""The weights, augmentation and class names are those that were evaluated, or it is asked."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from d2trace.errors import InputError
from d2trace.models import zoo
from d2trace.models.build import build_model
from d2trace.models.handed_over import resolve, weights_record
from d2trace.models.weights.fingerprint import state_digest
from d2trace.models.weights.random_weights import initialise
from d2trace.settings import ModelOptions
from tests.configs import describe

STATE = load_file(zoo.DEMO_WEIGHTS)
KEY = "roi_heads.box_predictor.cls_score.weight"
AVERAGED = {**STATE, KEY: STATE[KEY] * 0.5}


def prefixed(prefix, state=AVERAGED):
    return {prefix + key: value for key, value in state.items()}


def test_augmentation_is_refused_until_it_is_turned_off():
    assert resolve("demo", None, ModelOptions())[1].notes == ()
    with pytest.raises(InputError, match="TEST.AUG.ENABLED False"):
        resolve("demo", None, ModelOptions(overrides=["TEST.AUG.ENABLED", True]))


@pytest.mark.parametrize(
    "content",
    [
        {"model": STATE, "ema_decay": 0.9, "ema_state": {KEY: AVERAGED[KEY]}},
        {"model": STATE, "model_ema": {**prefixed("module."), "n_averaged": torch.tensor(3)}},
        {"model": STATE, "ema": {"module": AVERAGED, "updates": 7}},
        {"state_dict": prefixed("module.", STATE), "state_dict_ema": prefixed("module.")},
        {"model": {**STATE, **prefixed("ema_model.")}},
        {**STATE, **{f"ema_{key.replace('.', '_')}": value for key, value in AVERAGED.items()}},
    ],
)
def test_one_must_choose_where_the_config_is_silent_on_ema(content, tmp_path):
    torch.save(content, tmp_path / "a.pth")
    with pytest.raises(InputError, match="Add --ema .*a.pth::plain"):
        build_model("demo", tmp_path / "a.pth")
    plain = build_model("demo", f"{tmp_path}/a.pth::plain")
    averaged = build_model("demo", tmp_path / "a.pth", ema=True)
    assert torch.equal(plain.state_dict()[KEY], STATE[KEY])
    assert torch.equal(averaged.state_dict()[KEY], AVERAGED[KEY])
    assert averaged.d2trace_info.source["ema"] is True


@pytest.mark.parametrize("evaluated", [True, False])
def test_the_config_says_whether_ema_weights_are_used(evaluated, tmp_path):
    torch.save({"model": STATE, "ema_state": AVERAGED}, file := tmp_path / "a.pth")
    keys = {"MODEL_EMA.ENABLED": True, "MODEL_EMA.USE_EMA_WEIGHTS_FOR_EVAL_ONLY": evaluated}
    overrides = [f"{key}={value}" for key, value in {**keys, "ALLOW_NEW_KEYS": True}.items()]
    model = build_model("demo", file, overrides)
    assert torch.equal(model.state_dict()[KEY], (AVERAGED if evaluated else STATE)[KEY])
    assert weights_record(model, file, False)["ema"] is evaluated
    if evaluated:
        with pytest.raises(InputError, match="holds only one set"):
            build_model("demo", overrides=overrides)


def test_zoo_weights_are_not_taken_for_the_result_of_training_on_other_data(tmp_path):
    torch.save({"model": STATE, "__author__": "Detectron2 Model Zoo"}, file := tmp_path / "a.pth")
    config = {"_BASE_": str(zoo.PRESETS / "demo.yaml"), "MODEL": {"WEIGHTS": str(file)}}
    (tmp_path / "my.yaml").write_text(json.dumps({**config, "DATASETS": {"TRAIN": ["mine"]}}))
    with pytest.raises(InputError, match="a.pth, which its training only starts from"):
        build_model(tmp_path / "my.yaml")


def test_a_compiled_part_loads(tmp_path):
    state = {k.replace("roi_heads.", "roi_heads._orig_mod."): v for k, v in AVERAGED.items()}
    torch.save({"model": state}, tmp_path / "a.pth")
    assert torch.equal(build_model("demo", tmp_path / "a.pth").state_dict()[KEY], AVERAGED[KEY])


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_an_archive_is_called_one(kind, tmp_path):
    (tmp_path / "job").mkdir()
    torch.save({}, tmp_path / "job/model_final.pth")
    with pytest.raises(InputError, match="is an archive, which holds .*model_final.pth"):
        build_model("demo", shutil.make_archive(tmp_path / "model", kind, tmp_path / "job"))


@pytest.mark.parametrize(
    "entry, message",
    [
        (None, "holds no EMA weights"),
        ({"shadow_params": [STATE[KEY]]}, "under the model's names"),
        ({**AVERAGED, "other.weight": STATE[KEY]}, "under the model's names"),
    ],
)
def test_ema_never_falls_back_to_the_plain_weights(entry, message, tmp_path):
    torch.save({"model": STATE, "ema": entry}, tmp_path / "a.pth")
    with pytest.raises(InputError, match=message):
        build_model("demo", tmp_path / "a.pth", ema=True)


def test_a_labels_file_of_the_wrong_length_and_no_names(tmp_path):
    config = shutil.copy(zoo.PRESETS / "demo.yaml", tmp_path / "my.yaml")
    assert "no class names" in describe(config).notes[0]
    (tmp_path / "my.labels.json").write_text(json.dumps({"class_names": ["a", "b"]}))
    with pytest.raises(InputError, match="has 2 class_names, and the model has 3"):
        describe(config)
    (tmp_path / "my.labels.json").write_text(json.dumps({"class_names": [" a ", "b", 3]}))
    assert describe(config).labels.class_names == ["a", "b", "3"]


def test_inherited_coco_names_are_only_for_the_zoos_weights():
    assert describe("mask_rcnn_r50").labels.class_names[0] == "person"
    assert describe("mask_rcnn_r50", own_weights=True).labels.class_names == []
    assert describe("mask_rcnn_r50", ["DATASETS.TRAIN", ("mine",)]).labels.class_names == []
    stated = describe("mask_rcnn_r50", ["DATASETS.TEST", ("coco_2017_val",)], own_weights=True)
    assert stated.labels.class_names[0] == "person"
    own = describe("mask_rcnn_r50", class_names=range(80))
    assert (own.notes, own.labels.class_ids, own.labels.class_names[1]) == ((), [], "1")


@pytest.mark.parametrize(
    "data_sets, first",
    [
        ("{TEST: [parts_val]}", []),
        ("{PRECOMPUTED_PROPOSAL_TOPK_TEST: 9}", []),
        ("{TRAIN: [parts_train]}", []),
        ("{TRAIN: [coco_2017_train]}", ["person"]),
        ("{TEST: [coco_2017_val]}", ["person"]),
    ],
)
def test_own_weights_get_coco_names_only_where_the_users_file_says_coco(tmp_path, data_sets, first):
    base = "zoo://COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml"
    (file := tmp_path / "mine.yaml").write_text(f"_BASE_: {base}\nDATASETS: {data_sets}")
    assert describe(file, own_weights=True).labels.class_names[:1] == first


def test_class_names_from_a_list_a_string_or_a_file(tmp_path):
    names = ["red cell", "Größe", "007"]
    (tmp_path / "names.txt").write_text("\r\n".join(names) + "\n\n", "utf-8-sig")
    for given in (names, ", ".join(names), tmp_path / "names.txt"):
        info = describe("demo", class_names=given)
        assert info.labels.class_names == info.source["class_names"] == names
        assert info.labels.class_ids == [1, 3, 7]
    for given, message in [("a,b", "2 names.* 3 classes"), ("a,,b", "empty"), ("x.CSV", "not a f")]:
        with pytest.raises(InputError, match=message):
            describe("demo", class_names=given)
    (tmp_path / "names.json").write_text('["a",\n"b",\n"c"]')
    with pytest.raises(InputError, match="one name on each line"):
        describe("demo", class_names=tmp_path / "names.json")


def test_the_state_digest_follows_values_and_not_their_layout():
    model = build_model("demo")
    recorded = model.d2trace_info.source["state_sha256"]
    assert state_digest(model.to(memory_format=torch.channels_last)) == recorded
    model.state_dict()[KEY][0, 0] += 1e-3
    assert state_digest(model) != recorded


class Queries(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_score = nn.Linear(192, 7)

    def forward(self, batch):
        return self.cls_score(batch[0]["image"])


def test_random_weights_centre_each_class_of_a_layer_with_queries():
    model, seen = Queries(), []
    model.register_forward_hook(lambda _, __, output: seen.append(output))
    initialise(model, describe("demo"))
    assert seen[0].shape == (3, 192, 7)
    assert seen[0].mean((0, 1)).abs().max() < 1e-3
    assert seen[0].std().item() == pytest.approx(1.5, abs=0.01)
