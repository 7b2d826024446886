"""Lowers ops on complex tensors to ops on their real and imaginary parts.

PyTorch's gradient of a complex tensor is that of its real part plus i times that of its imaginary
part. So differentiating the real arithmetic gives it, with no further rule.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurc.trace.algebra import Unsupported
from recurc.trace.moves import MOVES
from recurc.trace.tape import map_arguments, tensors_in

#: A real tensor or a Python number.
Part = Any
#: Whole powers up to this are written as products, which unlike exp(n log z) are exact at zero.
_MAX_FACTORS = 16


def _is_zero(x: Part) -> bool:
    return not isinstance(x, Tensor) and x == 0


def _plus(x: Part, y: Part) -> Part:
    if _is_zero(x) or _is_zero(y):
        return y if _is_zero(x) else x
    return x + y


def _minus(x: Part, y: Part) -> Part:
    return _plus(x, -y) if _is_zero(x) or _is_zero(y) else x - y


def _as_tensor(x: Part) -> Tensor:
    return x if isinstance(x, Tensor) else torch.full((), x, dtype=torch.float32)


class Pair:
    """A complex value. A part that is the number 0, as of a real operand, adds no terms to it."""

    def __init__(self, real: Part, imag: Part = 0, size: Tensor | None = None) -> None:
        self.real, self.imag = real, imag
        #: The absolute value, if it is known without a square root, as for the decay exp(z).
        self.size = size

    def with_shape(self, shape: Sequence[int]) -> "Pair":
        """The same with contiguous f32 parts, which allow any view that the complex tensor does."""

        def whole(x: Part) -> Tensor:
            return _as_tensor(x).to(torch.float32).expand(shape).contiguous()

        imag = 0 if _is_zero(self.imag) else whole(self.imag)
        return Pair(whole(self.real), imag, None if self.size is None else whole(self.size))

    def tensors(self) -> tuple[Tensor, Tensor]:
        real = _as_tensor(self.real)
        return real, torch.zeros_like(real) if _is_zero(self.imag) else _as_tensor(self.imag)


def _pair(x: Any) -> Pair:
    if isinstance(x, Pair):
        return x
    return Pair(x.to(torch.float32)) if isinstance(x, Tensor) else Pair(x.real, x.imag)


def _product(x: Any, y: Any, multiply: Callable[[Part, Part], Part] = lambda x, y: x * y) -> Pair:
    def times(left: Part, right: Part) -> Part:
        return 0 if _is_zero(left) or _is_zero(right) else multiply(left, right)

    x, y = _pair(x), _pair(y)
    real = _minus(times(x.real, y.real), times(x.imag, y.imag))
    return Pair(real, _plus(times(x.real, y.imag), times(x.imag, y.real)))


def _add(x: Any, y: Any, alpha: complex = 1) -> Pair:
    x, y = _pair(x), _pair(y if alpha == 1 else _product(y, alpha))
    return Pair(_plus(x.real, y.real), _plus(x.imag, y.imag))


def _subtract(x: Any, y: Any, alpha: complex = 1) -> Pair:
    x, y = _pair(x), _pair(y if alpha == 1 else _product(y, alpha))
    return Pair(_minus(x.real, y.real), _minus(x.imag, y.imag))


def _conjugate(x: Any) -> Pair:
    return Pair(_pair(x).real, -_pair(x).imag)


def _scaled(x: Pair) -> tuple[Tensor, Tensor, Tensor]:
    """The parts divided by the larger of them, whose squares then stay in range, and that scale."""
    real, imag = x.tensors()
    larger = torch.maximum(real.detach().abs(), imag.detach().abs())
    scale = torch.where((larger == 0) | (larger == math.inf), 1, larger)
    return real / scale, imag / scale, scale


def _absolute(x: Pair) -> Tensor:
    if x.size is not None:
        return x.size
    real, imag, scale = _scaled(x)
    square = real * real + imag * imag
    # As in PyTorch, the gradient at zero is zero.
    return torch.where(square == 0, 0, torch.where(square == 0, 1, square).sqrt() * scale)


def _divide(x: Any, y: Any, rounding_mode: None = None) -> Pair:
    x, y = _pair(x), _pair(y)
    divisor = y.real
    if not _is_zero(y.imag):
        real, imag, scale = _scaled(y)
        divisor = (real * real + imag * imag) * scale
        # As in PyTorch, a division by zero divides each part by zero.
        x = _product(x, Pair(torch.where(divisor == 0, 1, real), -imag))
    return Pair(*(part / divisor for part in x.tensors()))


def _reciprocal(x: Pair) -> Pair:
    return _divide(1, x)


def _angle(x: Pair) -> Tensor:
    real, imag = x.tensors()
    return torch.atan2(imag, real)


def _exponential(x: Pair) -> Pair:
    real, imag = x.tensors()
    size = real.exp()
    return Pair(size * imag.cos(), size * imag.sin(), size)


def _logarithm(x: Pair) -> Pair:
    return Pair(_absolute(x).log(), _angle(x))


def _polar(size: Tensor, angle: Tensor) -> Pair:
    # PyTorch differentiates as if the size were |size|. This keeps its value, with that gradient.
    fixed = size.detach()
    size = torch.where(size > 0, size, torch.where(size < 0, 2 * fixed - size, fixed))
    return Pair(size * angle.cos(), size * angle.sin())


def _power(x: Any, exponent: Any) -> Pair:
    if not isinstance(exponent, (int, float)) or exponent not in range(
        -_MAX_FACTORS, _MAX_FACTORS + 1
    ):
        raise Unsupported("a step can raise a complex tensor only to a small whole power; use exp")
    factor, result = x if exponent >= 0 else _reciprocal(x), Pair(1)
    for _ in range(abs(int(exponent))):
        result = _product(result, factor)
    return result


def _sign(x: Pair) -> Pair:
    size = _absolute(x)
    divisor = torch.where(size == 0, 1, size)
    return Pair(*(torch.where(size == 0, 0, part / divisor) for part in x.tensors()))


def _are_equal(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = _pair(x).tensors(), _pair(y).tensors()
    return (a == c) & (b == d)


def _where(condition: Tensor, x: Any, y: Any) -> Pair:
    sides = zip(_pair(x).tensors(), _pair(y).tensors(), strict=True)
    return Pair(*(torch.where(condition, first, second) for first, second in sides))


def _norm(x: Pair, *args: Any, **kwargs: Any) -> Tensor:
    return torch.linalg.vector_norm(_absolute(x), *args, **kwargs)


#: By the name of the ATen op. The arguments are those of its schema.
_RULES: dict[str, Callable[..., Any]] = {
    "complex": Pair,
    "polar": _polar,
    "view_as_complex": lambda x: Pair(*x.unbind(-1)),
    "view_as_real": lambda x: torch.stack(x.tensors(), -1),
    "_to_copy": _pair,
    "copy": lambda _, x, non_blocking=False: _pair(x),
    **dict.fromkeys(("_conj", "_conj_physical", "conj_physical"), _conjugate),
    "add": _add,
    "sub": _subtract,
    "rsub": lambda x, y, alpha=1: _subtract(y, x, alpha),
    "mul": _product,
    "div": _divide,
    "reciprocal": _reciprocal,
    "pow": _power,
    "exp": _exponential,
    "log": _logarithm,
    "abs": _absolute,
    "angle": _angle,
    "sgn": _sign,
    "eq": _are_equal,
    "ne": lambda x, y: ~_are_equal(x, y),
    "where": _where,
    "linalg_vector_norm": _norm,
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), lambda x, y: _product(x, y, torch.matmul)),
    **dict.fromkeys(
        ("full", "full_like", "new_full", "fill", "scalar_tensor"), lambda *args: _pair(args[-1])
    ),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: Pair(1)),
    "eye": lambda *sizes: Pair(torch.eye(*sizes, dtype=torch.float32)),
}
#: These ops are linear and have real coefficients, so they apply to each part separately.
_LINEAR = {*MOVES, "neg", "_neg_view", "detach", "sum", "mean", "cumsum"} - _RULES.keys()


def _on_each_part(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def run(part: int) -> Any:
        def read(x: Any) -> Any:
            return _pair(x).tensors()[part] if isinstance(x, (Pair, Tensor)) else x

        return op(*map_arguments(read, args), **kwargs)

    real, imag = run(0), run(1)
    return Pair(real, imag) if isinstance(real, Tensor) else list(map(Pair, real, imag))


def lower_complex(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[Pair | Tensor]:
    """Computes an op's results with real ops, or raises `Unsupported`.

    Args:
        args: The op's arguments, with a `Pair` for each complex tensor. `kwargs` lacks the keywords
            that only say how the result is stored.
        result: What the op itself gave on stand-ins.
    """
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or op is torch.ops.aten.view.dtype:
        raise Unsupported
    if torch.Tag.inplace_view in op.tags:
        # `matmul` ends in a `squeeze_`. The parts may be shared, so they must not change in place.
        name = name.removesuffix("_")
        op = getattr(torch.ops.aten, name)
    if name in _LINEAR:
        found = _on_each_part(op, args, kwargs)
    elif name in _RULES:
        found = _RULES[name](*args, **kwargs)
    else:
        raise Unsupported
    results: list[Pair | Tensor] = []
    for x, y in zip(tensors_in(result), found if isinstance(found, list) else [found], strict=True):
        if x.is_complex() != isinstance(y, Pair):
            raise Unsupported("this drops an imaginary part; take .real or .abs() first")
        results.append(y.with_shape(x.shape) if isinstance(y, Pair) else y.to(x.dtype))
    return results
