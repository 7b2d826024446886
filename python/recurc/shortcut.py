"""A fast path that replays a known launch, skipping the Python code that led to it.

A short call's kernels take less time than the argument checks, views and cache look-ups before
them. So `with_shortcuts` takes the fingerprint of each call's arguments. The first call with a
fingerprint runs normally, while its launches are logged. If that call amounted to one launch on the
given tensors, later calls with the same fingerprint only allocate the outputs and repeat the launch
on their own tensors. If they need gradients, they also get that launch's autograd node.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from recurc import settings
from recurc.eager import BoundCall
from recurc.fingerprint import fingerprint
from recurc.launch import MAX_CACHED_LAUNCHES, Logged, launch_log
from recurc.launcher import VULKAN, Launcher, native_launcher, picker
from recurc.observers import is_observed, records_gradients

P = ParamSpec("P")
R = TypeVar("R")
#: Builds a function's return value from a tuple of tensors that ends with None.
Packer = Callable[[tuple[Tensor | None, ...]], Any]


class Shortcut(NamedTuple):
    """How to repeat one launch on the tensors of a new call."""

    #: Takes the call's tensor arguments, and returns the outputs that it has allocated.
    launcher: Launcher
    #: The indices of the arguments that the launch updates in place.
    updated: list[int]
    #: Takes the arguments and then those outputs.
    pack: Packer

    def replay(self, tensors: tuple[Tensor, ...]) -> Any:
        launcher, updated, pack = self
        new = launcher(tensors)
        if updated:
            # Autograd relies on version counters to notice that a saved tensor has changed.
            torch._C._increment_version([tensors[i] for i in updated])
        return pack((*tensors, *new, None))


class TrainingShortcut(NamedTuple):
    """How to repeat one call that needs gradients, along with its node in the autograd graph."""

    call: BoundCall
    #: Puts the function's tensor arguments in the order of that call's inputs.
    arrange: Callable[[tuple[Tensor, ...]], tuple[Tensor, ...]]
    #: Takes the outputs of that call.
    pack: Packer

    def replay(self, tensors: tuple[Tensor, ...]) -> Any:
        call, arrange, pack = self
        return pack((*call.run(arrange(tensors)), None))


def _is_packable(result: Any) -> bool:
    if isinstance(result, tuple):
        return (type(result) is tuple or hasattr(result, "_make")) and all(
            map(_is_packable, result)
        )
    return result is None or isinstance(result, Tensor)


def _packer(result: Any, number: Callable[[Tensor], int]) -> Packer:
    """Returns a function that builds a value structured like `result`.

    `result` is None, a tensor, or a possibly nested or named tuple of those. `number` gives the
    index that a tensor has in the packer's argument.
    """
    if result is None or isinstance(result, Tensor):
        return operator.itemgetter(-1 if result is None else number(result))
    # Most results are flat tuples, which `itemgetter` builds without running Python code.
    if type(result) is tuple and len(result) > 1 and not any(isinstance(x, tuple) for x in result):
        return operator.itemgetter(*[-1 if x is None else number(x) for x in result])
    parts, kind = [_packer(x, number) for x in result], getattr(result, "_make", tuple)
    return lambda tensors: kind([part(tensors) for part in parts])


def _make_shortcut(given: tuple[Tensor, ...], logged: Logged, result: Any) -> Shortcut | None:
    """Returns a shortcut for the call that just ran, or None if its launch cannot reproduce it.

    Tensors are matched by address, since the function may pass views of its arguments to the
    launch. The launch must have used every given tensor and no temporary, such as a cast or a
    contiguous copy. No two tensors may share an address.

    Args:
        given: The tensors among the call's arguments.
        logged: The only launch that the call made.
        result: What the call returned.
    """
    launch, inputs, new, _ = logged
    tensors = [*given, *new]
    numbers = {x.data_ptr(): i for i, x in enumerate(tensors)}
    used = [x.data_ptr() for x in inputs + new]
    if launch.place[0] == VULKAN or len(numbers) != len(tensors) or set(used) != numbers.keys():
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
    outputs = [numbers[used[i]] for i in launch.outputs]
    passed = [numbers[x.data_ptr()] for x in inputs] + outputs
    layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in tensors[len(given) :]]
    return Shortcut(
        native_launcher(launch.bound, launch.launch_count, launch.place, layouts, passed),
        [i for i in outputs if i < len(given)],
        _packer(result, lambda x: numbers[x.data_ptr()]),
    )


def _make_training_shortcut(
    given: tuple[Tensor, ...], logged: Logged, result: Any
) -> TrainingShortcut | None:
    """Like `_make_shortcut`, for a call that needs gradients.

    Tensors are matched by identity. A view has a node of its own in the autograd graph, which a
    replay would leave out.
    """
    arguments = {id(x): i for i, x in enumerate(given)}
    outputs = {id(x): i for i, x in enumerate(logged.new)}
    if logged.differentiated is None or len(arguments) != len(given):
        return None
    if {id(x) for x in logged.inputs} != arguments.keys():
        return None
    if any(x is not None and id(x) not in outputs for x in tree_leaves(result)):
        return None
    arrange = picker([arguments[id(x)] for x in logged.inputs])
    pack = _packer(result, lambda x: outputs[id(x)])
    return TrainingShortcut(logged.differentiated, arrange, pack)


def run_and_learn(
    function: Callable[[], R], tensors: tuple[Tensor, ...], is_differentiated: bool
) -> tuple[R, Shortcut | TrainingShortcut | None]:
    """Calls a function that works on `tensors`. Returns its result, and any shortcut for it."""
    launches: list[Logged] = []
    launch_log.launches = launches
    try:
        result = function()
    finally:
        launch_log.launches = None
    if len(launches) != 1 or not _is_packable(result):
        return result, None
    make = _make_training_shortcut if is_differentiated else _make_shortcut
    return result, make(tensors, launches[0], result)


def with_shortcuts(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a function so that calls with a known fingerprint replay its launch directly.

    The function must change tensors only through recurc's launches, and must not read their values,
    since a replay skips everything but the launch.
    """
    # By fingerprint and settings. None means that such a call has no shortcut.
    shortcuts: dict[Any, Shortcut | TrainingShortcut | None] = {}

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        # A tracer must see the custom op, and an enclosing `with_shortcuts` must log the launch.
        if is_observed() or launch_log.launches is not None:
            return function(*args, **kwargs)
        described = fingerprint(args, kwargs, records_gradients())
        if described is None:
            return function(*args, **kwargs)
        digest, tensors, is_differentiated = described
        key = digest, settings.current
        if shortcut := shortcuts.get(key):
            return shortcut.replay(tensors)
        if key in shortcuts:
            return function(*args, **kwargs)
        run = functools.partial(function, *args, **kwargs)
        result, shortcut = run_and_learn(run, tensors, is_differentiated)
        if len(shortcuts) >= MAX_CACHED_LAUNCHES:
            shortcuts.clear()
        shortcuts[key] = shortcut
        return result

    return call
