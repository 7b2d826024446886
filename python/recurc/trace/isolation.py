"""Suspends the caller's PyTorch context while a step is traced.

`scan` may be called under autocast, `no_grad`, inference mode, a function or dispatch mode, a
`torch.func` transform or saved-tensor hooks. None of those should see or change the tracer's work
on stand-ins, so `Caller` sets them aside. It brings them back for the ops on real closed-over
tensors, which are part of the caller's computation.

Only thread-local state is touched, so that tracing is safe from any thread. That is why modes are
pushed directly: entering a dispatch mode with `with` also sets flags that all threads share.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import _C
from torch._C import DispatchKey, DispatchKeySet, _autograd, _functorch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode

#: The dispatch keys of a new thread: these two are on, and autocast is off.
_USUAL_KEYS = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)
_AUTOCAST_KEYS = DispatchKeySet(DispatchKey.AutocastCPU).add(DispatchKey.AutocastCUDA)


class DispatchMode(TorchDispatchMode):
    """The base class of the tracer's dispatch modes. Activate one with `pushed`.

    PyTorch would wrap `__torch_dispatch__` to hide it from Dynamo, which has to import Dynamo. This
    class opts out of that.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class pushed:
    """A context manager that activates a dispatch mode, touching only this thread's stack."""

    def __init__(self, mode: DispatchMode) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        _C._push_on_torch_dispatch_stack(self._mode)

    def __exit__(self, *_: object) -> None:
        _C._pop_torch_dispatch_stack(None)


class _without_gradients:
    """A cheaper `torch.no_grad`, whose overhead exceeds the time of most ops that run in it."""

    def __enter__(self) -> None:
        self._was_enabled = torch.is_grad_enabled()
        _C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        _C._set_grad_enabled(self._was_enabled)


def allow_casts(x: Any) -> None:
    """Lets a step cast x, if it is one of the tensors that `torch.compile` traces with.

    Their `to`, which `float` and the like call, looks for the caller's dispatch mode before any
    function mode sees the call. That mode is set aside, so this gives x the ordinary `to`.
    """
    if type(x) is FunctionalTensor:
        vars(x)["to"] = types.MethodType(torch.Tensor.to, x)


class _Stacks(NamedTuple):
    """What was taken off PyTorch's thread-local stacks. Each list has its innermost item first."""

    function_modes: list[Any]
    dispatch_modes: list[Any]
    transforms: list[Any]
    saved_tensor_hooks: list[Any]
    jit_traces: list[Any]


def _take_stacks() -> _Stacks:
    """Empties the thread's stacks, and returns their contents for `_put_stacks` to restore."""
    stacks = _Stacks([], [], [], [], [])
    while _C._len_torch_function_stack():
        stacks.function_modes.append(_C._pop_torch_function_stack())
    while _C._len_torch_dispatch_stack():
        stacks.dispatch_modes.append(_C._pop_torch_dispatch_stack(None))
    while _functorch.get_dynamic_layer_stack_depth():
        stacks.transforms.append(_functorch.pop_dynamic_layer_stack())
    while hooks := _autograd._top_saved_tensors_default_hooks(True):
        stacks.saved_tensor_hooks.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    if jit_trace := _C._get_tracing_state():
        stacks.jit_traces.append(jit_trace)
        _C._set_tracing_state(None)  # type: ignore[attr-defined]
    return stacks


def _put_stacks(stacks: _Stacks) -> None:
    for mode in reversed(stacks.function_modes):
        _C._push_on_torch_function_stack(mode)
    for mode in reversed(stacks.dispatch_modes):
        _C._push_on_torch_dispatch_stack(mode)
    for transform in reversed(stacks.transforms):
        _functorch.push_dynamic_layer_stack(transform)
    for hooks in reversed(stacks.saved_tensor_hooks):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    for jit_trace in stacks.jit_traces:
        _C._set_tracing_state(jit_trace)  # type: ignore[attr-defined]


class Caller:
    """Sets the caller's context aside for the length of a `with` block.

    Inside, PyTorch acts as in a new thread: gradients are on, autocast is off, and no mode,
    transform or hook is active.
    """

    def __enter__(self) -> "Caller":
        self.is_grad_enabled = torch.is_grad_enabled()
        self._included = _C._dispatch_tls_local_include_set()
        self._excluded = _C._dispatch_tls_local_exclude_set()
        # Some guards act when they are made, so each is entered before the next one is made.
        self._guards: list[Any] = []
        self._hold(_C._ForceDispatchKeyGuard(_USUAL_KEYS, _AUTOCAST_KEYS))
        self._hold(_C._EnableTorchFunction())
        # Leaving inference mode also turns on both backward-mode and forward-mode gradients.
        self._hold(_C._InferenceMode(False))
        self._stacks = _take_stacks()
        # If the caller had nothing active, `resumed` only has to restore its grad mode.
        self._is_plain = self._included == _USUAL_KEYS and not any(self._stacks)
        return self

    def _hold(self, guard: Any) -> None:
        guard.__enter__()
        self._guards.append(guard)

    def __exit__(self, *_: object) -> None:
        _put_stacks(self._stacks)
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)

    @property
    def has_transforms(self) -> bool:
        return bool(self._stacks.transforms)

    def resumed(self) -> contextlib.AbstractContextManager[None]:
        """Restores the caller's context for a block of ops on real tensors. Autocast stays off."""
        if not self._is_plain or _C._are_functorch_transforms_active():
            return self._resumed()
        return contextlib.nullcontext() if self.is_grad_enabled else _without_gradients()

    @contextlib.contextmanager
    def _resumed(self) -> Iterator[None]:
        # Set aside what has been pushed since tracing began, such as a transform in the step.
        inner = _take_stacks()
        callers = self._stacks
        # `torch.func.grad` in the step disables saved-tensor hooks, and pushing one would raise.
        if inner.transforms and _autograd._saved_tensors_hooks_get_disabled_error_message():
            callers = callers._replace(saved_tensor_hooks=[])
        was_grad_enabled = torch.is_grad_enabled()
        try:
            with _C._ForceDispatchKeyGuard(self._included, self._excluded | _AUTOCAST_KEYS):
                _C._set_grad_enabled(was_grad_enabled and self.is_grad_enabled)
                _put_stacks(callers)
                try:
                    yield
                finally:
                    _take_stacks()
        finally:
            _C._set_grad_enabled(was_grad_enabled)
            _put_stacks(inner)
