"""Runs a call and its backward pass without PyTorch's dispatcher, when nothing has to see them.

A custom op that is written in Python crosses between Python and C++ several times, and converts all
its arguments each time. That takes longer than the kernels of a short sequence. So an eager call is
*bound* once for each fingerprint of its arguments: checked, compiled, and tied to a launch. A later
call with that fingerprint only allocates its outputs and launches. If it needs gradients, it does
so inside one `autograd.Function`, whose backward pass is bound in the same way.

The custom ops of `recurc.library` launch the same kernels. They take every call that a tracer or a
transform observes, or whose tensors are not plain.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurc.fingerprint import fingerprint
from recurc.interface import Options, Tensors
from recurc.launch import MAX_CACHED_LAUNCHES, Logged, launch_log
from recurc.launcher import Launcher, picker
from recurc.library import CustomOps, node_class
from recurc.observers import is_observed, records_gradients
from recurc.residuals import RESIDUALS
from recurc.settings import Settings
from recurc.sliced import Sliced, WholeGradient

Gradients = tuple[Tensor | None, ...]


class _Node(torch.autograd.Function):
    """One bound call in the autograd graph.

    Its inputs are the call, the call's tensors, and then the whole tensors that any of those are
    slices of. See `recurc.sliced`.
    """

    @staticmethod
    def forward(ctx: Any, call: "BoundCall", *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, inputs = call, tensors[: len(call.inputs)]
        ctx.set_materialize_grads(False)
        outputs = call.launcher(inputs)
        count = len(call.outputs)
        # Beyond its outputs, a launch may return its residuals.
        ctx.save_for_backward(*inputs, *outputs[count:])
        return outputs[:count]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        return ctx.call.backward(ctx.saved_tensors, gradients)


class BoundCall:
    """The launches of all calls that have one fingerprint.

    It holds no tensors, so any number of threads and autograd graphs may share it.

    Args:
        node: The class of its autograd nodes, or None if the call needs no gradients.
    """

    def __init__(
        self,
        ops: CustomOps,
        node: Any,
        tensors: Tensors,
        options: Options,
        final_state: bool,
        settings: str,
        sliced: Sequence[Sliced],
    ) -> None:
        self._ops, self._options, self._settings = ops, options, settings
        #: The names of the inputs and of the outputs, in the order that `run` uses.
        self.inputs, self.outputs = tuple(tensors), ops.interface.wanted(options, final_state)
        room = 0 if node is None else ops.residual_room(tensors, options, settings)
        self._launch = ops.bind_forward(tensors, options, self.outputs, settings, room)
        #: The names of the tensors that its node saves.
        self._saved = (*self.inputs, RESIDUALS) if room else self.inputs
        self.launcher = self._launch.launcher
        # In PyTorch 2.11, `Function.apply` is a wrapper in Python that prepares for `torch.func`.
        # No transform is active in an eager call, so this is the C++ method that it wraps.
        self._apply: Any = None
        if node is not None:
            self._apply = super(torch.autograd.Function, node).apply  # type: ignore[misc]
        #: The inputs that get gradients.
        self._wanted = [name for name, x in tensors.items() if x.requires_grad]
        self._wholes = [WholeGradient(x, tensors) for x in sliced]
        #: The inputs whose gradients are written into those of whole tensors.
        self._slices = [name for whole in self._wholes for name in whole.views]
        # Given None and then the gradients that a launch allocates, this arranges them as the
        # node's inputs are, up to the whole tensors.
        allocated = [name for name in self._wanted if name not in self._slices]
        places = {name: i for i, name in enumerate(allocated, 1)}
        self._spread = picker([0, *[places.get(name, 0) for name in self.inputs]])
        #: By the fingerprint of the saved inputs and the outputs' gradients.
        self._backward_launchers: dict[bytes, Launcher] = {}

    def run(self, inputs: tuple[Tensor, ...], wholes: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        """Runs the forward pass on tensors that have this call's fingerprint."""
        if self._apply is None:
            outputs = self.launcher(inputs)
        else:
            outputs = self._apply(self, *inputs, *wholes)
        if launch_log.launches is not None:
            differentiated = None if self._apply is None else self
            launch_log.launches.append(Logged(self._launch, inputs, outputs, differentiated))
        return outputs

    def backward(self, inputs: tuple[Tensor, ...], gradients: Gradients) -> Gradients:
        """Takes what the node saved and its outputs' gradients, and returns those of its inputs."""
        # With `create_graph=True`, gradients are enabled here. The custom op then leaves a node in
        # the graph, which raises if a second derivative is asked of it.
        if is_observed() or torch.is_grad_enabled():
            return self._backward_by_op(inputs, gradients)
        # `CustomOps.bind_backward` says why gradients are made contiguous.
        gradients = tuple([None if x is None else x.contiguous() for x in gradients])
        # The forward pass's fingerprint does not vouch for the saved inputs. A saved-tensor hook,
        # such as one that offloads them, may return them with other strides or another class.
        described = fingerprint((inputs, gradients), {}, False)
        if described is None:
            return self._backward_by_op(inputs, gradients)
        key, tensors, _ = described
        wholes, slices = [], []
        for gradient in self._wholes:
            whole, views = gradient.new()
            wholes.append(whole)
            slices += views
        launcher = self._backward_launchers.get(key)
        if launcher is None:
            if all(x is None for x in gradients):
                return (None,) * (1 + len(self.inputs) + len(wholes))
            launcher = self._bind_backward(inputs, gradients, slices)
            self._backward_launchers[key] = launcher
        return *self._spread((None, *launcher((*tensors, *slices)))), *wholes

    def _bind_backward(
        self, inputs: tuple[Tensor, ...], gradients: Gradients, slices: Sequence[Tensor]
    ) -> Launcher:
        tensors = dict(zip(self._saved, inputs, strict=True))
        for name, x in zip([*self.outputs, *self._slices], [*gradients, *slices], strict=True):
            if x is not None:
                tensors[f"grad_{name}"] = x
        launch = self._ops.bind_backward(
            tensors, self._options, self._wanted, self._settings, self._launch.residuals
        )
        return launch.launcher

    def _backward_by_op(self, inputs: tuple[Tensor, ...], gradients: Gradients) -> Gradients:
        tensors = dict(zip(self._saved, inputs, strict=True))
        given = dict(zip(self.outputs, gradients, strict=True))
        found = self._ops.differentiate(tensors, self._options, given, self._wanted, self._settings)
        # Here each slice gets a gradient of its own, and autograd joins them.
        return None, *[found.get(name) for name in self.inputs], *[None] * len(self._wholes)


class EagerCalls:
    """Runs the eager calls of one spec, and caches a `BoundCall` for each fingerprint."""

    def __init__(self, ops: CustomOps) -> None:
        self._ops = ops
        self._node = node_class(ops.forward, _Node)
        self._calls: dict[bytes, BoundCall] = {}

    def run(
        self,
        tensors: Tensors,
        options: Options,
        final_state: bool,
        settings: str,
        sliced: Sequence[Sliced],
    ) -> Tensors | None:
        """Returns the outputs by name, or None if the call has to go through the custom op."""
        if is_observed():
            return None
        # The custom op saves its tensors in this order too. Activation checkpointing matches saved
        # tensors by their order, and may recompute a call by the other route.
        tensors = {name: tensors[name] for name in self._ops.names if name in tensors}
        # Gradients come back from a Vulkan device as whole buffers, which would overwrite the
        # neighbours of a slice.
        if sliced and Settings.parse(settings).backend == "vulkan":
            sliced = ()
        others = bool(final_state), settings, *options.items(), *sliced
        described = fingerprint(others, tensors, records_gradients())
        if described is None:
            return None
        key, found, is_differentiated = described
        wholes, inputs = found[: len(sliced)], found[len(sliced) :]
        call = self._calls.get(key)
        if call is None:
            node = self._node if is_differentiated else None
            call = BoundCall(self._ops, node, tensors, options, final_state, settings, sliced)
            if len(self._calls) >= MAX_CACHED_LAUNCHES:
                self._calls.clear()
            self._calls[key] = call
        return dict(zip(call.outputs, call.run(inputs, wholes), strict=True))
