"""The ways in which users quantize a module, by name."""

import torch
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, convert_to_reference_fx, prepare_qat_fx
from torch.fx.experimental.optimization import fuse
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

from d2trace.capture.quantized.quantizer import RuntimeQuantizer


def by_fx(module, x, fold=True):
    mapping = get_default_qat_qconfig_mapping(torch.backends.quantized.engine)
    prepared = prepare_qat_fx((fuse(module.eval()) if fold else module).train(), mapping, (x,))
    prepared(x)
    return prepared.eval()


def by_pt2e(module, x, quantizer=None):
    """With another quantizer than ours, batch norms train too."""
    module = module.train() if quantizer else fuse(module.eval())
    free = dict.fromkeys([0, 2, 3], torch.export.Dim.AUTO)
    program = torch.export.export(module, (x,), dynamic_shapes=(free,), strict=bool(quantizer))
    graph = program.module(check_guards=False)
    prepared = prepare_qat_pt2e(graph, quantizer or RuntimeQuantizer(predicts=False))
    prepared(x)
    return move_exported_model_to_eval(prepared)


def for_x86():
    settings = x86.get_default_x86_inductor_quantization_config(is_qat=True, reduce_range=True)
    return x86.X86InductorQuantizer().set_global(settings)


RECIPES = {
    "fx": by_fx,
    "fx, with norms": lambda module, x: by_fx(module, x, fold=False),
    "fx, converted": lambda module, x: convert_fx(by_fx(module, x)),
    "fx, reference": lambda module, x: convert_to_reference_fx(by_fx(module, x)),
    "pt2e": by_pt2e,
    "pt2e, for x86, with norms": lambda module, x: by_pt2e(module, x, for_x86()),
    "pt2e, converted": lambda module, x: convert_pt2e(by_pt2e(module, x)),
    "pt2e, for x86, converted": lambda module, x: convert_pt2e(by_pt2e(module, x, for_x86())),
}
