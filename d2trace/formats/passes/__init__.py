"""Graph to faster graph: the passes that serve several formats, and their order."""

from d2trace.formats.passes.runner import Pass, passes_in

_pass = passes_in(__name__)
# Every export runs these, and then its format's own.
PORTABLE = (
    Pass("late_decode", "capture", lambda used, _: "late_decode" in used),
    _pass("fold_batch_norm", "graph"),
    _pass("fold_int8_weights", "graph"),
    _pass("own_class_masks", "graph"),
    _pass("labels_in_groups", "graph"),
    _pass("small_masks", "graph", lambda settings: not (settings.paste_masks or settings.padded)),
    _pass(
        "half_precision",
        "graph",
        lambda settings: settings.precision in ("fp16", "bf16"),
        optional=False,
    ),
)
LESS_COPYING = _pass("late_sort", "graph"), _pass("merge_predictors", "graph")
TIES_BY_INDEX = _pass("ties_by_index", "graph", optional=False)
CHANNELS_LAST = _pass("channels_last", "graph")
LOOP_OVER_IMAGES = _pass("loop_over_images", "file", optional=False)
FOLLOW_INPUT_DEVICE = _pass("follow_input_device", "graph", optional=False)
