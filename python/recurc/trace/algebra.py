"""Index notation, the tracer's intermediate representation between ATen ops and the spec.

An `Array` describes a tensor by a formula for one entry: a graph of `Node`s over one index
`Variable` for each axis. The matrix product of x and y is

    Array((m, n), lambda i: Σ_j x.at((i[0], j)) * y.at((j, i[1])))

Transposes and broadcasts only change which variable goes where, so they leave no op behind.
Variables have no names: `axes` chooses the spec's axis names once the whole step is known.

A spec has only two types, f32 and i1. A node of type i1 is called a *mask*. The helper functions
here convert their operands between the two, and accept Python numbers.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurc.trace.tape import Line

#: The ops whose result is a mask.
MASK_OPS = ("arith.cmpf", "arith.andi", "arith.ori", "arith.xori", "same")
REDUCTIONS = ("sum", "max", "min")
#: The ops that stand for their first operand, and only hold notes for `slicing`.
WRAPPERS = ("cat", "choice")


class Unsupported(Exception):
    """A spec cannot express this use of an op. The argument, if there is one, says why."""


class Variable:
    """An index that runs along one axis. Variables are compared by identity."""

    def __init__(self, size: int) -> None:
        self.size = size


#: One variable for each axis. An axis of size 1 has None, since its index is always 0.
Index = tuple[Variable | None, ...]
Shape = tuple[int, ...]


def fresh(size: int) -> Variable | None:
    """A new variable for an axis of this size, or None if the size is 1."""
    return Variable(size) if size != 1 else None


class Node:
    """A scalar expression. `op` is the name of an elementwise MLIR op, or one of these:

    - "tensor": the entry at `index` of the `Source` in `value`.
    - "constant": the number `value`.
    - "index": the value of its one variable, as a number.
    - "same": whether its two variables are equal, the Kronecker delta.
    - "sum", "max", "min": its operand, reduced along its one variable.
    - "rename": its operand, with the variables of `index` substituted for that operand's `free`
      ones.
    - "cat": its operand, which joins the pieces that `value` lists.
    - "choice": its first operand. A second one is another way to compute the same.
    - "gradient": the entry at `index` of a placeholder. See `surrogate`.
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
        #: The variables that its value depends on, in order of first use. A reduction binds one.
        self.free: tuple[Variable, ...] = tuple(dict.fromkeys(free))
        self.is_mask: bool = operands[0].is_mask if op == "rename" else op in MASK_OPS
        self.reads_state: bool = (
            value.is_state if op == "tensor" else any(x.reads_state for x in operands)
        )
        self.reads_tensor: bool = op == "tensor" or any(x.reads_tensor for x in operands)
        self.reads_gradient: bool = op == "gradient" or any(x.reads_gradient for x in operands)
        self.has_cat: bool = op == "cat" or any(x.has_cat for x in operands)
        #: For a "tensor", its shape. Unlike `index`, this includes the axes of size 1.
        self.shape: Shape = ()
        #: The slices that `slicing` has made of this node, and the node that this is a slice of.
        self.cuts: dict[Any, tuple[Index, Node]] = {}
        self.origin: Node | None = None

    @property
    def used_operands(self) -> tuple["Node", ...]:
        """The operands that the spec computes."""
        return self.operands[:1] if self.op == "choice" else self.operands

    def attach_line(self, line: Line | None) -> "Node":
        """Sets the source line of this node, and of the nodes below it that have none yet."""
        waiting = [self] if line else []
        while waiting:
            x = waiting.pop()
            if x.line is None:
                x.line = line
                waiting += x.operands
        return self


Scalar = Node | float


def rename(x: Node, mapping: Mapping[Variable, Variable]) -> Node:
    """Substitutes variables in x, lazily, by wrapping it in a "rename" node.

    Not copying the graph below x keeps the time to trace a step linear in its length.
    """
    if all(mapping.get(variable, variable) is variable for variable in x.free):
        return x
    inner, old = (x.operands[0], x.index) if x.op == "rename" else (x, x.free)
    return Node("rename", [inner], [mapping.get(variable, variable) for variable in old])


def push_down_rename(x: Node) -> Node:
    """If x is a "rename", moves it down to the operands, so that the real op is at the top."""
    if x.op != "rename":
        return x
    [inner] = x.operands
    mapping = dict(zip(inner.free, x.index, strict=True))
    if inner.op in REDUCTIONS:
        # Give the reduction a new variable, which cannot collide with a substituted one.
        mapping[inner.index[0]] = Variable(inner.index[0].size)
    operands = [rename(operand, mapping) for operand in inner.operands]
    index = [mapping[variable] for variable in inner.index]
    if inner.op in WRAPPERS:
        # Its notes refer to the old variables, so they are dropped.
        return push_down_rename(operands[0])
    pushed = Node(inner.op, operands, index, inner.value).attach_line(inner.line)
    pushed.shape = inner.shape
    return pushed


class Slice(NamedTuple):
    """A slice of an argument along one axis, which the host takes before the launch."""

    #: Negative, so that it means the same axis for one token and for the whole input.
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
    """A reshape of an argument's last axes, which the host does before the launch."""

    #: How many of the last axes it replaces.
    rank: int
    shape: Shape

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[: x.ndim - self.rank], *self.shape)

    def __str__(self) -> str:
        return f".reshape(..., {', '.join(map(str, self.shape))})"


class Source(NamedTuple):
    """A tensor that the kernel reads: an argument, after any views that the host takes of it."""

    argument: int
    is_state: bool
    views: tuple[Slice | Reshape, ...] = ()
    #: Whether the host may take further views of it. It may not for a state, which the kernel
    #: carries, or if the spec would have too many inputs.
    takes_views: bool = False


class Array:
    """A tensor, as a formula for its entries.

    Args:
        entry: Takes a variable for each axis, and returns the entry there. It is called once.
        source: Set if the array is exactly a tensor that the kernel reads, so that a slice or a
            reshape of it can be left to the host.
    """

    def __init__(
        self, shape: Iterable[int], entry: Callable[[Index], Scalar], source: Source | None = None
    ) -> None:
        self.shape, self.source = tuple(shape), source
        #: If a reshape made it by merging or splitting axes, the same entries in their first shape.
        self.before_reshape: Array | None = None
        self._index = tuple(fresh(size) for size in self.shape)
        body = 0 if 0 in self.shape else entry(self._index)
        self.body = body if isinstance(body, Node) else constant(body)

    def at(self, index: Sequence[Variable | None]) -> Node:
        """The entry at `index`. Extra leading variables are ignored, which broadcasts the array."""
        given = index[len(index) - len(self.shape) :]
        pairs = zip(self._index, given, strict=True)
        return rename(self.body, {own: other for own, other in pairs if own and other})


def array_of(x: Node, index: Index) -> Array:
    """The array whose entry at `index` is x."""

    def entry(i: Index) -> Node:
        return rename(x, {old: new for old, new in zip(index, i, strict=True) if old and new})

    return Array([variable.size if variable else 1 for variable in index], entry)


def read(source: Source, shape: Shape, index: Index) -> Node:
    """One entry of a source."""
    entry = Node("tensor", (), [x for x in index if x], source)
    entry.shape = shape
    return entry


def tensor(shape: Shape, source: Source) -> Array:
    """The array that reads a source."""
    return Array(shape, lambda i: read(source, shape, i), source)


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


def tangent(x: Scalar) -> Node:
    """Zero, with the gradient of x. Unlike x − detach(x), it is zero for an infinite x too."""
    return apply("rec.tangent", x)


def add(x: Scalar, y: Scalar) -> Node:
    return apply("arith.addf", x, y)


def sub(x: Scalar, y: Scalar) -> Node:
    return apply("arith.subf", x, y)


def div(x: Scalar, y: Scalar) -> Node:
    return apply("arith.divf", x, y)


def mul(*factors: Scalar) -> Node:
    """The product of the factors, leaving out any that is the constant 1."""
    kept = [x for x in map(as_number, factors) if (x.op, x.value) != ("constant", 1)]
    return functools.reduce(functools.partial(apply, "arith.mulf"), kept or [constant(1)])


def select(condition: Scalar, x: Scalar, y: Scalar) -> Node:
    return Node("arith.select", [as_mask(condition), as_number(x), as_number(y)])


def position(x: Variable | None) -> Node:
    """The value of an index variable, as a number."""
    return Node("index", index=[x]) if x else constant(0)


def flat_position(index: Index) -> Node:
    """The row-major offset of the entry at `index`."""
    flat = position(index[0] if index else None)
    for variable in filter(None, index[1:]):
        flat = add(mul(flat, variable.size), position(variable))
    return flat


def same(x: Variable | None, y: Variable | None) -> Node:
    """Whether two indices are equal. With equal sizes, `sums` recognizes this as the identity."""
    if x and y and x.size == y.size:
        return Node("same", index=[x, y])
    return compare("oeq", position(x), position(y))
