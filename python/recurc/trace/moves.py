"""The rules for the ATen ops that only move entries or fill in constants. `rules` describes rules.

A spec cannot index a tensor. So an op that moves entries along an axis, such as a slice, `cat` or
`flip`, becomes a masked sum (`sums.gather`), unless the host can take it as a view of an input, or
`slicing` can push it down to views of the inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

from recurc.trace import algebra as a
from recurc.trace.algebra import Array, Index, Node, Reshape, Shape, Slice, pointwise
from recurc.trace.elementwise import floor
from recurc.trace.slicing import Cut, concatenate, pushed_down, shifted
from recurc.trace.sums import gather


def full(shape: Shape, value: float) -> Array:
    return Array(shape, lambda _: value)


def _viewed(x: Array, shape: Shape, view: Slice | Reshape) -> Array | None:
    """A view of an input as a new input, which the host makes and costs the kernel nothing.

    Returns None if x is a state or a computed value.
    """
    if x.source is None or not x.source.takes_views:
        return None
    return a.tensor(shape, x.source._replace(views=(*x.source.views, view)))


def reshape(shape: Shape, x: Array, *_: Any) -> Array:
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
        wanted = a.flat_position(tuple(i[axis] for axis in new))
        return gather(x, old, own, lambda j: a.compare("oeq", a.flat_position(j), wanted))

    masked = Array(shape, entry)
    if len(old) != 1 or 0 in shape:
        return masked
    # One axis is split. The cut keeps the other axes of x, and so its axes of size 1.
    [axis], sizes = old, tuple(shape[n] for n in new)
    split = (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])
    return reshape(shape, pushed_down(x, axis, Cut(sizes), reshape(split, masked)))


def _view(shape: Shape, x: Array, *_: Any) -> Array:
    """A reshape by the step. If the result is an output, `lower` leaves it to the host."""
    result = reshape(shape, x)
    if result is not x:
        old, new = ([size for size in each if size != 1] for each in (x.shape, shape))
        result.before_reshape = x.before_reshape or (x if old != new else None)
    return result


def _permute(shape: Shape, x: Array, order: Sequence[int]) -> Array:
    order = [axis % len(shape) for axis in order]
    return Array(shape, lambda i: x.at([i[order.index(axis)] for axis in range(len(shape))]))


def strided(shape: Shape, x: Array, dim: int, first: int, step: int) -> Array:
    """Entry i along `dim` is x's entry first + step · i, or zero where that is out of range."""
    return Array(shape, lambda i: shifted(x, i, dim, first, step))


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
    if viewed := _viewed(x, shape, view):
        return viewed
    masked = strided(shape, x, dim, places.start, step)
    return pushed_down(x, dim % len(shape), Cut((shape[dim],), places.start, step), masked)


def _select(shape: Shape, x: Array, dim: int, index: int) -> Array:
    dim, index = dim % len(x.shape), index % x.shape[dim]
    return reshape(shape, _slice((*shape[:dim], 1, *shape[dim:]), x, dim, index, index + 1))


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


def _repeat(shape: Shape, x: Array, *_: Any) -> Array:
    x = reshape((1,) * (len(shape) - len(x.shape)) + x.shape, x)
    for dim, size in enumerate(x.shape):
        if size not in (1, shape[dim]):
            x = _tiled((*x.shape[:dim], shape[dim], *x.shape[dim + 1 :]), x, dim)
    return Array(shape, x.at)


def _tiled(shape: Shape, x: Array, dim: int) -> Array:
    def entry(i: Index) -> Node:
        place, size = a.position(i[dim]), x.shape[dim]
        # The half keeps a division that rounds slightly low from giving the copy before.
        wanted = a.sub(place, a.mul(floor(a.div(a.add(place, 0.5), size)), size))
        return gather(x, [dim], i, lambda j: a.compare("oeq", a.position(j[0]), wanted))

    return Array(shape, entry)


def _split(shapes: Sequence[Shape], x: Array, sizes: Sequence[int], dim: int = 0) -> list[Array]:
    return [
        _slice(shape, x, dim, sum(sizes[:n]), sum(sizes[: n + 1])) for n, shape in enumerate(shapes)
    ]


def pad(shape: Shape, x: Array, widths: Sequence[int], value: float = 0) -> Array:
    for back, before in enumerate(widths[::2]):
        dim = len(shape) - 1 - back
        wider = (*x.shape[:dim], *shape[dim:])
        inside = strided(wider, full(x.shape, 1), dim, -before, 1)
        moved = strided(wider, x, dim, -before, 1)
        x = pointwise(a.select, wider, inside, moved, value) if value else moved
    return x


def _flip(shape: Shape, x: Array, dims: Sequence[int]) -> Array:
    if not shape:
        return x
    for dim in dims:
        x = strided(shape, x, dim, shape[dim] - 1, -1)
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
        x = strided((*x.shape[:-1], shape[along]), x, -1, 0, 1)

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


def _identity(shape: Shape, *_: int) -> Array:
    return Array(shape, lambda i: a.same(i[0], i[1]))


Rule = Callable[..., Any]

#: The ops that only move entries or fill in constants, so their results never need rounding.
MOVES: dict[str, Rule] = {
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze"), _view),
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
    "cat": concatenate,
    "repeat": _repeat,
    "flip": _flip,
    "eye": _identity,
    **dict.fromkeys(
        ("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty"),
        lambda shape, *_: full(shape, 0),
    ),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda shape, *_: full(shape, 1)),
}
