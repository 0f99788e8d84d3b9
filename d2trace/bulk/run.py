"""`d2trace.predict`: run an artifact over images and folders."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from json import dumps, loads
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from PIL import Image
from tqdm import tqdm

from d2trace.bulk.encoders import Encoder, coco_encoder, json_line
from d2trace.bulk.files import FileIndex, find_images, read_proposals
from d2trace.bulk.pictures import PictureFolder
from d2trace.bulk.results import Results, results_file
from d2trace.bulk.stream import decode_ahead, describe, predict_each
from d2trace.errors import D2TraceError, InputError
from d2trace.publish import sha256
from d2trace.runtime.densepose import NUMERIC_STYLES, DensePose, check_style
from d2trace.runtime.densepose import OUTPUTS as DENSEPOSE_OUTPUTS
from d2trace.runtime.detections import Detections
from d2trace.runtime.draw import draw as draw_on
from d2trace.runtime.predictor import Predictor
from d2trace.runtime.records import to_json

PathLike = str | os.PathLike[str]
Painter = Callable[[np.ndarray, Detections], Image.Image]


@dataclass
class Outcome:
    """How a run went. `errors` has a message for each file that failed, and `resumed` counts the
    images that an earlier run had done. `records` holds the results if they went nowhere else."""

    total: int
    resumed: int = 0
    errors: list[str] = field(default_factory=list)
    exit_status: int = 0
    records: list[dict[str, Any]] = field(default_factory=list, repr=False)

    @property
    def done(self) -> int:
        return self.total - len(self.errors)


def predict(
    artifact: PathLike,
    inputs: PathLike | Sequence[PathLike],
    *,
    json: PathLike | TextIO | None = None,
    draw: PathLike | None = None,
    densepose: str | None = None,
    annotations: PathLike | None = None,
    category_ids: Sequence[int] | None = None,
    proposals: PathLike | None = None,
    device: str = "cpu",
    threads: int | None = None,
    score_threshold: float | None = None,
) -> Outcome:
    """Do what `d2trace predict` does; docs/predict.md describes the options.

    `json` is a .jsonl or .json file, or a stream for JSON Lines. A bad image does not raise: it is
    reported on stderr and in the outcome, and the run goes on.
    """
    sources: Sequence[PathLike] = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    paths = [os.fspath(source) for source in sources]
    target = Path(json) if isinstance(json, str | os.PathLike) else json
    as_coco = _wants_coco(target, annotations, category_ids)
    folder = None if draw is None else Path(draw)
    outcome = Outcome(total=sum(1 for _ in find_images(paths, folder)))
    pictures = PictureFolder(folder, paths, densepose in NUMERIC_STYLES) if folder else None
    predictor = Predictor(artifact, device=device, threads=threads, score_threshold=score_threshold)
    boxes = read_proposals(proposals, predictor.signature)
    encode = coco_encoder(predictor, annotations, category_ids) if as_coco else json_line
    paint = _painter(predictor, folder, densepose)

    kept = io.StringIO()
    opened: AbstractContextManager[Results]
    if isinstance(target, Path):
        model = [predictor.manifest.checksums, vars(predictor.manifest.labels)]
        side_files = [file and sha256(Path(file)) for file in (annotations, proposals)]
        settings = [model, side_files, category_ids, score_threshold, str(folder)]
        settings += [densepose] if densepose else []
        opened = results_file(target, dumps(settings, default=str))
    else:
        opened = nullcontext(Results(target or kept))
    with opened as results:
        _Run(predictor, boxes, encode, paint, pictures, results, outcome).over(paths, folder)
    outcome.records = [loads(line) for line in kept.getvalue().splitlines()]
    return outcome


def _wants_coco(target: object, annotations: object, category_ids: Sequence[int] | None) -> bool:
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


def _painter(predictor: Predictor, folder: Path | None, style: str | None) -> Painter:
    if style is None:
        return partial(draw_on, channels=predictor.signature.channels)
    check_style(style)
    if folder is None:
        raise InputError("--densepose chooses the kind of picture\n  Add: --draw FOLDER")
    if not set(DENSEPOSE_OUTPUTS) <= set(predictor.signature.names()):
        raise InputError("this model predicts no DensePose charts\n  Leave out --densepose.")
    return lambda _pixels, found: DensePose(found.outputs, found.image_size).picture(style)


@dataclass
class _Run:
    predictor: Predictor
    proposals: FileIndex | None
    encode: Encoder
    paint: Painter
    pictures: PictureFolder | None
    results: Results
    outcome: Outcome

    def over(self, paths: list[str], skip: Path | None) -> None:
        channels, total = self.predictor.signature.channels, self.outcome.total
        items = decode_ahead(find_images(paths, skip), channels, self._is_wanted)
        done = predict_each(self.predictor, items, self.proposals)
        for item in tqdm(done, total=total, unit="image", disable=total == 1, mininterval=1):
            try:
                if item.error is not None:
                    raise item.error
                if item.found is not None and item.pixels is not None:
                    text = self.encode(item.found, item.file)
                    if self.pictures:
                        self.pictures.save(item.file, self.paint(item.pixels, item.found))
                    self.results.remember(item.file, text)
                elif (earlier := self.results.recall(item.file)) is not None:
                    text = earlier
                    self.outcome.resumed += 1
                else:
                    raise InputError("changed during the run\n  Repeat the command.")
                self.results.write(text)
            except D2TraceError as error:
                self._report(error, item.file)

    def _is_wanted(self, file: str) -> bool:
        undrawn = self.pictures is not None and not self.pictures.path(file).exists()
        return undrawn or self.results.recall(file) is None

    def _report(self, error: D2TraceError, file: str) -> None:
        message = describe(error, file)
        self.outcome.errors.append(message)
        self.outcome.exit_status = max(self.outcome.exit_status, error.exit_status)
        tqdm.write(f"error: {message}", file=sys.stderr)
        self.results.write_failure(to_json({"file": file, "error": message}))
