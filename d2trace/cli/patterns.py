"""Expands `*.jpg`, which the shells of Windows leave to each program."""

from glob import glob


def expanded(words: list[str]) -> list[str]:
    """As in `sh`, a pattern that matches nothing stays. Brackets may be part of a file's name."""
    return [name for word in words for name in _matches(word) or [word]]


def _matches(word: str) -> list[str]:
    return sorted(glob(word.replace("[", "[[]"))) if {"*", "?"} & set(word) else []
