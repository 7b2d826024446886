"""What the layers share."""

import math
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from recurc import ops
from recurc.parallel import ContextParallel
from recurc.slots import Slots


class Placement(TypedDict, total=False):
    cu_seqlens: Tensor | None
    slots: Slots | None
    parallel: ContextParallel | None


class Layer(nn.Module):
    #: Anything with the functions of `recurc.ops` can stand in, such as a reference.
    ops: Any = ops

    def check(self, u: Tensor, width: int) -> None:
        if u.ndim != 3 or u.shape[-1] != width:
            raise ValueError(f"u has the shape {list(u.shape)}; expected [batch, time, {width}]")

    def convolve(
        self, conv: nn.Conv1d, x: Tensor, state: Tensor | None, placement: Placement
    ) -> tuple[Tensor, Tensor]:
        return self.ops.causal_conv1d(
            x, conv.weight[:, 0], conv.bias, state, activation=True, **placement
        )

    def place(
        self, device: torch.device | str | None, dtype: torch.dtype | None, *precise: str
    ) -> None:
        """Moves the layer. The `precise` parameters, which set decays, keep at least 32 bits."""
        self.to(device=device)
        for name, parameter in self.named_parameters():
            if dtype is not None and (name not in precise or dtype == torch.float64):
                parameter.data = parameter.data.to(dtype)
            if name in precise:
                parameter._no_weight_decay = True  # type: ignore[attr-defined]


def depthwise(channels: int, taps: int, bias: bool) -> nn.Conv1d:
    """It only holds the weights."""
    return nn.Conv1d(channels, channels, taps, groups=channels, padding=taps - 1, bias=bias)


def step_biases(count: int, least: float, most: float, floor: float) -> Tensor:
    """Those whose softplus is log-uniform between the bounds."""
    step = torch.empty(count).uniform_(math.log(least), math.log(most)).exp().clamp(min=floor)
    return step + torch.log(-torch.expm1(-step))


def at_least_f32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def divide(whole: int, part: int, names: str) -> int:
    if part < 1 or whole % part:
        raise ValueError(f"{names} must be a whole number, but it is {whole} / {part}")
    return whole // part


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, group: int) -> Tensor:
    """Each `group` of neighbouring channels is scaled by itself."""
    if weight is not None and weight.numel() == group and weight.dtype == x.dtype:
        return nn.functional.rms_norm(x, (group,), weight, eps)
    y = nn.functional.rms_norm(x.unflatten(-1, (-1, group)), (group,), None, eps).flatten(-2)
    return y if weight is None else (y * weight).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float, group: int | None = None) -> None:
        super().__init__()
        self.weight, self.eps, self.group = nn.Parameter(torch.ones(size)), eps, group or size

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, self.group)
