"""Names the axes of a step in index notation, and flattens it into the body of a `rec.scan`.

In a spec, values broadcast and reduce by axis name, so each index variable needs a name. The choice
matters. An input that is read under two sets of names must be passed twice. A state has fixed
names, so reading it under others costs a masked sum. Axes that meet in the step should therefore
share a name, while two axes of one value never may.

`name_axes` makes two passes with `_Writer`. The first learns a preferred name for each axis of each
tensor, starting from the state with the most axes. The second writes the ops with those names.

A value that is needed under two sets of names is computed twice. Take S' = S − kᵀg and
out = tril(q kᵀ) g, where g[N, V] is computed from S. If the output's rows are named N too, its sum
needs g[P, V]. If they are named P, both results use g[N, V]. So the second pass is repeated with
other names for the outputs' axes, and the one with the least such work is kept.
"""

import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from recurc.trace import algebra as a
from recurc.trace.algebra import Array, Node, Shape, Source, Variable
from recurc.trace.patterns import as_gather
from recurc.trace.tape import Line

#: Axis names, in the order in which they are used. B, T and H are the leading axes.
_LETTERS = "KVNPRSUWXYZACDEF"

Axes = tuple[str, ...]
Names = dict[Variable, str]


class Op(NamedTuple):
    """One op of the scan's body."""

    name: str
    #: The names of values, such as "%3".
    operands: tuple[str, ...] = ()
    #: An axis, a number or a predicate, for the ops that take one.
    attribute: Any = None


class Result(NamedTuple):
    """A next state or an output."""

    value: str
    #: The names of the axes whose size is above 1. `shape` has the others too.
    axes: Axes
    shape: Shape


class ScanBody(NamedTuple):
    """The body of a `rec.scan`. The states are the values "%s0", "%s1" and so on."""

    #: The size of each named feature axis.
    sizes: dict[str, int]
    #: What each state is a view of. See `carried`.
    states: list[Source]
    #: By the name of the value. A tensor that is read under different axis names is listed again.
    inputs: dict[str, tuple[Source, Axes]]
    #: By the name of the value that each defines, in program order.
    ops: dict[str, tuple[Op, Line | None]]
    #: The next states, and then the outputs.
    results: list[Result]


class _Hints(NamedTuple):
    """The preferred names of the axes that a variable indexes, from the most costly to rename."""

    #: Those of states with several axes, and of states with one.
    of_matrices: list[str]
    of_vectors: list[str]
    of_inputs: list[str]


class _Writer:
    """One pass over the step, which chooses axis names and writes the ops."""

    def __init__(
        self,
        carried: Sequence[Source],
        preferred: dict[tuple[Source, int], str],
        sizes: dict[str, int],
        is_first_pass: bool,
        avoided: frozenset[str] = frozenset(),
    ) -> None:
        self.carried = carried
        #: The names that no axis of an output may take.
        self.avoided = avoided
        #: By tensor and axis position, the preferred name: the first that the axis was read under.
        self.preferred, self.sizes, self.is_first_pass = preferred, sizes, is_first_pass
        #: Names that were made up because nothing suggested one. They never become preferred, so
        #: that a later use can still tie the axis to one of a state's.
        self.guesses: set[str] = set()
        self.states: dict[Source, Axes] = {}
        #: How many values have been given other names by a masked sum.
        self.renames = 0
        self.inputs: dict[tuple[Source, Axes], str] = {}
        #: The axes along which a gather picks from the node that is being written.
        self._gathered: frozenset[str] = frozenset()
        self.ops: dict[str, tuple[Op, Line | None]] = {}
        #: The value that each distinct op defines, so that equal ops are written once.
        self._values: dict[tuple[Op, str], str] = {}
        #: The value of each node that has been written, by the names of its free variables.
        self._known: dict[tuple[Node, Axes], str] = {}

    def new_axis(self, size: int) -> str:
        count = len(self.sizes)
        name = _LETTERS[count] if count < len(_LETTERS) else f"F{count}"
        self.sizes[name] = size
        return name

    def _hints(self, variable: Variable, body: Node) -> _Hints:
        hints = _Hints([], [], [])
        seen, waiting = set(), [(body, variable)]
        while waiting:
            x, along = waiting.pop()
            if (x, along) in seen or along not in x.free:
                continue
            seen.add((x, along))
            if x.op == "rename":
                [inner] = x.operands
                pairs = zip(inner.free, x.index, strict=True)
                waiting += [(inner, old) for old, new in pairs if new is along]
            elif x.op != "tensor":
                waiting += [(operand, along) for operand in reversed(x.used_operands)]
            elif name := self.preferred.get((x.value, x.index.index(along))):
                if not x.value.is_state:
                    hints.of_inputs.append(name)
                else:
                    (hints.of_matrices if len(x.index) > 1 else hints.of_vectors).append(name)
        return hints

    def choose(self, variable: Variable, body: Node | None, taken: Sequence[str]) -> str:
        """Chooses a name for a variable of `body`, avoiding those in `taken`.

        The best is that of a state's axis that the variable indexes, and then that of another
        tensor's. In the second pass, any existing axis of the same size comes next. Otherwise a new
        axis is made.
        """
        names = [name for kind in self._hints(variable, body) for name in kind] if body else []
        if not self.is_first_pass:
            names += [name for name, size in self.sizes.items() if size == variable.size]
        if name := next((name for name in names if name not in taken), None):
            return name
        name = self.new_axis(variable.size)
        self.guesses.add(name)
        return name

    def op(self, line: Line | None, name: str, *operands: str, attribute: Any = None) -> str:
        """Appends an op, unless an equal one exists, and returns the name of its value."""
        op = Op(name, operands, attribute)
        # The key includes the attribute as text, because 0.0 and -0.0 are equal as numbers.
        value = self._values.setdefault((op, str(attribute)), f"%{len(self._values)}")
        self.ops.setdefault(value, (op, line))
        return value

    def value(self, root: Node, names: Names) -> str:
        """Writes a node and everything that it needs, and returns the name of its value.

        An unrolled step can be deeper than Python's recursion limit. So `_write` is a generator
        that yields where it would call itself, and this loop keeps the stack.
        """
        stack, answer = [self._write_once(root, names)], None
        while stack:
            try:
                needed = stack[-1].send(answer)
            except StopIteration as finished:
                stack.pop()
                answer = finished.value
            else:
                stack.append(self._write_once(*needed))
                answer = None
        assert answer is not None
        return answer

    def _write_once(self, x: Node, names: Names) -> Generator[tuple[Node, Names], Any, str]:
        key = x, tuple(names[variable] for variable in x.free)
        if key not in self._known:
            self._known[key] = yield from self._write(x, names)
        return self._known[key]

    def _write(self, x: Node, names: Names) -> Generator[tuple[Node, Names], Any, str]:
        """Yields each operand that it needs, and is sent the name of that operand's value."""
        if x.op in a.WRAPPERS:
            return (yield x.operands[0], names)
        if x.op in a.REDUCTIONS and x.reads_state and len(x.free) == 1:
            # A vector that is read from a matrix state may be wanted under another name, as the
            # first product is in G @ (G @ p). Rename that vector, rather than transpose the matrix.
            [free] = x.free
            own = self._hints(free, x).of_matrices
            if own and names[free] not in own:
                vector = yield x, {free: own[0]}
                return self._renamed(vector, own[0], names[free], x.line)
        if x.op in a.REDUCTIONS:
            [body], [variable] = x.operands, x.index
            axis = self.choose(variable, body, [names[other] for other in x.free])
            outer = self._gathered
            self._gathered = outer | {axis} if as_gather(x) else outer - {axis}
            value = yield from self._reduce(x, axis, names | {variable: axis})
            self._gathered = outer
            return value
        index = tuple(names[variable] for variable in x.index)
        if x.op == "rename":
            [inner] = x.operands
            return (yield inner, dict(zip(inner.free, index, strict=True)))
        if x.op == "tensor":
            return self._tensor(x.value, index, x.line)
        if x.op == "constant":
            if math.isnan(x.value):
                # A NaN has no decimal literal, so it is written as 0 / 0.
                return (yield a.div(0, 0), {})
            return self.op(x.line, "rec.constant", attribute=x.value)
        if x.op == "index":
            return self.op(x.line, "rec.index", attribute=index[0])
        if x.op == "same":
            return self._same(index[0], index[1], x.line)
        operands = []
        for operand in x.operands:
            operands.append((yield operand, names))
        return self.op(x.line, x.op, *operands, attribute=x.value)

    def _reduce(self, x: Node, axis: str, names: Names) -> Generator[tuple[Node, Names], Any, str]:
        [body] = x.operands
        if x.op == "sum" and body.op == "arith.mulf":
            left = yield body.operands[0], names
            right = yield body.operands[1], names
            return self.op(x.line, "rec.contract", left, right, attribute=axis)
        return self.op(x.line, f"rec.reduce {x.op}", (yield body, names), attribute=axis)

    def _same(self, first: str, second: str, line: Line | None) -> str:
        left, right = (self.op(line, "rec.index", attribute=axis) for axis in (first, second))
        return self.op(line, "arith.cmpf", left, right, attribute="oeq")

    def _tensor(self, source: Source, axes: Axes, line: Line | None) -> str:
        """The value of a state or an input, read under these axis names."""
        if len(set(axes)) == len(axes):
            for place, name in enumerate(axes):
                if name not in self.guesses:
                    self.preferred.setdefault((source, place), name)
            if not source.is_state:
                return self._input(source, axes, line)
        own = None
        if source.is_state:
            own = self.name_state(source, [self.sizes[name] for name in axes], None)
        if axes == own:
            return f"%s{self.carried.index(source)}"
        # These names cannot be declared: a state's names are fixed, and no tensor may have a name
        # twice, as reading its diagonal would need. So read the tensor with one axis under another
        # name, and rename that. The recursion fixes any further axes.
        wrong = [n for n, name in enumerate(axes) if (name != own[n] if own else name in axes[:n])]
        free = [n for n in wrong if own and own[n] not in axes]
        place = (free or wrong)[0]
        if own and free:
            other = own[place]
        else:
            if own:
                # The names are permuted, as in a transpose. First move the axis that holds the
                # wanted name to a temporary one.
                place = axes.index(own[place])
            other = self.choose(Variable(self.sizes[axes[place]]), None, [*axes, *(own or ())])
        inner = self._tensor(source, (*axes[:place], other, *axes[place + 1 :]), line)
        return self._renamed(inner, other, axes[place], line)

    def _input(self, source: Source, axes: Axes, line: Line | None) -> str:
        """The value of an input, read under these axis names.

        An input is usually passed once for each set of names, and autograd adds the gradients of
        those copies. A vector that a gather picks from anyway, as x in outer(x, x).flatten(), is
        passed once and renamed: that only changes which entry the gather picks.
        """
        earlier = [names for other, names in self.inputs if other == source]
        if earlier and axes not in earlier and len(axes) == 1 and axes[0] in self._gathered:
            return self._renamed(self.inputs[source, earlier[0]], earlier[0][0], axes[0], line)
        return self.inputs.setdefault((source, axes), f"%x{len(self.inputs)}")

    def _renamed(self, value: str, old: str, new: str, line: Line | None) -> str:
        """Gives an axis of a value another name, by x[A] = Σ_B (A == B ? x[B] : 0)."""
        self.renames += 1
        mask, zero = self._same(new, old, line), self.value(a.constant(0), {})
        picked = self.op(line, "arith.select", mask, value, zero)
        return self.op(line, "rec.reduce sum", picked, attribute=old)

    def name_state(self, source: Source, sizes: Sequence[int], next_state: Array | None) -> Axes:
        """Fixes the axis names of a state on first use. `next_state`, if given, supplies hints."""
        if source not in self.states:
            variables = [Variable(size) for size in sizes]
            body = _entry_of(next_state, variables) if next_state else None
            names: list[str] = []
            for place, variable in enumerate(variables):
                preferred = self.preferred.get((source, place))
                if preferred and preferred not in names:
                    names.append(preferred)
                else:
                    names.append(self.choose(variable, body, names))
                # The first state's names are made up too, but all other names are to follow them.
                if self.is_first_pass and not self.states:
                    self.guesses.discard(names[-1])
                if names[-1] not in self.guesses:
                    self.preferred[source, place] = names[-1]
            self.states[source] = tuple(names)
        return self.states[source]

    def result(self, x: Array, axes: Axes = ()) -> Result:
        """Writes one result. A next state passes its `axes`, while an output's are chosen here."""
        variables = [Variable(size) for size in _sizes_above_one(x)]
        body = a.as_number(_entry_of(x, variables))
        names = list(axes)
        for variable in variables[len(names) :]:
            names.append(self.choose(variable, body, [*names, *self.avoided]))
        value = self.value(body, dict(zip(variables, names, strict=True)))
        return Result(value, tuple(names), x.shape)

    def write_results(self, results: Sequence[Array]) -> list[Result]:
        """Writes all results. The state with the most axes is first, so the rest take its names."""
        written, states = {}, len(self.carried)
        for n in sorted(range(states), key=lambda n: -len(_sizes_above_one(results[n]))):
            axes = self.name_state(self.carried[n], _sizes_above_one(results[n]), results[n])
            written[n] = self.result(results[n], axes)
        return [written[n] if n < states else self.result(x) for n, x in enumerate(results)]

    def repeated_work(self) -> int:
        """The elements that are computed from a state under more than one set of names."""
        seen, work = set(), 0
        for x, _ in self._known:
            if x.reads_state and x in seen:
                work += math.prod(variable.size for variable in x.free)
            seen.add(x)
        return work


def _sizes_above_one(x: Array) -> list[int]:
    return [size for size in x.shape if size > 1]


def _entry_of(x: Array, variables: Sequence[Variable]) -> Node:
    """The entry of x, given a variable for each of its axes whose size is above 1."""
    rest = iter(variables)
    return x.at([next(rest) if size > 1 else None for size in x.shape])


def name_axes(results: Sequence[Array], states: Sequence[Source]) -> ScanBody:
    """Builds the scan's body from the next values of the `states`, followed by the outputs."""
    first_pass = _Writer(states, {}, {}, True)
    first_pass.write_results(results)
    # Keep only the names that some tensor prefers, and reassign them from the first letter on.
    kept = [name for name in first_pass.sizes if name in first_pass.preferred.values()]
    renamed = dict(zip(kept, _LETTERS, strict=False))
    preferred = {
        key: renamed[name] for key, name in first_pass.preferred.items() if name in renamed
    }
    sizes = {new: first_pass.sizes[old] for old, new in renamed.items()}

    def second_pass(avoided: frozenset[str]) -> tuple[_Writer, list[Result]]:
        writer = _Writer(states, dict(preferred), dict(sizes), False, avoided)
        return writer, writer.write_results(results)

    writer, written = second_pass(frozenset())
    for name in sorted({name for x in written[len(states) :] for name in x.axes}):
        if writer.repeated_work() == 0:
            break
        other, its_results = second_pass(writer.avoided | {name})
        # A new axis, or a state that is read under other names, costs more than any such work.
        is_as_plain = len(other.sizes) <= len(writer.sizes) and other.renames <= writer.renames
        if is_as_plain and other.repeated_work() < writer.repeated_work():
            writer, written = other, its_results
    inputs = {value: key for key, value in writer.inputs.items()}
    return ScanBody(writer.sizes, list(states), inputs, writer.ops, written)
