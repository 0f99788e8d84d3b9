"""`d2trace.load_module`: a GraphModule artifact as a module to use, change and export again."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from d2trace.errors import InputError, tell
from d2trace.formats import get_format
from d2trace.formats.base import require_extra
from d2trace.manifest import RECORD_NAME
from d2trace.runtime.artifact import intact_artifact

if TYPE_CHECKING:
    from d2trace.capture.module.stage import Stage


def load_module(path: str | os.PathLike[str], *, trust_code: bool = False) -> "Stage":
    """The graphmodule artifact in `path` as a `torch.fx.GraphModule`, with no detectron2.

    It takes an H x W x 3 uint8 RGB tensor, and gives a dict of tensors. Its stages have the model's
    own names, such as `backbone`, and `manifest` has the class names.
    """
    folder, manifest = intact_artifact(Path(path).expanduser())
    if manifest.format != "graphmodule":
        raise InputError(
            f"{path} is in the format {manifest.format}, which holds no torch.fx graph\n"
            "  Export the model with --format graphmodule, or run this one with d2trace.load."
        )
    require_extra("torch", "torch", "torchvision")
    from d2trace.capture.module.nesting import detector_module
    from d2trace.capture.module.stage import UNKNOWN_STAGES
    from d2trace.formats.torch.loading import read_plain, read_stages

    file = folder / get_format(manifest.format).files[0]
    flat, stages = read_plain(file, trust_code), read_stages(file)
    module = detector_module(flat, stages or (), manifest)
    if stages is None:
        module.stages_unknown = True
        tell(f"{path} runs as one flat graph: {UNKNOWN_STAGES}")
    if RECORD_NAME in manifest.checksums:
        module.record = (folder / RECORD_NAME).read_bytes()
    return module
