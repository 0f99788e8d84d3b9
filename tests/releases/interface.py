"""Lists what programs can use of the d2trace on the path. To freeze a release, run in its checkout:

PYTHONPATH=. python tests/releases/interface.py > tests/data/interfaces/COMMIT.json
"""

import argparse
import inspect
import json
from importlib import import_module

import d2trace
from d2trace.cli.main import COMMANDS

DOCUMENTED_IMPORTS = [
    "d2trace.evaluation.adapter.ArtifactModel",
    "d2trace.evaluation.coco_ap.evaluate",
    "d2trace.evaluation.instances.to_outputs",
    "d2trace.runtime.ray_data.predict_on_ray",
    "d2trace.serving.app.create_app",
]


def find(name):
    home, _, last = name.rpartition(".")
    return getattr(import_module(home), last)


def parameters(function):
    def default(value):
        return "required" if value is inspect.Parameter.empty else repr(value)

    found = inspect.signature(function).parameters.values()
    return [f"{one.name} {one.kind.name} {default(one.default)}" for one in found]


def members(cls):
    """Each one's parameters, or None for a property."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("d2trace")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    names |= {name for base in own for name in vars(base)} & {"__init__", "__call__", "__len__"}
    values = {name: getattr(cls, name) for name in sorted(names)}
    return {name: parameters(v) if inspect.isfunction(v) else None for name, v in values.items()}


def flags(command):
    parser = argparse.ArgumentParser()
    module = import_module(f"d2trace.cli.{'trace' if command == 'export' else command}")
    module.add_arguments(parser)
    return {
        flag: {"takes": one.nargs, "required": one.required, "choices": list(one.choices or ())}
        for one in parser._actions
        for flag in one.option_strings or [one.dest]
    }


def interface():
    names = [*(f"d2trace.{name}" for name in d2trace.__all__), *DOCUMENTED_IMPORTS]
    values = {name: find(name) for name in names if not name.endswith("__")}
    return {
        "functions": {n: parameters(v) for n, v in values.items() if not inspect.isclass(v)},
        "classes": {n: members(v) for n, v in values.items() if inspect.isclass(v)},
        "commands": {command: flags(command) for command in COMMANDS},
    }


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1))
