"""Finds out where a masked sum that only moves entries moves them.

Every op that moves entries along an axis is lowered to a *gather*, Σ_j select(mask(i, j), x_j, 0),
whose mask depends on positions alone (`sums.gather`). Computing that mask for all positions shows
what the op was, however the step spelled it. `cutting` and `merging` use this to remove the gathers
on a state.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from recurc.trace import algebra as a
from recurc.trace.algebra import Node, Variable
from recurc.trace.axes import name_axes
from recurc.trace.evaluate import evaluate

#: A larger mask is not computed, since it would take more than about a tenth of a second. This
#: allows a move along an axis of 4,096 entries.
MAX_MASK_ENTRIES = 2**24


def table_of(mask: Node, variables: Sequence[Variable]) -> Tensor | None:
    """A mask that reads no tensor, with an axis for each variable. None if that is too large."""
    if math.prod(x.size for x in variables) > MAX_MASK_ENTRIES:
        return None
    body = name_axes([a.array_of(mask, tuple(variables))], [])
    [table] = evaluate(body, [], torch.float32)
    return table != 0
