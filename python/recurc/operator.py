"""`Operator`, a spec as a differentiable function of tensors, and `load`, which makes one.

An operator checks its arguments and routes each call: to `recurc.eager` if PyTorch need not see it,
through the custom ops if it does, to `recurc.parallel` if the tokens span ranks, or to
`recurc.sharding` if the tensors are DTensors.
"""

import hashlib
import json
import numbers
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from recurc import _native, settings
from recurc.eager import EagerCalls
from recurc.fingerprint import fingerprint
from recurc.interface import Options, Tensors, is_state
from recurc.launch import Request, Runner
from recurc.library import NO_GRADIENTS_IN_PLACE, CustomOps
from recurc.observers import is_observed
from recurc.sliced import Sliced
from recurc.slots import Slots

if TYPE_CHECKING:
    from recurc.parallel import ContextParallel

#: The C API's numbers for two levels of IR: the chunked form, and the final code.
CHUNK_LEVEL, CODE_LEVEL = 1, 4


def _is_distributed(x: Tensor) -> bool:
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def _form_of(plan: dict[str, Any]) -> str:
    """A plan has the form of its best part. But a part that fell back to serial sets the time."""
    has_fallen_back = any("remark: runs serially" in x for x in plan["remarks"])
    return "partly serial" if has_fallen_back and plan["form"] != "serial" else plan["form"]


class Operator:
    """A compiled recurrence. `recurc.load` makes one.

    Call it with the spec's tensors and options by name. It returns the outputs by name.

    An operator is immutable, so copying it gives the same object. A pickle holds the whole spec or
    bundle, so it can be loaded without the original file.
    """

    def __init__(self, op_name: str, source: tuple[str, bytes] | None = None) -> None:
        """Loads a spec, and registers its custom ops under `op_name`.

        Args:
            source: The spec's file name, for diagnostics, and its contents. It is None for a
                built-in, which is looked up by `op_name`.
        """
        spec = _native.Spec.load(op_name) if source is None else _native.Spec.parse(*source)
        self._source = source
        # Mamba-1 is always serial, and the user can do nothing about that, so it does not warn.
        self._runner = Runner(spec, warns=op_name != "selective_scan")
        self._ops = CustomOps(op_name, self._runner, has_plain_names=source is None)
        self._eager = EagerCalls(self._ops)
        self._interface = self._runner.interface

    def __reduce__(self) -> tuple[Callable[..., "Operator"], tuple[Any, ...]]:
        # Pickles refer to these two functions by module and name, so neither may move.
        return (load, (self.name,)) if self._source is None else (from_text, self._source)

    @property
    def name(self) -> str:
        """The name of the spec's `rec.func`."""
        return self._interface.name

    @property
    def launches(self) -> int:
        """How many times its kernels have been launched, forwards or backwards."""
        return self._runner.count.value

    def __call__(
        self,
        *,
        slots: Slots | None = None,
        parallel: "ContextParallel | None" = None,
        final_state: bool = True,
        **arguments: Tensor | bool | float | None,
    ) -> dict[str, Tensor]:
        """Runs the operator on the spec's tensors and options, and returns its outputs by name.

        `recurc.ops` describes `cu_seqlens`, `slots` and `parallel`. With `final_state=False`, a
        call without `slots` or `parallel` returns only the outputs that have a time axis.
        """
        return self._apply(
            *self._split_arguments(arguments), slots, parallel, final_state, settings.current
        )

    def explain(
        self,
        *,
        target: str | None = None,
        backward: bool = False,
        **arguments: Tensor | bool | float | None,
    ) -> str:
        """Describes the form that the compiler derives for these tensors, and its kernels.

        Args:
            target: The target to compile for, such as "sm_90a". By default, that of the tensors'
                device.
            backward: Explains the backward pass instead, for the tensors that require a gradient,
                or for all if none does.
        """
        tensors, options = self._split_arguments(arguments)
        outputs = self._interface.wanted(options, True)
        if backward:
            inputs = [name for name in tensors if name in self._interface.inputs]
            inputs = [name for name in inputs if tensors[name].requires_grad] or inputs
            tensors |= {
                f"grad_{x}": self._interface.empty_output(x, tensors, options) for x in outputs
            }
            outputs = tuple(f"grad_{name}" for name in inputs)
        request = Request(tuple(options.items()), outputs, settings.current, backward)
        views, config = self._runner.describe(tensors, request)
        if not target:
            backend, index = views[0][5]
            place = ("cpu", "cuda", "vulkan")[backend], index
            target = next(
                x["target"] for x in settings.devices() if (x["backend"], x["index"]) == place
            )
        config.target(target)
        plan = json.loads(self._runner.spec.emit(CODE_LEVEL, views, config)[1])
        lines = [self._runner.spec.emit(CHUNK_LEVEL, views, config)[0], *plan["remarks"]]
        lines.append(f"form: {_form_of(plan)}, on {plan['target']}")
        for stage in plan["steps"]:
            lines.append(f"{stage['purpose']}: {'; '.join(stage['variants'][0]['notes'])}")
        return "\n".join(lines)

    def _split_arguments(
        self, arguments: dict[str, Any]
    ) -> tuple[Tensors, dict[str, bool | float]]:
        """Checks keyword arguments, and splits them into tensors and options.

        Arguments that are None, and options that equal their defaults, are dropped.
        """
        tensors, options = {}, {}
        declared = self._interface.options
        for name, x in arguments.items():
            if name in self._interface.inputs or name == "cu_seqlens":
                if isinstance(x, Tensor):
                    tensors[name] = x
                elif x is not None:
                    raise TypeError(f"'{name}' is {type(x).__name__}; expected a tensor")
            elif name not in declared:
                known = ", ".join([*self._ops.names, *declared])
                raise TypeError(f"{self.name} has no argument '{name}'; expected one of: {known}")
            elif isinstance(x, (float, int, numbers.Real)):
                if x != declared[name]["default"]:
                    options[name] = bool(x) if declared[name]["boolean"] else float(x)
            elif x is not None:
                raise TypeError(f"'{name}' is {type(x).__name__}; expected a Python number or bool")
        # Required tensors come first in `names`, so the first missing one decides.
        for name in self._ops.names:
            if name in tensors:
                continue
            if name == "cu_seqlens" or self._interface.inputs[name]["optional"]:
                break
            raise TypeError(f"{self.name} needs the tensor '{name}'")
        return tensors, options

    def _apply(
        self,
        tensors: Tensors,
        options: Options,
        slots: Slots | None,
        parallel: "ContextParallel | None",
        final_state: bool,
        settings_text: str,
        sliced: Sequence[Sliced] = (),
    ) -> Tensors:
        """Routes a call whose arguments are already split. `ops` and `scan` call this directly.

        Args:
            sliced: Tensors that need gradients, and of which some of the `tensors` are slices.
        """
        if any(map(_is_distributed, tensors.values())):
            if slots is not None or parallel is not None:
                raise NotImplementedError(
                    "'slots' and 'parallel' take no DTensors; pass each rank's to_local()"
                )
            # Not every build of PyTorch has DTensors, and importing them takes long.
            from recurc.sharding import run_sharded

            def run(local: Tensors) -> Tensors:
                return self._apply(local, options, None, None, final_state, settings_text)

            return run_sharded(run, self._interface, options, tensors)
        if slots is not None:
            if torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()):
                raise NotImplementedError(NO_GRADIENTS_IN_PLACE)
            if parallel is not None:
                raise NotImplementedError(
                    "'slots' updates a pool in place, which cannot cross ranks; "
                    "pass plain states with 'parallel'"
                )
            return self._apply_in_place(tensors, options, slots, settings_text)
        if parallel is not None:
            return parallel._run(self._runner, tensors, options, settings_text)
        found = self._eager.run(tensors, options, final_state, settings_text, sliced)
        if found is not None:
            return found
        arguments = self._ops.arguments(tensors, options, settings_text)
        results = self._ops.forward(*arguments, final_state)
        return dict(zip(self._interface.wanted(options, final_state), results, strict=True))

    def _apply_in_place(
        self, tensors: Tensors, options: Options, slots: Slots, settings_text: str
    ) -> Tensors:
        """Runs a call with `slots`. The pools themselves are returned as the final states."""
        if not isinstance(slots, Slots):
            raise TypeError(f"'slots' is {type(slots).__name__}; expected recurc.Slots")
        pools = {}
        for name in self._interface.inputs:
            if is_state(name):
                if name not in tensors:
                    raise ValueError(f"'slots' needs a pool to update; give it as '{name}'")
                pools[f"final_{name}"] = tensors[name]
        if not pools or not pools.keys() <= self._interface.outputs.keys():
            raise ValueError("'slots' needs a spec whose 'state' has a 'final_state'")
        indices = {
            "state_slots": slots.read,
            "final_slots": slots.write,
            "checkpoint_slots": slots.checkpoints,
            "accepted": slots.accepted,
        }
        with_slots = tensors | {name: x for name, x in indices.items() if x is not None}
        for name, x in with_slots.items():
            if not isinstance(x, Tensor):
                raise TypeError(f"'{name}' is {type(x).__name__}; expected a tensor")
        # The dispatcher takes longer than a decode. It is needed only if a tracer has to see the
        # call, or if a tensor is not plain, and so has no fingerprint.
        if not is_observed() and fingerprint((), with_slots, False) is not None:
            results = self._ops.run_in_place(
                with_slots, options, settings_text, slots.pad, slots.every
            )
        else:
            arguments = self._ops.arguments(tensors, options, settings_text)
            returned = self._ops.inplace(*arguments, *indices.values(), slots.pad, slots.every)
            token_outputs = (returned,) if isinstance(returned, Tensor) else returned or ()
            found = dict(zip(self._ops.token_outputs, token_outputs, strict=True))
            results = [found[name] for name in self._interface.wanted(options, False)]
        return dict(zip(self._interface.wanted(options, False), results, strict=True)) | pools


BUILTINS = (
    "causal_conv1d",
    "selective_scan",
    "ssd",
    "mamba3_siso",
    "gated_delta_rule",
    "kda",
    "gla",
    "gdn2",
)
#: Every operator so far, by the name of its custom op.
_operators = {name: Operator(name) for name in BUILTINS}
_lock = threading.Lock()
# Hold the lock across a fork. Otherwise the child could inherit it locked, from a thread that does
# not exist there to release it.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def from_text(name: str, text: str | bytes) -> Operator:
    """The operator for a spec's text or a bundle's bytes. `name` is its file name in errors."""
    contents = text.encode() if isinstance(text, str) else text
    # A custom op can be defined only once, so equal specs share an operator.
    digest = hashlib.sha256(os.fsencode(name) + b"\0" + contents).hexdigest()
    op_name = f"spec_{digest[:32]}"
    with _lock:
        if op_name not in _operators:
            _operators[op_name] = Operator(op_name, (name, contents))
        return _operators[op_name]


def load(spec: str | os.PathLike[str]) -> Operator:
    """The built-in of this name, or else the `.mlir` spec or the bundle at this path."""
    if spec in BUILTINS:
        return _operators[str(spec)]
    path = os.path.abspath(spec)
    return from_text(path, Path(path).read_bytes())
