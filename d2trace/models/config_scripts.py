"""Python files that build a yacs `cfg`, as notebooks do. Other .py configs are LazyConfigs."""

import ast
import hashlib
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from yacs.config import CfgNode

from d2trace.errors import InputError
from d2trace.models.user_code import describe_failure, next_step, put_on_path


def builds_yacs_config(file: Path) -> bool:
    """Told from the text, since each kind is run in its own way, and must run only once."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, OSError):
        return False  # loading it says what is wrong
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    names |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return "get_cfg" in names or ("cfg" in names and "model" not in names)


def run_script(file: Path) -> ModuleType:
    """Once for each content: a script that registers a data set or a class cannot run twice."""
    name = f"config_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        put_on_path(file.parent)
        spec = spec_from_file_location(name, file)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)
        try:
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise InputError(
                f"cannot load config {file}\n  {describe_failure(error)}\n  "
                + next_step(error, "Keep only the lines that build `cfg`.")
            ) from error
    if not isinstance(getattr(sys.modules[name], "cfg", None), CfgNode):
        raise InputError(
            f"{file} leaves no CfgNode in `cfg`\n"
            '  Assign it at the top level, and not under `if __name__ == "__main__"`.'
        )
    return sys.modules[name]
