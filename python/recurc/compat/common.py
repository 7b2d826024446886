"""Arguments that the three packages have in common."""

from typing import Any

import torch
from torch import Tensor


def refuse(**arguments: Any) -> None:
    """Raises for the first that is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"recurc does not support '{name}'; leave it out")


def is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"activation is {activation!r}; expected None, 'silu' or 'swish'")
    return activation is not None


class Packing:
    """The rows of a batch, joined into one, with a sequence wherever `seq_idx` changes.

    Counting the sequences waits for the device, so a CUDA graph needs `cu_seqlens` instead.
    """

    def __init__(self, seq_idx: Tensor, batch: int, tokens: int) -> None:
        if seq_idx.shape != (batch, tokens):
            raise ValueError(
                f"'seq_idx' has the shape {list(seq_idx.shape)}; expected {[batch, tokens]}"
            )
        starts = torch.ones_like(seq_idx, dtype=torch.bool)
        starts[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
        self.batch, self.tokens = batch, tokens
        self.cu_seqlens = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0].int()
        counts = starts.sum(1)
        #: Each row's first and last sequence.
        self.last = counts.cumsum(0) - 1
        self.first = self.last - counts + 1

    def join(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)[None]

    def part(self, x: Tensor) -> Tensor:
        return x[0].unflatten(0, (self.batch, self.tokens))

    def spread(self, states: Tensor | None) -> Tensor | None:
        """A row's state belongs to its first sequence."""
        if states is None:
            return None
        return states.new_zeros(len(self.cu_seqlens) - 1, *states.shape[1:]).index_copy(
            0, self.first, states
        )
