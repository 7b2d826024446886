"""The functions of `causal_conv1d`."""

from typing import Any

import torch
from torch import Tensor

from recurc import ops
from recurc.compat.common import Packing, is_silu
from recurc.slots import Slots


def _convolve(x: Tensor, *tensors: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """The result has x's layout in memory."""
    if x.ndim != 3:
        raise ValueError(f"'x' has the shape {list(x.shape)}; expected [batch, channels, time]")
    if x.stride(1) != 1:
        return ops.causal_conv1d(x, *tensors, channels_first=True, **options)
    out, state = ops.causal_conv1d(x.mT, *tensors, **options)
    return out.mT, state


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
    """x is [B, D, T], weight [D, W] and a state [B, D, W - 1]. A negative `seq_idx` gives zeros."""
    if final_states_out is not None and not return_final_states:
        raise ValueError("'final_states_out' needs return_final_states=True")
    if seq_idx is None:
        out, final = _convolve(x, weight, bias, initial_states, activation=is_silu(activation))
    else:
        packing = Packing(seq_idx, x.shape[0], x.shape[-1])
        out, final = ops.causal_conv1d(
            packing.join(x.mT),
            weight,
            bias,
            packing.spread(initial_states),
            activation=is_silu(activation),
            cu_seqlens=packing.cu_seqlens,
        )
        out, final = (
            packing.part(out).masked_fill(seq_idx[..., None] < 0, 0).mT,
            final[packing.last],
        )
    if not return_final_states:
        return out
    return out, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """x is [B, D] or [B, D, T]. The state, [B, D, at least W - 1], changes in place.

    With `cache_seqlens` it is a ring. Like the original, this passes no gradient.
    """
    if torch.is_grad_enabled():
        with torch.no_grad():
            return causal_conv1d_update(
                x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
            )
    tokens, is_active = x.unsqueeze(-1) if x.ndim == 2 else x, is_silu(activation)
    past, length = weight.shape[-1] - 1, conv_state.shape[-1]
    if length < past:
        raise ValueError(f"'conv_state' has {length} columns; expected at least {past}")
    if cache_seqlens is None and length <= past + 1:
        out, _ = _convolve(
            tokens, weight, bias, conv_state, activation=is_active, slots=Slots(conv_state_indices)
        )
    elif conv_state_indices is not None:
        raise NotImplementedError(
            "'conv_state_indices' needs a state of W - 1 or W columns, and no 'cache_seqlens'"
        )
    elif cache_seqlens is None:
        out, _ = _convolve(
            tokens, weight, bias, conv_state[..., length - past :], activation=is_active
        )
        conv_state.copy_(torch.cat([conv_state, tokens], -1)[..., -length:])
    else:
        count = tokens.shape[-1]
        places = (
            cache_seqlens[:, None, None] + torch.arange(-past, count, device=x.device)
        ) % length
        places = places.expand(-1, x.shape[1], -1)
        out, _ = _convolve(
            tokens, weight, bias, conv_state.gather(2, places[..., :past]), activation=is_active
        )
        kept = min(count, length)
        conv_state.scatter_(
            2, places[..., past + count - kept :], tokens[..., count - kept :].to(conv_state.dtype)
        )
    return out.squeeze(-1) if x.ndim == 2 else out
