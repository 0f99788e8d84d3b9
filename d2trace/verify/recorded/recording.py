"""Makes an artifact's record: runs eager on a few scenes, and keeps them if the export agrees."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.capture.threshold.constant import threshold_moved
from d2trace.errors import VerificationError
from d2trace.manifest import RECORD_NAME, Manifest
from d2trace.models.scenes import drawn_scene, resized
from d2trace.signature import Signature
from d2trace.verify.cases import Jitter
from d2trace.verify.detector.reference import Reference
from d2trace.verify.driver import Verifier
from d2trace.verify.expected import Expected
from d2trace.verify.judges.lossy import DEFAULT_MAX_LOSS
from d2trace.verify.recorded.file import Recalled, Scene, to_bytes
from d2trace.verify.recorded.suite import RecordedSuite
from d2trace.verify.routes import Route
from d2trace.verify.scenes import photo

MOST_BYTES = 1_900_000  # without the user's own pictures
_SIDE = 144
# A usual photo, which the network sees at its full size; or, if those results do not fit, a strip.
_SIZES = (480, 640), (_SIDE + 43, _SIDE * 8 + 5)
_ENOUGH = 5  # detections; with fewer, the scene is recorded at a lower threshold
_RECORDED = (20, 5, 1)  # at that threshold; the first number that fits the file
NOTHING_RECORDED = "no results were recorded for `verify --recorded`, as {}"


class _Recorded(Scene):
    """Runs eager when a result is first asked for."""

    reference: Reference

    def rerun(self, jitter: Jitter | None) -> Expected:
        if jitter not in self.results:
            with threshold_moved(self.reference.model, self.threshold):
                expected = self.reference(self.image, jitter=jitter, **self.side_inputs)
            self.results[jitter] = _recalled(expected)
        return self.results[jitter]


def record(
    reference: Reference,
    manifest: Manifest,
    route: Route,
    samples: dict[str, np.ndarray],
    folder: Path,
) -> list[str]:
    """Writes the record into `folder`, or gives a note that says why not."""
    signature = Signature.of(manifest)

    def run(
        name: str, picture: np.ndarray, size: tuple[int, int], threshold: float | None = None
    ) -> Scene | None:
        scene = _Recorded(
            name, picture, size, threshold=threshold, ranges=reference.info.rule.ranges
        )
        scene.reference, scene.side_inputs = reference, signature.side_examples(scene.image)
        try:
            scene.rerun(None)
        except Exception:  # verification has said which inputs the model refuses
            return None
        return scene

    static = manifest.static and (manifest.static[0], manifest.static[1])

    def own_scenes(size: tuple[int, int]) -> Iterator[list[Scene | None]]:
        """Ever smaller choices."""
        picture = _mosaic(signature.channels, size)
        usual = run("shapes", picture, size)
        if usual is None or "score" not in manifest.thresholds:
            yield [usual]
            return
        nothing = run("no detections", picture[:_SIDE, :24], static or (6, 700), 1.0)
        weakest = (
            usual if len(usual.results[None]) >= _ENOUGH else run("shapes", picture, size, 0.0)
        )
        if weakest is usual:
            yield [usual, nothing]
        scores = np.unique(weakest.results[None].scores if weakest else [])[::-1]
        for count in _RECORDED:
            if weakest and len(scores):
                yield [_cut(weakest, scores, count, run), nothing]

    fitting = (
        scenes
        for size in ([static] if static else _SIZES)
        for choice in own_scenes(size)
        if choice[0] and len(to_bytes(scenes := [one for one in choice if one], None)) <= MOST_BYTES
    )
    scenes = next(fitting, [])
    for name, image in samples.items():
        image = resized(image, manifest.static) if manifest.static else image
        scenes += filter(None, [run(name, image, (image.shape[0], image.shape[1]))])
    if not scenes or signature.names("detection") and not any(len(s.results[None]) for s in scenes):
        cause = "no drawn scene gave results that fit in 2 MB"
        return [NOTHING_RECORDED.format(f"{cause}; add --sample-image and --record-samples")]
    return _write(scenes, manifest, route, folder)


def gives_again(
    reference: Reference, scenes: Sequence[Scene], manifest: Manifest, limit: float | None
) -> bool:
    """Whether `reference` still gives the results that were recorded."""

    def opened(score_threshold: float | None = None) -> Any:
        def run(image: np.ndarray, proposals: np.ndarray | None = None) -> Expected:
            return reference.at(score_threshold, image, proposals)

        vars(run)["batch"] = lambda images: [run(images[0])] * (manifest.batch or 1)
        return run

    try:
        Verifier(RecordedSuite(manifest, scenes), [Route(reference.name, opened)], limit).run()
    except VerificationError:
        return False
    return True


def keep_record(
    kept: Sequence[Scene], reference: Reference, manifest: Manifest, route: Route, folder: Path
) -> list[str]:
    """As `record`, with the scenes and results of an earlier one."""
    scenes = [_Recorded(**vars(scene)) for scene in kept]
    for scene in scenes:
        scene.reference = reference
    return _write(scenes, manifest, route, folder)


def _write(scenes: Sequence[Scene], manifest: Manifest, route: Route, folder: Path) -> list[str]:
    try:
        limit = _passing_limit(scenes, manifest, route)
    except VerificationError:
        if manifest.precision == "fp32":
            raise
        return [NOTHING_RECORDED.format(f"{manifest.precision} loses too much on drawn scenes")]
    (folder / RECORD_NAME).write_bytes(to_bytes(scenes, limit))
    return []


def _cut(scene: Scene, scores: np.ndarray, count: int, run: Any) -> Scene | None:
    """The scene at a threshold that about `count` of its falling `scores` pass, in a wide gap."""
    if len(scores) <= count:
        return run(scene.name, scene.picture, scene.size, max(float(scores[-1]) / 2, 0))
    last = count // 2 + int((-np.diff(scores[count // 2 : count + 1])).argmax())
    return run(
        scene.name, scene.picture, scene.size, float(np.clip(scores[last : last + 2].mean(), 0, 1))
    )


def _passing_limit(scenes: Sequence[Scene], manifest: Manifest, route: Route) -> float | None:
    """A lossy file may lose more on weak detections in drawn scenes than on the user's images."""
    suite = RecordedSuite(manifest, scenes)
    if manifest.precision == "fp32":
        Verifier(suite, [route]).run()
        return None
    usual = (manifest.verification or {}).get("max_loss", DEFAULT_MAX_LOSS)
    measured = Verifier(suite, [route], max(usual, 0.4)).run()["loss"].values()
    limit = max(usual, round(1.5 * max(measured, default=0), 2))
    Verifier(suite, [route], limit).run()
    return limit


def _mosaic(channels: int, size: tuple[int, int]) -> np.ndarray:
    """Up to six small pictures, side by side in about the proportions of `size`."""
    tiles = [drawn_scene(_SIDE, _SIDE, seed, channels) for seed in range(20, 26)]
    if channels == 3 and (portrait := photo()) is not None:
        tiles[1] = resized(portrait, (_SIDE, _SIDE))
    rows = 1 if size[1] >= 2 * size[0] else 2
    columns = int(np.clip(round(rows * size[1] / size[0]), 1, len(tiles) // rows))
    return np.vstack([np.hstack(tiles[row * columns :][:columns]) for row in range(rows)])


def _recalled(expected: Expected) -> Recalled:
    """Keeps of the heat maps and logits only what can prove a tie."""
    result = Recalled(
        expected.image_size, expected.outputs, expected.labels, [*expected.image_extras]
    )
    for name in ("scale", "outlined", "label_count"):
        setattr(result, name, getattr(expected, name))
    if expected.keypoints is not None:
        points, sides = expected.keypoints[..., :2], (expected.boxes[:, 2:] - expected.boxes[:, :2])
        sides = np.maximum(sides, 1 / expected.scale)
        pixel = sides / np.ceil(sides * expected.scale)
        result.tied_points = np.repeat(points[:, :, None], 9, 2)
        for row, (n, step) in product(range(len(points)), enumerate(product((-1, 0, 1), repeat=2))):
            ties = expected.keypoints_tie(row, moved := points[row] + pixel[row] * step)
            result.tied_points[row, ties, n] = moved[ties]
    if expected.semantic is not None:
        result.tied_labels = expected.runner_up()
    return result
