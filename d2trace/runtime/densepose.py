"""DensePose's body parts and surface coordinates, in the image's own pixels."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from d2trace.errors import InputError
from d2trace.runtime.stretch import resize_matrix, stretched

OUTPUTS = tuple(f"pred_densepose.{name}" for name in ("coarse_segm", "fine_segm", "u", "v"))
# The background, and then the 24 parts in the colours that DensePose's visualizer gives them.
_COLOURS = {
    "parula": """000000 253ca3 1450c2 0461df 086edd 0e7ad8 1484d4 0f90d0 0b9ccb 06a6c6 16adb9 26b3ac
        37b99f 56bb90 72bd82 91bf74 aabd69 c0bc60 d8ba56 e4c04a f0c73c fcce2e fbdc24 faeb19
        f9fb0e""",
    "viridis": """440154 471063 481f70 472c7a 443983 404688 3b518b 365d8d 31688e 2c718e 287c8e
        25858e 21908d 1f9a8a 20a386 27ad81 35b779 46c06f 5cc863 73d056 8ed645 aadc32 c5e021 e2e418
        fde725""",
}
NUMERIC_STYLES = ("labels", "iuv")
STYLES = (*_COLOURS, *NUMERIC_STYLES)


class Person(NamedTuple):
    """Within one box: h x w `labels`, 0 for the background, and 2 x h x w `uv`."""

    top: int
    left: int
    labels: np.ndarray
    uv: np.ndarray


class DensePose:
    """`labels` is H x W and `uv` is 2 x H x W. `densepose[i]` is the `Person` of detection i.

    Where people overlap, the later detection is on top, as in DensePose's own pictures.
    """

    def __init__(self, outputs: Mapping[str, np.ndarray], image_size: tuple[int, int]) -> None:
        self._boxes, self._size = outputs["boxes"], image_size
        self._maps = [outputs[name] for name in OUTPUTS]

    def __len__(self) -> int:
        return len(self._boxes)

    def __getitem__(self, index: int) -> Person:
        return self._person(index, with_uv=True)

    @cached_property
    def labels(self) -> np.ndarray:
        labels = np.zeros(self._size, np.uint8)
        for index in range(len(self)):
            person = self._person(index, with_uv=False)
            _lay_over(labels, person.labels, person)
        return labels

    @cached_property
    def uv(self) -> np.ndarray:
        uv = np.zeros((2, *self._size), np.float32)
        for person in map(self.__getitem__, range(len(self))):
            _lay_over(uv, person.uv, person)
        return uv

    def picture(self, style: str = "parula") -> Image.Image:
        """The parts alone: in colours, as their numbers ("labels"), or with U and V ("iuv")."""
        check_style(style)
        if style == "labels":
            return Image.fromarray(self.labels)
        if style == "iuv":
            return iuv_picture(self.labels, self.uv)
        colours = np.frombuffer(bytes.fromhex(_COLOURS[style]), np.uint8).reshape(-1, 3)
        return Image.fromarray(colours.take(self.labels, 0, mode="clip"))

    def _person(self, index: int, with_uv: bool) -> Person:
        x0, y0, x1, y1 = self._boxes[index]
        coarse, fine, u, v = (planes[index] for planes in self._maps)
        # DensePose cuts the corner and the size to whole numbers separately.
        size = max(int(y1 - y0), 1), max(int(x1 - x0), 1)
        down, across = map(resize_matrix, fine.shape[1:], size)
        labels, uv = np.empty(size, np.uint8), np.zeros((2 * with_uv, *size), np.float32)
        for rows, scores in stretched(np.concatenate([fine, coarse]), down, across):
            labels[rows] = scores[: len(fine)].argmax(0) * (scores[len(fine) :].argmax(0) > 0)
        for rows, charts in stretched(np.stack([u, v]), down, across) if with_uv else ():
            own = np.take_along_axis(charts, labels[None, None, rows], 1)[:, 0]
            uv[:, rows] = np.where(labels[rows] > 0, own, 0)
        return Person(int(y0), int(x0), labels, uv)


def check_style(style: str) -> None:
    if style not in STYLES:
        raise InputError(f"no DensePose picture is called {style!r}\n  Use {', '.join(STYLES)}.")


def iuv_picture(labels: np.ndarray, uv: np.ndarray) -> Image.Image:
    """The label in red, and U and V from 0 to 255 in green and blue."""
    return Image.fromarray(np.dstack([labels, *(uv * 255).clip(0, 255).astype(np.uint8)]))


def _lay_over(whole: np.ndarray, values: np.ndarray, person: Person) -> None:
    area = whole[..., person.top :, person.left :]
    height, width = map(min, area.shape[-2:], person.labels.shape)
    visible = np.s_[..., :height, :width]
    np.copyto(area[visible], values[visible], where=person.labels[visible] > 0)
