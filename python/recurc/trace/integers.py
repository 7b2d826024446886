"""Handles integer arithmetic in a step, although a spec has no integer type.

A spec holds an integer as an f32, which is exact for small values such as counts and positions. So
the tracer tracks a bound on the magnitude of each integer tensor, and an op has one of three fates:

1. It enters the spec, if the bounds show that f32 gives exactly PyTorch's result.
2. Otherwise, if it depends on no floating argument, it gets a `Recipe`. PyTorch computes it for all
   tokens before the launch, and the spec reads it as an input. The difference of two int64
   timestamps is an example.
3. Otherwise it is refused.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurc.trace import algebra as a
from recurc.trace.algebra import Node, Scalar
from recurc.trace.elementwise import COMPARISONS, floor
from recurc.trace.moves import MOVES, Rule
from recurc.trace.tape import map_arguments

#: The largest integer that a spec computes with. f32 is exact up to 2^24, but `_quotient` needs a
#: few spare bits to round down correctly.
MAX_EXACT = 2**20

_INEXACT = (
    "f32 cannot hold every value of this integer arithmetic; convert the integers with float() "
    "before they meet values that depend on floats"
)


class Recipe:
    """How PyTorch computes a tensor from constants and integer or boolean arguments alone.

    It is a deferred call, whose `args` and `kwargs` have a `Recipe` or an `Argument` for each
    tensor.
    """

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        parts: list[Any] = []
        map_arguments(parts.append, (args, kwargs))
        #: The numbers of the arguments that it reads.
        self.arguments: frozenset[int] = frozenset().union(
            *(x.arguments for x in parts if isinstance(x, (Recipe, Argument)))
        )

    def compute(self, arguments: Mapping[int, Tensor], device: torch.device) -> Tensor:
        """Evaluates the recipe, given the tensors for its `arguments` by number."""
        known: dict[Recipe, Any] = {}

        def value_of(x: Any) -> Any:
            if isinstance(x, Argument):
                return arguments[x.number]
            if not isinstance(x, Recipe):
                return device if isinstance(x, torch.device) else x
            if x not in known:
                args, kwargs = map_arguments(value_of, (x.args, x.kwargs))
                known[x] = x.function(*args, **kwargs)
            return known[x]

        return value_of(self)


class Argument:
    """A leaf of a recipe: the step's argument with this number."""

    def __init__(self, number: int) -> None:
        self.number, self.arguments = number, frozenset([number])


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def bound_of_type(dtype: torch.dtype) -> float:
    """The bound for a tensor of which only the dtype is known, such as an input."""
    if is_integer(dtype):
        return max(torch.iinfo(dtype).max, -torch.iinfo(dtype).min)
    return 1 if dtype == torch.bool else 0


def _quotient(x: Scalar, y: Scalar) -> Node:
    """Floor division of integers, as floor((x + 0.5) / y).

    Without the half, a division that rounds slightly low would turn an exact quotient n into n − 1.
    """
    return floor(a.div(a.add(x, 0.5), y))


#: For integer results, these take precedence over `RULES`. `bound_of_result` allows them only if
#: the divisor is a positive Python number.
INTEGER_RULES: dict[str, Rule] = {
    "floor_divide": lambda shape, x, y: a.pointwise(_quotient, shape, x, y),
    "remainder": lambda shape, x, y: a.pointwise(
        lambda n: a.sub(n, a.mul(_quotient(n, y), y)), shape, x
    ),
}


class Operand(NamedTuple):
    """What `bound_of_result` needs to know about a tensor operand."""

    dtype: torch.dtype
    #: An upper bound on its magnitude. It is 0 for a float, except for an f64 that was converted
    #: from integers too large for f32.
    bound: float
    #: Its number of elements.
    size: int


#: Ops that only pick or negate entries of their operands. Rounding to f32 before or after such an
#: op gives the same result, so they are safe for integers of any size.
_SELECTING = {
    *MOVES,
    *("_to_copy", "copy", "detach", "where", "constant_pad_nd", "abs", "neg", "sign", "sgn"),
    *("maximum", "minimum", "clamp", "clamp_min", "clamp_max", "amax", "amin", "relu", "round"),
    *("full", "full_like", "new_full", "fill", "scalar_tensor"),
}


def _arithmetic_bound(name: str, tensors: Sequence[Operand], numbers: Sequence[float]) -> float:
    """A bound on an integer op's result and all its partial results, or infinity if unknown."""
    bounds = [x.bound for x in tensors] + [abs(x) for x in numbers]
    if name in ("add", "sub", "rsub"):
        return sum(bounds[:2]) * math.prod(max(x, 1) for x in bounds[2:])
    if name == "arange":
        # Its entries lie between its start and its end.
        return 2 * max(bounds)
    if name == "mul":
        return math.prod(bounds)
    if name in ("sum", "cumsum", "mm", "bmm", "mv", "dot"):
        return math.prod(x.bound for x in tensors) * tensors[0].size
    if name in ("prod", "cumprod") and bounds[0] <= MAX_EXACT:
        # This many factors of 2 already exceed the limit, and more could overflow a float.
        return max(bounds[0], 1) ** min(tensors[0].size, MAX_EXACT.bit_length())
    if name in ("max", "min", "argmax", "argmin"):
        return max(tensors[0].bound, tensors[0].size)
    if len(tensors) == len(numbers) == 1 and numbers[0] > 0:
        if name in INTEGER_RULES:
            return max(bounds)
        if name == "pow" and numbers[0] <= 4 and bounds[0] <= MAX_EXACT:
            return bounds[0] ** numbers[0]
    return math.inf


def bound_of_result(
    name: str, dtype: torch.dtype, tensors: Sequence[Operand], numbers: Sequence[float]
) -> float:
    """Returns the bound of an op's result, or raises `Unsupported` if f32 might get it wrong.

    Args:
        name: The name of the ATen op.
        dtype: The dtype of the result.
        tensors: The operands that are tensors.
        numbers: The operands that are Python numbers.
    """
    largest = max((x.bound for x in tensors), default=0)
    types = {x.dtype for x in tensors}
    if name in COMPARISONS:
        # PyTorch itself rounds an integer that it compares with an f32.
        is_rounded = any(x.is_floating_point for x in types - {torch.float64})
        is_rounded = is_rounded and torch.float64 not in types
        # Rounding to f32 cannot change the order of a large integer and a small one, so one side
        # may be large. That does not hold in f64, where a large integer may meet a fraction.
        bounds = [x.bound for x in tensors] + [abs(x) for x in numbers]
        is_fraction = torch.float64 in types and largest > MAX_EXACT
        if not is_rounded and (min(bounds) > MAX_EXACT or is_fraction):
            raise a.Unsupported(_INEXACT)
    if dtype == torch.bool:
        return 1
    if dtype.is_floating_point:
        if dtype != torch.float64 or largest <= MAX_EXACT:
            return 0
        # PyTorch's f64 still holds this large integer exactly, and arithmetic such as a later
        # difference would expose the digits that f32 loses.
        if name not in _SELECTING:
            raise a.Unsupported(_INEXACT)
        return largest

    # The integer result of these ops on floats is an index.
    if name in ("max", "min", "argmax", "argmin") and tensors[0].dtype.is_floating_point:
        return tensors[0].size
    if any(x.is_floating_point for x in types) or any(x % 1 for x in numbers):
        raise a.Unsupported
    if name in _SELECTING:
        bound = max([largest, *(abs(x) for x in numbers if name not in MOVES)])
    else:
        bound = _arithmetic_bound(name, tensors, numbers)
        if bound > MAX_EXACT:
            raise a.Unsupported(_INEXACT)
    # PyTorch's integers wrap around on overflow, and f32 does not. So the result must fit its
    # dtype, which is certain if the op only passes on entries that already have that dtype.
    limits = torch.iinfo(dtype)
    is_kept = types == {dtype} and (name in MOVES or name in ("detach", "copy", "_to_copy"))
    is_kept = is_kept or (name == "where" and types == {dtype, torch.bool})
    may_be_negative = name in ("sub", "rsub", "neg") or any(x < 0 for x in numbers)
    may_be_negative = may_be_negative or any(x.is_signed for x in types)
    if not is_kept and (bound > limits.max or (limits.min == 0 and may_be_negative)):
        raise a.Unsupported(_INEXACT)
    return bound
