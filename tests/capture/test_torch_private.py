"""On a new torch, the tests that fail here name what it lacks. Nothing bypasses the tables."""

import ast
from pathlib import Path

import pytest
import torch

import d2trace
from d2trace.capture.rewrites.registry import built_in_rewrites
from d2trace.tracing import torch_private
from d2trace.tracing.patcher import Patcher
from d2trace.tracing.torch_private import find, patches
from tests.toy import Toy, toy

PATCHES = {name: one for name, one in vars(patches).items() if isinstance(one, patches.Patch)}
DOOR = Path(torch_private.__file__).parent
# The private attributes that d2trace reads on torch's objects.
ATTRIBUTES = {
    "module": (
        torch.nn.Module,
        "_buffers _forward_hooks _forward_pre_hooks _get_name _load_from_state_dict _modules "
        "_non_persistent_buffers_set _parameters",
    ),
    "tensor": (lambda: torch.ones(1), "_is_view _version"),
    "operator": (lambda: torch.ops.aten.add.Tensor, "_schema"),
    "graph": (torch.fx.Graph, "_codegen _tracer_cls"),
    "node": (lambda: torch.fx.Graph().placeholder("x"), "_erased"),
    "autocast": (lambda: torch.autocast("cpu"), "_enabled"),
    "sizes": (
        lambda: find(patches.REPLACEMENTS.owners)(),
        "_maybe_evaluate_static _version_counter axioms deferred_runtime_asserts divisible "
        "fake_tensor_cache guard_or_defer_runtime_assert guards size_like var_to_range",
    ),
    "type promotion": (lambda: find(patches.TYPE_PROMOTION.owners), "_maybe_promote_node"),
}


@pytest.mark.parametrize("name", torch_private.NAMES)
def test_torch_has_the_name(name):
    assert getattr(torch_private, name) is not None


@pytest.mark.parametrize("kind", ATTRIBUTES)
def test_torch_has_the_attributes(kind):
    make, names = ATTRIBUTES[kind]
    assert [name for name in names.split() if not hasattr(make(), name)] == []


@pytest.mark.parametrize("name", PATCHES)
def test_torch_has_what_is_patched(name):
    patch = PATCHES[name]
    if patch.upstream.startswith("ended") and torch.__version__ >= patch.upstream.split()[-1]:
        pytest.skip(patch.upstream)
    owners = [*map(find, patch.owners.split())]
    assert owners and all(hasattr(one, n) for one in owners for n in patch.names.split())


def test_a_missing_name_is_told_with_the_release(monkeypatch):
    monkeypatch.setitem(torch_private.NAMES, "check", "torch:_moved")
    with pytest.raises(ImportError, match=r"torch 2\S+ has no torch\._moved;"):
        from d2trace.tracing.torch_private import check  # noqa: F401


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (
                f"{getattr(node, 'module', '')}.{one.name}".strip(".") for one in node.names
            )
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def is_private(name):
    root, *rest = name.split(".")
    if root not in ("torch", "nn", "fx") or rest[:2] == ["ops", "aten"]:  # graphs hold these
        return False
    return any(one == "experimental" or one[:1] == "_" and one[:2] != "__" for one in rest)


def test_no_other_file_names_anything_private():
    files = [one for one in Path(d2trace.__file__).parent.rglob("*.py") if one.parent != DOOR]
    names = [(f.name, n) for f in files for n in dotted_names(ast.parse(f.read_bytes()))]
    assert len(names) > 1000 and is_private("torch._C.x")
    assert [one for one in names if is_private(one[1])] == []


class Branching(Toy):
    def finish(self, found):
        return found[:3] if len(found) > 5 else found


def test_every_patch_of_torch_is_in_the_table(monkeypatch, tmp_path):
    patched, stock = set(), Patcher.patch

    def patch(self, owner, name, *args, **options):
        patched.add((owner, name))
        stock(self, owner, name, *args, **options)

    monkeypatch.setattr(Patcher, "patch", patch)
    d2trace.export(toy(Branching), tmp_path, format="onnx", verify=False)
    d2trace.symbolic_trace(torch.nn.Sequential(torch.nn.ReLU()))
    rows = [(find(owner), one.names) for one in PATCHES.values() for owner in one.owners.split()]
    stand_ins = {one.name.rpartition(".")[2] for one in built_in_rewrites()}
    of_torch = {
        (owner, name)
        for owner, name in patched
        if getattr(owner, "__module__", owner.__name__).split(".")[0] == "torch"
    }
    assert len(of_torch) > 20
    unlisted = {
        (owner.__name__, name)
        for owner, name in of_torch
        if not any(
            one in getattr(owner, "__mro__", [owner]) and name in (names.split() or [name])
            for one, names in rows
        )
    }
    assert {one for one in unlisted if one[1] not in stand_ins} == set()
