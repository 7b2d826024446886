"""Looks through the renames and wrappers of a node, and recognizes a gather there."""

from typing import NamedTuple, TypeVar

from recurc.trace import algebra as a
from recurc.trace.algebra import Node, Variable

Note = TypeVar("Note")


class Gather(NamedTuple):
    """Σ select(mask, picked, 0), where the sum runs over the `summed` variables."""

    summed: tuple[Variable, ...]
    mask: Node
    picked: Node


def unwrapped(x: Node) -> Node:
    """x with its real op at the top, in the place of any renames and wrappers."""
    while x.op == "rename" or x.op in a.WRAPPERS:
        x = a.push_down_rename(x) if x.op == "rename" else x.operands[0]
    return x


def below_renames(x: Node, notes: dict[Variable, Note]) -> tuple[Node, dict[Variable, Note]]:
    """As `unwrapped`, but copies no node. Instead it renames the keys of notes on x's variables."""
    while x.op == "rename" or x.op in a.WRAPPERS:
        if x.op == "rename":
            pairs = zip(x.operands[0].free, x.index, strict=True)
            notes = {old: notes[new] for old, new in pairs}
        x = x.operands[0]
    return x, notes


def as_gather(x: Node) -> Gather | None:
    summed: list[Variable] = []
    while x.op == "sum":
        summed += x.index
        x = unwrapped(x.operands[0])
    if not summed or x.op != "arith.select":
        return None
    mask, picked, otherwise = x.operands
    otherwise = unwrapped(otherwise)
    if mask.reads_tensor or (otherwise.op, otherwise.value) != ("constant", 0):
        return None
    return Gather(tuple(summed), mask, picked) if set(summed) <= set(mask.free) else None
