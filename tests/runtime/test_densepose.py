import base64
import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from d2trace.errors import InputError
from d2trace.manifest import Labels, TensorSpec
from d2trace.runtime.bulk import run
from d2trace.runtime.densepose import OUTPUTS
from d2trace.runtime.detections import Detections
from d2trace.runtime.draw import draw
from d2trace.runtime.images.reading import read_image
from d2trace.runtime.records import to_record
from d2trace.signature import Signature

SIZE = (150, 120)
BOXES = np.float32([[3.7, 2.9, 90.2, 140.5], [60.5, 80, 120, 150], [9, 9, 9.5, 14], [119.9] * 4])


def people(count=4):
    random = np.random.default_rng(0)
    maps = [random.random((count, planes, 14, 14), np.float32) for planes in (2, 25, 25, 25)]
    return Detections(SIZE, {"boxes": BOXES[:count], **dict(zip(OUTPUTS, maps))})


def test_parts_and_charts_are_those_of_torchs_resize():
    found, whole = people(), np.zeros((3, *SIZE), np.float32)
    for index, (size, corner) in enumerate(
        zip([(137, 86), (70, 59), (5, 1), (1, 1)], [(2, 3), (80, 60), (9, 9), (119, 119)])
    ):
        coarse, fine, u, v = (
            F.interpolate(torch.tensor(found.outputs[name][[index]]), size, mode="bilinear")[0]
            for name in OUTPUTS
        )
        labels = fine.argmax(0) * (coarse.argmax(0) > 0)
        uv = torch.cat([u.gather(0, labels[None]), v.gather(0, labels[None])]) * (labels > 0)
        person = found.densepose[index]
        assert person[:2] == corner and np.array_equal(person.labels, labels)
        np.testing.assert_allclose(person.uv, uv, atol=1e-5)
        ys, xs = labels.numpy().nonzero()
        whole[:, ys + corner[0], xs + corner[1]] = torch.cat([labels[None], uv])[:, ys, xs]
    assert len(np.unique(whole[0])) == 25 and np.array_equal(found.densepose.labels, whole[0])
    np.testing.assert_allclose(found.densepose.uv, whole[1:], atol=1e-5)


@pytest.mark.parametrize("style", ["parula", "viridis"])
def test_pictures_have_opencvs_colours(style):
    cv2 = pytest.importorskip("cv2")
    parts = people().densepose
    levels = (parts.labels * (255 / 24)).astype(np.uint8)
    wanted = cv2.applyColorMap(levels, getattr(cv2, f"COLORMAP_{style.upper()}"))[..., ::-1].copy()
    wanted[parts.labels == 0] *= style == "viridis"
    assert np.array_equal(parts.picture(style), wanted)


def test_nobody_and_other_models():
    assert not np.asarray(people(0).densepose.picture()).any()
    assert Detections(SIZE, {"boxes": BOXES}).densepose is None


def test_records_and_drawings_hold_the_parts():
    found = people()
    entry, person = to_record(found, "a.png")["detections"][1], found.densepose[1]
    iuv = np.asarray(Image.open(io.BytesIO(base64.b64decode(entry["densepose"].pop("iuv")))))
    assert "extras" not in entry and entry["densepose"] == {"top": 80, "left": 60}
    assert np.array_equal(iuv[..., 0], person.labels)
    assert np.abs(iuv[..., 2] / 255 - person.uv[1]).max() <= 1 / 255
    drawn = np.asarray(draw(np.zeros((*SIZE, 3), np.uint8), found))
    assert drawn[found.densepose.labels > 0].any(1).mean() > 0.95


class Predictor:
    manifest = SimpleNamespace(batch=None, checksums={}, labels=Labels())
    signature = Signature(
        (TensorSpec("image", "uint8", [*SIZE, 3]),), [TensorSpec(n, "float32", []) for n in OUTPUTS]
    )

    read, inputs = staticmethod(read_image), {}

    def __call__(self, *_inputs):
        return people()


def test_predict_writes_numbers_without_loss(tmp_path, monkeypatch):
    monkeypatch.setattr("d2trace.runtime.pool.Predictor", lambda *_, **__: Predictor())
    Image.new("RGB", SIZE[::-1]).save(photo := tmp_path / "a.jpg")
    run.predict("out", photo, draw=tmp_path / "parts", densepose="labels")
    assert np.array_equal(Image.open(tmp_path / "parts/a.jpg.png"), people().densepose.labels)
    for options, message in [({"densepose": "jet"}, "parula"), ({"densepose": "iuv"}, "--draw")]:
        with pytest.raises(InputError, match=message):
            run.predict("out", photo, **options)
