"""Prints a traced step as the MLIR text of a spec, and chooses the names of its tensors."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from recurc.trace.algebra import MASK_OPS, Source
from recurc.trace.axes import Axes, Op, ScanBody
from recurc.trace.tape import Line

#: Names that an input may not take: the keywords of `Operator`'s methods, and the spec's own
#: states.
_RESERVED = {
    "state",
    "final_state",
    "cu_seqlens",
    "slots",
    "parallel",
    "self",
    "target",
    "backward",
}


class Program(NamedTuple):
    """The text of a spec, and how its tensors map to those of the step."""

    text: str
    #: The source of each input, by its name in the spec. None marks `Arguments.placeholder`.
    inputs: dict[str, Source | None]
    #: What each of the spec's states is a view of. See `carried`.
    states: list[Source]
    #: The names of the final states, and then of the outputs.
    results: list[str]


def _quoted(text: str) -> str:
    escaped = "".join(
        chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\{x:02X}"
        for x in text.encode(errors="replace")
    )
    return f'"{escaped}"'


def _location(line: Line | None) -> str:
    """An MLIR location, so that the compiler's errors and remarks point at the user's line."""
    if line is None:
        return ""
    place = f"{_quoted(line.file)}:{line.number}:1"
    return f" loc({_quoted(line.call)}({place}))" if line.call else f" loc({place})"


def _listed(*axes: str) -> str:
    return f"[{', '.join(axes)}]"


def _text_of(op: Op) -> str:
    operands = ", ".join(op.operands)
    if op.name == "rec.constant":
        return f"{op.name} {op.attribute:.17e}"
    if op.name == "rec.index":
        return f"{op.name} {op.attribute}"
    if op.name == "rec.wrap":
        return f"{op.name} {operands} by {op.attribute:.17e}"
    if op.name == "rec.contract" or op.name.startswith("rec.reduce"):
        return f"{op.name} {operands} over {op.attribute}"
    if op.name.startswith("rec."):
        return f"{op.name} {operands}"
    if op.name == "arith.cmpf":
        return f"{op.name} {op.attribute}, {operands} : f32"
    if op.name == "arith.uitofp":
        return f"{op.name} {operands} : i1 to f32"
    return f"{op.name} {operands} : {'i1' if op.name in MASK_OPS else 'f32'}"


def _take_name(name: str, taken: set[str], allows_bare: bool) -> str:
    """Returns a name that is not in `taken`, and adds it there.

    That is `name` itself if it is free and `allows_bare` is set, and otherwise `name` with a
    number.
    """
    chosen = name
    if not allows_bare or name in taken:
        numbered = (f"{name}_{n}" for n in itertools.count())
        chosen = next(x for x in numbered if x not in taken)
    taken.add(chosen)
    return chosen


def _legal_names(wanted: Sequence[str], taken: set[str]) -> list[str]:
    """Distinct names that a spec accepts, keeping the wanted ones where possible."""
    is_legal = [x.isascii() and x.isidentifier() and not x.startswith("grad_") for x in wanted]
    # Names that can stay as they are go first, so that a generated name never displaces one.
    order = sorted(range(len(wanted)), key=lambda n: not is_legal[n] or wanted[n] in taken)
    names = {
        n: _take_name(wanted[n] if is_legal[n] else "input", taken, is_legal[n]) for n in order
    }
    return [names[n] for n in range(len(wanted))]


def emit(
    body: ScanBody,
    names: Sequence[str],
    leading: Sequence[Axes],
    complex_results: Sequence[int],
    line: Line,
) -> Program:
    """Wraps the scan's body in a `rec.func` that declares its inputs and outputs.

    Args:
        names: The step's own name for each argument after the states.
        leading: For each argument, the batch, time and head axes before those that the step sees.
        complex_results: The numbers of the step's results that are parts of complex tensors.
        line: Where the step is defined.
    """
    # The spec has more states than the step if it carries one in pieces.
    states, states_of_step = len(body.states), body.states[-1].argument + 1
    suffixes = [""] if states == 1 else [f".{n}" for n in range(states)]
    outputs = [f"out{n}" for n in range(len(body.results) - states)]
    taken = {*_RESERVED, *outputs}
    names = [""] * states_of_step + _legal_names(names, taken)

    inputs: dict[str, Source | None] = {}
    text = []
    for n, (suffix, source) in enumerate(zip(suffixes, body.states, strict=True)):
        inputs[f"state{suffix}"] = source
        whole = "state" if states_of_step == 1 else f"state[{source.argument}]"
        note = f"  // {whole}{''.join(map(str, source.views))}" if source.views else ""
        shape = _listed("B", "H", *body.results[n].axes)
        text.append(f'%h{n} = rec.input "state{suffix}" {shape}{_location(line)}{note}')
    for value, (source, axes) in body.inputs.items():
        name, note = names[source.argument], ""
        if source.views or name in inputs:
            note = f"  // {name}{''.join(map(str, source.views))}"
            name = _take_name(name, taken, False)
        inputs[name] = source
        shape = _listed(*leading[source.argument], *axes)
        text.append(f'{value} = rec.input "{name}" {shape}{_location(line)}{note}')
    # The first input gives the outputs their type and length, even if the step does not read it.
    first = next(n for n, axes in enumerate(leading) if "T" in axes)
    like = next((name for name, x in inputs.items() if x and x.argument == first), None)
    if like is None:
        like = _take_name("tokens", taken, True)
        inputs[like] = None
        text.append(f'%tokens = rec.input "{like}" {_listed(*leading[first])}{_location(line)}')

    carried = [f"%s{n} : {_listed(*body.results[n].axes)} = %h{n}" for n in range(states)]
    yielded = [f"%r{n}" for n in range(len(body.results))]
    text.append(f"{', '.join(yielded)} = rec.scan ({', '.join(carried)}) {{")
    text += [f"  {x} = {_text_of(op)}{_location(place)}" for x, (op, place) in body.ops.items()]
    text.append(f"  rec.yield {', '.join(x.value for x in body.results)}{_location(line)}")
    text.append(f"}}{_location(line)}")

    results = [f"final_state{suffix}" for suffix in suffixes] + outputs
    for n, (name, (_, axes, _)) in enumerate(zip(results, body.results, strict=True)):
        shape = _listed("B", "H", *axes) if n < states else _listed("B", "T", "H", *axes)
        model = name.removeprefix("final_") if n < states else like
        # PyTorch has no complex bf16, so the parts of a complex output keep the working type.
        is_complex = n >= states and n - states + states_of_step in complex_results
        dtype = "" if is_complex else f' like "{model}"'
        text.append(f'rec.output "{name}" {shape} = %r{n}{dtype}{_location(line)}')
    features = ", ".join(f"{name} = {size}" for name, size in body.sizes.items())
    indented = "".join(f"  {x}\n" for x in text)
    header = f"rec.func @step heads(H = 1) features({features})"
    whole_text = f"{header} {{\n{indented}}}{_location(line)}\n"
    return Program(whole_text, inputs, body.states, results)
