"""Makes *launchers*: functions that allocate a bound launch's outputs, and run it on given tensors.

A launcher takes a tuple of tensors and returns a tuple of the new ones. It does not check layouts,
so its caller must have looked it up by them. For the CPU and CUDA it is `python/Launcher.h`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import (  # type: ignore[attr-defined]
    _empty_strided_cpu,
    _empty_strided_cuda,
)

from recurc import _native

#: The C API's numbers for the backends. A *place* is a pair of a backend and a device index.
CPU, CUDA, VULKAN = range(3)

#: A tensor's shape, strides and dtype. The shape must be a plain tuple, not a `torch.Size`.
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
Launcher = Callable[[tuple[Tensor, ...]], tuple[Tensor, ...]]


def contiguous_layout(shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    """The layout that `torch.empty(shape)` has. In its strides, an empty axis counts as size 1."""
    strides = [1] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return shape, tuple(strides), dtype


def picker(indices: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """A function that takes these items of a tuple as a new tuple, without running Python code."""
    if len(indices) >= 2:
        return operator.itemgetter(*indices)
    # With one index, `itemgetter` would return the item itself, and it needs at least one.
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def native_launcher(
    bound: _native.BoundLaunch,
    count: _native.LaunchCount,
    place: tuple[int, int],
    new: Sequence[Layout],
    passed: Sequence[int],
) -> Launcher:
    """A launcher for the CPU or a CUDA device.

    Args:
        new: The tensors to allocate.
        passed: The launch's inputs and outputs, as indices into the given and then the new tensors.
    """
    # `torch.empty` spends most of its time parsing arguments and dispatching. TorchInductor's
    # generated code skips both by calling these allocators, and so do we.
    allocate, gpu = _empty_strided_cpu, None
    if place[0] == CUDA:
        allocate = _empty_strided_cuda
        gpu = (
            place[1],
            torch._C._cuda_getCurrentRawStream,
            torch.cuda._exchange_device,
            torch.cuda._maybe_exchange_device,
        )
    layouts = list(new)
    if bound.workspace_bytes:
        layouts.append(contiguous_layout((bound.workspace_bytes,), torch.uint8))
    exchange = Tensor.__dlpack_c_exchange_api__
    return _native.Launcher(bound, count, exchange, allocate, layouts, passed, gpu)


def vulkan_launcher(
    bound: _native.BoundLaunch,
    count: _native.LaunchCount,
    place: tuple[int, int],
    new: Sequence[Layout],
    passed: Sequence[int],
) -> Launcher:
    """A launcher that copies CPU tensors to a Vulkan device, and copies the outputs back.

    It takes the arguments of `native_launcher`. The given tensors must be the launch's inputs.
    """

    def device_copy(x: Tensor, is_read: bool) -> _native.Buffer:
        # The copy keeps the strides, so it spans from the first element to the last, gaps included.
        extent = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
        buffer = _native.Buffer(place, extent * x.element_size() if x.numel() else 0)
        if is_read and x.numel():
            buffer.upload(x.data_ptr())
        return buffer

    def launch(inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        allocated = tuple(_empty_strided_cpu(*layout) for layout in new)
        tensors = [(inputs + allocated)[i] for i in passed]
        buffers = {id(x): device_copy(x, is_read=True) for x in inputs}
        # `cu_seqlens` and slots can mark tokens as padding, whose outputs must be zero. The Vulkan
        # kernels of a version 1 bundle leave those unwritten, so such a call uploads zeros.
        has_indices = not all(x.is_floating_point() for x in inputs)
        for x in allocated:
            buffers[id(x)] = device_copy(x.zero_() if has_indices else x, is_read=has_indices)
        workspace = _native.Buffer(place, bound.workspace_bytes)
        count.increment()
        bound([buffers[id(x)].address for x in tensors], workspace.address, 0)
        for x in tensors[len(inputs) :]:
            if x.numel():
                buffers[id(x)].download(x.data_ptr())
        return allocated

    return launch
