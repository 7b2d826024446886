"""Drop-ins for the functions of `fla`, `mamba_ssm` and `causal_conv1d`.

Each drop-in has the signature, layouts and result dtypes of the *original*, the function that it
replaces. An argument that only tunes the original's kernels, such as `chunk_size`, is accepted and
has no effect. A call that recurc cannot compute goes to the original, with a `FallbackWarning`, if
`install` found one. Otherwise it raises `NotImplementedError`.
"""

from recurc.compat.conv import causal_conv1d_fn, causal_conv1d_update
from recurc.compat.fallback import FallbackWarning
from recurc.compat.fla import (
    FusedRMSNormGated,
    causal_conv1d,
    chunk_dplr_delta_rule,
    chunk_gated_delta_rule,
    chunk_gdn2,
    chunk_gla,
    chunk_kda,
    chunk_rwkv7,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn2,
    fused_recurrent_gla,
    fused_recurrent_kda,
)
from recurc.compat.imports import install
from recurc.compat.mamba import (
    mamba3_siso_combined,
    mamba_chunk_scan_combined,
    mamba_inner_fn,
    mamba_split_conv1d_scan_combined,
    selective_scan_fn,
    selective_state_update,
)

__all__ = [
    "FallbackWarning",
    "FusedRMSNormGated",
    "causal_conv1d",
    "causal_conv1d_fn",
    "causal_conv1d_update",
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
    "install",
    "mamba3_siso_combined",
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
]
