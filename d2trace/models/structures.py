"""detectron2's classes, for code that also serves modules without it. Where it is not installed,
each is a class of which nothing is an instance."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = ["Boxes", "ImageList", "Instances", "ROIPooler"]
HAS_DETECTRON2 = find_spec("detectron2") is not None

if TYPE_CHECKING or HAS_DETECTRON2:
    from detectron2.modeling.poolers import ROIPooler
    from detectron2.structures import Boxes, ImageList, Instances
else:
    Boxes, ImageList, Instances, ROIPooler = (type(name, (), {}) for name in __all__)
