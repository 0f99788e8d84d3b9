"""The shape of the source. `.importlinter` holds the packages to their order."""

import ast
import graphlib
from pathlib import Path

import d2trace

SOURCE, TESTS = Path(d2trace.__file__).parent, Path(__file__).parent
MODULES = {
    ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in SOURCE.rglob("*.py")
}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        for one in node.names if isinstance(node, ast.ImportFrom) else ():
            yield name if (name := f"{node.module}.{one.name}") in MODULES else node.module


def test_no_module_imports_itself_in_a_circle_even_late_or_for_types():
    graph = {name: set(imports_of(file)) for name, file in MODULES.items() if name != "d2trace"}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(graph) > 100


def test_each_folder_of_tests_is_one_of_the_source():
    folders = {file.parent.relative_to(TESTS) for file in TESTS.rglob("test_*.py")}
    assert {str(one) for one in folders if not (SOURCE / one).is_dir()} == {"clients", "releases"}
