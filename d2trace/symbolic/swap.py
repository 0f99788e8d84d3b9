"""Put traced parts into a model, and take them out again."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch.fx
from torch import nn

from d2trace.errors import InputError, TraceError, first_line, tell
from d2trace.symbolic.part import TracedPart
from d2trace.symbolic.swap_tracer import SwapTracer
from d2trace.symbolic.swapped import SwappedPart, restore
from d2trace.symbolic.trace import Traced, fixed_levels, symbolic_trace, trace_modes
from d2trace.symbolic.transformed import TransformedPart
from d2trace.symbolic.watch import Reads, own_class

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
_STOCK = ("torch.nn.", "detectron2.modeling.", "detectron2.layers.")  # These take any layout.


def swap_parts(
    model: nn.Module, paths: Iterable[str] | None = None, *, optimize: bool = False, **options: Any
) -> list[str]:
    """Make the model's backbone, poolers and heads, or the modules at `paths`, traced ones.

    Returns their paths. If one cannot be traced, none is changed. `options` are the
    `leaf_modules` classes and `wrapped_functions` of `symbolic_trace`.

    With `optimize`, training gets the same losses and gradients for less work, and what cannot be
    traced is passed over. Each part checks this on its first batch, and raises if it differs.
    """
    chosen = list(part_paths(model) if paths is None else [paths] if type(paths) is str else paths)
    if not chosen:
        raise InputError("found no part to trace; name some with paths=[...]")
    options = {name: list(values) for name, values in options.items()}  # each part reads them
    traced = {}
    for path in list(chosen):
        part = find_part(model, path)
        if any(path.startswith(f"{other}.") for other in chosen):
            raise InputError(f"{path} is inside another of the parts; name only the outer one")
        if isinstance(part, SwappedPart | TracedPart | TransformedPart) or part in traced:
            continue
        try:
            traced[part] = _trace_in_place(model, path, optimize, options)
        except TraceError as error:
            if not optimize or paths is not None:
                raise
            tell(f"{path} is left as it is: {first_line(error)}")
            chosen.remove(path)
    faster = _optimized(model, chosen, options) if optimize else {}
    for part, (graphs, reads) in traced.items():
        SwappedPart.become(part, graphs, reads)
    for path, optimized in faster.items():
        if isinstance(part := model.get_submodule(path), SwappedPart):
            part._swap.faster = optimized
    return chosen


def _trace_in_place(
    model: nn.Module, path: str, lenient: bool, options: dict[str, Any]
) -> tuple[Traced, Reads]:
    part, tracer = model.get_submodule(path), SwapTracer(lenient, **options)
    tracer.keeps_in_place = True  # Or the graph would take more time and memory than the module.
    if "forward" in vars(part):
        raise TraceError(
            f"{path} has a forward of its own, which would be called in the graph's place\n"
            "  Call swap_parts before whatever wraps it"
        )
    SwappedPart.check_names(part)
    fixed = fixed_levels(part, _levels(model, path))
    return tracer.around_failures(part, lambda: trace_modes(part, tracer, fixed)), tracer.reads


def _optimized(model: nn.Module, paths: list[str], options: dict[str, Any]) -> dict[str, Any]:
    if torch.__version__ < "2.5":  # it compares as a version
        raise InputError(f"optimize=True needs torch 2.5 or later, not {torch.__version__}")
    from d2trace.symbolic.faster.optimized import Optimized

    inside = set(getattr(model, "backbone", nn.Module()).modules())
    homes = {own_class(module).__module__ for module in model.modules() if module not in inside}
    is_stock = all(home.startswith(_STOCK) for home in homes)
    usual = set(part_paths(model))
    return {
        path: Optimized(path, _levels(model, path), options, is_stock and path in usual)
        for path in paths
    }


def speed_up_inference(model: nn.Module) -> None:
    """Gives the parts of a private copy in eval mode the steps of `optimize`, with no proof."""
    for path, optimized in _optimized(model, list(part_paths(model)), {}).items():
        with suppress(TraceError):
            optimized.take_over(model.get_submodule(path))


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
    swapped = {path: m for path, m in model.named_modules() if isinstance(m, SwappedPart)}
    for module in swapped.values():
        restore(module)
    # A part may have held others.
    return list(dict.fromkeys([*parts, *swapped, *(restore_parts(model) if parts else ())]))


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
    return symbolic_trace(part, fixed_levels(part, _levels(model, path)), **options)


def _levels(model: nn.Module, path: str) -> int:
    owner, _, name = path.rpartition(".")
    attribute = {"rpn_head": "in_features", "head": "head_in_features"}.get(name, "")
    return len(getattr(model.get_submodule(owner), attribute, ()))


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
