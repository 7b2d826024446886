"""Reverses the tokens of each sequence, for `scan(..., reverse=True)`.

A spec's scan runs only forwards. So a reverse scan is a forward scan of reversed copies of the
inputs, whose outputs are reversed again.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def _mirrored_positions(tokens: int, cu_seqlens: Tensor) -> Tensor:
    """For each packed token, the position of its mirror image within its own sequence.

    With the offsets [0, 3, 5] and 6 tokens, that is [2, 1, 0, 4, 3, 5]: padding stays in place. The
    offsets are never read on the host, so this does not synchronize, and works in a CUDA graph.
    """
    offsets = cu_seqlens.long().contiguous()
    positions = torch.arange(tokens, device=offsets.device)
    following = torch.searchsorted(offsets, positions, right=True)
    is_inside = (following > 0) & (following < offsets.shape[0])
    start = offsets[(following - 1).clamp(min=0)]
    end = offsets[following.clamp(max=offsets.shape[0] - 1)]
    # The launch reports bad offsets. Until then, they must not index outside the tensors.
    return torch.where(is_inside, start + end - 1 - positions, positions).clamp(0, tokens - 1)


def token_reverser(tokens: int, cu_seqlens: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """A function that reverses a tensor of [batch, time, ...], or None if nothing would move."""
    if tokens <= 1:
        return None
    if cu_seqlens is None:
        return lambda x: x.flip(1)
    if cu_seqlens.ndim != 1 or not cu_seqlens.shape[0]:
        raise ValueError(
            f"cu_seqlens has the shape {list(cu_seqlens.shape)}; expected [sequences + 1]"
        )
    positions = _mirrored_positions(tokens, cu_seqlens)
    return lambda x: x.index_select(1, positions.to(x.device))
