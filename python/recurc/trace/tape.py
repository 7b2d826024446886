"""The tape: a hashable record of the calls that a step makes to PyTorch.

Every tensor on a tape has a *value id*, a number like that of an SSA value. A tape holds no tensor
data, only shapes, functions and constant arguments. Equal tapes compute equal functions, so a tape
can be the key under which its spec is cached.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch

_HERE = os.path.dirname(__file__)
#: Frames in these files belong to PyTorch or to the tracer, and are skipped to find the user's
#: line.
_LIBRARY_PATHS = (
    os.path.dirname(torch.__file__) + os.sep,
    _HERE + os.sep,
    *(os.path.join(os.path.dirname(_HERE), x) for x in ("scanning.py", "compiled.py", "dynamo.py")),
)
#: The most common types of argument. They are not containers, so `map_arguments` need not recurse.
_ATOMIC_TYPES = {Tensor, torch.nn.Parameter, int, float}


class Line(NamedTuple):
    """A line of the user's source code."""

    file: str
    number: int
    #: The function that the user called there, if the compiler's remarks are to name it.
    call: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def refuse(self, reason: str) -> NotImplementedError:
        """The error to raise for something on this line that a step may not do."""
        return NotImplementedError(f"{self}: {reason}")


def user_line(skipped: int = 1) -> Line:
    """The innermost line of the user's code that is running.

    Args:
        skipped: How many frames, starting with the caller's, are known to be the tracer's own.
            Skipping them saves time, since this runs for every recorded call.
    """
    frame = sys._getframe(skipped + 1)
    while frame.f_code.co_filename.startswith(_LIBRARY_PATHS) and frame.f_back:
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


class Leaf(NamedTuple):
    """A tensor that the tape starts from: a state, an input or a closed-over tensor."""

    value_id: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Entry(NamedTuple):
    """One call to a PyTorch function or an ATen op."""

    function: Callable[..., Any]
    #: Its positional and keyword arguments, from `freeze`.
    args: Any
    kwargs: Any
    #: The value ids of the tensors that it returned.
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
    #: The value ids of the next states, in the order of the leaves, and then of the outputs.
    results: tuple[int, ...]


def stand_in(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros that take the place of a real tensor while the step is recorded.

    Symbolic sizes become plain numbers here, since a spec is compiled for fixed feature sizes.
    """
    return torch.zeros([*map(int, shape)], dtype=dtype)


def unwrapped(x: Tensor) -> Tensor:
    """The plain tensor inside any wrappers that the transforms of `torch.func` have added."""
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return x


def share_memory(x: Tensor, y: Tensor) -> bool:
    return torch._C._is_alias_of(unwrapped(x), unwrapped(y))  # type: ignore[attr-defined]


def tensors_in(x: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists and slices. A pytree walk would be much slower."""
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
    """Turns a call's arguments into a hashable value, which `thaw` turns back.

    A tensor becomes its value id, a bare int. Anything else becomes a pair of its type and its
    contents, so `(x, 2)` becomes `(tuple, (7, (int, 2)))` if x has the value id 7.

    Args:
        value_ids: The value id of each tensor, by its Python `id`.
    """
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
    # A float is kept as text, because as numbers 0.0 equals -0.0, and NaN does not equal itself.
    if kind is complex:
        return complex, repr(x)
    return kind, x.hex() if kind is float else x


def thaw(frozen: Any, tensor_in: Callable[[int], Any]) -> Any:
    """The inverse of `freeze`. `tensor_in` gives the tensor for a value id."""
    if isinstance(frozen, int):
        return tensor_in(frozen)
    kind, x = frozen
    if kind is tuple or kind is list:
        return kind(thaw(item, tensor_in) for item in x)
    if kind is dict:
        return {name: thaw(item, tensor_in) for name, item in x}
    if kind is slice:
        return slice(*thaw(x, tensor_in))
    if kind is complex:
        return complex(x)
    return float.fromhex(x) if kind is float else x


def operands_of(entry: Entry) -> list[int]:
    """The value ids of the tensors among an entry's arguments, in order."""
    value_ids: list[int] = []
    thaw(entry.args, value_ids.append)
    thaw(entry.kwargs, value_ids.append)
    return value_ids


def is_in_place(entry: Entry) -> bool:
    """Whether the call changes its first operand, as `add_`, `+=` and `x[i] = y` do."""
    name = entry.name
    if name.startswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name != "__invert__")
    return name.endswith("_")


def values_with_gradients(entries: Sequence[Entry], sources: set[int]) -> set[int]:
    """The ids of the values that would require a gradient if the values in `sources` did."""
    connected = set(sources)
    for entry in entries:
        operands = operands_of(entry)
        if entry.has_gradient and entry.name != "detach" and not connected.isdisjoint(operands):
            connected.update(entry.results, operands[:1] if is_in_place(entry) else ())
    return connected


def replay(tape: Tape, tensors: dict[int, Tensor]) -> Iterator[Entry]:
    """Runs the tape's calls again, and yields each entry just before it runs.

    Args:
        tensors: By value id. It starts with the leaves, and the results of each call are added.
    """
    for entry in tape.entries:
        yield entry
        read = (
            tensors.__getitem__
            if entry.has_gradient
            else lambda value_id: tensors[value_id].detach()
        )
        made = tensors_in(entry.function(*thaw(entry.args, read), **thaw(entry.kwargs, read)))
        for value_id, x in zip(entry.results, made, strict=True):
            # An in-place call returns its operand, which under no_grad is the detached alias that
            # `read` made. Keep the original tensor for that value id.
            tensors.setdefault(value_id, x)
