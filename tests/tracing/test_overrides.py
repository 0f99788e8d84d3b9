from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import d2trace
from d2trace.tracing import overrides
from d2trace.tracing.overrides import overrides_applied, symbolic_override


@pytest.fixture(autouse=True)
def forget_overrides(monkeypatch):
    monkeypatch.setattr(overrides, "_overrides", [])


def function(x):
    return x + 1


class Library:
    def method(self, x):
        return x + 1

    @staticmethod
    def static(x):
        return x + 1

    @classmethod
    def of_class(cls, x):
        return x + 1


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x + 1


class CustomChild(Custom):
    pass


custom = Custom.apply

CASES = {
    "function": (lambda: function, lambda x: function(x)),
    "Library.method": (lambda: Library.method, lambda x: Library().method(x)),
    "Library.static": (lambda: Library.static, lambda x: Library().static(x)),
    "Library.of_class": (lambda: Library.of_class, lambda x: Library.of_class(x)),
    "Custom.apply": (lambda: Custom.apply, lambda x: (Custom.apply(x) + custom(x)) / 2),
}


@pytest.mark.parametrize("name", CASES)
def test_code_that_cannot_be_edited(name):
    target, call = CASES[name]
    original, x = target(), torch.zeros(1)
    symbolic_override(lambda *args: args[-1] + 2)(original)
    assert call(x) == 1
    with overrides_applied() as called, ThreadPoolExecutor(1) as other:
        assert call(x) == 2
        assert other.submit(call, x).result() == 1
        assert CustomChild.apply(x) == 1
    assert [one.name for one in called] == [name]
    assert target() == original and call(x) == 1


def test_decorator_with_nested_arguments_and_results():
    @symbolic_override(lambda values, by: {"scaled": [v * by["factor"] for v in values]})
    def scale(values, by):
        return {"scaled": [torch.from_numpy(v.numpy() * by["factor"]) for v in values]}

    class Model(nn.Module):
        def forward(self, x):
            return torch.cat(scale([x, x + 1], by={"factor": 3})["scaled"])

    x = torch.arange(2.0)
    assert d2trace.symbolic_trace(Model())(x).tolist() == Model()(x).tolist() == [0, 3, 3, 6]


def test_stand_in_may_call_the_original_and_scopes_nest():
    symbolic_override(lambda x: function(x) * 10)(function)
    with overrides_applied() as outer:
        with overrides_applied() as inner:
            assert function(1) == 20
        assert outer == inner and [one.name for one in outer] == ["function"]
        assert function(2) == 30


@pytest.mark.parametrize("target", [Library, Library().method, 3])
def test_what_is_not_a_function_is_refused(target):
    with pytest.raises(d2trace.InputError, match="cannot replace"):
        symbolic_override(function)(target)
