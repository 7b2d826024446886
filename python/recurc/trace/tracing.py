"""Traces a step for one call: records it, and writes and verifies its spec if the tape is new."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurc.interface import Tensors
from recurc.operator import Operator, from_text
from recurc.trace.arguments import Arguments
from recurc.trace.axes import Axes, name_axes
from recurc.trace.emit import Program, emit
from recurc.trace.integers import Recipe
from recurc.trace.isolation import Caller
from recurc.trace.lower import lower
from recurc.trace.outside import Outside
from recurc.trace.recorder import CallInfo, Recorder
from recurc.trace.recording import Recording, record
from recurc.trace.tape import Line
from recurc.trace.verify import verify

#: Beyond this many, the specs that are kept are dropped. Their kernels stay compiled.
MAX_CACHED_SPECS = 256
#: An unrolled step can slice its inputs into more tensors than a custom op has arguments, of 64.
#: This leaves room for the states, and for the gradients of the results.
MAX_INPUTS = 28


class Spec(NamedTuple):
    """All that follows from a tape, and so holds for every call that records it."""

    operator: Operator
    program: Program
    recipes: dict[int, Recipe]
    #: For each argument, closed-over tensor and recipe.
    leading: list[Axes]
    #: Why it must not be differentiated, if so.
    gradient_refusal: str | None


class Traced(NamedTuple):
    spec: Spec
    recording: Recording
    #: By the spec's names.
    tensors: Tensors


_specs: dict[Any, Spec] = {}


def _code_of(step: Callable[..., Any]) -> Any:
    """That of the function inside a partial, a module or another callable object."""
    while isinstance(step, functools.partial):
        step = step.func
    for function in (step, getattr(step, "forward", None), type(step).__call__):
        if code := getattr(function, "__code__", None):
            return code
    return None


def _input_names(step: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(getattr(step, "forward", step))
        bound = signature.bind(*range(-1, count))
    except (TypeError, ValueError):
        return [f"input{n}" for n in range(count)]
    names = []
    for name, given in bound.arguments.items():
        names += [f"{name}{n}" for n in range(len(given))] if isinstance(given, tuple) else [name]
    return names[1:]


def _closed_over_names(step: Callable[..., Any], tensors: Sequence[Tensor]) -> list[str]:
    """A tensor that the step computed from others has no name of its own."""
    module = getattr(step, "__self__", step)
    variables: dict[str, Any] = {}
    if isinstance(module, torch.nn.Module):
        variables = dict([*module.named_parameters(), *module.named_buffers()])
    elif inspect.isfunction(step):
        cells = zip(step.__code__.co_freevars, step.__closure__ or (), strict=True)
        variables = {name: step.__globals__.get(name) for name in step.__code__.co_names}
        # An empty cell cannot be read, but can be compared.
        variables |= {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}
    names = {id(x): name.replace(".", "_") for name, x in variables.items()}
    return [names.get(id(x), f"closed_over{n}") for n, x in enumerate(tensors)]


def _record(
    step: Callable[..., Any], state: Any, arguments: Arguments, caller: Caller, line: Line
) -> Recording:
    def run(requires_grad: list[bool]) -> Recording:
        call_info = CallInfo(arguments.device, arguments.dtype, requires_grad, arguments.may_change)
        recorder = Recorder(call_info, Outside(caller, arguments.working_dtype))
        stand_ins, count = arguments.stand_ins(), arguments.states
        return record(recorder, step, state, stand_ins[:count], stand_ins[count:], line)

    # After the first token, a state requires a gradient if anything that feeds it does.
    flags = [x.requires_grad for x in arguments.tensors]
    of_inputs = flags[arguments.states :]
    recording = run([any(flags)] * arguments.states + of_inputs)
    recorder = recording.recorder
    may_have_answered_wrongly = recorder.was_asked_for_gradients and not any(flags)
    if may_have_answered_wrongly and any(x.requires_grad for x in recorder.outside.closed_over):
        return run([True] * arguments.states + of_inputs)
    return recording


def _write_spec(
    step: Callable[..., Any], state: Any, arguments: Arguments, recording: Recording, line: Line
) -> Spec:
    tape, states = recording.tape, arguments.states
    for takes_views in (True, False):
        lowered = lower(tape, states, line, takes_views)
        body = name_axes(lowered.results, states)
        if len(body.inputs) <= MAX_INPUTS:
            break
    closed_over = recording.recorder.outside.closed_over
    leading = arguments.leading + [()] * len(closed_over)
    leading += [arguments.leading_axes_of(recipe) for recipe in lowered.recipes]
    names = _input_names(step, len(arguments.tensors) - states)
    names += _closed_over_names(step, closed_over)
    names += [f"precomputed{n}" for n in range(len(lowered.recipes))]
    program = emit(body, states, names, leading, line)
    operator = from_text(line.file, program.text)
    try:
        wrong_gradient = verify(step, state, recording, lowered, body, line)
    except NotImplementedError:
        # If the step has kept a stand-in, it must not pass for a real tensor in the next call.
        for x in recording.recorder.tensors:
            if x.is_floating_point():
                x.data.fill_(torch.nan)
        raise
    read = {source.argument for source, _ in body.inputs.values()}
    recipes = {n: x for n, x in enumerate(lowered.recipes, len(tape.leaves)) if n in read}
    return Spec(operator, program, recipes, leading, lowered.gradient_refusal or wrong_gradient)


def trace(step: Callable[..., Any], state: Any, arguments: Arguments) -> Traced:
    code = getattr(step, "__code__", None) or _code_of(step)
    line = Line(code.co_filename, code.co_firstlineno) if code else Line(type(step).__name__, 1)
    with Caller() as caller:
        recording = _record(step, state, arguments, caller, line)
        key = recording.tape, code, tuple(arguments.leading), torch.get_default_dtype()
        try:
            spec = _specs.get(key)
        except TypeError:
            raise _unhashable(recording, line) from None
        if spec is None:
            spec = _write_spec(step, state, arguments, recording, line)
            if len(_specs) >= MAX_CACHED_SPECS:
                _specs.clear()
            _specs[key] = spec

    closed_over = recording.recorder.outside.closed_over
    for x in closed_over:
        if x.ndim and x.device != arguments.device:
            raise ValueError(
                f"{line}: the step uses a tensor of shape {list(x.shape)} on {x.device}, but the "
                f"state is on {arguments.device}; move them to one device"
            )
    sources = dict(enumerate([*arguments.tensors, *closed_over]))
    for number, recipe in spec.recipes.items():
        with torch._C._DisableAutocast():
            sources[number] = arguments.precompute(recipe, closed_over)
    tensors = {}
    for name, source in spec.program.inputs.items():
        if source is None:
            tensors[name] = arguments.placeholder()
        else:
            number = source.argument
            tensors[name] = arguments.for_kernel(sources[number], source, spec.leading[number])
    return Traced(spec, recording, tensors)


def _unhashable(recording: Recording, line: Line) -> NotImplementedError:
    for entry in recording.tape.entries:
        try:
            hash(entry)
        except TypeError:
            line = entry.line
            break
    return line.refuse("a step can give PyTorch only tensors, numbers and lists of them")
