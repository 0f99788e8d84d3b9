"""Code that stock torch.fx gets wrong must be traced rightly, or be refused."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx import PH

import d2trace
from d2trace import InputError, TraceError, symbolic_trace


class Host(nn.Module):
    """Runs a function of (self, x) as its forward."""

    def __init__(self, body):
        super().__init__()
        self.body, self.calls, self.seen = body, 0, []
        self.linear = nn.Linear(3, 3)
        self.register_buffer("scale", torch.ones(3))

    def forward(self, x):
        return self.body(self, x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


def branch(self, x):
    return x if x.size(0) > 1 else -x


def either(self, x):
    assert x.dim() == 1 or x.dim() == 2
    return x


def without_gradient(self, x):
    with torch.no_grad():
        return self.linear(x)


def without_autocast(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.linear(x)


def counter(self, x):
    self.calls += 1
    return x


def collector(self, x):
    self.seen.append(x)
    return x


def accumulator(self, x):
    return torch.zeros(3).add_(x)


@pytest.mark.parametrize(
    "body, reason",
    [
        (branch, r"(?s)branches.*test_tracer.py:\d+: return x if"),
        (either, "branches"),
        (lambda self, x: [row for row in x], "unknown length"),  # noqa: C416
        (lambda self, x: x if isinstance(x, torch.Tensor) else x[0], "tests the type"),
        (lambda self, x: Reverse.apply(x), "autograd.Function"),
        (without_gradient, "no_grad"),
        (without_autocast, "autocast"),
        (counter, "sets `calls`"),
        (collector, "sets `seen`"),
        (accumulator, "keep between calls"),
        (lambda self, x: x + torch.rand(3), "random"),
        (lambda self, x: x * random.random(), "random"),
    ],
)
def test_refused_and_nothing_is_left_changed(body, reason):
    module = Host(body)
    before, call, seed = dict(vars(module)), nn.Module.__call__, torch.get_rng_state()
    with pytest.raises(TraceError, match=reason):
        symbolic_trace(module)
    assert vars(module) == before and module.seen == []
    assert nn.Module.__call__ is call and "len" not in globals()
    assert torch.equal(seed, torch.get_rng_state())


def aliased(self, x):
    y = self.linear(x)
    same = y
    y += 1
    row = y[0]
    y *= 2
    y[1] = 5
    size = kept = x.size(0)
    size += 1
    return same, row, size, kept, len(x)


def sequences(self, x):
    halves = x.chunk(2)
    return torch.cat(halves, 1), torch.stack(halves), torch.cat([x, x]), torch.stack((x, x))


def constants(self, x):
    return x * (self.scale + 1) + torch.arange(3)


@pytest.mark.parametrize("body", [aliased, sequences, constants])
def test_same_as_eager(body):
    module = Host(body)
    traced = symbolic_trace(module)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    module.scale += 1
    assert traced.state_dict().keys() == module.state_dict().keys()
    for candidate in (traced, pickle.loads(pickle.dumps(traced))):
        for x in (torch.randn(2, 3), torch.randn(4, 3)):
            torch.testing.assert_close(candidate(x), module(x), rtol=0, atol=0)


def matrix_only(self, x):
    assert x.dim() == 2 and x.size(1) == 3, "a matrix"
    return x


def test_an_assertion_stays_in_the_graph():
    traced = symbolic_trace(Host(matrix_only))
    assert traced(torch.ones(1, 3)).sum() == 3
    with pytest.raises(AssertionError, match="matrix_only"):
        traced(torch.ones(1, 4))


class Options(nn.Module):
    def forward(self, maps, double=False, mask=None):
        total = sum(maps.values()) * (2 if double else 1)
        return total if mask is None else total * mask


def test_fixed_arguments_are_checked_at_each_call():
    maps, fixed = {"a": torch.ones(1)}, {"maps": {"a": PH}, "double": True}
    traced = symbolic_trace(Options(), fixed)
    assert traced(maps, double=True, mask=3) == 6
    with pytest.raises(InputError, match="`mask` given"):
        traced(maps, True)
    with pytest.raises(InputError, match="`double` fixed to True"):
        traced(maps, mask=3)
    with pytest.raises(InputError, match="`maps` holding"):
        traced({**maps, "b": torch.ones(1)}, True, 3)
    assert symbolic_trace(Options(), {**fixed, "mask": None})(maps, True) == 2
    with pytest.raises(InputError, match="no argument 'masks'"):
        symbolic_trace(Options(), {"masks": None})


def flip_if_long(x):
    return x if len(x) > 1 else -x


def test_leaves_and_wrapped_functions():
    module = nn.Sequential(Host(branch), Host(lambda self, x: flip_if_long(x) * 2))
    for leaves in (["0"], [Host]):
        tracer = d2trace.Tracer(leaf_modules=leaves, wrapped_functions=[flip_if_long])
        traced = torch.fx.GraphModule(module, tracer.trace(module))
        assert [traced(torch.ones(n)).sum() for n in (1, 2)] == [2, 4]
    with pytest.raises(InputError, match="no module '2'"):
        symbolic_trace(module, leaf_modules=["2"])


def test_hooks_run_at_every_call():
    module, seen = nn.Sequential(nn.Sequential(nn.ReLU())), []
    module.register_forward_hook(lambda *_: seen.append("outer"))
    module[0].register_forward_hook(lambda *_: seen.append("inner"))
    traced = symbolic_trace(module)
    traced(torch.ones(1)), traced(torch.ones(1))
    assert seen == ["inner", "outer"] * 2


def by_mode(self, x):
    return x * 2 if self.training else x


def test_each_mode_has_its_graph():
    traced = copy.deepcopy(symbolic_trace(nn.Sequential(Host(by_mode))))
    assert [traced.train(mode)(torch.ones(1)) for mode in (True, False, True)] == [2, 1, 2]
    traced.get_submodule("0").eval()
    with pytest.raises(InputError, match="another mode"):
        traced(torch.ones(1))


def test_other_threads_can_run_modules_during_a_trace():
    other, results = nn.Linear(3, 3), []

    def body(self, x):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(other, torch.ones(3)).result())
        return x

    symbolic_trace(Host(body))
    torch.testing.assert_close(results[0], other(torch.ones(3)))
