"""Gets models running where stock detectron2 cannot build them, or cannot run them on a CPU.

Each repair returns a note, so that a report can say what the reference model was.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.layers import ASPP, DeformConv, ModulatedDeformConv, get_norm
from detectron2.modeling import ResNet
from detectron2.modeling.meta_arch import retinanet
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from d2trace.models.config.old_names import old_names_back
from d2trace.models.named_devices import while_building
from d2trace.tracing.patcher import Patcher, unpatched

_NORM_NOTE = (
    "RetinaNetHead's trial call get_norm(norm, 1) was skipped, since this torch rejects GroupNorm "
    "on one channel; the layers are stock"
)
_DEFORM_NOTE = (
    "deformable convolution runs through torchvision.ops.deform_conv2d, since detectron2 has no "
    "CPU kernel for the modulated or grouped kind"
)
_POOL_NOTE = (
    "ASPP also accepts the image sizes that detectron2 refuses (those that are not a multiple of "
    "the training crop), with its pooling window cut to the image; at other sizes it is stock"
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

    def make_stage(
        block_class: Any, num_blocks: int, first_stride: Any = None, **options: Any
    ) -> Any:
        """Until 0.5 it took the first block's stride, and older projects pass that."""
        if first_stride is not None:
            options["stride_per_block"] = [first_stride] + [1] * (num_blocks - 1)
        return unpatched(ResNet.make_stage)(block_class, num_blocks, **options)

    with Patcher() as patcher, old_names_back(), while_building():
        repairs: Any = {
            (retinanet, "get_norm"): tolerant_get_norm,
            (ResNet, "make_stage"): make_stage,
        }
        for (owner, name), repair in repairs.items():
            if hasattr(owner, name):  # an old fork may lack it
                patcher.patch(owner, name, repair)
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


class SlidingMean(nn.Module):
    """Average pooling with stride 1, whose window shrinks to fit a smaller input."""

    def __init__(self, window: tuple[int, int]) -> None:
        super().__init__()
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        # Matrix products, because a graph's pooling window cannot depend on the input's size.
        rows, columns = (self._weights(x, *pair) for pair in zip(x.shape[-2:], self.window))
        return rows @ x @ columns.T

    @staticmethod
    def _weights(x: Tensor, side: int, window: int) -> Tensor:
        starts = torch.arange(torch.sym_max(side - window, 0) + 1, device=x.device)
        distance = torch.arange(side, device=x.device) - starts[:, None]
        inside = ((distance >= 0) & (distance < window)).to(x.dtype)
        return inside / inside.sum(1, keepdim=True)


def make_runnable(model: nn.Module) -> tuple[str, ...]:
    """Swap, in place, the layers that cannot run on a CPU or at any size.

    A user's subclass is left alone.
    """
    notes = set()
    for layer in list(model.modules()):
        if type(layer) is ModulatedDeformConv:
            layer.__class__ = PortableModulatedDeformConv
            notes.add(_DEFORM_NOTE)
        elif type(layer) is DeformConv and layer.deformable_groups != 1:
            layer.__class__ = PortableDeformConv
            notes.add(_DEFORM_NOTE)
        elif type(layer) is ASPP and layer.pool_kernel_size is not None:
            layer.convs[-1][0] = SlidingMean(tuple(layer.pool_kernel_size)).train(layer.training)
            layer.pool_kernel_size = None
            notes.add(_POOL_NOTE)
    return tuple(sorted(notes))
