"""Drop-ins for fla's diagonal-plus-low-rank delta rule, and for RWKV-7, which is a case of it.

There is no built-in for this recurrence, so its step is written in PyTorch and run by `scan`.
"""

from typing import Any

import torch
from torch import Tensor

from recurc.compat.fallback import check_state_size, drop_in, refuse
from recurc.compat.fla.common import Result
from recurc.compat.packing import contiguous_offsets
from recurc.scanning import scan


@drop_in
def chunk_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: object = None,
    lower_bound: float | None = None,
    **kwargs: Any,
) -> Result:
    """S = exp(gk) S + b (aᵀS) + k vᵀ, and out = scale Sᵀq.

    `safe_gate` and `lower_bound` only promise that gk is in a range, and recurc takes any gk.
    """
    refuse(cp_context=cp_context, head_first=kwargs.get("head_first"))
    keys, values = k.shape[-1], v.shape[-1]
    check_state_size(keys, values, q, k, v, a, b, gk, initial_state)
    factor = keys**-0.5 if scale is None else scale

    def step(
        S: Tensor, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, gk: Tensor
    ) -> tuple[Tensor, Tensor]:
        S = gk.exp()[:, None] * S + torch.outer(b, a @ S) + torch.outer(k, v)
        return S, factor * (q @ S)

    if initial_state is None:
        sequences = v.shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
        zeros = v.new_zeros(keys, values, dtype=torch.float32)
        initial_state = zeros.expand(sequences, v.shape[2], keys, values)
    # The final state takes the type of the initial one, and fla's is always f32.
    state = initial_state.to(torch.promote_types(initial_state.dtype, torch.float32))
    final, out = scan(step, state, q, k, v, a, b, gk, cu_seqlens=contiguous_offsets(cu_seqlens))
    return out, final if output_final_state else None


@drop_in
def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: object = None,
    lower_bound: float | None = None,
) -> Result:
    """`chunk_dplr_delta_rule`, with r as q and w as gk."""
    return chunk_dplr_delta_rule(
        r,
        k,
        v,
        a,
        b,
        w,
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        cu_seqlens_cpu,
        safe_gate,
        chunk_size,
        disable_recompute,
        cp_context,
        lower_bound,
    )
