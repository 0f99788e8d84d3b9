import numpy as np
import pytest

import d2trace
from d2trace.examples import made_up, summary
from d2trace.models.further_inputs import with_inputs
from d2trace.models.info import InputRule, ModelInfo
from d2trace.models.preprocess import eager_inputs
from d2trace.settings import ExportSettings
from d2trace.signature import Signature
from d2trace.verify.detector.input_axes import with_input_specs
from tests.models import tensor_models as models
from tests.models.tensor_models import small, values, words


def asked(kind, given, **settings):
    model = small(kind)
    info = with_inputs(model.d2trace_info, given)
    return with_input_specs(model, info, ExportSettings(**settings))


@pytest.mark.parametrize(
    ("kind", "given", "shapes"),
    [
        (models.Prior, {"prior": np.ones(3, "f")}, [[3]]),
        (models.Fused, {"depth": values(48, 64)}, [["resized_height", "resized_width"]]),
        (models.LookedUp, {"depth": values(480, 640)}, [["height", "width"]]),
        (models.Stretched, {"depth": values(48, 64)}, [["depth_0", "depth_1"]]),
        (models.Switched, {"wanted": np.arange(3) != 1, "times": np.array(2)}, [[3], []]),
    ],
)
def test_the_model_shows_which_axes_are_free(kind, given, shapes):
    info = asked(kind, given)
    assert [spec.shape for spec in info.further] == shapes
    assert info.labels.class_names == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("kind", "given", "shapes"),
    [
        (models.Words, {"words": words(3)}, [["words_0", 4]]),
        (models.Words, {"words": np.ones((3, 4), "f")}, [["words_0", 4]]),
        (models.BiasedWords, {"words": words(3)}, [[3, 4]]),
        (models.ThreeWords, {"words": words(3)}, [[3, 4]]),
        (models.Synonyms, {"words": words(12)}, [[12, 4]]),
        (models.HeldWords, {"model.words": words(5).T}, [[4, "model.words_1"]]),
        (
            models.WordsWithBiases,
            {"words": words(5), "biases": values(5) / 9},
            [["words_0", 4], ["words_0"]],
        ),
    ],
)
@pytest.mark.parametrize("static", [None, (64, 64)])
def test_a_vocabulary_takes_the_names_away_even_at_a_fixed_length(kind, given, shapes, static):
    info = asked(kind, given, static=static)
    own = [list(one.shape) for one in given.values()]
    assert [spec.shape for spec in info.further] == (own if static else shapes)
    assert info.further[0].kind == "vocabulary" and not info.labels.class_names


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (models.Words, {"words": values(5, 3)}, r"fails with the example of words \(float32"),
        (models.Words, {"word": words(5)}, "--input words=FILE.npy"),
        (models.Words, {"words": np.ones((5, 4))}, 'float64.*\n.*astype."float32'),
        (models.Words, {"words": words(0)}, "is empty"),
        (models.Words, {"words": words(5) * np.inf}, "NaN or infinity"),
        (models.Words, {"words": "absent.npy"}, "cannot read the input 'words'"),
        (models.Words, {"words": np.array(["cat"])}, "array of numbers"),
        (models.HeldWords, {"model.word": words(5).T}, "holds no tensor 'word'"),
        (models.HeldWords, {"model.words": words(5)}, r"own is float32 of \[4, 3\]"),
        (models.HeldWords, {"model.gain": values(4)}, "stages.0.gain and stages.1.gain"),
    ],
)
def test_an_example_that_does_not_fit_is_refused(kind, given, message):
    with pytest.raises(d2trace.InputError, match=message):
        asked(kind, given)


def test_a_file_is_never_unpickled(tmp_path):
    np.save(file := tmp_path / "words.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(d2trace.InputError, match="cannot read the input 'words'"):
        asked(models.Words, {"words": file})


def test_the_resized_size_is_detectron2s():
    rule = InputRule("RGB", 40, 67)
    for size in np.random.default_rng(0).integers(1, 120, (200, 2)).tolist():
        image = eager_inputs(ModelInfo(rule), np.zeros((*size, 3), np.uint8))["image"]
        sides = Signature((), rule=vars(rule)).sides(*size)
        assert (sides["resized_height"], sides["resized_width"]) == image.shape[1:]


def test_a_manifest_keeps_a_small_example_whole_and_little_of_a_large_one():
    assert np.array_equal(made_up(summary(values(3, 3)), "float32"), values(3, 3))
    kept = summary(values(300, 512))
    again = made_up(kept, "float32")
    assert len(kept.values) <= 256 and summary(again) == kept
    assert len(np.unique(again, axis=0)) == 300
