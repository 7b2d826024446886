"""The packages that have drop-ins, and where models import each function from."""

from collections.abc import Callable
from typing import Any, NamedTuple

from recurc.compat import conv, fla, mamba


class Package(NamedTuple):
    name: str
    #: The version whose signatures the drop-ins have.
    version: str
    #: The names that pip knows it by.
    distributions: tuple[str, ...]
    #: The CUDA extensions that it imports, and that the drop-ins make unnecessary.
    extensions: tuple[str, ...]
    #: Each drop-in, and the modules that export it, relative to the package.
    exports: dict[Callable[..., Any], tuple[str, ...]]


def _fla_op(family: str, file: str) -> tuple[str, ...]:
    """The three modules from which fla exports one of its ops."""
    return ".ops", f".ops.{family}", f".ops.{family}.{file}"


PACKAGES = (
    # The other two import this one, so it comes first.
    Package(
        "causal_conv1d",
        "1.7.0",
        ("causal-conv1d",),
        ("causal_conv1d_cuda",),
        {
            conv.causal_conv1d_fn: ("", ".causal_conv1d_interface"),
            conv.causal_conv1d_update: ("", ".causal_conv1d_interface"),
        },
    ),
    Package(
        "mamba_ssm",
        "2.3.2",
        ("mamba-ssm",),
        ("selective_scan_cuda",),
        {
            mamba.selective_scan_fn: ("", ".ops.selective_scan_interface"),
            mamba.mamba_inner_fn: ("", ".ops.selective_scan_interface"),
            mamba.selective_state_update: (".ops.triton.selective_state_update",),
            mamba.mamba_chunk_scan_combined: (".ops.triton.ssd_combined",),
            mamba.mamba_split_conv1d_scan_combined: (".ops.triton.ssd_combined",),
            mamba.mamba3_siso_combined: (".ops.triton.mamba3.mamba3_siso_combined",),
        },
    ),
    Package(
        "fla",
        "0.6.2",
        ("fla-core", "flash-linear-attention"),
        (),
        {
            fla.chunk_gated_delta_rule: _fla_op("gated_delta_rule", "chunk"),
            fla.fused_recurrent_gated_delta_rule: _fla_op("gated_delta_rule", "fused_recurrent"),
            fla.chunk_kda: _fla_op("kda", "chunk"),
            fla.fused_recurrent_kda: _fla_op("kda", "fused_recurrent"),
            fla.chunk_gdn2: _fla_op("gdn2", "chunk"),
            fla.fused_recurrent_gdn2: _fla_op("gdn2", "fused_recurrent"),
            fla.chunk_gla: _fla_op("gla", "chunk"),
            fla.fused_recurrent_gla: _fla_op("gla", "fused_recurrent"),
            fla.chunk_dplr_delta_rule: _fla_op("generalized_delta_rule", "dplr"),
            fla.chunk_rwkv7: _fla_op("rwkv7", "chunk"),
            fla.FusedRMSNormGated: (".modules", ".modules.norm"),
            # Models written for fla 0.5 import it from the second of these.
            fla.causal_conv1d: (".modules.causal_conv1d", ".modules.convolution"),
        },
    ),
)

DROP_INS = {function.__name__: function for package in PACKAGES for function in package.exports}
