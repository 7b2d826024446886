"""Drives the tracer for one call of `scan`.

It records the step, looks its tape up in a cache of specs, and writes and verifies a spec if the
tape is new.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurc.operator import Operator, from_text
from recurc.trace.algebra import Array, Source
from recurc.trace.arguments import Arguments, Complex
from recurc.trace.axes import Axes, ScanBody, name_axes
from recurc.trace.cutting import cut_states
from recurc.trace.emit import Program, emit
from recurc.trace.floats import with_float_arguments
from recurc.trace.functions import FunctionRecorder
from recurc.trace.integers import Recipe
from recurc.trace.isolation import Caller
from recurc.trace.lower import Lowered, lower
from recurc.trace.merging import merge_axes
from recurc.trace.outside import Outside
from recurc.trace.recorder import CallInfo, Recorder
from recurc.trace.recording import Recording, ResultForm, record
from recurc.trace.slicing import undo_all
from recurc.trace.tape import Line, Tape
from recurc.trace.verify import verify

#: The cache of specs is cleared when it is this full. Their kernels stay compiled.
MAX_CACHED_SPECS = 256
#: Each slice of an input normally becomes an input of the spec, so a step with an unrolled loop can
#: exceed the 64 arguments of a custom op. With more inputs than this, the step is lowered again
#: with the slicing inside the kernel. The rest of the 64 are left for states and output gradients.
MAX_INPUTS = 28
#: A spec with pieces of states may use up all of them, since the alternative is the serial form.
#: This leaves 8 for the arguments that are not the spec's tensors.
MAX_TENSORS = 56


class Spec(NamedTuple):
    """Everything that is derived from a tape, and is reused by each call that records that tape."""

    operator: Operator
    program: Program
    #: By argument number, how to precompute the tensors that the spec reads.
    recipes: dict[int, Recipe]
    #: By argument number, the batch, time and head axes that come before those that the step sees.
    leading: list[Axes]
    #: If the spec's gradients would be wrong, the error to raise when a call needs them.
    gradient_refusal: str | None


class Traced(NamedTuple):
    """What tracing has found out. It holds no tensors, so it can be kept for later calls."""

    spec: Spec
    form: ResultForm
    #: The values of the Python floats that are arguments of the spec. See `floats`.
    numbers: list[float]
    #: Where the step is defined.
    line: Line


_specs: dict[Any, Spec] = {}


def _code_of(step: Callable[..., Any]) -> Any:
    """The step's code object, looking inside a partial, a module or another callable object."""
    while isinstance(step, functools.partial):
        step = step.func
    for function in (step, getattr(step, "forward", None), type(step).__call__):
        if code := getattr(function, "__code__", None):
            return code
    return None


def _input_names(step: Callable[..., Any], inputs: Sequence[Any]) -> list[str]:
    """Names for the real tensors among `Arguments.inputs`."""
    names = []
    for name, x in zip(_parameter_names(step, len(inputs)), inputs, strict=True):
        if x is Tensor:
            names.append(name)
        elif x is Complex:
            names += [f"{name}_real", f"{name}_imag"]
    return names


def _parameter_names(step: Callable[..., Any], count: int) -> list[str]:
    """The step's names for its first `count` arguments after the state."""
    try:
        signature = inspect.signature(getattr(step, "forward", step))
        # Bind dummy values, one for the state and one for each input, to see where each lands.
        bound = signature.bind(*range(-1, count))
    except (TypeError, ValueError):
        return [f"input{n}" for n in range(count)]
    names = []
    for name, given in bound.arguments.items():
        names += [f"{name}{n}" for n in range(len(given))] if isinstance(given, tuple) else [name]
    return names[1:]


def _closed_over_names(step: Callable[..., Any], tensors: Sequence[Tensor]) -> list[str]:
    """Names for closed-over tensors, from the module's parameters or the function's variables.

    A tensor with no such name, like one that the step computed from others, gets a numbered one.
    """
    module = getattr(step, "__self__", step)
    variables: dict[str, Any] = {}
    if isinstance(module, torch.nn.Module):
        variables = dict([*module.named_parameters(), *module.named_buffers()])
    elif inspect.isfunction(step):
        cells = zip(step.__code__.co_freevars, step.__closure__ or (), strict=True)
        variables = {name: step.__globals__.get(name) for name in step.__code__.co_names}
        # Reading an empty cell raises, so test for one by comparing with a new empty cell.
        variables |= {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}
    names = {id(x): name.replace(".", "_") for name, x in variables.items()}
    return [names.get(id(x), f"closed_over{n}") for n, x in enumerate(tensors)]


def _record(
    step: Callable[..., Any], arguments: Arguments, caller: Caller, line: Line
) -> Recording:
    """Records one call of the step, in which `requires_grad` answers as it would in a loop."""

    def run_once(recorder: Recorder) -> Recording:
        stand_ins, count = [*map(recorder.prepared, arguments.stand_ins())], arguments.states
        return record(recorder, step, arguments.state, stand_ins[:count], stand_ins[count:], line)

    def run(requires_grad: list[bool]) -> Recording:
        call_info = CallInfo(
            arguments.device,
            arguments.dtype,
            requires_grad,
            arguments.may_change,
            arguments.inputs,
            arguments.has_complex,
        )
        recording = run_once(Recorder(call_info, Outside(caller, arguments.working_dtype)))
        if recording.recorder.has_seen_function:
            return run_once(FunctionRecorder(call_info, Outside(caller, arguments.working_dtype)))
        return recording

    # In a loop, from the second token on, a state requires a gradient if anything that feeds it
    # does. Closed-over tensors count too, but are known only once the step has run. So a step that
    # read `requires_grad` may have to be recorded again.
    flags = [x.requires_grad for x in arguments.tensors]
    of_inputs = flags[arguments.states :]
    recording = run([any(flags)] * arguments.states + of_inputs)
    recorder = recording.recorder
    may_have_answered_wrongly = recorder.was_asked_for_gradients and not any(flags)
    if may_have_answered_wrongly and any(x.requires_grad for x in recorder.outside.closed_over):
        return run([True] * arguments.states + of_inputs)
    return recording


def _with_views_of_states(results: list[Array], whole: list[Source]) -> ScanBody | None:
    """The body with states cut into pieces or with their axes merged, if that applies and fits."""
    states, results = cut_states(results, len(whole)) or (whole, results)
    states, results = merge_axes(results, states) or (states, results)
    if states == whole:
        return None
    body = name_axes(results, states)
    # The backward pass takes the inputs, the states, and a gradient for each result.
    return body if len(body.inputs) + len(states) + len(results) <= MAX_TENSORS else None


def _lower_with_few_inputs(
    tape: Tape, arguments: Arguments, line: Line
) -> tuple[Lowered, ScanBody]:
    """Leaves slices to the host as far as `MAX_INPUTS` allows, and the rest to the kernel."""
    states = [Source(n, True) for n in range(arguments.states)]
    lowered = lower(tape, len(states), line, takes_views=True)
    if arguments.may_view_states and (found := _with_views_of_states(lowered.results, states)):
        return lowered, found
    body = name_axes(lowered.results, states)
    if len(body.inputs) > MAX_INPUTS:
        undo_all(lowered.results)
        body = name_axes(lowered.results, states)
    if len(body.inputs) > MAX_INPUTS:
        lowered = lower(tape, len(states), line, takes_views=False)
        body = name_axes(lowered.results, states)
    return lowered, body


def _write_spec(
    step: Callable[..., Any],
    arguments: Arguments,
    recording: Recording,
    tape: Tape,
    numbers: list[float],
    line: Line,
) -> Spec:
    """Lowers, emits and verifies the spec for a tape that has not been seen before.

    Args:
        tape: The recording's tape, with one more leaf for each of the `numbers`.
    """
    lowered, body = _lower_with_few_inputs(tape, arguments, line)
    closed_over = recording.recorder.outside.closed_over
    leading = arguments.leading + [()] * (len(closed_over) + len(numbers))
    leading += [arguments.leading_axes_of(recipe) for recipe in lowered.recipes]
    names = _input_names(step, arguments.inputs)
    names += _closed_over_names(step, closed_over)
    names += [f"number{n}" for n in range(len(numbers))]
    names += [f"precomputed{n}" for n in range(len(lowered.recipes))]
    program = emit(body, names, leading, recording.form.complex_results(), line)
    operator = from_text(line.file, program.text)
    try:
        wrong_gradient = verify(step, arguments.state, recording, lowered, body, numbers, line)
    except NotImplementedError:
        # The step may have stored a stand-in in a Python variable. The next call would take it for
        # a real closed-over tensor, so fill it with NaN rather than leave plausible zeros.
        for x in recording.recorder.tensors:
            if x.is_floating_point():
                x.data.fill_(torch.nan)
        raise
    read = {source.argument for source, _ in body.inputs.values()}
    recipes = {n: x for n, x in enumerate(lowered.recipes, len(tape.leaves)) if n in read}
    return Spec(operator, program, recipes, leading, lowered.gradient_refusal or wrong_gradient)


def trace(step: Callable[..., Any], arguments: Arguments) -> tuple[Traced, Recorder]:
    """Finds or writes the spec for this step. The recorder has the tensors that it closes over."""
    code = _code_of(step)
    line = Line(code.co_filename, code.co_firstlineno) if code else Line(type(step).__name__, 1)
    with Caller() as caller:
        recording = _record(step, arguments, caller, line)
        tape, numbers = recording.tape, list[float]()
        # An input that is a number or None has no leaf, but shifts the names of those that follow.
        named = tuple([x if x is Tensor or x is Complex else None for x in arguments.inputs])
        layout = tuple(arguments.leading), arguments.may_view_states
        context = code, named, layout, torch.get_default_dtype()
        try:
            spec = _specs.get((tape, context))
        except TypeError:
            raise _unhashable(recording, line) from None
        if spec is None:
            tape, numbers = with_float_arguments(tape, recording.recorder.tensors, context)
            spec = _specs.get((tape, context))
        if spec is None:
            spec = _write_spec(step, arguments, recording, tape, numbers, line)
            if len(_specs) >= MAX_CACHED_SPECS:
                _specs.clear()
            _specs[tape, context] = spec
    return Traced(spec, recording.form, numbers, line), recording.recorder


def _unhashable(recording: Recording, line: Line) -> NotImplementedError:
    """The error for a tape that cannot be a cache key, at the call with the unhashable argument."""
    for entry in recording.tape.entries:
        try:
            hash(entry)
        except TypeError:
            line = entry.line
            break
    return line.refuse("a step can give PyTorch only tensors, numbers and lists of them")
