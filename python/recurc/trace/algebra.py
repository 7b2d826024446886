"""Tensors in index notation: an array is a scalar expression of one index variable for each axis.

PyTorch knows axes by position and a spec knows them by name, so names are chosen last.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurc.trace.tape import Line

MASK_OPS = ("arith.cmpf", "arith.andi", "arith.ori", "arith.xori", "same")
REDUCTIONS = ("sum", "max", "min")


class Unsupported(Exception):
    """A spec cannot express this use of an op. The argument, if there is one, says why."""


class Variable:
    """Runs along one axis. An axis of one entry has None instead."""

    def __init__(self, size: int) -> None:
        self.size = size


Index = tuple[Variable | None, ...]
Shape = tuple[int, ...]


def fresh(size: int) -> Variable | None:
    return Variable(size) if size != 1 else None


class Node:
    """An MLIR op on its operands, or one of these:

    - "tensor": the entry of the source `value` at `index`.
    - "constant": the number `value`.
    - "index": the position of its one variable.
    - "same": whether its two variables are at the same position.
    - "sum", "max", "min": its operand, reduced along its one variable.
    - "rename": its operand, with `index` in place of that operand's free variables.
    """

    def __init__(
        self,
        op: str,
        operands: Sequence["Node"] = (),
        index: Sequence[Variable] = (),
        value: Any = None,
    ) -> None:
        self.op, self.operands, self.index, self.value = op, tuple(operands), tuple(index), value
        self.line: Line | None = None
        inner = [variable for operand in operands for variable in operand.free]
        if op in REDUCTIONS:
            free = [variable for variable in inner if variable not in index]
        else:
            free = list(index or inner)
        self.free: tuple[Variable, ...] = tuple(dict.fromkeys(free))
        self.is_mask: bool = operands[0].is_mask if op == "rename" else op in MASK_OPS
        self.reads_state: bool = (
            value.is_state if op == "tensor" else any(x.reads_state for x in operands)
        )

    def attach_line(self, line: Line | None) -> "Node":
        """Gives this line to every part that has none yet."""
        waiting = [self] if line else []
        while waiting:
            x = waiting.pop()
            if x.line is None:
                x.line = line
                waiting += x.operands
        return self


Scalar = Node | float


def rename(x: Node, mapping: Mapping[Variable, Variable]) -> Node:
    """It takes constant time, so a step is traced in time that is linear in its length."""
    if all(mapping.get(variable, variable) is variable for variable in x.free):
        return x
    inner, old = (x.operands[0], x.index) if x.op == "rename" else (x, x.free)
    return Node("rename", [inner], [mapping.get(variable, variable) for variable in old])


def push_down_rename(x: Node) -> Node:
    """The same value, with any renaming moved down to its operands, so that its op shows."""
    if x.op != "rename":
        return x
    [inner] = x.operands
    mapping = dict(zip(inner.free, x.index, strict=True))
    if inner.op in REDUCTIONS:
        mapping[inner.index[0]] = Variable(inner.index[0].size)
    operands = [rename(operand, mapping) for operand in inner.operands]
    index = [mapping[variable] for variable in inner.index]
    return Node(inner.op, operands, index, inner.value).attach_line(inner.line)


class Slice(NamedTuple):
    #: Counted from the end, so that a view applies to one token and to a whole input alike.
    axis: int
    start: int
    stop: int
    step: int

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.aten.slice.Tensor(x, *self)

    def __str__(self) -> str:
        step = f":{self.step}" if self.step != 1 else ""
        return f"[..., {self.start}:{self.stop}{step}{', :' * (-1 - self.axis)}]"


class Reshape(NamedTuple):
    #: How many of the last axes it replaces.
    rank: int
    shape: Shape

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[: x.ndim - self.rank], *self.shape)

    def __str__(self) -> str:
        return f".reshape(..., {', '.join(map(str, self.shape))})"


class Source(NamedTuple):
    """A tensor that the kernel reads, after some views that are taken before it runs."""

    argument: int
    is_state: bool
    views: tuple[Slice | Reshape, ...] = ()


class Array:
    def __init__(
        self, shape: Iterable[int], entry: Callable[[Index], Scalar], source: Source | None = None
    ) -> None:
        self.shape, self.source = tuple(shape), source
        self._index = tuple(fresh(size) for size in self.shape)
        body = 0 if 0 in self.shape else entry(self._index)
        self.body = body if isinstance(body, Node) else constant(body)

    def at(self, index: Sequence[Variable | None]) -> Node:
        """Broadcasts: the index may have more variables than the array has axes."""
        given = index[len(index) - len(self.shape) :]
        pairs = zip(self._index, given, strict=True)
        return rename(self.body, {own: other for own, other in pairs if own and other})


def tensor(shape: Shape, source: Source) -> Array:
    return Array(shape, lambda i: Node("tensor", (), [x for x in i if x], source), source)


def pointwise(function: Callable[..., Scalar], shape: Shape, *args: Any, **kwargs: Any) -> Array:
    """Applies a function of scalars to each entry of the arrays among its arguments."""

    def entry(i: Index) -> Scalar:
        def read(x: Any) -> Any:
            return x.at(i) if isinstance(x, Array) else x

        return function(*map(read, args), **{name: read(x) for name, x in kwargs.items()})

    return Array(shape, entry)


def constant(value: float) -> Node:
    return Node("constant", value=float(value))


def as_number(x: Scalar) -> Node:
    if not isinstance(x, Node):
        return constant(x)
    return Node("arith.uitofp", [x]) if x.is_mask else x


def compare(predicate: str, x: Scalar, y: Scalar) -> Node:
    return Node("arith.cmpf", [as_number(x), as_number(y)], value=predicate)


def as_mask(x: Scalar) -> Node:
    return x if isinstance(x, Node) and x.is_mask else compare("une", x, 0)


def both(x: Scalar, y: Scalar) -> Node:
    return Node("arith.andi", [as_mask(x), as_mask(y)])


def either(x: Scalar, y: Scalar) -> Node:
    return Node("arith.ori", [as_mask(x), as_mask(y)])


def apply(op: str, *operands: Scalar) -> Node:
    return Node(op, [as_number(x) for x in operands])


def detach(x: Scalar) -> Node:
    return apply("rec.detach", x)


def add(x: Scalar, y: Scalar) -> Node:
    return apply("arith.addf", x, y)


def sub(x: Scalar, y: Scalar) -> Node:
    return apply("arith.subf", x, y)


def div(x: Scalar, y: Scalar) -> Node:
    return apply("arith.divf", x, y)


def mul(*factors: Scalar) -> Node:
    kept = [x for x in map(as_number, factors) if (x.op, x.value) != ("constant", 1)]
    return functools.reduce(functools.partial(apply, "arith.mulf"), kept or [constant(1)])


def select(condition: Scalar, x: Scalar, y: Scalar) -> Node:
    return Node("arith.select", [as_mask(condition), as_number(x), as_number(y)])


def position(x: Variable | None) -> Node:
    return Node("index", index=[x]) if x else constant(0)


def same(x: Variable | None, y: Variable | None) -> Node:
    if x and y and x.size == y.size:
        return Node("same", index=[x, y])
    return compare("oeq", position(x), position(y))
