"""Drop-ins for `fla`. The recurrences take [B, T, H, ...] and return `(out, final_state)`."""

from recurc.compat.fla.conv import causal_conv1d
from recurc.compat.fla.delta import (
    chunk_gated_delta_rule,
    chunk_gdn2,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn2,
    fused_recurrent_kda,
)
from recurc.compat.fla.dplr import chunk_dplr_delta_rule, chunk_rwkv7
from recurc.compat.fla.gla import chunk_gla, fused_recurrent_gla
from recurc.compat.fla.norm import FusedRMSNormGated

__all__ = [
    "FusedRMSNormGated",
    "causal_conv1d",
    "chunk_dplr_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gdn2",
    "chunk_gla",
    "chunk_kda",
    "chunk_rwkv7",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn2",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
]
