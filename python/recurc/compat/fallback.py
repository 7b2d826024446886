"""Hands the calls that recurc cannot compute to the function that a drop-in replaced.

A drop-in declines a call by raising `NotImplementedError`, which is also what the compiler raises
for a call beyond its limits. It must do so before it has changed any tensor in place, since the
original then runs the whole call.

fla has a backend registry for the same purpose. It is not used, for three reasons: it covers only
three of the twelve fla names that have drop-ins; it must decide before the call, and so cannot
react when the compiler refuses; and it always breaks the graph under `torch.compile`.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

#: The largest feature axis that the compiler accepts.
MAX_FEATURE_SIZE = 4096
#: The most entries in one head's state, with each side padded to a power of two, that can be
#: trained on a GPU. The backward pass of a larger one runs out of registers.
MAX_TRAINED_STATE_SIZE = 2**20

_REMEDY = "; change the call, or install the original package and call recurc.compat.install()"


class FallbackWarning(UserWarning):
    """A model that expects a drop-in runs other code instead."""


class Original(NamedTuple):
    """The function that a drop-in replaced."""

    function: Callable[..., Any]
    #: The parameters that the original has and the drop-in lacks, with their defaults. There can be
    #: some if the installed version is not the one that the drop-ins were written for.
    unknown_parameters: dict[str, Any]


#: By the drop-in's qualified name.
_originals: dict[str, Original] = {}
_given_warnings: set[str] = set()


def remember_original(replacement: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Makes `original` the fallback of a drop-in. For module classes, `forward` falls back."""
    if isinstance(replacement, type):
        # The drop-in module has the original's attributes, so the original's `forward` runs on it.
        replacement = replacement.forward  # type: ignore[attr-defined]
        original = getattr(original, "forward", original)
    known = inspect.signature(replacement).parameters
    unknown = {
        name: parameter.default
        for name, parameter in inspect.signature(original).parameters.items()
        if name not in known
    }
    _originals[replacement.__qualname__] = Original(original, unknown)


def warn_once(message: str) -> None:
    if message not in _given_warnings:
        _given_warnings.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=3)


def refuse(**arguments: Any) -> None:
    """Declines the call if one of these is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"recurc does not support '{name}'")


def check_state_size(rows: int, columns: int, *inputs: Tensor | None) -> None:
    """Declines the call if a head's state is too large for the forward or the backward pass.

    The backward pass is checked now, because by the time it runs it is too late to fall back.
    """
    if max(rows, columns) > MAX_FEATURE_SIZE:
        raise NotImplementedError(
            f"a head's state is {rows} x {columns}, and recurc takes {MAX_FEATURE_SIZE} a side"
        )
    # Padding to powers of two less than quadruples the size, so usual heads skip the exact test.
    if 4 * rows * columns <= MAX_TRAINED_STATE_SIZE or not torch.is_grad_enabled():
        return
    padded = 2 ** ((rows - 1).bit_length() + (columns - 1).bit_length())
    is_trained_on_gpu = any(x is not None and x.is_cuda and x.requires_grad for x in inputs)
    if is_trained_on_gpu and padded > MAX_TRAINED_STATE_SIZE:
        raise NotImplementedError(
            f"a head's state is {rows} x {columns}, too large for recurc's backward pass on a GPU"
        )


def _device_type(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    for x in (*args, *kwargs.values()):
        if isinstance(x, Tensor):
            return x.device.type
    return None


def _check_call(original: Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Declines a call that only the original can run, for its device or an unknown parameter."""
    device = _device_type(args, kwargs)
    if device not in (None, "cpu", "cuda", "meta"):
        raise NotImplementedError(f"recurc has no kernels for {device} tensors")
    for name, default in original.unknown_parameters.items():
        value = kwargs.get(name, default)
        if isinstance(value, Tensor) or value != default:
            raise NotImplementedError(f"recurc does not support '{name}'")


def _fall_back(name: str, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        result = _originals[name].function(*args, **kwargs)
    except Exception as failure:
        # The originals have no CPU kernels, and fail on CPU tensors in many ways, all of which are
        # reported as unsupported. On a GPU their errors propagate unchanged, since callers catch
        # some by type, such as running out of memory.
        if _device_type(args, kwargs) != "cpu" and not isinstance(failure, NotImplementedError):
            raise
        raise NotImplementedError(
            f"{reason}, and the original {name} cannot run this call: {failure}"
        ) from failure
    warn_once(f"{reason}, so the original {name} runs instead")
    return result


def drop_in(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a drop-in so that the calls it declines go to the original, if there is one."""
    name = function.__qualname__

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        original = _originals.get(name)
        try:
            if original is not None:
                _check_call(original, args, kwargs)
            return function(*args, **kwargs)
        except NotImplementedError as refusal:
            # One drop-in may call another, which has then added the remedy already.
            reason = str(refusal).removesuffix(_REMEDY)
            if original is None:
                raise NotImplementedError(reason + _REMEDY) from refusal
        return _fall_back(name, reason, args, kwargs)

    return call
