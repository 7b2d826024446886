"""The drop-in for the Mamba-3 function of `mamba_ssm`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurc import ops
from recurc.compat.fallback import check_state_size, drop_in


@drop_in
def mamba3_siso_combined(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: Sequence[Tensor] | None = None,
    chunk_size: int = 64,
    return_final_states: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """ADT, DT and Trap are [B, H, T]. States come in the order angle, ssm, k, v.

    Like the original, it rounds Q, K, V, Z, Trap and Angles to bf16.
    """
    check_state_size(V.shape[-1], K.shape[-1], Q, K, V, ADT, DT)
    Q, K, V, Trap, Angles = (x.bfloat16() for x in (Q, K, V, Trap, Angles))
    state = None
    if Input_States is not None and any(x is not None for x in Input_States):
        if any(x is None for x in Input_States):
            raise ValueError("'Input_States' needs all four of its parts, or none")
        angle, ssm, k, v = Input_States
        state = ops.Mamba3State(ssm, angle, k, v)
    out, final = ops.mamba3_siso(
        Q,
        K,
        V,
        ADT.mT,
        DT.mT,
        Trap.mT,
        Q_bias,
        K_bias,
        Angles,
        D,
        None if Z is None else Z.bfloat16(),
        state,
        cu_seqlens=cu_seqlens,
    )
    if not return_final_states:
        return out
    return out, final.angle, final.ssm, final.k, final.v.to(V.dtype)
