"""Computes the part of a step that depends only on closed-over tensors, outside the kernel.

An expression such as `torch.exp(-A)`, for a parameter A, is the same for every token. So PyTorch
runs it once in each call of `scan`, on the real tensors, and autograd differentiates it. The spec
takes the result as an input.

Any op may be used here, as long as running it once equals running it for each token. That rules out
random ops, and in-place changes to tensors that existed before the step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from recurc.trace.isolation import Caller, DispatchMode, allow_casts, pushed
from recurc.trace.tape import Line, map_arguments, share_memory, stand_in, tensors_in, user_line

CHANGES_OUTSIDE = "a step cannot change a tensor from outside; carry it as a state"


def refuse_if_random(op: OpOverload, name: str, line: Line) -> None:
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise line.refuse(f"{name} is random; draw the numbers beforehand, as an input")


def by_name(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An op's positional and keyword arguments, by their names in its schema."""
    return dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs


def _written_by(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an op changes in place."""
    given = by_name(op, args, kwargs)
    names = [x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
    # Batch norm updates its statistics, though its schema does not say so.
    if given.get("training"):
        names += ["running_mean", "running_var"]
    return tensors_in([given.get(name) for name in names])


#: The signatures of calls that had no side effects. These then skip the dispatch mode, which takes
#: longer than most ops do.
_pure_calls: set[tuple[Any, ...]] = set()
_MAX_PURE_CALLS = 4096
_SCALAR_TYPES = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)


def _signature(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """A key for a call that ignores which tensors it takes.

    Returns None if an argument is neither a tensor nor a scalar, such as a list.
    """
    signature = [function, *kwargs]
    for x in (*args, *kwargs.values()):
        if isinstance(x, Tensor):
            signature.append(Tensor)
        elif isinstance(x, _SCALAR_TYPES):
            signature.append(x)
        else:
            return None
    return tuple(signature)


class Call(NamedTuple):
    """A call that ran outside the kernel. `verify` reuses its result rather than rerunning it."""

    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    result: Any
    #: False if the step made the call under `no_grad`.
    has_gradient: bool


class Outside(DispatchMode):
    """Runs the step's calls on closed-over tensors, and collects the results that the spec reads.

    It is also a dispatch mode, under which it refuses an op with side effects before the op runs.
    """

    def __init__(self, caller: Caller, dtype: torch.dtype) -> None:
        self.caller = caller
        #: The working dtype, f32 or f64, in which floating tensors are computed.
        self.dtype = dtype
        self.calls: list[Call] = []
        #: The real tensors that traced calls use, in the order of their leaves on the tape.
        self.closed_over: list[Tensor] = []
        #: If repeating `calls` on other values would not repeat the step's work, the reason.
        self.obstacle: str | None = None
        #: By `id`, the tensors that the step has computed here.
        self._computed: dict[int, Tensor] = {}
        #: By `id`, each tensor that existed before the step, and its version in the working dtype.
        self._existing: dict[int, tuple[Tensor, Tensor]] = {}
        #: The name of the call that is running under this mode, and whether it has written in
        #: place.
        self._name, self._has_written = "", False

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a call on real tensors, in the caller's context and in the working dtype."""
        with self.caller.resumed():
            wide_args = map_arguments(self._in_working_type, args)
            wide_kwargs = map_arguments(self._in_working_type, kwargs) if kwargs else kwargs
            signature = _signature(function, args, kwargs)
            if signature in _pure_calls:
                result = function(*wide_args, **wide_kwargs)
            else:
                self._name, self._has_written = name, False
                with pushed(self):
                    result = function(*wide_args, **wide_kwargs)
                if signature and not self._has_written and len(_pure_calls) < _MAX_PURE_CALLS:
                    _pure_calls.add(signature)
        for x in tensors_in(result):
            allow_casts(x)
            if id(x) not in self._existing:
                self._computed[id(x)] = x
        self.calls.append(Call(function, args, kwargs, result, torch.is_grad_enabled()))
        if result is not None and not tensors_in(result):
            self.obstacle = f"the value of a closed-over tensor, through {name}"
        elif not torch._C._is_fwd_grad_enabled():
            self.obstacle = "an autograd.Function of closed-over tensors alone"
        return result

    def call_op(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Runs an ATen op that bypassed function modes. Autograd has already seen it."""
        self._name = op.overloadpacket.__name__
        self.obstacle = self.obstacle or f"a call of {self._name} that bypasses function modes"
        with self.caller.resumed(), torch._C._AutoDispatchBelowADInplaceOrView(), pushed(self):
            return op(*args, **kwargs)

    def _in_working_type(self, x: Any) -> Any:
        """Converts one argument: an existing floating tensor, or the dtype f32 itself."""
        if x is torch.float32:
            return self.dtype
        if not isinstance(x, Tensor) or id(x) in self._computed:
            return x
        if id(x) not in self._existing:
            wanted = self._working_type_of(x)
            wide = x if x.dtype == wanted else self._copy(x, wanted)
            self._existing[id(x)], self._existing[id(wide)] = (x, wide), (wide, wide)
        return self._existing[id(x)][1]

    def _working_type_of(self, x: Tensor) -> torch.dtype:
        if x.is_complex():
            return self.dtype.to_complex()
        return self.dtype if x.is_floating_point() else x.dtype

    def _copy(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if torch.is_grad_enabled() or not self.caller.is_grad_enabled:
            return x.to(dtype)
        # The copy is reused, so it needs its gradient even if its first use is under no_grad.
        with torch.enable_grad():
            return x.to(dtype)

    @property
    def seen(self) -> list[Tensor]:
        """Every real tensor that the step has used or computed."""
        existing = [x for x, _ in self._existing.values()]
        return [*self.closed_over, *existing, *self._computed.values()]

    def dtype_of(self, x: Tensor) -> torch.dtype:
        """The dtype that the step sees: f32 for floats, unless the step cast the tensor itself."""
        if x.is_complex():
            return torch.complex64
        is_cast = id(x) in self._computed and x.dtype != self.dtype
        return x.dtype if is_cast or not x.is_floating_point() else torch.float32

    def add_closed_over(self, x: Tensor) -> Tensor:
        """Makes a real tensor an input of the spec, and returns a stand-in for it."""
        self.closed_over.append(x)
        return stand_in(x.shape, self.dtype_of(x))

    def is_private(self, x: Tensor) -> bool:
        """Whether the step made x and nothing aliases it, so that it may be changed in place."""
        others = [*self._computed.values(), *(wide for _, wide in self._existing.values())]
        return id(x) in self._computed and not any(
            other is not x and share_memory(x, other) for other in others
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in op.tags:
            # In inference mode, dropout arrives undecomposed and is tagged as random even if its
            # probability is zero. Its decomposition shows whether it really draws numbers.
            with pushed(self):
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
            refuse_if_random(op, self._name, user_line())
        if op._schema.is_mutable or "batch_norm" in op.__name__:
            self._has_written = True
            # A tensor that existed before the step must not change. Nor may an input of the spec,
            # since the kernel reads it only after the step has returned.
            kept = [*self.closed_over, *(wide for _, wide in self._existing.values())]
            for x in _written_by(op, args, kwargs):
                if any(share_memory(x, other) for other in kept):
                    raise user_line().refuse(CHANGES_OUTSIDE)
        return op(*args, **kwargs)
