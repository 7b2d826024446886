"""Whole layers, with the parameter names of their authors' code, so that state dicts carry over.

`layer(u, state=None)` takes `[batch, time, width]`, and returns `(out, state)`. The state is whole,
so a sequence may be run in pieces, or a token at a time. `cu_seqlens`, `slots` and `parallel` are
as in `recurc.ops`.
"""

from recurc.nn.deltanet import GatedDeltaNet2, GatedDeltaNet2State
from recurc.nn.mamba import ConvScanState, Mamba1, Mamba2, Mamba3
from recurc.ops import Mamba3State

__all__ = [
    "ConvScanState",
    "GatedDeltaNet2",
    "GatedDeltaNet2State",
    "Mamba1",
    "Mamba2",
    "Mamba3",
    "Mamba3State",
]
