"""The functions of `mamba_ssm`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from recurc import ops
from recurc.compat.common import Packing, refuse
from recurc.compat.conv import causal_conv1d_fn
from recurc.nn.common import rms_norm
from recurc.shortcut import with_shortcuts
from recurc.slots import Slots

_UNLIMITED = (-math.inf, math.inf)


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
        raise NotImplementedError("recurc does not support a complex 'A'; write its real form")
    B, C = (
        x[None, ..., None].expand(u.shape[0], -1, -1, u.shape[-1])
        if x.ndim == 2
        else x.unsqueeze(1)
        if x.ndim == 3
        else x
        for x in (B, C)
    )
    if B.shape[1] != C.shape[1]:
        groups = math.lcm(B.shape[1], C.shape[1])
        B, C = (x.repeat_interleave(groups // x.shape[1], 1) for x in (B, C))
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
    """Mamba-1 after its input projection. xz is [B, 2 D, T]."""
    refuse(checkpoint_lvl=checkpoint_lvl != 1)
    x, z = xz.chunk(2, 1)
    x = causal_conv1d_fn(x, conv1d_weight[:, 0], conv1d_bias, activation="silu")
    projected, rank, size = linear(x.mT, x_proj_weight), delta_proj_weight.shape[1], A.shape[-1]

    def finish(y: Tensor, bias: Tensor | None, weight: Tensor | None) -> Tensor:
        y = y if bias is None else y + bias.to(y.dtype)
        return y if weight is None else rms_norm(y, weight, b_c_dt_rms_eps, y.shape[-1])

    delta = finish(linear(projected[..., :rank], delta_proj_weight), None, dt_rms_weight)
    if B is None:
        B = finish(projected[..., rank : rank + size], B_proj_bias, b_rms_weight).mT
    else:
        refuse(B_proj_bias=B_proj_bias, b_rms_weight=b_rms_weight)
    if C is None:
        C = finish(projected[..., -size:], C_proj_bias, c_rms_weight).mT
    else:
        refuse(C_proj_bias=C_proj_bias, c_rms_weight=c_rms_weight)
    y = selective_scan_fn(x, delta.mT, A, B, C, D, z, delta_bias, delta_softplus)
    return linear(
        y.mT,
        out_proj_weight,
        None if out_proj_bias is None else out_proj_bias.to(out_proj_weight.dtype),
    )


@with_shortcuts
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One token. The state, [B, D, N] or [B, H, P, N], changes in place, and no gradient passes."""
    if torch.is_grad_enabled():
        with torch.no_grad():
            return selective_state_update(
                state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices
            )
    slots = Slots(state_batch_indices)
    B, C = (y.unsqueeze(1) if y.ndim == 3 else y[:, None, None] for y in (B, C))
    # Mamba-2 passes what is the same for a whole head with strides of zero.
    if (
        state.ndim == 4
        and A.stride()[1:] == (0, 0)
        and dt.stride(2) == 0
        and (dt_bias is None or dt_bias.stride(1) == 0)
    ):
        batch, heads, _ = dt.shape
        out, _ = ops.ssd(
            x.unsqueeze(1),
            dt.as_strided((batch, 1, heads), (dt.stride(0), 0, dt.stride(1))),
            A.as_strided((heads,), A.stride()[:1]),
            B,
            C,
            D,
            None if z is None else z.unsqueeze(1),
            None if dt_bias is None else dt_bias.select(1, 0),
            state,
            dt_softplus=dt_softplus,
            dt_limit=_UNLIMITED,
            slots=slots,
        )
        return out.squeeze(1)

    def token(y: Tensor) -> Tensor:
        return y.reshape(x.shape[0], 1, -1)

    out, _ = ops.selective_scan(
        token(x),
        token(dt),
        A.reshape(-1, A.shape[-1]),
        B,
        C,
        None if D is None else D.flatten(),
        None if z is None else token(z),
        None if dt_bias is None else dt_bias.flatten(),
        state.view(state.shape[0], -1, state.shape[-1]),
        dt_softplus=dt_softplus,
        slots=slots,
    )
    return out.view(x.shape)


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Any:
    """x is [B, T, H, P], and B and C are [B, T, G, N].

    `seq_idx` parts the sequences. `cu_seqlens` must agree, and is for `return_varlen_states`.
    """
    if return_varlen_states != (cu_seqlens is not None) or (
        return_varlen_states and seq_idx is None
    ):
        raise ValueError("'cu_seqlens' and 'return_varlen_states' go together, and need 'seq_idx'")
    if seq_idx is None:
        out, final = ops.ssd(
            x,
            dt,
            A,
            B,
            C,
            D,
            z,
            dt_bias,
            initial_states,
            dt_softplus=dt_softplus,
            dt_limit=dt_limit,
        )
        return (out, final) if return_final_states else out
    packing = Packing(seq_idx, *x.shape[:2])
    if cu_seqlens is not None and not torch.equal(cu_seqlens.int(), packing.cu_seqlens):
        raise ValueError("'cu_seqlens' and 'seq_idx' part the tokens differently")
    x, dt, B, C = map(packing.join, (x, dt, B, C))
    out, finals = ops.ssd(
        x,
        dt,
        A,
        B,
        C,
        D,
        None if z is None else packing.join(z),
        dt_bias,
        packing.spread(initial_states),
        dt_softplus=dt_softplus,
        dt_limit=dt_limit,
        cu_seqlens=packing.cu_seqlens,
    )
    results = [
        packing.part(out),
        *[finals[packing.last]] * return_final_states,
        *[finals] * return_varlen_states,
    ]
    return tuple(results) if len(results) > 1 else results[0]


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Any:
    """Mamba-2 after its input projection. zxbcdt is [B, T, 2 H P + 2 G N + H]."""
    heads, width = D.shape[0], D.shape[1] if D.ndim == 2 else headdim
    if width is None:
        raise ValueError("where 'D' has one number for each head, give 'headdim'")
    if outproj_weight is None:
        refuse(outproj_bias=outproj_bias)
    inner, mixed = heads * width, conv1d_weight.shape[0]
    # Channels that are left over go through a gated MLP instead.
    spare = (zxbcdt.shape[-1] - inner - mixed - heads) // 2
    gate, value, z, xbc, dt = zxbcdt.split([spare, spare, inner, mixed, heads], -1)
    xbc = causal_conv1d_fn(xbc.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation).mT
    x, B, C = xbc.split([inner, (mixed - inner) // 2, (mixed - inner) // 2], -1)
    gates_last = rmsnorm_weight is not None and norm_before_gate
    y, final = mamba_chunk_scan_combined(
        x.unflatten(-1, (heads, width)),
        dt,
        A,
        B.unflatten(-1, (ngroups, -1)),
        C.unflatten(-1, (ngroups, -1)),
        chunk_size,
        D,
        None if gates_last else z.unflatten(-1, (heads, width)),
        dt_bias,
        initial_states,
        seq_idx,
        dt_softplus=True,
        dt_limit=dt_limit,
        return_final_states=True,
    )
    y = y.flatten(2)
    if rmsnorm_weight is not None:
        y = rms_norm(y, rmsnorm_weight, rmsnorm_eps, inner // ngroups)
    if gates_last:
        y = y * silu(z)
    if spare:
        y = torch.cat([silu(gate) * value, y], -1)
    if outproj_weight is not None:
        y = linear(y, outproj_weight, outproj_bias)
    return (y, final) if return_final_states else y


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
    Q, K, V, Trap, Angles = (x.bfloat16() for x in (Q, K, V, Trap, Angles))
    state = None
    if Input_States is not None:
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
    return (out, final.angle, final.ssm, final.k, final.v) if return_final_states else out
