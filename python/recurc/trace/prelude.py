"""Repeats a step's work on closed-over tensors, without running the step.

`Outside` has logged that work, such as `torch.exp(-A)`, while the step was recorded. A compiled
step does it again in each call, so that it sees the present values of A, and A gets its gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurc.trace.isolation import Caller
from recurc.trace.outside import Outside
from recurc.trace.tape import map_arguments, tensors_in


class _Slot:
    """Takes the place of a tensor: one of the watched ones, or else a result of an earlier call."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Call(NamedTuple):
    function: Callable[..., Any]
    #: Its positional and keyword arguments, with a `_Slot` for each tensor.
    arguments: Any
    has_gradient: bool
    #: The shapes of the tensors that it returned.
    shapes: list[torch.Size]


class Prelude:
    """The calls that lead from the watched tensors to the closed-over inputs of a spec.

    It holds no tensors, so it keeps no autograd graph alive.
    """

    def __init__(self, outside: Outside, watched: Sequence[Tensor]) -> None:
        #: If the calls cannot be repeated, the reason.
        self.obstacle = outside.obstacle
        #: The numbers of the watched tensors whose values it reads.
        self.used: set[int] = set()
        self._dtype = outside.dtype
        numbers, count = {id(x): n for n, x in enumerate(watched)}, len(watched)

        def slot_of(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if id(x) not in numbers:
                self.obstacle = "a tensor that none of its variables refers to"
                return None
            if numbers[id(x)] < len(watched):
                self.used.add(numbers[id(x)])
            return _Slot(numbers[id(x)])

        self._calls = []
        for call in outside.calls:
            arguments, made = (
                map_arguments(slot_of, (call.args, call.kwargs)),
                tensors_in(call.result),
            )
            self._calls.append(
                _Call(call.function, arguments, call.has_gradient, [x.shape for x in made])
            )
            for x in made:
                numbers.setdefault(id(x), count)
                count += 1
        self._results = [slot_of(x) for x in outside.closed_over]

    def run(self, watched: Sequence[Tensor]) -> list[Tensor] | None:
        """The closed-over inputs, or None if one of the calls now gives another shape."""
        tensors = list(watched)

        def read(x: Any) -> Any:
            return tensors[x.number] if isinstance(x, _Slot) else x

        if self._calls:
            with Caller() as caller:
                outside = Outside(caller, self._dtype)
                for function, arguments, has_gradient, shapes in self._calls:
                    with torch.set_grad_enabled(has_gradient):
                        made = tensors_in(
                            outside.call("", function, *map_arguments(read, arguments))
                        )
                    if [x.shape for x in made] != shapes:
                        return None
                    tensors += made
        return [read(x) for x in self._results]
