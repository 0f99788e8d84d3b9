import pickle

import numpy as np
import pytest

import d2trace
from d2trace.runtime.detections import Detections
from d2trace.runtime.tiles.tiling import Tiling
from d2trace.verify.judges.overlaps import box_iou
from tests.paths import DATA

ARTIFACT = DATA / "v1" / "onnx"


def see_painted_objects(crops):
    """A perfect model: each grey level is one object, as far as the tile shows it."""
    (crop,) = crops
    levels = np.unique(crop[crop > 0])
    masks = crop[None, ..., 0] == levels[:, None, None]
    spans = [(np.flatnonzero(mask.any(0)), np.flatnonzero(mask.any(1))) for mask in masks]
    boxes = np.array([[x[0], y[0], x[-1] + 1, y[-1] + 1] for x, y in spans], np.float32).reshape(
        -1, 4
    )
    outputs = {"boxes": boxes, "scores": (levels / 255).astype(np.float32), "masks": masks}
    outputs |= {"classes": np.zeros(len(levels), int), "semantic": crop[..., 0].astype(np.int32)}
    outputs["keypoints"] = np.concatenate([boxes[:, :2], boxes[:, :1] * 0], 1)[:, None]
    return [Detections(crop.shape[:2], outputs)]


def painted(seed=0, large=(slice(215, 290), slice(20, 390))):
    """By default, the large object fits in no tile."""
    random, image = np.random.default_rng(seed), np.zeros((300, 410, 1), np.uint8)
    for level, (row, column) in enumerate(np.ndindex(5, 10), 1):
        (top, left), (height, width) = random.integers(0, 10, 2), random.integers(8, 30, 2)
        image[40 * row + top :, 40 * column + left :][:height, :width] = level
    image[large] = 200
    return image


def with_outputs(add, per_image=()):
    """The perfect model, with what `add` makes of its result."""

    def detect(crops):
        (found,) = see_painted_objects(crops)
        outputs = found.outputs | add(found)
        return [Detections(found.image_size, outputs, per_image=per_image)]

    return detect


def in_tiles(detect, image):
    return Tiling((100, 120), 0.25).run(detect, image, 1)


CUT_IN_EACH_TILE = slice(215, 290), slice(50, 150)


@pytest.mark.parametrize("seed", range(8))
def test_each_object_is_found_once_and_whole_wherever_the_seams_fall(seed):
    image = painted(seed)
    found = Tiling((100, 120), 0.25).run(see_painted_objects, image, 1)
    (whole,) = see_painted_objects([image])
    np.testing.assert_array_equal(found.boxes, whole.boxes[::-1])
    np.testing.assert_array_equal(found.masks, whole.masks[::-1])
    np.testing.assert_array_equal(found.semantic, whole.semantic)
    assert np.abs(found.keypoints[1:, 0, :2] - found.boxes[1:, :2]).max() < 30


@pytest.mark.parametrize("seed", range(4))
def test_cut_objects_that_are_taken_for_another_class_are_no_further_objects(seed):
    areas = np.bincount((image := painted(seed, CUT_IN_EACH_TILE)).ravel(), minlength=256)

    def misjudge(found):
        seen = found.masks.sum((1, 2)) / areas[(found.scores * 255).round().astype(int)]
        return {"classes": (seen < 0.5).astype(int)}

    found, (whole,) = in_tiles(with_outputs(misjudge), image), see_painted_objects([image])
    np.testing.assert_array_equal(found.boxes, whole.boxes[::-1])
    assert not found.classes[1:].any()


def test_the_best_view_decides_between_one_class_and_two():
    def detect(crops):
        (found,) = see_painted_objects(crops)
        twice = found[[0, 0]] if len(found) and found.boxes[0, 0] < 10 else found
        return [Detections(found.image_size, twice.outputs | {"classes": np.arange(len(twice))})]

    image = np.zeros((100, 210, 1), np.uint8)
    image[40:50, 95:105] = 9
    assert in_tiles(detect, image).classes.tolist() == [0]
    assert in_tiles(detect, image[:, 90:]).classes.tolist() == [0, 1]


def test_each_keypoint_of_a_joined_object_is_from_the_tile_that_sees_it():
    def ends(found):
        x = found.boxes[:, ::2]
        return {"keypoints": np.stack([x, found.boxes[:, 1::2], (x > 0) & (x < 120)], 2)}

    points = in_tiles(with_outputs(ends), painted()).keypoints[0]
    assert points[:, 0].tolist() == [20, 390]


def own_fields(found):
    centres, sides = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2, np.diff(found.boxes[:, ::2])
    levels = (found.scores * 255).round().astype(int)
    return {
        "centres": centres,
        "rows_first": found.boxes[:, [1, 0]].astype(np.int64) + 1,
        "circle": np.hstack([centres, sides / 2]),
        "tip": np.where(levels[:, None] % 2, centres, -1),  # every other object has none
        "unseen": np.where(levels[:, None] == 7, centres, np.nan),
        "area": found.masks.sum((1, 2)),
        "one_hot": np.eye(256, dtype=np.float32)[levels],
        "is_odd": levels % 2 > 0,
    }


def test_own_fields_are_those_of_the_whole_image():
    detect, image = with_outputs(own_fields), painted(large=CUT_IN_EACH_TILE)
    found, (whole,) = in_tiles(detect, image), detect([image])
    assert found.extras.keys() == whole.extras.keys()
    for name, values in whole.extras.items():
        np.testing.assert_array_equal(found.extras[name], values[::-1], name, strict=True)


def test_noise_neither_hides_a_point_nor_passes_for_one():
    random = np.random.default_rng(0)

    def noisy(found):
        points = own_fields(found)["centres"] + random.uniform(-4, 4, (len(found), 2))
        return {"points": points, "noise": random.uniform(100, 200, (len(found), 500))}

    found = in_tiles(with_outputs(noisy), painted(large=CUT_IN_EACH_TILE))
    np.testing.assert_allclose(found.extras["points"], own_fields(found)["centres"], atol=4)
    assert found.extras["noise"].max() <= 200


@pytest.mark.parametrize("unit", [1.25, 0.9, 1 / 120])
def test_coordinates_in_another_unit_are_refused(unit):
    detect = with_outputs(lambda found: {"corner": found.boxes[:, 2:] * unit})
    with pytest.raises(d2trace.InputError, match="corner depends on where"):
        in_tiles(detect, painted(large=CUT_IN_EACH_TILE))


def test_own_fields_are_never_those_of_a_piece():
    with pytest.raises(d2trace.InputError, match="is 75x370(.|\n)*larger --tile"):
        in_tiles(with_outputs(own_fields), painted())


@pytest.mark.parametrize("kind", ["with detections", "listed", "by divisor"])
def test_a_panoptic_map_has_one_segment_for_each_object(kind):
    def panoptic(found):
        rows = np.arange(len(found))
        ids = (found.masks * (rows + 1)[:, None, None]).sum(0)
        if kind == "by divisor":
            return {"panoptic": np.where(ids, ids, 7000).astype(np.int32)}
        things = [[n + 1, 1, 0, n if kind == "with detections" else -1, 0] for n in rows]
        segments = np.array([*things, [99, 0, 7, -1, 0]])
        return {"panoptic": np.where(ids, ids, 99).astype(np.int32), "segments": segments}

    found = in_tiles(with_outputs(panoptic), image := painted())
    assert len(found.segments) == len(np.unique(image))
    for segment in found.segments:
        (level,) = np.unique(image[found.panoptic == segment["id"]])
        assert segment["area"] == (image == level).sum()
        assert (segment["isthing"], segment["category_id"]) == ((True, 0) if level else (False, 7))
        assert segment.get("score", 0) == np.float32(level / 255 * (kind == "with detections"))


def test_own_maps_are_joined_and_other_results_are_kept_for_each_tile():
    def whole(found):
        return {"depth": found.semantic[None] / 2, "count": np.array(len(found))}

    found = in_tiles(with_outputs(whole, ("depth", "count")), image := painted())
    np.testing.assert_array_equal(found.image_extras["depth"][0], image[..., 0] / 2)
    for number, (x0, y0, x1, y1) in enumerate(found.image_extras["tile_windows"]):
        assert found.image_extras[f"count.{number}"] == len(np.unique(image[y0:y1, x0:x1])) - 1
    assert not found.extras and len(found[:2].to_record()["image_extras"]) == number + 3


def test_an_empty_image_and_one_smaller_than_a_tile():
    found = Tiling((100, 100), 0.25).run(see_painted_objects, np.zeros((40, 250, 1), np.uint8), 1)
    assert found.boxes.shape == (0, 4) and found.masks.shape == (0, 40, 250)


def test_small_objects_in_a_large_image_need_tiles_and_the_user_is_told(caplog):
    image, (ys, xs) = np.full((900, 1300, 3), 64, np.uint8), np.ogrid[:900, :1300]
    centres = np.array([(x, y) for x in range(70, 1300, 190) for y in range(60, 900, 190)])
    for x, y in centres:
        image[(xs - x) ** 2 + (ys - y) ** 2 < 22**2] = (230, 60, 90)
    whole = d2trace.load(ARTIFACT, threads=1)
    assert len(whole(image)) < len(centres) / 2 and len(whole(image)) < len(centres)
    assert caplog.text.count("--tile 192") == 1
    tiled = pickle.loads(pickle.dumps(d2trace.load(ARTIFACT, threads=1, tile=(192, 256))))
    found = tiled(image)
    assert len(found) == len(centres) and caplog.text.count("--tile") == 2
    assert box_iou(np.hstack([centres - 22, centres + 22]), found.boxes).max(1).min() > 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": 8}, "32 or more"),
        ({"tile": 99, "overlap": 1}, "up to 0.5"),
        ({"overlap": 0.2}, "Add --tile"),
    ],
)
def test_bad_tiles_are_refused(options, message):
    with pytest.raises(d2trace.InputError, match=message):
        d2trace.load(ARTIFACT, **options)
