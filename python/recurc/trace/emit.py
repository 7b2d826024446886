"""Names the axes of a traced step, and writes it as a spec."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from recurc.trace import algebra as a
from recurc.trace.algebra import Array, Node, Source, Variable
from recurc.trace.tape import Line

_LETTERS = "KVNPRSUWXYZACDEF"

Names = dict[Variable, str]


class Program(NamedTuple):
    text: str
    #: By the spec's name. An argument that is used along different axes is there more than once.
    inputs: dict[str, Source]
    #: The names of the final states, and then of the outputs.
    results: list[str]


def _location(line: Line | None) -> str:
    if line is None:
        return ""
    quoted = "".join(
        chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\{x:02X}"
        for x in line.file.encode(errors="replace")
    )
    return f' loc("{quoted}":{line.number}:1)'


def _listed(*axes: str) -> str:
    return f"[{', '.join(axes)}]"


class _Writer:
    """One pass. An axis whose name nothing decides gets a guess, which teaches nothing."""

    def __init__(
        self, usual: dict[tuple[Source, int], str], sizes: dict[str, int], is_rehearsal: bool
    ) -> None:
        #: The name that each axis of each tensor first had.
        self.usual, self.sizes, self.is_rehearsal = usual, sizes, is_rehearsal
        self.guesses: set[str] = set()
        self.states: dict[Source, tuple[str, ...]] = {}
        self.inputs: dict[tuple[Source, tuple[str, ...]], str] = {}
        self.lines: list[str] = []
        self._values: dict[str, str] = {}
        self._known: dict[tuple[Node, tuple[str, ...]], str] = {}

    def new_axis(self, size: int) -> str:
        count = len(self.sizes)
        name = _LETTERS[count] if count < len(_LETTERS) else f"F{count}"
        self.sizes[name] = size
        return name

    def choose(self, variable: Variable, body: Node | None, taken: Sequence[str]) -> str:
        """Prefers a state's name for the axis, then another tensor's, then any of its size."""
        hints, seen, waiting = [], set(), [body] if body else []
        while waiting:
            x = waiting.pop()
            if x in seen or variable not in x.free:
                continue
            seen.add(x)
            waiting += reversed(x.operands)
            if x.op == "tensor" and (name := self.usual.get((x.value, x.index.index(variable)))):
                hints.append((not x.value.is_state, name))
        names = [name for _, name in sorted(hints, key=lambda hint: hint[0])]
        if not self.is_rehearsal:
            names += [name for name, size in self.sizes.items() if size == variable.size]
        if name := next((name for name in names if name not in taken), None):
            return name
        self.guesses.add(name := self.new_axis(variable.size))
        return name

    def op(self, text: str, line: Line | None) -> str:
        if text not in self._values:
            self._values[text] = f"%{len(self._values)}"
            self.lines.append(f"{self._values[text]} = {text}{_location(line)}")
        return self._values[text]

    def value(self, x: Node, names: Names) -> str:
        key = x, tuple(names[variable] for variable in x.free)
        if key not in self._known:
            self._known[key] = self._write(x, names)
        return self._known[key]

    def _write(self, x: Node, names: Names) -> str:
        index = [names[variable] for variable in x.index if variable and variable in x.free]
        if x.op == "tensor":
            return self._tensor(x.value, tuple(index), x.line)
        if x.op == "constant":
            if math.isnan(x.value):
                return self.value(a.div(0, 0), {})
            return self.op(f"rec.constant {x.value:.17e}", x.line)
        if x.op == "index":
            return self.op(f"rec.index {index[0]}", x.line)
        if x.op == "same":
            return self._same(index[0], index[1], x.line)
        if x.op in a.REDUCTIONS:
            [body], [variable] = x.operands, x.index
            assert variable
            axis = self.choose(variable, body, [names[other] for other in x.free])
            return self.op(
                f"rec.reduce {x.op} {self.value(body, names | {variable: axis})} over {axis}",
                x.line,
            )
        operands = ", ".join(self.value(operand, names) for operand in x.operands)
        if x.op == "rec.wrap":
            return self.op(f"rec.wrap {operands} by {float(x.value):.17e}", x.line)
        if x.op == "arith.cmpf":
            return self.op(f"arith.cmpf {x.value}, {operands} : f32", x.line)
        kind = (
            ""
            if x.op.startswith("rec.")
            else " : i1 to f32"
            if x.op == "arith.uitofp"
            else " : i1"
            if x.op in a.MASK_OPS
            else " : f32"
        )
        return self.op(f"{x.op} {operands}{kind}", x.line)

    def _same(self, first: str, second: str, line: Line | None) -> str:
        left, right = (self.op(f"rec.index {axis}", line) for axis in (first, second))
        return self.op(f"arith.cmpf oeq, {left}, {right} : f32", line)

    def _tensor(self, source: Source, axes: tuple[str, ...], line: Line | None) -> str:
        is_distinct = len(set(axes)) == len(axes)
        if is_distinct:
            for place, name in enumerate(axes):
                if name not in self.guesses:
                    self.usual.setdefault((source, place), name)
            if not source.is_state:
                return "%" + self.inputs.setdefault((source, axes), f"x{len(self.inputs)}")
        own = self.states.get(source) if source.is_state else None
        if source.is_state and own is None:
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
            other = self.choose(Variable(self.sizes[axes[place]]), None, [*axes, *(own or ())])
        inner = self._tensor(source, (*axes[:place], other, *axes[place + 1 :]), line)
        mask, zero = self._same(axes[place], other, line), self.value(a.constant(0), {})
        picked = self.op(f"arith.select {mask}, {inner}, {zero} : f32", line)
        return self.op(f"rec.reduce sum {picked} over {other}", line)

    def name_state(
        self, source: Source, sizes: Sequence[int], next_state: Array | None
    ) -> tuple[str, ...]:
        if source not in self.states:
            variables = [Variable(size) for size in sizes]
            body = next_state.at(_padded(variables, next_state.shape)) if next_state else None
            names: list[str] = []
            for place, variable in enumerate(variables):
                usual = self.usual.get((source, place))
                names.append(
                    usual if usual and usual not in names else self.choose(variable, body, names)
                )
                if self.is_rehearsal and not self.states:
                    self.guesses.discard(names[-1])
                if names[-1] not in self.guesses:
                    self.usual[source, place] = names[-1]
            self.states[source] = tuple(names)
        return self.states[source]

    def result(self, x: Array, axes: Sequence[str] | None) -> tuple[str, list[str]]:
        variables = [Variable(size) for size in x.shape if size != 1]
        body = a.as_number(x.at(_padded(variables, x.shape)))
        names = list(axes or ())
        for variable in variables[len(names) :]:
            names.append(self.choose(variable, body, names))
        return self.value(body, dict(zip(variables, names, strict=True))), names


def _padded(variables: Sequence[Variable], shape: Sequence[int]) -> list[Variable | None]:
    rest = iter(variables)
    return [None if size == 1 else next(rest) for size in shape]


def _write_step(
    writer: _Writer, results: Sequence[Array], states: int
) -> list[tuple[str, list[str]]]:
    """The widest state goes first, so that all else takes its names."""
    written = {}
    for index in sorted(range(states), key=lambda n: -sum(size != 1 for size in results[n].shape)):
        sizes = [size for size in results[index].shape if size != 1]
        written[index] = writer.result(
            results[index], writer.name_state(Source(index, True), sizes, results[index])
        )
    return [written[n] if n < states else writer.result(x, None) for n, x in enumerate(results)]


def emit(
    results: Sequence[Array], states: int, leading: Sequence[tuple[str, ...]], line: Line
) -> Program:
    """`leading` has the axes that each of the step's arguments has before its own."""
    rehearsal = _Writer({}, {}, True)
    _write_step(rehearsal, results, states)
    kept = [name for name in rehearsal.sizes if name in rehearsal.usual.values()]
    renamed = dict(zip(kept, _LETTERS, strict=False))
    usual = {key: renamed[name] for key, name in rehearsal.usual.items() if name in renamed}
    writer = _Writer(usual, {new: rehearsal.sizes[old] for old, new in renamed.items()}, False)
    written = _write_step(writer, results, states)

    suffixes = [""] if states == 1 else [f".{n}" for n in range(states)]
    inputs = {f"state{suffix}": Source(n, True) for n, suffix in enumerate(suffixes)}
    text = [
        f'%h{n} = rec.input "state{suffix}" {_listed("B", "H", *written[n][1])}'
        for n, suffix in enumerate(suffixes)
    ]
    for (source, axes), name in writer.inputs.items():
        inputs[name] = source
        text.append(f'%{name} = rec.input "{name}" {_listed(*leading[source.argument], *axes)}')
    # It gives the outputs their type and their length, even if the step does not read it.
    first = next(n for n, axes in enumerate(leading) if "T" in axes)
    like = next((name for name, x in inputs.items() if x.argument == first), "tokens")
    if like == "tokens":
        inputs[like] = Source(first, False, (lambda x: x.new_empty(x.shape[:3]),))
        text.append(f'%tokens = rec.input "tokens" {_listed(*leading[first])}')

    carried = ", ".join(f"%s{n} : {_listed(*written[n][1])} = %h{n}" for n in range(states))
    text.append(f"{', '.join(f'%r{n}' for n in range(len(written)))} = rec.scan ({carried}) {{")
    text += [f"  {x}" for x in writer.lines]
    text += [
        f"  rec.yield {', '.join(value for value, _ in written)}{_location(line)}",
        f"}}{_location(line)}",
    ]
    names = [f"final_state{suffix}" for suffix in suffixes] + [
        f"out{n}" for n in range(len(written) - states)
    ]
    for n, (name, (_, own)) in enumerate(zip(names, written, strict=True)):
        dims = _listed("B", "H", *own) if n < states else _listed("B", "T", "H", *own)
        model = name.removeprefix("final_") if n < states else like
        text.append(f'rec.output "{name}" {dims} = %r{n} like "{model}"{_location(line)}')
    features = ", ".join(f"{name} = {size}" for name, size in writer.sizes.items())
    body = "".join(f"  {x}\n" for x in text)
    return Program(
        f"rec.func @step heads(H = 1) features({features}) {{\n{body}}}{_location(line)}\n",
        inputs,
        names,
    )
