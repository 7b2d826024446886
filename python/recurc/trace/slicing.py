"""Pushes a slice of a computed value down to the inputs, where it is a view that costs nothing.

A spec cannot index a tensor, so the fallback for a slice is a masked sum along the whole axis. But
a slice of an elementwise op is that op on slices, and the same holds along the free axes of a
reduction. An LSTM's gates show the gain:

    (x + W @ h)[:V]   becomes   x[:V] + W[:V] @ h

A slice that falls within one piece of a `cat` becomes a slice of that piece. A sum along the axis
of a `cat` becomes a sum for each piece: W @ cat([h, x]) is W[:, :V] @ h + W[:, V:] @ x. Splitting
an axis in two, as `view(4, V)` does, is pushed down like a slice. None of this can pass a state:
only `cutting`, which sees the whole step, can slice those.

Whether a push pays is known only when the whole step is: if `W @ h` is also used whole, its slices
would repeat its work. So each result is a "choice" node that holds both forms, and
`undo_repeated_work` reverts those that do not pay.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from recurc.trace import algebra as a
from recurc.trace.algebra import Array, Index, Node, Reshape, Shape, Slice, Variable
from recurc.trace.sums import gather, reduce
from recurc.trace.walks import nodes_along, nodes_in

#: How many ops deep a slice is pushed, which keeps it within Python's recursion limit.
MAX_DEPTH = 150


class Cut(NamedTuple):
    """New axes in the place of an old one. Entry (i, j) is the old first + step · (i · n + j).

    One size makes a slice. Several, such as (m, n), split the whole axis.
    """

    sizes: Shape
    first: int = 0
    step: int = 1

    def position(self, index: Index) -> Node:
        return a.add(a.mul(a.flat_position(index), self.step), self.first)

    def view(self, shape: Shape, axis: int) -> Slice | Reshape:
        if len(self.sizes) > 1:
            return Reshape(len(shape) - axis, (*self.sizes, *shape[axis + 1 :]))
        stop = self.first + self.step * (self.sizes[0] - 1) + 1
        return Slice(axis - len(shape), self.first, stop, self.step)


class Piece(NamedTuple):
    """One operand of a `cat`."""

    start: int
    array: Array


class Pieces(NamedTuple):
    """The `value` of a "cat" node."""

    pieces: list[Piece]
    #: The node's variable for each axis, and the axis that the pieces are joined along.
    variables: Index
    axis: int


class _Blocked(Exception):
    """The cut cannot reach the inputs."""


def _cut(x: Node, variable: Variable, cut: Cut, index: Index, depth: int = 0) -> Node:
    """x with the cut's axes in the place of `variable`. `index` has their variables."""
    if variable not in x.free:
        return x
    if depth > MAX_DEPTH:
        raise _Blocked
    # Each node is cut once, with variables of its own. So a value that is used twice stays shared.
    if (variable, cut) not in x.cuts:
        own = tuple(map(a.fresh, cut.sizes))
        x.cuts[variable, cut] = own, _cut_once(x, variable, cut, own, depth + 1)
    own, result = x.cuts[variable, cut]
    return a.rename(result, {old: new for old, new in zip(own, index, strict=True) if old and new})


def _cut_once(x: Node, variable: Variable, cut: Cut, index: Index, depth: int) -> Node:
    if x.op == "index":
        return cut.position(index).attach_line(x.line)
    if x.op == "same":
        sides = [cut.position(index) if y is variable else a.position(y) for y in x.index]
        return a.compare("oeq", *sides).attach_line(x.line)
    if x.index.count(variable) > 1:
        raise _Blocked  # A view takes only one axis of a diagonal.
    if x.op == "rename":
        [inner] = x.operands
        mapping = dict(zip(inner.free, x.index, strict=True))
        result = _cut(inner, inner.free[x.index.index(variable)], cut, index, depth)
        return a.rename(result, mapping)
    if x.op == "tensor":
        return _cut_tensor(x, variable, cut, index)
    if _is_joined_along(x, variable):
        if (piece := _cut_piece(x.value, cut, index, depth)) is not None:
            return piece
    elif x.op == "cat":
        return _cut_every_piece(x.value, variable, cut, index, depth).attach_line(x.line)
    if x.op in a.WRAPPERS:
        return _cut(x.operands[0], variable, cut, index, depth)
    if not x.operands:
        raise _Blocked
    operands = [_cut(operand, variable, cut, index, depth) for operand in x.operands]
    if x.op in a.REDUCTIONS and x.index[0] not in operands[0].free:
        # The cut has picked a piece of a `cat` that is constant along the reduced axis.
        return reduce(x.op, x.index[0], operands[0]).attach_line(x.line)
    if x.op == "sum" and x.operands[0].op == "arith.mulf":
        # Only a sum directly over a product is written as a contraction.
        operands = [a.push_down_rename(operands[0])]
    result = Node(x.op, operands, x.index, x.value).attach_line(x.line)
    result.origin = x.origin or x
    return result


def _cut_tensor(x: Node, variable: Variable, cut: Cut, index: Index) -> Node:
    if not x.value.takes_views:
        raise _Blocked
    place = x.index.index(variable)
    axis = [n for n, size in enumerate(x.shape) if size != 1][place]
    source = x.value._replace(views=(*x.value.views, cut.view(x.shape, axis)))
    shape = (*x.shape[:axis], *cut.sizes, *x.shape[axis + 1 :])
    return a.read(source, shape, (*x.index[:place], *index, *x.index[place + 1 :]))


def _cut_piece(cat: Pieces, cut: Cut, index: Index, depth: int) -> Node | None:
    """The cut of the one piece that it falls within, or None if it spans several."""
    last = cut.first + cut.step * (math.prod(cut.sizes) - 1)
    for start, array in cat.pieces:
        size = array.shape[cat.axis]
        if start <= cut.first and last < start + size:
            is_whole = cut.sizes == (size,)
            own = index[0] if is_whole else Variable(size)
            entry = a.as_number(array.at(_with(cat.variables, cat.axis, own)))
            if is_whole or own is None:
                return entry
            return _cut(entry, own, cut._replace(first=cut.first - start), index, depth)
    return None


def _cut_every_piece(cat: Pieces, variable: Variable, cut: Cut, index: Index, depth: int) -> Node:
    """The cut of a `cat` along another axis, which is a `cat` again."""
    others = [
        y for y in cat.variables if y is not variable and y is not cat.variables[cat.axis] and y
    ]
    kept = [*others, *(y for y in index if y)]
    parts = []
    for _, array in cat.pieces:
        own = a.fresh(array.shape[cat.axis])
        entry = _cut(array.at(_with(cat.variables, cat.axis, own)), variable, cut, index, depth)
        parts.append(a.array_of(entry, (own, *kept)))
    return _joined(parts, (cat.variables[cat.axis], *kept), 0)


def _with(index: Index, axis: int, variable: Variable | None) -> Index:
    return (*index[:axis], variable, *index[axis + 1 :])


def _choice(pushed: Node, masked: Node) -> Node:
    """Both forms. If they run along different axes, reverting would break the sums above them."""
    if set(pushed.free) != set(masked.free):
        return a.as_number(pushed)
    return Node("choice", [a.as_number(pushed), masked])


def pushed_down(x: Array, axis: int, cut: Cut, masked: Array) -> Array:
    """The cut of x along an axis. `masked` is the same as a masked sum, which is the fallback."""

    def entry(i: Index) -> Node:
        variable, end = Variable(x.shape[axis]), axis + len(cut.sizes)
        try:
            pushed = _cut(x.at((*i[:axis], variable, *i[end:])), variable, cut, i[axis:end])
        except _Blocked:
            return masked.at(i)
        return _choice(pushed, masked.at(i))

    return Array(masked.shape, entry)


def shifted(x: Array, index: Index, axis: int, first: int, step: int) -> Node:
    """As a masked sum, x's entry first + step · i along an axis, or zero if there is none."""
    wanted = a.add(a.mul(a.position(index[axis]), step), first)
    return gather(x, [axis], index, lambda j: a.compare("oeq", a.position(j[0]), wanted))


def _joined(parts: Sequence[Array], index: Index, axis: int) -> Node:
    pieces, start = [], 0
    for x in parts:
        pieces.append(Piece(start, x))
        start += x.shape[axis]
    built = functools.reduce(a.add, (shifted(x, index, axis, -start, 1) for start, x in pieces))
    return Node("cat", [built], value=Pieces(pieces, index, axis))


def concatenate(shape: Shape, parts: Sequence[Array], dim: int = 0) -> Array:
    """The sum of the parts, each shifted to its place and padded with zeros."""
    parts = [x for x in parts if 0 not in x.shape]
    if len(parts) == 1:
        return parts[0]
    return Array(shape, lambda i: _joined(parts, i, dim % len(shape)))


def _is_joined_along(x: Node, variable: Variable) -> bool:
    return x.op == "cat" and x.value.variables[x.value.axis] is variable


def _piece_starts(body: Node, variable: Variable) -> set[int]:
    """Where the pieces start of each `cat` in the body that is joined along the variable."""
    nodes = nodes_along(body, variable, lambda x, y: x.has_cat and not _is_joined_along(x, y))
    cats = [x for x, along in nodes if _is_joined_along(x, along)]
    return {piece.start for x in cats for piece in x.value.pieces}


def sum_along(variable: Variable | None, body: Node) -> Node:
    """The sum of the body, piece by piece if it runs along a `cat` that need then not be built."""
    whole = reduce("sum", variable, body)
    if variable is None or not (starts := sorted(_piece_starts(body, variable))):
        return whole
    sums = []
    for start, end in zip(starts, [*starts[1:], variable.size], strict=True):
        own = a.fresh(end - start)
        try:
            sums.append(
                reduce("sum", own, _cut(body, variable, Cut((end - start,), start), (own,)))
            )
        except _Blocked:
            return whole
    return _choice(functools.reduce(a.add, sums), whole)


def _entries(x: Node) -> int:
    return math.prod(variable.size for variable in x.free)


def _undo(choice: Node) -> None:
    choice.operands = choice.operands[1:]


def _open_choices(results: Sequence[Array]) -> list[Node]:
    nodes = nodes_in(x.body for x in results)
    return [x for x in nodes if x.op == "choice" and len(x.operands) == 2]


def undo_repeated_work(results: Sequence[Array]) -> None:
    """Reverts the pushes after which the copies of a reduction have more entries than it had."""
    while choices := _open_choices(results):
        work: dict[Node, int] = collections.Counter()
        for x in nodes_in(result.body for result in results):
            if x.op in a.REDUCTIONS:
                work[x.origin or x] += _entries(x)
        repeated = {origin for origin, entries in work.items() if entries > _entries(origin)}
        wasteful = [x for x in choices if repeated and _has_copy_of(x.operands[0], repeated)]
        if not wasteful:
            return
        for x in wasteful:
            _undo(x)


def _has_copy_of(x: Node, origins: set[Node]) -> bool:
    """Whether the push that made x has copied one of these. Earlier pushes do not count."""
    seen, waiting = {x}, [x]
    while waiting:
        x = waiting.pop()
        if x.origin in origins:
            return True
        if x.op != "choice":
            waiting += [y for y in x.operands if y not in seen]
            seen.update(x.operands)
    return False


def undo_all(results: Sequence[Array]) -> None:
    """Reverts every push, which leaves the spec with fewer inputs."""
    while choices := _open_choices(results):
        for x in choices:
            _undo(x)
