"""Captures one part as a graph of ATen operators."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import fx, nn

from d2trace.capture.captured import Captured
from d2trace.capture.graph.editing import aten
from d2trace.capture.graph.program import symbols_in, writes_in_place
from d2trace.capture.own_code.discovery import Activity, own_functions
from d2trace.capture.own_code.statefulness import check_forgetful
from d2trace.capture.part.adapter import PartAdapter, axis_limits, loops_over_images, step_outputs
from d2trace.capture.part.arguments import IMAGE_INDEX, IMAGE_SIZES, Call, tensors_of
from d2trace.capture.part.axes import BATCH, ROWS, constants_of, input_specs
from d2trace.capture.scope import trace_graph
from d2trace.capture.threshold.constant import limits_of
from d2trace.capture.transformed import make_traceable
from d2trace.errors import InputError, TraceError
from d2trace.manifest import TensorSpec
from d2trace.models.copies import cpu_copy
from d2trace.settings import ExportSettings
from d2trace.signature import GATHERED, POSITION, WHOLE_AXIS


def capture_part(part: nn.Module, calls: Sequence[Call], settings: ExportSettings) -> Captured:
    """Traces a copy of `part`."""
    inputs, own_code, eager = input_specs(calls), own_functions(part), Activity()
    if own_code:
        probe = cpu_copy(part)
        eager = check_forgetful(probe, own_code, lambda seed: _probing(calls, seed).run(probe))
    holder = nn.ModuleList([cpu_copy(part)])
    make_traceable(holder)
    multiples = _multiples(part, calls, inputs)
    loop = _loop_inputs(holder[0], calls) if loops_over_images(part, calls[0]) else []
    adapter = PartAdapter(holder[0], calls[0], [*inputs, *loop], multiples)

    examples, free_axes, given = {}, {}, tensors_of(calls[0])
    for spec in adapter.inputs:
        seen = given[spec.name].shape if spec.name in given else [2] * len(spec.shape)
        # torch.export takes a length of 0 or 1 for a constant.
        shape = [max(n, 2) if isinstance(axis, str) else axis for axis, n in zip(spec.shape, seen)]
        examples[spec.name] = torch.zeros(shape, dtype=getattr(torch, spec.dtype))
        free_axes[spec.name] = {
            axis: (f"{spec.name}_{axis}", *axis_limits(label, multiples.get(label, 1)))
            for axis, label in enumerate(spec.shape)
            if isinstance(label, str)
        }
    traced = trace_graph(holder[0], adapter, examples, free_axes, settings, eager)
    graph = traced.graph
    kept = _read_inputs(graph, adapter.inputs)
    if loop and kept[0].shape[:1] != [BATCH]:
        raise TraceError(
            "the part loops over images, and its first input does not tell how many there are\n"
            "  Export a module whose first tensor has the batch as its first axis."
        )
    if not (outputs := graph.graph.output_node().args[0]):
        raise TraceError("the part returns no tensor of its own\n  Export the module that does.")
    if clashes := {spec.name for spec in kept} & {*outputs}:
        raise InputError(
            f"the part has an input and an output named {clashes.pop()}\n  Rename one of them."
        )
    kept = [spec for spec in kept if spec not in loop]
    arguments = [
        argument
        for argument in (*calls[0].arguments, IMAGE_SIZES)
        if any(f"{spec.name}_".startswith(f"{argument}_") for spec in kept)
    ]
    fixed = {name: value for name, value in constants_of(calls[0]).items() if value is not None}
    notes = [f"the argument `{name}` is fixed at {value!r}" for name, value in fixed.items()]
    return replace(
        traced,
        notes=[*notes, *traced.notes],
        inputs=tuple(kept),
        describe=partial(_describe, IMAGE_INDEX in outputs),
        limits=limits_of(part),
        part={"arguments": arguments, "multiples": multiples},
    )


def _probing(calls: Sequence[Call], seed: int) -> Call:
    call = copy.deepcopy(calls[-(seed % 2)])
    for tensor in tensors_of(call).values() if seed == 2 else ():
        if tensor.is_floating_point():
            tensor *= 0.75
    return call


def _multiples(part: nn.Module, calls: Sequence[Call], inputs: list[TensorSpec]) -> dict[str, int]:
    """A backbone says what its input's sides must be divisible by."""
    multiple = getattr(part, "size_divisibility", 0) or 0
    shapes = [next(iter(tensors_of(call).values())).shape for call in calls]
    if multiple < 2 or len(inputs) > 1 or any(n % multiple for one in shapes for n in one[2:]):
        return {}
    return {label: multiple for label in inputs[0].shape[2:] if isinstance(label, str)}


def _loop_inputs(part: nn.Module, calls: Sequence[Call]) -> list[TensorSpec]:
    """The position in the batch, and what has been gathered of each output."""
    with torch.no_grad():
        results = [step_outputs(copy.deepcopy(call).run(part), torch.tensor(0)) for call in calls]
    fullest = max(results, key=lambda outputs: [len(outputs), *map(len, outputs.values())])
    specs = [TensorSpec(POSITION, "int64", [])]
    for number, (name, value) in enumerate(fullest.items()):
        if any(
            len(one.get(name, ())) and one[name].shape[1:] != value.shape[1:] for one in results
        ):
            raise TraceError(
                f"the shape of the part's output {name} differs from image to image, so a batch "
                "of them is not one tensor\n  Export the whole model, or a module inside this one."
            )
        dtype, own = str(value.dtype).removeprefix("torch."), f"{GATHERED}{number}"
        specs.append(TensorSpec(own, dtype, [f"{own}_{ROWS}", *value.shape[1:]]))
    return specs


def _read_inputs(graph: fx.GraphModule, specs: list[TensorSpec]) -> list[TensorSpec]:
    """Drops the inputs that no result depends on, such as the images that an RPN is given."""
    kept, examples = [], []
    placeholders = graph.graph.find_nodes(op="placeholder")
    given_sizes = symbols_in(placeholders)
    for check in graph.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        if symbols_in(check.all_input_nodes) & given_sizes:  # that an axis is as long as itself
            graph.graph.erase_node(check)
    for node, spec, example in zip(placeholders, specs, graph.meta["examples"][0]):
        narrowed = node
        for _ in (label for label in spec.shape if isinstance(label, str)):
            narrowed = next(n for n in narrowed.users if n.target is aten.narrow.default)
            narrowed.name = f"{WHOLE_AXIS}{narrowed.name}"
        readers = {node: None}
        for later in graph.graph.nodes:
            if any(given in readers for given in later.all_input_nodes):
                readers[later] = None
        if any(one.op == "output" or writes_in_place(one) for one in readers):
            kept.append(spec)
            examples.append(example)
        else:
            for reader in reversed(readers):
                graph.graph.erase_node(reader)
    graph.meta["examples"] = tuple(examples), {}
    return kept


def _describe(has_rows: bool, name: str, value: torch.Tensor) -> TensorSpec:
    labels = [f"{name}_{axis}" for axis in range(value.ndim)]
    if has_rows:
        labels[0] = f"output_{ROWS}"
    shape = [size if isinstance(size, int) else label for size, label in zip(value.shape, labels)]
    return TensorSpec(name, str(value.dtype).removeprefix("torch."), shape)
