"""Whole layers, with the parameter names of their authors' code, so that state dicts carry over.

`layer(u, state=None)` takes `[batch, time, width]`, and returns `(out, state)`. The state holds
everything that the layer remembers, its convolutions' last inputs included. So a sequence may be
run over several calls, or a token at a time. `cu_seqlens`, `slots` and `parallel` are as in
`recurc.ops`.
"""

import torch
from torch.utils import _pytree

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

# Saved files refer to these classes by module and name, so none of them may move.
for _state in (ConvScanState, GatedDeltaNet2State, Mamba3State):
    # It holds nothing but tensors, so `torch.load` may open it with its default of weights_only.
    torch.serialization.add_safe_globals([_state])
    # `torch.export.save` needs a name for each type that a program takes or returns.
    _pytree._register_namedtuple(_state, serialized_type_name=f"recurc.nn.{_state.__name__}")
