"""Stops the user's code where it would start to train, or to change their files.

This is a guard against accidents, such as a training script given as a config, and no sandbox.
"""

import os
import sys
import sysconfig
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import Any

import safetensors.torch  # noqa: F401 (it must be loaded to be watched)
import torch
from detectron2.engine import TrainerBase

from d2trace.installed import is_installed
from d2trace.models.weights.downloads import cache_folder
from d2trace.tracing.patcher import Patcher, unpatched
from d2trace.tracing.torch_private import patches

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events, with the positions of the paths that each one changes.
_CHANGES = {
    **dict.fromkeys(["os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"], (0,)),
    **dict.fromkeys(["os.chmod", "os.chown", "os.utime"], (0,)),
    **dict.fromkeys(["os.link", "os.symlink", "shutil.copyfile"], (1,)),
    "os.rename": (0, 1),
}
_PROGRAMS = {"os.system", "os.exec", "os.spawn", "os.posix_spawn", "subprocess.Popen"}
# These write from compiled code, where Python raises no event; with the path's position.
_NATIVE_WRITERS = {
    ("cv2", "imwrite"): 0,
    ("cv2", "VideoWriter"): 0,
    ("safetensors.torch", "save_file"): 1,
}
_OF_LIBRARIES = {"detectron2", "d2trace", "fvcore", "iopath", "yacs"}  # may be source checkouts


class Stopped(BaseException):
    """Not an Exception, which the user's code might catch. `frames` are theirs, outermost first."""

    def __init__(self, deed: str) -> None:
        self.deed, self.frames = deed, list[tuple[FrameType, int]]()
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame is _watch.start:
                break
            if not is_library_frame(frame):
                self.frames.insert(0, (frame, line))

    def __str__(self) -> str:
        places = [f"{frame.f_code.co_filename}:{line}" for frame, line in self.frames]
        return f"{places[-1] if places else 'it'} would {self.deed}"


class _Watch(threading.local):
    start: FrameType | None = None
    may_add = False
    but_in: Path | None = None
    free: list[Path] = []
    read: set[Path] = set()
    withheld: set[Path] = set()  # what was kept from changing, and so is out of date


_watch = _Watch()


@contextmanager
def without_side_effects(may_add: bool = False, but_in: Path | None = None) -> Iterator[set[Path]]:
    """Yields the files that are read.

    With `may_add`, the code can still make new files, and a package can run programs. It can
    change nothing in the folder `but_in`.
    """
    _listen()
    tempfile.gettempdir()  # its first call tries the folder out
    caches = [
        str(cache_folder()),
        torch.hub.get_dir(),
        os.environ.get("XDG_CACHE_HOME") or "~/.cache",
    ]
    free = [_real(os.path.expanduser(one)) for one in (*caches, os.devnull)]
    before, kept_bytecode = dict(vars(_watch)), sys.dont_write_bytecode
    with Patcher() as patcher:
        no_training = _after(lambda _: _stop("start training"))
        patches.OPTIMIZER.apply(patcher, no_training)
        patches.BACKWARD.apply(patcher, no_training)
        patches.FILE_WRITER.apply(patcher, _checking_path(0))
        patches.SCRIPT_WRITER.apply(patcher, _checking_path(1))
        guards = {
            (TrainerBase, "__init__"): no_training,
            (BaseProcess, "start"): _after(lambda _: _stop("start another process")),
        }
        if not may_add:
            guards[threading.Thread, "start"] = _after(lambda args: _check_thread(args[0]))
        for (module, name), position in _NATIVE_WRITERS.items():
            if hasattr(sys.modules.get(module), name):
                guards[sys.modules[module], name] = _checking_path(position)
        for (owner, name), wrap in guards.items():
            patcher.patch(owner, name, wrap(unpatched(getattr(owner, name)), name))
        _watch.start, _watch.may_add, _watch.free = sys._getframe(2), may_add, free
        _watch.but_in = but_in or _watch.but_in
        _watch.read, _watch.withheld, sys.dont_write_bytecode = set(), set(), True
        try:
            yield _watch.read
        finally:
            vars(_watch).clear()
            vars(_watch).update(before)
            sys.dont_write_bytecode = kept_bytecode


def is_library_frame(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return (
        file.startswith("<")
        or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
        or is_installed(file)
        or str(frame.f_globals.get("__name__")).partition(".")[0] in _OF_LIBRARIES
    )


def _after(check: Any) -> Any:
    """Wraps a function, so that `check` sees its arguments first."""

    def checked(original: Any, *args: Any, **kwargs: Any) -> Any:
        check((*args, *kwargs.values()))
        return original(*args, **kwargs)

    return lambda original, _name: partial(checked, original)


def _checking_path(position: int) -> Any:
    return _after(lambda args: _check(*args[position : position + 1]))


@cache
def _listen() -> None:
    """Python cannot remove such a hook. It does nothing outside `without_side_effects`."""
    sys.addaudithook(_on_event)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if _watch.start is None:
        return
    if event == "open":
        writes = args[2] & _WRITING and not (_may_add(args[0]) and args[2] & os.O_APPEND)
        if writes and not os.path.isdir(args[0]):  # that makes a temporary file without a name
            _check(args[0])
        elif not isinstance(args[0], int):
            if _real(args[0]) in _watch.withheld:
                _stop(f"read {os.fsdecode(args[0])} after changing it")
            _watch.read.add(_real(args[0]))
    elif event == "sqlite3.connect":
        if args[0] not in (":memory:", ""):
            _check(args[0])
    elif event == "os.mkdir":
        if not (os.path.isdir(args[0]) or any(_real(args[0]) in f.parents for f in _watch.free)):
            _check(args[0])
    elif event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
        _watch.free.append(_real(args[0]))
    elif event in _PROGRAMS:
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next((frame.f_globals for frame in stack if not is_library_frame(frame)), {})
        if not (_watch.may_add and caller.get("__package__")):
            _stop("run another program")
    elif event in ("os.remove", "os.rmdir") and args[1] not in (None, -1):
        return  # within a tree whose top has been checked
    else:
        for position in _CHANGES.get(event, ()):
            _check(args[position])


def _check(given: Any = None) -> None:
    if not isinstance(given, str | bytes | os.PathLike):  # a file that is open already
        return
    path = _real(given)
    if any(map(path.is_relative_to, _watch.free)):
        return
    if _may_add(path) and not path.exists():
        _watch.free.append(path)
    else:
        _stop(f"change {os.fsdecode(given)}", path)


def _may_add(given: Any) -> bool:
    folder = None if isinstance(given, int) else _watch.but_in
    return _watch.may_add and not (folder and _real(given).is_relative_to(folder))


def _check_thread(thread: threading.Thread) -> None:
    if not type(thread).__module__.startswith("tqdm"):  # that only redraws a progress bar
        _stop("start a thread that could write")


def _stop(deed: str, *changed: Path) -> None:
    """What a library does while it is being imported is its own business."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame is _watch.start or not is_library_frame(frame):
            break
        if frame.f_code.co_name == "<module>":
            return
    _watch.withheld.update(changed)
    raise Stopped(deed)


def _real(path: Any) -> Path:
    return Path(os.path.realpath(os.fsdecode(path)))
