"""Builds reductions, and rewrites sums of products so that the compiler can chunk them.

These are the only algebraic rewrites that the tracer makes. They are limited to those that keep the
accuracy of a loop over the step:

- A sum of products is regrouped: Σ_j a_i b_j c_j = a_i Σ_j b_j c_j, and Σ_j δ_ij b_j = b_i, where δ
  is the identity matrix. Neither introduces a subtraction, so neither can cause cancellation.
- A matrix that is written as a diagonal plus outer products is applied term by term. So (I − k kᵀ)
  S becomes S − k (kᵀS), which can be chunked. The loop also rounds each of those terms before it
  adds them, so this is about as accurate.

Nothing else is multiplied out. A difference of inputs, such as k − C in a distance, is exact in the
loop when they are close, but would cancel if it were distributed over a sum. An expanded square
could come out negative.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

from recurc.trace import algebra as a
from recurc.trace.algebra import Array, Index, Node, Variable

#: The most terms that a product is expanded into, which is the compiler's limit. Each factor such
#: as (I − k kᵀ) doubles their number.
MAX_TERMS = 64
#: How many ops deep `_expand_matrix` looks, which keeps it within Python's recursion limit. Typical
#: transition matrices need about ten.
MAX_DEPTH = 40

#: A product, as the list of its factors. A list of terms stands for their sum.
Term = list[Node]


def _is_identity(x: Node) -> bool:
    return x.op == "same" and len(x.free) == 2


def _has_identity(term: Term) -> bool:
    return any(map(_is_identity, term))


def _products(sums: Sequence[list[Term]]) -> list[Term]:
    """Multiplies out a product of sums."""
    return [list(itertools.chain(*terms)) for terms in itertools.product(*sums)]


def _with_one_diagonal(terms: list[Term]) -> list[Term]:
    """Merges the terms that are multiples of the identity into one.

    This avoids cancellation: (1 − g) S is accurate for g near 1, but S − g S is not.
    """
    diagonals = [term for term in terms if _has_identity(term)]
    if len(diagonals) < 2:
        return terms
    identity = next(filter(_is_identity, diagonals[0]))
    row, column = identity.free
    entries = [
        a.rename(a.mul(*itertools.filterfalse(_is_identity, term)), {column: row})
        for term in diagonals
    ]
    others = [term for term in terms if not _has_identity(term)]
    return [[identity, functools.reduce(a.add, entries)], *others]


def _expand_matrix(x: Node, depth: int) -> list[Term] | None:
    """Expands a matrix into terms whose factors are scalars, vectors or the identity.

    For example, I − k kᵀ gives [[δ_ij], [−1, k_i, k_j]]. Returns None if the matrix was not written
    in such a form, if it reads the state, or if expanding it would lose accuracy.
    """
    if len(x.free) < 2:
        return [[x]]
    if len(x.free) > 2 or x.reads_state or depth > MAX_DEPTH:
        return None
    x = a.push_down_rename(x)
    if _is_identity(x):
        return [[x]]
    if x.op == "sum":
        products = _expand_product(x.operands[0], x.index[0], depth + 1)
        terms = [_summed(term, x.index[0]) for term in products]
        is_expanded = all(len(y.free) < 2 or _is_identity(y) for term in terms for y in term)
        return _with_one_diagonal(terms) if is_expanded else None

    operands, is_sum = list(x.operands), x.op in ("arith.addf", "arith.subf")
    if x.op == "arith.negf":
        operands.insert(0, a.constant(-1))
    elif x.op == "arith.divf" and len(operands[1].free) < 2:
        operands[1] = a.div(1, operands[1])
    elif x.op == "arith.select" and (operands[2].op, operands[2].value) == ("constant", 0):
        # `torch.diag(d)` lowers to select(δ_ij, d_i, 0), which is the product δ_ij d_i.
        if not _is_identity(a.push_down_rename(operands[0])):
            return None
        del operands[2]
    elif x.op not in ("arith.mulf", "arith.uitofp") and not is_sum:
        return None
    parts = []
    for operand in operands:
        if not (part := _expand_matrix(operand, depth + 1)):
            return None
        parts.append(part)
    if not is_sum:
        # Do not multiply out the elementwise product of two sums, such as a square: it could
        # cancel.
        return _products(parts) if sum(len(part) > 1 for part in parts) < 2 else None
    # A sum with a broadcast vector or scalar, such as k_i − c_j, adds operands that the loop has
    # not rounded, so expanding it would lose accuracy. It is allowed only if one side is diagonal.
    is_diagonal = any(len(part) == 1 and _has_identity(part[0]) for part in parts)
    if not is_diagonal and any(len(operand.free) < 2 for operand in operands):
        return None
    sign = [a.constant(-1)] if x.op == "arith.subf" else []
    terms = parts[0] + [sign + term for term in parts[1]]
    return _with_one_diagonal(terms) if len(terms) <= MAX_TERMS else None


def _expand_product(body: Node, summed: Variable, depth: int) -> list[Term]:
    """Expands the body of a sum over `summed` into terms, where its factors allow that."""
    # Flatten the top product into factors, and any nested product with more axes than a matrix.
    factors: list[Node] = []
    waiting = [body]
    while waiting:
        x = waiting.pop()
        is_wide = len(x.free) > 2 and not x.reads_state and len(factors + waiting) < MAX_TERMS
        if (x is body or is_wide) and (product := a.push_down_rename(x)).op == "arith.mulf":
            waiting += reversed(product.operands)
        else:
            factors.append(x)
    parts = []
    for x in factors:
        expanded = _expand_matrix(x, depth) if summed in x.free else None
        parts.append(expanded or [[x]])

    # Two sums are multiplied out only in a matrix product of transitions, where each has an
    # identity term, as in (I − a aᵀ)(I − b bᵀ).
    sums = [part for part in parts if len(part) > 1]
    may_multiply_out = len(sums) < 2 or all(any(map(_has_identity, part)) for part in sums)
    terms: list[Term] = [[]]
    for x, part in zip(factors, parts, strict=True):
        is_entrywise = sum(set(other.free) == set(x.free) for other in factors) > 1
        is_kept = is_entrywise or not may_multiply_out or len(terms) * len(part) > MAX_TERMS
        terms = _products([terms, [[x]] if len(part) > 1 and is_kept else part])
    return terms


def _summed(term: Term, variable: Variable) -> Term:
    """Sums one term along a variable. Factors that do not depend on it move out of the sum."""
    inside = [x for x in term if variable in x.free]
    outside = [x for x in term if variable not in x.free]
    identity = next(filter(_is_identity, inside), None)
    if identity:
        # Σ_j δ_ij b_j = b_i, so no sum is left.
        inside.remove(identity)
        [other] = (x for x in identity.free if x is not variable)
        moved = [a.rename(x, {variable: other}) for x in inside]
        return outside + [
            a.push_down_rename(new) if _is_identity(old) else new
            for old, new in zip(inside, moved, strict=True)
        ]
    if not inside:
        return [*outside, a.constant(variable.size)]
    return [*outside, Node("sum", [a.mul(*inside)], [variable])]


def reduce(kind: str, variable: Variable | None, body: Node) -> Node:
    """The "sum", "max" or "min" of the body along a variable."""
    body = a.as_number(body)
    if variable is None:
        return body
    if variable.size == 0:
        return a.constant(0)
    if variable not in body.free:
        return a.mul(body, variable.size) if kind == "sum" else body
    if kind != "sum":
        return Node(kind, [body], [variable])
    terms = _expand_product(body, variable, 0)
    return functools.reduce(a.add, (a.mul(*_summed(term, variable)) for term in terms))


def gather(x: Array, axes: Sequence[int], index: Index, is_wanted: Callable[[Index], Node]) -> Node:
    """Picks the entry of x whose position along `axes` satisfies `is_wanted`, or zero if none does.

    A spec cannot index a tensor, so this is a masked sum along those axes; if several positions are
    wanted, their entries are added. `index` gives the position along the other axes.
    """
    along = tuple(a.fresh(x.shape[axis]) for axis in axes)
    whole = list(index)
    for axis, variable in zip(axes, along, strict=True):
        whole[axis] = variable
    picked = a.select(is_wanted(along), x.at(whole), 0)
    for variable in along:
        picked = reduce("sum", variable, picked)
    return picked
