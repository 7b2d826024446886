"""Records the `backward` of an `autograd.Function` that a step applies.

PyTorch tells no mode that a Function is applied. But its `forward` runs with forward-mode AD off,
which shows in the calls that it makes. The step is then recorded again, on stand-ins that require
gradients, so that each result of a Function has that Function's node as its `grad_fn`. The node
gives its inputs and runs its `backward`. For y = Spike.apply(x), the tape gets

    1 = gt(0, 0.0), 2 = float(1)           the forward, which passes no gradient
    3 = gradient_of(2)                     a placeholder for the gradient of y
    4 = mul(3, ...)                        the backward, which gives the gradient of x
    5 = with_backward(2, 3, [0], [4])      y from here on

`surrogate` lowers the two marker ops.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd.function import BackwardCFunction

from recurc.trace.isolation import Caller, pushed
from recurc.trace.outside import Outside
from recurc.trace.recorder import CallInfo, Recorder, is_used_by_apply
from recurc.trace.tape import Line, operands_of, tensors_in, user_line

_library = torch.library.Library("recurc_trace", "DEF")
_library.define("gradient_of(Tensor result) -> Tensor")
_library.define(
    "with_backward(Tensor result, Tensor gradient, Tensor[] inputs, Tensor[] gradients) -> Tensor"
)
_library.impl("gradient_of", torch.zeros_like, "CompositeExplicitAutograd")
_library.impl("with_backward", lambda result, *_: result.clone(), "CompositeExplicitAutograd")
GRADIENT_OF = torch.ops.recurc_trace.gradient_of.default
WITH_BACKWARD = torch.ops.recurc_trace.with_backward.default


class Application(NamedTuple):
    """One call of a Function's `apply`."""

    node: Any
    #: The results that have gradients, by their position among all that `forward` returned.
    results: dict[int, Tensor]
    #: The arguments that have gradients, in order.
    inputs: list[Tensor]

    @property
    def name(self) -> str:
        return self.node._forward_cls.__name__


def _find_applications(
    made: Sequence[Tensor], known: Sequence[Tensor], line: Line
) -> list[Application]:
    """The applications whose results are among `made`. Their inputs are looked for in `known`."""
    results: dict[Any, dict[int, Tensor]] = {}
    for x in made:
        if isinstance(x.grad_fn, BackwardCFunction):
            results.setdefault(x.grad_fn, {})[x.output_nr] = x
    by_edge = {(x.grad_fn, x.output_nr): x for x in known if x.grad_fn is not None}
    found = []
    for node, own in results.items():
        inputs = []
        for source, number in node.next_functions:
            if source is None:
                continue
            # The node of a leaf, such as a parameter, holds the tensor itself.
            argument = getattr(source, "variable", by_edge.get((source, number)))
            if argument is None:
                raise line.refuse(
                    f"{node._forward_cls.__name__} changes an argument in place, or its forward "
                    "does not use one; make it return a new tensor that it computes from them all"
                )
            inputs.append(argument)
        found.append(Application(node, own, inputs))
    return found


class FunctionRecorder(Recorder):
    """A recorder whose stand-ins require gradients, and which follows each Function's backward."""

    def __init__(self, call_info: CallInfo, outside: Outside) -> None:
        super().__init__(call_info, outside)
        #: The line of a forward whose backward is not yet on the tape.
        self._pending: Line | None = None
        self._is_in_backward = False
        #: The nodes whose backward is on the tape.
        self._nodes: set[Any] = set()

    def prepared(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        with Caller():
            # The step may change it in place, which autograd does not allow for a leaf.
            return x.requires_grad_().clone()

    def run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        def step_and_backwards() -> Any:
            returned = step(*arguments)
            self._record_backwards()
            return returned

        return super().run(step_and_backwards)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # At that access, only some of the Function's results have their `grad_fn`.
        if not is_used_by_apply(func):
            self._before_call(args)
        return super().__torch_function__(func, types, args, kwargs)

    def handle_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is not torch.ops.aten.detach.default or self._dispatched_call:
            if not torch._C._is_fwd_grad_enabled():
                self._before_call(args)
            return super().handle_op(op, args, kwargs)
        # Autograd detaches a result that a Function saves, and again when the backward reads it.
        return super().handle_op(torch.ops.aten.alias.default, args, kwargs)

    def _before_call(self, args: Any) -> None:
        if self._is_in_backward:
            return
        if torch._C._is_fwd_grad_enabled():
            self._record_backwards()
            return
        self._pending = self._pending or user_line()
        # Such a tensor does not say whether it requires a gradient, so it would silently get none.
        if any(map(_functorch.is_batchedtensor, tensors_in(args))):
            raise user_line().refuse(
                "an autograd.Function in a step cannot take a closed-over tensor that vmap maps "
                "over; pass that tensor as an input"
            )

    def _record_backwards(self) -> None:
        """Records the backward of each Function that has returned since the last other call."""
        if self._pending is None:
            return
        line, self._pending = self._pending, None
        self._is_in_backward = True
        # This may be reached from inside a mode or a transform, so those are set aside.
        with Caller(), torch.no_grad():
            known = [*self.tensors, *self.outside.seen]
            made = [x for x in self.tensors if x.grad_fn not in self._nodes]
            for application in _find_applications(made, known, line):
                self._record_backward(application, line)
        self._is_in_backward = False

    def _record_backward(self, application: Application, line: Line) -> None:
        node, results, name = application.node, application.results, application.name
        self._nodes.add(node)
        first_entry, outside_calls = len(self._entries), len(self.outside.calls)
        gradients = []
        for n, result in enumerate(node._input_metadata):
            if n in results:
                gradients.append(self._record(name, GRADIENT_OF, (results[n],), {}, line))
            else:
                gradients.append(self._record(name, torch.zeros, (tuple(result.shape),), {}, line))
        with self, pushed(self._ops):
            returned = _call_backward(application, gradients, line)
        pairs = [(x, y) for x, y in zip(application.inputs, returned, strict=True) if y is not None]
        lists = [x for x, _ in pairs], [y for _, y in pairs]
        for n, result in results.items():
            with torch.enable_grad():
                new = self._record(name, WITH_BACKWARD, (result, gradients[n], *lists), {}, line)
            # The step holds the old tensor, so that takes over the value id of the new one.
            value_id = self._value_ids[id(result)] = self._value_ids.pop(id(new))
            self.tensors[value_id] = result

        # In the loop of `verify`, autograd runs this backward on the real closed-over tensors, and
        # not on the random values that the spec is given in their place.
        closed_over = {leaf.value_id for leaf in self._leaves[len(self.call_info.requires_grad) :]}
        read = {n for entry in self._entries[first_entry:] for n in operands_of(entry)}
        if read & closed_over or len(self.outside.calls) > outside_calls:
            self.has_checkable_gradients = False


def _call_backward(application: Application, gradients: list[Tensor], line: Line) -> list[Any]:
    """The gradient of each of the application's inputs, or None."""
    node, name = application.node, application.name
    try:
        returned = node.apply(*gradients)
    except NotImplementedError as error:
        if "must implement" not in str(error):
            raise
        raise line.refuse(f"{name} has no backward; give it one, or use detach()") from None
    returned = returned if isinstance(returned, tuple) else (returned,)
    needed = [x for x, is_needed in zip(returned, node.needs_input_grad, strict=False) if is_needed]
    if len(needed) != len(application.inputs):
        raise line.refuse(f"the backward of {name} must return a value for each argument")
    return needed
