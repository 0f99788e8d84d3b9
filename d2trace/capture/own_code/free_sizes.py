"""torch functions in forms that hold for sizes that have no value yet.

Each takes the arguments of the function it stands for, or returns NotImplemented if that will do.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from d2trace.capture.graph.shapes import content_symbols, fresh_size, size_tensor
from d2trace.capture.own_code.findings import findings_now
from d2trace.capture.own_code.symbols import SYMBOLS
from d2trace.tracing.probes import assert_fx_safe
from d2trace.tracing.torch_private import pair, pytree, statically_known_true

_BOUNDS = ("start", "end", "step")


def _any_free(*values: Any) -> bool:
    return any(isinstance(value, SYMBOLS) for value in values)


def _tensor(data: Any, dtype: Any = None, *_placement: Any, **_options: Any) -> Any:
    leaves = pytree.tree_leaves(list(data) if isinstance(data, torch.Size) else data)
    if isinstance(data, Tensor) or not any(isinstance(v, (Tensor, *SYMBOLS)) for v in leaves):
        return NotImplemented
    if dtype is None:
        kinds = {bool: torch.bool, torch.SymBool: torch.bool, int: torch.int64}
        kinds[torch.SymInt] = torch.int64
        dtype = torch.bool
        for leaf in leaves:
            own = leaf.dtype if isinstance(leaf, Tensor) else kinds.get(type(leaf), torch.float32)
            dtype = torch.promote_types(dtype, own)

    def build(part: Any) -> Tensor:
        if isinstance(part, (list, tuple)):
            return torch.stack([build(one) for one in part])
        if isinstance(part, Tensor):
            return part.reshape(()).to(dtype, copy=True)
        return torch.full((), part, dtype=dtype)

    return build(data)


def _linspace(start: Any, end: Any, steps: Any, dtype: Any = None, **_options: Any) -> Any:
    if not _any_free(start, end, steps) and not any(isinstance(v, Tensor) for v in (start, end)):
        return NotImplemented
    dtype = dtype or torch.float32
    exact = dtype if dtype.is_floating_point else torch.float64
    start, end = (
        v.to(exact) if isinstance(v, Tensor) else torch.full((), v, dtype=exact)
        for v in (start, end)
    )
    last, place = size_tensor(steps, exact) - 1, torch.arange(steps).to(exact)
    step = (end - start) / last.clamp(min=1)
    # As torch does, count the second half from the end.
    from_start = (2 * place < last) | (place == 0)
    return torch.where(from_start, start + step * place, end - step * (last - place)).to(dtype)


def _arange(*bounds: Any, dtype: Any = None, device: Any = None, **named: Any) -> Any:
    """With fractions among its bounds."""
    given = {
        **dict(zip(("end",) if len(bounds) == 1 and "end" not in named else _BOUNDS, bounds)),
        **named,
    }
    start, end, step = given.get("start", 0), given["end"], given.get("step", 1)
    has_fraction = any(isinstance(v, (float, torch.SymFloat)) for v in (start, end, step))
    if not has_fraction or not _any_free(start, end, step):
        return NotImplemented
    count = fresh_size(math.ceil((end - start) / step))
    return (torch.arange(count).double() * step + start).to(dtype or torch.float32)


def _kthvalue(input: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    place = torch.full((1,), k - 1, dtype=torch.int64)
    chosen = [part.index_select(dim, place) for part in input.sort(dim)]
    return torch.return_types.kthvalue([part if keepdim else part.squeeze(dim) for part in chosen])


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Any:
    """With a kernel for each detection, as a matrix product."""
    if not _any_free(groups, *weight.shape[:2]) or isinstance(padding, str):
        return NotImplemented
    filters, channels, *kernel = weight.shape
    stride, padding, dilation = map(pair, (stride, padding, dilation))
    if any(padding):
        input = F.pad(input, [padding[1], padding[1], padding[0], padding[0]])
    taps, sides = [input], []
    for axis, size, step, gap in zip((2, 3), kernel, stride, dilation):
        sides.append((input.shape[axis] - gap * (size - 1) - 1) // step + 1)
        if size > 1 or step > 1:
            places = torch.arange(sides[-1]) * step
            taps = [x.index_select(axis, places + n * gap) for x in taps for n in range(size)]
    batch, depth = input.shape[0], channels * len(taps)
    columns = taps[0] if len(taps) == 1 else torch.stack(taps, 2)
    columns = columns.reshape(batch, groups, depth, sides[0] * sides[1])
    result = weight.reshape(1, groups, filters // groups, depth) @ columns
    result = result.reshape(batch, filters, *sides)
    return result if bias is None else result + bias[:, None, None]


def _bins(length: Any, count: Any) -> Tensor:
    """count x length: whether a pixel belongs to a bin of adaptive pooling."""
    bins, pixels = torch.arange(count)[:, None] * length, torch.arange(length) * count
    return (pixels + count > bins) & (pixels < bins + length)


def _adaptive_avg_pool(input: Tensor, output_size: Any) -> Any:
    wanted = [own if new is None else new for own, new in zip(input.shape[-2:], pair(output_size))]
    if not _any_free(*input.shape[-2:], *wanted):
        return NotImplemented
    if not _any_free(*wanted) and wanted == [1, 1]:
        return input.mean((-2, -1), keepdim=True)
    rows, columns = (_bins(*sizes).to(input.dtype) for sizes in zip(input.shape[-2:], wanted))
    return (rows @ input @ columns.t()) / (rows.sum(1)[:, None] * columns.sum(1))


def _adaptive_max_pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    wanted = pair(output_size)
    if return_indices or not _any_free(*input.shape[-2:], *wanted):
        return NotImplemented
    for axis, count in zip((input.ndim - 2, input.ndim - 1), wanted):
        if count is not None:
            # Every bin gets as many pixels as the widest, by repeating its last.
            length = input.shape[axis]
            edges, width = torch.arange(count)[:, None] * length, length // count + 2
            places = torch.minimum(
                edges // count + torch.arange(width), (edges + length - 1) // count
            )
            gathered = input.index_select(axis, places.flatten())
            input = gathered.unflatten(axis, (count, width)).amax(axis + 1)
    return input


def _interpolate(input: Tensor, size: Any = None, mode: str = "", **options: Any) -> Any:
    if input.ndim == 4 and mode == "area" and size is not None:
        return _adaptive_avg_pool(input, size)
    # The side with rows also runs on none, and torch takes an empty batch but no empty channels.
    is_one = input.ndim == 4 and statically_known_true(input.shape[0] == 1)
    if is_one and content_symbols(input.shape[1]) and (now := findings_now()) and now.plan.dropped:
        planes = F.interpolate(input.squeeze(0).unsqueeze(1), size, mode=mode, **options)
        return planes.squeeze(1).unsqueeze(0)
    return NotImplemented


def _distances(x1: Tensor, x2: Tensor, p: float = 2.0, **_options: Any) -> Any:
    if not _any_free(*x1.shape, *x2.shape):
        return NotImplemented
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Among rows of which there may be none. torch would ask whether there are."""
    has_rows = all(statically_known_true(one.numel() > 0) for one in (query, key, value))
    if has_rows or dropout_p or is_causal or enable_gqa:
        return NotImplemented
    weights = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is None:
        return weights.softmax(-1) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    # A query that may look at nothing gives zeros.
    is_blind = (attn_mask > -math.inf).sum(-1, keepdim=True) == 0
    return torch.where(is_blind, 0.0, (weights + attn_mask).softmax(-1)) @ value


def _roll(input: Tensor, shifts: Any, dims: Any = ()) -> Any:
    """torch asks whether there are rows."""
    if not content_symbols(input.numel()) or dims in ((), []):
        return NotImplemented
    for shift, axis in zip(pytree.tree_leaves(shifts), pytree.tree_leaves(dims), strict=True):
        length = size_tensor(input.shape[axis], torch.int64).clamp(min=1)
        input = input.index_select(axis, (torch.arange(input.shape[axis]) - shift) % length)
    return input


def _fill_diagonal(input: Tensor, fill_value: Any, wrap: bool = False) -> Any:
    if input.ndim != 2 or wrap or not _any_free(*input.shape):
        return NotImplemented
    rows, columns = map(torch.arange, input.shape)
    return input.masked_fill_(rows[:, None] == columns, fill_value)


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    """torch works out the number of parts from the length."""
    length = input.shape[dim]
    if (
        not _any_free(length)
        or _any_free(chunks)
        or not statically_known_true(length % chunks == 0)
    ):
        return NotImplemented
    return tuple(input.narrow(dim, n * (length // chunks), length // chunks) for n in range(chunks))


def _reshape(_input: Any = None, *sizes: Any, **_options: Any) -> Any:
    """With no rows, torch cannot work out a -1 beside them and raises. So does the graph."""
    sizes = tuple(sizes[0]) if sizes and isinstance(sizes[0], (list, tuple)) else sizes
    if any(type(size) is int and size == -1 for size in sizes):
        for size in filter(content_symbols, sizes):
            if not statically_known_true(size > 0):
                if findings := findings_now():
                    findings.may_raise("a reshape of no rows to -1", RuntimeError)
                assert_fx_safe(size > 0, "cannot reshape a tensor of 0 elements to -1")
    return NotImplemented


def _deepcopy(tensor: Tensor, _memo: Any) -> Tensor:
    return tensor.clone()


FORMS: dict[Any, Callable[..., Any]] = {
    torch.tensor: _tensor,
    torch.as_tensor: _tensor,
    torch.linspace: _linspace,
    torch.arange: _arange,
    torch.cdist: _distances,
    F.scaled_dot_product_attention: _attention,
    F.interpolate: _interpolate,
    torch.kthvalue: _kthvalue,
    Tensor.kthvalue: _kthvalue,
    torch.roll: _roll,
    Tensor.roll: _roll,
    Tensor.fill_diagonal_: _fill_diagonal,
    torch.chunk: _chunk,
    Tensor.chunk: _chunk,
    **dict.fromkeys((torch.reshape, Tensor.reshape, Tensor.view), _reshape),
    torch.conv2d: _conv2d,
    F.adaptive_avg_pool2d: _adaptive_avg_pool,
    F.adaptive_max_pool2d: _adaptive_max_pool,
    Tensor.__deepcopy__: _deepcopy,
}
