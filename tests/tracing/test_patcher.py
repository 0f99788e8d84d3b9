import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest

from d2trace.tracing.patcher import Patcher, unpatched


class Base:
    def method(self):
        return "method"

    @staticmethod
    def static():
        return "static"

    @classmethod
    def of_class(cls):
        return cls


class Child(Base):
    pass


@pytest.mark.parametrize("owner", [Base, Child])
@pytest.mark.parametrize("name", ["method", "static", "of_class"])
def test_patch_is_for_one_thread_and_is_undone_after_an_error(owner, name):
    before, expected = dict(vars(owner)), getattr(owner(), name)()
    with pytest.raises(KeyError), Patcher() as patcher, ThreadPoolExecutor(1) as other:
        patcher.patch(owner, name, lambda *args: "patched")
        assert getattr(owner(), name)() == "patched"
        assert other.submit(getattr(owner(), name)).result() == expected
        raise KeyError
    assert dict(vars(owner)) == before


def test_scopes_nest():
    original = Base.method
    with Patcher() as outer:
        outer.patch(Base, "method", lambda self: "outer")
        with Patcher() as inner:
            inner.patch(Base, "method", lambda self: "inner")
            assert Base().method() == "inner"
            assert unpatched(Base.method) is original
        assert Base().method() == "outer"
    assert Base.method is original


def test_threads_may_leave_in_any_order():
    original, first, second = Base.method, Patcher(), Patcher()
    with ThreadPoolExecutor(1) as other:
        first.patch(Base, "method", lambda self: "first")
        other.submit(second.patch, Base, "method", lambda self: "second").result()
        first.close()
        assert Base().method() == "method"
        assert other.submit(lambda: Base().method()).result() == "second"
        other.submit(second.close).result()
    assert Base.method is original


def test_builtin_needs_a_default():
    module = ModuleType("example")
    with Patcher() as patcher:
        with pytest.raises(AttributeError, match="len"):
            patcher.patch(module, "len", lambda value: 7)
        patcher.patch(module, "len", lambda value: 7, default=len)
        assert eval("len([])", vars(module)) == 7
    assert "len" not in vars(module)


def test_patch_everywhere_finds_aliases(monkeypatch):
    def function():
        return "original"

    module = ModuleType("example")
    module.one = module.other = function
    monkeypatch.setitem(sys.modules, "example", module)
    with Patcher() as patcher:
        patcher.patch_everywhere({function: lambda: "patched"})
        assert (module.one(), module.other()) == ("patched", "patched")
    assert module.one is module.other is function
