"""What the tracer learns about sizes on one side of a branch holds on that side only."""

from functools import partial
from typing import Any

import sympy

from d2trace.tracing.patcher import Patcher
from d2trace.tracing.torch_private import patches


class Assumption:
    """Takes `fact` as true until `close`, which forgets all that followed from it."""

    def __init__(self, sizes: Any, fact: Any) -> None:
        self.sizes = sizes  # torch's ShapeEnv
        self.ranges, self.axioms = dict(sizes.var_to_range), dict(sizes.axioms)
        self.divisible, self.size_like = set(sizes.divisible), set(sizes.size_like)
        self.checks = {key: list(found) for key, found in sizes.deferred_runtime_asserts.items()}
        self.guards = list(sizes.guards)
        self.replace = sizes._set_replacement
        sizes._set_replacement = self._replace_inner  # patches.REPLACEMENTS
        if fact is not None:
            for part in sympy.And.make_args(fact):
                assume(sizes, part)

    def _replace_inner(self, symbol: Any, value: Any, reason: str) -> None:
        # Replacing a symbol cannot be taken back: values that outlive the side would keep it.
        if symbol not in self.ranges or reason == "find":
            self.replace(symbol, value, reason)

    def close(self) -> None:
        sizes = self.sizes
        sizes._set_replacement = self.replace
        out_of_reach(sizes).update(sizes.var_to_range.keys() - self.ranges.keys())
        sizes.var_to_range.update(self.ranges)
        sizes.size_like -= self.ranges.keys() - self.size_like
        sizes.axioms, sizes.divisible = self.axioms, self.divisible
        sizes.deferred_runtime_asserts, sizes.guards = self.checks, self.guards
        sizes._version_counter += 1
        sizes.fake_tensor_cache.clear()
        for name, method in vars(type(sizes)).items():
            if hasattr(method, "cache_clear") and name != "get_implications":
                method.cache_clear()


def assume(sizes: Any, fact: Any) -> None:
    sizes.guard_or_defer_runtime_assert(fact, "assumed by d2trace")
    if isinstance(fact, sympy.Ne) and fact.rhs == 0 and sizes.bound_sympy(fact.lhs).lower == 0:
        assume(sizes, fact.lhs >= 1)  # torch narrows a range for inequalities only


def out_of_reach(sizes: Any) -> set[Any]:
    """The symbols that belong to sides that have ended."""
    return vars(sizes).setdefault("d2trace_out_of_reach", set())


def forget_sizes_of_ended_sides(patcher: Patcher) -> None:
    """A mask remembers the symbol for its count, but that of one side does not exist elsewhere."""

    def remembered(stock: Any, *args: Any) -> Any:
        node = getattr(size := stock(*args), "node", None)
        if node is not None and node.expr.free_symbols & out_of_reach(node.shape_env):
            return None
        return size

    patches.SIZE_MEMO.apply(patcher, lambda stock, _: partial(remembered, stock))


def expression(size: Any) -> Any:
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size)


def is_known(sizes: Any, fact: Any) -> bool:
    # torch leaves an equation to its replacements, which a side may not make.
    bounds = (fact.lhs <= fact.rhs, fact.lhs >= fact.rhs) if isinstance(fact, sympy.Eq) else ()
    if bounds and all(is_known(sizes, bound) for bound in bounds):
        return True
    return fact is sympy.true or sizes._maybe_evaluate_static(fact) is sympy.true
