"""The drop-in for fla's gated RMS norm, which models import along with the delta rules."""

from typing import Any

import torch
from torch import Tensor, nn

from recurc import ops
from recurc.compat.fallback import MAX_FEATURE_SIZE, drop_in, warn_once


class FusedRMSNormGated(nn.Module):
    """(x / rms(x) · weight + bias) · activation(g), along the last axis.

    It has the original's attributes, since fla's layers read them. `bias` is None unless it is set.
    """

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if activation not in ("swish", "silu", "sigmoid"):
            raise ValueError(f"activation is {activation!r}; expected 'swish', 'silu' or 'sigmoid'")
        self.hidden_size = hidden_size
        self.elementwise_affine = elementwise_affine
        self.eps = eps
        self.activation = activation
        weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("weight", weight if elementwise_affine else None)
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also opens a module pickled by recurc 0.1, which kept only `eps` and `is_sigmoid`."""
        super().__setstate__(state)
        if "is_sigmoid" in state:
            self.activation = "sigmoid" if vars(self).pop("is_sigmoid") else "swish"
            self.elementwise_affine = self.weight is not None
            self.hidden_size = 0 if self.weight is None else len(self.weight)
            self.register_parameter("bias", None)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, activation={self.activation}"

    @drop_in
    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The residual is added before the norm, in f32. With `prenorm`, that sum is returned too.

        The sum has the residual's type. Without a residual it is x, in f32 if `residual_in_fp32`.
        """
        precise = torch.promote_types(x.dtype, torch.float32)
        total = x if residual is None else x.to(precise) + residual
        out = self._normalize(total, g.reshape(x.shape))
        if self.bias is not None:
            out = out + self.bias * self._gate(g.reshape(x.shape).to(precise))
        out = out.to(x.dtype)
        if not prenorm:
            return out
        if residual is not None:
            return out, total.to(residual.dtype)
        return out, x.float() if residual_in_fp32 else x

    def _gate(self, g: Tensor) -> Tensor:
        return g.sigmoid() if self.activation == "sigmoid" else nn.functional.silu(g)

    def _normalize(self, x: Tensor, g: Tensor) -> Tensor:
        width = x.shape[-1]
        if width > MAX_FEATURE_SIZE:
            warn_once(
                f"recurc's gated norm takes at most {MAX_FEATURE_SIZE} channels, "
                f"so one of {width} runs as separate PyTorch ops"
            )
            precise = torch.promote_types(x.dtype, torch.float32)
            weight = None if self.weight is None else self.weight.to(precise)
            unit = nn.functional.rms_norm(x.to(precise), (width,), weight, self.eps)
            return unit * self._gate(g.to(precise))
        out = ops.gated_norm(
            x.reshape(1, -1, 1, width),
            g.reshape(1, -1, 1, width),
            None if self.weight is None else self.weight[None],
            eps=self.eps,
            sigmoid=self.activation == "sigmoid",
        )
        return out.view(x.shape)
