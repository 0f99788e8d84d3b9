"""Random numbers in inference: drawn once, as eager draws them after `torch.manual_seed(SEED)`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from d2trace.tracing.source import Place, own_place
from d2trace.tracing.torch_private import pytree
from d2trace.tracing.torch_private.modes import real_tensors

SEED = 0
_MAKERS = ("rand", "randn", "randint", "randperm")
DRAWS = {*_MAKERS, "rand_like", "randn_like", "randint_like", "normal", "normal_", "uniform_"}
DRAWS |= {"bernoulli", "bernoulli_", "multinomial", "random_"}


class Noise:
    """A draw of a fixed size becomes a constant. After any other, the generator's state is not
    known, so that draw and the later ones stay operators, which must prove to be unused."""

    def __init__(self) -> None:
        self.fixed: list[Place | None] = []
        self.free: list[Place | None] = []
        self.restart()

    def restart(self) -> None:
        self.generator: Any = torch.Generator().manual_seed(SEED)

    @contextmanager
    def on_one_side(self) -> Iterator[None]:
        """Whether a draw in a branch happens at all depends on the image."""
        generator, self.generator, before = self.generator, None, len(self.free)
        yield
        self.generator = generator if len(self.free) == before else None

    def draw(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        name = function.__name__
        if name in ("rand_like", "randn_like") and args[0].is_contiguous():
            function, name = getattr(torch, name[:-5]), name[:-5]
            args, kwargs = (list(args[0].shape),), {"dtype": args[0].dtype, **kwargs}
        sizes = pytree.tree_leaves([list(a) if isinstance(a, torch.Size) else a for a in args])
        sizes += kwargs.get("size", ())
        is_fixed = name in _MAKERS and all(type(size) is int for size in sizes)
        if not is_fixed or self.generator is None or kwargs.get("generator") is not None:
            self.generator = None
            self.free.append(own_place())
            return None
        self.fixed.append(own_place())
        with real_tensors():
            drawn = function(*args, **{**kwargs, "generator": self.generator})
            values = drawn.tolist()
        return torch.tensor(values, dtype=drawn.dtype)

    def left_in(self, module: fx.GraphModule) -> list[Place | None]:
        """Drops the random operators that nothing reads. If any remain, gives their lines."""
        if not self.free:
            return []

        def is_random(node: fx.Node) -> bool:
            return getattr(getattr(node.target, "overloadpacket", None), "__name__", "") in DRAWS

        def is_kept(node: fx.Node) -> bool:
            if node.target is torch.ops.aten._assert_tensor_metadata.default:
                return False
            return node.is_impure() and (not is_random(node) or node.target._schema.is_mutable)

        module.graph.eliminate_dead_code(is_kept)
        return self.free if any(map(is_random, module.graph.nodes)) else []

    def notes(self) -> list[str]:
        if not self.fixed:
            return []
        return [
            "the model draws random numbers; for every image, the export uses those that it draws "
            f"after torch.manual_seed({SEED})"
        ]
