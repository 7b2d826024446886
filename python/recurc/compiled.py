"""`compile`: a step that is traced once, where `scan` runs it again in every call.

A call takes the shortest of three routes:

1. If nothing that the step can read has been replaced, and the arguments have a known fingerprint,
   it replays a launch as a built-in does. See `recurc.shortcut`.
2. Otherwise, if the step has been traced for such shapes, it repeats the work on closed-over
   tensors, and calls the spec.
3. Otherwise it traces the step, as `scan` does.
"""

import functools
import operator
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as modules
from torch.utils import _pytree as pytree

from recurc import settings
from recurc.fingerprint import fingerprint
from recurc.launch import MAX_CACHED_LAUNCHES, launch_log
from recurc.launcher import picker
from recurc.observers import is_observed, records_gradients
from recurc.parallel import ContextParallel
from recurc.scanning import Input, Options, run, scan
from recurc.shortcut import run_and_learn
from recurc.slots import Slots
from recurc.trace.arguments import Arguments
from recurc.trace.prelude import Prelude
from recurc.trace.tracing import MAX_CACHED_SPECS, Traced, trace
from recurc.trace.watch import Watch


class _Trace(NamedTuple):
    traced: Traced
    prelude: Prelude
    #: The numbers of the arguments that the step changes in place.
    changed_arguments: list[int]


class _Cache:
    """All that has been learned about a step since something that it reads was last replaced."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.watch = Watch(step)
        #: By `_key_of`.
        self.traces: dict[Any, _Trace] = {}
        #: By fingerprint and settings, a function that replays the launch on the fingerprint's
        #: tensors. None means that there is no shortcut.
        self.shortcuts: dict[Any, Callable[[tuple[Tensor, ...]], Any] | None] = {}


def _key_of(arguments: Arguments, watched: Sequence[Tensor]) -> Any:
    """All that a step can find out about its tensors. That leaves out the batch and the length."""
    states = arguments.states
    own_shapes = [x.shape[2 if n < states else 3 :] for n, x in enumerate(arguments.tensors)]
    return (
        None if isinstance(arguments.state, Tensor) else pytree.tree_structure(arguments.state),
        # As text, because as numbers 1 equals 1.0 and True, and 0.0 equals -0.0.
        repr(arguments.inputs),
        torch.is_grad_enabled(),
        arguments.may_view_states,
        *arguments.leading,
        *own_shapes,
        *[(x.dtype, x.device, x.requires_grad) for x in (*arguments.tensors, *watched)],
        *[x.shape for x in watched],
    )


def _check(
    state: Any,
    *inputs: Input,
    reverse: bool = False,
    form: settings.Form = "auto",
    cu_seqlens: Tensor | None = None,
    slots: Slots | None = None,
    parallel: ContextParallel | None = None,
) -> tuple[Arguments, Options]:
    """Checks the arguments of a call of `CompiledStep.forward`."""
    options = Options(settings.current, form, reverse, cu_seqlens, slots, parallel)
    return options.check(state, inputs), options


# Python names the function in its error for a missing or unknown argument.
_check.__qualname__ = "CompiledStep.forward"


def _is_plain_call(module: "CompiledStep") -> bool:
    """Whether `nn.Module.__call__` would do nothing but call `CompiledStep.forward`.

    It does more for hooks and after `module.compile()`. Tools such as `torch.fx` replace it, and
    others replace `forward`, in a subclass or on the instance.
    """
    own = module.__dict__
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
        or "_compiled_call_impl" in own
        or "forward" in own
        or type(module) is not CompiledStep
        or modules.Module.__call__ is not modules.Module._wrapped_call_impl
    )


class CompiledStep(torch.nn.Module):
    """A step that is traced once for each set of shapes. `recurc.compile` makes one.

    Call it as `recurc.scan`, without the step. If the step is a module, it is the submodule `step`.
    A copy or a pickle holds the step alone, and traces it again when it is first called.
    """

    #: Lets `scan` and `explain`, which this module imports, recognize the class.
    _is_compiled_step = True

    def __init__(self, step: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(step):
            raise TypeError(f"the step is {type(step).__name__}; expected a function or a module")
        self.step = step
        # The prefix keeps `capture` out of these, if a step can reach this module.
        self._recurc_cache: _Cache | None = None
        self._recurc_latest: Traced | None = None
        self._has_warned = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_recurc_cache": None, "_recurc_latest": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Skips `nn.Module.__call__` where that would only call `forward`.

        Its two layers of Python, and `forward`'s own, add a tenth to the time of a decode.
        """
        if is_observed() or not _is_plain_call(self) or launch_log.launches is not None:
            return super().__call__(*args, **kwargs)
        return self._run(args, kwargs)

    def forward(
        self,
        state: Any,
        *inputs: Input,
        reverse: bool = False,
        form: settings.Form = "auto",
        cu_seqlens: Tensor | None = None,
        slots: Slots | None = None,
        parallel: ContextParallel | None = None,
    ) -> tuple[Any, Any]:
        """Returns the final state and the outputs. `recurc.scan` describes the arguments."""
        keywords: dict[str, Any] = {
            "reverse": reverse,
            "form": form,
            "cu_seqlens": cu_seqlens,
            "slots": slots,
            "parallel": parallel,
        }
        # Tracers and transforms bring tensors of their own, which must not be kept.
        if is_observed() or launch_log.launches is not None:
            return scan(self.step, state, *inputs, **keywords)
        return self._run((state, *inputs), keywords)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes the shortest route for a call of `forward` that nothing observes."""
        # For a submodule, `self.step` would run `nn.Module.__getattr__`, which is slow.
        cache, step = self._recurc_cache, self._modules.get("step") or self.step
        if cache is None or cache.watch.step is not step or not cache.watch.holds():
            cache = self._recurc_cache = _Cache(step)
        described = fingerprint(cache.watch.tensors + args, kwargs, records_gradients())
        if described is not None:
            digest, tensors, _ = described
            if replay := cache.shortcuts.get((digest, settings.current)):
                return replay(tensors)
        return self._run_spec(cache, described, *_check(*args, **kwargs))

    def _run_spec(
        self,
        cache: _Cache,
        described: tuple[bytes, tuple[Tensor, ...], bool] | None,
        arguments: Arguments,
        options: Options,
    ) -> Any:
        """Runs a call that has no shortcut, and learns one if its fingerprint is new."""
        found, closed_over, is_kept = self._find_or_trace(cache, arguments)
        call = functools.partial(run, found.traced, arguments, closed_over, options)
        if described is None or not is_kept:
            return call()
        digest, tensors, is_differentiated = described
        key = digest, options.settings
        if key in cache.shortcuts:
            return call()
        # The step need not read every tensor that it can reach, and the launch gets only those.
        used = [*sorted(found.prelude.used), *range(len(cache.watch.tensors), len(tensors))]
        pick = picker(used)
        result, shortcut = run_and_learn(call, pick(tensors), is_differentiated)
        if len(cache.shortcuts) >= MAX_CACHED_LAUNCHES:
            cache.shortcuts.clear()
        if shortcut is None:
            cache.shortcuts[key] = None
        elif len(used) == len(tensors):
            cache.shortcuts[key] = shortcut.replay
        else:
            cache.shortcuts[key] = lambda given: shortcut.replay(pick(given))
        return result

    def _find_or_trace(
        self, cache: _Cache, arguments: Arguments
    ) -> tuple[_Trace, list[Tensor], bool]:
        """Returns a trace, its closed-over inputs, and whether it serves later calls too."""
        watched = cache.watch.tensors
        key = _key_of(arguments, watched)
        found = cache.traces.get(key)
        if found is not None and all(map(arguments.may_change, found.changed_arguments)):
            closed_over = found.prelude.run(watched)
            if closed_over is not None:
                return found, closed_over, True

        traced, recorder = trace(self.step, arguments)
        self._recurc_latest = traced
        prelude = Prelude(recorder.outside, watched)
        found = _Trace(traced, prelude, recorder.changed_arguments)
        obstacle = cache.watch.obstacle or prelude.obstacle
        if obstacle and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{traced.line}: this step is traced again in every call, since it depends on "
                f"{obstacle}; compute that beforehand, and close over tensors and numbers",
                stacklevel=1,
            )
        is_kept = not obstacle and self._survives_tracing(cache)
        if is_kept:
            if len(cache.traces) >= MAX_CACHED_SPECS:
                cache.traces.clear()
            cache.traces[key] = found
        return found, recorder.outside.closed_over, is_kept

    def _survives_tracing(self, cache: _Cache) -> bool:
        """Accepts what the step itself has changed while it ran, such as a count of its calls.

        `verify` has checked that this does not alter its results. Returns False if it has changed
        which tensors it can reach, since the traces refer to those by position.
        """
        if cache.watch.holds():
            return True
        watch, before = Watch(self.step), cache.watch.tensors
        is_same = len(watch.tensors) == len(before) and all(
            map(operator.is_, watch.tensors, before)
        )
        if watch.obstacle or not is_same:
            return False
        cache.watch = watch
        return True

    def save(
        self, path: str | os.PathLike[str], *arguments: Any, cu_seqlens: Tensor | None = None
    ) -> None:
        """Writes the step as a spec for `recurc.load`, whose inputs have the step's own names.

        Args:
            arguments: A state and inputs, of which only the shapes and types matter. Without them,
                the spec is the one that was traced last.
        """
        traced = self._recurc_latest
        if arguments:
            traced, _ = trace(self.step, Arguments(arguments[0], arguments[1:], cu_seqlens, True))
        if traced is None:
            raise ValueError(
                "the step has not been traced yet; call it first, or give `save` a state and inputs"
            )
        Path(path).write_text(traced.spec.program.text)


def compile(step: Callable[..., Any]) -> CompiledStep:
    """Makes a scan of `step` that traces it once for each set of shapes, and not in every call.

    `compile(step)(state, *inputs)` gives what `scan(step, state, *inputs)` does, and takes about as
    long on the host as a built-in. Each call reads the present values of the tensors that the step
    closes over. If a variable or an attribute that it can read has been replaced, it is traced
    again.
    """
    return step if isinstance(step, CompiledStep) else CompiledStep(step)
