"""`scan` and `explain`: recurrences whose step is a PyTorch function.

`recurc.trace` turns the step into a spec, which then runs like any other `Operator`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from recurc import settings
from recurc.parallel import ContextParallel
from recurc.reversal import token_reverser
from recurc.settings import Form, Settings
from recurc.slots import Slots
from recurc.trace.arguments import KERNEL_DTYPES, Arguments, Complex, join_complex
from recurc.trace.binding import tensors_for_spec
from recurc.trace.carried import join, shapes_of
from recurc.trace.tracing import Traced, trace

State = TypeVar("State")
Input = Tensor | complex | None


class Options(NamedTuple):
    """The keywords of `scan`."""

    #: `settings.current` at the call.
    settings: str
    form: Form
    reverse: bool
    cu_seqlens: Tensor | None
    slots: Slots | None
    parallel: ContextParallel | None

    def check(self, state: Any, inputs: Sequence[Any]) -> Arguments:
        """Checks the options, and the states and inputs that go with them."""
        if not isinstance(self.reverse, bool):
            raise TypeError(f"'reverse' is {type(self.reverse).__name__}; expected True or False")
        if self.reverse and self.parallel is not None:
            raise NotImplementedError(
                "'parallel' passes states from earlier ranks to later ones, so it cannot run in "
                "reverse; flip the tokens before they are dealt to the ranks"
            )
        has_state_per_sequence = self.slots is None and self.parallel is None
        arguments = Arguments(state, inputs, self.cu_seqlens, has_state_per_sequence)
        if self.slots is not None and any(x.is_conj() for x in arguments.whole_states):
            raise ValueError("a pool cannot be a lazy conjugate; pass its resolve_conj()")
        for pool in arguments.tensors[: arguments.states] if self.slots is not None else ():
            if pool.dtype not in KERNEL_DTYPES:
                raise TypeError(f"a pool is {pool.dtype}; expected float32, bfloat16 or float16")
        return arguments


def _restore_axes(x: Tensor, leading: int, shape: Sequence[int]) -> Tensor:
    """Gives a result of the spec the shape that the step returned, after `leading` axes.

    A traced spec leaves out the feature axes of size 0 or 1, and may have merged or split others.
    """
    if x.shape[leading:] == shape:
        return x
    x = x.view(*x.shape[:leading], *(max(size, 1) for size in shape))
    return x.expand(*x.shape[:leading], *shape) if 0 in shape else x


def _joined(parts: Complex) -> Tensor:
    return parts.real if parts.real.is_complex() else torch.complex(*parts)


def run(
    traced: Traced, arguments: Arguments, closed_over: Sequence[Tensor], options: Options
) -> Any:
    """Runs a traced step on real tensors, and arranges the results as the step does."""
    spec, form, states = traced.spec, traced.form, arguments.states
    flip = token_reverser(arguments.tokens, options.cu_seqlens) if options.reverse else None
    if flip is not None:
        pairs = zip(arguments.tensors, arguments.leading, strict=True)
        arguments.tensors = [flip(x) if "T" in axes else x for x, axes in pairs]
    tensors, sliced = tensors_for_spec(traced, arguments, closed_over)
    is_refused = spec.gradient_refusal and torch.is_grad_enabled()
    if is_refused and any(x.requires_grad for x in tensors.values()):
        raise NotImplementedError(spec.gradient_refusal)
    if options.cu_seqlens is not None:
        tensors["cu_seqlens"] = options.cu_seqlens
    text = options.settings
    if options.form != "auto":
        text = Settings.parse(text).updated(form=options.form).text()
    found = spec.operator._apply(tensors, {}, options.slots, options.parallel, True, text, sliced)
    carried, made = spec.program.states, [found[name] for name in spec.program.results]
    if options.slots is not None:
        # The kernel has updated each pool, if need be through views of its parts or pieces.
        finals = [x for x in arguments.whole_states for _ in range(1 + x.is_complex())]
    else:
        pieces = zip(made[: len(carried)], shapes_of(carried, form.shapes), strict=True)
        finals = join(carried, [_restore_axes(x, 2, shape) for x, shape in pieces])
    pairs_of_outputs = zip(made[len(carried) :], form.shapes[states:], strict=True)
    outputs = [_restore_axes(x, 3, shape) for x, shape in pairs_of_outputs]
    results = form.unflatten([*finals, *(map(flip, outputs) if flip else outputs)])
    return join_complex(results, _joined) if form.has_complex else results


def trace_and_run(
    step: Callable[..., Any], state: Any, inputs: Sequence[Any], options: Options
) -> Any:
    arguments = options.check(state, inputs)
    traced, recorder = trace(step, arguments)
    return run(traced, arguments, recorder.outside.closed_over, options)


def _own_step(step: Any) -> Callable[..., Any]:
    """The step itself, if it is given as the result of `recurc.compile`."""
    is_compiled = isinstance(step, torch.nn.Module) and hasattr(step, "_is_compiled_step")
    return step.step if is_compiled else step


def scan(
    step: Callable[..., tuple[State, Any]],
    state: State,
    *inputs: Input,
    reverse: bool = False,
    form: Form = "auto",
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
            state, if its count divides the state's; neighbouring heads then share an entry. A
            Python number or None reaches the step as it is.
        reverse: Runs each sequence from its last token to its first. Each output stays at the
            place of its token.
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
    options = Options(settings.current, form, reverse, cu_seqlens, slots, parallel)
    if torch.compiler.is_dynamo_compiling():
        # Importing this module imports Dynamo, which takes a second that eager programs are spared.
        from recurc import dynamo

        return dynamo.scan(_own_step(step), state, inputs, options)
    return trace_and_run(_own_step(step), state, inputs, options)


def explain(
    step: Callable[..., Any],
    state: Any,
    *inputs: Input,
    cu_seqlens: Tensor | None = None,
    target: str | None = None,
    backward: bool = False,
) -> str:
    """Describes what `scan` would run: the step as a spec, the form derived from it, its kernels.

    Args:
        target: The target to compile for, such as "sm_90a". By default, that of the tensors'
            device.
        backward: Explains the backward pass instead, for the tensors that require a gradient, or
            for all if none does.
    """
    # Under `no_grad`, what is computed from a tensor would not show that it requires a gradient.
    with torch.set_grad_enabled(backward or torch.is_grad_enabled()):
        arguments = Arguments(state, inputs, cu_seqlens, True)
        traced, recorder = trace(_own_step(step), arguments)
        tensors, _ = tensors_for_spec(traced, arguments, recorder.outside.closed_over)
    spec = traced.spec
    if backward and spec.gradient_refusal:
        raise NotImplementedError(spec.gradient_refusal)
    derived = spec.operator.explain(
        target=target, backward=backward, cu_seqlens=cu_seqlens, **tensors
    )
    return f"// The step\n{spec.program.text}\n// What was derived\n{derived}"
