"""Converts between the step's states and those that the spec carries.

Usually they are the same. But the spec may carry a state in pieces (`cutting`), or with some axes
merged (`merging`). Each state of the spec is therefore a `Source`: one of the step's states, and
the views that lead from it to what the spec carries. The views count axes from the end, so the
functions here serve one token of one head as well as a whole call.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from recurc.trace.algebra import Shape, Slice, Source


def shapes_of(states: Sequence[Source], whole: Sequence[Sequence[int]]) -> list[Shape]:
    """The shapes of the spec's states before any axes are merged, given those of the step's."""
    shapes = []
    for state in states:
        shape = list(whole[state.argument])
        for view in state.views:
            if isinstance(view, Slice):
                shape[view.axis] = len(range(view.start, view.stop, view.step))
        shapes.append(tuple(shape))
    return shapes


def can_join(pieces: Sequence[range]) -> bool:
    """Whether the pieces of an axis lie one after another, or else take turns entry by entry."""
    steps = {x.step for x in pieces}
    return steps == {1} or (steps == {len(pieces)} and len(set(map(len, pieces))) == 1)


def join(states: Sequence[Source], values: Sequence[Tensor]) -> list[Tensor]:
    """The step's states, from values of the spec's that have the shapes of `shapes_of`."""
    joined = []
    for _, group in itertools.groupby(zip(states, values, strict=True), lambda x: x[0].argument):
        sources, pieces = zip(*group, strict=True)
        first = sources[0].views[0] if sources[0].views else None
        if not isinstance(first, Slice):
            joined.append(pieces[0])
        elif first.step == 1:
            joined.append(torch.cat(pieces, first.axis))
        else:
            joined.append(torch.stack(pieces, first.axis).flatten(first.axis - 1, first.axis))
    return joined
