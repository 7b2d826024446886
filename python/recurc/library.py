"""Registers a spec with PyTorch as three custom ops in `torch.ops.recurc`.

- NAME is the forward pass.
- NAME_backward computes the gradients of the inputs. Autograd saves the inputs for it, and for a
  few long sequences the residuals that `recurc.residuals` describes.
- NAME_inplace is the forward pass on a pool of state slots, which it mutates.

Each op has a fake implementation too, so that `torch.compile` and `torch.export` can trace it. The
first two also work under `torch.func.grad`, and have a rule for `vmap` in `recurc.batching`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from recurc.batching import run_batched
from recurc.interface import Options, Tensors, is_state
from recurc.launch import Launch, Request, Runner
from recurc.observers import may_have_tangents
from recurc.residuals import RESIDUALS, residual_room
from recurc.unused import refuse_unused

SLOT_TENSORS = ("state_slots", "final_slots", "checkpoint_slots", "accepted")
NO_GRADIENTS_IN_PLACE = (
    "'slots' updates a pool in place, which has no gradients; "
    "call it under torch.no_grad(), or pass plain states"
)
#: PyTorch's dispatcher does not support an op with more arguments than this.
MAX_OP_ARGUMENTS = 64

_library = torch.library.Library("recurc", "FRAGMENT")


def _raise_for_second_derivative(x: Tensor, gradients: list[Tensor], name: str) -> NoReturn:
    raise NotImplementedError(f"{name} has no second derivative; detach its gradients")


def _raise_for_mapped_pool(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "'slots' updates a pool in place, which vmap cannot; pass plain states"
    )


# This op stands for the second derivative in x, and raises only when it runs. `torch.compile`
# traces the backward pass of a `torch.func.grad` in advance, whether or not it is ever needed.
_library.define("no_second_derivative(Tensor x, Tensor[] gradients, str name) -> Tensor")
_library.impl("no_second_derivative", _raise_for_second_derivative, "CompositeExplicitAutograd")
torch.library.register_fake(
    "recurc::no_second_derivative", lambda x, *_: torch.empty_like(x), lib=_library
)


class _Node(_SingleLevelFunction):
    """One call of a custom op in the autograd graph.

    `torch.func` dispatches an op once for each transform, and so runs its autograd kernel once for
    each level of `grad`. The node must belong to that level alone, as those of PyTorch's own ops
    do. An `autograd.Function` would start again from the innermost transform.
    """

    @staticmethod
    def forward(
        ctx: Any,
        run: Callable[[], tuple[list[Tensor], Tensor | None]],
        differentiate: Callable[..., Any],
        *inputs: Any,
    ) -> tuple[Tensor, ...]:
        outputs, residuals = run()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in inputs], residuals)
        ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]
        ctx.differentiate = differentiate
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        *tensors, residuals = ctx.saved_tensors
        saved = zip(tensors, ctx.constants, strict=True)
        inputs = [constant if tensor is None else tensor for tensor, constant in saved]
        return (
            None,
            None,
            *ctx.differentiate(inputs, ctx.needs_input_grad[2:], gradients, residuals),
        )


def node_class(op: OpOverload, base: type[_SingleLevelFunction]) -> Any:
    """A subclass named after the op. Profiles and anomaly reports show a node by its class."""
    return type(op.name().replace("::", "_"), (base,), {})


def _register_autograd(
    op: OpOverload,
    differentiate: Callable[..., Any] | None,
    ask_for_residuals: Callable[[Sequence[Any]], list[Any] | None] = lambda _: None,
) -> None:
    """Registers an op's autograd kernel, which raises an error for forward-mode AD.

    `torch.library.register_autograd` is not used, because it silently drops forward-mode tangents.

    Args:
        differentiate: Takes the op's inputs, whether each needs a gradient, the gradients of its
            outputs and its residuals, and returns the gradients of the inputs. It is None for the
            in-place op, which cannot be differentiated.
        ask_for_residuals: Takes the op's inputs, and returns those with which its last output is
            its residuals, or None if it is to keep none.
    """
    node = node_class(op, _Node)

    def kernel(keys: torch.DispatchKeySet, *inputs: Any) -> Any:
        def run(arguments: Sequence[Any]) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        def run_for_gradients() -> tuple[list[Tensor], Tensor | None]:
            arguments = ask_for_residuals(inputs)
            if arguments is None:
                return run(inputs), None
            *outputs, residuals = run(arguments)
            return outputs, residuals

        def run_for_outer_levels() -> tuple[list[Tensor], Tensor | None]:
            # The node has turned both kinds of gradient off. The transforms around this one need
            # them on, to record the call or to refuse it. Residuals do not fit a mapped call.
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
                return run(inputs), None

        if may_have_tangents():
            _refuse_tangents(inputs)
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)):
            return run(inputs)
        if differentiate is None:
            raise NotImplementedError(NO_GRADIENTS_IN_PLACE)
        if not torch._C._are_functorch_transforms_active():
            return list(node.apply(run_for_gradients, differentiate, *inputs))
        with enable_single_level_autograd_function():
            return list(node.apply(run_for_outer_levels, differentiate, *inputs))

    _library.impl(op, kernel, "Autograd", with_keyset=True)


def _refuse_tangents(inputs: Sequence[Any]) -> None:
    for x in inputs:
        # PyTorch has only one dual level.
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x, level=0).tangent is not None:
            raise NotImplementedError(
                "recurc has no forward-mode derivatives; use the backward pass"
            )


class CustomOps:
    """Defines and implements the three custom ops of one spec.

    The ops start with the same arguments: the spec's inputs, `cu_seqlens`, the spec's options, and
    the settings as text. Each then has a few of its own.

    Args:
        has_plain_names: Whether the spec's names are known to be valid in an op's schema, as those
            of the built-ins are. Otherwise the arguments are called arg0, arg1 and so on.
    """

    def __init__(self, name: str, runner: Runner, has_plain_names: bool) -> None:
        self.runner, self.interface = runner, runner.interface
        inputs, options = self.interface.inputs, self.interface.options
        #: The tensor arguments in schema order, with the required ones first.
        self.names = [*sorted(inputs, key=lambda x: inputs[x]["optional"]), "cu_seqlens"]
        #: How many arguments the three ops have in common.
        self.common_count = len(self.names) + len(options) + 1
        self.token_outputs = [x for x in self.interface.outputs if x in self.interface.with_tokens]
        # The backward op adds the outputs' gradients and `wanted`; the in-place op the slots,
        # `pad` and `every`.
        longest = self.common_count + max(len(self.interface.outputs) + 1, len(SLOT_TENSORS) + 2)
        if longest > MAX_OP_ARGUMENTS:
            raise NotImplementedError(
                f"{self.interface.name} has {len(inputs)} inputs, {len(options)} options and "
                f"{len(self.interface.outputs)} outputs, which is {longest - MAX_OP_ARGUMENTS} "
                "more than fit an op of PyTorch; join some tensors along a feature axis"
            )

        # `own` declares the arguments that only this op has.
        def schema(own: str, mutates: bool = False) -> str:
            kinds = []
            for index, x in enumerate(self.names):
                kind = f"Tensor(a{index}!)" if mutates and is_state(x) else "Tensor"
                kinds.append(f"{kind}?" if x not in inputs or inputs[x]["optional"] else kind)
            kinds += ["bool?" if x["boolean"] else "float?" for x in options.values()]
            # A user's names may be keywords, or start with a digit.
            labels = [
                x.replace(".", "_") if has_plain_names else f"arg{i}"
                for i, x in enumerate([*self.names, *options])
            ]
            listed = [
                f"{kind} {label}=None" if kind.endswith("?") else f"{kind} {label}"
                for kind, label in zip(kinds, labels, strict=True)
            ]
            # PyTorch cannot functionalize an op that both mutates and returns a list.
            results = (
                f"({', '.join(['Tensor'] * len(self.token_outputs))})" if mutates else "Tensor[]"
            )
            return f'({", ".join(listed)}, str settings="", {own}) -> {results}'

        def define(op: str, signature: str, real: Any, fake: Any) -> Any:
            _library.define(op + signature)
            _library.impl(op, real, "CompositeExplicitAutograd")
            torch.library.register_fake(f"recurc::{op}", fake, lib=_library)
            return getattr(torch.ops.recurc, op).default

        gradients = "".join(f"Tensor? grad{i}=None, " for i in range(len(self.interface.outputs)))
        slots = "".join(f"Tensor? {x}=None, " for x in SLOT_TENSORS)
        #: Residuals take one more argument, so the very largest specs do without them.
        self._has_residuals = longest < MAX_OP_ARGUMENTS
        residuals = ", Tensor? residuals=None" if self._has_residuals else ""
        self.forward = define(
            name,
            schema("bool final_state=True, SymInt residuals=0"),
            self._forward,
            self._fake_forward,
        )
        self.backward = define(
            f"{name}_backward",
            schema(f'{gradients}str wanted=""{residuals}'),
            self._backward,
            self._fake_backward,
        )
        self.inplace = define(
            f"{name}_inplace",
            schema(f"{slots}int pad=-1, int every=0", True),
            self._inplace,
            self._fake_inplace,
        )
        _register_autograd(self.forward, self._autograd_formula, self._ask_for_residuals)
        _register_autograd(self.backward, self._refuse_second_derivative)
        _register_autograd(self.inplace, None)
        torch.library.register_vmap(self.forward, self._mapped_forward, lib=_library)
        torch.library.register_vmap(self.backward, self._mapped_backward, lib=_library)
        torch.library.register_vmap(self.inplace, _raise_for_mapped_pool, lib=_library)

    def arguments(self, tensors: Tensors, options: Options, settings: str) -> list[Any]:
        """The positional arguments that all three ops start with."""
        return [
            *[tensors.get(name) for name in self.names],
            *[options.get(name) for name in self.interface.options],
            settings,
        ]

    def _unpack(
        self, arguments: Sequence[Any], *defaults: Any
    ) -> tuple[Tensors, dict[str, bool | float], str, list[Any]]:
        """Splits an op's arguments into tensors, options, settings and the op's own arguments.

        The dispatcher leaves out trailing arguments that have their default values, so those are
        filled in. `defaults` are the defaults of the op's own arguments.
        """
        all_defaults: list[Any] = [*[None] * (self.common_count - 1), "", *defaults]
        full = [*arguments, *all_defaults[len(arguments) :]]
        tensors = {name: x for name, x in zip(self.names, full, strict=False) if x is not None}
        values = zip(self.interface.options, full[len(self.names) :], strict=False)
        options = {name: x for name, x in values if x is not None}
        return tensors, options, full[self.common_count - 1], full[self.common_count :]

    def _forward(self, *arguments: Any) -> list[Tensor]:
        tensors, options, settings, (final_state, room) = self._unpack(arguments, True, 0)
        wanted = self.interface.wanted(options, final_state)
        return self.bind_forward(tensors, options, wanted, settings, room).run(tensors)

    def residual_room(self, tensors: Tensors, options: Options, settings: str) -> int:
        """The length of the residuals that a call with gradients saves, by either route."""
        return (
            residual_room(self.interface, tensors, options, settings) if self._has_residuals else 0
        )

    def _ask_for_residuals(self, arguments: Sequence[Any]) -> list[Any] | None:
        tensors, options, settings, (final_state, _) = self._unpack(arguments, True, 0)
        room = self.residual_room(tensors, options, settings)
        return [*self.arguments(tensors, options, settings), final_state, room] if room else None

    def bind_forward(
        self, tensors: Tensors, options: Options, wanted: tuple[str, ...], settings: str, room: int
    ) -> Launch:
        """The forward op's launch. It returns the `wanted` outputs, then any residuals."""
        request = Request(tuple(options.items()), wanted, settings, residuals=room)
        refuse_unused(self.runner, tuple(tensors), request.values)
        return self.runner.bind(tensors, request)

    def _fake_forward(self, *arguments: Any) -> list[Tensor]:
        tensors, options, _, (final_state, room) = self._unpack(arguments, True, 0)
        wanted = self.interface.wanted(options, final_state)
        # The dispatcher comes here if any one tensor is on the meta device. Without this check, a
        # call that mixes meta and real tensors could return uninitialized memory.
        first, *others = tensors
        for name in others:
            if tensors[name].device != tensors[first].device:
                raise ValueError(
                    f"'{name}' is on {tensors[name].device}, but '{first}' is on "
                    f"{tensors[first].device}; move them to one device"
                )
        outputs = [self.interface.empty_output(name, tensors, options) for name in wanted]
        if room:
            outputs.append(tensors[first].new_empty(room, dtype=torch.float32))
        return outputs

    def _inplace(self, *arguments: Any) -> Any:
        tensors, options, settings, (*slots, pad, every) = self._unpack(
            arguments, *[None] * len(SLOT_TENSORS), -1, 0
        )
        tensors |= {name: x for name, x in zip(SLOT_TENSORS, slots, strict=True) if x is not None}
        return self._inplace_results(
            self.run_in_place(tensors, options, settings, pad, every), arguments
        )

    def _inplace_results(self, results: list[Tensor], arguments: Sequence[Any]) -> Any:
        """Arranges results as the in-place op's schema declares them.

        The schema has a fixed result for each output with a time axis, so an output that a flag has
        switched off is returned as an empty tensor.
        """
        tensors, options, _, _ = self._unpack(arguments)
        found = dict(zip(self.interface.wanted(options, False), results, strict=True))
        first = next(iter(tensors.values()))
        outputs = tuple(found[x] if x in found else first.new_empty(0) for x in self.token_outputs)
        if not outputs:
            return None
        return outputs[0] if len(outputs) == 1 else outputs

    def run_in_place(
        self, tensors: Tensors, options: Options, settings: str, pad: int, every: int
    ) -> list[Tensor]:
        """What the in-place op does, without the dispatcher. Returns the per-token outputs."""
        wanted = self.interface.wanted(options, False)
        states = [name for name in tensors if is_state(name)]
        outputs = (*wanted, *[f"final_{name}" for name in states])
        request = Request(tuple(options.items()), outputs, settings, False, True, pad, every)
        refuse_unused(self.runner, tuple(tensors), request.values)
        results = self.runner.run(tensors, request)
        # Tell autograd that the pools have changed, as any in-place op must.
        torch.autograd.graph.increment_version(results[len(wanted) :])
        return results[: len(wanted)]

    def _fake_inplace(self, *arguments: Any) -> Any:
        padded = [*arguments[: self.common_count], *[None] * (self.common_count - len(arguments))]
        return self._inplace_results(self._fake_forward(*padded, False), arguments)

    def _backward(self, *arguments: Any) -> list[Tensor]:
        """Returns the gradients of the inputs that `wanted` names, separated by spaces."""
        outputs = self.interface.outputs
        tensors, options, settings, (*given, wanted, residuals) = self._unpack(
            arguments, *[None] * len(outputs), "", None
        )
        written = 0
        if residuals is not None:
            written = self.runner.residuals_written(tensors, tuple(options.items()), settings)
            tensors[RESIDUALS] = residuals
        for name, x in zip(outputs, given, strict=True):
            if x is not None:
                tensors[f"grad_{name}"] = x.contiguous()
        return self.bind_backward(tensors, options, wanted.split(), settings, written).run(tensors)

    def bind_backward(
        self, tensors: Tensors, options: Options, wanted: Sequence[str], settings: str, written: int
    ) -> Launch:
        """The launch of the backward op, which computes the gradients of the `wanted` inputs.

        `tensors` has the inputs, and then the gradients of the outputs as "grad_NAME". Make those
        contiguous first: the gradient of `out.sum()` is an expanded tensor with strides of zero,
        and passing it as it is would compile a separate, slower kernel for that layout. If it
        has `RESIDUALS` too, `written` says how many of those the forward pass wrote. It may end
        with tensors to write some of the wanted gradients to.
        """
        gradients = tuple(f"grad_{name}" for name in wanted)
        return self.runner.bind(
            tensors, Request(tuple(options.items()), gradients, settings, True, residuals=written)
        )

    def _fake_backward(self, *arguments: Any) -> list[Tensor]:
        tensors, _, _, (*_, wanted, _) = self._unpack(
            arguments, *[None] * len(self.interface.outputs), "", None
        )
        return [tensors[name].new_empty(tensors[name].shape) for name in wanted.split()]

    def _mapped_forward(self, info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        _, options, _, (final_state, _) = self._unpack(arguments, True, 0)
        given = list(itertools.zip_longest(arguments, dims, self.names[: len(arguments)]))
        wanted = self.interface.wanted(options, final_state)
        results = run_batched(self.forward, self.interface, options, info.batch_size, given, wanted)
        return results, [0] * len(results)

    def _mapped_backward(self, info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        outputs = self.interface.outputs
        _, options, _, (*_, wanted, _) = self._unpack(arguments, *[None] * len(outputs), "", None)
        names = [*self.names, *[None] * (self.common_count - len(self.names)), *outputs, None]
        # This drops any residuals, which come last. They fit only the call that wrote them.
        given = list(zip(arguments, dims, names, strict=False))
        results = run_batched(
            self.backward, self.interface, options, info.batch_size, given, wanted.split()
        )
        return results, [0] * len(results)

    def _autograd_formula(
        self,
        arguments: Sequence[Any],
        needs: Sequence[bool],
        gradients: Sequence[Tensor | None],
        residuals: Tensor | None,
    ) -> list[Tensor | None]:
        """The gradient of each argument of the forward op, given those of its outputs."""
        tensors, options, settings, (final_state, _) = self._unpack(arguments, True, 0)
        given = dict(zip(self.interface.wanted(options, final_state), gradients, strict=False))
        if residuals is not None:
            tensors[RESIDUALS] = residuals
        wanted = [name for name, is_needed in zip(self.names, needs, strict=False) if is_needed]
        found = self.differentiate(tensors, options, given, wanted, settings)
        return [found.get(self.names[i]) if needed else None for i, needed in enumerate(needs)]

    def differentiate(
        self,
        tensors: Tensors,
        options: Options,
        given: dict[str, Tensor | None],
        wanted: Sequence[str],
        settings: str,
    ) -> Tensors:
        """Calls the backward op, and returns the gradients of the `wanted` inputs by name.

        `given` has the gradients of the outputs. If they are all None, the result is empty.
        """
        if all(x is None for x in given.values()):
            return {}
        gradients = [given.get(name) for name in self.interface.outputs]
        arguments = self.arguments(tensors, options, settings)
        residuals = [tensors[RESIDUALS]] if RESIDUALS in tensors else []
        found = self.backward(*arguments, *gradients, " ".join(wanted), *residuals)
        return dict(zip(wanted, found, strict=True))

    def _refuse_second_derivative(
        self, arguments: Sequence[Any], needs: Sequence[bool], gradients: Sequence[Any], _: Any
    ) -> list[Tensor | None]:
        given = [x for x in gradients if x is not None]
        refuse = torch.ops.recurc.no_second_derivative
        return [
            refuse(x, given, self.interface.name) if is_needed and given else None
            for x, is_needed in zip(arguments, needs, strict=True)
        ]
