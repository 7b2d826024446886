"""Gives the spec one state for each piece of a state that the step cuts up and joins again.

    a, b = S.chunk(2)                                A' = c·A − s·B + k[:n] ⊗ v
    S = cat([c*a - s*b, s*a + c*b]) + outer(k, v)    B' = s·A + c·B + k[n:] ⊗ v
    return S, q @ S                                  out = q[:n] @ A' + q[n:] @ B'

On the left, each slice and `cat` is a gather on the state, which hides the structure that the
compiler needs. The spec on the right has none.

The step is rewritten from its results down, with each index variable restricted to a range of
positions. Once i is restricted to the first half, the mask of the `cat` says that it reads its
first operand at i, and nothing of the second, so the gather disappears. At the bottom, a range of
an input becomes a view, and a range of a state must be exactly one of its pieces.

The pieces are found by trial. Each state starts as one piece. Reading a part of a piece divides
that piece, and the rewrite starts again. A variable whose range spans several pieces is divided by
whatever binds it: a sum becomes several sums, an output is joined from parts, and a next state gets
smaller pieces.
"""

import collections
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from recurc.trace import algebra as a
from recurc.trace.algebra import Array, Node, Slice, Source, Variable
from recurc.trace.carried import can_join
from recurc.trace.masks import table_of
from recurc.trace.patterns import Gather, as_gather, below_renames, unwrapped
from recurc.trace.slicing import MAX_DEPTH
from recurc.trace.sums import gather, reduce
from recurc.trace.walks import nodes_along, nodes_in

#: The compiler unrolls an axis of at most this many entries, if some state is still a matrix
#: without it. A state is then not cut along it.
MAX_UNROLLED_AXIS = 8
#: The most pieces of one axis. Each is an input and an output of the spec, and a custom op takes
#: only 64 arguments.
MAX_PIECES = 16


class _Place(NamedTuple):
    """What an old variable becomes: `positions[variable]`. One position needs no variable."""

    positions: range
    variable: Variable | None


_Places = dict[Variable, _Place]


class _Blocked(Exception):
    """This part of the step cannot be written in terms of pieces."""


class _Divide(Exception):
    """The positions of a new variable must be taken apart, into those with equal labels."""

    def __init__(self, variable: Variable | None, labels: Sequence[Hashable]) -> None:
        self.variable, self.labels = variable, labels


class _Restart(Exception):
    """A state has been given smaller pieces."""


def _as_range(positions: Sequence[int]) -> range | None:
    """The positions as a range, if they ascend in equal steps."""
    step = positions[1] - positions[0] if len(positions) > 1 else 1
    if step < 1:
        return None
    found = range(positions[0], positions[-1] + 1, step)
    return found if list(found) == list(positions) else None


def _divided(positions: range, labels: Sequence[Hashable]) -> list[range]:
    groups = collections.defaultdict(list)
    for position, label in zip(positions, labels, strict=True):
        groups[label].append(position)
    parts = [part for part in map(_as_range, groups.values()) if part]
    if len(parts) < len(groups) or len(parts) > MAX_PIECES:
        raise _Blocked
    return parts


def _place(positions: range) -> _Place:
    return _Place(positions, a.fresh(len(positions)))


def _position(place: _Place) -> Node:
    scaled = a.mul(a.position(place.variable), place.positions.step)
    return a.add(scaled, place.positions.start) if place.positions.start else scaled


def _slice(axis: int, rank: int, positions: range) -> Slice:
    return Slice(axis - rank, positions.start, positions[-1] + 1, positions.step)


def _long_axes(x: Array) -> int:
    return sum(size > MAX_UNROLLED_AXIS for size in x.shape)


def _moves_along(x: Array, axis: int) -> bool:
    """Whether x is built by moving entries that depend on a state, along this axis."""
    index = tuple(map(a.fresh, x.shape))
    variable = index[axis]
    if variable is None:
        return False
    for node, along in nodes_along(x.at(index), variable):
        if not node.reads_state:
            continue
        if (found := as_gather(node)) and along in found.mask.free:
            return True
        # To place a single entry, as `stack` does, takes no sum, but only a select by position.
        if variable.size <= MAX_UNROLLED_AXIS and node.op == "arith.select":
            mask = node.operands[0]
            if along in mask.free and not mask.reads_tensor:
                return True
    return False


def _gathers_of(state: int, x: Array) -> Iterator[Node]:
    """The gathers in x whose operand depends on this state."""
    for node in nodes_in([x.body]):
        if node.reads_state and as_gather(node):
            tensors = (y.value for y in nodes_in([node]) if y.op == "tensor")
            if any(source.argument == state for source in tensors):
                yield node


class _Cutter:
    """Rewrites the results of a step, and finds the pieces of its states on the way."""

    def __init__(self, results: Sequence[Array], states: int, axes: dict[int, int]) -> None:
        #: By state, the one axis that it may be cut along, and its pieces so far.
        self.axes = axes
        self.pieces = {n: [range(results[n].shape[axis])] for n, axis in axes.items()}
        self._results, self._states = results, states
        self._known: dict[tuple[Node, tuple[range, ...]], Array | None] = {}
        #: The gathers by which a state's next value moves that state's own entries.
        self._moves = {x for n in axes for x in _gathers_of(n, results[n])}
        #: Those, and the nodes that make the next values of the states that have been cut.
        self._updates: set[Node] = set()
        #: What a gather gives where it picks nothing. Unlike the step's own zeros, it is not added.
        self._padding = a.constant(0)

    def run(self) -> tuple[list[Source], list[Array]]:
        """The states of the spec, and its results."""
        while True:
            self._known.clear()
            cut = [self._results[n].body for n, pieces in self.pieces.items() if len(pieces) > 1]
            self._updates = {x.origin or x for x in (*self._moves, *nodes_in(cut))}
            try:
                states = [x for n in range(self._states) for x in self._next_state(n)]
                outputs = [self._output(x) for x in self._results[self._states :]]
            except _Restart:
                continue
            return [source for source, _ in states], [x for _, x in states] + outputs

    def _source(self, state: int, piece: range) -> Source:
        if len(self.pieces[state]) == 1:
            return Source(state, True)
        view = _slice(self.axes[state], len(self._results[state].shape), piece)
        return Source(state, True, (view,))

    def _divide_piece(self, state: int, piece: range, labels: Sequence[Hashable]) -> _Restart:
        pieces = [x for x in self.pieces[state] if x != piece] + _divided(piece, labels)
        if len(pieces) > MAX_PIECES:
            raise _Blocked
        self.pieces[state] = sorted(pieces, key=lambda x: x.start)
        return _Restart()

    def _part(self, x: Array, places: Sequence[_Place]) -> Array:
        old = tuple(map(a.fresh, x.shape))
        by_variable = {y: place for y, place in zip(old, places, strict=True) if y}
        return a.array_of(self._at(x.at(old), by_variable, 0), tuple(y.variable for y in places))

    def _next_state(self, state: int) -> list[tuple[Source, Array]]:
        x = self._results[state]
        places = [_place(range(size)) for size in x.shape]
        if state not in self.axes:
            return [(Source(state, True), self._part(x, places))]
        found, axis = [], self.axes[state]
        for piece in self.pieces[state]:
            places[axis] = _place(piece)
            try:
                found.append((self._source(state, piece), self._part(x, places)))
            except _Divide as wish:
                if wish.variable is not places[axis].variable:
                    raise
                raise self._divide_piece(state, piece, wish.labels) from None
        return found

    def _output(self, x: Array, ranges: Sequence[range] | None = None) -> Array:
        """The entries of an output in these ranges. If need be, gathers join it from parts."""
        ranges = [*map(range, x.shape)] if ranges is None else ranges
        places = [*map(_place, ranges)]
        try:
            return self._part(x, places)
        except _Divide as wish:
            axis = [place.variable for place in places].index(wish.variable)
            parts = _divided(range(len(ranges[axis])), wish.labels)
        arrays = []
        for part in parts:
            positions = ranges[axis][part.start : part.stop : part.step]
            arrays.append(self._output(x, [*ranges[:axis], positions, *ranges[axis + 1 :]]))

        def entry(i: a.Index) -> Node:
            def spread(array: Array, part: range) -> Node:
                def is_wanted(j: a.Index) -> Node:
                    return a.compare("oeq", _position(_Place(part, j[0])), a.position(i[axis]))

                return gather(array, [axis], i, is_wanted)

            return functools.reduce(a.add, map(spread, arrays, parts)).attach_line(x.body.line)

        return Array(map(len, ranges), entry)

    def _at(self, x: Node, places: _Places, depth: int) -> Node:
        """x, with each of its variables replaced by its place."""
        x, places = below_renames(x, places)
        if depth > MAX_DEPTH:
            raise _Blocked
        # Each node is rewritten once for each set of ranges, with variables of its own. So a value
        # that is used twice stays shared.
        ranges = tuple(places[old].positions for old in x.free)
        index = tuple(places[old].variable for old in x.free)
        if not x.reads_state and ranges == tuple(range(old.size) for old in x.free):
            return a.array_of(x, x.free).at(index)
        if (x, ranges) not in self._known:
            own = dict(zip(x.free, map(_place, ranges), strict=True))
            variables = tuple(place.variable for place in own.values())
            try:
                new = self._rewritten(x, own, depth + 1)
            except _Divide as wish:
                raise _Divide(index[variables.index(wish.variable)], wish.labels) from None
            array = None if new is self._padding else a.array_of(new.attach_line(x.line), variables)
            self._known[x, ranges] = array
        array = self._known[x, ranges]
        return self._padding if array is None else array.at(index)

    def _rewritten(self, x: Node, places: _Places, depth: int) -> Node:
        if x.op == "tensor":
            return self._read(x, places)
        if x.op == "index":
            return _position(places[x.index[0]])
        if x.op == "same":
            first, second = (places[old] for old in x.index)
            if first.positions == second.positions:
                return a.same(first.variable, second.variable)
            return a.compare("oeq", _position(first), _position(second))
        if x.op in a.REDUCTIONS:
            return self._reduction(x, places, depth)
        if x.op == "arith.select" and not x.operands[0].reads_tensor:
            # An assignment to a slice selects by position, and so alike for all of one piece.
            mask = self._at(x.operands[0], places, depth)
            table = table_of(mask, mask.free)
            if table is not None and (table.all() or not table.any()):
                return self._at(x.operands[1 if table.any() else 2], places, depth)
        operands = [self._at(operand, places, depth) for operand in x.operands]
        if x.op == "arith.addf" and self._padding in operands:
            return operands[1] if operands[0] is self._padding else operands[0]
        return Node(x.op, operands, value=x.value)

    def _read(self, x: Node, places: _Places) -> Node:
        """A piece of a state, or a view of an input."""
        source, rest = x.value, iter(x.index)
        by_axis = [places[next(rest)] if size != 1 else _place(range(1)) for size in x.shape]
        cut_axis = self.axes.get(source.argument) if source.is_state else None
        for axis, (positions, _) in enumerate(by_axis):
            if axis == cut_axis:
                source = self._piece_at(source.argument, by_axis[axis])
            elif len(positions) != x.shape[axis]:
                if not source.takes_views:
                    raise _Blocked
                view = _slice(axis, len(x.shape), positions)
                source = source._replace(views=(*source.views, view))
        shape = tuple(len(place.positions) for place in by_axis)
        return a.read(source, shape, tuple(place.variable for place in by_axis))

    def _piece_at(self, state: int, place: _Place) -> Source:
        pieces = self.pieces[state]
        labels = [next(x for x in pieces if position in x) for position in place.positions]
        if len(set(labels)) > 1:
            raise _Divide(place.variable, labels)
        piece = labels[0]
        if piece != place.positions:
            # What is left of the piece must be ranges too. So a strided read divides it by the
            # remainders of the stride, and any other into what is before, within and after it.
            first, last, step = place.positions[0], place.positions[-1], place.positions.step
            sides = [(y - first) % step if step > piece.step else 0 for y in piece]
            if not any(sides):
                sides = [(y >= first) + (y > last) for y in piece]
            raise self._divide_piece(state, piece, sides)
        return self._source(state, piece)

    def _reduction(self, x: Node, places: _Places, depth: int) -> Node:
        if found := as_gather(x):
            try:
                return self._without_gather(found, places, (x.origin or x) in self._updates, depth)
            except _Blocked:
                pass  # It stays a masked sum.
        [body], [variable] = x.operands, x.index
        terms, waiting = [], [range(variable.size)]
        while waiting:
            place = _place(waiting.pop(0))
            try:
                term = self._at(body, places | {variable: place}, depth)
            except _Divide as wish:
                if wish.variable is not place.variable:
                    raise
                waiting += _divided(place.positions, wish.labels)
            else:
                terms.append(reduce(x.op, place.variable, term))
        if x.op == "sum":
            return functools.reduce(a.add, terms)
        # Entries that tie share a maximum's gradient equally. They would not if it were taken piece
        # by piece, so that is done only if it has no gradient, as in `softmax` and `any`.
        if len(terms) > 1 and unwrapped(body).op not in ("rec.detach", "arith.uitofp"):
            raise _Blocked
        op = "arith.maximumf" if x.op == "max" else "arith.minimumf"
        return functools.reduce(functools.partial(a.apply, op), terms)

    def _without_gather(self, x: Gather, places: _Places, may_divide: bool, depth: int) -> Node:
        """What a gather picks, read at those positions. They must be a range for each axis.

        Args:
            may_divide: Whether to ask for smaller ranges if they are not. Only the gathers that
                build a cut state may, so that the `cat` of a key does not cut the state it goes to.
        """
        inner = {y: _place(range(y.size)) for y in x.summed}
        mask = self._at(x.mask, places | inner, depth)
        summed = [place.variable for place in inner.values() if place.variable]
        outer = [y for y in mask.free if y not in summed]
        table = table_of(mask, [*outer, *summed])
        if table is None:
            raise _Blocked
        if not table.any():
            return self._padding
        may_divide = may_divide and x.picked.reads_state
        if len(outer) > 1:
            # The gather splits an axis, as `view(-1, 2)` does. Take the shorter axis row by row.
            shortest = min(outer, key=lambda y: y.size)
            is_possible = may_divide and shortest.size <= MAX_PIECES
            raise _Divide(shortest, range(shortest.size)) if is_possible else _Blocked
        rows = table if outer else table[None]
        counts = rows.flatten(1).sum(1).tolist()
        if max(counts) > 1:
            raise _Blocked
        if min(counts) == 0:
            raise _Divide(outer[0], counts) if may_divide else _Blocked

        picked = dict(zip(x.summed, rows.nonzero()[:, 1:].T.tolist(), strict=True))
        varying = [y for y in x.summed if len(set(picked[y])) > 1]
        if len(varying) > 1:
            # The gather merges axes, as `flatten` does. Again, take the shorter axis row by row.
            labels = picked[min(varying, key=lambda y: y.size)]
            raise _Divide(outer[0], labels) if may_divide else _Blocked
        for y, positions in picked.items():
            found = _as_range(positions if y in varying else positions[:1])
            if found is None:
                raise _Blocked
            inner[y] = _Place(found, outer[0] if y in varying else None)
        return self._at(x.picked, places | inner, depth)


def cut_states(results: Sequence[Array], states: int) -> tuple[list[Source], list[Array]] | None:
    """The states and results of a spec that carries pieces, or None if the step has no such form.

    Args:
        results: The step's next states, and then its outputs.
    """
    if any(0 in x.shape for x in results):
        return None
    moved, has_matrix = {}, any(_long_axes(x) > 1 for x in results[:states])
    for n, x in enumerate(results[:states]):
        axes = [axis for axis, size in enumerate(x.shape) if size > MAX_UNROLLED_AXIS]
        if axes and not has_matrix:
            # A stack of a few vectors, such as pairs of [V, 2], can stream only as those vectors.
            axes += [axis for axis in range(len(x.shape)) if axis not in axes]
        axis = next((axis for axis in axes if _moves_along(x, axis)), None)
        if axis is not None:
            moved[n] = axis
    if not moved:
        return None
    # A vector beside such a state, such as its normalizer or the last key, is cut to match it.
    vectors = {n: 0 for n, x in enumerate(results[:states]) if len(x.shape) == 1}
    cutter = _Cutter(results, states, vectors | moved)
    try:
        found = cutter.run()
    except (_Blocked, _Divide):
        return None
    is_cut = any(len(cutter.pieces[n]) > 1 for n in moved)
    return found if is_cut and all(map(can_join, cutter.pieces.values())) else None
