"""Runs a step on stand-ins for one token, and records its calls to PyTorch.

This happens in every call, since only running the step shows what it closes over now. The tape is
then the key under which its spec is kept, and what `make_fx` traces if there is none yet.
"""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LIBRARIES = tuple(os.path.dirname(x) + os.sep for x in (torch.__file__, __file__))
#: What these make is known in the spec. Any other call on outside tensors alone runs as it is.
_FACTORIES = {torch.eye, torch.zeros, torch.ones, torch.full, torch.arange}
_CASTS = {Tensor.half, Tensor.bfloat16, Tensor.double, Tensor.cuda, Tensor.cpu}
_RANDOM = re.compile(
    r"rand|bernoulli|dropout|multinomial|poisson|gumbel|rrelu|^(normal|uniform|exponential)_?$"
)
_READS_DATA = re.compile(
    r"item|tolist|numpy|equal|allclose|is_nonzero|__(bool|float|int|index|array)__"
)


class Line(NamedTuple):
    file: str
    number: int

    def refuse(self, reason: str) -> NotImplementedError:
        return NotImplementedError(f"{self.file}:{self.number}: {reason}")


class Slot(NamedTuple):
    """A tensor, numbered in the order of its first appearance."""

    number: int


class Entry(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    results: tuple[int, ...]
    line: Line


class Tape(NamedTuple):
    #: The slot, shape and whether it is a mask, of each argument and then each outside tensor.
    leaves: tuple[tuple[int, tuple[int, ...], bool], ...]
    entries: tuple[Entry, ...]
    results: tuple[int, ...]


def _tensors_in(result: Any) -> list[Tensor]:
    return [
        x
        for x in (result if isinstance(result, (tuple, list)) else [result])
        if isinstance(x, Tensor)
    ]


def _freeze(x: Any, slot_of: Callable[[Tensor], int]) -> Any:
    if isinstance(x, Tensor):
        return Slot, slot_of(x)
    if isinstance(x, (tuple, list)):
        return list if isinstance(x, list) else tuple, tuple(_freeze(y, slot_of) for y in x)
    if isinstance(x, dict):
        return dict, tuple((name, _freeze(y, slot_of)) for name, y in x.items())
    if isinstance(x, slice):
        return slice, _freeze((x.start, x.stop, x.step), slot_of)
    if isinstance(x, torch.device):
        return torch.device, torch.device("cpu")
    if isinstance(x, torch.dtype) and x.is_floating_point:
        return torch.dtype, torch.float32
    return type(x), x


def thaw(frozen: Any, tensors: dict[int, Tensor]) -> Any:
    kind, x = frozen
    if kind is Slot:
        return tensors[x]
    if kind in (tuple, list):
        return kind(thaw(y, tensors) for y in x)
    if kind is dict:
        return {name: thaw(y, tensors) for name, y in x}
    return slice(*thaw(x, tensors)) if kind is slice else x


def stand_in(shape: Sequence[int], is_mask: bool) -> Tensor:
    return torch.zeros(shape, dtype=torch.bool if is_mask else torch.float32, device="cpu")


class Recorder(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        #: The tensors that the step closes over.
        self.outside: list[Tensor] = []
        self._leaves: list[tuple[int, tuple[int, ...], bool]] = []
        self._entries: list[Entry] = []
        self._tensors: dict[int, Tensor] = {}
        self._own: dict[int, int] = {}
        self._borrowed: dict[int, int] = {}

    def add_leaf(self, shape: Sequence[int], is_mask: bool) -> Tensor:
        x = stand_in(shape, is_mask)
        self._leaves.append((self._adopt(x), tuple(shape), is_mask))
        return x

    def finish(self, results: Sequence[Tensor]) -> Tape:
        slots = tuple(self._slot_of(x) for x in results)
        return Tape(tuple(self._leaves), tuple(self._entries), slots)

    def _adopt(self, x: Tensor) -> int:
        slot = self._own.setdefault(id(x), len(self._tensors))
        self._tensors[slot] = x
        return slot

    def _slot_of(self, x: Tensor) -> int:
        if id(x) in self._own:
            return self._own[id(x)]
        if id(x) not in self._borrowed:
            self._borrowed[id(x)] = self._own[id(self.add_leaf(x.shape, x.dtype == torch.bool))]
            self.outside.append(x)
        return self._borrowed[id(x)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        frame = inspect.currentframe()
        while frame and frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        line = Line(frame.f_code.co_filename, frame.f_lineno) if frame else Line("step", 1)
        if _RANDOM.search(name) and kwargs.get("training", True):
            raise line.refuse(f"{name} is random; draw the numbers beforehand, as an input")
        is_own: list[bool] = []
        _freeze((args, kwargs), lambda x: is_own.append(id(x) in self._own) or 0)  # type: ignore[func-returns-value]
        if not any(is_own) and func not in _FACTORIES:
            return func(*args, **kwargs)
        if func == Tensor.device.__get__:  # type: ignore[attr-defined]
            return self.device
        if _READS_DATA.fullmatch(name):
            raise line.refuse("a step cannot branch on a tensor or read its value; use torch.where")
        if not torch.is_grad_enabled():
            raise line.refuse("a step cannot hold no_grad or an autograd.Function; use detach()")

        if func in _CASTS:
            func, args, kwargs = (
                Tensor.float if func not in (Tensor.cuda, Tensor.cpu) else Tensor.clone,
                args[:1],
                {},
            )
        elif func is Tensor.to and len(args) > 1 and isinstance(args[1], (str, int)):
            args = (args[0], self.device, *args[2:])
        if func in _FACTORIES or "device" in kwargs:
            kwargs = kwargs | {"device": self.device}
        arguments = _freeze((args, kwargs), self._slot_of)
        args, kwargs = thaw(arguments, self._tensors)
        result = func(*args, **kwargs)
        if any(self._tensors[slot]._version for slot in self._borrowed.values()):
            raise line.refuse("a step cannot change a tensor from outside; carry it as a state")
        made = _tensors_in(result)
        if made or name == "__setitem__":
            self._entries.append(Entry(func, arguments, tuple(map(self._adopt, made)), line))
        return result


def replay(
    tape: Tape, leaves: Sequence[Tensor], call: Callable[[Entry, Any, Any], Any]
) -> list[Tensor]:
    # The step may change its arguments in place.
    tensors = {slot: x.clone() for (slot, _, _), x in zip(tape.leaves, leaves, strict=True)}
    for entry in tape.entries:
        made = _tensors_in(call(entry, *thaw(entry.arguments, tensors)))
        tensors.update(zip(entry.results, made, strict=True))
    return [tensors[slot] for slot in tape.results]
