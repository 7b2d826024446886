"""The rules that translate ATen's reductions and matrix products, and the table of all rules.

A rule takes the shape of the result, and then the arguments of the ATen op, with an `Array` for
each tensor. It returns an `Array`. An op with several results takes and returns lists. A rule need
not handle dtypes, since `lower` converts its result.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from recurc.trace import algebra as a
from recurc.trace.algebra import Array, Index, Node, Shape, pointwise
from recurc.trace.elementwise import ELEMENTWISE, absolute, floor, has_sign_bit, power, root
from recurc.trace.moves import MOVES, Rule, full, pad, reshape, strided
from recurc.trace.slicing import sum_along
from recurc.trace.sums import gather, reduce

Dims = Sequence[int] | None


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
            body = sum_along(variable, body) if kind == "sum" else reduce(kind, variable, body)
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

    return reshape(shape, pointwise(combined, kept, best, total, winners))


def _first_extreme(kind: str, x: Array, dim: int | None) -> tuple[Array, Array]:
    """The index of each entry along `dim` or in the flattened x, and that of the first extreme."""
    kept = _kept_shape(x, dim)
    best = _reduce(kind, kept, pointwise(a.detach, x.shape, x), dim, True)
    places = Array(x.shape, lambda i: a.flat_position(i if dim is None or not i else (i[dim],)))

    def place_if_winner(y: Node, value: Node, place: Node) -> Node:
        # A NaN wins, as in PyTorch.
        wins = a.either(a.compare("oeq", y, value), a.compare("une", y, y))
        return a.select(wins, place, _count(x, dim))

    winners = pointwise(place_if_winner, x.shape, x, best, places)
    return places, _reduce("min", kept, winners, dim, True)


def _index_of_extreme(
    kind: str, shape: Shape, x: Array, dim: int | None = None, keepdim: bool = False
) -> Array:
    return reshape(shape, _first_extreme(kind, x, dim)[1])


def _extreme_with_index(
    kind: str, shape: Any, x: Array, dim: int | None = None, keepdim: bool = False
) -> Array | list[Array]:
    """`max` or `min`. With `dim`, it also returns the index of the first entry that ties.

    As in PyTorch, only that entry then gets the gradient.
    """
    if dim is None:
        return _extreme(kind, shape, x)
    places, first = _first_extreme(kind, x, dim)
    is_first = pointwise(functools.partial(a.compare, "oeq"), x.shape, places, first)
    value = _reduce("sum", shape[0], pointwise(a.select, x.shape, is_first, x, 0), dim, keepdim)
    return [value, reshape(shape[1], first)]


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
        return sum_along(j, a.mul(x.at((*rows, j)), y.at(right)))

    return Array(shape, entry)


def _cumulative_sum(shape: Shape, x: Array, dim: int) -> Array:
    def entry(i: Index) -> Node:
        return gather(x, [dim], i, lambda j: a.compare("ole", a.position(j[0]), a.position(i[dim])))

    return Array(shape, entry) if shape else x


def _padded_with_ones(shape: Shape, x: Array, dim: int, first: int) -> Array:
    """Entry i along `dim` is x's entry first + i, or one where that is out of range."""
    moved = strided(shape, x, dim, first, 1)
    if first >= 0 and first + shape[dim] <= x.shape[dim]:
        return moved

    def entry(i: Index) -> Node:
        place = a.add(a.position(i[dim]), first)
        is_inside = a.both(a.compare("oge", place, 0), a.compare("olt", place, x.shape[dim]))
        return a.select(is_inside, moved.at(i), 1)

    return Array(shape, entry)


def _with_sign_of_zero(product: Node, negatives: Node) -> Node:
    """Restores a product of −0, which a masked sum turns into +0. The gradient is unchanged."""
    is_odd = a.compare("une", a.mul(floor(a.mul(negatives, 0.5)), 2), negatives)
    negated = a.sub(0, product)
    signed = a.select(is_odd, a.apply("arith.negf", negated), a.sub(0, negated))
    return a.select(a.compare("oeq", product, 0), signed, product)


def _product(shape: Shape, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """Multiplies the two halves of each axis until one entry is left.

    Unlike the exponential of a sum of logarithms, this is exact where PyTorch's product is, and has
    the right gradient at zeros.
    """
    if 0 in x.shape:
        return full(shape, 1)
    negatives = _sum(shape, pointwise(has_sign_bit, x.shape, x), _reduced_axes(x, dim), keepdim)
    for axis in _reduced_axes(x, dim):
        while x.shape[axis] > 1:
            half = (*x.shape[:axis], (x.shape[axis] + 1) // 2, *x.shape[axis + 1 :])
            halves = (_padded_with_ones(half, x, axis, first) for first in (0, half[axis]))
            x = pointwise(a.mul, half, *halves)
    return pointwise(_with_sign_of_zero, shape, reshape(shape, x), negatives)


def _cumulative_product(shape: Shape, x: Array, dim: int) -> Array:
    """Multiplies each entry by the one 1, 2, 4, ... places before it: Hillis and Steele's scan."""
    negatives = _cumulative_sum(shape, pointwise(has_sign_bit, shape, x), dim)
    distance = 1
    while shape and distance < shape[dim]:
        x = pointwise(a.mul, shape, x, _padded_with_ones(shape, x, dim, -distance))
        distance *= 2
    return pointwise(_with_sign_of_zero, shape, x, negatives)


def _range(shape: Shape, *bounds: float) -> Array:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return Array(shape, lambda i: a.add(a.mul(a.position(i[0]), step), start))


#: Every rule, by the name of its ATen op.
RULES: dict[str, Rule] = {
    **MOVES,
    **{name: functools.partial(pointwise, rule) for name, rule in ELEMENTWISE.items()},
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _matmul),
    **{kind: functools.partial(_extreme_with_index, kind) for kind in ("max", "min")},
    **{f"a{kind}": functools.partial(_extreme, kind) for kind in ("max", "min")},
    **{f"arg{kind}": functools.partial(_index_of_extreme, kind) for kind in ("max", "min")},
    "_to_copy": lambda shape, x: x,
    "copy": lambda shape, _, x, non_blocking=False: Array(shape, x.at),
    "constant_pad_nd": pad,
    "any": _any,
    "sum": _sum,
    "mean": _mean,
    "var": _variance,
    "std": _deviation,
    "linalg_vector_norm": _norm,
    "norm": lambda shape, x, p=None, *rest: _norm(shape, x, 2 if p is None else p, *rest),
    "cumsum": _cumulative_sum,
    "prod": _product,
    "cumprod": _cumulative_product,
    "arange": _range,
    **dict.fromkeys(
        ("full", "full_like", "new_full", "fill", "scalar_tensor"),
        lambda shape, *args: pointwise(a.as_number, shape, args[-1]),
    ),
}
