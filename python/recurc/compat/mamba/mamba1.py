"""Drop-ins for the Mamba-1 functions of `mamba_ssm`. Time is the last axis."""

import math
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from recurc import ops
from recurc.compat.conv import causal_conv1d_fn
from recurc.compat.fallback import drop_in
from recurc.nn.common import rms_norm


def _grouped(matrix: Tensor, u: Tensor) -> Tensor:
    """The matrix B or C as [B, G, N, T]. A constant [D, N] one gets a group for each channel."""
    if matrix.ndim == 2:
        return matrix[None, ..., None].expand(u.shape[0], -1, -1, u.shape[-1])
    return matrix.unsqueeze(1) if matrix.ndim == 3 else matrix


@drop_in
def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """u, delta and z are [B, D, T]. B and C are [B, N, T], [B, G, N, T] or a constant [D, N]."""
    if A.is_complex():
        raise NotImplementedError("recurc does not support a complex 'A'")
    B, C = _grouped(B, u), _grouped(C, u)
    if B.shape[1] != C.shape[1]:
        groups = math.lcm(B.shape[1], C.shape[1])
        B, C = (x.repeat_interleave(groups // x.shape[1], 1) for x in (B, C))
    # Choose the layout that matches u's memory, so that the output is laid out like u.
    if u.stride(1) == 1:
        out, state = ops.selective_scan(
            u.mT,
            delta.mT,
            A,
            B.movedim(-1, 1),
            C.movedim(-1, 1),
            D,
            None if z is None else z.mT,
            delta_bias,
            dt_softplus=delta_softplus,
        )
        out = out.mT
    else:
        out, state = ops.selective_scan(
            u, delta, A, B, C, D, z, delta_bias, dt_softplus=delta_softplus, channels_first=True
        )
    return (out, state) if return_last_state else out


@drop_in
def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """Mamba-1 after its input projection. xz is [B, 2 D, T].

    If `B` or `C` is None, it is projected from the convolution's output. `B_proj_bias` and
    `C_proj_bias` apply only in that case. `checkpoint_lvl` is unused: it only chooses what the
    original saves for its backward pass.
    """
    if A.is_complex():
        raise NotImplementedError("recurc does not support a complex 'A'")
    x, z = xz.chunk(2, 1)
    x = causal_conv1d_fn(x, conv1d_weight[:, 0], conv1d_bias, activation="silu")
    projected = linear(x.mT, x_proj_weight)
    rank = delta_proj_weight.shape[1]
    size = A.shape[-1]

    def biased(y: Tensor, bias: Tensor | None) -> Tensor:
        return y if bias is None else y + bias.to(y.dtype)

    def normalized(y: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return y
        if y.ndim == 2:
            raise ValueError("a constant 'B' or 'C' takes no norm; leave out its RMS weight")
        return rms_norm(y.mT, weight, b_c_dt_rms_eps, y.shape[-2]).mT

    delta = linear(projected[..., :rank], delta_proj_weight).mT
    if B is None:
        B = biased(projected[..., rank : rank + size], B_proj_bias).mT
    if C is None:
        C = biased(projected[..., -size:], C_proj_bias).mT
    delta = normalized(delta, dt_rms_weight)
    B, C = normalized(B, b_rms_weight), normalized(C, c_rms_weight)
    y = selective_scan_fn(x, delta, A, B, C, D, z, delta_bias, delta_softplus)
    if out_proj_bias is not None:
        out_proj_bias = out_proj_bias.to(out_proj_weight.dtype)
    return linear(y.mT, out_proj_weight, out_proj_bias)
