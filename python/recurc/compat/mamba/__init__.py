"""Drop-ins for the functions of `mamba_ssm`."""

from recurc.compat.mamba.mamba1 import mamba_inner_fn, selective_scan_fn
from recurc.compat.mamba.mamba2 import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
from recurc.compat.mamba.mamba3 import mamba3_siso_combined
from recurc.compat.mamba.update import selective_state_update

__all__ = [
    "mamba3_siso_combined",
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
]
