"""Artifact formats by name. Each lives in a folder of its own, and imports its framework late."""

from d2trace.errors import InputError
from d2trace.formats.base import Format, require_extra
from d2trace.formats.onnx import Onnx
from d2trace.formats.openvino import OpenVino
from d2trace.formats.passes import PORTABLE
from d2trace.formats.passes.runner import PassRunner
from d2trace.formats.torch.aoti import Aoti
from d2trace.formats.torch.graphmodule import GraphModule
from d2trace.formats.torch.torchscript import TorchScript
from d2trace.settings import ExportSettings

FORMATS: dict[str, Format] = {
    one.name: one for one in (GraphModule(), Onnx(), OpenVino(), TorchScript(), Aoti())
}


def uncompiled_formats() -> list[str]:
    """The names of those that need no C++ compiler, and so are quick enough to sweep."""
    return [name for name, format in FORMATS.items() if not format.is_compiled]


def get_format(name: str) -> Format:
    if name not in FORMATS:
        raise InputError(f"unknown format {name!r}\n  Choose one of: {', '.join(FORMATS)}")
    return FORMATS[name]


def optional_passes() -> list[str]:
    """The names that `--skip-pass` takes."""
    passes = [*PORTABLE, *(one for format in FORMATS.values() for one in format.passes)]
    return list(dict.fromkeys(one.name for one in passes if one.optional))


def check_pass_names(settings: ExportSettings) -> None:
    for name in sorted({*settings.skip_passes} - {*optional_passes()}):
        raise InputError(
            f"no pass is named {name!r}\n  Choose from: {', '.join(optional_passes())}"
        )


def format_for(settings: ExportSettings) -> Format:
    """The chosen format, once it is known that it can write this file on this machine."""
    check_pass_names(settings)
    format = get_format(settings.format)
    if settings.precision not in format.precisions and not settings.quantized:
        able = [name for name, one in FORMATS.items() if settings.precision in one.precisions]
        flags = " or ".join(f"--format {name}" for name in reversed(able))
        raise InputError(f"{settings.precision} needs another runtime\n  Use {flags}.")
    format.check(settings)
    require_extra(format.extra, *format.needs(settings))
    return format


def passes_for(settings: ExportSettings) -> PassRunner:
    return PassRunner((*PORTABLE, *get_format(settings.format).passes), settings)
