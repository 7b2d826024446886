"""Checks the tensors of a call to `scan`, and converts them to the inputs of the traced spec.

A step sees one token of one head. The axes in front of those that it sees are a tensor's *leading*
axes, which the spec declares as follows:

    ("B", "H")       a state, or an input that has one entry for each sequence
    ("B", "T", "H")  an input with an entry for each token
    ("H",)           an input of [1, 1, heads, ...], which all tokens share
    ()               a closed-over tensor

An input with fewer heads than the state has a grouped head axis, such as "H/G0", instead of "H".

A spec holds only real numbers. So a complex state or input counts as two arguments, its real and
its imaginary part, and an input that is a Python number or None counts as none.
"""

import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from recurc.trace.algebra import Source
from recurc.trace.axes import Axes
from recurc.trace.integers import Recipe
from recurc.trace.tape import share_memory, stand_in

#: Kernels read these dtypes directly. A tensor of any other dtype is converted to f32 first.
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Complex(NamedTuple):
    """Takes the place of a complex tensor in a state or a result."""

    real: Tensor
    imag: Tensor


def parts_of(x: Tensor) -> Complex:
    """Views of the two parts. Unlike `x.real` and `x.imag`, they share one gradient buffer."""
    return Complex(*torch.view_as_real(x.resolve_conj()).unbind(-1))


def is_complex(x: Tensor | None) -> bool:
    return x is not None and x.is_complex()


def split_complex(tree: Any, split: Callable[[Tensor], Complex]) -> Any:
    return pytree.tree_map(lambda x: split(x) if is_complex(x) else x, tree)


def join_complex(tree: Any, join: Callable[[Complex], Any]) -> Any:
    def is_pair(x: Any) -> bool:
        return isinstance(x, Complex)

    return pytree.tree_map(lambda x: join(x) if is_pair(x) else x, tree, is_leaf=is_pair)


def plain_number(x: Any) -> Any:
    """Fixes a symbolic number to its present value. The graph that is being traced guards that."""
    if isinstance(x, torch.SymInt):
        return int(x)
    return float(x) if isinstance(x, torch.SymFloat) else x


def _check(label: str, x: Any, rank: int, form: str, device: torch.device | None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{label} is {type(x).__name__}; expected a tensor {form}")
    if x.ndim < rank:
        raise ValueError(f"{label} has the shape {list(x.shape)}; expected {form}")
    if device is not None and x.device != device:
        raise ValueError(
            f"{label} is on {x.device}, but the state is on {device}; move them to one device"
        )


def _merging_would_copy(states: Sequence[Tensor]) -> bool:
    """Whether the states have feature axes to merge, and some cannot be flattened by a view."""
    if all(len(x.shape[2:]) < 3 for x in states):
        return False
    for x in states:
        axes = [(x.shape[n], x.stride(n)) for n in range(2, x.ndim) if x.shape[n] > 1]
        if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(axes)):
            return True
    return False


class Arguments:
    """The states and inputs of one call, in that order, with their leading axes."""

    def __init__(
        self,
        state: Any,
        inputs: Sequence[Any],
        cu_seqlens: Tensor | None,
        has_state_per_sequence: bool,
    ) -> None:
        """Checks the shapes, dtypes and devices.

        Args:
            has_state_per_sequence: Whether the states' first axis is this call's batch. It is not
                if they are a pool of state slots, or also cover the sequences of other ranks.
        """
        states = [state] if isinstance(state, Tensor) else pytree.tree_leaves(state)
        if not states or not any(isinstance(x, Tensor) for x in inputs):
            raise ValueError("a scan needs a state, and at least one input that is a tensor")
        for index, x in enumerate(states):
            label = "state" if len(states) == 1 else f"state[{index}]"
            _check(label, x, 2, "[batch, heads, ...]", states[0].device if index else None)
            if not (x.is_floating_point() or x.is_complex()):
                raise TypeError(f"{label} is {x.dtype}; expected a floating or complex type")
            if index and x.shape[:2] != states[0].shape[:2]:
                raise ValueError(
                    f"{label} starts with {list(x.shape[:2])}, "
                    f"but state[0] with {list(states[0].shape[:2])}"
                )
        self.device = states[0].device
        has_complex_state = any(x.is_complex() for x in states)
        #: The caller's state, with a `Complex` for each complex tensor.
        self.state = split_complex(state, parts_of) if has_complex_state else state
        #: The leaves of the caller's state, before complex ones are split.
        self.whole_states = states
        if has_complex_state:
            states = pytree.tree_leaves(self.state)
        self.states, self.tensors = len(states), list(states)
        #: Whether the spec may carry slices and reshapes of the states. A pool is written through
        #: them, so a reshape of it must not be a copy.
        self.may_view_states = has_state_per_sequence or not _merging_would_copy(states)
        #: For each of the caller's inputs, the class `Tensor` or `Complex`, or else its value.
        self.inputs: list[Any] = []
        # For each real tensor among the inputs, the number of the input that it came from.
        origins = []
        for index, x in enumerate(inputs):
            parts = self._add_input(f"inputs[{index}]", x)
            origins += [index] * parts
        self.has_complex = has_complex_state or any(x is Complex for x in self.inputs)
        if cu_seqlens is not None:
            _check("cu_seqlens", cu_seqlens, 1, "[sequences + 1]", None)

        self._cu_seqlens, self._is_packed = cu_seqlens, cu_seqlens is not None
        shapes = [x.shape for x in self.tensors[self.states :]]
        rows = states[0].shape[0]
        self.heads: int = states[0].shape[1]
        if cu_seqlens is not None:
            sequences = cu_seqlens.shape[0] - 1
        else:
            sequences = rows if has_state_per_sequence else max(shape[0] for shape in shapes)
        self.batch = 1 if self._is_packed else sequences
        self.tokens = next((shape[1] for shape in shapes if shape[1] != 1), 1)
        self.leading: list[Axes] = [("B", "H")] * len(states)
        for index, shape in zip(origins, shapes, strict=True):
            self.leading.append(self._leading_axes(index, shape, sequences))
        first = next((n for n, axes in enumerate(self.leading) if "T" in axes), None)
        if first is None:
            raise ValueError("packed sequences need an input of [1, time, heads, ...]")
        #: The first input with tokens, which gives the outputs their type.
        self.first = self.tensors[first]
        self.dtype = self.first.dtype if self.first.dtype in KERNEL_DTYPES else torch.float32
        is_double = torch.float64 in [x.dtype for x in self.tensors]
        #: The type that the kernel computes in.
        self.working_dtype = torch.float64 if is_double else torch.float32

    def _add_input(self, label: str, x: Any) -> int:
        """Checks and adds one of the caller's inputs. Returns how many tensors it has become."""
        if not isinstance(x, Tensor):
            x = plain_number(x)
            if x is None or isinstance(x, numbers.Number):
                self.inputs.append(x)
                return 0
        _check(label, x, 3, "[batch, time, heads, ...], a Python number or None", self.device)
        parts = parts_of(x) if x.is_complex() else (x,)
        self.inputs.append(Complex if x.is_complex() else Tensor)
        self.tensors += parts
        return len(parts)

    def _leading_axes(self, index: int, shape: torch.Size, sequences: int) -> Axes:
        """An input's leading axes in the spec. A batch or time of 1 is broadcast."""
        rows, tokens, heads = shape[:3]
        outer: Axes | None = None
        if tokens == self.tokens and rows in (1, self.batch):
            outer = ("B", "T")
        elif tokens == 1 and rows in (1, sequences):
            outer = () if rows == 1 else ("B",)
        if outer is None or self.heads % max(heads, 1):
            packed = f", or [{sequences}, 1, ...] for each sequence" if self._is_packed else ""
            raise ValueError(
                f"inputs[{index}] has the shape {list(shape)}; expected [{self.batch}, "
                f"{self.tokens}, {self.heads}, ...], where any of those may be 1, and the heads a "
                f"divisor{packed}"
            )
        return (*outer, "H" if heads == self.heads else f"H/G{index}")

    def stand_ins(self) -> list[Tensor]:
        """For each state and input, CPU zeros with the shape of one token of one head."""
        return [
            stand_in(
                x.shape[2 if n < self.states else 3 :],
                torch.float32 if x.is_floating_point() else x.dtype,
            )
            for n, x in enumerate(self.tensors)
        ]

    def may_change(self, number: int) -> bool:
        """Whether the step may change this argument in place.

        The spec treats such a change as local to one token. A real loop would differ if all tokens
        share the input's memory, or if another argument is an alias of it.
        """
        x = self.tensors[number]
        if number >= self.states and self.tokens > 1 and (x.shape[1] == 1 or x.stride(1) == 0):
            return False
        others = self.tensors[:number] + self.tensors[number + 1 :]
        return not any(
            share_memory(x, other) and x.storage_offset() == other.storage_offset()
            for other in others
        )

    def leading_axes_of(self, recipe: Recipe) -> Axes:
        """The leading axes of a recipe's result: those of its arguments, broadcast together."""
        used = [self.leading[n] for n in recipe.arguments if n < len(self.leading)]
        if not used:
            return ()
        heads = {axes[-1] for axes in used}
        outer = max((axes[:-1] for axes in used), key=len)
        return (*outer, heads.pop() if len(heads) == 1 else "H")

    def precompute(self, recipe: Recipe, closed_over: Sequence[Tensor]) -> Tensor:
        """Runs a recipe for every token and head. The spec reads the result as one more input."""
        every = [*self.tensors, *closed_over]
        inputs = {n: every[n] for n in sorted(recipe.arguments) if n < len(self.tensors)}
        shared = {n: every[n].to(self.device) for n in recipe.arguments - inputs.keys()}
        if not inputs:
            return recipe.compute(shared, self.device)
        axes = self.leading_axes_of(recipe)
        for n, x in inputs.items():
            if self._cu_seqlens is not None and "T" in axes and self.leading[n][:-1] == ("B",):
                # This input has an entry for each packed sequence. Repeat it for each token.
                starts = self._cu_seqlens[1:-1].contiguous()
                tokens = torch.arange(self.tokens, dtype=starts.dtype, device=self.device)
                x = x[torch.searchsorted(starts, tokens, right=True), 0][None]
            if axes[-1] == "H" and x.shape[2] not in (1, self.heads):
                x = x.repeat_interleave(self.heads // x.shape[2], 2)
            inputs[n] = x
        lead = [*torch.broadcast_shapes(*(x.shape[:3] for x in inputs.values()))]
        lead[2] = self.heads if axes[-1] == "H" else lead[2]

        def compute(tokens: Mapping[int, Tensor]) -> Tensor:
            return recipe.compute({**tokens, **shared}, self.device)

        # A recipe is written for one token of one head, so vmap it over the leading axes.
        flat = {n: x.expand(*lead, *x.shape[3:]).flatten(0, 2) for n, x in inputs.items()}
        if 0 in lead:
            # vmap does not accept an empty batch. Run one dummy entry to get the shape and dtype.
            one = compute({n: x.new_ones(x.shape[1:]) for n, x in flat.items()})
            return one.expand(*lead, *one.shape)
        return torch.vmap(compute)(flat).unflatten(0, lead)

    def in_kernel_type(self, x: Tensor) -> Tensor:
        """Converts an argument to a dtype that kernels read, and a CPU scalar to the device."""
        if x.dtype not in KERNEL_DTYPES:
            x = x.float()
        elif x.dtype == torch.float64:
            x = x.to(self.working_dtype)
        return x if x.ndim or x.device == self.device else x.to(self.device)

    def in_kernel_shape(self, x: Tensor, source: Source, axes: Axes) -> Tensor:
        """Gives an argument, or a view of one, the shape in which the spec declares it.

        This removes the leading axes that are not in `axes`, and the feature axes of size 0 or 1,
        which a traced spec leaves out.
        """
        if "T" in axes:
            if x.shape[0] != self.batch:
                x = x.expand(self.batch, *x.shape[1:])
        elif axes and not source.is_state:
            # The backward pass of `squeeze` is a view, where that of indexing fills and copies.
            x = x.squeeze(1 if "B" in axes else (0, 1))
        own = x.shape[len(axes) :]
        if 0 in own:
            # A state with no elements is carried as zeros. Summing removes its empty axes.
            x = x.sum([len(axes) + n for n, size in enumerate(own) if size == 0])
        if 1 in own:
            x = x.squeeze(tuple(range(len(axes), x.ndim)))
        return x

    def placeholder(self) -> Tensor:
        """A dummy [B, T, H] input, for a step that never reads its first per-token input.

        The spec still needs a tensor that gives the outputs their length and dtype.
        """
        x = self.first.new_empty(self.first.shape[1:3], dtype=self.dtype)
        return x.expand(self.batch, *x.shape)
