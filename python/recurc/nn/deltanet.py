"""Gated DeltaNet-2, with the parameters of the `fla` layer."""

from typing import Literal, NamedTuple, Unpack

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from recurc.nn.common import (
    Factory,
    Layer,
    Placement,
    RMSNorm,
    can_fuse,
    divide,
    empty_parameter,
    step_biases,
    uniform_like,
)
from recurc.nn.convolution import convolve, depthwise, taps_of


class GatedDeltaNet2State(NamedTuple):
    conv_q: Tensor  #: [B, channels, conv_size - 1], oldest first
    conv_k: Tensor
    conv_v: Tensor
    memory: Tensor  #: [B, value heads, K, V]


class GatedDeltaNet2(Layer):
    """Three convolutions, the delta rule with gates for each channel, and a gated norm.

    Args:
        allow_neg_eigval: Doubles the erase gate, to the range (0, 2), so that the state's
            transition can have negative eigenvalues.
        gate: The activation of the output's gate.
        conv_padding: What the convolutions see before the start of a sequence that has no state:
            zeros, or copies of its first token.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1.0,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        *,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        norm_eps: float = 1e-5,
        gate: Literal["sigmoid", "silu"] = "sigmoid",
        conv_padding: Literal["zeros", "first"] = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if gate not in ("sigmoid", "silu"):
            raise ValueError(f"gate is {gate!r}; expected 'sigmoid' or 'silu'")
        if conv_padding not in ("zeros", "first"):
            raise ValueError(f"conv_padding is {conv_padding!r}; expected 'zeros' or 'first'")
        self.hidden_size = hidden_size
        self.heads, self.value_heads = num_heads, num_v_heads or num_heads
        divide(self.value_heads, num_heads, "num_v_heads / num_heads")
        self.allow_neg_eigval, self.gate, self.conv_padding = allow_neg_eigval, gate, conv_padding
        width = round(head_dim * expand_v)
        keys, values = num_heads * head_dim, self.value_heads * width
        factory = Factory(device=device, dtype=dtype)

        def project(size: int) -> nn.Linear:
            return nn.Linear(hidden_size, size, bias=False, **factory)

        self.q_proj, self.k_proj, self.v_proj = project(keys), project(keys), project(values)
        self.q_conv1d = depthwise(keys, conv_size, conv_bias, factory)
        self.k_conv1d = depthwise(keys, conv_size, conv_bias, factory)
        self.v_conv1d = depthwise(values, conv_size, conv_bias, factory)
        self.f_proj = nn.Sequential(project(width), nn.Linear(width, keys, bias=False, **factory))
        self.b_proj, self.w_proj = project(keys), project(values)
        self.A_log = empty_parameter(num_heads, factory=factory)
        self.dt_bias = empty_parameter(keys, factory=factory)
        self.reset_parameters()
        self.g_proj = nn.Sequential(project(width), nn.Linear(width, values, **factory))
        self.o_norm = RMSNorm(width, norm_eps, **factory)
        self.o_proj = nn.Linear(values, hidden_size, bias=False, **factory)

    def reset_parameters(self) -> None:
        """Initializes the parameters outside the submodules. Each submodule resets its own."""
        self.initialize(
            A_log=uniform_like(self.A_log, 1, 16).log(),
            dt_bias=step_biases(self.dt_bias, least=0.001, most=0.1, floor=1e-4),
        )

    def _convolve(
        self, conv: nn.Conv1d, x: Tensor, state: Tensor | None, placement: Placement
    ) -> tuple[Tensor, Tensor]:
        if state is None and self.conv_padding == "first" and x.shape[1] > 0:
            if placement.get("parallel") is not None:
                raise NotImplementedError("with 'parallel', conv_padding='first' needs a state")
            offsets = placement.get("cu_seqlens")
            first = x[:, 0] if offsets is None else x[0, offsets[:-1].clamp(max=x.shape[1] - 1)]
            state = first[..., None].expand(-1, -1, taps_of(conv) - 1)
        return convolve(self.ops, conv, x, state, placement)

    def forward(
        self, u: Tensor, state: GatedDeltaNet2State | None = None, **placement: Unpack[Placement]
    ) -> tuple[Tensor, GatedDeltaNet2State]:
        self.check(u, self.hidden_size, placement)
        conv_q, conv_k, conv_v, memory = state or (None,) * 4
        q, conv_q = self._convolve(self.q_conv1d, self.q_proj(u), conv_q, placement)
        k, conv_k = self._convolve(self.k_conv1d, self.k_proj(u), conv_k, placement)
        v, conv_v = self._convolve(self.v_conv1d, self.v_proj(u), conv_v, placement)
        b = self.b_proj(u).sigmoid()
        q, k, g, b = (
            x.unflatten(-1, (self.heads, -1))
            for x in (q, k, self.f_proj(u), 2 * b if self.allow_neg_eigval else b)
        )
        v, w, z = (
            x.unflatten(-1, (self.value_heads, -1))
            for x in (v, self.w_proj(u).sigmoid(), self.g_proj(u))
        )
        o, memory = self.ops.gdn2(
            q, k, v, g, b, w, memory, qk_l2norm=True, gate_activation=True,
            a_log=self.A_log, dt_bias=self.dt_bias.view(self.heads, -1), **placement,
        )  # fmt: skip
        is_sigmoid = self.gate == "sigmoid"
        if can_fuse(self.o_norm, RMSNorm):
            weight = self.o_norm.weight[None]
            o = self.ops.gated_norm(o, z, weight, eps=self.o_norm.eps, sigmoid=is_sigmoid)
        else:
            o = self.o_norm(o) * (z.sigmoid() if is_sigmoid else silu(z))
        return self.o_proj(o.flatten(2)), GatedDeltaNet2State(conv_q, conv_k, conv_v, memory)
