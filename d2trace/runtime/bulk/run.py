"""`d2trace.predict`: run an artifact over images, folders and videos."""

import hashlib
import io
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations
from json import dumps, loads
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from PIL import Image
from tqdm import tqdm

from d2trace import __version__
from d2trace.errors import D2TraceError, InputError, naming_full_disk, tell
from d2trace.formats.base import require_extra
from d2trace.publish import sha256
from d2trace.runtime.bulk.files import (
    FileIndex,
    as_text,
    common_folder,
    find_images,
    read_proposals,
)
from d2trace.runtime.bulk.journal import Entry
from d2trace.runtime.bulk.label_maps import LabelMapFolder, check_has_label_maps, label_map
from d2trace.runtime.bulk.layouts import CocoDataSet, CocoResults, Csv, JsonLines
from d2trace.runtime.bulk.pictures import PictureFolder
from d2trace.runtime.bulk.results import Results, results_file
from d2trace.runtime.bulk.stream import Item, OutOfMemory, decode_ahead, describe, predict_each
from d2trace.runtime.bulk.video import is_video
from d2trace.runtime.class_choice import Classes, Threshold
from d2trace.runtime.densepose import NUMERIC_STYLES, DensePose, check_style
from d2trace.runtime.densepose import OUTPUTS as DENSEPOSE_OUTPUTS
from d2trace.runtime.detections import Detections
from d2trace.runtime.draw import DRAW_THRESHOLD
from d2trace.runtime.draw import draw as draw_on
from d2trace.runtime.images.depth import PixelRange
from d2trace.runtime.pool import PredictorPool
from d2trace.runtime.records import to_json
from d2trace.runtime.side_inputs import Inputs, check_complete
from d2trace.runtime.tiles.tiling import Tile
from d2trace.signature import Signature

PathLike = str | os.PathLike[str]
Painter = Callable[[np.ndarray, Detections], Image.Image]
_WORTH_A_POOL = 8  # images; with fewer, loading the model again takes longer than it saves


@dataclass
class Outcome:
    """How a run went. `total` counts images and frames, and `resumed` those that an earlier run
    had done. `errors` has a message for each that failed, and `counts` the detections by class.
    `records` holds the results if they went nowhere else."""

    total: int = 0
    resumed: int = 0
    errors: list[str] = field(default_factory=list)
    exit_status: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    records: list[dict[str, Any]] = field(default_factory=list, repr=False)

    @property
    def done(self) -> int:
        return self.total - len(self.errors)


def predict(
    artifact: PathLike,
    inputs: PathLike | Sequence[PathLike],
    *,
    json: PathLike | TextIO | None = None,
    csv: PathLike | None = None,
    dataset: PathLike | None = None,
    draw: PathLike | None = None,
    masks: PathLike | None = None,
    draw_threshold: float | None = None,
    densepose: str | None = None,
    annotations: PathLike | None = None,
    category_ids: Sequence[int | None] | None = None,
    proposals: PathLike | None = None,
    further_inputs: Inputs | None = None,
    tile: Tile | None = None,
    overlap: float | None = None,
    device: str = "cpu",
    threads: int | None = None,
    workers: int | None = None,
    score_threshold: Threshold | None = None,
    classes: Classes | None = None,
    pixel_range: PixelRange | None = None,
    trust_code: bool = False,
) -> Outcome:
    """Do what `d2trace predict` does, with its options as keywords.

    `json` is a .jsonl or .json file, or a stream for JSON Lines. A bad image does not raise: it is
    reported on stderr and in the outcome, and the run goes on. `further_inputs` is `--input`:
    each of its arrays serves all images.
    """
    sources: Sequence[PathLike] = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    paths = [os.fspath(source) for source in sources]
    target = Path(json) if isinstance(json, str | os.PathLike) else json
    as_coco = _wants_coco(target, annotations, category_ids)
    folder, maps_folder = (None if one is None else Path(one) for one in (draw, masks))
    folders = [one for one in (folder, maps_folder) if one]
    count = sum(1 for _ in find_images(paths, *folders))
    _check_apart(folders, paths)
    if has_video := any(map(is_video, paths)):
        require_extra("video", "av")
        if as_coco or dataset is not None:
            raise InputError(
                "COCO files describe images, not videos\n  Use a .jsonl file, or --csv."
            )
    pictures = PictureFolder(folder, paths, densepose in NUMERIC_STYLES) if folder else None
    maps = LabelMapFolder(maps_folder, paths) if maps_folder else None
    if workers is None and count < _WORTH_A_POOL and not has_video:
        workers = 1
    options: dict[str, Any] = {"score_threshold": score_threshold, "pixel_range": pixel_range}
    options |= {"tile": tile, "overlap": overlap, "classes": classes}
    pool = PredictorPool(
        artifact,
        workers,
        threads,
        device=device,
        trust_code=trust_code,
        inputs=further_inputs,
        **options,
    )
    manifest, kept, outcome = pool.manifest, io.StringIO(), Outcome()

    with ExitStack() as stack:
        stack.callback(pool.close)
        check_complete(pool.signature, pool.inputs)
        boxes = read_proposals(proposals, pool.signature)
        least = _least_shown(score_threshold) if draw_threshold is None else draw_threshold
        paint = _painter(pool.signature, folder, densepose, least)
        painters: dict[PictureFolder, Painter] = {pictures: paint} if pictures else {}
        if maps:
            check_has_label_maps(pool.signature)
            painters[maps] = lambda _pixels, found: label_map(found, least)
        files: list[tuple[Path, JsonLines]] = []
        if isinstance(target, Path):
            layout = CocoResults(manifest, annotations, category_ids) if as_coco else JsonLines()
            files += [(target, layout)]
        files += [(Path(csv), Csv(manifest, has_video))] if csv else []
        if dataset:
            files += [(Path(dataset), CocoDataSet(manifest, common_folder(paths), least))]
        side_files = [annotations, proposals]
        _check_places([path for path, _ in files], side_files)
        for index in filter(None, [boxes, *(layout.index for _, layout in files)]):
            for file in find_images(paths, *folders):  # or the first of two would get the entry
                index.claim(file)
        settings: list[Any] = [__version__, manifest.checksums, vars(manifest.labels)]
        settings += [[file and sha256(Path(file)) for file in side_files], category_ids]
        settings += [repr(options), folder, maps_folder, densepose, least]
        for name, array in sorted(pool.inputs.items()):
            settings += [name, array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
        results = [
            stack.enter_context(
                results_file(path, layout, dumps([settings, layout.start], default=str))
            )
            for path, layout in files
        ]
        if not isinstance(target, Path) and (target is not None or not files):
            results.append(Results.on(target or kept))
        for one in painters:
            stack.enter_context(one)
        run = _Run(pool, boxes, painters, results, outcome)
        with naming_full_disk(" or ".join(map(str, [*folders, *dict(files)])) or "stdout"):
            as_stored = pixel_range is not None or pool.signature.image.dtype != "uint8"
            run.over(paths, folders, None if has_video else count, as_stored)
    of_objects = maps and not any(one.kind == "label map" for one in pool.signature.outputs)
    if (pictures or dataset or of_objects) and 0 < run.best_score < least:
        what = "drawn" if pictures else "labelled"
        tell(f"nothing was {what}, as no score reaches {least:g}; set a lower --draw-threshold")
    outcome.records = [loads(line) for line in kept.getvalue().splitlines()]
    return outcome


def _wants_coco(
    target: object, annotations: object, category_ids: Sequence[int | None] | None
) -> bool:
    suffix = target.suffix.lower() if isinstance(target, Path) else ".jsonl"
    if suffix not in (".json", ".jsonl"):
        raise InputError(
            f"--json {target}: the extension chooses the format\n"
            "  Use .jsonl for JSON Lines, or .json for COCO results."
        )
    if category_ids is not None and not annotations:
        raise InputError("--category-ids refers to an annotation file\n  Add: --annotations JSON")
    if annotations and suffix != ".json":
        raise InputError("--annotations is for COCO results\n  Add: --json results.json")
    return suffix == ".json"


def _check_places(results: Sequence[Path], side_files: Sequence[PathLike | None]) -> None:
    places = {os.path.realpath(path) for path in results}
    if len(places) < len(results):
        raise InputError("two kinds of results would go to one file\n  Give each its own name.")
    for file in side_files:
        if file and os.path.realpath(file) in places:
            raise InputError(
                f"{file} would be replaced, and this run reads it\n  Give the results another name."
            )


def _check_apart(folders: list[Path], inputs: list[str]) -> None:
    """One may lie in the other, unless the pictures of a folder of inputs would go there."""
    for inner, outer in permutations([Path(os.path.realpath(one)) for one in folders], 2):
        if (
            inner.is_relative_to(outer)
            and (common_folder(inputs) / inner.relative_to(outer)).exists()
        ):
            raise InputError("pictures and label maps would go to one folder\n  Give each its own.")


def _least_shown(threshold: Threshold | None) -> float:
    if isinstance(threshold, Mapping):
        return min([DRAW_THRESHOLD, *threshold.values()])
    return DRAW_THRESHOLD if threshold is None else threshold


def _painter(signature: Signature, folder: Path | None, style: str | None, least: float) -> Painter:
    if not 0 <= least <= 1:
        raise InputError(f"--draw-threshold must be from 0 to 1, not {least}")
    if style is None:
        return partial(draw_on, channels=signature.channels, threshold=least)
    check_style(style)
    if folder is None:
        raise InputError("--densepose chooses the kind of picture\n  Add: --draw FOLDER")
    if not set(DENSEPOSE_OUTPUTS) <= set(signature.names()):
        raise InputError("this model predicts no DensePose charts\n  Leave out --densepose.")

    def paint(_pixels: np.ndarray, found: Detections) -> Image.Image:
        return DensePose(found[found.scores >= least].outputs, found.image_size).picture(style)

    return paint


@dataclass
class _Run:
    pool: PredictorPool
    proposals: FileIndex | None
    painters: dict[PictureFolder, Painter]
    results: list[Results]
    outcome: Outcome
    best_score: float = 0.0

    def over(self, paths: list[str], skip: list[Path], total: int | None, as_stored: bool) -> None:
        read = self.pool.submit(lambda predictor: predictor.read).result()
        items = decode_ahead(find_images(paths, *skip), read, self._is_wanted, as_stored)
        done = predict_each(self.pool, items, self.proposals)
        names = dict(enumerate(self.pool.manifest.labels.class_names))
        for item in tqdm(done, total=total, unit="image", disable=total == 1, mininterval=1):
            self.outcome.total += 1
            try:
                entries, pictures = self._work_out(item)
            except (D2TraceError, MemoryError) as error:
                self._report(error if isinstance(error, D2TraceError) else OutOfMemory(), item.file)
                continue
            for folder, picture in zip(self.painters, pictures):
                folder.save(item.file, picture, item.moment)
            stamp = self._stamp(item)
            for results, entry in zip(self.results, entries):
                if item.found is not None:
                    results.remember(item, stamp, entry)
                results.write(entry[1], item.file)
            self.outcome.counts.update(names.get(n, f"class {n}") for n in entries[0][0])

    def _work_out(self, item: Item) -> tuple[list[Entry], list[Image.Image]]:
        """An entry for each results file, and the pictures if they are due."""
        if item.error is not None:
            raise item.error
        if (found := item.found) is None or item.pixels is None:
            if (earlier := self._recall(item)) is None:
                raise InputError("its picture changed during the run\n  Repeat the command.")
            self.outcome.resumed += 1
            return earlier, []
        entries = []
        for results in self.results:
            held = results.layout.select(found)
            text = results.layout.encode(held, item.file, item.moment)
            entries.append((held.classes.tolist(), text))
        self.best_score = max(self.best_score, float(found.scores.max(initial=0)))
        return entries, [paint(item.pixels, found) for paint in self.painters.values()]

    def _is_wanted(self, item: Item) -> bool:
        item.stamp = _state_of(item.file)
        return bool(self.painters and item.moment) or self._recall(item) is None

    def _recall(self, item: Item) -> list[Entry] | None:
        stamp = self._stamp(item)
        earlier = [entry for results in self.results if (entry := results.recall(item, stamp))]
        return earlier if len(earlier) == len(self.results) else None

    def _stamp(self, item: Item) -> str:
        """An earlier run's work holds only while the image and its picture are as it left them."""
        return item.stamp + "".join(_state_of(one.path(item.file)) for one in self.painters)

    def _report(self, error: D2TraceError, file: str) -> None:
        message = describe(error, file)
        self.outcome.errors.append(message)
        self.outcome.exit_status = max(self.outcome.exit_status, error.exit_status)
        tqdm.write(f"error: {message}", file=sys.stderr)
        for results in self.results:
            results.write_failure(to_json({"file": as_text(file), "error": message}), file)


def _state_of(file: str | Path) -> str:
    try:
        status = os.stat(file)
    except OSError:
        return "missing"
    return ascii((os.path.abspath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
