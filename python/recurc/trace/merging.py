"""Merges the axes of a state that the step treats alike, so that the compiler sees a matrix.

    S[i, j, v] += k1[i] · k2[j] · x[v]             S[m, v] += k[m] · x[v]
    out[v] = Σ_i q1[i] Σ_j q2[j] S[i, j, v]        out[v] = Σ_m q[m] S[m, v]

On the right, m = i · n + j, and k and q are the flattened outer products of the two vectors, which
the kernel makes with a gather. A decay along i alone is flattened in the same way, by repeating it.

Axes can be merged if they are neighbours, if every sum over one of them is a sum over all, and if
nothing that reads a state runs along only some of them. The first axes of the state are merged into
its rows and the rest into its columns, and each place of that border is tried in turn.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from recurc.trace import algebra as a
from recurc.trace.algebra import Array, Node, Reshape, Shape, Source, Variable
from recurc.trace.masks import table_of
from recurc.trace.patterns import as_gather, below_renames, unwrapped
from recurc.trace.slicing import MAX_DEPTH
from recurc.trace.sums import MAX_TERMS, reduce
from recurc.trace.walks import nodes_along, nodes_in


class _Member(NamedTuple):
    """What an old variable becomes: one of the axes that a new variable runs along together."""

    variable: Variable
    #: The sizes of those axes, and which of them this is. An axis that is not merged is alone.
    sizes: Shape
    place: int


_Members = dict[Variable, _Member]
#: The sizes of a tensor's axes above 1, in the groups that are merged.
_Groups = tuple[Shape, ...]


class _Blocked(Exception):
    """The step treats the axes of a group differently."""


def _members(old: Sequence[Variable], new: Variable | None = None) -> _Members:
    """Merges these variables into one."""
    sizes = tuple(x.size for x in old)
    new = new or Variable(math.prod(sizes))
    return {x: _Member(new, sizes, place) for place, x in enumerate(old)}


def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size > 1)


def _whole_groups(members: Sequence[_Member]) -> list[_Member] | None:
    """The first member of each group, if the members are whole groups, each in its order."""
    firsts = [x for x in members if x.place == 0]
    whole = [x._replace(place=place) for x in firsts for place in range(len(x.sizes))]
    return firsts if whole == list(members) else None


class _Merger:
    """Rewrites the results of a step for one choice of groups."""

    def __init__(self, groups: dict[Source, _Groups]) -> None:
        #: By state, for those that have merged axes.
        self.groups = groups
        #: Whether a sum runs over a state. If none does, the step is diagonal, and needs no matrix.
        self.has_contraction = False
        self._known: dict[tuple[Node, tuple[tuple[int, Shape, int], ...]], Array] = {}

    def source(self, state: Source, rank: int) -> Source:
        if state not in self.groups:
            return state
        view = Reshape(rank, tuple(map(math.prod, self.groups[state])))
        return state._replace(views=(*state.views, view))

    def result(self, x: Array, groups: _Groups) -> Array:
        index = tuple(map(a.fresh, x.shape))
        old = [y for y in index if y]
        members: _Members = {}
        for sizes in groups:
            members |= _members(old[: len(sizes)])
            old = old[len(sizes) :]
        new = tuple(dict.fromkeys(y.variable for y in members.values()))
        body = self._at(x.at(index), members, 0)
        if all(len(sizes) == 1 for sizes in groups):
            return a.array_of(body, tuple(members[y].variable if y else None for y in index))
        return a.array_of(body, new)

    def output(self, x: Array) -> Array:
        """An output along merged axes is flat in the spec, and the host views it in its shape."""
        sizes = _long_axes(x.shape)
        merged = {group for groups in self.groups.values() for group in groups if len(group) > 1}
        try:
            return self.result(x, tuple((size,) for size in sizes))
        except _Blocked:
            if sizes not in merged:
                raise
        return self.result(x, (sizes,))

    def _reads_merged(self, x: Node) -> bool:
        """Whether x depends on a state that has merged axes."""
        tensors = (y for y in nodes_in([x]) if y.op == "tensor")
        return x.reads_state and any(y.value in self.groups for y in tensors)

    def _factors(self, x: Node) -> list[Node]:
        """The factors of a product. Only those with a merged state are taken apart further."""
        factors: list[Node] = []
        waiting = [x]
        while waiting:
            x = waiting.pop()
            if (
                unwrapped(x).op == "arith.mulf"
                and self._reads_merged(x)
                and len(factors) < MAX_TERMS
            ):
                waiting += reversed(unwrapped(x).operands)
            else:
                factors.append(x)
        return factors

    def _at(self, x: Node, members: _Members, depth: int) -> Node:
        """x, with each of its variables replaced by what it becomes."""
        x, members = below_renames(x, members)
        if depth > MAX_DEPTH:
            raise _Blocked
        used = [members[old] for old in x.free]
        if all(len(y.sizes) == 1 for y in used) and not self._reads_merged(x):
            return a.array_of(x, x.free).at([y.variable for y in used])
        # Each node is rewritten once for each pattern of groups, with variables of its own. So a
        # value that is used twice stays shared.
        index = list(dict.fromkeys(y.variable for y in used))
        key = x, tuple((index.index(y.variable), y.sizes, y.place) for y in used)
        if key not in self._known:
            variables = tuple(Variable(y.size) for y in index)
            own = {
                old: y._replace(variable=variables[index.index(y.variable)])
                for old, y in zip(x.free, used, strict=True)
            }
            new = self._rewritten(x, own, depth + 1).attach_line(x.line)
            self._known[key] = a.array_of(new, variables)
        return self._known[key].at(index)

    def _rewritten(self, x: Node, members: _Members, depth: int) -> Node:
        if x.op == "tensor" and (read := self._read(x, members)):
            return read
        if x.op == "sum" and (found := self._without_reshape(x, members, depth)):
            return found
        if len({y.variable for y in members.values()}) == 1 and not self._reads_merged(x):
            return self._flattened(x, members)
        if x.op == "sum" and self._merged_axis(x.operands[0], x.index[0]):
            return self._contraction(x, members, depth)
        if x.op in a.REDUCTIONS:
            self.has_contraction |= self._reads_merged(x)
            inner = _members(x.index)
            body = self._at(x.operands[0], members | inner, depth)
            return reduce(x.op, inner[x.index[0]].variable, body)
        if not x.operands:
            raise _Blocked
        return Node(x.op, [self._at(y, members, depth) for y in x.operands], value=x.value)

    def _read(self, x: Node, members: _Members) -> Node | None:
        """A state or an input along merged axes, if the host can give it that shape."""
        firsts = _whole_groups([members[old] for old in x.index])
        if firsts is None:
            return None
        source, groups = x.value, tuple(y.sizes for y in firsts)
        index = tuple(y.variable for y in firsts)
        shape = tuple(y.size for y in index)
        if not source.is_state:
            views = (*source.views, Reshape(len(x.shape), shape))
            return (
                a.read(source._replace(views=views), shape, index) if source.takes_views else None
            )
        if groups != self.groups.get(source):
            return None
        return a.read(self.source(source, len(x.shape)), shape, index)

    @staticmethod
    def _flattened(x: Node, members: _Members) -> Node:
        """A value that runs along one group only, or along some of its axes, as a gather."""
        variable, sizes, _ = next(iter(members.values()))
        along = tuple(map(Variable, sizes))
        entry = a.rename(x, {old: along[y.place] for old, y in members.items()})
        is_wanted = a.compare("oeq", a.flat_position(along), a.position(variable))
        picked = a.select(is_wanted, entry, 0)
        for y in along:
            picked = reduce("sum", y, picked)
        return a.as_mask(picked) if x.is_mask else picked

    def _without_reshape(self, x: Node, members: _Members, depth: int) -> Node | None:
        """If x is a gather that merges or splits a group's axes, what it picks."""
        gather = as_gather(x)
        if gather is None:
            return None
        outer = [y for y in gather.mask.free if y not in gather.summed]
        outer.sort(key=lambda y: members[y].place)
        firsts = _whole_groups([members[y] for y in outer])
        if firsts is None or len(firsts) != 1:
            return None
        # A gather sums over its axes from the first to the last, so the last is outermost.
        summed, variable = gather.summed[::-1], firsts[0].variable
        is_merge = len(summed) > 1 and self._reads_merged(gather.picked)
        if not (is_merge or len(outer) > 1) or math.prod(y.size for y in summed) != variable.size:
            return None
        table = table_of(gather.mask, [*outer, *summed])
        identity = torch.eye(variable.size, dtype=torch.bool)
        if table is None or not torch.equal(table.reshape(identity.shape), identity):
            return None
        return self._at(gather.picked, members | _members(summed, variable), depth)

    def _merged_axis(self, body: Node, variable: Variable) -> tuple[Shape, int] | None:
        """If the variable runs along a merged axis of a state, its group and its place there."""
        for x, along in nodes_along(body, variable):
            if x.op == "tensor" and x.value in self.groups:
                axes = [(y, place) for y in self.groups[x.value] for place in range(len(y))]
                sizes, place = axes[x.index.index(along)]
                if len(sizes) > 1:
                    return sizes, place
        return None

    def _contraction(self, x: Node, members: _Members, depth: int) -> Node:
        """Joins the nested sums over a group: Σ_i p_i Σ_j q_j S_ij = Σ_ij (p_i q_j) S_ij."""
        weights: list[Node] = []
        summed: dict[int, Variable] = {}
        sizes: Shape = ()
        while not summed or len(summed) < len(sizes):
            x = unwrapped(x)
            found = self._merged_axis(x.operands[0], x.index[0]) if x.op == "sum" else None
            if found is None or found[1] in summed or sizes not in ((), found[0]):
                raise _Blocked
            sizes, summed[found[1]] = found[0], x.index[0]
            factors = self._factors(x.operands[0])
            weights += [y for y in factors if not self._reads_merged(y)]
            x = a.mul(*(y for y in factors if self._reads_merged(y)))
        self.has_contraction = True
        group = _members([summed[place] for place in range(len(sizes))])
        parts = [a.mul(*weights), x] if weights else [x]
        body = a.mul(*(self._at(y, members | group, depth) for y in parts))
        return reduce("sum", group[summed[0]].variable, body)


def _choices(states: Sequence[Source], shapes: Sequence[Shape]) -> list[dict[Source, _Groups]]:
    """The ways to make a matrix of the first state that has more axes, and of those like it."""
    # A piece of a state is left alone. Its reshape could be a copy, which would not update a pool.
    pairs = [(x, shape) for x, shape in zip(states, shapes, strict=True) if not x.views]
    sizes = next((shape for _, shape in pairs if len(shape) > 2), ())
    choices = []
    for border in range(1, len(sizes)):
        rows, columns = sizes[:border], sizes[border:]
        matrices: dict[Source, _Groups] = {x: (rows, columns) for x, y in pairs if y == sizes}
        # A state along one group alone, such as a normalizer, becomes a vector if it can.
        vectors = {x: (y,) for x, y in pairs if y in (rows, columns) and len(y) > 1}
        choices += [matrices | vectors, matrices] if vectors else [matrices]
    return choices


def merge_axes(
    results: Sequence[Array], states: Sequence[Source]
) -> tuple[list[Source], list[Array]] | None:
    """The states and results of a spec with merged axes, or None if the step has no such form.

    Args:
        results: The next values of the `states`, and then the step's outputs.
    """
    if any(0 in x.shape for x in results):
        return None
    next_states, outputs = results[: len(states)], results[len(states) :]
    for groups in _choices(states, [_long_axes(x.shape) for x in next_states]):
        merger = _Merger(groups)
        sources, merged = [], []
        try:
            for state, x in zip(states, next_states, strict=True):
                unmerged = tuple((size,) for size in _long_axes(x.shape))
                sources.append(merger.source(state, len(x.shape)))
                merged.append(merger.result(x, groups.get(state, unmerged)))
            merged += map(merger.output, outputs)
        except _Blocked:
            continue
        if merger.has_contraction:
            return sources, merged
    return None
