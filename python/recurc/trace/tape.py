"""A record of the calls that a step makes to PyTorch. Equal tapes compute equal functions."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch

_HERE = os.path.dirname(__file__)
#: Code in these files is never the user's.
_LIBRARY_PATHS = (
    os.path.dirname(torch.__file__) + os.sep,
    _HERE + os.sep,
    os.path.join(os.path.dirname(_HERE), "scanning.py"),
)
#: The commonest arguments, which hold no others.
_ATOMIC_TYPES = {Tensor, torch.nn.Parameter, int, float}


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def refuse(self, reason: str) -> NotImplementedError:
        return NotImplementedError(f"{self}: {reason}")


def user_line(skipped: int = 1) -> Line:
    """The innermost line of the user's code that is running.

    So many of the innermost calls are known to be the tracer's. Each frame takes time to look at.
    """
    frame = sys._getframe(skipped + 1)
    while frame.f_code.co_filename.startswith(_LIBRARY_PATHS) and frame.f_back:
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


class Leaf(NamedTuple):
    """A state, an input or a closed-over tensor. Every tensor on a tape has a numbered slot."""

    value_id: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Entry(NamedTuple):
    function: Callable[..., Any]
    #: Its positional and keyword arguments, from `freeze`.
    args: Any
    kwargs: Any
    results: tuple[int, ...]
    #: False under `no_grad`.
    has_gradient: bool
    #: What the user called, and where.
    name: str
    line: Line


class Tape(NamedTuple):
    #: The states, the inputs, and then the closed-over tensors.
    leaves: tuple[Leaf, ...]
    entries: tuple[Entry, ...]
    #: The next states, in the order of the leaves, and then the outputs.
    results: tuple[int, ...]


def stand_in(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A spec is compiled for its feature sizes, so any that are symbols become numbers here."""
    return torch.zeros([*map(int, shape)], dtype=dtype)


def unwrapped(x: Tensor) -> Tensor:
    """Without the wrappers of `torch.func`."""
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return x


def share_memory(x: Tensor, y: Tensor) -> bool:
    return torch._C._is_alias_of(unwrapped(x), unwrapped(y))  # type: ignore[attr-defined]


def tensors_in(x: Any) -> list[Tensor]:
    """Those among a call's arguments or results. A pytree walk would take longer than the call."""
    if isinstance(x, Tensor):
        return [x]
    found = []
    if isinstance(x, (tuple, list)):
        for item in x:
            if isinstance(item, Tensor):
                found.append(item)
            elif isinstance(item, (tuple, list, slice)):
                found += tensors_in(item)
    elif isinstance(x, slice):
        found = tensors_in((x.start, x.stop, x.step))
    return found


def map_arguments(change: Callable[[Any], Any], x: Any) -> Any:
    """Applies `change` to everything in nested tuples, lists, dicts and slices."""
    kind = type(x)
    if kind is tuple or kind is list:
        return kind(
            [change(y) if type(y) in _ATOMIC_TYPES else map_arguments(change, y) for y in x]
        )
    if kind is dict:
        return {name: map_arguments(change, item) for name, item in x.items()}
    if kind is slice:
        return slice(*map_arguments(change, (x.start, x.stop, x.step)))
    if isinstance(x, tuple) and kind is not torch.Size:
        return map_arguments(change, tuple(x))
    return change(x)


def freeze(x: Any, value_ids: dict[int, int]) -> Any:
    """Arguments as a key. A tensor becomes its slot, and anything else is paired with its type."""
    value_id = value_ids.get(id(x))
    if value_id is not None:
        return value_id
    kind = type(x)
    if kind is tuple or kind is list:
        return kind, tuple([freeze(item, value_ids) for item in x])
    if kind is dict:
        return dict, tuple([(name, freeze(item, value_ids)) for name, item in x.items()])
    if kind is slice:
        return slice, freeze((x.start, x.stop, x.step), value_ids)
    # As numbers, 0.0 would equal -0.0, and NaN would not equal itself.
    return kind, x.hex() if kind is float else x


def thaw(frozen: Any, tensor_in: Callable[[int], Any]) -> Any:
    if isinstance(frozen, int):
        return tensor_in(frozen)
    kind, x = frozen
    if kind is tuple or kind is list:
        return kind(thaw(item, tensor_in) for item in x)
    if kind is dict:
        return {name: thaw(item, tensor_in) for name, item in x}
    if kind is slice:
        return slice(*thaw(x, tensor_in))
    return float.fromhex(x) if kind is float else x


def operands_of(entry: Entry) -> list[int]:
    value_ids: list[int] = []
    thaw(entry.args, value_ids.append)
    thaw(entry.kwargs, value_ids.append)
    return value_ids


def is_in_place(entry: Entry) -> bool:
    """Whether it changes its first operand."""
    name = entry.name
    if name.startswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name != "__invert__")
    return name.endswith("_")


def values_with_gradients(entries: Sequence[Entry], sources: set[int]) -> set[int]:
    """The slots that autograd would connect to these."""
    connected = set(sources)
    for entry in entries:
        operands = operands_of(entry)
        if entry.has_gradient and entry.name != "detach" and not connected.isdisjoint(operands):
            connected.update(entry.results, operands[:1] if is_in_place(entry) else ())
    return connected


def replay(tape: Tape, tensors: dict[int, Tensor]) -> Iterator[Entry]:
    """Fills in `tensors`, which starts with the leaves. Yields each entry before it runs."""
    for entry in tape.entries:
        yield entry
        read = (
            tensors.__getitem__
            if entry.has_gradient
            else lambda value_id: tensors[value_id].detach()
        )
        made = tensors_in(entry.function(*thaw(entry.args, read), **thaw(entry.kwargs, read)))
        for value_id, x in zip(entry.results, made, strict=True):
            # A call that returns its own operand leaves that slot as it is, even under no_grad.
            tensors.setdefault(value_id, x)
