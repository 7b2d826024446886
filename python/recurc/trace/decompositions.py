"""Decompositions of the ATen ops that have no rule of their own into simpler ops that do.

The compiler differentiates a decomposition in place of its op, and the two gradients can differ
where the op is not smooth, such as at a bound. So an entry of PyTorch's own table is used only if
the tests compare it with the op at such points. The other ops are decomposed here.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table

#: The ops whose decompositions are taken from PyTorch's table.
_FROM_PYTORCH = """
    t transpose unbind split unsafe_split tril triu block_diag rot90
    pixel_shuffle pixel_unshuffle channel_shuffle renorm _weight_norm_interface
    addmm addmv addr baddbmm addcmul addcdiv masked_fill all aminmax nansum
    isinf isposinf isneginf nan_to_num heaviside deg2rad rad2deg logaddexp logaddexp2
    gelu glu mish leaky_relu threshold hardshrink softshrink _prelu_kernel native_layer_norm
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy_with_logits
    select_backward slice_backward diagonal_backward tanh_backward sigmoid_backward gelu_backward
    glu_backward leaky_relu_backward threshold_backward hardtanh_backward mse_loss_backward
    _softmax_backward_data _log_softmax_backward_data native_layer_norm_backward
"""
#: ATen's code for `reduction="mean"`.
_MEAN = 1


def _einsum(equation: str, *operands: Any) -> Tensor:
    """`torch.einsum` as a broadcast product and a sum.

    PyTorch's own reshapes its operands for `bmm`. That merges axes, which a spec could separate
    again only with costly gathers. An equation with an ellipsis or a repeated letter is still left
    to it.
    """
    if isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if "." in equation or any(len(set(term)) < len(term) for term in terms):
        return torch.einsum(equation, *operands)
    if not arrow:
        result = "".join(sorted(x for x in given if given.count(x) == 1 and x != ","))
    letters = [*result, *sorted(set(given) - set(result + ","))]
    factors = []
    for term, x in zip(terms, operands, strict=True):
        ordered = x.permute([term.index(letter) for letter in letters if letter in term])
        factors.append(ordered[tuple(slice(None) if y in term else None for y in letters)])
    product = functools.reduce(operator.mul, factors)
    summed = list(range(len(result), len(letters)))
    return product.sum(summed, dtype=product.dtype) if summed else product


def _matmul(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y`. As in `einsum`, PyTorch would merge the leading axes of x to multiply a vector."""
    if x.ndim > 2 and y.ndim == 1 and x.dtype == y.dtype == torch.float32:
        return (x * y).sum(-1)
    return x @ y


def _assign(x: Tensor, index: Any, value: Any) -> None:
    """`x[index] = value`. With a mask and a number, PyTorch 2.11 does not call `masked_fill_`."""
    if isinstance(index, Tensor) and index.dtype == torch.bool and not isinstance(value, Tensor):
        x.masked_fill_(index.reshape(*index.shape, *[1] * (x.ndim - index.ndim)), value)
    else:
        x[index] = value


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """PyTorch's own reads the values, to check their range. Under its transforms it does this."""
    if num_classes < 0:
        return F.one_hot(tensor)
    return (tensor[..., None] == torch.arange(num_classes)).long()


def _fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """PyTorch's own finds the diagonal by `as_strided`, which depends on how x is stored."""
    if wrap or x.ndim != 2:
        return x.fill_diagonal_(fill_value, wrap)
    x.diagonal().fill_(fill_value)
    return x


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, for which PyTorch would choose a fused kernel."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query[..., None, :] * key[..., None, :, :]).sum(-1) * scale
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.where(attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    # As in PyTorch, a query that may attend to nothing gives zeros.
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    return (F.dropout(weights, dropout_p)[..., None] * value[..., None, :, :]).sum(-2)


def _group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    groups = input.unflatten(1, (num_groups, -1))
    x = F.layer_norm(groups, groups.shape[2:], eps=eps).flatten(1, 2)
    per_channel = -1, *[1] * (x.ndim - 2)
    x = x if weight is None else x * weight.view(per_channel)
    return x if bias is None else x + bias.view(per_channel)


def _gru_cell(
    x: Tensor, h: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None
) -> Tensor:
    """PyTorch's own cells change the chunks of their gates in place, below functionalization."""
    reset_x, update_x, new_x = F.linear(x, w_x, b_x).chunk(3, -1)
    reset_h, update_h, new_h = F.linear(h, w_h, b_h).chunk(3, -1)
    new = torch.tanh(new_x + torch.sigmoid(reset_x + reset_h) * new_h)
    return (h - new) * torch.sigmoid(update_x + update_h) + new


def _lstm_cell(
    x: Tensor, state: Sequence[Tensor], w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None
) -> tuple[Tensor, Tensor]:
    h, c = state
    write, keep, new, show = (F.linear(x, w_x, b_x) + F.linear(h, w_h, b_h)).chunk(4, -1)
    c = keep.sigmoid() * c + write.sigmoid() * new.tanh()
    return show.sigmoid() * c.tanh(), c


#: Python functions that are replaced on the tape before it is replayed, and so before PyTorch can
#: turn them into ATen ops.
REWRITES: dict[Any, Callable[..., Any]] = {
    torch.einsum: _einsum,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
    Tensor.__setitem__: _assign,
    Tensor.fill_diagonal_: _fill_diagonal,
    F.one_hot: _one_hot,
    F.scaled_dot_product_attention: _attention,
    F.group_norm: _group_norm,
    torch.gru_cell: _gru_cell,
    torch.lstm_cell: _lstm_cell,
}


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if shift % x.shape[dim]:
            x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
    return x


def _lerp(start: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    """Exact at weights of 0 and 1, like PyTorch's formula, but without its branch on the weight.

    So it is plainly affine in `start`, which is usually a state.
    """
    return (1 - weight) * start + weight * end


def _shifted(x: Tensor, dim: int) -> Tensor:
    """x minus its maximum. The shift cancels in a softmax, so it needs no gradient."""
    return x - x.detach().amax(dim, keepdim=True)


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    powers = _shifted(x, dim).exp()
    return powers / powers.sum(dim, keepdim=True)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _shifted(x, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    largest = x.detach().amax(dim, keepdim=True)
    shift = torch.where(largest.abs() == math.inf, 0, largest)
    result = (x - shift).exp().sum(dim, keepdim=True).log() + shift
    return result if keepdim else result.sum(dim)


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    """Makes `var_mean` from `var`, or `std_mean` from `std`."""

    def both(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        return spread(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)

    return both


def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    if eps is not None:
        # This avoids `clamp`, since `logit` passes its whole gradient when x equals a bound.
        x = torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x))
    return torch.log(x / (1 - x))


def _xlogy(x: Tensor | float, y: Tensor | float) -> Tensor:
    x, y = (z if isinstance(z, Tensor) else torch.full((), z, dtype=torch.float32) for z in (x, y))
    # Where x = 0 the value is 0, and the gradient of x is still log y, if that is finite.
    logarithm = torch.log(y)
    return x * torch.where((x == 0) & (y <= 0), 0, logarithm)


def _sinc(x: Tensor) -> Tensor:
    angle = math.pi * torch.where(x == 0, 1, x)
    return torch.where(x == 0, 1, angle.sin() / angle)


def _hardsigmoid(x: Tensor) -> Tensor:
    return (F.hardtanh(x, -3, 3) + 3) / 6


def _huber_backward(gradient: Tensor, x: Tensor, y: Tensor, reduction: int, delta: float) -> Tensor:
    return gradient * F.hardtanh(x - y, -delta, delta) / (x.numel() if reduction == _MEAN else 1)


def _softplus_backward(gradient: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, gradient, gradient * torch.sigmoid(x * beta))


def _elu_backward(
    gradient: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    below = torch.where(x < 0, x, 0)
    power = below + alpha * scale if is_result else alpha * scale * (below * input_scale).exp()
    return gradient * torch.where(x <= 0, input_scale * power, scale)


#: By the name of the ATen op. The backward ops appear in steps that use `torch.func.grad`.
_OWN: dict[str, Callable[..., Any]] = {
    "roll": _roll,
    # PyTorch's own joins them along an existing axis and splits that, which hides the pieces.
    "stack": lambda tensors, dim=0: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
    "lerp": _lerp,
    "trace": lambda x: x.diagonal().sum(),
    "log10": lambda x: x.log2() * math.log10(2),
    "tan": lambda x: x.sin() / x.cos(),
    # With exp and log in the place of expm1 and log1p, these two would cancel near zero.
    "sinh": lambda x: (x.expm1() - (-x).expm1()) / 2,
    "atanh": lambda x: (x.log1p() - (-x).log1p()) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "vdot": lambda x, y: torch.dot(x.conj(), y),
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "var_mean": _with_mean(torch.var),
    "std_mean": _with_mean(torch.std),
    "logit": _logit,
    "sinc": _sinc,
    "xlogy": _xlogy,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "celu": lambda x, alpha=1.0: torch.ops.aten.elu(x, alpha, 1, 1 / alpha),
    "count_nonzero": lambda x, dim=None: (x != 0).sum(dim),
    # The second result is scratch space for PyTorch's own backward pass.
    "log_sigmoid_forward": lambda x: (-F.softplus(-x), torch.zeros_like(x)),
    "log_sigmoid_backward": lambda gradient, x, _: gradient * torch.sigmoid(-x),
    "softplus_backward": _softplus_backward,
    "elu_backward": _elu_backward,
    "huber_loss_backward": _huber_backward,
    "smooth_l1_loss_backward": lambda *args: _huber_backward(*args) / args[-1],
}

#: The names of the ATen ops that have a decomposition here.
DECOMPOSED = frozenset({*_OWN, *_FROM_PYTORCH.split()})


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """A function that computes the op from simpler ones, or None if it has no decomposition."""
    name = op.overloadpacket.__name__
    if op.namespace == "prims":
        # PyTorch's decompositions end in these, each of which is defined by ATen ops.
        return op.impl_aten
    if op.namespace != "aten":
        return None
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
        # Autograd differentiates these through their parts too.
        return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    return (_OWN.get(name) or decomposition_table.get(op)) if name in DECOMPOSED else None
