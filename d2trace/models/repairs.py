"""Gets models running where stock detectron2 cannot build them, or cannot run them on a CPU.

Each repair returns a note, so that a report can say what the reference model was.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from detectron2.layers import DeformConv, ModulatedDeformConv, get_norm
from detectron2.modeling.meta_arch import retinanet
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from d2trace.tracing.patcher import Patcher

_NORM_NOTE = (
    "RetinaNetHead's trial call get_norm(norm, 1) was skipped, since this torch rejects GroupNorm "
    "on one channel; the layers are stock"
)
_DEFORM_NOTE = (
    "deformable convolution runs through torchvision.ops.deform_conv2d, since detectron2 has no "
    "CPU kernel for the modulated or grouped kind"
)


@contextmanager
def repaired_constructors() -> Iterator[list[str]]:
    """Build a model inside this. The list holds a note for each repair that was needed."""
    notes: list[str] = []

    def tolerant_get_norm(norm: Any, channels: int) -> nn.Module | None:
        try:
            return get_norm(norm, channels)
        except ValueError:
            if channels != 1:  # v0.6 builds a one-channel norm only to read its type
                raise
            notes[:] = [_NORM_NOTE]
            return None

    with Patcher() as patcher:
        patcher.patch(retinanet, "get_norm", tolerant_get_norm)
        yield notes


def _deform(layer: Any, x: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
    x = deform_conv2d(
        x, offset, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, mask
    )
    for step in (layer.norm, layer.activation):
        if step is not None:
            x = step(x)
    return x


class PortableDeformConv(DeformConv):
    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return _deform(self, x, offset, None)


class PortableModulatedDeformConv(ModulatedDeformConv):
    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return _deform(self, x, offset, mask)


def make_runnable(model: nn.Module) -> tuple[str, ...]:
    """Swap, in place, the layers that have no CPU kernel. A user's subclass is left alone."""
    notes: tuple[str, ...] = ()
    for layer in model.modules():
        if type(layer) is ModulatedDeformConv:
            layer.__class__, notes = PortableModulatedDeformConv, (_DEFORM_NOTE,)
        elif type(layer) is DeformConv and layer.deformable_groups != 1:
            layer.__class__, notes = PortableDeformConv, (_DEFORM_NOTE,)
    return notes
