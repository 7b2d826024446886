"""Names the axes of a traced step, and lists its ops in the order of a spec."""

import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from recurc.trace import algebra as a
from recurc.trace.algebra import Array, Node, Shape, Source, Variable
from recurc.trace.tape import Line

_LETTERS = "KVNPRSUWXYZACDEF"

Axes = tuple[str, ...]
Names = dict[Variable, str]


class Op(NamedTuple):
    name: str
    #: The names of values, such as "%3".
    operands: tuple[str, ...] = ()
    #: An axis, a number or a predicate, for the ops that take one.
    attribute: Any = None


class Result(NamedTuple):
    value: str
    #: Only those of more than one entry, so `shape` may have more.
    axes: Axes
    shape: Shape


class ScanBody(NamedTuple):
    """The body of a `rec.scan`. State n is the value "%sn"."""

    sizes: dict[str, int]
    #: By the name of the value. A tensor that is used along different axes is there more than once.
    inputs: dict[str, tuple[Source, Axes]]
    ops: dict[str, tuple[Op, Line | None]]
    #: The next states, and then the outputs.
    results: list[Result]


class _Writer:
    """One pass. An axis whose name nothing decides gets a guess, which teaches nothing."""

    def __init__(
        self, preferred: dict[tuple[Source, int], str], sizes: dict[str, int], is_first_pass: bool
    ) -> None:
        #: The name that each axis of each tensor first had.
        self.preferred, self.sizes, self.is_first_pass = preferred, sizes, is_first_pass
        self.guesses: set[str] = set()
        self.states: dict[Source, Axes] = {}
        self.inputs: dict[tuple[Source, Axes], str] = {}
        self.ops: dict[str, tuple[Op, Line | None]] = {}
        self._values: dict[tuple[Op, str], str] = {}
        self._known: dict[tuple[Node, Axes], str] = {}

    def new_axis(self, size: int) -> str:
        count = len(self.sizes)
        name = _LETTERS[count] if count < len(_LETTERS) else f"F{count}"
        self.sizes[name] = size
        return name

    def _hints(self, variable: Variable, body: Node) -> list[str]:
        """The usual names of the tensors' axes that the variable runs along, a state's first."""
        of_states: list[str] = []
        of_inputs: list[str] = []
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
                waiting += [(operand, along) for operand in reversed(x.operands)]
            elif name := self.preferred.get((x.value, x.index.index(along))):
                (of_states if x.value.is_state else of_inputs).append(name)
        return of_states + of_inputs

    def choose(self, variable: Variable, body: Node | None, taken: Sequence[str]) -> str:
        """Prefers a state's name for the axis, then another tensor's, then any of its size."""
        names = self._hints(variable, body) if body else []
        if not self.is_first_pass:
            names += [name for name, size in self.sizes.items() if size == variable.size]
        if name := next((name for name in names if name not in taken), None):
            return name
        name = self.new_axis(variable.size)
        self.guesses.add(name)
        return name

    def op(self, line: Line | None, name: str, *operands: str, attribute: Any = None) -> str:
        op = Op(name, operands, attribute)
        # The text tells 0.0 from -0.0.
        value = self._values.setdefault((op, str(attribute)), f"%{len(self._values)}")
        self.ops.setdefault(value, (op, line))
        return value

    def value(self, root: Node, names: Names) -> str:
        """Writes the node and all that it needs. An unrolled step is too deep for recursion."""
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
        if x.op in a.REDUCTIONS:
            [body], [variable] = x.operands, x.index
            axis = self.choose(variable, body, [names[other] for other in x.free])
            names = names | {variable: axis}
            if x.op == "sum" and body.op == "arith.mulf":
                left = yield body.operands[0], names
                right = yield body.operands[1], names
                return self.op(x.line, "rec.contract", left, right, attribute=axis)
            return self.op(x.line, f"rec.reduce {x.op}", (yield body, names), attribute=axis)
        index = tuple(names[variable] for variable in x.index)
        if x.op == "rename":
            [inner] = x.operands
            return (yield inner, dict(zip(inner.free, index, strict=True)))
        if x.op == "tensor":
            return self._tensor(x.value, index, x.line)
        if x.op == "constant":
            if math.isnan(x.value):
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

    def _same(self, first: str, second: str, line: Line | None) -> str:
        left, right = (self.op(line, "rec.index", attribute=axis) for axis in (first, second))
        return self.op(line, "arith.cmpf", left, right, attribute="oeq")

    def _tensor(self, source: Source, axes: Axes, line: Line | None) -> str:
        if len(set(axes)) == len(axes):
            for place, name in enumerate(axes):
                if name not in self.guesses:
                    self.preferred.setdefault((source, place), name)
            if not source.is_state:
                return self.inputs.setdefault((source, axes), f"%x{len(self.inputs)}")
        own = None
        if source.is_state:
            own = self.name_state(source, [self.sizes[name] for name in axes], None)
        if axes == own:
            return f"%s{source.argument}"
        # A state has its own names, and no tensor has one twice. A masked sum renames an axis.
        wrong = [n for n, name in enumerate(axes) if (name != own[n] if own else name in axes[:n])]
        free = [n for n in wrong if own and own[n] not in axes]
        place = (free or wrong)[0]
        if own and free:
            other = own[place]
        else:
            if own:
                # Move the axis that holds a name which another one needs.
                place = axes.index(own[place])
            other = self.choose(Variable(self.sizes[axes[place]]), None, [*axes, *(own or ())])
        inner = self._tensor(source, (*axes[:place], other, *axes[place + 1 :]), line)
        mask, zero = self._same(axes[place], other, line), self.value(a.constant(0), {})
        picked = self.op(line, "arith.select", mask, inner, zero)
        return self.op(line, "rec.reduce sum", picked, attribute=other)

    def name_state(self, source: Source, sizes: Sequence[int], next_state: Array | None) -> Axes:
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
                if self.is_first_pass and not self.states:
                    self.guesses.discard(names[-1])
                if names[-1] not in self.guesses:
                    self.preferred[source, place] = names[-1]
            self.states[source] = tuple(names)
        return self.states[source]

    def result(self, x: Array, axes: Axes = ()) -> Result:
        variables = [Variable(size) for size in _sizes_above_one(x)]
        body = a.as_number(_entry_of(x, variables))
        names = list(axes)
        for variable in variables[len(names) :]:
            names.append(self.choose(variable, body, names))
        value = self.value(body, dict(zip(variables, names, strict=True)))
        return Result(value, tuple(names), x.shape)

    def write_results(self, results: Sequence[Array], states: int) -> list[Result]:
        """The widest state goes first, so that all else takes its names."""
        written = {}
        for n in sorted(range(states), key=lambda n: -len(_sizes_above_one(results[n]))):
            axes = self.name_state(Source(n, True), _sizes_above_one(results[n]), results[n])
            written[n] = self.result(results[n], axes)
        return [written[n] if n < states else self.result(x) for n, x in enumerate(results)]


def _sizes_above_one(x: Array) -> list[int]:
    return [size for size in x.shape if size > 1]


def _entry_of(x: Array, variables: Sequence[Variable]) -> Node:
    rest = iter(variables)
    return x.at([next(rest) if size > 1 else None for size in x.shape])


def name_axes(results: Sequence[Array], states: int) -> ScanBody:
    """A rehearsal learns which axes of the tensors meet, so that those can share a name."""
    first_pass = _Writer({}, {}, True)
    first_pass.write_results(results, states)
    kept = [name for name in first_pass.sizes if name in first_pass.preferred.values()]
    renamed = dict(zip(kept, _LETTERS, strict=False))
    preferred = {
        key: renamed[name] for key, name in first_pass.preferred.items() if name in renamed
    }
    writer = _Writer(preferred, {new: first_pass.sizes[old] for old, new in renamed.items()}, False)
    written = writer.write_results(results, states)
    inputs = {value: key for key, value in writer.inputs.items()}
    return ScanBody(writer.sizes, inputs, writer.ops, written)
