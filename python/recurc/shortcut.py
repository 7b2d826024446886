"""A fast path that replays a known launch, skipping the Python code that led to it.

A decode kernel takes less time than the argument checks, views and cache look-ups before it. So
`with_shortcuts` fingerprints the arguments of each call in C++: the shape, strides, dtype, device
and alignment of each tensor, and the value of everything else. The first call with a fingerprint
runs normally, while its launches are logged. If that call amounted to one launch on the given
tensors, later calls with the same fingerprint only allocate the outputs and repeat the launch with
their own addresses.
"""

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
    """How to repeat one launch on the tensors of a new call.

    Tensors are identified by an index: the call's tensor arguments come first, in order, and then
    the newly allocated outputs.
    """

    runner: Runner
    launch: Launch
    #: The shape, strides and dtype of each output that has to be allocated.
    new_tensors: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    #: The indices of the tensors that the launch takes: its inputs, then its outputs.
    passed: list[int]
    #: The indices of the arguments that the launch updates in place.
    updated: list[int]
    #: Builds the function's return value from the list of all tensors.
    pack: Callable[[list[Tensor]], Any]

    def replay(self, tensors: list[Tensor], addresses: list[int]) -> Any:
        """Launches on a call's tensors and their addresses. The outputs are appended to both."""
        runner, launch, new_tensors, passed, updated, pack = self
        for shape, strides, dtype in new_tensors:
            x = torch.empty_strided(shape, strides, dtype=dtype, device=launch.device)
            tensors.append(x)
            addresses.append(x.data_ptr())
        runner.count += 1
        launch.start([addresses[i] for i in passed])
        if updated:
            # Autograd relies on version counters to notice that a saved tensor has changed.
            torch._C._increment_version([tensors[i] for i in updated])
        return pack(tensors)


def _packer(result: Any, number: Callable[[Tensor], int]) -> Callable[[list[Tensor]], Any]:
    """Returns a function that builds a value structured like `result` from a list of tensors.

    `result` is None, a tensor, or a possibly nested or named tuple of those. `number` gives the
    index that a tensor has in the list.
    """
    if result is None:
        return lambda _: None
    if isinstance(result, Tensor):
        index = number(result)
        return lambda tensors: tensors[index]
    parts, kind = [_packer(x, number) for x in result], getattr(result, "_make", tuple)
    return lambda tensors: kind([part(tensors) for part in parts])


def _make_shortcut(given: list[Tensor], launches: list[Any], result: Any) -> Shortcut | None:
    """Returns a shortcut for the call that just ran, or None if one launch cannot reproduce it.

    Tensors are matched by address, since the function may pass views of its arguments to the
    launch. The call must have made exactly one launch, which used every given tensor and no
    temporary, such as a cast or a contiguous copy. No two tensors may share an address.

    Args:
        given: The tensors among the call's arguments.
        launches: What the call added to `launch_log`.
        result: What the call returned.
    """
    if len(launches) != 1:
        return None
    [(runner, launch, inputs, outputs)] = launches
    new = [x for x, how in zip(outputs, launch.outputs, strict=True) if not isinstance(how, str)]
    tensors = given + new
    numbers = {x.data_ptr(): i for i, x in enumerate(tensors)}
    used = {x.data_ptr() for x in inputs + outputs}
    if launch.vulkan or len(numbers) != len(tensors) or used != numbers.keys():
        return None
    # Each result must be an argument itself, or a view of a whole new output. In the second case, a
    # replay allocates the output with the view's shape and strides straight away.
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
    """Decorates a function so that calls with a known fingerprint replay its launch directly.

    The function must change tensors only through recurc's launches, and must not read their values,
    since a replay skips everything but the launch.
    """
    # By fingerprint and settings. None means that such a call has no shortcut.
    shortcuts: dict[Any, Shortcut | None] = {}

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        # A tracer must see the custom op, and an enclosing `with_shortcuts` must log the launch.
        if is_observed() or launch_log.launches is not None:
            return function(*args, **kwargs)
        # This is None if an argument needs a gradient, or is of a type such as a tensor subclass.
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
