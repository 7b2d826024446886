"""Drop-ins for the `causal_conv1d` package. Inputs are [B, D, T], and the weight is [D, W]."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from recurc import ops
from recurc.compat.fallback import drop_in
from recurc.compat.packing import Packing, can_count_sequences, sequence_starts
from recurc.operator import from_text
from recurc.slots import Slots

ACTIVATIONS = (None, "silu", "swish")

#: A recurrence whose step overwrites the state with its input. Called with slots, it scatters rows
#: into a pool. Unlike indexing in PyTorch, it skips padding and reports bad indices without
#: synchronizing with the device.
_store_rows = from_text(
    "store_rows",
    """
rec.func @store_rows heads(D = 1024) features(S = 8) {
  %rows = rec.input "rows" [B, T, D, S]
  %state = rec.input "state" [B, D, S] default 0.0
  %final = rec.scan (%old : [S] = %state) {
    rec.yield %rows
  }
  rec.output "final_state" [B, D, S] = %final
}
""",
)


def is_silu(activation: str | None) -> bool:
    if activation not in ACTIVATIONS:
        raise NotImplementedError(f"activation is {activation!r}; expected None, 'silu' or 'swish'")
    return activation is not None


def _convolve(x: Tensor, *tensors: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """`ops.causal_conv1d` on [B, D, T]. The output is channels-last in memory if x is."""
    if x.ndim != 3:
        raise ValueError(f"'x' has the shape {list(x.shape)}; expected [batch, channels, time]")
    if x.stride(1) != 1:
        return ops.causal_conv1d(x, *tensors, channels_first=True, **options)
    out, state = ops.causal_conv1d(x.mT, *tensors, **options)
    return out.mT, state


def _convolve_masked(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """The convolution of packed sequences in plain PyTorch, for when they cannot be counted.

    It sums shifted copies of x in f32, and zeroes each where it would reach into an earlier
    sequence. `starts` is from `sequence_starts`. Returns the output, before any activation, and the
    final state.
    """
    tokens, history = x.shape[-1], weight.shape[-1] - 1
    padded = pad(x, (history, 0)) if state is None else torch.cat([state, x], -1)
    padded = padded[..., -(history + tokens) :]
    # Number each token by its sequence, from 1. The initial state belongs to the first sequence.
    sequence = pad(starts.cumsum(-1), (history, 0), value=1)[:, None]
    out = x.new_zeros((), dtype=torch.float32) if bias is None else bias.float()[:, None]
    for tap in range(history + 1):
        window = slice(tap, tap + tokens)
        is_same = sequence[..., window] == sequence[..., history:]
        out = out + weight[:, tap, None].float() * padded[..., window].where(is_same, 0)
    final = padded[..., tokens:].where(sequence[..., tokens:] == sequence[..., -1:], 0)
    return out, final.to(x.dtype)


@drop_in
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """A state is [B, D, W - 1]. Tokens whose `seq_idx` is negative are padding, and give zeros."""
    has_silu = is_silu(activation)
    if seq_idx is None:
        out, final = _convolve(x, weight, bias, initial_states, activation=has_silu)
    else:
        starts = sequence_starts(seq_idx, x.shape[0], x.shape[-1])
        if can_count_sequences(seq_idx):
            packing = Packing(starts)
            out, finals = ops.causal_conv1d(
                packing.join(x.mT),
                weight,
                bias,
                packing.initial_states(initial_states),
                activation=has_silu,
                cu_seqlens=packing.cu_seqlens,
            )
            out, final = packing.split(out).mT, finals[packing.last]
        else:
            out, final = _convolve_masked(x, weight, bias, initial_states, starts)
            out = (silu(out) if has_silu else out).to(x.dtype)
        out = out.mT.masked_fill(seq_idx[..., None] < 0, 0).mT
    if not return_final_states:
        return out
    return out, final if final_states_out is None else final_states_out.copy_(final)


def _advance_states(
    rows: Tensor, x: Tensor, history: int, cache_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Appends x to convolution states that are ring buffers, or longer than the kernel takes.

    Returns the last `history` inputs before x, oldest first, and the updated states.
    """
    columns, tokens = rows.shape[-1], x.shape[-1]
    x = x.to(rows.dtype)
    if cache_seqlens is None:
        return rows[..., columns - history :], torch.cat([rows, x], -1)[..., tokens:]
    # In a ring buffer, the input at position p of a sequence lies in column p mod `columns`.
    positions = cache_seqlens[:, None, None] + torch.arange(-history, tokens, device=x.device)
    places = (positions % columns).expand(-1, x.shape[1], -1)
    # If x is longer than the ring, skip its first tokens, so that no column is written twice.
    overwritten = max(tokens - columns, 0)
    advanced = rows.scatter(2, places[..., history + overwritten :], x[..., overwritten:])
    return rows.gather(2, places[..., :history]), advanced


@drop_in
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Decodes x, which is [B, D, T] or one token [B, D], and updates `conv_state` in place.

    The state is [B, D, at least W - 1]. With `cache_seqlens` it is a ring buffer. With
    `conv_state_indices` it is a pool of state slots, and a negative index marks padding. Like the
    original, this is not differentiable.
    """
    if torch.is_grad_enabled():
        with torch.no_grad():
            return causal_conv1d_update(
                x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
            )
    tokens = x.unsqueeze(-1) if x.ndim == 2 else x
    has_silu, slots = is_silu(activation), Slots(conv_state_indices)
    history, columns = weight.shape[-1] - 1, conv_state.shape[-1]
    if columns < history:
        raise ValueError(f"'conv_state' has {columns} columns; expected at least {history}")
    if cache_seqlens is None and columns <= history + 1:
        out, _ = _convolve(tokens, weight, bias, conv_state, activation=has_silu, slots=slots)
    else:
        rows = conv_state
        if conv_state_indices is not None:
            # Clamp so that this read is safe. `_store_rows` reports an index beyond the pool.
            rows = conv_state[conv_state_indices.clamp(0, len(conv_state) - 1)]
        recent, advanced = _advance_states(rows, tokens, history, cache_seqlens)
        out, _ = _convolve(tokens, weight, bias, recent, activation=has_silu)
        if conv_state_indices is None:
            conv_state.copy_(advanced)
        else:
            _store_rows(rows=advanced[:, None], state=conv_state, slots=slots)
            out.masked_fill_(conv_state_indices[:, None, None] < 0, 0)
    return out.squeeze(-1) if x.ndim == 2 else out
