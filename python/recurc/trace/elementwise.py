"""The rules that translate ATen's elementwise ops into scalar expressions.

The compiler differentiates the expression, not the original op. So each is written to give
PyTorch's gradient at ties, bounds and zeros too. The tools for that are `detach`, and `select`,
which passes no gradient to the side that it does not take.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from recurc.trace import algebra as a
from recurc.trace.algebra import Node, Scalar

#: Above this, log(1 + exp(x)) and x are the same number in f32.
_SOFTPLUS_IS_LINEAR = 17
#: Integer powers up to this are written as products, which are faster and more accurate than powf.
_MAX_FACTORS = 4
#: The terms of the series of atan(t) that reach the precision of f64 for |t| ≤ tan(π/16).
_ARCTANGENT_TERMS = 11


class ClampTies(NamedTuple):
    """The share of the gradient that each operand of `clamp` gets when operands are equal.

    These differ between versions of PyTorch, so `clamp_ties` measures them.
    """

    #: The share of x where it equals a bound that is a Python number: 0 or 1.
    at_number: float
    #: The share of x where it equals a bound that is a tensor: 1/2 or 1.
    at_tensor: float
    #: The share of the lower bound, where it equals the upper one and x is below both: 0 or 1.
    of_equal_bounds: float


@functools.cache
def clamp_ties() -> ClampTies:
    """Measures the installed PyTorch's gradients of `clamp` at ties.

    This needs autograd, so the first call must not come from inside a dispatch mode. `lower` makes
    that call beforehand.
    """
    x, bound = (torch.zeros((), dtype=torch.float32, requires_grad=True) for _ in range(2))
    cases = (x.clamp(min=0), x), (x.clamp(min=bound), x), ((bound - 1).clamp(x, bound), x)
    return ClampTies(*(torch.autograd.grad(*case)[0].item() for case in cases))


def _bounded(x: Scalar, low: Scalar | None, high: Scalar | None, passes_ties: bool) -> Node:
    """Clamps x with selects. `passes_ties` says whether x gets the gradient at a bound."""
    below, above = ("olt", "ogt") if passes_ties else ("ole", "oge")
    if low is not None:
        x = a.select(a.compare(below, x, low), low, x)
    if high is not None:
        x = a.select(a.compare(above, x, high), high, x)
    return a.as_number(x)


def _clamp(x: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Node:
    ties = clamp_ties()
    bounds = [bound for bound in (min, max) if isinstance(bound, Node)]
    if not bounds:
        return _bounded(x, min, max, ties.at_number == 1)
    if ties.at_tensor == 1:
        result = _bounded(x, min, max, True)
        # A NaN in a bound fails every comparison, but reaches PyTorch's result.
        for bound in bounds:
            result = a.select(_is_nan(bound), a.detach(bound), result)
    else:
        # These two ops give each operand half of the gradient at a tie.
        result = a.as_number(x) if min is None else a.apply("arith.maximumf", x, min)
        result = result if max is None else a.apply("arith.minimumf", result, max)
    if min is None or max is None:
        return result
    pinned = _bounded(x, min if ties.of_equal_bounds else a.detach(min), max, True)
    return a.select(a.compare("oeq", min, max), pinned, result)


def power(x: Scalar, y: Scalar) -> Node:
    if not isinstance(y, Node):
        if y in (0.5, -0.5):
            return a.apply("math.sqrt" if y > 0 else "math.rsqrt", x)
        if y in range(-_MAX_FACTORS, _MAX_FACTORS + 1):
            factor = x if y >= 0 else a.div(1, x)
            return a.mul(*[factor] * abs(int(y)))
        return a.apply("math.powf", x, y)
    if not isinstance(x, Node) and 0 < x < math.inf and x != 1:
        return a.apply("math.exp2", y) if x == 2 else a.apply("math.exp", a.mul(y, math.log(x)))
    # PyTorch gives x no gradient where y = 0, and y none where x = 0 and y ≥ 0. In both cases the
    # usual formula can give 0 · ∞, which is NaN.
    base = a.select(is_zero(y), a.detach(x), x)
    exponent = a.select(a.both(is_zero(x), a.compare("oge", y, 0)), a.detach(y), y)
    return a.apply("math.powf", base, exponent)


def root(x: Scalar, degree: float) -> Node:
    """x to the power 1 / degree, with a gradient of zero at x = 0, as in PyTorch's norms."""
    return a.select(is_zero(x), 0, power(a.select(is_zero(x), 1, x), 1 / degree))


def _elu(x: Scalar, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    is_positive = a.compare("ogt", x, 0)
    # The side that is not taken must not overflow, or its gradient would be 0 · ∞.
    below = a.apply("math.expm1", a.mul(input_scale, a.select(is_positive, 0, x)))
    return a.mul(scale, a.select(is_positive, x, a.mul(alpha, below)))


def _softplus(x: Scalar, beta: float = 1, threshold: float = 20) -> Node:
    scaled = a.mul(x, beta)
    smooth = a.apply("rec.softplus", scaled)
    smooth = smooth if beta == 1 else a.div(smooth, beta)
    if threshold >= _SOFTPLUS_IS_LINEAR:
        return smooth
    return a.select(a.compare("ogt", scaled, threshold), x, smooth)


def floor(x: Scalar) -> Node:
    return a.apply("math.floor", a.detach(x))


def _nearest_integer(size: Node) -> Node:
    """Rounds a number that is not negative. A half goes to the even neighbour."""
    below = floor(size)
    excess, is_odd = a.sub(size, below), a.sub(below, a.mul(floor(a.mul(below, 0.5)), 2))
    goes_up = a.either(a.compare("ogt", excess, 0.5), a.both(a.compare("oeq", excess, 0.5), is_odd))
    return a.add(below, goes_up)


def _round(x: Scalar, decimals: int = 0) -> Node:
    value, scale = a.detach(x), 10.0 ** abs(decimals)
    scaled = a.mul(value, scale) if decimals >= 0 else a.div(value, scale)
    nearest = a.apply("math.copysign", _nearest_integer(absolute(scaled)), value)
    return a.div(nearest, scale) if decimals > 0 else a.mul(nearest, scale)


def _unit_with_sign_of(x: Scalar) -> Node:
    return a.apply("math.copysign", 1, a.detach(x))


def has_sign_bit(x: Scalar) -> Node:
    """Whether x is negative or −0."""
    return a.compare("olt", _unit_with_sign_of(x), 0)


def _arctangent_up_to_one(t: Node) -> Node:
    """atan(t) for t in [0, 1], for which a spec has no op.

    atan(t) = 2 atan(t / (1 + √(1 + t²))) halves the angle twice, and a short series does the rest.
    """
    for _ in range(2):
        t = a.div(t, a.add(1, a.apply("math.sqrt", a.add(1, a.mul(t, t)))))
    square, series = a.mul(t, t), a.constant(1 / (2 * _ARCTANGENT_TERMS - 1))
    for n in reversed(range(_ARCTANGENT_TERMS - 1)):
        series = a.sub(1 / (2 * n + 1), a.mul(square, series))
    return a.mul(4, t, series)


def _atan2(y: Scalar, x: Scalar) -> Node:
    """Folds the point into the first octant, and unfolds its angle.

    The signs are taken off by multiplying, since `abs` would have no gradient on the axes.
    """
    height, width = (a.mul(z, _unit_with_sign_of(z)) for z in (y, x))
    is_steep = a.compare("ogt", height, width)
    smaller, larger = a.select(is_steep, width, height), a.select(is_steep, height, width)
    # The ratio is 0 at the origin, and 1 if both are infinite. Neither has a gradient.
    is_infinite = a.both(*(a.compare("oeq", z, math.inf) for z in (smaller, larger)))
    is_special = a.either(a.both(is_zero(smaller), is_zero(larger)), is_infinite)
    ratio = a.div(a.select(is_special, is_infinite, smaller), a.select(is_special, 1, larger))
    angle = _arctangent_up_to_one(ratio)
    angle = a.select(is_steep, a.sub(math.pi / 2, angle), angle)
    angle = a.select(has_sign_bit(x), a.sub(math.pi, angle), angle)
    return a.mul(angle, _unit_with_sign_of(y))


def _remainder(x: Scalar, y: Scalar) -> Node:
    if not isinstance(y, Node) and 0 < y < math.inf:
        return Node("rec.wrap", [a.as_number(x)], value=float(y))
    return a.sub(x, a.mul(y, floor(a.div(x, y))))


def _divide(x: Scalar, y: Scalar, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise a.Unsupported
    return a.div(x, y)


def absolute(x: Scalar) -> Node:
    return a.apply("math.absf", x)


def _sign(x: Scalar) -> Node:
    return a.sub(a.compare("ogt", x, 0), a.compare("olt", x, 0))


def is_zero(x: Scalar) -> Node:
    return a.compare("oeq", x, 0)


def _is_nan(x: Scalar) -> Node:
    return a.compare("une", x, x)


def _differ(x: Scalar, y: Scalar) -> Node:
    return Node("arith.xori", [a.as_mask(x), a.as_mask(y)])


class Format(NamedTuple):
    """A floating type that is narrower than f32."""

    mantissa_bits: int
    least_exponent: int
    largest: float
    #: What PyTorch's cast gives for a finite number that is too large, and for infinity. Some 8-bit
    #: types have no infinity.
    overflow: float
    infinity: float


@functools.cache
def format_of(dtype: torch.dtype) -> Format:
    limits = torch.finfo(dtype)
    beyond = torch.tensor([torch.finfo(torch.float32).max, math.inf], dtype=torch.float32)
    least_exponent = round(math.log2(limits.smallest_normal))
    # `limits.eps` is wrong for one of the 8-bit types, so the bits are counted.
    steps = torch.tensor([1 + 2.0**-bits for bits in range(1, 24)], dtype=torch.float32)
    mantissa_bits = int((steps.to(dtype).float() == steps).sum())
    return Format(mantissa_bits, least_exponent, limits.max, *beyond.to(dtype).float().tolist())


def rounded(x: Node, format: Format) -> Node:
    """Emulates a cast to a narrower type in f32 arithmetic, rounding to nearest with ties to even.

    With e = floor(log2 |x|), the type's values near x are multiples of 2^(e − mantissa_bits). So
    |x| is scaled to count those units, rounded to an integer, and scaled back. The gradient passes
    straight through, unrounded.
    """
    value = a.detach(x)
    size = absolute(value)
    # Next to a power of two, log2 may be off by an ulp and give the wrong exponent. That is
    # harmless, since x rounds to that power with either exponent. The exponent is clamped to ±126,
    # because a GPU would flush 2^-127 to zero.
    exponent = _bounded(
        floor(a.apply("math.log2", size)), max(format.least_exponent, -126), 126, True
    )
    per_step = 2.0**format.mantissa_bits
    steps = a.mul(size, a.apply("math.exp2", a.apply("arith.negf", exponent)), per_step)
    nearest = a.mul(_nearest_integer(steps), 1 / per_step, a.apply("math.exp2", exponent))
    nearest = a.select(a.compare("ogt", nearest, format.largest), format.overflow, nearest)
    is_infinite = a.compare("oeq", size, math.inf)
    result = a.apply("math.copysign", a.select(is_infinite, format.infinity, nearest), value)
    return a.add(result, a.tangent(x))


#: The `arith.cmpf` predicate for each of ATen's comparisons.
COMPARISONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
_IN_MATH_DIALECT = "exp exp2 expm1 log log2 log1p tanh sqrt rsqrt sin cos erf copysign"
_LOGIC: dict[str, Callable[..., Node]] = {
    "and": a.both,
    "or": a.either,
    "xor": _differ,
    "not": is_zero,
}

#: By the name of the ATen op. The arguments are those of its schema.
ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(a.apply, f"math.{name}") for name in _IN_MATH_DIALECT.split()},
    **{name: functools.partial(a.apply, f"rec.{name}") for name in ("sigmoid", "silu", "detach")},
    **{name: functools.partial(a.compare, kind) for name, kind in COMPARISONS.items()},
    # The bitwise rules are right only for booleans. `integers` keeps them from integer operands.
    **{f"{kind}_{name}": rule for kind in ("logical", "bitwise") for name, rule in _LOGIC.items()},
    "add": lambda x, y, alpha=1: a.add(x, a.mul(y, alpha)),
    "sub": lambda x, y, alpha=1: a.sub(x, a.mul(y, alpha)),
    "rsub": lambda x, y, alpha=1: a.sub(y, a.mul(x, alpha)),
    "mul": a.mul,
    "div": _divide,
    "reciprocal": lambda x: a.div(1, x),
    "remainder": _remainder,
    "pow": power,
    "neg": functools.partial(a.apply, "arith.negf"),
    "_neg_view": functools.partial(a.apply, "arith.negf"),
    "abs": absolute,
    "sign": _sign,
    "sgn": _sign,
    "floor": floor,
    "ceil": lambda x: a.apply("math.ceil", a.detach(x)),
    "round": _round,
    "atan2": _atan2,
    "atan": lambda x: _atan2(x, 1),
    "isnan": _is_nan,
    "maximum": functools.partial(a.apply, "arith.maximumf"),
    "minimum": functools.partial(a.apply, "arith.minimumf"),
    "where": a.select,
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "hardtanh": lambda x, min_val=-1, max_val=1: _bounded(x, min_val, max_val, False),
    "relu": lambda x: _bounded(x, 0, None, False),
    "elu": _elu,
    "softplus": _softplus,
}
