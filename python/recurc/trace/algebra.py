"""Tensors in index notation: an array is a function from index variables to a scalar expression.

PyTorch knows axes by position and a spec knows them by name, so names are chosen last.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

MASK_OPS = ("arith.cmpf", "arith.andi", "arith.ori", "arith.xori", "same")
REDUCTIONS = ("sum", "max", "min")
MOST_TERMS = 64


class Variable:
    """Runs along one axis. An axis of one entry has None instead."""

    def __init__(self, size: int) -> None:
        self.size = size


Index = tuple[Variable | None, ...]


def fresh(size: int) -> Variable | None:
    return Variable(size) if size != 1 else None


class Node:
    """An MLIR op, a variable's reduction, or a leaf: "tensor", "constant", "index" or "same"."""

    def __init__(
        self, op: str, operands: Sequence["Node"] = (), index: Index = (), value: Any = None
    ) -> None:
        self.op, self.operands, self.index, self.value = op, tuple(operands), index, value
        self.line: Any = None
        own = dict.fromkeys(x for x in index if x)
        inner = dict.fromkeys(x for operand in operands for x in operand.free)
        self.free: tuple[Variable, ...] = tuple(
            (x for x in inner if x not in own) if op in REDUCTIONS else inner | own
        )
        self.reads_state: bool = (op == "tensor" and value.is_state) or any(
            x.reads_state for x in operands
        )

    def blame(self, line: Any) -> "Node":
        if self.line is None:
            self.line = line
            for operand in self.operands:
                operand.blame(line)
        return self


class Source(NamedTuple):
    """An argument of the step, after some views that are taken before the kernel runs."""

    argument: int
    is_state: bool
    views: tuple[Callable[[Tensor], Tensor], ...] = ()


class Array:
    def __init__(
        self, shape: Iterable[int], at: Callable[[Index], Node], source: Source | None = None
    ) -> None:
        self.shape, self.source = tuple(shape), source
        self._at = functools.cache(at)

    def at(self, index: Sequence[Variable | None]) -> Node:
        """Broadcasts: the index may have more variables than the array has axes."""
        own = index[len(index) - len(self.shape) :]
        return self._at(
            tuple(x if size != 1 else None for x, size in zip(own, self.shape, strict=True))
        )


def constant(value: float) -> Node:
    return Node("constant", value=float(value))


def as_number(x: Node | float) -> Node:
    if not isinstance(x, Node):
        return constant(x)
    return Node("arith.uitofp", [x]) if x.op in MASK_OPS else x


def compare(predicate: str, x: Node | float, y: Node | float) -> Node:
    return Node("arith.cmpf", [as_number(x), as_number(y)], value=predicate)


def as_mask(x: Node | float) -> Node:
    return x if isinstance(x, Node) and x.op in MASK_OPS else compare("une", x, 0)


def apply(op: str, *operands: Node | float) -> Node:
    return Node(op, [as_number(x) for x in operands])


def add(x: Node | float, y: Node | float) -> Node:
    return apply("arith.addf", x, y)


def sub(x: Node | float, y: Node | float) -> Node:
    return apply("arith.subf", x, y)


def div(x: Node | float, y: Node | float) -> Node:
    return apply("arith.divf", x, y)


def mul(*factors: Node | float) -> Node:
    kept = [x for x in map(as_number, factors) if (x.op, x.value) != ("constant", 1)]
    return functools.reduce(functools.partial(apply, "arith.mulf"), kept or [constant(1)])


def select(condition: Node, x: Node | float, y: Node | float) -> Node:
    return Node("arith.select", [as_mask(condition), as_number(x), as_number(y)])


def position(x: Variable | None) -> Node:
    return Node("index", index=(x,)) if x else constant(0)


def same(x: Variable | None, y: Variable | None) -> Node:
    if x and y and x.size == y.size:
        return Node("same", index=(x, y))
    return compare("oeq", position(x), position(y))


def substitute(root: Node, old: Variable, new: Variable) -> Node:
    @functools.cache
    def visit(x: Node) -> Node:
        if old not in x.free:
            return x
        index = tuple(new if variable is old else variable for variable in x.index)
        return Node(x.op, [visit(operand) for operand in x.operands], index, x.value).blame(x.line)

    return visit(root)


def _terms(x: Node, summed: Variable, is_top: bool) -> list[list[Node]]:
    """As a sum of products. Only matrices that are made of tokens are multiplied out."""
    if x.op == "arith.mulf" and is_top:
        left, right = (_terms(operand, summed, False) for operand in x.operands)
    elif x.reads_state or summed not in x.free or len(x.free) < 2:
        return [[x]]
    elif x.op in ("arith.addf", "arith.subf"):
        left, right = (_terms(operand, summed, False) for operand in x.operands)
        sign = [constant(-1)] if x.op == "arith.subf" else []
        terms = left + [sign + term for term in right]
        return terms if len(terms) <= MOST_TERMS else [[x]]
    elif x.op == "arith.mulf":
        left, right = (_terms(operand, summed, False) for operand in x.operands)
    elif x.op == "arith.negf":
        left, right = [[constant(-1)]], _terms(x.operands[0], summed, False)
    elif x.op == "arith.divf":
        left, right = _terms(x.operands[0], summed, False), [[div(1, x.operands[1])]]
    else:
        return [[x]]
    return [a + b for a in left for b in right] if len(left) * len(right) <= MOST_TERMS else [[x]]


def reduce(kind: str, variable: Variable | None, body: Node) -> Node:
    """A sum takes (I - k kᵀ) S apart, into S - k (kᵀS), which is what can be chunked."""
    body = as_number(body)
    if variable is None or variable not in body.free:
        return mul(body, variable.size) if variable and kind == "sum" else body
    if kind != "sum":
        return Node(kind, [body], (variable,))
    sums = []
    for term in _terms(body, variable, True):
        inside = [x for x in term if variable in x.free]
        outside = [x for x in term if variable not in x.free]
        identity = next(
            (
                x
                for x in inside
                if x.op == "arith.uitofp" and x.operands[0].op == "same" and len(x.free) == 2
            ),
            None,
        )
        if identity:
            inside.remove(identity)
            [other] = (x for x in identity.free if x is not variable)
            sums.append(mul(*outside, substitute(mul(*inside), variable, other)))
        else:
            sums.append(
                mul(*outside, Node("sum", [mul(*inside)], (variable,)) if inside else variable.size)
            )
    return functools.reduce(add, sums)


def gather(x: Array, axes: Sequence[int], index: Index, is_wanted: Callable[[Index], Node]) -> Node:
    """The entry of x whose place along `axes` is wanted, or zero. It costs a sum along those."""
    along = tuple(fresh(x.shape[axis]) for axis in axes)
    whole = list(index)
    for axis, variable in zip(axes, along, strict=True):
        whole[axis] = variable
    picked = select(is_wanted(along), x.at(whole), 0)
    for variable in along:
        picked = reduce("sum", variable, picked)
    return picked
