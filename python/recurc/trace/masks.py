"""Recognizes the masked sums that only move entries, and finds out where they move them.

Every op that moves entries along an axis is lowered to a *gather*, Σ_j select(mask(i, j), x_j, 0),
whose mask depends on positions alone (`sums.gather`). Computing that mask for all positions shows
what the op was, however the step spelled it. `cutting` and `merging` use this to remove the gathers
on a state.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from recurc.trace import algebra as a
from recurc.trace.algebra import Node, Variable
from recurc.trace.axes import name_axes
from recurc.trace.evaluate import evaluate

Note = TypeVar("Note")

#: A larger mask is not computed, since it would take more than about a tenth of a second. This
#: allows a move along an axis of 4,096 entries.
MAX_MASK_ENTRIES = 2**24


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


def table_of(mask: Node, variables: Sequence[Variable]) -> Tensor | None:
    """A mask that reads no tensor, with an axis for each variable. None if that is too large."""
    if math.prod(x.size for x in variables) > MAX_MASK_ENTRIES:
        return None
    body = name_axes([a.array_of(mask, tuple(variables))], [])
    [table] = evaluate(body, [], torch.float32)
    return table != 0
