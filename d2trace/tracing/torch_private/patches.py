"""Every patch of torch: what it is for, and the issue of pytorch/pytorch that would end it.

Each holds for one thread, within one call of d2trace. Stand-ins for torch's documented functions
are in `capture.rewrites`, with those for detectron2's.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from d2trace.tracing.patcher import Patcher, unpatched
from d2trace.tracing.torch_private import find

_SYMBOLS = "torch:SymInt torch:SymFloat torch:SymBool"
_NONE_FILED, _OUR_OWN = "none is known", "none: torch is right to allow this"


class Patch(NamedTuple):
    """Of the attributes `names` of each of `owners`. With no names, the caller chooses them."""

    owners: str
    names: str
    purpose: str
    upstream: str

    def apply(
        self, patcher: Patcher, wrap: Callable[[Any, str], Any], names: Iterable[str] = ()
    ) -> None:
        """`wrap(stock, name)` gives the stand-in, or None to leave that name alone."""
        for owner in map(find, self.owners.split()):
            for name in names or self.names.split():
                stock = getattr(owner, name, absent) if names else getattr(owner, name)
                if (stand_in := wrap(stock := unpatched(stock), name)) is not None:
                    patcher.patch(owner, name, stand_in, default=stock)


def absent(*_args: Any) -> Any:
    """The stock form of an operator that a class does not have."""
    return NotImplemented


# fmt: off
# While torch.fx traces a part.
AUTOCAST = Patch("torch:autocast", "__enter__",
    "refuses an autocast block, which FX would silently leave out", "#139876")
JOINS = Patch("torch", "cat stack",
    "takes a traced sequence, which older releases reject before FX sees it", "#91293")
READS = Patch("torch.nn:Module", "__getattribute__",
    "notes which settings a part reads", _OUR_OWN)

# While torch.export traces.
SHAPE_RULES = Patch("torch._subclasses.fake_tensor:FakeTensorMode", "dispatch",
    "gives shapes where the stock rules ask for a size's value", _NONE_FILED)
ZERO_OR_ONE = Patch("torch.fx.experimental.symbolic_shapes", "guard_size_oblivious",
    "takes the general path for a computed size that may be 0 or 1", "ended by torch 2.10")
STRIDES = Patch("torch._prims_common", "are_strides_like_channels_last",
    "compares no strides by value; a captured graph starts contiguous", "ended by torch 2.10")
CORNER_SCALE = Patch("torch._decomp.decompositions", "_compute_scale",
    "resizes with aligned corners to a size that may be 1", _NONE_FILED)
OPERATORS = Patch(_SYMBOLS, "",
    "gives each operator on a traced number Python's meaning, or refuses it", "#138852, for round")
CONVERSIONS = Patch(_SYMBOLS, "",
    "notes where Python needs a value and goes on, to report all such lines at once", _NONE_FILED)
INFERENCE_MODE = Patch("torch:inference_mode", "__enter__ __exit__",
    "leaves it out, as it would hide which tensors are changed in place", _OUR_OWN)
SIZE_MEMO = Patch("torch._subclasses.fake_tensor:SymNumberMemoDescriptor", "__get__",
    "forgets a mask's count once the side of the branch that counted it has ended", "#154559")
REPLACEMENTS = Patch("torch.fx.experimental.symbolic_shapes:ShapeEnv", "_set_replacement",
    "keeps what one side of a branch learns on that side; set on one ShapeEnv", "#165912")
GUARDS = Patch("torch", "_assert",
    "turns what an exported part assumed of its sizes into checks of the graph", _NONE_FILED)

# While torch.onnx translates.
DECOMPOSITION = Patch("torch.onnx._internal.exporter._fx_passes", "decompose_with_registry",
    "skips the second trace of a graph that needs no decomposing", _NONE_FILED)
TYPE_PROMOTION = Patch(
    "torch.onnx._internal.fx.passes.type_promotion:_TypePromotionInterpreter", "run_node",
    "keeps each node's sizes, which cannot be worked out again within a branch", "#165912")

# While the user's config script or project is imported.
OPTIMIZER = Patch("torch.optim:Optimizer", "__init__", "stops it from training", _OUR_OWN)
BACKWARD = Patch("torch.autograd", "backward", "stops it from training", _OUR_OWN)
FILE_WRITER = Patch("torch._C", "PyTorchFileWriter", "stops it from replacing a file", _OUR_OWN)
SCRIPT_WRITER = Patch("torch.jit", "save", "stops it from replacing a file", _OUR_OWN)
# fmt: on
