"""Drop-ins for the Mamba-2 functions of `mamba_ssm`. `chunk_size` is accepted and unused."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu, softplus

from recurc import ops
from recurc.compat.conv import causal_conv1d_fn
from recurc.compat.fallback import check_state_size, drop_in
from recurc.compat.packing import Packing, can_count_sequences, sequence_starts
from recurc.nn.common import rms_norm
from recurc.shortcut import with_shortcuts


class _Scan(NamedTuple):
    """The arguments of `ops.ssd`, apart from the state and `cu_seqlens`."""

    x: Tensor
    dt: Tensor
    a: Tensor
    b: Tensor
    c: Tensor
    d: Tensor | None
    z: Tensor | None
    dt_bias: Tensor | None
    dt_softplus: bool
    dt_limit: tuple[float, float]

    def run(self, state: Tensor | None, cu_seqlens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return ops.ssd(**self._asdict(), state=state, cu_seqlens=cu_seqlens)

    def joined(self, packing: Packing) -> "_Scan":
        x, dt, b, c = (packing.join(y) for y in (self.x, self.dt, self.b, self.c))
        z = None if self.z is None else packing.join(self.z)
        return self._replace(x=x, dt=dt, b=b, c=c, z=z)

    def run_with_resets(self, state: Tensor | None, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Scans packed sequences without `cu_seqlens`, for when they cannot be counted.

        A decay of zero at the start of each sequence but a row's first resets the state. `ops.ssd`
        derives its decay from Δ and cannot be given one, so this calls `ops.gla` with q = c, k = b
        and v = Δ x.
        """
        delta = self.dt.float() if self.dt_bias is None else self.dt.float() + self.dt_bias
        delta = (softplus(delta) if self.dt_softplus else delta).clamp(*self.dt_limit)
        resets = starts & (torch.arange(starts.shape[1], device=starts.device) > 0)
        log_decay = (delta * self.a).masked_fill(resets[..., None], -math.inf)
        v = (delta[..., None] * self.x).to(self.x.dtype)
        out, final = ops.gla(
            self.c, self.b, v, log_decay, None if state is None else state.mT, scale=1.0
        )
        if self.d is not None:
            out = out + self.d.float().reshape(len(self.a), -1) * self.x
        if self.z is not None:
            out = out * silu(self.z.float())
        return out.to(self.x.dtype), final.mT.contiguous()


def _varlen_states(scan: _Scan, state: Tensor | None, cu_seqlens: Tensor) -> Tensor:
    """The final state of each sequence. The row's initial state belongs to the first."""
    if state is not None:
        state = torch.cat([state, state.new_zeros(len(cu_seqlens) - 2, *state.shape[1:])])
    return scan.run(state, cu_seqlens.contiguous())[1]


@with_shortcuts
@drop_in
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

    As in the original, only `seq_idx` keeps sequences apart, and `initial_states` applies only to
    the sequence whose `seq_idx` is 0. `cu_seqlens` is read only with `return_varlen_states`, to say
    which sequences' final states to return. It may include empty sequences, and leave out padding.
    Those states have the dtype of C, while those of `return_final_states` are f32.
    """
    check_state_size(x.shape[-1], B.shape[-1], x, dt, A, B, C, dt_bias, initial_states)
    if not return_varlen_states:
        cu_seqlens = None
    elif cu_seqlens is None or x.shape[0] != 1:
        raise ValueError("'return_varlen_states' needs 'cu_seqlens' and a batch of 1")
    elif seq_idx is None and len(cu_seqlens) > 2:
        raise NotImplementedError("recurc needs 'seq_idx' for the states of several sequences")

    scan = _Scan(x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit)
    varlen_states = None
    if seq_idx is None:
        out, final = scan.run(initial_states)
    else:
        starts = sequence_starts(seq_idx, *x.shape[:2])
        if initial_states is not None:
            initial_states = initial_states.where(seq_idx[:, 0, None, None, None] == 0, 0)
        if can_count_sequences(seq_idx):
            packing = Packing(starts)
            out, finals = scan.joined(packing).run(
                packing.initial_states(initial_states), packing.cu_seqlens
            )
            out, final = packing.split(out), finals[packing.last]
            if cu_seqlens is not None and torch.equal(cu_seqlens.int(), packing.cu_seqlens):
                varlen_states = finals
        else:
            out, final = scan.run_with_resets(initial_states, starts)

    results = [out, final] if return_final_states else [out]
    if cu_seqlens is not None:
        if varlen_states is None:
            varlen_states = _varlen_states(scan, initial_states, cu_seqlens)
        results.append(varlen_states.to(C.dtype))
    return tuple(results) if len(results) > 1 else out


@drop_in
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
    if outproj_weight is None and outproj_bias is not None:
        raise ValueError("'outproj_bias' needs 'outproj_weight'")
    inner, conv_channels = heads * width, conv1d_weight.shape[0]
    # Channels that are left over go through a gated MLP instead.
    mlp_channels = (zxbcdt.shape[-1] - inner - conv_channels - heads) // 2
    gate, value, z, xbc, dt = zxbcdt.split(
        [mlp_channels, mlp_channels, inner, conv_channels, heads], -1
    )
    xbc = causal_conv1d_fn(xbc.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation).mT
    x, B, C = xbc.split([inner, (conv_channels - inner) // 2, (conv_channels - inner) // 2], -1)
    gates_after_norm = rmsnorm_weight is not None and norm_before_gate
    y, final = mamba_chunk_scan_combined(
        x.unflatten(-1, (heads, width)),
        dt,
        A,
        B.unflatten(-1, (ngroups, -1)),
        C.unflatten(-1, (ngroups, -1)),
        chunk_size,
        D,
        None if gates_after_norm else z.unflatten(-1, (heads, width)),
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
    if gates_after_norm:
        y = y * silu(z)
    if mlp_channels:
        y = torch.cat([silu(gate) * value, y], -1)
    if outproj_weight is not None:
        y = linear(y, outproj_weight, outproj_bias)
    return (y, final) if return_final_states else y
