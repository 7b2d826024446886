"""Walks over an expression of `algebra`. They use no recursion, since an unrolled step is deep."""

from collections.abc import Callable, Iterable, Iterator

from recurc.trace.algebra import Node, Variable


def nodes_in(roots: Iterable[Node]) -> Iterator[Node]:
    """Each node that the spec would compute for these, once."""
    waiting = list(roots)
    seen = set(waiting)
    while waiting:
        x = waiting.pop()
        yield x
        new = [y for y in dict.fromkeys(x.used_operands) if y not in seen]
        seen.update(new)
        waiting += new


def nodes_along(
    body: Node,
    variable: Variable,
    enters: Callable[[Node, Variable], bool] = lambda x, _: x.reads_state,
) -> Iterator[tuple[Node, Variable]]:
    """Each node of the body that runs along the variable, and what that node calls the variable.

    Args:
        enters: Whether to go on to a node's operands. By default, the walk heads for the states.
    """
    seen, waiting = set(), [(body, variable)]
    while waiting:
        x, along = waiting.pop()
        if along not in x.free or (x, along) in seen:
            continue
        seen.add((x, along))
        yield x, along
        if not enters(x, along):
            continue
        if x.op == "rename":
            pairs = zip(x.operands[0].free, x.index, strict=True)
            waiting += [(x.operands[0], old) for old, new in pairs if new is along]
        else:
            waiting += [(operand, along) for operand in x.used_operands]
