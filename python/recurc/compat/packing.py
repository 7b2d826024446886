"""Converts between two descriptions of packed sequences.

Some originals take `seq_idx`, the number of each token's sequence. recurc takes `cu_seqlens`, the
offset at which each sequence starts.
"""

import torch
from torch import Tensor


def contiguous_offsets(cu_seqlens: Tensor | None) -> Tensor | None:
    """The originals accept a strided `cu_seqlens`, as in `cu_seqlens[::2]`, but recurc does not."""
    return None if cu_seqlens is None else cu_seqlens.contiguous()


def sequence_starts(seq_idx: Tensor, batch: int, tokens: int) -> Tensor:
    """A [batch, tokens] mask that is true at the start of each row, and where `seq_idx` changes."""
    if seq_idx.shape != (batch, tokens):
        raise ValueError(
            f"'seq_idx' has the shape {list(seq_idx.shape)}; expected {[batch, tokens]}"
        )
    starts = torch.ones_like(seq_idx, dtype=torch.bool)
    starts[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    return starts


def can_count_sequences(seq_idx: Tensor) -> bool:
    """Whether `seq_idx` can be converted to `cu_seqlens`.

    The length of `cu_seqlens` depends on the values, so the host has to read them. It cannot under
    `torch.compile`, or while a CUDA graph is being captured.
    """
    if torch.compiler.is_compiling() or seq_idx.is_meta or seq_idx.numel() == 0:
        return False
    return not (seq_idx.is_cuda and torch.cuda.is_current_stream_capturing())


class Packing:
    """Joins the rows of a batch into one row of packed sequences, as `cu_seqlens` requires.

    Making one synchronizes with the device. `starts` is from `sequence_starts`.
    """

    def __init__(self, starts: Tensor) -> None:
        self.batch, self.tokens = starts.shape
        self.cu_seqlens = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0].int()
        counts = starts.sum(1)
        #: The number of each row's last sequence, and of its first.
        self.last = counts.cumsum(0) - 1
        self.first = self.last - counts + 1

    def join(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)[None]

    def split(self, x: Tensor) -> Tensor:
        return x[0].unflatten(0, (self.batch, self.tokens))

    def initial_states(self, states: Tensor | None) -> Tensor | None:
        """Turns one state a row into one a sequence. All but a row's first sequence get zeros."""
        if states is None:
            return None
        zeros = states.new_zeros(len(self.cu_seqlens) - 1, *states.shape[1:])
        return zeros.index_copy(0, self.first, states)
