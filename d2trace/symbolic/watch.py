"""Notices when a module is no longer what a graph was traced from."""

import sys
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor, nn

from d2trace.tracing.torch_private import module_internals
from d2trace.tracing.tracer import HOOKS, has_hooks

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_PLAIN = (bool, int, float, str, type(None))


@dataclass
class Reads:
    """What a trace took from the module. Plain data, so that a copy can be watched too."""

    inlined: set[str] = field(default_factory=lambda: {""})  # Whose forward is in the graph.
    attributes: set[tuple[str, str]] = field(default_factory=set)  # As (path, name).
    names: set[tuple[str, str]] = field(default_factory=set)  # Globals, as (Python module, name).

    def note(self, path: str, name: str, reader: FrameType) -> None:
        home = reader.f_globals.get("__name__", "")
        if not is_tracing(reader) or home.endswith(".components"):  # These stand in for a forward.
            self.attributes.add((path, name))
        if not is_tracing(reader) and home in sys.modules:
            used = reader.f_globals.keys() & reader.f_code.co_names
            self.names.update((home, one) for one in used)


class Watch:
    def __init__(self, root: nn.Module, reads: Reads) -> None:
        self._root = root
        self._modules = modules = dict(root.named_modules())
        self._kept: list[Any] = []  # So that no other object gets the id of one that was seen.
        self._layers = [_layer(module, root) for module in modules.values()]
        self._inlined = {path: modules[path] for path in reads.inlined & set(modules)}
        read = {*reads.attributes, *((path, "forward") for path in reads.inlined)}
        self._attributes = {
            (path, name): _attribute(modules[path], name, self._kept)
            for path, name in read
            if path in modules and (path, name) != ("", "forward")
        }
        self._names = {
            (home, name): _value(getattr(sys.modules[home], name, None), self._kept)
            for home, name in reads.names
            if home in sys.modules
        }
        self._lengths = {p: len(m) for p, m in modules.items() if isinstance(m, _CONTAINERS)}
        self._forward = own_class(root).forward

    def is_same(self) -> bool:
        """Down to every layer's class and hooks."""
        layers = [_layer(module, self._root) for module in self._modules.values()]
        return layers == self._layers and self.missed(layers_changed=False) is None

    def missed(self, layers_changed: bool = True) -> str | None:
        """A change that the graph does not follow. It calls layers by name, hooks and all."""
        if has_global_hooks():
            return "a hook was registered for all modules"
        if own_class(self._root).forward is not self._forward:
            return "its class got another forward"
        for (path, name), before in self._attributes.items():
            if _attribute(self._modules[path], name, []) != before:
                return f"`{path + '.' * bool(path)}{name}` was changed"
        for (home, name), before in self._names.items():
            if _value(getattr(sys.modules.get(home), name, None), []) != before:
                return f"`{home}.{name}` was changed"
        if not layers_changed:
            return None
        now = dict(self._root.named_modules(remove_duplicate=False))
        for path, module in self._inlined.items():
            if path and (now.get(path) is not module or has_hooks(module)):
                return f"`{path}` {'got a hook' if now.get(path) is module else 'was replaced'}"
        resized = (p for p, n in self._lengths.items() if len(self._modules[p]._modules) != n)
        return next((f"`{path}` has another length" for path in resized), None)


def is_tracing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "d2trace")


def has_global_hooks() -> bool:
    return any(getattr(module_internals, f"_global{hooks}", None) for hooks in HOOKS)


def own_class(module: nn.Module) -> Any:
    """The class that it had before it was swapped."""
    return getattr(type(module), "_own_class", type(module))


def _layer(module: nn.Module, root: nn.Module) -> Any:
    cls, own = own_class(module), vars(module)
    calls = module is not root and (own.get("forward"), own.get("_compiled_call_impl"))
    return cls, cls.forward, calls, has_hooks(module), *module._modules.items()


def _attribute(module: nn.Module, name: str, kept: list[Any]) -> Any:
    if name in vars(module):
        return _value(vars(module)[name], kept)
    tables = module._parameters, module._buffers, module._modules
    is_set = any(table.get(name) is not None for table in tables)  # The graph reads it by name.
    return is_set, getattr(type(module), name, None)


def _value(value: Any, kept: list[Any], depth: int = 3) -> Any:
    if isinstance(value, _PLAIN):
        return repr(value)  # As NaN does not equal itself.
    kept.append(value)
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or value._version
    if not depth or callable(value) or isinstance(value, ModuleType):
        return id(value)
    if isinstance(value, list | tuple | set):
        return [_value(item, kept, depth - 1) for item in value]
    items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return id(value), [(key, _value(item, kept, depth - 1)) for key, item in items.items()]
