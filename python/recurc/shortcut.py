"""Repeats a launch without the Python that led to it, which takes longer than a decode does."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from recurc import _native, settings
from recurc.launch import MAX_CACHED_LAUNCHES, Launch, Runner, launch_log
from recurc.observers import is_observed

P = ParamSpec("P")
R = TypeVar("R")

_fingerprint = _native.Fingerprinter(Tensor.__dlpack_c_exchange_api__, Tensor, torch.nn.Parameter)


class Shortcut(NamedTuple):
    """It numbers the call's tensors in order, and the new ones after them."""

    runner: Runner
    launch: Launch
    #: The shape, strides and type of each new tensor.
    new_tensors: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    #: Of the launch's tensors, of those that it updates in place, and of the results.
    passed: list[int]
    updated: list[int]
    pack: Callable[[list[Tensor]], Any]

    def replay(self, tensors: list[Tensor], addresses: list[int]) -> Any:
        runner, launch, new_tensors, passed, updated, pack = self
        for shape, strides, dtype in new_tensors:
            x = torch.empty_strided(shape, strides, dtype=dtype, device=launch.device)
            tensors.append(x)
            addresses.append(x.data_ptr())
        runner.count += 1
        launch.start([addresses[i] for i in passed])
        if updated:
            torch._C._increment_version([tensors[i] for i in updated])
        return pack(tensors)


def _packer(result: Any, number: Callable[[Tensor], int]) -> Callable[[list[Tensor]], Any]:
    if result is None:
        return lambda _: None
    if isinstance(result, Tensor):
        index = number(result)
        return lambda tensors: tensors[index]
    parts, kind = [_packer(x, number) for x in result], getattr(result, "_make", tuple)
    return lambda tensors: kind([part(tensors) for part in parts])


def _make_shortcut(given: list[Tensor], launches: list[Any], result: Any) -> Shortcut | None:
    """There is one if the call only launched one kernel, on views of all that it was given."""
    if len(launches) != 1:
        return None
    [(runner, launch, inputs, outputs)] = launches
    new = [x for x, how in zip(outputs, launch.outputs, strict=True) if not isinstance(how, str)]
    tensors = given + new
    numbers = {x.data_ptr(): i for i, x in enumerate(tensors)}
    used = {x.data_ptr() for x in inputs + outputs}
    if launch.vulkan or len(numbers) != len(tensors) or used != numbers.keys():
        return None
    for x in tree_leaves(result):
        if x is None:
            continue
        i = numbers.get(x.data_ptr())
        if i is None:
            return None
        is_whole_new_tensor = i >= len(given) and x.numel() == tensors[i].numel()
        if x is not tensors[i] and not is_whole_new_tensor:
            return None
        tensors[i] = x
    passed = [numbers[x.data_ptr()] for x in inputs + outputs]
    return Shortcut(
        runner,
        launch,
        [(tuple(x.shape), x.stride(), x.dtype) for x in tensors[len(given) :]],
        passed,
        [i for i in passed[len(inputs) :] if i < len(given)],
        _packer(result, lambda x: numbers[x.data_ptr()]),
    )


def with_shortcuts(function: Callable[P, R]) -> Callable[P, R]:
    """For a function that changes tensors only through recurc, and never looks at their values."""
    shortcuts: dict[Any, Shortcut | None] = {}

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_observed() or launch_log.launches is not None:
            return function(*args, **kwargs)
        described = _fingerprint(args, kwargs, torch.is_grad_enabled())
        if described is None:
            return function(*args, **kwargs)
        fingerprint, tensors, addresses = described
        key = fingerprint, settings.current
        if shortcut := shortcuts.get(key):
            return shortcut.replay(tensors, addresses)
        if key in shortcuts:
            return function(*args, **kwargs)
        launches = launch_log.launches = []
        try:
            result = function(*args, **kwargs)
        finally:
            launch_log.launches = None
        if len(shortcuts) >= MAX_CACHED_LAUNCHES:
            shortcuts.clear()
        shortcuts[key] = _make_shortcut(tensors, launches, result)
        return result

    return call
