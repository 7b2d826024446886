"""Lets a backward pass write the gradients of a tensor's slices straight into that of the tensor.

The slices of a step's input, such as the halves of `x.chunk(2)`, are separate inputs of its spec.
If each got a gradient of its own, autograd would then join those in another pass over memory. So
an eager call takes the whole tensor as one more input of its autograd node. Its backward pass
allocates the whole gradient, has the kernels write to views of it, and returns none for the slices.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from recurc.interface import Tensors
from recurc.launcher import contiguous_layout


class Place(NamedTuple):
    """Where a slice lies within one token of one head, if that is stored contiguously."""

    #: The slice's name as an input of the spec.
    name: str
    #: The strides of its feature axes, and the position of its first element.
    strides: tuple[int, ...]
    offset: int


class Slicing(NamedTuple):
    """Disjoint slices of one tensor. Each has all of the tensor's batch, time and head axes."""

    #: The elements of one token of one head.
    token_size: int
    places: tuple[Place, ...]
    #: Whether some elements belong to no slice, so that no kernel writes their gradient.
    has_gaps: bool


class Sliced(NamedTuple):
    whole: Tensor
    slicing: Slicing


class WholeGradient:
    """Allocates the gradient of a sliced tensor, for any call whose tensors have these shapes."""

    def __init__(self, sliced: Sliced, inputs: Tensors) -> None:
        whole, (token_size, places, has_gaps) = sliced
        self._allocate = torch.zeros if has_gaps else torch.empty
        self._shape, self._dtype, self._device = whole.shape, whole.dtype, whole.device
        #: By the name of each slice, the arguments of `as_strided` that give its gradient.
        self.views: dict[str, tuple[tuple[int, ...], tuple[int, ...], int]] = {}
        for name, strides, offset in places:
            shape = tuple(inputs[name].shape)
            leading = shape[: len(shape) - len(strides)]
            _, leading_strides, _ = contiguous_layout((*leading, token_size), whole.dtype)
            self.views[name] = shape, (*leading_strides[:-1], *strides), offset

    def new(self) -> tuple[Tensor, list[Tensor]]:
        """A new gradient, and the views of it that the kernels are to fill."""
        whole = self._allocate(self._shape, dtype=self._dtype, device=self._device)
        return whole, [whole.as_strided(*view) for view in self.views.values()]
