"""Mamba-1, Mamba-2 and Mamba-3, with the parameters of the `mamba_ssm` layers."""

import math
from typing import Literal, NamedTuple, Unpack

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu, softplus

from recurc.nn.common import Layer, Placement, RMSNorm, at_least_f32, depthwise, divide, step_biases
from recurc.ops import Mamba3State


class ConvScanState(NamedTuple):
    conv: Tensor  #: [B, channels, d_conv - 1], oldest first
    ssm: Tensor  #: [B, D, N] for Mamba-1, and [B, H, P, N] for Mamba-2


class Mamba1(Layer):
    """A convolution and a selective scan over `expand * d_model` channels."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: int = 2,
        *,
        dt_rank: int | Literal["auto"] = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        inner = expand * d_model
        rank = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        self.d_model, self.widths = d_model, [rank, d_state, d_state]
        self.in_proj = nn.Linear(d_model, 2 * inner, bias)
        self.conv1d = depthwise(inner, d_conv, conv_bias)
        self.x_proj = nn.Linear(inner, sum(self.widths), bias=False)
        self.dt_proj = nn.Linear(rank, inner)
        self.dt_proj.bias = nn.Parameter(step_biases(inner, dt_min, dt_max, dt_init_floor))
        self.A_log = nn.Parameter(torch.arange(1.0, d_state + 1).log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner))
        self.out_proj = nn.Linear(inner, d_model, bias)
        self.place(device, dtype, "A_log", "D")

    def forward(
        self, u: Tensor, state: ConvScanState | None = None, **placement: Unpack[Placement]
    ) -> tuple[Tensor, ConvScanState]:
        self.check(u, self.d_model)
        conv, ssm = state or (None, None)
        x, z = self.in_proj(u).chunk(2, -1)
        x, conv = self.convolve(self.conv1d, x, conv, placement)
        low, b, c = self.x_proj(x).split(self.widths, -1)
        y, ssm = self.ops.selective_scan(
            x, linear(low, self.dt_proj.weight), -at_least_f32(self.A_log).exp(),
            b[:, :, None], c[:, :, None], self.D, z, self.dt_proj.bias, ssm,
            dt_softplus=True, **placement,
        )  # fmt: skip
        return self.out_proj(y), ConvScanState(conv, ssm)


class Mamba2(Layer):
    """A convolution, a scan with one decay for each head, and a gated norm."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        expand: int = 2,
        *,
        headdim: int = 64,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        norm_eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        inner = expand * d_model
        heads = divide(inner, headdim, "expand * d_model / headdim")
        divide(heads, ngroups, "heads / ngroups")
        self.d_model, self.heads, self.groups, self.dt_limit = d_model, heads, ngroups, dt_limit
        self.gates_last = rmsnorm and norm_before_gate
        self.mixed = [inner, ngroups * d_state, ngroups * d_state]
        self.widths = [inner, sum(self.mixed), heads]
        self.in_proj = nn.Linear(d_model, sum(self.widths), bias)
        self.conv1d = depthwise(sum(self.mixed), d_conv, conv_bias)
        self.dt_bias = nn.Parameter(step_biases(heads, dt_min, dt_max, dt_init_floor))
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(*A_init_range).log())
        self.D = nn.Parameter(torch.ones(inner if D_has_hdim else heads))
        self.norm = RMSNorm(inner, norm_eps, inner // ngroups) if rmsnorm else nn.Identity()
        self.out_proj = nn.Linear(inner, d_model, bias)
        self.place(device, dtype, "dt_bias", "A_log", "D")

    def forward(
        self, u: Tensor, state: ConvScanState | None = None, **placement: Unpack[Placement]
    ) -> tuple[Tensor, ConvScanState]:
        self.check(u, self.d_model)
        conv, ssm = state or (None, None)
        z, mixed, dt = self.in_proj(u).split(self.widths, -1)
        mixed, conv = self.convolve(self.conv1d, mixed, conv, placement)
        x, b, c = mixed.split(self.mixed, -1)
        by_head, by_group = (self.heads, -1), (self.groups, -1)
        y, ssm = self.ops.ssd(
            x.unflatten(-1, by_head), dt, -at_least_f32(self.A_log).exp(),
            b.unflatten(-1, by_group), c.unflatten(-1, by_group), self.D.view(by_head),
            None if self.gates_last else z.unflatten(-1, by_head), self.dt_bias, ssm,
            dt_softplus=True, dt_limit=self.dt_limit, **placement,
        )  # fmt: skip
        y = self.norm(y.flatten(2))
        return self.out_proj(y * silu(z) if self.gates_last else y), ConvScanState(conv, ssm)


class Mamba3(Layer):
    """Mamba-3 with one input and one output for each head.

    Args:
        a_activation: What makes the decay's rate positive: softplus, or "heavy_tail", which is
            1 + a for a ≥ 0 and 1 / (1 - a) otherwise. Both are in use, and weights trained
            with one do not suit the other, so there is no default.
        rope_fraction: The share of the state's entries that turn.
        is_outproj_norm: Adds a norm for each head, before the gate.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: int = 2,
        *,
        a_activation: Literal["softplus", "heavy_tail"],
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        norm_eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if a_activation not in ("softplus", "heavy_tail"):
            raise ValueError(
                f"a_activation is {a_activation!r}; expected 'softplus' or 'heavy_tail'"
            )
        inner, angles = expand * d_model, int(d_state * rope_fraction) // 2
        if not 1 <= angles <= d_state // 2:
            raise ValueError(f"rope_fraction is {rope_fraction}; it must turn from one pair to all")
        heads = divide(inner, headdim, "expand * d_model / headdim")
        divide(heads, ngroups, "heads / ngroups")
        self.d_model, self.heads, self.groups = d_model, heads, ngroups
        self.a_activation, self.A_floor = a_activation, A_floor
        self.widths = [
            inner,
            inner,
            ngroups * d_state,
            ngroups * d_state,
            heads,
            heads,
            heads,
            angles,
        ]
        self.in_proj = nn.Linear(d_model, sum(self.widths), bias=False)
        self.dt_bias = nn.Parameter(step_biases(heads, dt_min, dt_max, dt_init_floor))
        self.B_bias = nn.Parameter(torch.ones(heads, 1, d_state))
        self.C_bias = nn.Parameter(torch.ones(heads, 1, d_state))
        self.B_norm, self.C_norm = RMSNorm(d_state, norm_eps), RMSNorm(d_state, norm_eps)
        self.D = nn.Parameter(torch.ones(heads))
        self.norm = RMSNorm(inner, norm_eps, headdim) if is_outproj_norm else None
        self.out_proj = nn.Linear(inner, d_model, bias=False)
        self.place(device, dtype, "dt_bias", "B_bias", "C_bias", "D")

    def forward(
        self, u: Tensor, state: Mamba3State | None = None, **placement: Unpack[Placement]
    ) -> tuple[Tensor, Mamba3State]:
        self.check(u, self.d_model)
        z, x, b, c, dt, rate, trap, angles = self.in_proj(u).split(self.widths, -1)
        dt, rate = softplus(at_least_f32(dt) + self.dt_bias), at_least_f32(rate)
        if self.a_activation == "softplus":
            rate = softplus(rate)
        else:
            rate = torch.where(rate >= 0, 1 + rate, 1 / (1 + rate.abs()))
        b, c = (y.unflatten(-1, (self.groups, -1)) for y in (b, c))
        b, c = self.B_norm(b).to(x.dtype), self.C_norm(c).to(x.dtype)
        y, state = self.ops.mamba3_siso(
            c, b, x.unflatten(-1, (self.heads, -1)), -rate.clamp(min=self.A_floor) * dt, dt, trap,
            self.C_bias[:, 0], self.B_bias[:, 0], angles[:, :, None], self.D,
            z.unflatten(-1, (self.heads, -1)) if self.norm is None else None, state, **placement,
        )  # fmt: skip
        if self.norm is not None:
            weight = self.norm.weight.view(self.heads, -1)
            y = self.ops.gated_norm(y, z.unflatten(-1, (self.heads, -1)), weight, eps=self.norm.eps)
        return self.out_proj(y.flatten(2)), state
