"""Bulk prediction on Ray Data."""

import os
from collections.abc import Sequence
from typing import Any

from d2trace.errors import D2TraceError, InputError
from d2trace.formats.devices import Device
from d2trace.runtime.bulk.files import as_text, find_images
from d2trace.runtime.bulk.stream import decode_ahead, describe, predict_each
from d2trace.runtime.class_choice import Classes, Threshold
from d2trace.runtime.images.depth import PixelRange
from d2trace.runtime.predictor import Predictor
from d2trace.runtime.records import to_json, to_record

_FILES_PER_TASK = 64


def predict_on_ray(
    artifact: str | os.PathLike[str],
    inputs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    workers: int = 2,
    threads: int = 1,
    device: str = "cpu",
    score_threshold: Threshold | None = None,
    classes: Classes | None = None,
    pixel_range: PixelRange | None = None,
    trust_code: bool = False,
) -> Any:
    """A lazy `ray.data.Dataset` with a row for each image under `inputs`, in any order.

    Its columns are `file`, `ok`, and `json`: the line that `d2trace predict` writes for that file.
    Every node must see the artifact and the images at the same paths.
    """
    try:
        import ray.data
    except ImportError as error:
        raise InputError('Ray Data is not installed\n  Run: pip install "ray[data]"') from error
    if workers < 1:
        raise InputError(f"workers must be 1 or more, not {workers}")
    gpus = _gpus_for(device)
    options: dict[str, Any] = {"threads": threads, "score_threshold": score_threshold}
    options |= {"pixel_range": pixel_range, "trust_code": trust_code, "classes": classes}
    # Loaded here as well, so that a mistake is one clear error and not one from each worker.
    predictor = Predictor(artifact, **options)
    if predictor.signature.side_inputs:
        raise InputError(f"{artifact} needs proposals\n  Use `d2trace predict --proposals FILE`.")
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    files = list(find_images([os.path.abspath(path) for path in paths]))
    blocks = min(len(files), max(workers, len(files) // _FILES_PER_TASK))
    # As bytes, because Arrow's strings cannot hold a file name that is not UTF-8.
    rows = [{"file": os.fsencode(file)} for file in files]
    options["device"] = device
    return ray.data.from_items(rows, override_num_blocks=blocks).map_batches(
        _Worker,
        fn_constructor_args=(os.path.abspath(artifact), options, predictor.manifest.checksums),
        compute=ray.data.ActorPoolStrategy(size=workers),
        batch_size=_FILES_PER_TASK,
        num_cpus=threads,
        num_gpus=gpus,
    )


def _gpus_for(device: str) -> int:
    """Ray would wait for ever for a GPU on a node that has only an NPU, or Apple's chip."""
    kind, which, _ = Device.of(str(device))
    if kind not in ("cuda", "tensorrt"):
        return 0
    if which not in ("", "0"):
        raise InputError(f"Ray gives each worker one GPU, and hides the others\n  Use {kind}.")
    return 1


class _Worker:
    def __init__(self, artifact: str, options: dict[str, Any], checksums: dict[str, str]) -> None:
        self._predictor = Predictor(artifact, **options)
        is_deep = self._predictor.signature.image.dtype != "uint8"
        self._as_stored = is_deep or options["pixel_range"] is not None
        if self._predictor.manifest.checksums != checksums:
            raise InputError(f"{artifact} holds another model on this node\n  Copy it there again.")

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"file": [], "ok": [], "json": []}
        files = map(os.fsdecode, batch["file"])
        items = decode_ahead(files, self._predictor.read, as_stored=self._as_stored)
        for item in predict_each(self._predictor, items):
            name = as_text(item.file)
            place = item.moment._asdict() if item.moment else {}
            try:
                if item.found is not None:
                    line = to_json(to_record(item.found, name, **place))
            except D2TraceError as error:
                item.error = error
            if item.error is not None:
                line = to_json({"file": name, "error": describe(item.error, item.file)})
            columns["file"].append(os.fsencode(item.file).decode(errors="backslashreplace"))
            columns["ok"].append(item.error is None)
            columns["json"].append(line)
        return columns
