"""torch reads a program back only if each of its symbols is, somewhere, a value of its own."""

from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.program import fake_mode_of, portable_meta
from d2trace.tracing.torch_private import pytree

aten = torch.ops.aten


def bind_symbols(module: fx.GraphModule) -> None:
    """Adds an unused number for each symbol that lives on only in expressions."""
    used, ranges = _bind(module, fake_mode_of(module), set()), module.meta["ranges"]
    # torch warns, at every load, of a range for a size that nothing has.
    module.meta["ranges"] = {size: span for size, span in ranges.items() if size in used}


def _bind(module: fx.GraphModule, mode: Any, known: set[Any]) -> set[Any]:
    """Returns the symbols of `module` and its functions, but for the `known` ones."""
    graph, sizes = module.graph, mode.shape_env
    values = pytree.tree_leaves([node.meta.get("val") for node in graph.nodes])
    values += [size for one in values if isinstance(one, torch.Tensor) for size in one.shape]
    expressions = {one.node.expr for one in values if hasattr(one, "node")}
    symbols = {symbol for one in expressions for symbol in one.free_symbols} - known
    with graph.inserting_before(graph.output_node()), mode:
        for symbol in sorted(symbols - expressions, key=str):
            if symbol.name.startswith(("u", "zuf")):  # torch's names for what has no example value
                dtype = torch.int64 if symbol.is_integer else torch.float32
                make = sizes.create_symintnode if symbol.is_integer else sizes.create_symfloatnode
                zero = graph.call_function(aten.zeros.default, ([],), {"dtype": dtype})
                number = graph.call_function(aten._local_scalar_dense.default, (zero,))
                zero.meta = portable_meta(zero, {"val": torch.zeros((), dtype=dtype)})
                number.meta = portable_meta(number, {"val": make(symbol, hint=None)})
    known = known | {symbol for symbol in symbols if symbol.is_integer}
    functions = (child for child in module.children() if isinstance(child, fx.GraphModule))
    return symbols.union(*(_bind(function, mode, known) for function in functions))
