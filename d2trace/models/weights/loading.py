"""Loads a checkpoint into a model, and refuses one that does not fit it."""

import re
from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import nn

from d2trace.errors import InputError
from d2trace.models.weights.checkpoints import Checkpoint
from d2trace.models.weights.mismatches import Misfit, explain_extra, explain_missing, explain_shape

# State that inference never reads, or that the model computes from its config.
_NOT_NEEDED = re.compile(
    r"num_batches_tracked$|anchor_generator\.cell_anchors|loss_normalizer$|fed_loss_cls_weights$"
    r"|^pixel_(mean|std)$|_momentum$|^fc1000|^criterion\."
)
_SHOWN = 4


def load_weights(
    model: nn.Module, checkpoint: Checkpoint, python_config: bool = False
) -> list[str]:
    """Returns notes on what the checkpoint holds and the model does not use."""
    wanted, state = model.state_dict(), checkpoint.state
    if checkpoint.match_names:
        from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts

        kept = {key: value for key, value in state.items() if not key.endswith("_momentum")}
        try:
            state = align_and_update_state_dicts(wanted, kept, c2_conversion=checkpoint.caffe2)
        except (ValueError, AssertionError) as error:
            raise InputError(f"cannot match the names in {checkpoint.name}: {error}") from error

    def refuse(misfits: list[Misfit]) -> NoReturn:
        raise InputError(_message(checkpoint.name, misfits, python_config))

    misfits = [
        explain_shape(key, state, wanted)
        for key in wanted
        if key in state and state[key].shape != wanted[key].shape
    ]
    if misfits := misfits + _other_normalisation(model, state):
        refuse(misfits)
    try:
        result = model.load_state_dict(state, strict=False)
    except RuntimeError as error:  # a layer renamed an old key, and then its shape did not fit
        raise InputError(f"{checkpoint.name} does not fit this config\n  {error}") from error

    missing = list(result.missing_keys)
    if not checkpoint.caffe2:
        # FrozenBatchNorm2d makes up absent statistics, which is right for Caffe2 files alone.
        statistics = [key for key in wanted if key.endswith(("running_mean", "running_var"))]
        missing += [key for key in statistics if key not in state and key not in missing]
    # safetensors keeps one name of a tensor that several layers share.
    loaded = {wanted[key].data_ptr() for key in wanted if key in state}
    missing = [key for key in missing if wanted[key].data_ptr() not in loaded]
    extra = [key for key in result.unexpected_keys if not _NOT_NEEDED.search(key)]
    extra = [key for key in extra if not (checkpoint.averages and key in checkpoint.averages.keys)]
    parts = {key: _absent_part(model, key) for key in extra}
    misfits = [explain_missing(key, state) for key in missing if not _NOT_NEEDED.search(key)]
    misfits += [explain_extra(key, state) for key in extra if parts[key] is None]
    if misfits:
        refuse(misfits)
    for key, value in wanted.items():
        if not value.is_floating_point() or value.sum().isfinite():
            continue
        # Other buffers, such as attention masks, may hold infinity on purpose.
        is_learnt = key.endswith(("weight", "bias", "running_mean", "running_var"))
        if value.isnan().any() or is_learnt and value.isinf().any():
            what = "NaN" if value.isnan().any() else "infinity"
            raise InputError(
                f"{checkpoint.name}: {key} holds {what}\n  Training diverged; use an earlier one."
            )
    unused = ", ".join(sorted({str(part) for part in parts.values()}))
    note = f"{checkpoint.name} also holds {unused}, which this config does not use"
    return [note] if unused else []


def _absent_part(model: nn.Module, key: str) -> str | None:
    """The whole head that `key` belongs to, if the model was configured without it.

    Leaving out a head changes nothing else. Leaving out layers (R101 weights in an R50) does.
    """
    first, second, *_ = [*key.split("."), ""]
    owner = getattr(model, first, None)
    if owner is None:
        return first
    if first == "roi_heads" and getattr(owner, second, None) is None:
        return f"{first}.{second}"
    return None


def _other_normalisation(model: nn.Module, state: Mapping[str, torch.Tensor]) -> list[Misfit]:
    misfits = []
    for key in ("pixel_mean", "pixel_std"):
        ours, theirs = getattr(model, key, None), state.get(key)
        if isinstance(ours, torch.Tensor) and theirs is not None:
            a, b = theirs.flatten().float(), ours.flatten().float()
            if a.shape != b.shape or not torch.allclose(a, b, rtol=1e-3):
                values = str([round(value, 4) for value in a.tolist()]).replace(" ", "")
                misfits.append(
                    Misfit(
                        f"{key}: the checkpoint was trained with {values}",
                        f"MODEL.{key.upper()} '{values}'",
                        f"'model.{key}={values}'",
                    )
                )
    return misfits


def _message(name: str, misfits: list[Misfit], python_config: bool) -> str:
    lines = [f"{name} does not fit this config", *(misfit.text for misfit in misfits[:_SHOWN])]
    if len(misfits) > _SHOWN:
        lines.append(f"and {len(misfits) - _SHOWN} more")
    settings = [misfit.python if python_config else misfit.yaml for misfit in misfits]
    if fixes := " ".join(dict.fromkeys(filter(None, settings))):
        lines.append(f"Add: {fixes}")
    else:
        lines.append("Use the config it was trained with; training saves one as config.yaml.")
        lines.append("If its layers were pruned or quantized, save it with d2trace.save_model.")
    return "\n  ".join(lines)
