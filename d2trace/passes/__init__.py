"""Graph to faster graph: the passes that serve several formats, and their order."""

from d2trace.passes.runner import Pass, lazily

# Every export runs these, and then its format's own.
PORTABLE = (
    Pass("late_decode", "capture", lambda used, _: "late_decode" in used),
    Pass("fold_batch_norm", "graph", lazily("d2trace.passes.fold_batch_norm")),
    Pass("fold_int8_weights", "graph", lazily("d2trace.passes.fold_int8_weights")),
    Pass("own_class_masks", "graph", lazily("d2trace.passes.own_class_masks")),
    Pass("labels_in_groups", "graph", lazily("d2trace.passes.labels_in_groups")),
    Pass(
        "small_masks",
        "graph",
        lazily("d2trace.passes.small_masks"),
        when=lambda settings: not (settings.paste_masks or settings.padded),
    ),
    Pass(
        "half_precision",
        "graph",
        lazily("d2trace.passes.half_precision"),
        when=lambda settings: settings.precision in ("fp16", "bf16"),
        optional=False,
    ),
)
TIES_BY_INDEX = Pass(
    "ties_by_index", "graph", lazily("d2trace.passes.ties_by_index"), optional=False
)
CHANNELS_LAST = Pass("channels_last", "graph", lazily("d2trace.passes.channels_last"))
LOOP_OVER_IMAGES = Pass(
    "loop_over_images", "file", lazily("d2trace.passes.loop_over_images"), optional=False
)
FOLLOW_INPUT_DEVICE = Pass(
    "follow_input_device", "graph", lazily("d2trace.passes.follow_input_device"), optional=False
)
