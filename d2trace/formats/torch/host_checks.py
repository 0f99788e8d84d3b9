"""Makes a model's own checks on the CPU. One that fails on a GPU ends the process's use of CUDA."""

import torch
from torch import fx, nn

_CHECKS = torch.ops.aten._assert_async.msg, torch.ops.aten._assert_async.default


def check_on_host(module: nn.Module) -> None:
    """Branches and loop bodies hold their own checks."""
    for one in (one for one in module.modules() if isinstance(one, fx.GraphModule)):
        checks = [node for node in one.graph.nodes if node.target in _CHECKS]
        for node in checks:
            with one.graph.inserting_before(node):
                node.update_arg(0, one.graph.call_method("cpu", node.args[:1]))
        if checks:
            one.recompile()
