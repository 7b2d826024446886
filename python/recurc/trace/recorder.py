"""Runs a step on stand-ins for one token, and records its calls to PyTorch on a tape.

This happens in every call of `scan`, since only running the step shows which tensors and Python
values it closes over now. So this module is written for speed.

A call is *traced*, and goes on the tape, if it depends on the state or the inputs, or is a factory
such as `torch.eye`. Any other call depends only on closed-over tensors, and is handed to `Outside`.

There are two levels of recording. `Recorder`, a `TorchFunctionMode`, records most calls whole,
which is fast. It cannot follow `torch.func`, whose transforms wrap tensors and run backward passes
in C++. So calls on wrapped tensors go on to the dispatcher, where `_OpRecorder`, a dispatch mode,
records the ATen ops that they turn into. That mode also records any op that bypasses function
modes.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

from recurc.trace.arguments import Complex, parts_of
from recurc.trace.isolation import DispatchMode, pushed
from recurc.trace.outside import CHANGES_OUTSIDE, Outside
from recurc.trace.tape import (
    Entry,
    Leaf,
    Line,
    Tape,
    freeze,
    map_arguments,
    tensors_in,
    unwrapped,
    user_line,
    values_with_gradients,
)

_READS_DATA = "a step cannot branch on a tensor or read its value; use torch.where"
_NO_AUTOGRAD = "a step cannot use autograd directly; use torch.func.grad, or detach()"
_NO_HOOKS = "a step cannot hold a hook; put it on a tensor before or after the scan"

#: By name, the error for functions that would read a stand-in's meaningless data or autograd state,
#: where the user expects those of the real tensor.
_REFUSED_ON_STAND_INS = dict.fromkeys(
    (
        *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "apply_", "map_"),
        *("data_ptr", "storage", "untyped_storage", "__dlpack__", "__reduce_ex__", "__array__"),
        *("__bool__", "__float__", "__int__", "__index__", "__complex__", "__contains__"),
    ),
    _READS_DATA,
) | dict.fromkeys(("grad", "grad_fn", "is_leaf"), _NO_AUTOGRAD)
#: By name, the error for functions whose side effects a spec cannot have. They are refused on any
#: tensor, except one that a `torch.func` transform has wrapped.
_REFUSED = {
    **dict.fromkeys(("register_hook", "register_post_accumulate_grad_hook"), _NO_HOOKS),
    **dict.fromkeys(("backward", "retain_grad", "requires_grad_"), _NO_AUTOGRAD),
    "__set__": "a step cannot set an attribute of a tensor; compute a new tensor",
}
#: Functions whose result has a shape that depends on the values of their operand.
_SHAPED_BY_DATA = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"}
#: Functions that copy numbers out of a list of tensors, without telling the dispatcher.
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
#: These are traced although they have no traced operand. Their results become constants in the spec
#: rather than opaque inputs, so that an identity matrix, for example, can be simplified away.
_FACTORIES = {torch.eye, torch.zeros, torch.ones, torch.empty, torch.full, torch.arange}
#: The functions that `_refuse_if_it_reads` has to check.
_READERS = {*_REFUSED_ON_STAND_INS, *_SHAPED_BY_DATA, *_CONSTRUCTORS, "__getitem__", "where"}
#: Methods that are recorded as `to(dtype)`, so that all casts are handled alike.
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "double": torch.float64}
#: Attributes that return a view. Reading any other attribute only describes the tensor.
_VIEW_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag", "data"}
#: Methods that only describe a tensor, and so are not recorded.
_DESCRIBING_METHODS = {
    *("size", "dim", "ndimension", "numel", "nelement", "__len__", "__hash__", "get_device"),
    *("is_floating_point", "is_complex", "is_contiguous", "stride", "__repr__", "__format__"),
}
#: What a query may find changed about a tensor whose shape, type and device are the same.
_CHANGING_FACTS = {
    *("grad", "_grad", "grad_fn", "is_leaf", "retains_grad", "output_nr", "_base", "_version"),
    *("stride", "is_contiguous", "__repr__", "__format__"),
}
_CPU = torch.device("cpu")
_NO_KEYWORDS = freeze({}, {})
_version_of = operator.attrgetter("_version")


class CallInfo(NamedTuple):
    """The facts about the real call of `scan` that stand-ins do not carry."""

    device: torch.device
    #: The dtype of the outputs, which is that of the first input. A cast to it is taken as a cast
    #: to f32, so the step goes on in full precision.
    dtype: torch.dtype
    #: For each state and input, what `requires_grad` says.
    requires_grad: Sequence[bool]
    #: Whether the step may change the state or input of this number in place.
    may_change: Callable[[int], bool]
    #: `Arguments.inputs` and `Arguments.has_complex`.
    inputs: Sequence[Any]
    has_complex: bool


def is_used_by_apply(function: Any) -> bool:
    """Whether this gets or sets the attribute that `autograd.Function.apply` itself accesses."""
    return getattr(function, "__self__", None) is Tensor._backward_hooks


def _refuse_if_it_reads(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises if the call would expose the values of stand-ins, directly or through a shape."""
    if name in _REFUSED_ON_STAND_INS:
        raise user_line().refuse(_REFUSED_ON_STAND_INS[name])
    if name in _CONSTRUCTORS and not isinstance(args[-1], Tensor) and tensors_in(args[-1]):
        raise user_line().refuse(f"{name} would read these values; use torch.stack")
    is_masked = name == "__getitem__" and any(x.dtype == torch.bool for x in tensors_in(args[1]))
    lists_indices = name == "where" and len(args) + len(kwargs) == 1
    if is_masked or lists_indices or name in _SHAPED_BY_DATA:
        raise user_line().refuse(
            f"a step cannot hold this use of {name}, since its shape depends on values; "
            "use torch.where"
        )


class _OpRecorder(DispatchMode):
    """Hands the ATen ops that reach the dispatcher to `Recorder.handle_op`."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _C.DisableTorchFunction():
            return self._recorder.handle_op(op, args, kwargs or {})


class Recorder(TorchFunctionMode):
    """Builds the tape of one call of a step: `add_leaf` for each argument, `run`, then `finish`."""

    def __init__(self, call_info: CallInfo, outside: Outside) -> None:
        self.call_info, self.outside = call_info, outside
        #: The stand-ins, by value id.
        self.tensors: list[Tensor] = []
        #: Whether the step has read `requires_grad` of a stand-in.
        self.was_asked_for_gradients = False
        #: Whether the step has applied an `autograd.Function` to stand-ins. See `functions`.
        self.has_seen_function = False
        #: False if the loop in `verify` could not find the step's gradients on random values.
        self.has_checkable_gradients = True
        #: The numbers of the states and inputs that the step has changed in place.
        self.changed_arguments: list[int] = []
        self._leaves: list[Leaf] = []
        self._entries: list[Entry] = []
        #: The value id of each stand-in, by its Python `id`.
        self._value_ids: dict[int, int] = {}
        #: By `id`, each closed-over tensor that a traced call has used, and its stand-in.
        self._replacements: dict[int, tuple[Tensor, Tensor]] = {}
        #: The `id`s of the closed-over tensors whose stand-ins the step has changed in place, as in
        #: `y = bias.clone(); y += x`. They now depend on the token, so their later uses are traced.
        self._changed_in_place: set[int] = set()
        #: The leaves that have not been changed in place so far, by their number.
        self._unchanged: dict[int, Tensor] = {}
        #: While `_record_through_dispatcher` runs, the name and line of the user's call.
        self._dispatched_call: tuple[str, Line] | None = None
        self._default_dtype = torch.get_default_dtype()

    def adopt(self, x: Tensor) -> int:
        """Returns the value id of a stand-in, giving it the next one if it is new."""
        value_id = self._value_ids.setdefault(id(x), len(self.tensors))
        if value_id == len(self.tensors):
            self.tensors.append(x)
        return value_id

    def prepared(self, x: Tensor) -> Tensor:
        """The tensor to use for a new stand-in of a leaf. `FunctionRecorder` overrides this."""
        return x

    def add_leaf(self, x: Tensor) -> Tensor:
        if not x._version:
            self._unchanged[len(self._leaves)] = x
        self._leaves.append(Leaf(self.adopt(x), x.shape, x.dtype))
        return x

    def join_leaves(self, parts: Complex, line: Line) -> Tensor:
        """Records the complex tensor that the step sees in the place of two real leaves."""
        # The tensor is reused, so it needs its gradient even if its first use is under no_grad.
        with torch.enable_grad():
            joined = self._record("complex", torch.complex, tuple(parts), {}, line)
        # The result is a copy, so a change to it has to count as a change to the leaves.
        for number, x in self._unchanged.items():
            if x is parts.real:
                self._unchanged[number] = joined
        return joined

    def split_result(self, x: Tensor, line: Line) -> Complex:
        """Records the two real results that take the place of a complex one."""
        return Complex(*self._record("view_as_real", parts_of, (x,), {}, line))

    def run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the step with both recording modes active."""
        self._ops = _OpRecorder(self)
        try:
            with self, pushed(self._ops):
                return step(*arguments)
        finally:
            # Break the reference cycle, which would keep closed-over tensors and their autograd
            # graphs alive until the next garbage collection.
            del self._ops

    def stand_in_for(self, x: Tensor) -> Tensor:
        """x itself if it is a stand-in, and otherwise the stand-in of that closed-over tensor."""
        if id(x) in self._value_ids:
            return x
        if id(x) not in self._replacements:
            self._replacements[id(x)] = x, self._new_stand_in(x)
        return self._replacements[id(x)][1]

    def finish(self, results: Sequence[Tensor]) -> Tape:
        value_ids = tuple([self._value_ids[id(self.stand_in_for(x))] for x in results])
        return Tape(tuple(self._leaves), tuple(self._entries), value_ids)

    def _new_stand_in(self, x: Tensor) -> Tensor:
        if not self._is_transformed(x):
            parts = self.outside.call("view_as_real", parts_of, (x,), {}) if x.is_complex() else [x]
            with _C._DisableFuncTorch():
                stand_ins = map(self.outside.add_closed_over, parts)
                leaves = [self.add_leaf(self.prepared(part)) for part in stand_ins]
                if not x.is_complex():
                    return leaves[0]
                return self.join_leaves(Complex(*leaves), user_line())
        # A transform in the step has wrapped x. If the tensor inside is closed over, replace it
        # with its stand-in, and wrap that in the same way.
        wrapped = _functorch.get_unwrapped(x)
        inner, level = self.stand_in_for(wrapped), _functorch.maybe_get_level(x)
        if inner is wrapped:
            return x
        if _functorch.is_batchedtensor(x):
            return _functorch._add_batch_dim(inner, _functorch.maybe_get_bdim(x), level)
        return _functorch._wrap_for_grad(inner, level)

    def _is_transformed(self, x: Tensor) -> bool:
        """Whether a `torch.func` transform inside the step has wrapped x.

        A closed-over tensor that was wrapped by a transform around `scan` does not count.
        """
        if not _functorch.is_functorch_wrapped_tensor(x):
            return False
        if not self.outside.caller.has_transforms or id(unwrapped(x)) in self._value_ids:
            return True
        if _C._are_functorch_transforms_active():
            raise user_line().refuse(
                "a transform in a step cannot use a tensor that a transform around the scan has "
                "wrapped; pass that tensor as an input"
            )
        return False

    def _is_outside(self, x: Tensor) -> bool:
        """Whether x is a real tensor that does not depend on the state or the inputs."""
        return not (
            id(x) in self._value_ids or id(x) in self._changed_in_place or self._is_transformed(x)
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Suspend the op recorder, so that the ops inside this call are not recorded a second time.
        top = _C._pop_torch_dispatch_stack(None)
        try:
            if top is not self._ops:
                raise user_line().refuse("a step cannot enter a dispatch mode; put it around scan")
            if not _C._is_any_autocast_enabled():
                return self._handle_function(func, args, kwargs or {})
            # The caller's autocast is already off, so the step has turned it on. A step always
            # computes as if it were off.
            with _C._DisableAutocast():
                return self._handle_function(func, args, kwargs or {})
        finally:
            _C._push_on_torch_dispatch_stack(top)

    def _handle_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Answers, refuses, records or runs for real one call that the step makes to PyTorch."""
        name = getattr(function, "__name__", "a function")
        # Reading an attribute, such as `x.T` or `x.shape`, arrives as its descriptor's `__get__`.
        if name == "__get__":
            name = function.__self__.__name__
            if name not in _VIEW_ATTRIBUTES:
                return self._describe(name, function, args, kwargs)
        elif name in _DESCRIBING_METHODS:
            return self._describe(name, function, args, kwargs)
        elif name == "_set_grad_enabled" or (name == "__set__" and is_used_by_apply(function)):
            return function(*args, **kwargs)

        operands = tensors_in((args, *kwargs.values()) if kwargs else args)
        is_traced = not operands and function in _FACTORIES
        is_transformed = False
        for x in operands:
            if id(x) in self._value_ids or id(x) in self._changed_in_place:
                is_traced = True
            elif self._is_transformed(x):
                is_traced = is_transformed = True

        if not is_transformed and (name in _REFUSED or function is torch.autograd.grad):
            raise user_line().refuse(_REFUSED.get(name, _NO_AUTOGRAD))
        if name in _CASTS:
            function, args = Tensor.to, (args[0], _CASTS[name])
        elif name in ("to", "type_as") and len(operands) == 2 and self._is_outside(args[0]):
            # In `weight.to(x)`, x gives only a device and a dtype, so the call is not traced.
            device = operands[1].device if self._is_outside(operands[1]) else self.call_info.device
            function, args = Tensor.to, (args[0], device, self._dtype_of(operands[1]))
            kwargs, is_traced = {}, False
        if is_traced:
            if name in _READERS and function is not torch.autograd.grad:
                _refuse_if_it_reads(name, args, kwargs)
            # Record `.data` as `detach`, and keep stand-ins on the CPU whatever the step asks for.
            if name == "data":
                name, function = "detach", Tensor.detach
            elif name in ("cuda", "cpu"):
                return args[0]
            elif name == "to" and len(args) > 1 and isinstance(args[1], (str, int)):
                args = (args[0], _CPU, *args[2:])
            if "device" in kwargs or not operands:
                kwargs = kwargs | {"device": _CPU}
            is_transformed = is_transformed or _C._are_functorch_transforms_active()
            call = self._record_through_dispatcher if is_transformed else self._record
        else:
            call = self._call_outside

        result = call(name, function, args, kwargs)
        # A step computes as if PyTorch's default dtype were f32. If a result took another default,
        # cast it, or repeat a factory call with an explicit dtype. `Outside` reads f32 as its
        # working dtype.
        wanted = torch.float32 if is_traced else self.outside.dtype
        if self._default_dtype is not wanted and self._has_default_dtype(result, args, kwargs):
            if operands:
                result = call("to", Tensor.to, (result, torch.float32), {})
            else:
                result = call(name, function, args, kwargs | {"dtype": torch.float32})
        # A leaf's version counter shows an in-place change, even one made through a view.
        if is_traced and any(map(_version_of, self._unchanged.values())):
            self._check_changed_leaves()
        return result

    def _has_default_dtype(self, result: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the result has the default dtype only because no argument gave it another."""
        if not isinstance(result, Tensor) or result.dtype != self._default_dtype:
            return False
        given = [*args, *kwargs.values()]
        types = [self._dtype_of(x) for x in tensors_in(given)]
        return result.dtype not in types and not any(x is result.dtype for x in given)

    def _dtype_of(self, x: Tensor) -> torch.dtype:
        return x.dtype if id(unwrapped(x)) in self._value_ids else self.outside.dtype_of(x)

    def _describe(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Answers a query such as `x.dtype` or `x.device` as the real tensor would in a loop."""
        x = args[0]
        if name == "dtype":
            return self._dtype_of(x)
        if self._is_transformed(x):
            x = self.stand_in_for(x)
        elif id(x) not in self._value_ids:
            if name in _CHANGING_FACTS:
                self.outside.obstacle = f"the {name} of a closed-over tensor"
            return function(*args, **kwargs)
        elif name == "requires_grad":
            return self._requires_grad(x)
        elif name in _REFUSED_ON_STAND_INS:
            raise user_line().refuse(_REFUSED_ON_STAND_INS[name])
        device = self.call_info.device
        if name == "device":
            return device
        if name in ("is_cuda", "is_cpu"):
            return name == f"is_{device.type}"
        return function(x, *args[1:], **kwargs)

    def _requires_grad(self, x: Tensor) -> bool:
        """What `x.requires_grad` would be in a loop. It is worked out from the tape so far."""
        self.was_asked_for_gradients = True
        if not self.outside.caller.is_grad_enabled:
            return False
        flags = [
            *self.call_info.requires_grad,
            *(y.requires_grad for y in self.outside.closed_over),
        ]
        sources = {leaf.value_id for leaf, flag in zip(self._leaves, flags, strict=True) if flag}
        connected = values_with_gradients(self._entries, sources)
        return x.is_floating_point() and self._value_ids[id(x)] in connected

    def _check_changed_leaves(self) -> None:
        """Raises if the step has changed a leaf in place, and other code could see the change."""
        arguments = len(self.call_info.requires_grad)
        for number in [number for number, x in self._unchanged.items() if x._version]:
            del self._unchanged[number]
            if number >= arguments:
                real = self.outside.closed_over[number - arguments]
                if not self.outside.is_private(real):
                    raise user_line().refuse(CHANGES_OUTSIDE)
                self._changed_in_place.add(id(real))
            elif not self.call_info.may_change(number):
                raise user_line().refuse(
                    "this changes an argument in place that other tokens or arguments share; "
                    "clone it first, or carry it as a state"
                )
            else:
                self.changed_arguments.append(number)

    def _without_cast(self, x: Any) -> Any:
        """Replaces the outputs' dtype, as an argument, with f32. See `CallInfo.dtype`."""
        return torch.float32 if x is self.call_info.dtype else x

    def _for_stand_ins(self, x: Any) -> Any:
        """Adapts one argument of a call so that the call can run on stand-ins."""
        if isinstance(x, Tensor):
            return self.stand_in_for(x)
        return _CPU if type(x) is torch.device else self._without_cast(x)

    def _call_outside(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.call_info.dtype is not torch.float32:
            args, kwargs = map_arguments(self._without_cast, (args, kwargs))
        return self.outside.call(name, function, args, kwargs)

    def _record_through_dispatcher(
        self, name: str, function: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Lets the `torch.func` transforms turn a call into ATen ops, which `handle_op` records."""
        args, kwargs = map_arguments(self._for_stand_ins, (args, kwargs))
        self._dispatched_call = name, user_line()
        try:
            with pushed(self._ops):
                return function(*args, **kwargs)
        finally:
            self._dispatched_call = None

    def handle_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records an ATen op that has reached the dispatcher, or hands it to `Outside`."""
        name, line = self._dispatched_call or (op.overloadpacket.__name__, None)
        if op is torch.ops.aten.lift_fresh.default and self._dispatched_call:
            # This op marks a tensor that PyTorch has just made from Python numbers. Record it as a
            # constant, so that it is not taken for a closed-over tensor.
            [x] = args
            return self._record(name, torch.tensor, (x.tolist(),), {"dtype": x.dtype}, line)
        if op is torch.ops.aten._is_any_true.default:
            # Anomaly detection is asking whether a stand-in's gradient has a NaN. Always say no.
            return self._record(name, torch.tensor, (False,), {}, line)
        if op is torch.ops.aten.detach.default and self._dispatched_call and name != "detach":
            # Autograd detaches the tensors that it saves, and reattaches them later. Unlike a
            # `detach` by the user, this must not stop the gradient.
            op = torch.ops.aten.alias.default
        operands = tensors_in((args, *kwargs.values()))
        is_traced = any(
            id(x) in self._value_ids or id(x) in self._changed_in_place for x in operands
        )
        if is_traced or self._dispatched_call:
            return self._record(name, op, args, kwargs, line)
        return self.outside.call_op(op, args, kwargs)

    def _record(
        self, name: str, function: Any, args: Any, kwargs: dict[str, Any], line: Line | None = None
    ) -> Any:
        """Runs a call on stand-ins, and appends it to the tape."""
        line, value_ids = line or user_line(skipped=3), self._value_ids
        # Both of these turn forward-mode AD off, and nothing else does, which gives them away.
        if not _C._is_fwd_grad_enabled():
            if torch.is_inference_mode_enabled():
                raise line.refuse("a step cannot enter inference_mode; use no_grad or detach()")
            if self._dispatched_call:
                raise line.refuse("a transform in a step cannot hold an autograd.Function")
            self.has_seen_function = True
        # A fast path for `freeze`: most calls have only stand-ins as arguments.
        frozen_args: Any = tuple, tuple(map(value_ids.get, map(id, args)))
        if None in frozen_args[1]:
            args = map_arguments(self._for_stand_ins, args)
            frozen_args = tuple, tuple([freeze(x, value_ids) for x in args])
        frozen_kwargs = _NO_KEYWORDS
        if kwargs:
            kwargs = map_arguments(self._for_stand_ins, kwargs)
            frozen_kwargs = freeze(kwargs, value_ids)
        result = run_on_stand_ins(function, args, kwargs)
        made = tuple(map(self.adopt, tensors_in(result)))
        self._entries.append(
            Entry(function, frozen_args, frozen_kwargs, made, torch.is_grad_enabled(), name, line)
        )
        return result


def run_on_stand_ins(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function on stand-ins. If their zeros fail an integer division, retries with ones."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if "ZeroDivisionError" not in str(error):
            raise
    for x in tensors_in(args):
        x.data.masked_fill_(x == 0, 1)
    return function(*args, **kwargs)
