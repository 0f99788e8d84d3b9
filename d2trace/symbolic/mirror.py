"""The module tree of a traced part: the original's names and tensors, in types FX tools know."""

import functools
from collections.abc import Collection

from torch import nn

from d2trace.symbolic.tracer import components
from d2trace.tracing.torch_private import load_from_state_dict

# Sharing the tables, not only the tensors in them, keeps both sides in step through `.to()`.
_SHARED = (
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
)


def mirror(
    original: nn.Module, twin: nn.Module, leaves: Collection[int], convs: Collection[int]
) -> list[tuple[nn.Module, nn.Module]]:
    """Fill `twin` in the image of `original`. Returns each (original, twin) pair that it made.

    `leaves` holds the ids of modules that the graph calls whole, and `convs` of detectron2
    convolutions whose norm and activation it calls apart.
    """
    known = components()
    twins: dict[int, nn.Module] = {}
    pairs = []

    def fill(source: nn.Module, target: nn.Module) -> nn.Module:
        pairs.append((source, target))
        vars(target).update({name: vars(source)[name] for name in _SHARED})
        vars(target).update(training=source.training, _version=source._version)
        if type(source)._load_from_state_dict is not load_from_state_dict:
            vars(target)["_load_from_state_dict"] = source._load_from_state_dict
        for name, child in source._modules.items():
            if child is not None and id(child) not in twins:
                twins[id(child)] = make(child)
            target._modules[name] = twins.get(id(child))
        return target

    def make(source: nn.Module) -> nn.Module:
        if id(source) in convs:
            return fill(source, _blank(nn.Conv2d, source))
        if id(source) not in leaves:
            # It has no forward: one would call the convolutions below it without their norms.
            return fill(source, nn.Module())
        if known and type(source) is known.layers.FrozenBatchNorm2d and not _has_hooks(source):
            return _freeze(fill(source, _blank(nn.BatchNorm2d, source)), source)
        return source

    fill(original, twin)
    return pairs


def _has_hooks(module: nn.Module) -> bool:
    return any(hooks for name, hooks in vars(module).items() if name.endswith("_hooks"))


def _blank(cls: type, source: nn.Module) -> nn.Module:
    """A `cls` with the settings of `source`. Its constructor would draw random weights."""
    module: nn.Module = object.__new__(cls)
    nn.Module.__init__(module)
    vars(module).update({k: v for k, v in vars(source).items() if k not in vars(module)})
    return module


def _freeze(norm: nn.Module, frozen: nn.Module) -> nn.Module:
    """FX tools match the exact type BatchNorm2d, so the frozen behaviour goes on the object."""
    vars(norm).update(
        affine=True,
        momentum=0.0,
        track_running_stats=True,
        training=False,
        forward=frozen.forward,  # Rounds as eager does, so that training gives the same losses.
        train=functools.partial(_stay_frozen, norm),
    )
    if "num_batches_tracked" not in norm._buffers:
        norm.num_batches_tracked = None
    return norm


def _stay_frozen(norm: nn.Module, mode: bool = True) -> nn.Module:
    return norm
