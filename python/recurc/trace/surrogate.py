"""Gives a value the gradient that an `autograd.Function` defines for it.

A spec has no op with a custom derivative, only `detach` and `tangent`. But a backward pass is a
linear map B from the gradient of the result y to that of an input x. If Bᵀ is its transpose, then

    detach(y) + tangent(Bᵀ x)

has the value of y, since the second term is zero, and its gradient in x is B. For a spike whose
backward is g · s(x), that is detach(y) + tangent(detach(s(x)) · x).

A backward pass that is not linear in its gradient, such as one that clips it, has no such form.
"""

from collections.abc import Sequence

from recurc.trace import algebra as a
from recurc.trace.algebra import Array, Index, Node, Shape, Variable
from recurc.trace.sums import reduce

#: A backward pass is transposed as a tree, so this bounds the time that shared values can cost.
MAX_VISITS = 400


def gradient_placeholder(shape: Shape) -> Array:
    """The gradient of a Function's result. Its node's `value` tells it from those of the others."""
    return Array(shape, lambda i: Node("gradient", (), [x for x in i if x], object()))


def _is_zero(x: Node) -> bool:
    while x.op == "rename" or x.op in a.WRAPPERS:
        x = x.operands[0]
    return (x.op, x.value) == ("constant", 0)


class _Transposer:
    """Finds the coefficient of one entry of a placeholder, in a sum that is linear in it."""

    def __init__(self, placeholder: Array, index: Index) -> None:
        self._token, self._index = placeholder.body.value, [x for x in index if x]
        self._visits = 0
        #: The coefficient is their sum.
        self.terms: list[Node] = []

    def add(self, x: Node, weight: Node, summed: Sequence[Variable]) -> None:
        """Adds the coefficient in Σ weight · x, where the sum runs over the `summed` variables."""
        self._visits += 1
        if self._visits > MAX_VISITS:
            raise a.Unsupported("is too long")
        if _is_zero(x):
            return
        x = a.push_down_rename(x)
        linear = [operand.reads_gradient for operand in x.operands]
        if x.op == "gradient":
            if x.value is self._token:
                self._add_entry(x, weight, summed)
        elif x.op in a.WRAPPERS or x.op == "rec.detach":
            # `detach` stops only second derivatives here, as `once_differentiable` does.
            self.add(x.operands[0], weight, summed)
        elif x.op == "arith.negf":
            self.add(x.operands[0], a.apply("arith.negf", weight), summed)
        elif x.op in ("arith.addf", "arith.subf"):
            self.add(x.operands[0], weight, summed)
            sign = weight if x.op == "arith.addf" else a.apply("arith.negf", weight)
            self.add(x.operands[1], sign, summed)
        elif x.op == "arith.mulf" and sum(linear) == 1:
            gradient, factor = x.operands if linear[0] else reversed(x.operands)
            self.add(gradient, a.mul(weight, a.detach(factor)), summed)
        elif x.op == "arith.mulf" and any(map(_is_zero, x.operands)):
            return
        elif x.op == "arith.divf" and linear == [True, False]:
            self.add(x.operands[0], a.div(weight, a.detach(x.operands[1])), summed)
        elif x.op == "arith.select" and not linear[0]:
            condition, first, second = x.operands
            self.add(first, a.select(condition, weight, 0), summed)
            self.add(second, a.select(condition, 0, weight), summed)
        elif x.op == "sum":
            own = Variable(x.index[0].size)
            self.add(a.rename(x.operands[0], {x.index[0]: own}), weight, [*summed, own])
        else:
            raise a.Unsupported("is not linear in its gradient")

    def _add_entry(self, x: Node, weight: Node, summed: Sequence[Variable]) -> None:
        if len(set(x.index)) < len(x.index):
            raise a.Unsupported("reads a diagonal of its gradient")
        for variable in summed:
            if variable not in x.index:
                weight = reduce("sum", variable, weight)
        self.terms.append(a.rename(weight, dict(zip(x.index, self._index, strict=True))))


def with_backward(
    result: Array, placeholder: Array, inputs: Sequence[Array], gradients: Sequence[Array]
) -> Array:
    """`result`, with a backward pass that turns `placeholder` into the `gradients` of `inputs`.

    Raises `Unsupported`, with the end of a sentence about that backward pass, if there is none.
    """

    def entry(i: Index) -> Node:
        value = a.detach(result.at(i))
        for x, gradient in zip(inputs, gradients, strict=True):
            # As in autograd, a gradient with more axes than its input is summed over those.
            j = tuple(map(a.fresh, gradient.shape))
            transposer = _Transposer(placeholder, i)
            transposer.add(gradient.at(j), x.at(j), [y for y in j if y])
            for term in transposer.terms:
                # Adding the zero would turn a value of −0 into +0.
                value = a.sub(value, a.sub(0, a.tangent(term)))
        return value

    return Array(result.shape, entry)
