"""Random states and inputs for the gallery's steps, in the ranges that models give them."""

import torch
import torch.nn.functional as F
from torch import Tensor, sigmoid

States = tuple[Tensor, ...]
#: An initial state, and the inputs.
Drawn = tuple[Tensor | States, tuple[Tensor, ...]]


class Draw:
    """Random tensors of one call. A size is a letter of `sizes`, or a number.

    States are f32, and tokens and parameters have the type `dtype`.
    """

    def __init__(
        self, sizes: dict[str, int], device: str, dtype: torch.dtype, has_zero_decay: bool = False
    ) -> None:
        self.sizes, self.device, self.dtype = sizes, device, dtype
        self.has_zero_decay = has_zero_decay
        self.generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: str | int) -> Tensor:
        sizes = [self.sizes[x] if isinstance(x, str) else x for x in shape]
        return torch.randn(sizes, generator=self.generator, device=self.device)

    def token(self, *shape: str | int, scale: float = 1, shift: float = 0) -> Tensor:
        return (self.normal("B", "T", "H", *shape) * scale + shift).to(self.dtype)

    def unit(self, *shape: str | int) -> Tensor:
        return F.normalize(self.normal("B", "T", "H", *shape), dim=-1).to(self.dtype)

    def gate(self, *shape: str | int, shift: float = 0) -> Tensor:
        return sigmoid(self.normal("B", "T", "H", *shape) + shift).to(self.dtype)

    def log_gate(self, *shape: str | int) -> Tensor:
        """In f32, as the built-ins' log decays are."""
        g = F.logsigmoid(self.normal("B", "T", "H", *shape)) / 16
        return g.zero_() if self.has_zero_decay else g

    def flag(self) -> Tensor:
        return self.normal("B", "T", "H") > 1.5

    def parameter(self, *shape: str | int, scale: float = 1, shift: float = 0) -> Tensor:
        return (self.normal(1, 1, "H", *shape) * scale + shift).to(self.dtype)

    def state(self, *shape: str | int, scale: float = 0.1, shift: float = 0) -> Tensor:
        return self.normal("B", "H", *shape) * scale + shift

    def eye(self) -> Tensor:
        eye = torch.eye(self.sizes["K"], device=self.device)
        return eye.repeat(self.sizes["B"], self.sizes["H"], 1, 1)

    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.unit("K"), self.unit("K"), self.token("V")

    def complex_state(self, *shape: str | int) -> Tensor:
        return torch.complex(self.state(*shape), self.state(*shape))

    def complex_parameter(self, *shape: str | int, scale: float = 1) -> Tensor:
        return torch.complex(*(self.parameter(*shape, scale=scale).float() for _ in range(2)))
