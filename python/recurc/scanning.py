"""`scan` and `explain`: recurrences whose step is a PyTorch function.

`recurc.trace` turns the step into a spec, which then runs like any other `Operator`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from recurc import settings
from recurc.parallel import ContextParallel
from recurc.slots import Slots
from recurc.trace.arguments import Arguments
from recurc.trace.tracing import trace

State = TypeVar("State")


def _leaves(state: Any) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else pytree.tree_leaves(state)


def _restore_dropped_axes(x: Tensor, leading: int, shape: torch.Size) -> Tensor:
    """Gives a result of the spec the shape that the step returned, after `leading` axes.

    A traced spec leaves out the feature axes of size 0 or 1, so they are inserted again here.
    """
    if x.ndim == leading + len(shape):
        return x
    x = x.view(*x.shape[:leading], *(max(size, 1) for size in shape))
    return x.expand(*x.shape[:leading], *shape) if 0 in shape else x


def _scan(
    step: Callable[..., Any],
    state: Any,
    inputs: tuple[Tensor, ...],
    form: settings.Form,
    cu_seqlens: Tensor | None,
    slots: Slots | None,
    parallel: ContextParallel | None,
) -> Any:
    arguments = Arguments(_leaves(state), inputs, cu_seqlens, slots is None and parallel is None)
    spec, recording, tensors = trace(step, state, arguments)
    is_refused = spec.gradient_refusal and torch.is_grad_enabled()
    if is_refused and any(x.requires_grad for x in tensors.values()):
        raise NotImplementedError(spec.gradient_refusal)
    if cu_seqlens is not None:
        tensors["cu_seqlens"] = cu_seqlens
    settings_text = settings.current if form == "auto" else settings.changed(form=form)
    found = spec.operator._apply(tensors, {}, slots, parallel, True, settings_text)
    results = [
        _restore_dropped_axes(found[name], 2 if n < arguments.states else 3, stand_in.shape)
        for n, (name, stand_in) in enumerate(
            zip(spec.program.results, recording.results, strict=True)
        )
    ]
    return recording.unflatten(results)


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

    Values and gradients are those of a loop over the step in f32, or else the call raises
    `NotImplementedError` at the step's line. Outputs have the dtype of the first input, and final
    states have the dtypes of the initial ones.

    Args:
        step: `step(state, *one_token_of_each_input)` returns `(state, out)` for one head. It may
            close over tensors, which all heads share, and which get gradients.
        state: The initial state, `[batch, heads, ...]`, or tuples, lists and dicts of such tensors.
        inputs: Each is `[batch, time, heads, ...]`. A batch or time of 1 is broadcast, so a
            parameter for each head is `[1, 1, heads, ...]`. An input may have fewer heads than the
            state, if its count divides the state's; neighbouring heads then share an entry.
        form: "serial", "chunked" or "decode". With "auto", a step that cannot be chunked runs
            serially, with one `SerialWarning`.
        cu_seqlens: Packs sequences along time. The batch is then 1, with a state for each sequence.
            An input for each sequence is `[sequences, 1, heads, ...]`.
        slots: Makes the state a pool of state slots, which is updated in place. See `recurc.Slots`.
        parallel: Says that the tokens are this rank's segment of longer sequences. See
            `recurc.ContextParallel`.

    Returns:
        The final state, and the outputs as `[batch, time, heads, ...]`.
    """
    # The tracer uses modes and Python frames, so it has to run eagerly, outside the compiled graph.
    run = torch.compiler.disable(_scan) if torch.compiler.is_compiling() else _scan
    return run(step, state, inputs, form, cu_seqlens, slots, parallel)


def explain(
    step: Callable[..., Any],
    state: Any,
    *inputs: Tensor,
    cu_seqlens: Tensor | None = None,
    target: str | None = None,
    backward: bool = False,
) -> str:
    """Describes what `scan` would run: the step as a spec, the form derived from it, its kernels.

    Args:
        target: The target to compile for, such as "sm_90a". By default, that of the tensors'
            device.
        backward: Explains the backward pass instead.
    """
    spec, _, tensors = trace(step, state, Arguments(_leaves(state), inputs, cu_seqlens, True))
    derived = spec.operator.explain(
        target=target, backward=backward, cu_seqlens=cu_seqlens, **tensors
    )
    return f"// The step\n{spec.program.text}\n// What was derived\n{derived}"
