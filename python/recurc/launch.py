"""Compiles a spec for the tensors of a call, and binds its kernels to their layouts.

Autograd and tracing are handled by its callers. A *launch* is one call into the runtime, which runs
every stage (kernel) of the compiled plan.
"""

import functools
import json
import threading
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from recurc import _native
from recurc.interface import Interface, Tensors
from recurc.launcher import (
    CPU,
    CUDA,
    VULKAN,
    Launcher,
    Layout,
    contiguous_layout,
    native_launcher,
    vulkan_launcher,
)
from recurc.residuals import RESIDUALS
from recurc.settings import FORMS, Settings

if TYPE_CHECKING:
    from recurc.eager import BoundCall

DTYPES = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float64: "f64",
    torch.int32: "i32",
    torch.int64: "i64",
}
#: With the form "auto", a forward call decodes if it averages at most this many tokens a sequence.
MAX_DECODE_TOKENS = 4
#: A cache of launches is cleared when it is this full, since each new length adds an entry.
MAX_CACHED_LAUNCHES = 1024

#: A tensor as the runtime takes it: name, address, dtype, shape, strides and place. Empty strides
#: mean that it is contiguous.
View = tuple[str, int, str, tuple[int, ...], tuple[int, ...], tuple[int, int]]
Values = tuple[tuple[str, bool | float], ...]


class SerialWarning(UserWarning):
    """A recurrence runs one token at a time, since it has no chunked form."""


class Request(NamedTuple):
    """Everything that determines a launch, apart from its tensors. It is part of the cache key."""

    #: By name, the spec's options, and any axis size that cannot be read from a tensor.
    values: Values
    #: The names of the outputs to compute. In a backward pass they are "grad_NAME". If the call has
    #: a tensor of such a name, the launch writes to that, and does not allocate the output.
    outputs: tuple[str, ...]
    #: From `Settings.text`.
    settings: str
    is_backward: bool = False
    #: Each final state is written over the initial one.
    is_in_place: bool = False
    #: `Slots.pad` and `Slots.every`.
    pad: int = -1
    every: int = 0
    #: Lets matrix products use 16-bit operands even if no output has a time axis.
    is_narrow: bool = False
    #: In a forward pass, the length of one more output, for its residuals. In a backward pass, how
    #: many elements the forward pass has written to the input `RESIDUALS`.
    residuals: int = 0


class Launch(NamedTuple):
    """A compiled plan, bound to the shapes and strides of its tensors but not their addresses."""

    bound: _native.BoundLaunch
    launch_count: _native.LaunchCount
    place: tuple[int, int]
    #: Takes the inputs, and returns the outputs that it has allocated.
    launcher: Launcher
    #: The index of each output, among the inputs followed by what `launcher` returns.
    outputs: list[int]
    #: How many elements of residuals it writes or reads.
    residuals: int

    def run(self, tensors: Tensors) -> list[Tensor]:
        """Launches on tensors with the layouts that it was bound to, and returns every output."""
        inputs = tuple(tensors.values())
        new = self.launcher(inputs)
        if launch_log.launches is not None:
            launch_log.launches.append(Logged(self, inputs, new, None))
        every = inputs + new
        return [every[i] for i in self.outputs]


class Logged(NamedTuple):
    """A launch that has run, with what its launcher took and returned."""

    launch: Launch
    inputs: tuple[Tensor, ...]
    new: tuple[Tensor, ...]
    #: The eager call that it belongs to, if that call needs gradients.
    differentiated: "BoundCall | None"


class LaunchLog(threading.local):
    """Lets `recurc.shortcut` see which launches a function makes on this thread."""

    #: While this is a list, each launch is appended to it.
    launches: list[Logged] | None = None


launch_log = LaunchLog()


@functools.cache
def vulkan_device() -> tuple[int, int]:
    """The place of the first Vulkan device, preferring hardware to a software implementation."""
    found = json.loads(_native.devices())
    usable = [(x["software"], x["index"]) for x in found["devices"] if x["backend"] == "vulkan"]
    if not usable:
        raise RuntimeError(f"there is no Vulkan device: {'; '.join(found['notes'])}")
    return VULKAN, min(usable)[1]


def view_of(name: str, x: Tensor, vulkan: tuple[int, int] | None) -> View:
    """Checks a tensor's dtype and device, and describes it for the runtime.

    With `vulkan`, this describes the copy that will be made on that device, and has no address.
    """
    if x.dtype not in DTYPES:
        raise TypeError(f"'{name}' is {x.dtype}; expected float32, bfloat16 or float16")
    if x.device.type not in (("cpu",) if vulkan else ("cpu", "cuda")) or (
        x.is_cuda and torch.version.hip
    ):
        raise ValueError(
            f"'{name}' is on {x.device}; expected an NVIDIA GPU, or the CPU for the other backends"
        )
    place = vulkan or ((CUDA, x.device.index) if x.is_cuda else (CPU, 0))
    return name, 0 if vulkan else x.data_ptr(), DTYPES[x.dtype], tuple(x.shape), x.stride(), place


def _inputs_among(tensors: Tensors, request: Request) -> Tensors:
    """The tensors that a plan is compiled to read. Residuals are added only when it is bound."""
    others = {RESIDUALS, *request.outputs}
    return {name: x for name, x in tensors.items() if name not in others}


def _sizes_key(inputs: Tensors, values: Values, settings: str) -> tuple[Any, ...]:
    """What a forward pass and its backward pass have in common, however the inputs were saved."""
    return values, settings, *[(name, x.shape, x.dtype, x.device) for name, x in inputs.items()]


class Runner:
    """Runs one spec, and caches a `Launch` for each request and layout of the tensors.

    Args:
        warns: Whether to give a `SerialWarning` when the compiler cannot chunk the spec.
    """

    def __init__(self, spec: _native.Spec, warns: bool) -> None:
        described = json.loads(spec.interface())
        if described is None:
            raise ValueError("this IR is below the chunk level; load the spec that it came from")
        self.spec, self.interface, self.warns = spec, Interface(described), warns
        #: The number of launches so far.
        self.count = _native.LaunchCount()
        self._launches: dict[tuple[Any, ...], Launch] = {}
        self._remarks: set[str] = set()
        #: How many residuals the forward launches write, by `_sizes_key`.
        self._written: dict[tuple[Any, ...], int] = {}

    def run(self, tensors: Tensors, request: Request) -> list[Tensor]:
        """Launches, compiling first if needed. Returns the tensors named by `request.outputs`."""
        return self.bind(tensors, request).run(tensors)

    def bind(self, tensors: Tensors, request: Request) -> Launch:
        """The launch for tensors that are laid out as these are. It is compiled if need be."""
        key = (
            request,
            *tensors,
            # Kernels are specialized on alignment, up to the 16 bytes of the widest vector load.
            *[x.data_ptr() & 15 for x in tensors.values()],
            *[(x.shape, x.stride(), x.dtype, x.device) for x in tensors.values()],
        )
        launch = self._launches.get(key)
        if launch is None:
            if len(self._launches) >= MAX_CACHED_LAUNCHES:
                self._launches.clear()
                self._written.clear()
            launch = self._launches[key] = self._prepare(tensors, request)
        return launch

    def residuals_written(self, inputs: Tensors, values: Values, settings: str) -> int:
        """How many residuals a forward pass on these inputs has written. If in doubt, it is 0."""
        return self._written.get(_sizes_key(inputs, values, settings), 0)

    def _destination(self, output: str, tensors: Tensors, request: Request) -> str | None:
        """The name of the tensor that an output is written to, or None if it needs a new one."""
        if request.is_in_place and output not in self.interface.with_tokens:
            return output.removeprefix("final_")
        return output if output in tensors else None

    def describe(self, tensors: Tensors, request: Request) -> tuple[list[View], _native.Config]:
        """The views of the inputs and then of the outputs, and the config to compile them with."""
        settings = Settings.parse(request.settings)
        vulkan = vulkan_device() if settings.backend == "vulkan" else None
        views = [view_of(name, tensors[name], vulkan) for name in _inputs_among(tensors, request)]
        config = _native.Config().backward(request.is_backward).narrow(request.is_narrow)
        config.chunk(settings.chunk).segments(settings.segments).tf32(settings.tf32)
        config.pad_slot(request.pad).checkpoint_every(request.every)
        for name, value in request.values:
            if isinstance(value, bool):
                config.set_bool(name, value)
            else:
                config.set_number(name, value)
        output_specs = {x["name"]: x for x in json.loads(self.spec.outputs(views, config))}

        sizes = self.interface.sizes(tensors, dict(request.values))
        sequences = tensors["cu_seqlens"].shape[0] - 1 if "cu_seqlens" in tensors else 1
        is_short = sizes["T"][0] <= MAX_DECODE_TOKENS * sequences and not request.is_backward
        decodes = is_short and (settings.form, settings.chunk) == ("auto", 0)
        if any(x["history_of"] for x in self.interface.features.values()):
            # Only a convolution has a history axis. It has a single form, so it ignores the form,
            # chunk and segments that `configure` sets for the scans in the same model.
            config.chunk(0).segments(0)
        else:
            config.form(FORMS.index("decode" if decodes else settings.form))
        for name in request.outputs:
            if destination := self._destination(name, tensors, request):
                views.append(view_of(name, tensors[destination], vulkan))
            else:
                shape = tuple(output_specs[name]["shape"])
                views.append((name, 0, output_specs[name]["dtype"], shape, (), views[0][5]))
        return views, config

    def _prepare(self, tensors: Tensors, request: Request) -> Launch:
        """Compiles the plan, or loads it from the cache, and binds it to the tensors' layouts."""
        inputs = _inputs_among(tensors, request)
        views, config = self.describe(tensors, request)
        kernel = self.spec.prepare(views, config)
        plan = json.loads(kernel.plan())
        for remark in plan["remarks"]:
            if self.warns and remark not in self._remarks:
                self._remarks.add(remark)
                part = "the backward pass" if request.is_backward else "the forward pass"
                warnings.warn(remark.replace("remark:", part), SerialWarning, stacklevel=1)
        if plan["cache_problem"]:
            warnings.warn(
                "kernels are not cached on disk; set RECURC_CACHE_DIR to a writable folder",
                stacklevel=1,
            )
        types = {name: dtype for dtype, name in DTYPES.items()}
        new: list[Layout] = []
        outputs = []
        for name, _, dtype, shape, _, _ in views[len(inputs) :]:
            if destination := self._destination(name, tensors, request):
                outputs.append(list(tensors).index(destination))
            else:
                outputs.append(len(tensors) + len(new))
                new.append(contiguous_layout(shape, types[dtype]))
        bound, place = kernel.bind(views), views[0][5]
        passed = [i for i, name in enumerate(tensors) if name in inputs] + outputs
        residuals = 0
        if request.residuals and request.is_backward:
            position = list(tensors).index(RESIDUALS)
            if bound.residual_count == request.residuals:
                residuals = bound.residual_count
        elif request.residuals:
            position = len(tensors) + len(new)
            outputs.append(position)
            new.append(contiguous_layout((request.residuals,), torch.float32))
            if bound.residual_count <= request.residuals:
                residuals = bound.residual_count
            key = _sizes_key(inputs, request.values, request.settings)
            # Launches for other strides or outputs share the key, and so must all agree.
            if self._written.setdefault(key, residuals) != residuals:
                self._written[key] = 0
        if residuals:
            bound = kernel.bind([*views, (RESIDUALS, 0, "f32", (residuals,), (), place)])
            passed.append(position)
        make = vulkan_launcher if place[0] == VULKAN else native_launcher
        launcher = make(bound, self.count, place, new, passed)
        return Launch(bound, self.count, place, launcher, outputs, residuals)
