"""Keeps the exporting machine's paths out of a manifest, and on that machine, for `verify`."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

HIDDEN = ".../"  # stands for the folders of a path
_ROOT = r"(?:file://|(?<![\w.:/\\~)\]}*<-]))(?:/|[A-Za-z]:[\\/]|\\\\)"
_WHOLE_PATH = re.compile(rf"^([\w.]+=)?{_ROOT}(?:.*[\\/](?=.))?")
_FOLDERS_IN_TEXT = re.compile(rf"{_ROOT}(?:[^\s\\/'\"`][^\\/'\"`\n,:;]*?(?<!\s)[\\/]+)+(?=\S)")
_SECRETS_OF_URL = re.compile(r"(?<=://)[^/@\s]*@|\?[^\s:]*(?=::|$)")


def own_folder() -> Path:
    """Where d2trace keeps what belongs to this user on this machine."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "d2trace")


def cache_home() -> Path:
    """Where d2trace keeps what it can make again."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "d2trace")
    return Path(os.environ.get("D2TRACE_CACHE") or usual).expanduser().absolute()


def without_paths(value: Any) -> Any:
    """JSON `value`, with only the last name of each absolute path, and no password or token."""
    if isinstance(value, dict):
        return {key: without_paths(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(inner) for inner in value]
    if not isinstance(value, str):
        return value
    if re.match(r"([\w.]+=)?(?!file:)\w+://", value):
        return _SECRETS_OF_URL.sub("", value)
    return _FOLDERS_IN_TEXT.sub(HIDDEN, _WHOLE_PATH.sub(rf"\1{HIDDEN}", value))


def shared(source: dict[str, Any]) -> dict[str, Any]:
    """A manifest's `source` as others may see it. `origin` names the record of what is left out."""
    source = json.loads(json.dumps(source))
    # A class may well be called /m/01g317.
    public = {k: v if k == "class_names" else without_paths(v) for k, v in source.items()}
    if private := {key: source[key] for key in source if source[key] != public[key]}:
        text = json.dumps({**_recorded(source), **private}, sort_keys=True)
        public["origin"] = hashlib.sha256(text.encode()).hexdigest()[:32]
        with suppress(OSError):  # `verify` then asks for the files, as on another machine
            own_folder().mkdir(parents=True, exist_ok=True)
            (own_folder() / f"{public['origin']}.json").write_text(text, encoding="ascii")
    return public


def recalled(source: dict[str, Any]) -> dict[str, Any]:
    """`source` with its paths, if this user exported it on this machine."""
    known = _recorded(source).items()
    return source | {key: value for key, value in known if without_paths(value) == source.get(key)}


def is_hidden(name: Any) -> bool:
    return isinstance(name, str) and name.startswith(HIDDEN)


def _recorded(source: dict[str, Any]) -> dict[str, Any]:
    if re.fullmatch(r"[0-9a-f]{32}", origin := str(source.get("origin"))):
        with suppress(OSError, ValueError):
            return json.loads((own_folder() / f"{origin}.json").read_bytes())
    return {}
