"""Put traced parts into a model, and take them out again."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch.fx
from torch import nn

from d2trace.errors import InputError
from d2trace.symbolic.part import TracedPart
from d2trace.symbolic.trace import symbolic_trace
from d2trace.symbolic.transformed import TransformedPart

# The names under which detectron2's architectures hold their parts. Users' classes go there too.
PART_NAMES = (
    "backbone",
    "rpn_head",
    "head",
    "pooler",
    "res5",
    "box_pooler",
    "box_head",
    "box_predictor",
    "mask_pooler",
    "mask_head",
    "keypoint_pooler",
    "keypoint_head",
    "sem_seg_head",
)


def swap_parts(model: nn.Module, paths: Iterable[str] | None = None, **options: Any) -> list[str]:
    """Replace the model's backbone, poolers and heads, or the modules at `paths`, by traced ones.

    Returns their paths. If one cannot be traced, none is replaced. `options` are the
    `leaf_modules` classes and `wrapped_functions` of `symbolic_trace`.
    """
    chosen = list(part_paths(model) if paths is None else [paths] if type(paths) is str else paths)
    if not chosen:
        raise InputError("found no part to trace; name some with paths=[...]")
    traced = {}
    for path in chosen:
        if isinstance(find_part(model, path), TracedPart | TransformedPart):
            continue
        if any(path.startswith(f"{other}.") for other in chosen):
            raise InputError(f"{path} is inside another of the parts; name only the outer one")
        check_replaceable(model, path)
        traced[path] = trace_part(model, path, **options)
    for path, part in traced.items():
        put_part(model, path, part)
    return chosen


def restore_parts(model: nn.Module) -> list[str]:
    """Undo `swap_parts`, keeping the present weights, device and modes. Returns the paths."""
    parts = {path: m for path, m in model.named_modules() if path and isinstance(m, TracedPart)}
    for path, part in parts.items():
        ours = part.state_dict(keep_vars=True)
        theirs = part._origin.module.state_dict(keep_vars=True)
        if ours.keys() != theirs.keys() or any(ours[key] is not theirs[key] for key in ours):
            raise InputError(
                f"layers of {path} were replaced after it was traced, so the original no longer "
                "has its weights\n  Make such changes before swap_parts"
            )
    for path, part in parts.items():
        for source, twin in part._origin.pairs:
            if "train" not in vars(twin):
                source.training = twin.training
        put_part(model, path, part._origin.module)
    return [*parts, *(restore_parts(model) if parts else ())]  # A part may have held others.


def part_paths(model: nn.Module, prefix: str = "") -> Iterator[str]:
    for name, child in model.named_children():
        if name not in PART_NAMES:
            yield from part_paths(child, f"{prefix}{name}.")
        elif isinstance(child, nn.ModuleList):  # Cascade R-CNN has one for each stage.
            yield from (f"{prefix}{name}.{stage}" for stage in range(len(child)))
        else:
            yield prefix + name


def find_part(model: nn.Module, path: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    if path and path in modules:
        return modules[path]
    parent = path
    while parent not in modules:
        parent = parent.rpartition(".")[0]
    nearby = [f"{parent}.{name}".lstrip(".") for name, _ in modules[parent].named_children()]
    valid = dict.fromkeys([*nearby, *part_paths(model)])
    raise InputError(
        f"the model has no module {path!r}. Use one of these, or a module inside one:\n  "
        + "\n  ".join(valid)
    )


def trace_part(model: nn.Module, path: str, **options: Any) -> torch.fx.GraphModule:
    """`symbolic_trace`, with the number of feature maps that the model gives this part."""
    part = find_part(model, path)
    owner, _, name = path.rpartition(".")
    holder = model.get_submodule(owner)
    levels = getattr(
        holder, {"rpn_head": "in_features", "head": "head_in_features"}.get(name, ""), ()
    )
    first = next(iter(inspect.signature(part.forward).parameters), None)
    fixed = {first: [torch.fx.PH] * len(levels)} if levels and first else None
    return symbolic_trace(part, fixed, **options)


def check_replaceable(model: nn.Module, path: str) -> None:
    part = model.get_submodule(path)

    def holds(value: Any) -> bool:
        return value is part or isinstance(value, (list, tuple)) and any(map(holds, value))

    for outer, module in model.named_modules():
        if path.startswith(f"{outer}.".lstrip(".")) and (
            isinstance(module, TracedPart) or any(map(holds, vars(module).values()))
        ):
            raise InputError(
                f"{outer or 'the model'} keeps its own reference to {path}, and would go on "
                "calling the old module\n  Swap the outer module instead"
            )


def put_part(model: nn.Module, path: str, part: nn.Module) -> None:
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, part)
