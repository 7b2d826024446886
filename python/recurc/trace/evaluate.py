"""Interprets the body of a traced spec for one token, so that it is checked without compiling.

The interpreter uses PyTorch's ops, so autograd gives its gradients. Every value is a tensor with
one dimension for each named axis of the spec, of size 1 where the value lacks that axis. PyTorch's
broadcasting by position then equals the spec's broadcasting by name.
"""

import operator
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from recurc.trace.axes import Axes, Op, Result, ScanBody


def _tangent(x: Tensor) -> Tensor:
    """Autograd does not see a change through `detach`, so the zeros keep the gradient of a copy."""
    zeros = x.clone()
    zeros.detach().zero_()
    return zeros


_PREDICATES = {
    "oeq": operator.eq,
    "une": operator.ne,
    "olt": operator.lt,
    "ole": operator.le,
    "ogt": operator.gt,
    "oge": operator.ge,
}
#: Any op that is not listed has the name of a function in `torch`, as `math.exp` does.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "arith.addf": torch.add,
    "arith.subf": torch.sub,
    "arith.mulf": torch.mul,
    "arith.divf": torch.div,
    "arith.negf": torch.neg,
    "arith.maximumf": torch.maximum,
    "arith.minimumf": torch.minimum,
    "arith.andi": torch.logical_and,
    "arith.ori": torch.logical_or,
    "arith.xori": torch.logical_xor,
    "arith.select": torch.where,
    "math.absf": torch.abs,
    "math.powf": torch.pow,
    "rec.silu": F.silu,
    "rec.softplus": F.softplus,
    "rec.tangent": _tangent,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "rec.reduce sum": torch.sum,
    "rec.reduce max": torch.amax,
    "rec.reduce min": torch.amin,
}


def _to_all_axes(x: Tensor, axes: Axes, sizes: dict[str, int]) -> Tensor:
    """Reshapes a tensor with these axes to have a dimension for every axis in `sizes`."""
    order = [axes.index(axis) for axis in sizes if axis in axes]
    x = x.reshape([sizes[axis] for axis in axes]).permute(order)
    return x.reshape([size if axis in axes else 1 for axis, size in sizes.items()])


def _to_result_shape(x: Tensor, result: Result, sizes: dict[str, int]) -> Tensor:
    """The inverse of `_to_all_axes`: gives a value the shape in which the step returned it."""
    _, axes, shape = result
    if 0 in shape:
        return x.new_zeros(shape)
    present = [axis for axis in sizes if axis in axes]
    x = x.expand([size if axis in axes else 1 for axis, size in sizes.items()])
    x = x.reshape([sizes[axis] for axis in present])
    return x.permute([present.index(axis) for axis in axes]).reshape(shape)


def _compute(
    op: Op, operands: Sequence[Tensor], sizes: dict[str, int], dtype: torch.dtype
) -> Tensor:
    if op.name == "rec.constant":
        return _to_all_axes(torch.tensor(op.attribute, dtype=dtype), (), sizes)
    if op.name == "rec.index":
        return _to_all_axes(torch.arange(sizes[op.attribute], dtype=dtype), (op.attribute,), sizes)
    if op.name == "arith.uitofp":
        return operands[0].to(dtype)
    if op.name == "rec.wrap":
        return torch.remainder(operands[0], op.attribute)
    if op.name == "arith.cmpf":
        return _PREDICATES[op.attribute](*operands)
    if op.name in _REDUCTIONS:
        return _REDUCTIONS[op.name](operands[0], list(sizes).index(op.attribute), keepdim=True)
    if op.name == "rec.contract":
        # Use einsum, since the broadcast product could be far larger than its operands and its sum.
        dims, summed = list(range(len(sizes))), list(sizes).index(op.attribute)
        kept = [dim for dim in dims if dim != summed]
        return torch.einsum(operands[0], dims, operands[1], dims, kept).unsqueeze(summed)
    function = _FUNCTIONS.get(op.name) or getattr(torch, op.name.partition(".")[2])
    return function(*operands)


def evaluate(body: ScanBody, arguments: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Returns the next values of the spec's states and then the outputs, computed in `dtype`.

    Args:
        arguments: One token of each argument, indexed by `Source.argument`, so the states are
            first.
    """
    states = {
        f"%s{n}": (source, body.results[n].axes)
        for n, source in enumerate(body.states)
        if arguments[source.argument].numel()
    }
    values = {}
    for name, (source, axes) in (states | body.inputs).items():
        x = arguments[source.argument]
        for view in source.views:
            x = view(x)
        values[name] = _to_all_axes(x.to(dtype), axes, body.sizes)
    for name, (op, _) in body.ops.items():
        values[name] = _compute(op, [values[x] for x in op.operands], body.sizes, dtype)
    return [_to_result_shape(values[x.value], x, body.sizes) for x in body.results]
