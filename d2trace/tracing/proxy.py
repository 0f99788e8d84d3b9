"""Traced values that also record what torch.fx would lose: assignments and in-place operators."""

import weakref
from collections.abc import Callable
from typing import Any

import torch.fx

from d2trace.tracing import nodes

_OWN_FIELDS = {"node", "tracer", "root", "attr", "_node"}


class _Recording:
    node: torch.fx.Node
    tracer: Any

    def __getattr__(self, name: str) -> "Attribute":
        attribute = Attribute(self, name)
        self.tracer.lazy_reads.append(weakref.ref(attribute))
        return attribute

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN_FIELDS:
            object.__setattr__(self, name, value)
            return
        # FX records a read when it is first used, which could be after this write.
        for reference in self.tracer.lazy_reads:
            if (read := reference()) is not None and read.attr == name:
                read.node  # noqa: B018
        nodes.set_attribute(self, name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        nodes.in_place("setitem", self, index, value)


def _augmented(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if (
            self.node.users
            or self.tracer.keeps_in_place
            or not self.tracer.is_new_tensor(self.node)
        ):
            return nodes.in_place(f"i{name}", self, other)
        # Nothing else can see this tensor, so the plain operator, which FX tools know, will do.
        self.node = getattr(self, f"__{name}__")(other).node
        return self

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(_Recording, f"__i{_name}__", _augmented(_name))


class Proxy(_Recording, torch.fx.Proxy):
    pass


class Attribute(_Recording, torch.fx.proxy.Attribute):
    pass
