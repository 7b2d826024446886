"""A recurrence whose step is a PyTorch function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from recurc import settings
from recurc.interface import Tensors
from recurc.operator import Operator, from_text
from recurc.parallel import ContextParallel
from recurc.slots import Slots
from recurc.trace.emit import Program, emit
from recurc.trace.tape import Line, Recorder, Tape

State = TypeVar("State")


class _Traced(NamedTuple):
    operator: Operator
    program: Program
    tensors: Tensors
    #: Those of one token or head, for the states and then the outputs.
    shapes: list[tuple[int, ...]]
    structure: pytree.TreeSpec


@functools.lru_cache(256)
def _compile(
    tape: Tape, states: int, leading: tuple[tuple[str, ...], ...], line: Line
) -> tuple[Operator, Program]:
    # PyTorch's tracer takes a second to import.
    from recurc.trace.rules import interpret

    program = emit(interpret(tape, states), states, leading, line)
    return from_text(line.file, program.text), program


def _check(label: str, x: Any, rank: int, form: str, device: torch.device | None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{label} is {type(x).__name__}; expected a tensor {form}")
    if x.is_complex():
        raise TypeError(f"{label} is complex; give its two parts as real tensors")
    if x.ndim < rank or 0 in x.shape[rank:]:
        raise ValueError(f"{label} has the shape {list(x.shape)}; expected {form}")
    if device not in (None, x.device):
        raise ValueError(
            f"{label} is on {x.device}, but the state is on {device}; move them to one device"
        )


def _leading_axes(
    states: list[Tensor], inputs: tuple[Tensor, ...], has_rows: bool
) -> tuple[list[tuple[str, ...]], int]:
    """Those of each argument, and the batch. An input with one entry along an axis shares it."""
    if not states or not inputs:
        raise ValueError("a scan needs a state, and at least one input")
    for index, x in enumerate(states):
        label = "state" if len(states) == 1 else f"state[{index}]"
        _check(label, x, 2, "[batch, heads, ...]", states[0].device if index else None)
        if not x.is_floating_point():
            raise TypeError(f"{label} is {x.dtype}; expected a floating type")
        if x.shape[:2] != states[0].shape[:2]:
            raise ValueError(
                f"{label} starts with {list(x.shape[:2])}, "
                f"but state[0] with {list(states[0].shape[:2])}"
            )
    for index, x in enumerate(inputs):
        _check(f"inputs[{index}]", x, 3, "[batch, time, heads, ...]", states[0].device)
    batch = states[0].shape[0] if has_rows else max(x.shape[0] for x in inputs)
    tokens, heads = next((x.shape[1] for x in inputs if x.shape[1] != 1), 1), states[0].shape[1]
    leading: list[tuple[str, ...]] = [("B", "H")] * len(states)
    for index, x in enumerate(inputs):
        if (
            x.shape[0] not in (1, batch)
            or x.shape[1] not in (1, tokens)
            or heads % max(x.shape[2], 1)
        ):
            raise ValueError(
                f"inputs[{index}] has the shape {list(x.shape)}; expected [{batch}, {tokens}, "
                f"{heads}, ...], where any of those may be 1, and the heads a divisor"
            )
        outer = ("B", "T") if x.shape[1] == tokens else ("B",) if x.shape[0] != 1 else ()
        leading.append((*outer, "H" if x.shape[2] == heads else f"H/G{index}"))
    return leading, batch


def _trace(
    step: Callable[..., Any], state: Any, inputs: tuple[Tensor, ...], has_rows: bool
) -> _Traced:
    states, state_structure = pytree.tree_flatten(state)
    leading, batch = _leading_axes(states, inputs, has_rows)
    code = getattr(step, "__code__", None)
    line = Line(code.co_filename, code.co_firstlineno) if code else Line(type(step).__name__, 1)
    device = states[0].device
    recorder = Recorder(device)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        before = [recorder.add_leaf(x.shape[2:], False) for x in states]
        tokens = [recorder.add_leaf(x.shape[3:], x.dtype == torch.bool) for x in inputs]
        with recorder:
            returned = step(pytree.tree_unflatten(before, state_structure), *tokens)
        place = f"{line.file}:{line.number}"
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            raise TypeError(f"{place}: a step must return (state, out)")
        results, structure = pytree.tree_flatten(tuple(returned))
        if not all(isinstance(x, Tensor) for x in results):
            raise TypeError(f"{place}: a step's state and out must be tensors, or tuples of them")
        old, new = ([list(x.shape) for x in pytree.tree_leaves(s)] for s in (before, returned[0]))
        if old != new:
            raise ValueError(f"{place}: the step takes a state of shapes {old}, but returns {new}")
        tape = recorder.finish(results)
        operator, program = _compile(
            tape, len(states), (*leading, *[()] * len(recorder.outside)), line
        )

    arguments, tensors = [*states, *inputs, *recorder.outside], {}
    for name, source in program.inputs.items():
        x = arguments[source.argument]
        axes = leading[source.argument] if source.argument < len(leading) else ()
        if x.device != device and x.ndim:
            raise ValueError(
                f"{place}: the step uses a tensor of shape {list(x.shape)} on {x.device}, but the "
                f"state is on {device}; move them to one device"
            )
        if x.device != device or not x.is_floating_point():
            x = x.to(device, x.dtype if x.is_floating_point() else torch.float32)
        for view in source.views:
            x = view(x)
        if "T" in axes and x.shape[0] != batch:
            x = x.expand(batch, *x.shape[1:])
        elif axes and "T" not in axes and not source.is_state:
            x = x[:, 0] if "B" in axes else x[0, 0]
        if 1 in x.shape[len(axes) :]:
            x = x.squeeze(tuple(range(len(axes), x.ndim)))
        tensors[name] = x
    return _Traced(operator, program, tensors, [tuple(x.shape) for x in results], structure)


def scan(
    step: Callable[..., tuple[State, Any]],
    state: State,
    *inputs: Tensor,
    form: settings.Form = "auto",
    cu_seqlens: Tensor | None = None,
    slots: Slots | None = None,
    parallel: ContextParallel | None = None,
) -> tuple[State, Any]:
    """Applies a step to every token in turn, in one compiled and differentiable call.

    The step is computed in f32, whatever casts it holds. Outputs take the type of the first input,
    and final states that of the initial ones.

    Args:
        step: `step(state, *one_token_of_each_input)` returns `(state, out)` for one head. It may
            close over tensors, which all heads share, and which get gradients.
        state: `[batch, heads, ...]`, or a tuple of such.
        inputs: `[batch, time, heads, ...]`. The batch or the time may be 1, and the heads any
            divisor, so a parameter for each head is `[1, 1, heads, ...]`.
        form: "serial", "chunked" or "decode". With "auto", a step that cannot be chunked gets one
            `SerialWarning`.
        cu_seqlens: Packs sequences along time. The batch is then 1, with a state for each sequence.
        slots: Makes the state a pool, which is updated in place.
        parallel: Says that the tokens are one rank's stretch.

    Returns:
        The final state, and the outputs as `[batch, time, heads, ...]`.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(scan)(
            step, state, *inputs, form=form, cu_seqlens=cu_seqlens, slots=slots, parallel=parallel
        )
    traced = _trace(step, state, inputs, cu_seqlens is None and slots is None and parallel is None)
    tensors, _ = traced.operator._sort(traced.tensors | {"cu_seqlens": cu_seqlens})
    chosen = settings.current if form == "auto" else settings.changed(form=form)
    found = traced.operator._apply(tensors, {}, slots, parallel, True, chosen)
    results = []
    for name, shape in zip(traced.program.results, traced.shapes, strict=True):
        x = found[name]
        results.append(
            x.view(*x.shape[: 3 if name.startswith("out") else 2], *shape) if 1 in shape else x
        )
    return pytree.tree_unflatten(results, traced.structure)


def explain(
    step: Callable[..., Any],
    state: Any,
    *inputs: Tensor,
    cu_seqlens: Tensor | None = None,
    target: str | None = None,
    backward: bool = False,
) -> str:
    """What `scan` would run: the step as a spec, the form derived from it, and its kernels.

    Args:
        target: Such as "sm_90a". By default, that of the tensors' device.
        backward: Explains the gradients instead.
    """
    traced = _trace(step, state, inputs, cu_seqlens is None)
    derived = traced.operator.explain(
        target=target, backward=backward, cu_seqlens=cu_seqlens, **traced.tensors
    )
    return f"// The step\n{traced.program.text}\n// What was derived\n{derived}"
