"""Checks a traced spec against a loop over the step itself, on random values.

The loop runs the user's function with PyTorch's own kernels and autograd. So this catches a wrong
lowering rule. It also catches what one recorded call cannot show: a Python variable that the step
changes, or a state whose structure means something else when the step gets it back.

A false alarm would refuse a valid step, so a difference counts only if it exceeds a tolerance, is
far larger than rounding explains, and shows in several independent draws.
"""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from recurc.trace.axes import ScanBody
from recurc.trace.carried import join, shapes_of
from recurc.trace.evaluate import evaluate
from recurc.trace.integers import is_integer
from recurc.trace.lower import Lowered
from recurc.trace.outside import Outside
from recurc.trace.recorder import Recorder
from recurc.trace.recording import Recording, record
from recurc.trace.tape import (
    Line,
    Tape,
    is_in_place,
    map_arguments,
    operands_of,
    tensors_in,
    user_line,
)

#: The length of the loop. Two tokens are enough for the step to receive a state that it returned.
TOKENS = 2
#: The allowed error, relative to a tensor's largest entry. The first is about a hundred times the
#: rounding error in f32. The second, for steps that round to a narrower type, is five times bf16's.
TOLERANCE, TOLERANCE_IN_16_BITS = 1e-3, 2e-2
#: To estimate rounding noise, the values are perturbed by this relative amount. That changes every
#: rounding error, but hardly changes a real difference between the spec and the loop.
JITTER = 3e-3
#: A difference counts if it is MARGIN times the rounding noise, in each of DRAWS random draws.
MARGIN, DRAWS = 10, 3

_VARIES = (
    "this differs from one token to the next, through Python and not through the step's arguments; "
    "carry what changes as a state, or pass it as an input"
)


def _is_same(x: Any, y: Any) -> bool:
    """Deep equality of a call's arguments. It compares tensors by value, and lets a NaN match."""
    if x is y:
        return True
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        is_alike = (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device)
        return is_alike and bool(((x == y) | (x != x)).all())
    if type(x) is not type(y):
        return False
    if hasattr(x, "tolist"):
        return _is_same(x.tolist(), y.tolist())
    if isinstance(x, dict):
        return x.keys() == y.keys() and all(_is_same(x[key], y[key]) for key in x)
    if isinstance(x, (tuple, list)):
        return len(x) == len(y) and all(map(_is_same, x, y))
    return bool(x == y or x != x)


class _ReplayedOutside(Outside):
    """Takes the place of `Outside` in the loop, so that nothing runs on real tensors again.

    Each call on closed-over tensors returns the result that it had in the first recording. A call
    that was not made then means that the step varies from token to token, and is refused.

    Args:
        values: The random values to use for the tensors in `first.closed_over`.
    """

    def __init__(self, first: Outside, values: Sequence[Tensor]) -> None:
        super().__init__(first.caller, first.dtype)
        self._first, self._values, self._next = first, values, 0
        self._computed, self._existing = first._computed, first._existing
        seen = tensors_in([(x.args, *x.kwargs.values(), x.result) for x in first.calls])
        self._known = {id(x) for x in (*seen, *first.closed_over)}

    def _by_identity(self, x: Any) -> Any:
        """Replaces a known tensor with its `id`, so that `_is_same` need not read its data."""
        return (id(x),) if isinstance(x, Tensor) and id(x) in self._known else x

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_new = any(id(x) not in self._known for x in tensors_in((args, *kwargs.values())))
        # Search forward, since the step may skip calls whose results it has cached.
        for number, call in enumerate(self._first.calls[self._next :], self._next):
            pair = (args, kwargs), (call.args, call.kwargs)
            # A tensor that is made anew, as from a NumPy array, can only be compared by value.
            if call.function == function and _is_same(
                *(pair if is_new else map_arguments(self._by_identity, pair))
            ):
                self._next = number + 1
                return call.result
        raise user_line().refuse(_VARIES)

    def call_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def add_closed_over(self, x: Tensor) -> Tensor:
        originals = self._first.closed_over
        is_known = id(x) in self._known
        for original, value in zip(originals, self._values, strict=True):
            if original is x or (not is_known and _is_same(original, x)):
                self.closed_over.append(original)
                return value.clone()
        raise user_line().refuse(_VARIES)

    def is_private(self, x: Tensor) -> bool:
        return self._first.is_private(x)


#: What one run gave. ("values", n) is the nth result, counted over all tokens, and ("gradients", n)
#: is the gradient of the nth floating leaf.
_Outcome = dict[tuple[str, int], Tensor]


def _largest(x: Tensor) -> float:
    """The largest magnitude among the finite entries."""
    return x.nan_to_num(0, 0, 0).abs_().max().item() if x.numel() else 0.0


def _distance(got: Tensor, want: Tensor) -> float:
    """The largest absolute difference, ignoring the entries where `want` is not finite.

    At those entries, the random values were outside the step's domain.
    """
    gap = (got - want).abs_().nan_to_num_(torch.inf, torch.inf)
    return gap.where(want.isfinite(), 0).max().item() if gap.numel() else 0.0


class _Comparison:
    """Runs the loop and the spec on the same random values, and compares their outcomes."""

    def __init__(
        self,
        step: Callable[..., Any],
        state: Any,
        first: Recording,
        lowered: Lowered,
        body: ScanBody,
        numbers: Sequence[float],
    ) -> None:
        self._numbers = numbers
        self._step, self._first, self._lowered, self._body = step, first, lowered, body
        self._structure = pytree.tree_structure(state)
        self._states = self._structure.num_leaves
        self._arguments = len(first.recorder.call_info.requires_grad)
        self._random = torch.Generator().manual_seed(0)
        self._tolerance = TOLERANCE_IN_16_BITS if lowered.rounds else TOLERANCE

    def _normal(self, shape: Sequence[int], random: torch.Generator) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float32)

    def draw(self, is_positive: bool) -> list[Tensor]:
        """Random values for the states, the closed-over tensors, and then each token's inputs."""
        leaves = self._first.tape.leaves
        inputs = leaves[self._states : self._arguments]
        drawn = []
        for _, shape, dtype in (
            *leaves[: self._states],
            *leaves[self._arguments :],
            *inputs * TOKENS,
        ):
            x = self._normal(shape, self._random)
            if dtype == torch.bool:
                x = x > 0
            elif dtype.is_floating_point:
                x = x.sigmoid() if is_positive else x / 2
            else:
                x = 1 + 2 * x.abs()
            drawn.append(x.to(dtype))
        return drawn

    def _run_loop(
        self, states: list[Tensor], closed: list[Tensor], tokens: list[Any]
    ) -> list[Tensor]:
        """Calls the step on each token, and returns every token's next states and outputs.

        Each call is recorded, both to treat casts and devices as tracing did, and to check that the
        tokens make the same calls.
        """
        first = self._first.recorder
        results: list[Tensor] = []
        state = pytree.tree_unflatten([x.clone() for x in states], self._structure)
        order = list(range(self._states))
        recordings: list[Recording] = []
        for token in tokens:
            recorder = Recorder(first.call_info, _ReplayedOutside(first.outside, closed))
            # The step may have kept tensors from earlier calls, such as a mask that it caches.
            for earlier in (self._first, *recordings):
                for x in earlier.recorder.tensors:
                    recorder.adopt(x)
            states, token = pytree.tree_leaves(state), [x.clone() for x in token]
            recording = record(recorder, self._step, state, states, token, user_line())
            recordings.append(recording)
            made = recording.results
            state = pytree.tree_map(Tensor.float, recording.form.unflatten(made)[0])
            # The step may return a dict in another order than it was given. `order` tracks where
            # each of the original states now is, so that results are listed as the spec lists them.
            results += [x.float().clone() for x in (*(made[n] for n in order), *made[len(order) :])]
            order = [recording.form.places[n] for n in order]
        _refuse_if_varying(*(recording.tape for recording in recordings))
        return results

    def _run_spec(
        self, states: list[Tensor], closed: list[Tensor], tokens: list[Any]
    ) -> list[Tensor]:
        """As `_run_loop`, but interprets the spec."""
        results: list[Tensor] = []
        for token in tokens:
            arguments = [*states, *token, *closed, *map(states[0].new_tensor, self._numbers)]
            numbered, cpu = dict(enumerate(arguments)), torch.device("cpu")
            arguments += [recipe.compute(numbered, cpu) for recipe in self._lowered.recipes]
            made = evaluate(self._body, arguments, states[0].dtype)
            carried, shapes = self._body.states, self._first.form.shapes
            wanted = [*shapes_of(carried, shapes), *shapes[self._states :]]
            made = [x.reshape(shape) for x, shape in zip(made, wanted, strict=True)]
            states = join(carried, made[: len(carried)])
            results += [*states, *made[len(carried) :]]
        return results

    def _outcome(self, run: Callable[..., list[Tensor]], drawn: Sequence[Tensor]) -> _Outcome:
        """Calls `_run_loop` or `_run_spec`, and differentiates a random projection of results."""
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in drawn]
        inputs = self._arguments - self._states
        shared = len(leaves) - TOKENS * inputs
        tokens = [leaves[shared + n * inputs :][:inputs] for n in range(TOKENS)]
        values = run(leaves[: self._states], leaves[self._states : shared], tokens)
        random = torch.Generator().manual_seed(1)
        sources = [x for x in leaves if x.requires_grad]
        # The sum starts from a leaf, so that the loss requires a gradient even if no result does.
        loss = sum(((x * self._normal(x.shape, random)).sum() for x in values), sources[0].sum())
        outcome = {("values", n): x.detach() for n, x in enumerate(values)}
        if not self._first.recorder.has_checkable_gradients:
            return outcome
        # PyTorch may have no gradient to compare with, as when a saved tensor was changed in place.
        with contextlib.suppress(RuntimeError):
            gradients = torch.autograd.grad(loss, sources, materialize_grads=True)
            outcome |= {("gradients", n): x for n, x in enumerate(gradients)}
        return outcome

    def _loop_outcome(self, drawn: Sequence[Tensor]) -> _Outcome:
        outcome = self._outcome(self._run_loop, drawn)
        if ("gradients", 0) not in outcome:
            # Autograd failed, probably because the step changed a saved tensor in place. Retry with
            # hooks that save copies. That fails too if the step uses `torch.func.grad`, which
            # forbids such hooks, and then only the values are compared.
            saves_copies = torch.autograd.graph.saved_tensors_hooks(Tensor.clone, lambda x: x)
            with contextlib.suppress(RuntimeError), saves_copies:
                outcome = self._outcome(self._run_loop, drawn)
        return outcome

    def _jittered(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        return (x * (1 + JITTER * self._normal(x.shape, self._random))).to(x.dtype)

    def differences(self, drawn: Sequence[Tensor]) -> tuple[set[str], bool]:
        """Returns which of "values" and "gradients" differ, and whether the loop's were finite."""
        try:
            want = self._loop_outcome(drawn)
        except RuntimeError as error:
            has_integers = self._lowered.recipes or any(is_integer(x.dtype) for x in drawn)
            if isinstance(error, NotImplementedError) or not has_integers:
                raise
            # Random integers can be out of range, as for `one_hot` or the ops of a recipe.
            return set(), True
        got = self._outcome(self._run_spec, drawn)
        # A sum is finite only if all its terms are.
        not_finite = {kind for (kind, _), x in want.items() if not x.sum().isfinite()}
        suspects = {}
        for key, y in want.items():
            # The scale has a floor, since a result that cancels to zero still has the rounding
            # error of its terms, which are near 1.
            allowed = self._tolerance * max(_largest(y), 1e-2)
            is_defined = key[0] == "values" or "values" not in not_finite
            if is_defined and key in got and (excess := _distance(got[key], y) - allowed) > 0:
                suspects[key] = excess
        if not suspects:
            return set(), not not_finite

        # Estimate the rounding noise in two ways: by how far the spec in f32 is from the spec in
        # f64, and by how much the difference changes when the values are jittered.
        exact = self._outcome(
            self._run_spec, [x.double() if x.is_floating_point() else x for x in drawn]
        )
        nearby = [self._jittered(x) for x in drawn]
        near_want, near_got = self._loop_outcome(nearby), self._outcome(self._run_spec, nearby)
        differing = set()
        for key in suspects.keys() & near_want.keys() & near_got.keys() & exact.keys():
            gap, near_gap = got[key] - want[key], near_got[key] - near_want[key]
            noise = max(_distance(exact[key], got[key]), _distance(near_gap, gap))
            if suspects[key] > MARGIN * noise:
                differing.add(key[0])
        return differing, not not_finite


def _hidden_change(tape: Tape) -> Line | None:
    """The line of an in-place change that autograd does not see, if there is one.

    Such a change is made under `no_grad`, or through `detach()` or `.data`.
    """
    detached: set[int] = set()
    for entry in tape.entries:
        is_detached = not detached.isdisjoint(operands_of(entry)[:1])
        if is_in_place(entry) and (is_detached or not entry.has_gradient):
            return entry.line
        if is_detached or entry.name == "detach":
            detached.update(entry.results)
    return None


def _refuse_if_varying(first: Tape, second: Tape) -> None:
    """Raises unless two tokens made the same calls with the same constant arguments.

    The order of the calls is ignored, since it may follow that of a dict that the step reorders.
    """
    calls = [
        collections.Counter(
            (entry.line, entry.function, _without_value_ids((entry.args, entry.kwargs)))
            for entry in tape.entries
            # Autograd adds ops of its own, depending on which tensors need gradients.
            if not isinstance(entry.function, OpOverload)
        )
        for tape in (first, second)
    ]
    unmatched = (calls[0] - calls[1]) + (calls[1] - calls[0])
    if unmatched:
        line, _, _ = next(iter(unmatched))
        raise line.refuse(_VARIES)


def _without_value_ids(frozen: Any) -> Any:
    """Blanks the tensors in frozen arguments, since each recording numbers them differently."""
    if isinstance(frozen, int):
        return None
    is_nested = isinstance(frozen, tuple) and frozen[:1] not in ((int,), (bool,))
    return tuple(map(_without_value_ids, frozen)) if is_nested else frozen


def verify(
    step: Callable[..., Any],
    state: Any,
    first: Recording,
    lowered: Lowered,
    body: ScanBody,
    numbers: Sequence[float],
    line: Line,
) -> str | None:
    """Raises `NotImplementedError` if the spec's values differ from those of a loop.

    If only the gradients differ, the spec still serves for inference. This then returns the message
    to raise when a call needs gradients. It returns None if everything agrees.

    Args:
        numbers: The values of the Python floats that have become arguments of the spec.
    """
    comparison = _Comparison(step, state, first, lowered, body, numbers)
    differing: set[str] = set()
    # Positive values are tried if the others leave the step's domain, as for a log or a root.
    for is_positive in (False, True):
        differing, is_conclusive = comparison.differences(comparison.draw(is_positive))
        # Rounding can push a value across a discontinuity, such as a comparison, but it will not do
        # so in every draw.
        for _ in range(DRAWS - 1):
            if differing:
                differing &= comparison.differences(comparison.draw(is_positive))[0]
        if differing or is_conclusive:
            break
    if not differing:
        return None
    if "values" not in differing and (place := _hidden_change(first.tape)):
        return f"{place}: this hides a change in place from autograd; compute a new tensor"
    reason = (
        "of the traced step differ from those of a loop over it, on random inputs; a step must "
        "depend only on its arguments, and on tensors that it does not change"
    )
    if "values" in differing:
        raise line.refuse(f"the values {reason}")
    return f"{line}: the gradients {reason}"
