"""Puts an artifact in its folder all at once, or not at all.

A folder that holds only an artifact is exchanged with the new one in one system call. Where that
cannot be done (the user's files are in it, it is the working directory or a mount point, or the
system has no such call), the files are replaced in place while a hidden subfolder keeps the earlier
artifact whole. If that is cut short, loading reads the subfolder and the next export restores it.
"""

import ctypes
import hashlib
import json
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from d2trace.errors import InputError, naming_full_disk, tell
from d2trace.manifest import MANIFEST_NAME, SEAL, Manifest, seal_of
from d2trace.origins import own_folder

_SCRATCH = ".d2trace-staging-"
_PREVIOUS = ".d2trace-previous"
_INCOMING = ".incoming.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def checksums(folder: Path) -> dict[str, str]:
    """SHA-256 by name, of every file in `folder` except the manifest."""
    files = sorted(file for file in Path(folder).iterdir() if file.is_file())
    return {file.name: sha256(file) for file in files if file.name != MANIFEST_NAME}


def check_replaceable(file: Path) -> None:
    """For a single file, which `note_written` must have seen as it is now."""
    if os.path.lexists(file) and not (file.is_file() and _written_mark(file).exists()):
        raise InputError(
            f"{file} exists, and d2trace did not write it as it is now\n"
            "  Move or delete it, or choose another name."
        )


def note_written(file: Path) -> None:
    with suppress(OSError):  # it then counts as the user's
        (mark := _written_mark(file)).parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def _written_mark(file: Path) -> Path:
    return own_folder() / "written" / sha256(file)


def whole_artifact(folder: Path) -> Path:
    """Where to read the artifact of `folder`: itself, unless a replacement was cut short."""
    previous = folder / _PREVIOUS
    return previous if os.path.isfile(previous / MANIFEST_NAME) else folder


@contextmanager
def staged(output: str | os.PathLike[str], names: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, whose files become the artifact in `output` if the block succeeds.

    `names` are files that will be written, so that a clash with the user's own is refused before
    the work rather than after it.
    """
    if not os.fspath(output):
        raise InputError("the output path is empty\n  Name a folder.")
    target = Path(os.path.realpath(Path(output).expanduser()))
    with ExitStack() as cleanup:
        try:
            # The nearest existing folder is on the right file system, and nothing needs creating.
            place = next(path for path in (target, *target.parents) if os.path.lexists(path))
            if not place.is_dir():
                raise InputError(f"{place} is not a folder\n  Choose another output folder.")
            with locked(target.parent):
                _roll_back(target)
                _replaceable(target, names)
            _sweep(place)
            _sweep(target.parent)
            with locked(place):  # Keeps a sweep away until the new folder has its own lock.
                staging = _scratch_name(place)
                staging.mkdir()
                cleanup.enter_context(locked(staging))
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
        except OSError as error:
            raise _unwritable(target, error) from error
        with naming_full_disk(target):
            yield staging
        try:
            _publish(staging, target)
        except OSError as error:
            raise _unwritable(target, error) from error


def _unwritable(target: Path, error: OSError) -> InputError:
    return InputError(
        f"cannot write to {target}: {error.strerror or error}\n"
        "  Check its permissions and free space, or choose another output folder."
    )


def _publish(staging: Path, target: Path) -> None:
    names = os.listdir(staging)
    for path in (*staging.iterdir(), staging):
        _flush(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with locked(target.parent):
        if not target.exists():
            staging.rename(target)
        else:
            _roll_back(target)
            if earlier := _replaceable(target, names):
                _keep_if_unsealed(target / MANIFEST_NAME)
            if not _exchange_folders(staging, target, earlier):
                _replace_in_place(staging, target, earlier)
        _flush(target.parent)


def _replaceable(target: Path, names: Iterable[str]) -> set[str]:
    """The files of the earlier artifact in `target`. Raises if `names` need the user's own."""
    earlier = _artifact_files(target)
    for name in sorted({MANIFEST_NAME, *names} - earlier):
        if os.path.lexists(target / name):
            raise InputError(
                f"{target / name} would be overwritten, and is not part of a d2trace artifact\n"
                "  Move it away, or choose another output folder."
            )
    return earlier


def _artifact_files(folder: Path) -> set[str]:
    """What an earlier export wrote in `folder`. Raises if any of it has been edited since."""
    try:
        content = json.loads((folder / MANIFEST_NAME).read_bytes())
        manifest = Manifest.read(folder)
    except (OSError, ValueError, RecursionError, InputError):
        return set()
    if SEAL not in content and "d2trace" not in manifest.versions:
        return set()
    files = {name for name in manifest.checksums if os.path.lexists(folder / name)}
    edited = [
        name
        for name in sorted(files)
        if not (folder / name).is_file() or sha256(folder / name) != manifest.checksums[name]
    ]
    if SEAL in content and content[SEAL] != seal_of(content):
        edited.append(MANIFEST_NAME)
    if edited:
        raise InputError(
            f"{folder / edited[0]} has changed since d2trace wrote it, and would be lost\n"
            "  Move or delete that artifact, or choose another output folder."
        )
    return {MANIFEST_NAME, *files}


def _keep_if_unsealed(file: Path) -> None:
    """A manifest of an earlier release has no seal, so an edit of it cannot be seen."""
    if SEAL not in json.loads(file.read_bytes()):
        own_folder().mkdir(parents=True, exist_ok=True)
        copy = shutil.copyfile(file, own_folder() / f"manifest-{sha256(file)[:16]}.json")
        tell(f"a copy of the earlier {MANIFEST_NAME} is kept as {copy}")


def _exchange_folders(staging: Path, target: Path, earlier: set[str]) -> bool:
    """Swap the two folders in one step. False, with nothing changed, if that is not possible."""
    if sys.platform != "linux" or target.samefile("."):
        return False
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    # An empty folder has nothing to lose, and its maker may have set its owner or be inside it.
    if not renameat2 or not earlier or set(os.listdir(target)) - earlier - {staging.name}:
        return False
    beside = _scratch_name(target.parent)
    try:
        status = target.stat()
        os.chown(staging, status.st_uid, status.st_gid)
        shutil.copymode(target, staging)
        staging.rename(beside)
    except OSError:
        return False
    if renameat2(_AT_FDCWD, bytes(beside), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) != 0:
        beside.rename(staging)
        return False
    _flush(target.parent)
    for name in set(os.listdir(beside)) - earlier:  # Saved there since the check above.
        (beside / name).rename(target / name)
    shutil.rmtree(beside, ignore_errors=True)
    return True


def _replace_in_place(staging: Path, target: Path, earlier: set[str]) -> None:
    names = sorted(os.listdir(staging), key=lambda name: name == MANIFEST_NAME)
    backup = _scratch_name(target)
    backup.mkdir()
    try:
        with locked(backup):
            for name in earlier:
                _duplicate(target / name, backup / name)
            (backup / _INCOMING).write_text(json.dumps(names), encoding="utf-8")
            _flush(backup / _INCOMING)
            _flush(backup)
            backup.rename(target / _PREVIOUS)
        _flush(target)
        # All old files go first: a stock runtime must never pair an old graph with new weights.
        for name in earlier:
            (target / name).unlink()
        for name in names:
            (staging / name).rename(target / name)
        _flush(target)
        _discard(target / _PREVIOUS)
    except BaseException:
        shutil.rmtree(backup, ignore_errors=True)
        with suppress(OSError):  # The hidden copy then stays, and is what loading reads.
            _roll_back(target)
        raise


def _roll_back(target: Path) -> None:
    """Undo an unfinished replacement in place. This can itself be cut short and run again."""
    previous = target / _PREVIOUS
    if not previous.is_dir():
        return
    earlier = set(os.listdir(previous)) - {_INCOMING}
    incoming = json.loads((previous / _INCOMING).read_bytes())
    for name in set(os.listdir(target)) & {*earlier, *incoming}:
        (target / name).unlink()
    for name in earlier:
        _duplicate(previous / name, target / name)
    _flush(target)
    _discard(previous)


def _duplicate(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
        _flush(destination)


def _discard(folder: Path) -> None:
    """Renames first, so that a half-deleted folder is never taken for a whole one."""
    scratch = _scratch_name(folder.parent)
    folder.rename(scratch)
    shutil.rmtree(scratch, ignore_errors=True)


def _scratch_name(place: Path) -> Path:
    return place / f"{_SCRATCH}{uuid.uuid4().hex}"


def _sweep(place: Path) -> None:
    """Delete staging folders whose process has died, and so holds their lock no longer."""
    with locked(place, wait=False) as alone:
        for folder in place.glob(f"{_SCRATCH}*") if alone else ():
            with locked(folder, wait=False) as abandoned:
                if abandoned:
                    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Lock a folder against other exports. Yields False if it is taken or cannot be locked."""
    with ExitStack() as stack:
        held = False
        with suppress(OSError, ImportError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        yield held


def _flush(path: Path) -> None:
    """Force to disk. Some file systems report that they are full only now."""
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not is_folder:  # Not every system can flush a folder.
            raise


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a name to write to, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        yield (draft := Path(scratch, path.name))
        draft.replace(path)
