"""Opens an artifact's folder, once its files are known to be intact."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from d2trace.errors import InputError, tell
from d2trace.formats import get_format
from d2trace.formats.base import LoadOptions
from d2trace.formats.passes.runner import for_cpu
from d2trace.manifest import MANIFEST_NAME, Manifest
from d2trace.publish import sha256, whole_artifact
from d2trace.runtime.class_choice import ClassChoice, Classes, Threshold
from d2trace.runtime.images.depth import PixelRange, checked_range
from d2trace.runtime.side_inputs import Inputs, checked_inputs
from d2trace.runtime.tiles.tiling import Tile
from d2trace.signature import Signature

Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def listed_folders(given: Folders) -> list[str]:
    folders: Sequence[str | os.PathLike[str]] = (
        [given] if isinstance(given, str | os.PathLike) else given
    )
    if not folders:
        raise InputError("no artifact was named\n  Pass the --output folder of `d2trace trace`.")
    return list(dict.fromkeys(os.fspath(folder) for folder in folders))


def intact_artifact(path: Path) -> tuple[Path, Manifest]:
    """The folder to read, and its manifest, once each file has been found to match its checksum."""
    manifest = Manifest.read(folder := whole_artifact(path))
    advice = "Copy the whole folder again, or export again."
    for name in get_format(manifest.format).files:
        if name not in manifest.checksums:
            raise InputError(f"{folder / MANIFEST_NAME} has no checksum for {name}\n  {advice}")
    for name, expected in manifest.checksums.items():
        if not (folder / name).is_file():
            raise InputError(f"{folder / name} is missing\n  {advice}")
        if sha256(folder / name) != expected:
            raise InputError(
                f"{folder / name} is damaged or was changed: its checksum is not the one in "
                f"{MANIFEST_NAME}\n  {advice}"
            )
    return folder, manifest


def check_trust(path: Path, manifest: Manifest, trust_code: bool) -> None:
    if get_format(manifest.format).is_code and not trust_code:
        raise InputError(
            f"{path} is in the format {manifest.format}, which is code: opening it runs whatever "
            "its maker put in\n  If you trust them, add --trust-code (in Python, trust_code=True)."
        )


class Artifact:
    """Threads may share it, and it can be pickled."""

    _stock = False  # verification also opens a file just as its runtime alone would
    _intact = staticmethod(intact_artifact)

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        device: str = "cpu",
        threads: int | None = None,
        score_threshold: Threshold | None = None,
        classes: Classes | None = None,
        tile: Tile | None = None,
        overlap: float | None = None,
        pixel_range: PixelRange | None = None,
        trust_code: bool = False,
        inputs: Inputs | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"threads must be 1 or more, not {threads}")
        device = str(device)  # it may be a torch.device
        self._path = Path(path).expanduser().absolute()
        self._options: dict[str, Any] = {"device": device, "threads": threads, "tile": tile}
        self._options |= {"overlap": overlap, "pixel_range": checked_range(pixel_range)}
        self._options |= {"score_threshold": score_threshold, "trust_code": trust_code}
        self._options |= {"classes": classes}
        folder, self.manifest = self._intact(self._path)
        self.inputs = self._options["inputs"] = checked_inputs(self.manifest, inputs)
        self._prepare()
        self._choice = ClassChoice.of(self.manifest, score_threshold, classes)
        score_threshold = self._choice.threshold
        check_trust(self._path, self.manifest, trust_code)
        file_format = get_format(self.manifest.format)
        if "score" not in self.manifest.thresholds:
            self._check_fixed(score_threshold)
            score_threshold = None
        self.signature = Signature.of(self.manifest)
        passes, identity = tuple(self.manifest.load_passes), f"{self.manifest.checksums} {device}"
        options = LoadOptions(
            device,
            threads,
            score_threshold,
            passes,
            self._stock,
            identity,
            trust_code,
            self._scratch(),
        )
        self._session = file_format.open(folder, self.signature, options)
        for_cpus = {one.name for one in file_format.passes if one.when is for_cpu}
        if device != "cpu" and for_cpus & set(self.manifest.passes):
            tell(f"this file was tuned for CPUs; for {device}, export it with --target gpu")

    def __reduce__(self) -> tuple[Any, ...]:
        # Runtime sessions cannot be pickled, so the receiver opens the folder again.
        return _reopen, (self._path, self._options, self.manifest.checksums, type(self))

    def _with(self, **options: Any) -> Any:
        return _reopen(self._path, self._options | options, self.manifest.checksums, type(self))

    def _check_fixed(self, threshold: float | None) -> None:
        """For a file whose threshold cannot be set."""
        fixed = self.manifest.thresholds.get("fixed_score")
        if threshold in (None, fixed):
            return
        if fixed is None:
            raise InputError(
                "this model has no score threshold that can be set\n"
                "  Leave the option out and filter `scores` yourself."
            )
        cause = self.manifest.threshold_fixed_by
        raise InputError(
            f"the score threshold cannot be changed: the export fixed it at {fixed:g}"
            + (f", as the model {cause}" if cause else "")
            + f"\n  Export again with --score-threshold {threshold:g}, or filter `scores` yourself."
        )

    def _scratch(self) -> Path | None:
        """A private folder for the runtime."""
        return None

    def _prepare(self) -> None:
        """Raises if this class cannot run what the manifest describes."""


def _reopen(path: Path, options: dict[str, Any], checksums: dict[str, str], cls: Any) -> Any:
    predictor = cls(path, **options)
    if predictor.manifest.checksums != checksums:
        raise InputError(
            f"{path} now holds another model than the one that was pickled\n"
            "  Call d2trace.load again to use the new one."
        )
    return predictor
