"""Puts outputs such as "field.member" and "field.0" back together."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Tensor = Any  # or an array, where torch is not installed


class Members(dict[str, Any]):
    """A dict or a dataclass of the whole image: members are read by key or as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Rows:
    """A field of `Instances` that holds several tensors, each with a row for each detection.

    Members are attributes, and text keys. Any other index selects rows in all of them.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = dict(tensors)
        vars(self).update(rebuild(tensors, Rows))

    def __len__(self) -> int:
        return len(next(iter(self._tensors.values())))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return vars(self)[index]
        rows = [index] if isinstance(index, int) else index  # One row is still a batch of rows.
        return Rows({name: tensor[rows] for name, tensor in self._tensors.items()})

    def __repr__(self) -> str:
        return f"<Rows: {len(self)}, with {', '.join(self._tensors)}>"

    def to(self, *args: Any, **kwargs: Any) -> "Rows":
        return Rows({name: tensor.to(*args, **kwargs) for name, tensor in self._tensors.items()})

    @staticmethod
    def cat(parts: Sequence["Rows"]) -> "Rows":
        import torch

        names = parts[0]._tensors
        return Rows({name: torch.cat([part._tensors[name] for part in parts]) for name in names})


def grouped(tensors: Mapping[str, Tensor]) -> dict[str, Tensor | dict[str, Tensor]]:
    """By the first part of each name: the tensor, or the tensors under it by the rest."""
    groups: dict[str, Any] = {}
    for name, tensor in tensors.items():
        head, _, rest = name.partition(".")
        if rest and head not in tensors:
            groups.setdefault(head, {})[rest] = tensor
        else:
            groups[name] = tensor
    return groups


def rebuild(
    tensors: Mapping[str, Tensor], named: Callable[[Mapping[str, Tensor]], Any]
) -> dict[str, Any]:
    """Members numbered from 0 become a tuple, and `named` is given any others."""

    def structure(group: Any) -> Any:
        if not isinstance(group, dict):
            return group
        numbers = [str(number) for number in range(len(grouped(group)))]
        if set(numbers) != set(grouped(group)):
            return named(group)
        return tuple(map(rebuild(group, named).get, numbers))

    return {name: structure(group) for name, group in grouped(tensors).items()}


def members(tensors: Mapping[str, Tensor]) -> Members:
    return Members(rebuild(tensors, members))
