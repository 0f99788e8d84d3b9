"""Makes a file fail where a product of sizes passes 32 bits, in which OpenVINO would wrap it."""

import operator
from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.shapes import size_tensor, upper_bound
from d2trace.capture.graph.splicing import each_call, splice
from d2trace.formats.onnx.lowering import lower
from d2trace.formats.openvino.ratios import check_fits
from d2trace.settings import ExportSettings


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    if not module.meta.get("helped"):
        return False
    changed = False
    for node in each_call(module):
        value = node.meta.get("val")
        is_product = node.target is operator.mul and isinstance(value, torch.SymInt)
        if is_product and None in (upper_bound(value), upper_bound(-value)) and _is_number(node):
            splice(module, _check, *node.args)
            changed = True
    if changed:
        lower(module)
    return changed


def _is_number(node: fx.Node) -> bool:
    """Whether it serves as more than an axis of a shape, which memory keeps small."""
    return any(
        _is_number(user) if user.target is operator.mul else node in user.args
        for user in node.users
    )


def _check(one: Any, other: Any) -> None:
    check_fits(size_tensor(one) * size_tensor(other))
