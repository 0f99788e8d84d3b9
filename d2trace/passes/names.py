"""The passes that can be switched off, for `--skip-pass`. Imports no framework."""

from collections.abc import Collection

from d2trace.errors import InputError

OPTIONAL_PASSES = (
    "late_decode",
    "fold_batch_norm",
    "own_class_masks",
    "channels_last",
    "early_nms_stop",
    "winograd",
    "row_pooling",
    "fused_layers",
)
CPU_ONLY_PASSES = ("winograd", "row_pooling", "fused_layers")


def check_names(names: Collection[str]) -> None:
    for name in names:
        if name not in OPTIONAL_PASSES:
            raise InputError(
                f"no pass is named {name!r}\n  Choose from: {', '.join(OPTIONAL_PASSES)}"
            )
