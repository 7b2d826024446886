"""The rules that translate ATen's views, reductions and matrix products into index notation.

A rule takes the shape of the result, and then the arguments of the ATen op, with an `Array` for
each tensor. It returns an `Array`. An op with several results takes and returns lists. A rule need
not handle dtypes, since `lower` converts its result.

A spec cannot index a tensor. So an op that moves entries along an axis, such as a slice, `cat` or
`flip`, becomes a masked sum (`sums.gather`), unless the host can take it as a view of an input.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from recurc.trace import algebra as a
from recurc.trace.algebra import Array, Index, Node, Reshape, Shape, Slice, Variable, pointwise
from recurc.trace.elementwise import ELEMENTWISE, absolute, power, root
from recurc.trace.sums import gather, reduce

Dims = Sequence[int] | None


def full(shape: Shape, value: float) -> Array:
    return Array(shape, lambda _: value)


def _viewed(x: Array, shape: Shape, view: Slice | Reshape) -> Array | None:
    """A view of an input as a new input, which the host makes and costs the kernel nothing.

    Returns None if x is a state or a computed value.
    """
    if x.source is None or x.source.is_state:
        return None
    return a.tensor(shape, x.source._replace(views=(*x.source.views, view)))


def _flat_position(index: Index) -> Node:
    """The row-major offset of the entry at `index`."""
    flat = a.constant(0)
    for variable in index:
        flat = a.add(a.mul(flat, variable.size if variable else 1), a.position(variable))
    return flat


def _reshape(shape: Shape, x: Array, *_: Any) -> Array:
    if shape == x.shape:
        return x
    # Leading and trailing axes that keep their size map one to one. The axes between them are
    # merged or split, which needs a view or a gather by flat position.
    old, new = ([axis for axis, size in enumerate(s) if size != 1] for s in (x.shape, shape))
    kept = {}
    for end in (0, -1):
        while old and new and x.shape[old[end]] == shape[new[end]]:
            kept[old.pop(end)] = new.pop(end)
    if old and (viewed := _viewed(x, shape, Reshape(len(x.shape), shape))):
        return viewed

    def entry(i: Index) -> Node:
        own = tuple(i[kept[axis]] if axis in kept else None for axis in range(len(x.shape)))
        if not old:
            return x.at(own)
        wanted = _flat_position(tuple(i[axis] for axis in new))
        return gather(x, old, own, lambda j: a.compare("oeq", _flat_position(j), wanted))

    return Array(shape, entry)


def _permute(shape: Shape, x: Array, order: Sequence[int]) -> Array:
    order = [axis % len(shape) for axis in order]
    return Array(shape, lambda i: x.at([i[order.index(axis)] for axis in range(len(shape))]))


def _strided(shape: Shape, x: Array, dim: int, first: int, step: int) -> Array:
    """Entry i along `dim` is x's entry first + step · i, or zero where that is out of range."""

    def entry(i: Index) -> Node:
        wanted = a.add(a.mul(a.position(i[dim]), step), first)
        return gather(x, [dim], i, lambda j: a.compare("oeq", a.position(j[0]), wanted))

    return Array(shape, entry)


def _slice(
    shape: Shape,
    x: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    if shape == x.shape:
        return x
    places = range(x.shape[dim])[start:end:step]
    view = Slice(dim % len(shape) - len(shape), places.start, places.stop, step)
    return _viewed(x, shape, view) or _strided(shape, x, dim, places.start, step)


def _select(shape: Shape, x: Array, dim: int, index: int) -> Array:
    dim, index = dim % len(x.shape), index % x.shape[dim]
    return _reshape(shape, _slice((*shape[:dim], 1, *shape[dim:]), x, dim, index, index + 1))


def _slice_scatter(
    shape: Shape,
    base: Array,
    x: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    if x.shape == shape:
        return x
    if 0 in x.shape:
        return base
    first = range(shape[dim])[start:end:step].start

    def spread(values: Array, i: Index) -> Node:
        def is_wanted(j: Index) -> Node:
            place = a.add(a.mul(a.position(j[0]), step), first)
            return a.compare("oeq", place, a.position(i[dim]))

        return gather(values, [dim], i, is_wanted)

    return Array(shape, lambda i: a.select(spread(full(x.shape, 1), i), spread(x, i), base.at(i)))


def _select_scatter(shape: Shape, base: Array, x: Array, dim: int, index: int) -> Array:
    dim, index = dim % len(shape), index % shape[dim]

    def entry(i: Index) -> Node:
        is_replaced = a.compare("oeq", a.position(i[dim]), index)
        return a.select(is_replaced, x.at(i[:dim] + i[dim + 1 :]), base.at(i))

    return Array(shape, entry)


def _concatenate(shape: Shape, parts: Sequence[Array], dim: int = 0) -> Array:
    """The sum of the parts, each shifted to its place and padded with zeros."""
    placed, start = [], 0
    for x in parts:
        if 0 not in x.shape:
            placed.append(x if x.shape == shape else _strided(shape, x, dim, -start, 1))
            start += x.shape[dim]
    return Array(shape, lambda i: functools.reduce(a.add, (x.at(i) for x in placed)))


def _split(shapes: Sequence[Shape], x: Array, sizes: Sequence[int], dim: int = 0) -> list[Array]:
    return [
        _slice(shape, x, dim, sum(sizes[:n]), sum(sizes[: n + 1])) for n, shape in enumerate(shapes)
    ]


def _pad(shape: Shape, x: Array, widths: Sequence[int], value: float = 0) -> Array:
    for back, before in enumerate(widths[::2]):
        dim = len(shape) - 1 - back
        wider = (*x.shape[:dim], *shape[dim:])
        inside = _strided(wider, full(x.shape, 1), dim, -before, 1)
        moved = _strided(wider, x, dim, -before, 1)
        x = pointwise(a.select, wider, inside, moved, value) if value else moved
    return x


def _flip(shape: Shape, x: Array, dims: Sequence[int]) -> Array:
    if not shape:
        return x
    for dim in dims:
        x = _strided(shape, x, dim, shape[dim] - 1, -1)
    return x


def _diagonal(shape: Shape, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    dim1, dim2, length = dim1 % len(x.shape), dim2 % len(x.shape), shape[-1]
    # Slice out the square whose main diagonal is the wanted one.
    for dim, first in ((dim1, max(-offset, 0)), (dim2, max(offset, 0))):
        x = _slice((*x.shape[:dim], length, *x.shape[dim + 1 :]), x, dim, first, first + length)

    def entry(i: Index) -> Node:
        others = iter(i)
        return x.at([i[-1] if dim in (dim1, dim2) else next(others) for dim in range(len(x.shape))])

    return Array(shape, entry)


def _diagonal_scatter(
    shape: Shape, base: Array, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    dim1, dim2 = dim1 % len(shape), dim2 % len(shape)
    # A diagonal above the main one starts in row 0, so its entries are indexed by their row. One
    # below it starts in column 0, and is indexed by column.
    along = dim1 if offset >= 0 else dim2
    if x.shape[-1] != shape[along]:
        x = _strided((*x.shape[:-1], shape[along]), x, -1, 0, 1)

    def entry(i: Index) -> Node:
        others = [variable for dim, variable in enumerate(i) if dim not in (dim1, dim2)]
        distance = a.sub(a.position(i[dim2]), a.position(i[dim1]))
        is_on = a.compare("oeq", distance, offset) if offset else a.same(i[dim1], i[dim2])
        return a.select(is_on, x.at([*others, i[along]]), base.at(i))

    return Array(shape, entry)


def _diagonal_matrix(
    shape: Shape, x: Array, offset: int = 0, dim1: int = -2, dim2: int = -1
) -> Array:
    return _diagonal_scatter(shape, full(shape, 0), x, offset, dim1, dim2)


def _reduced_axes(x: Array, dim: Dims | int) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim
    if not dims or not x.shape:
        return list(range(len(x.shape)))
    return sorted(axis % len(x.shape) for axis in dims)


def _reduce(
    kind: str, shape: Shape, x: Array, dim: Dims | int = None, keepdim: bool = False
) -> Array:
    along = {axis: a.fresh(x.shape[axis]) for axis in _reduced_axes(x, dim)}

    def entry(i: Index) -> Node:
        rest = (variable for axis, variable in enumerate(i) if not keepdim or axis not in along)
        body = x.at([along[axis] if axis in along else next(rest) for axis in range(len(x.shape))])
        for variable in along.values():
            body = reduce(kind, variable, body)
        return body

    return Array(shape, entry)


def _kept_shape(x: Array, dim: Dims | int) -> Shape:
    """The shape of a reduction's result with `keepdim=True`."""
    axes = _reduced_axes(x, dim)
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _count(x: Array, dim: Dims | int) -> int:
    return math.prod(x.shape[axis] for axis in _reduced_axes(x, dim))


def _extreme(kind: str, shape: Shape, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    """`amax` or `amin`. As in PyTorch, all the entries that tie share the gradient equally."""
    if sum(x.shape[axis] > 1 for axis in _reduced_axes(x, dim)) < 2:
        return _reduce(kind, shape, x, dim, keepdim)
    # A spec reduces one axis at a time, which would split the gradient among rows first, and so
    # unequally among entries. Instead the extreme is detached, and the gradient comes from adding
    # the mean of x − detach(x) over the tied entries, whose value is zero.
    kept = _kept_shape(x, dim)
    best = _reduce(kind, kept, pointwise(a.detach, x.shape, x), dim, True)
    wins = pointwise(functools.partial(a.compare, "oeq"), x.shape, x, best)
    zeros = pointwise(lambda y, win: a.select(win, a.sub(y, a.detach(y)), 0), x.shape, x, wins)
    total, winners = (_reduce("sum", kept, y, dim, True) for y in (zeros, wins))

    def combined(value: Node, zero: Node, count: Node) -> Node:
        is_finite = a.compare("olt", absolute(value), math.inf)
        return a.select(is_finite, a.add(value, a.div(zero, count)), value)

    return _reshape(shape, pointwise(combined, kept, best, total, winners))


def _extreme_with_index(
    kind: str, shape: Any, x: Array, dim: int | None = None, keepdim: bool = False
) -> Array | list[Array]:
    """`max` or `min`. With `dim`, it also returns the index of the first entry that ties.

    As in PyTorch, only that entry then gets the gradient.
    """
    if dim is None:
        return _extreme(kind, shape, x)
    kept = _kept_shape(x, dim)
    best = _reduce(kind, kept, pointwise(a.detach, x.shape, x), dim, True)
    places = Array(x.shape, lambda i: a.position(i[dim]) if i else 0)

    def place_if_winner(y: Node, value: Node, place: Node) -> Node:
        # A NaN wins, as in PyTorch.
        wins = a.either(a.compare("oeq", y, value), a.compare("une", y, y))
        return a.select(wins, place, _count(x, dim))

    first = _reduce("min", kept, pointwise(place_if_winner, x.shape, x, best, places), dim, True)
    is_first = pointwise(functools.partial(a.compare, "oeq"), x.shape, places, first)
    value = _reduce("sum", shape[0], pointwise(a.select, x.shape, is_first, x, 0), dim, keepdim)
    return [value, _reshape(shape[1], first)]


def _any(shape: Shape, x: Array, dim: Dims | int = None, keepdim: bool = False) -> Array:
    truth = pointwise(a.as_mask, x.shape, x)
    return truth if dim == [] else _reduce("max", shape, truth, dim, keepdim)


def _sum(shape: Shape, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return _reduce("sum", shape, x, dim, keepdim)


def _mean(shape: Shape, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return pointwise(a.div, shape, _sum(shape, x, dim, keepdim), _count(x, dim))


def _centered(x: Array, dim: Dims) -> Array:
    return pointwise(a.sub, x.shape, x, _mean(_kept_shape(x, dim), x, dim, True))


def _variance(
    shape: Shape, x: Array, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Array:
    squares = _sum(shape, pointwise(power, x.shape, _centered(x, dim), 2), dim, keepdim)
    count = _count(x, dim) - (1 if correction is None else correction)
    return pointwise(a.div, shape, squares, max(count, 0))


def _deviation(shape: Shape, x: Array, dim: Dims = None, **kwargs: Any) -> Array:
    # `_variance` centers again, which removes the rounding error of the first mean. Equal entries
    # then give exactly zero, where `root` has no gradient, rather than a tiny variance, where the
    # square root's gradient is huge.
    return pointwise(root, shape, _variance(shape, _centered(x, dim), dim, **kwargs), 2)


def _norm(shape: Shape, x: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Array:
    if ord == 0:
        return _sum(shape, pointwise(a.as_mask, x.shape, x), dim, keepdim)
    size = x if ord == 2 else pointwise(absolute, x.shape, x)
    if math.isinf(ord):
        return _extreme("max" if ord > 0 else "min", shape, size, dim, keepdim)
    if ord < 1:
        # The select stops the gradient of a zero entry, where that of the power would be infinite.
        size = pointwise(lambda y: a.select(y, y, 0), x.shape, size)
    total = _sum(shape, pointwise(power, x.shape, size, ord), dim, keepdim)
    return total if ord == 1 else pointwise(root, shape, total, ord)


def _matmul(shape: Shape, x: Array, y: Array) -> Array:
    j = a.fresh(x.shape[-1])

    def entry(i: Index) -> Node:
        rows = i[: len(x.shape) - 1]
        right = (*i[:-2], j, i[-1]) if len(y.shape) > 1 else (j,)
        return reduce("sum", j, a.mul(x.at((*rows, j)), y.at(right)))

    return Array(shape, entry)


def _cumulative_sum(shape: Shape, x: Array, dim: int) -> Array:
    def entry(i: Index) -> Node:
        return gather(x, [dim], i, lambda j: a.compare("ole", a.position(j[0]), a.position(i[dim])))

    return Array(shape, entry) if shape else x


def _range(shape: Shape, *bounds: float) -> Array:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return Array(shape, lambda i: a.add(a.mul(a.position(i[0]), step), start))


def _identity(shape: Shape, *_: int) -> Array:
    def entry(i: Sequence[Variable | None]) -> Node:
        return a.same(i[0], i[1])

    return Array(shape, entry)


Rule = Callable[..., Any]

#: The ops that only move entries or fill in constants, so their results never need rounding.
MOVES: dict[str, Rule] = {
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("clone", "alias", "lift_fresh"), lambda shape, x: x),
    "expand": lambda shape, x, _: x if shape == x.shape else Array(shape, x.at),
    "permute": _permute,
    "slice": _slice,
    "select": _select,
    "split_with_sizes": _split,
    "diagonal": _diagonal,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "diagonal_scatter": _diagonal_scatter,
    "diag_embed": _diagonal_matrix,
    "cat": _concatenate,
    "flip": _flip,
    "eye": _identity,
    **dict.fromkeys(
        ("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty"),
        lambda shape, *_: full(shape, 0),
    ),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda shape, *_: full(shape, 1)),
}

#: Every rule, by the name of its ATen op.
RULES: dict[str, Rule] = {
    **MOVES,
    **{name: functools.partial(pointwise, rule) for name, rule in ELEMENTWISE.items()},
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _matmul),
    **{kind: functools.partial(_extreme_with_index, kind) for kind in ("max", "min")},
    **{f"a{kind}": functools.partial(_extreme, kind) for kind in ("max", "min")},
    "_to_copy": lambda shape, x: x,
    "copy": lambda shape, _, x, non_blocking=False: Array(shape, x.at),
    "constant_pad_nd": _pad,
    "any": _any,
    "sum": _sum,
    "mean": _mean,
    "var": _variance,
    "std": _deviation,
    "linalg_vector_norm": _norm,
    "norm": lambda shape, x, p=None, *rest: _norm(shape, x, 2 if p is None else p, *rest),
    "cumsum": _cumulative_sum,
    "arange": _range,
    **dict.fromkeys(
        ("full", "full_like", "new_full", "fill", "scalar_tensor"),
        lambda shape, *args: pointwise(a.as_number, shape, args[-1]),
    ),
}
