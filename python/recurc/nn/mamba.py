"""Mamba-1, Mamba-2 and Mamba-3, with the parameters of the `mamba_ssm` layers."""

import math
from typing import Literal, NamedTuple, Unpack

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu, softplus

from recurc.nn.common import (
    Factory,
    Layer,
    Placement,
    RMSNorm,
    at_least_f32,
    can_fuse,
    divide,
    empty_parameter,
    step_biases,
    uniform_like,
)
from recurc.nn.convolution import convolve, depthwise
from recurc.ops import Mamba3State

#: `A_log` is clamped to this, so that the decay rate exp(A_log) stays finite: an infinite rate
#: times a step size of zero would be NaN. A rate of exp(80) leaves room in f32 for its gradient,
#: and already gives a decay of zero for any step size above 2e-33.
LARGEST_A_LOG = 80.0


class ConvScanState(NamedTuple):
    conv: Tensor  #: [B, channels, d_conv - 1], oldest first
    ssm: Tensor  #: [B, D, N] for Mamba-1, and [B, H, P, N] for Mamba-2


def decay_rates(a_log: Tensor) -> Tensor:
    """a = -exp(A_log)."""
    return -at_least_f32(a_log).clamp(max=LARGEST_A_LOG).exp_()


class StepProjection(nn.Linear):
    """Mamba-1's `dt_proj`, whose bias sets the initial step sizes.

    It initializes that bias in its own `reset_parameters`, rather than leaving that to the layer,
    so the modules of a layer may be reset in any order. `steps` are the `least`, `most` and `floor`
    of `step_biases`.
    """

    def __init__(
        self, rank: int, channels: int, steps: tuple[float, float, float], factory: Factory
    ) -> None:
        self.steps = steps
        super().__init__(rank, channels, **factory)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.bias.copy_(step_biases(self.bias, *self.steps))
        # The authors' models zero the bias of every nn.Linear that lacks this mark.
        self.bias._no_reinit = True  # type: ignore[attr-defined]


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
        factory = Factory(device=device, dtype=dtype)
        self.in_proj = nn.Linear(d_model, 2 * inner, bias, **factory)
        self.conv1d = depthwise(inner, d_conv, conv_bias, factory)
        self.x_proj = nn.Linear(inner, sum(self.widths), bias=False, **factory)
        self.dt_proj = StepProjection(rank, inner, (dt_min, dt_max, dt_init_floor), factory)
        self.A_log = empty_parameter(inner, d_state, factory=factory)
        self.D = empty_parameter(inner, factory=factory)
        self.reset_parameters()
        self.out_proj = nn.Linear(inner, d_model, bias, **factory)

    def reset_parameters(self) -> None:
        """Initializes the parameters outside the submodules. Each submodule resets its own."""
        one_to_n = at_least_f32(torch.ones_like(self.A_log)).cumsum(-1)
        self.initialize(A_log=one_to_n.log(), D=torch.ones_like(self.D))

    def forward(
        self, u: Tensor, state: ConvScanState | None = None, **placement: Unpack[Placement]
    ) -> tuple[Tensor, ConvScanState]:
        self.check(u, self.d_model, placement)
        conv, ssm = state or (None, None)
        x, z = self.in_proj(u).chunk(2, -1)
        x, conv = convolve(self.ops, self.conv1d, x, conv, placement)
        low, b, c = self.x_proj(x).split(self.widths, -1)
        if can_fuse(self.dt_proj, StepProjection):
            # The kernel adds the bias in f32, so the sum is not rounded to 16 bits.
            dt, dt_bias = linear(low, self.dt_proj.weight), self.dt_proj.bias
        else:
            dt, dt_bias = self.dt_proj(low), None
        y, ssm = self.ops.selective_scan(
            x, dt, decay_rates(self.A_log), b[:, :, None], c[:, :, None], self.D, z, dt_bias, ssm,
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
        # The widths of x, B and C, which go through the convolution together.
        self.mixed = [inner, ngroups * d_state, ngroups * d_state]
        # How the output of `in_proj` splits into z, the convolution's input, and dt.
        self.widths = [inner, sum(self.mixed), heads]
        self.A_init_range = A_init_range
        self.steps = dt_min, dt_max, dt_init_floor
        factory = Factory(device=device, dtype=dtype)
        self.in_proj = nn.Linear(d_model, sum(self.widths), bias, **factory)
        self.conv1d = depthwise(sum(self.mixed), d_conv, conv_bias, factory)
        self.dt_bias = empty_parameter(heads, factory=factory)
        self.A_log = empty_parameter(heads, factory=factory)
        self.D = empty_parameter(inner if D_has_hdim else heads, factory=factory)
        self.reset_parameters()
        group = inner // ngroups
        self.norm = RMSNorm(inner, norm_eps, group, **factory) if rmsnorm else nn.Identity()
        self.out_proj = nn.Linear(inner, d_model, bias, **factory)

    def reset_parameters(self) -> None:
        """Initializes the parameters outside the submodules. Each submodule resets its own."""
        self.initialize(
            dt_bias=step_biases(self.dt_bias, *self.steps),
            A_log=uniform_like(self.A_log, *self.A_init_range).log(),
            D=torch.ones_like(self.D),
        )

    def forward(
        self, u: Tensor, state: ConvScanState | None = None, **placement: Unpack[Placement]
    ) -> tuple[Tensor, ConvScanState]:
        self.check(u, self.d_model, placement)
        conv, ssm = state or (None, None)
        z, mixed, dt = self.in_proj(u).split(self.widths, -1)
        mixed, conv = convolve(self.ops, self.conv1d, mixed, conv, placement)
        x, b, c = mixed.split(self.mixed, -1)
        by_head, by_group = (self.heads, -1), (self.groups, -1)
        y, ssm = self.ops.ssd(
            x.unflatten(-1, by_head), dt, decay_rates(self.A_log),
            b.unflatten(-1, by_group), c.unflatten(-1, by_group), self.D.view(by_head),
            None if self.gates_last else z.unflatten(-1, by_head), self.dt_bias, ssm,
            dt_softplus=True, dt_limit=self.dt_limit, **placement,
        )  # fmt: skip
        y = self.norm(y.flatten(2))
        return self.out_proj(y * silu(z) if self.gates_last else y), ConvScanState(conv, ssm)


class Mamba3(Layer):
    """Mamba-3 in its single-input single-output (SISO) version.

    Args:
        a_activation: What makes the decay's rate positive: softplus, or "heavy_tail", which is
            1 + a for a ≥ 0 and 1 / (1 - a) otherwise. Both are in use, and weights trained
            with one do not suit the other, so there is no default.
        rope_fraction: The fraction of the `d_state` channels that the rotary embedding rotates.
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
        self.steps = dt_min, dt_max, dt_init_floor
        keys = ngroups * d_state
        # How the output of `in_proj` splits into z, x, B, C, dt, the decay rate, trap and angles.
        self.widths = [inner, inner, keys, keys, heads, heads, heads, angles]
        factory = Factory(device=device, dtype=dtype)
        self.in_proj = nn.Linear(d_model, sum(self.widths), bias=False, **factory)
        self.dt_bias = empty_parameter(heads, factory=factory)
        self.B_bias = empty_parameter(heads, 1, d_state, factory=factory)
        self.C_bias = empty_parameter(heads, 1, d_state, factory=factory)
        self.D = empty_parameter(heads, factory=factory)
        self.reset_parameters()
        self.B_norm = RMSNorm(d_state, norm_eps, **factory)
        self.C_norm = RMSNorm(d_state, norm_eps, **factory)
        self.norm = RMSNorm(inner, norm_eps, headdim, **factory) if is_outproj_norm else None
        self.out_proj = nn.Linear(inner, d_model, bias=False, **factory)

    def reset_parameters(self) -> None:
        """Initializes the parameters outside the submodules. Each submodule resets its own."""
        self.initialize(
            dt_bias=step_biases(self.dt_bias, *self.steps),
            B_bias=torch.ones_like(self.B_bias),
            C_bias=torch.ones_like(self.C_bias),
            D=torch.ones_like(self.D),
        )

    def forward(
        self, u: Tensor, state: Mamba3State | None = None, **placement: Unpack[Placement]
    ) -> tuple[Tensor, Mamba3State]:
        self.check(u, self.d_model, placement)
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
        if self.norm is not None and can_fuse(self.norm, RMSNorm):
            weight = self.norm.weight.view(self.heads, -1)
            y = self.ops.gated_norm(y, z.unflatten(-1, (self.heads, -1)), weight, eps=self.norm.eps)
        elif self.norm is not None:
            y = self.norm(y.flatten(2)) * silu(z)
        return self.out_proj(y.flatten(2)), state
