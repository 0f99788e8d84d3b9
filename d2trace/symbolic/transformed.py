"""A graph from an FX tool, made a subclass of the module that it replaces.

So the module's methods, properties and type tests go on working, and they see the graph's weights
rather than a stale copy. Pickles name this file.
"""

import copy
import warnings
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from d2trace.errors import InputError
from d2trace.symbolic import pickling
from d2trace.symbolic.modes import ModeDifference, set_flag, training_nodes
from d2trace.symbolic.tracer import components

_BACKBONE_FACTS = ("size_divisibility", "padding_constraints")


@dataclass(frozen=True)
class Interface:
    """What a transformed part keeps of the first module in its place, apart from attributes."""

    cls: type[nn.Module]
    modes: ModeDifference
    facts: dict[str, Any]

    @staticmethod
    def facts_of(module: Any) -> dict[str, Any]:
        """A backbone may ask its inner blocks for these, and a graph's blocks only hold layers."""
        facts = {name: getattr(module, name) for name in _BACKBONE_FACTS if hasattr(module, name)}
        if callable(getattr(module, "output_shape", None)):
            facts["output_shape"] = _Constant(module.output_shape())
        return facts


@dataclass(frozen=True)
class _Constant:
    value: Any

    def __call__(self) -> Any:
        return copy.copy(self.value)


class TransformedPart(fx.GraphModule):
    """Still a GraphModule, which the next tool, such as `convert_fx`, takes as it is."""

    _interface: Interface
    _mode: bool | None  # The one mode that the graph is right for.
    _training_nodes: set[str]
    _lent: set[str]  # The names of the attributes, tensors and layers that came from the module.
    graph: fx.Graph

    @staticmethod
    def adopt(graph: Any, interface: Interface) -> "TransformedPart":
        """Turn the GraphModule `graph` itself into one."""
        for name in ("train", "eval"):  # torch.export puts functions here that only raise.
            vars(graph).pop(name, None)
        flagged = training_nodes(graph.graph) | vars(graph).get("_training_nodes", set())
        mode = interface.modes.mode_of(graph.graph, bool(flagged))
        graph.__class__ = _class_for(interface)
        vars(graph).update(_interface=interface, _mode=mode, _training_nodes=flagged)
        pickling.make_picklable(graph)
        graph.recompile()
        return graph

    def train(self, mode: bool = True) -> "TransformedPart":
        # Not the module's own `train`, which may reach for layers that were folded away.
        nn.Module.train(self, mode)
        if self._training_nodes:
            for node in self.graph.nodes:
                if node.name in self._training_nodes:
                    set_flag(node, mode)
            self.recompile()
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._mode is None or self._mode == self.training:
            return super().__call__(*args, **kwargs)
        name = self._interface.cls.__name__
        if self._mode:
            raise InputError(
                f"this graph is {name}'s forward for training, and the model is evaluating\n"
                "  Trace the part in evaluation mode, and transform that graph."
            )
        warnings.warn(f"training with a graph of {name}'s forward for evaluation", stacklevel=2)
        return super().__call__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {**vars(self), "_graph": pickling.SavedGraph(self.graph)}
        return _blank, (self._interface,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        pickling.finish_quantized_layers(self)
        self.graph = state["_graph"].restore()

    def __copy__(self) -> "TransformedPart":
        part = _blank(self._interface)
        part.__dict__.update(vars(self))
        part.graph = copy.deepcopy(self.graph)
        return part

    def __deepcopy__(self, memo: dict[int, Any]) -> "TransformedPart":
        part = memo[id(self)] = _blank(self._interface)
        part.__dict__.update(copy.deepcopy(vars(self), memo))
        part.graph = part.graph
        return part


class _TransformedHead(TransformedPart):
    """A mask or keypoint head: `layers`, then a loss or inference by mode, which has no weights.

    The graph is either `layers` alone or the whole forward of one mode. Whatever it lacks, the
    head's own forward does.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _logits(self.graph) is not None and self._mode == self.training:
            return nn.Module.__call__(self, *args, **kwargs)
        # On the object, so that hooks run. FX tools trace the class's forward, which is the graph.
        self.__dict__["forward"] = self._interface.cls.forward.__get__(self)
        try:
            return nn.Module.__call__(self, *args, **kwargs)
        finally:
            self.__dict__.pop("forward", None)

    def layers(self, x: Any) -> Any:
        logits = _logits(self.graph)
        if logits is None:
            return type(self).forward(self, x)
        interpreter = fx.Interpreter(self, garbage_collect_values=False)
        first, *others = (node for node in self.graph.nodes if node.op == "placeholder")
        interpreter.env = {first: x}
        for node in self.graph.nodes:
            if node not in (first, *others) and set(node.all_input_nodes) <= set(interpreter.env):
                interpreter.env[node] = interpreter.run_node(node)
            if node is logits:
                break
        return interpreter.env[logits]


def _logits(graph: fx.Graph) -> Any:
    """What a head's graph gives to its loss or inference, or None if it stops before them."""
    return next((n.args[0] for n in graph.nodes if n.target in components().WRAPPED), None)


def _class_for(interface: Interface) -> type[TransformedPart]:
    """A new one for each part, as a GraphModule keeps its forward on its class."""
    is_head = (known := components()) and known.is_layers_and_tail(interface.cls)
    bases = _TransformedHead if is_head else TransformedPart, interface.cls
    return type(interface.cls.__name__, bases, {**interface.facts, "__module__": __name__})


def _blank(interface: Interface) -> TransformedPart:
    return object.__new__(_class_for(interface))
