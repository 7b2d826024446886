"""Traces a tape to PyTorch's core ops, and says what each of those means in index notation."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from recurc.trace import algebra as a
from recurc.trace.algebra import Array, Index, Node, Source
from recurc.trace.tape import Entry, Tape, replay, stand_in

Scalar = Node | float
Shape = tuple[int, ...]


def _power(x: Scalar, y: Scalar) -> Node:
    if not isinstance(x, Node) and x > 0:
        return a.apply("math.exp", a.mul(y, math.log(x)))
    if isinstance(y, Node):
        return a.apply("math.powf", x, y)
    if y in (0.5, -0.5):
        return a.apply("math.sqrt" if y > 0 else "math.rsqrt", x)
    if y in range(-4, 5):
        product = a.mul(*[x] * abs(int(y)))
        return product if y >= 0 else a.div(1, product)
    return a.apply("math.powf", x, y)


def _clamp(x: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Node:
    """By selection, since PyTorch gives x the whole gradient at a bound."""
    for predicate, bound in (("olt", min), ("ogt", max)):
        if bound is not None:
            x = a.select(a.compare(predicate, x, bound), bound, x)
    return a.as_number(x)


def _elu(x: Scalar, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    below = a.mul(alpha, a.apply("math.expm1", a.mul(input_scale, _clamp(x, max=0))))
    return a.mul(scale, a.select(a.compare("ogt", x, 0), x, below))


def _logic(op: str) -> Callable[..., Node]:
    return lambda x, y: Node(op, [a.as_mask(x), a.as_mask(y)])


def _not(x: Scalar) -> Node:
    return a.compare("oeq", x, 0)


_SAME_NAME = [
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log1p",
    "tanh",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "erf",
    "copysign",
]
_COMPARISONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(a.apply, f"math.{name}") for name in _SAME_NAME},
    **{name: functools.partial(a.apply, f"rec.{name}") for name in ("sigmoid", "silu", "detach")},
    **{name: functools.partial(a.compare, kind) for name, kind in _COMPARISONS.items()},
    **{
        f"{kind}_{name}": _logic(f"arith.{name}i")
        for kind in ("logical", "bitwise")
        for name in ("and", "or", "xor")
    },
    "logical_not": _not,
    "bitwise_not": _not,
    "add": lambda x, y, alpha=1: a.add(x, a.mul(y, alpha)),
    "sub": lambda x, y, alpha=1: a.sub(x, a.mul(y, alpha)),
    "mul": a.mul,
    "div": lambda x, y: a.div(x, y) if isinstance(y, Node) or y == 0 else a.mul(x, 1 / y),
    "neg": functools.partial(a.apply, "arith.negf"),
    "abs": functools.partial(a.apply, "math.absf"),
    "maximum": functools.partial(a.apply, "arith.maximumf"),
    "minimum": functools.partial(a.apply, "arith.minimumf"),
    "floor": lambda x: a.apply("math.floor", a.apply("rec.detach", x)),
    "ceil": lambda x: a.apply("math.ceil", a.apply("rec.detach", x)),
    "sign": lambda x: a.sub(a.compare("ogt", x, 0), a.compare("olt", x, 0)),
    "reciprocal": lambda x: a.div(1, x),
    "pow": _power,
    "where": a.select,
    "clamp": _clamp,
    "relu": lambda x: a.select(a.compare("ole", x, 0), 0, x),
    "elu": _elu,
    "softplus": lambda x, beta=1, threshold=20: a.mul(
        a.apply("rec.softplus", a.mul(x, beta)), 1 / beta
    ),
    "remainder": lambda x, y: (
        Node("rec.wrap", [a.as_number(x)], value=y)
        if not isinstance(y, Node) and y > 0
        else a.sub(x, a.mul(y, ELEMENTWISE["floor"](a.div(x, y))))
    ),
}


def _elementwise(rule: Callable[..., Node], shape: Shape, *args: Any, **kwargs: Any) -> Array:
    rule(*[a.constant(1) if isinstance(x, Array) else x for x in args], **kwargs)
    return Array(
        shape, lambda i: rule(*[x.at(i) if isinstance(x, Array) else x for x in args], **kwargs)
    )


def tensor(shape: Shape, source: Source) -> Array:
    return Array(
        shape, lambda i: Node("tensor", index=tuple(x for x in i if x), value=source), source
    )


def _viewed(x: Array, shape: Shape, view: Callable[[Tensor], Tensor]) -> Array | None:
    """A view of an input costs the kernel nothing. It counts axes from the end."""
    if x.source is None or x.source.is_state:
        return None
    return tensor(shape, x.source._replace(views=(*x.source.views, view)))


def _reshape(shape: Shape, x: Array, *_: Any) -> Array:
    old, new = ([axis for axis, size in enumerate(s) if size != 1] for s in (x.shape, shape))
    kept = {}
    for end in (0, -1):
        while old and new and x.shape[old[end]] == shape[new[end]]:
            kept[old.pop(end)] = new.pop(end)

    def flat(index: Sequence[a.Variable | None]) -> Node:
        return functools.reduce(
            lambda high, low: a.add(a.mul(high, low.size if low else 1), a.position(low)),
            index,
            a.constant(0),
        )

    def at(i: Index) -> Node:
        own = tuple(i[kept[axis]] if axis in kept else None for axis in range(len(x.shape)))
        if not old:
            return x.at(own)
        return a.gather(x, old, own, lambda j: a.compare("oeq", flat(j), flat([i[n] for n in new])))

    if shape == x.shape:
        return x
    viewed = old and _viewed(
        x, shape, lambda t: t.reshape(*t.shape[: t.ndim - len(x.shape)], *shape)
    )
    return viewed or Array(shape, at)


def _permute(shape: Shape, x: Array, order: Sequence[int]) -> Array:
    order = [axis % len(shape) for axis in order]
    return Array(shape, lambda i: x.at([i[order.index(axis)] for axis in range(len(shape))]))


def _strided(shape: Shape, x: Array, dim: int, first: int, step: int) -> Array:
    """Entry i along `dim` is x's entry first + step · i, or zero."""

    def at(i: Index) -> Node:
        wanted = a.add(a.mul(a.position(i[dim]), step), first)
        return a.gather(x, [dim], i, lambda j: a.compare("oeq", a.position(j[0]), wanted))

    return Array(shape, at)


def _slice(
    shape: Shape,
    x: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    if shape == x.shape:
        return x
    part = slice(start, end, step)
    subscript = (..., part, *[slice(None)] * (len(shape) - 1 - dim % len(shape)))
    return _viewed(x, shape, lambda t: t[subscript]) or _strided(
        shape, x, dim, range(x.shape[dim])[part].start, step
    )


def _select(shape: Shape, x: Array, dim: int, index: int) -> Array:
    dim, index = dim % len(x.shape), index % x.shape[dim]
    return _reshape(shape, _slice((*shape[:dim], 1, *shape[dim:]), x, dim, index, index + 1))


def _scatter(
    shape: Shape,
    base: Array,
    x: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    places = range(shape[dim])[start:end:step]

    def spread(values: Array, i: Index) -> Node:
        return a.gather(
            values,
            [dim],
            i,
            lambda j: a.compare(
                "oeq", a.add(a.mul(a.position(j[0]), step), places.start), a.position(i[dim])
            ),
        )

    ones = _full(x.shape, 1)
    return (
        x
        if x.shape == shape
        else Array(shape, lambda i: a.select(spread(ones, i), spread(x, i), base.at(i)))
    )


def _scatter_one(shape: Shape, base: Array, x: Array, dim: int, index: int) -> Array:
    dim, index = dim % len(shape), index % shape[dim]
    return Array(
        shape,
        lambda i: a.select(
            a.compare("oeq", a.position(i[dim]), index), x.at(i[:dim] + i[dim + 1 :]), base.at(i)
        ),
    )


def _concatenate(shape: Shape, parts: Sequence[Array], dim: int = 0) -> Array:
    starts = [sum(x.shape[dim] for x in parts[:n]) for n in range(len(parts))]
    placed = [_strided(shape, x, dim, -start, 1) for x, start in zip(parts, starts, strict=True)]
    return Array(shape, lambda i: functools.reduce(a.add, (x.at(i) for x in placed)))


def _split(shapes: Sequence[Shape], x: Array, sizes: Sequence[int], dim: int = 0) -> list[Array]:
    return [
        _slice(shape, x, dim, sum(sizes[:n]), sum(sizes[: n + 1])) for n, shape in enumerate(shapes)
    ]


def _pad(shape: Shape, x: Array, widths: Sequence[int], value: float = 0) -> Array:
    for back, before in enumerate(widths[::2]):
        dim = len(shape) - 1 - back
        wider = (*x.shape[:dim], *shape[dim:])
        inside = _strided(wider, _full(x.shape, 1), dim, -before, 1)
        moved = _strided(wider, x, dim, -before, 1)
        x = _elementwise(a.select, wider, inside, moved, value) if value else moved
    return x


def _broadcast(shape: Shape, x: Array, _: Any, dims: Sequence[int]) -> Array:
    return Array(shape, lambda i: x.at([i[dim] for dim in dims]))


def _flip(shape: Shape, x: Array, dims: Sequence[int]) -> Array:
    return functools.reduce(lambda y, dim: _strided(shape, y, dim, shape[dim] - 1, -1), dims, x)


def _reduce(
    kind: str,
    shape: Shape,
    x: Array,
    dims: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Array:
    summed = (
        sorted(axis % len(x.shape) for axis in dims) if dims and x.shape else range(len(x.shape))
    )
    along = {axis: a.fresh(x.shape[axis]) for axis in summed}

    def at(i: Index) -> Node:
        rest = (v for axis, v in enumerate(i) if not keepdim or axis not in along)
        body = x.at([along[axis] if axis in along else next(rest) for axis in range(len(x.shape))])
        for variable in along.values():
            body = a.reduce(kind, variable, body)
        return body

    return Array(shape, at)


def _mean(shape: Shape, x: Array, *args: Any, **kwargs: Any) -> Array:
    total = _reduce("sum", shape, x, *args, **kwargs)
    return _elementwise(a.mul, shape, total, math.prod(shape) / math.prod(x.shape))


def _variance(
    shape: Shape, x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Array:
    summed = [axis % len(x.shape) for axis in dim] if dim else range(len(x.shape))
    mean = _mean(tuple(1 if axis in summed else n for axis, n in enumerate(x.shape)), x, dim, True)
    squares = _elementwise(lambda y, m: _power(a.sub(y, m), 2), x.shape, x, mean)
    count = math.prod(x.shape) // math.prod(shape) - (1 if correction is None else correction)
    return _elementwise(a.div, shape, _reduce("sum", shape, squares, dim, keepdim), count)


def _norm(
    shape: Shape,
    x: Array,
    ord: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Array:
    """Its gradient at zero is zero, as PyTorch's is."""
    size = x if ord == 2 else _elementwise(ELEMENTWISE["abs"], x.shape, x)
    if math.isinf(ord):
        return _reduce("max" if ord > 0 else "min", shape, size, dim, keepdim)
    total = _reduce("sum", shape, _elementwise(_power, x.shape, size, ord), dim, keepdim)
    return _elementwise(
        lambda s: a.select(_not(s), 0, _power(a.select(_not(s), 1, s), 1 / ord)), shape, total
    )


def _extreme(kind: str, shape: Any, x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _reduce(kind, shape, x)
    return [_reduce(kind, shape[0], x, [dim], keepdim), None]


def _matmul(shape: Shape, x: Array, y: Array) -> Array:
    j = a.fresh(x.shape[-1])

    def at(i: Index) -> Node:
        rows = i[: len(x.shape) - 1]
        right = (*i[:-2], j, i[-1]) if len(y.shape) > 1 else (j,)
        return a.reduce("sum", j, a.mul(x.at((*rows, j)), y.at(right)))

    return Array(shape, at)


def _cumulative_sum(shape: Shape, x: Array, dim: int, dtype: Any = None) -> Array:
    return Array(
        shape,
        lambda i: a.gather(
            x, [dim], i, lambda j: a.compare("ole", a.position(j[0]), a.position(i[dim]))
        ),
    )


def _diagonal_matrix(shape: Shape, x: Array) -> Array:
    return Array(shape, lambda i: a.mul(a.same(i[-2], i[-1]), x.at(i[:-1])))


def _diagonal(shape: Shape, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    if offset or len(x.shape) != 2 or x.shape[0] != x.shape[1]:
        raise TypeError
    return Array(shape, lambda i: x.at(i + i))


def _full(shape: Shape, value: float) -> Array:
    return Array(shape, lambda _: a.constant(value))


def _range(shape: Shape, *bounds: float, **_: Any) -> Array:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return Array(shape, lambda i: a.add(a.mul(a.position(i[0]), step), start))


def _convert(shape: Shape, x: Array, dtype: torch.dtype | None = None, **_: Any) -> Array:
    if dtype is None or dtype.is_floating_point:
        return x
    if dtype != torch.bool:
        raise TypeError
    return _elementwise(a.as_mask, shape, x)


RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_elementwise, rule) for name, rule in ELEMENTWISE.items()},
    # Only PyTorch's decompositions work in place, and on values that nothing else holds.
    **{f"{name}_": functools.partial(_elementwise, rule) for name, rule in ELEMENTWISE.items()},
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "squeeze_", "unsqueeze"), _reshape),
    **dict.fromkeys(("clone", "alias"), lambda shape, x, **_: x),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _matmul),
    **{name: functools.partial(_reduce, name.lstrip("a")) for name in ("sum", "amax", "amin")},
    **{name: functools.partial(_extreme, name) for name in ("max", "min")},
    "expand": lambda shape, x, *_, **__: Array(shape, x.at),
    "copy": lambda shape, _, x, *__: Array(shape, x.at),
    "_to_copy": _convert,
    "permute": _permute,
    "slice": _slice,
    "select": _select,
    "slice_scatter": _scatter,
    "select_scatter": _scatter_one,
    "split_with_sizes": _split,
    "cat": _concatenate,
    "flip": _flip,
    "constant_pad_nd": _pad,
    "broadcast_in_dim": _broadcast,
    "mean": _mean,
    "var": _variance,
    "linalg_vector_norm": _norm,
    "cumsum": _cumulative_sum,
    "eye": lambda shape, *_, **__: Array(shape, lambda i: a.as_number(a.same(*i))),
    "diag_embed": _diagonal_matrix,
    "diagonal": _diagonal,
    "arange": _range,
    "scalar_tensor": lambda shape, value, **_: _full(shape, value),
    **dict.fromkeys(("full", "full_like"), lambda shape, _, value, **__: _full(shape, value)),
}


def _einsum(equation: str, *operands: Any) -> Tensor:
    """PyTorch's own would merge axes, which a spec cannot tell apart again."""
    if isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if "." in equation or any(len(set(term)) < len(term) for term in terms):
        return torch.einsum(equation, *operands)
    result = (
        result if arrow else "".join(sorted(x for x in given if given.count(x) == 1 and x != ","))
    )
    letters = [*result, *sorted(set(given) - set(result + ","))]
    factors = [
        x.permute([term.index(n) for n in letters if n in term])[
            tuple(slice(None) if n in term else None for n in letters)
        ]
        for term, x in zip(terms, operands, strict=True)
    ]
    product = functools.reduce(operator.mul, factors)
    return (
        product.sum(list(range(len(result), len(letters))))
        if len(letters) > len(result)
        else product
    )


def _roll(x: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    if dims is None:
        return _roll(x.flatten(), shifts, 0).view(x.shape)
    for shift, dim in zip(*([n] if isinstance(n, int) else n for n in (shifts, dims)), strict=True):
        if shift % x.shape[dim]:
            x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
    return x


_REWRITES: dict[Any, Callable[..., Tensor]] = {
    torch.einsum: _einsum,
    torch.roll: _roll,
    Tensor.roll: _roll,
    torch.nn.functional.logsigmoid: lambda x: -torch.nn.functional.softplus(-x),
}


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    more = get_decompositions([
        aten.native_layer_norm, aten._softmax, aten._log_softmax, aten.gelu, aten.addmm, aten.addmv,
        aten.var_mean, aten.leaky_relu, aten.hardtanh,  aten.log10,
    ])  # fmt: skip
    every: dict[Any, Any] = dict(core_aten_decompositions()) | more
    return {op: rule for op, rule in every.items() if op.overloadpacket.__name__ not in RULES}


def _shape_of(value: Any) -> Any:
    return tuple(value.shape) if isinstance(value, Tensor) else [_shape_of(x) for x in value]


def _blamed(x: Any, entry: Entry) -> Any:
    if isinstance(x, Array):
        return Array(x.shape, lambda i: x.at(i).blame(entry.line), x.source)
    return [_blamed(y, entry) for y in x] if x is not None else x


def interpret(tape: Tape, states: int) -> list[Array]:
    """The step's results. The first of the tape's leaves are states."""

    def call(entry: Entry, args: Any, kwargs: Any) -> Any:
        graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        try:
            return _REWRITES.get(entry.function, entry.function)(*args, **kwargs)
        except RuntimeError as error:
            raise refusal(entry) from error
        finally:
            for node in graph.nodes:
                node.meta.setdefault("entry", entry)

    def refusal(entry: Entry) -> NotImplementedError:
        name = entry.function.__name__
        return entry.line.refuse(
            f"a step cannot hold this use of {name}; compute it before the scan, "
            "or write it with other ops"
        )

    step = torch.func.functionalize(lambda *leaves: replay(tape, leaves, call))
    traced = make_fx(lambda *x: step(*x), _decompositions(), tracing_mode="fake")(
        *[stand_in(shape, is_mask) for _, shape, is_mask in tape.leaves]
    )
    traced.graph.eliminate_dead_code()
    known: dict[torch.fx.Node, Any] = {}
    for node in traced.graph.nodes:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
        entry: Any = node.meta.get("entry") or (tape.entries[-1] if tape.entries else None)
        if node.op == "output":
            return list(args[0])
        if node.op == "placeholder":
            known[node] = tensor(
                tape.leaves[len(known)][1], Source(len(known), len(known) < states)
            )
        elif node.op == "get_attr":
            value = getattr(traced, node.target)
            if value.numel() != 1:
                raise refusal(entry)
            known[node] = _full(tuple(value.shape), value.item())
        elif node.target is operator.getitem:
            known[node] = args[0][args[1]]
            if known[node] is None:
                raise refusal(entry)
        else:
            name = node.target.overloadpacket.__name__.replace("lift_fresh_copy", "clone")
            try:
                known[node] = _blamed(
                    RULES[name](_shape_of(node.meta["val"]), *args, **kwargs), entry
                )
            except (KeyError, TypeError) as error:
                raise refusal(entry) from error
    raise AssertionError("a graph ends in its output")
