"""Loading a `.pt2` runs no code from it. Each altered file would make a marker file if it did."""

import io
import json
import re
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch
from torch import nn

from d2trace.errors import InputError
from d2trace.formats.base import LoadOptions
from d2trace.formats.torch.loading import load_stock, load_tuned
from d2trace.formats.torch.no_code import _RULES, checked_copy
from tests.formats.passes.graphs import saved

X = torch.arange(6.0).view(2, 3)
MARK = "open('marker','w').close()"
PROGRAM, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("a gain's", torch.full((3,), 2.0))

    def forward(self, image):
        return {'"y"': (image * getattr(self, "a gain's")).div(1, rounding_mode="floor")}


class Marks:
    def __reduce__(self):
        return eval, (MARK,)


def pickled():
    torch.save(Marks(), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    saved(Small(), X, [0], "graphmodule", folder := tmp_path_factory.mktemp("small"))
    with ZipFile(folder / "model.pt2") as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def altered(members, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(change):
        files = {k: json.loads(v) if k in (PROGRAM, WEIGHTS) else v for k, v in members.items()}
        change(files)
        with ZipFile(path := tmp_path / "model.pt2", "w") as archive:
            for name, value in files.items():
                content = value if isinstance(value, bytes) else json.dumps(value)
                archive.writestr(f"archive/{name}", content)
        return path

    return write


def replacing(old, new):
    def change(files):
        for name in (PROGRAM, WEIGHTS):
            text = json.dumps(files[name])
            files[name] = json.loads(re.sub(old, lambda _: json.dumps(new)[1:-1], text))

    return change


def calling(target, *arguments):
    def change(files):
        inputs = [{"name": "x", "arg": one, "kind": 1} for one in arguments]
        call = {"target": target, "inputs": inputs, "outputs": [{"as_none": True}], "metadata": {}}
        files[PROGRAM]["graph_module"]["graph"]["nodes"].append(call)

    return change


def pickled_weight(files):
    (entry,) = files[WEIGHTS]["config"].values()
    entry["use_pickle"], files[f"data/weights/{entry['path_name']}"] = True, pickled()


def imported_container(files):
    Path("marking.py").write_text(MARK)
    factory = {"default_factory_module": "marking", "default_factory_name": "x", "dict_context": []}
    tree = {"type": "collections.defaultdict", "context": factory, "children_spec": []}
    files[PROGRAM]["graph_module"]["module_call_graph"][0]["signature"]["in_spec"] = json.dumps(
        [1, tree]
    )


IMAGE, MARKER = {"as_tensor": {"name": "image"}}, {"as_string": "marker"}
CHANGES = {
    "pickled weight": pickled_weight,
    "pickled example": lambda files: files.update({"data/sample_inputs/model.pt": pickled()}),
    "pickled state": lambda files: files.update({"data/weights/model.pt": pickled()}),
    "size": replacing(r"Symbol(?=\()", f"({MARK} or Symbol)"),
    "guard": lambda files: files[PROGRAM].update(guards_code=[f"not {MARK}"]),
    "container": imported_container,
    "function": calling("torch.save", IMAGE, MARKER),
    "module": calling("torch.os.mkdir", MARKER),
    "operator": calling("torch.ops.aten.save.default", IMAGE, MARKER),
    "behind an operator": calling("torch.ops.aten.save.op", IMAGE, MARKER),
    "input's name": replacing(r"\bimage\b", f"image={MARK}"),
    "keyword's name": replacing("rounding_mode", f"out={MARK}, rounding_mode"),
    "weight's name": replacing("a gain's", f'training") or {MARK} or getattr(self, "training'),
}
LOADERS = [load_stock, lambda path, options: load_tuned(path, options, [])]


@pytest.mark.parametrize("load", LOADERS, ids=["stock", "tuned"])
@pytest.mark.parametrize("name", CHANGES)
def test_nothing_in_the_file_runs(name, load, altered, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = altered(CHANGES[name])
    if load is not load_stock and name in ("pickled example", "pickled state"):  # never read
        assert torch.equal(load(path, LoadOptions(identity=str(path)))(X)['"y"'], X * 2)
    else:
        with pytest.raises(InputError, match="--trust-code"):
            load(path, LoadOptions(identity=str(path)))(X)
    assert not Path("marker").exists()


def test_a_trusted_file_is_torchs_to_read(altered):
    path = altered(CHANGES["guard"])
    load_tuned(path, LoadOptions(identity=str(path), trust_code=True), [])(X)
    assert Path("marker").exists()


@pytest.mark.parametrize("load", LOADERS, ids=["stock", "tuned"])
def test_odd_names_and_conditions_on_sizes_are_data(load, altered):
    guard = "max(1, math.trunc(0.5*torch.sym_float(L['image'].size()[0]))) != 2"
    path = altered(lambda files: files[PROGRAM].update(guards_code=[guard]))
    module = load(path, LoadOptions(identity=str(path)))
    assert torch.equal(module(X)['"y"'], X * 2)
    with pytest.raises(AssertionError, match="Guard failed"):
        module(torch.ones(4, 3))


def test_libraries_in_the_archive_do_not_reach_torch(altered, members):
    path = altered(lambda files: files.update({"data/aotinductor/model/model.so": b""}))
    needed = {f"archive/{name}" for name in members if name != "extra/stages.json"}  # we read that
    assert set(ZipFile(checked_copy(path)).namelist()) == needed


def test_no_allowed_operator_takes_a_file():
    schemas = torch._C._jit_get_all_schemas()
    risky = [s for s in schemas if re.search(r"str\?? \w*(file|path|url)", str(s))]
    assert len(risky) >= 2
    for schema in risky:
        name = f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"
        assert not _RULES["target"](f"torch.ops.{name}")
