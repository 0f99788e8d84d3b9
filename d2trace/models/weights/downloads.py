"""Turns a path or URL into a local file, through iopath and its cache."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from d2trace.errors import InputError

_ZOO_SCHEME = "detectron2://"
_ZOO_URL = "https://dl.fbaipublicfiles.com/detectron2/"


@contextmanager
def quiet_iopath() -> Iterator[None]:
    """iopath 0.1.9 prints a traceback from its unfinished telemetry."""
    from detectron2.utils.file_io import PathManager
    from iopath.common.file_io import g_pathmgr

    was_on = {one: getattr(one, "_enable_logging", False) for one in (PathManager, g_pathmgr)}
    try:
        for manager in was_on:
            manager._enable_logging = False
        yield
    finally:
        for manager, value in was_on.items():
            manager._enable_logging = value


def cache_folder() -> Path:
    from iopath.common.file_io import get_cache_dir

    with quiet_iopath():
        return Path(get_cache_dir())


def _as_url(location: str) -> str:
    if location.startswith(_ZOO_SCHEME):
        return _ZOO_URL + location.removeprefix(_ZOO_SCHEME)
    return location


def cached_file(location: str) -> Path | None:
    """Where a download of `location` is kept; None if it is not a web address."""
    url = _as_url(location)
    if not url.startswith(("http://", "https://")):
        return None
    cache, path = cache_folder(), PurePosixPath(urlsplit(url).path)
    if url.startswith(_ZOO_URL) and ".." not in path.parts:
        return cache / path.relative_to("/")  # shared with detectron2's own downloads
    # iopath's own key omits the host and query, so two servers' model_final.pth would collide.
    key = hashlib.sha256(url.encode()).hexdigest()[:16]
    return cache / "d2trace" / key / (path.name or "download")


def local_path(
    location: str, way_out: str = "download it elsewhere and pass --weights FILE"
) -> Path:
    if "://" not in location:
        return Path(location).expanduser().absolute()
    from detectron2.utils.file_io import PathManager
    from iopath.common.download import download
    from iopath.common.file_io import file_lock

    url = _as_url(location)
    try:
        file = cached_file(url)
        if file is None:  # a scheme that the user's code registered with iopath
            return Path(PathManager.get_local_path(url))
        with file_lock(str(file)):
            if not file.is_file():
                download(url, str(file.parent), filename=file.name, progress=sys.stderr.isatty())
        return file
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        raise InputError(f"cannot download {url}: {reason}\n  Try again, or {way_out}.") from error
