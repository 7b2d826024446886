"""What the layers share: their base class, parameter initialization, and an RMS norm."""

import math
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks
from torch.nn.utils.parametrize import type_before_parametrizations

from recurc import ops
from recurc.parallel import ContextParallel
from recurc.slots import Slots


class Placement(TypedDict, total=False):
    """The keywords for packed sequences, state pools and context parallelism. See `recurc.ops`."""

    cu_seqlens: Tensor | None
    slots: Slots | None
    parallel: ContextParallel | None


class Factory(TypedDict):
    """The `device` and `dtype` keywords that PyTorch's modules create their parameters with."""

    device: torch.device | str | None
    dtype: torch.dtype | None


def can_fuse(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a kernel may read the module's parameters, instead of the module being called.

    That is safe only if calling the module would run `kind.forward` and nothing else. Adapters,
    quantization and FSDP change the module's class, offloading replaces its `forward`, and pruning
    adds hooks. A parametrization is fine, since reading `module.weight` applies it.
    """
    return (
        (type(module) is kind or type_before_parametrizations(module) is kind)
        and "forward" not in vars(module)
        and not module._forward_hooks
        and not module._forward_pre_hooks
        and not module._backward_hooks
        and not module._backward_pre_hooks
        and not global_hooks._global_forward_hooks
        and not global_hooks._global_forward_pre_hooks
        and not global_hooks._global_backward_hooks
        and not global_hooks._global_backward_pre_hooks
    )


class Layer(nn.Module):
    """The base class of the layers.

    A layer's *own* parameters are those outside its submodules, such as `A_log`, `dt_bias` and `D`.
    They are small, and most of them control its decays.
    """

    #: The implementation of the recurrences. It can be replaced by any object that has the
    #: functions of `recurc.ops`, such as a reference in plain PyTorch.
    ops: Any = ops

    def check(self, u: Tensor, width: int, placement: Placement) -> None:
        if u.ndim != 3 or u.shape[-1] != width:
            raise ValueError(f"u has the shape {list(u.shape)}; expected [batch, time, {width}]")
        for name in placement:
            if name not in ("cu_seqlens", "slots", "parallel"):
                raise TypeError(
                    f"{type(self).__name__} has no argument '{name}'; "
                    "expected state, cu_seqlens, slots or parallel"
                )

    @torch.no_grad()
    def initialize(self, **values: Tensor) -> None:
        """Fills the layer's own parameters, and marks them `_no_weight_decay` like the authors'."""
        for name, value in values.items():
            parameter = getattr(self, name)
            parameter.copy_(value)
            parameter._no_weight_decay = True

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Keeps the layer's own parameters in f32 where a 16-bit checkpoint stores them in f32.

        Loading would otherwise round them to the layer's dtype, and rounding `dt_bias` to bf16
        changes a step size by up to 1.6%. A checkpoint that is entirely in f32 is rounded as usual.
        """
        saved = {name: x for name, x in state_dict.items() if name.startswith(prefix)}
        saved_types = {x.dtype for x in saved.values() if isinstance(x, Tensor)}
        for name, parameter in self.named_parameters(recurse=False):
            saved_type = getattr(saved.get(prefix + name), "dtype", None)
            is_narrower = saved_type == torch.float32 and parameter.element_size() == 2
            if is_narrower and parameter.dtype in saved_types and _can_retype(parameter):
                with torch.inference_mode(parameter.is_inference()):
                    parameter.data = parameter.data.float()
        super()._load_from_state_dict(state_dict, prefix, *args)


def _can_retype(parameter: nn.Parameter) -> bool:
    """Whether its dtype may change: not once FSDP, DDP or an autograd graph relies on it."""
    return (
        type(parameter) is nn.Parameter and parameter.grad is None and parameter._use_count() == 1
    )


def empty_parameter(*shape: int, factory: Factory) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, **factory))


def uniform_like(parameter: Tensor, least: float, most: float) -> Tensor:
    """Uniform random values in at least f32, with the parameter's shape, device and sharding."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.empty_like(parameter, dtype=dtype).uniform_(least, most)


def step_biases(parameter: Tensor, least: float, most: float, floor: float) -> Tensor:
    """Initial values for `dt_bias`, such that the step sizes softplus(dt_bias) are log-uniform.

    The step sizes are drawn between `least` and `most`, and then clamped to at least `floor`.
    """
    step = uniform_like(parameter, math.log(least), math.log(most)).exp().clamp(min=floor)
    # The inverse of softplus.
    return step + torch.log(-torch.expm1(-step))


def at_least_f32(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def divide(whole: int, part: int, names: str) -> int:
    """whole / part, which must be an integer. `names` describes the quotient in the error."""
    if part < 1 or whole % part:
        raise ValueError(f"{names} must be a whole number, but it is {whole} / {part}")
    return whole // part


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, group: int) -> Tensor:
    """An RMS norm along the last axis, taken separately over each `group` of adjacent channels."""
    if weight is not None and weight.numel() == group and weight.dtype == x.dtype:
        return nn.functional.rms_norm(x, (group,), weight, eps)
    y = nn.functional.rms_norm(x.unflatten(-1, (-1, group)), (group,), None, eps).flatten(-2)
    return y if weight is None else (y * weight).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(
        self,
        size: int,
        eps: float,
        group: int | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group = eps, group or size
        self.weight = nn.Parameter(torch.empty(size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, self.group)
