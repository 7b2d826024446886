"""Turns a Python float that keeps changing from call to call into an argument of the spec.

A float in a step is normally a constant of its spec, which the compiler can fold. But a scheduled
learning rate would then compile a kernel in every call. So tapes that differ only in their floats
share a history, and a float that has had several values is replaced with a new scalar leaf.

This looks only at what reaches PyTorch. So it does not matter whether the float is closed over, an
input, or computed from those in Python, as `1 - math.exp(-rate)` is.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from recurc.trace.elementwise import clamp_ties
from recurc.trace.tape import Entry, Leaf, Tape, operands_of

#: A float becomes an argument when it takes this many different values. Two are common without any
#: schedule, as for training and evaluation, and each then keeps its constant.
VALUES_OF_AN_ARGUMENT = 3
#: The histories are cleared when there are this many.
MAX_HISTORIES = 256

#: Functions that give the same values and gradients for a scalar tensor as for a number, by their
#: names without underscores.
_TAKE_TENSORS = {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "subtract", "mul", "rmul", "imul", "multiply"),
    *("div", "rdiv", "idiv", "truediv", "rtruediv", "itruediv", "divide", "true_divide"),
    *("pow", "rpow", "ipow", "lerp", "where", "masked_fill", "lt", "le", "gt", "ge", "eq", "ne"),
}
#: With any other operand, such as an integer or a bf16 scalar, the result's type could change.
_OPERAND_TYPES = (torch.float32, torch.complex64, torch.bool)

#: Where a float is: the number of its entry, and its position or keyword there.
Site = tuple[int, int | str]
#: By tape without its floats, the values that each site has had.
_histories: dict[Any, dict[Site, set[str]]] = {}


@dataclasses.dataclass(frozen=True)
class _WithFactor:
    """Calls `add`, `addcmul` or the like, with its factor multiplied into its second operand."""

    function: Callable[..., Tensor]

    def __call__(self, x: Tensor, y: Any, *rest: Any, alpha: Any = 1, value: Any = 1) -> Tensor:
        return self.function(x, y * alpha * value, *rest)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """`clamp` with the gradient that it has at a bound that is a number, not a tensor."""
    passes_ties = clamp_ties().at_number == 1
    if min is not None:
        x = torch.where(x < min if passes_ties else x <= min, min, x)
    if max is not None:
        x = torch.where(x > max if passes_ties else x >= max, max, x)
    return x


def _clamp_max(x: Tensor, max: Any) -> Tensor:
    return _clamp(x, None, max)


def _leaky_relu(x: Tensor, negative_slope: Any, inplace: bool = False) -> Tensor:
    result = torch.where(x > 0, x, x * negative_slope)
    return x.copy_(result) if inplace else result


_REPLACEMENTS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    "clamp_max": _clamp_max,
    "leaky_relu": _leaky_relu,
}


def _function_of_tensors(entry: Entry, tensors: Sequence[Tensor]) -> Callable[..., Any] | None:
    """What to call in the entry's place if its floats are tensors, or None if nothing will do."""
    function, name = entry.function, entry.name
    if isinstance(function, OpOverload):
        function, name = function.overloadpacket, function.overloadpacket.__name__
    keywords = {keyword for keyword, _ in entry.kwargs[1]}
    if any(tensors[n].dtype not in _OPERAND_TYPES for n in operands_of(entry)) or "out" in keywords:
        return None
    if name.rstrip("_") in ("add", "sub", "addcmul", "addcdiv") and keywords <= {"alpha", "value"}:
        return _WithFactor(function)
    if name.strip("_") in _TAKE_TENSORS and "alpha" not in keywords:
        return function
    return _REPLACEMENTS.get(name)


def _floats_of(tape: Tape) -> dict[Site, str]:
    """The floats among the arguments of the tape's calls, as `freeze` has written them."""
    return {
        (number, place): x[1]
        for number, entry in enumerate(tape.entries)
        for place, x in (*enumerate(entry.args[1]), *entry.kwargs[1])
        if isinstance(x, tuple) and x[0] is float
    }


def _replaced(tape: Tape, changes: dict[Site, Any]) -> list[Entry]:
    """The tape's entries, with other frozen arguments at these sites."""
    entries = list(tape.entries)
    for n in {number for number, _ in changes}:
        args = tuple(changes.get((n, place), x) for place, x in enumerate(entries[n].args[1]))
        kwargs = tuple((name, changes.get((n, name), x)) for name, x in entries[n].kwargs[1])
        entries[n] = entries[n]._replace(args=(tuple, args), kwargs=(dict, kwargs))
    return entries


def with_float_arguments(
    tape: Tape, tensors: Sequence[Tensor], context: Any
) -> tuple[Tape, list[float]]:
    """Returns a tape with a last leaf for each float that keeps changing, and those floats.

    Args:
        tape: A tape for which there is no spec yet.
        tensors: Its stand-ins, by value id.
        context: The rest of the key under which its spec is cached.
    """
    floats = _floats_of(tape)
    if not floats:
        return tape, []
    key = tape._replace(entries=tuple(_replaced(tape, dict.fromkeys(floats)))), context
    if len(_histories) >= MAX_HISTORIES and key not in _histories:
        _histories.clear()
    history = _histories.setdefault(key, {site: set() for site in floats})
    value_ids: dict[Site, int] = {}
    functions = {}
    for site, value in floats.items():
        if len(history[site]) < VALUES_OF_AN_ARGUMENT:
            history[site].add(value)
        if len(history[site]) < VALUES_OF_AN_ARGUMENT:
            continue
        entry = tape.entries[site[0]]
        if function := _function_of_tensors(entry, tensors):
            functions[site[0]], value_ids[site] = function, len(tensors) + len(value_ids)
        else:
            warnings.warn(
                f"{entry.line}: a float that is given to {entry.name} keeps changing, and each "
                "value compiles a kernel; write this with operators, which take any value",
                stacklevel=1,
            )
    entries = _replaced(tape, value_ids)
    for number, function in functions.items():
        entries[number] = entries[number]._replace(function=function)
    leaves = [Leaf(value_id, (), torch.float32) for value_id in value_ids.values()]
    numbers = [float.fromhex(floats[site]) for site in value_ids]
    return Tape((*tape.leaves, *leaves), tuple(entries), tape.results), numbers
