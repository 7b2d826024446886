"""How much room a forward pass gets for its *residuals*, which spare its backward pass some work.

They are the summaries of a sequence's segments. Without segments, they are the angles by which its
keys turn, or the numbers that small states give a matrix for each token, such as a normalizer.
Their exact size is known only once a plan is bound, but a tracer must know a tensor's size from
shapes alone, which may be symbolic. So the tensor has room for whatever the call could keep, and a
launch fills its start, or none of it.
"""

import math

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from recurc.interface import Interface, Options, Tensors
from recurc.settings import Settings

#: The tensor's name in the C API.
RESIDUALS = "#residuals"
#: By default, no call takes fewer segments than this, unless it takes none.
LEAST_SEGMENTS = 4
#: The runtime starts each residual at a multiple of so many elements.
ALIGNMENT = 64
#: A small state may give a matrix this many numbers for each token: a decay and a gate, say.
NUMBERS_OF_SMALL_STATE = 2

Sizes = dict[str, int]


def most_segments(interface: Interface, sizes: Sizes, chosen: int, device: torch.device) -> int:
    """The most segments that the call could take, over all its heads and sequences, or 0."""
    blocks = sizes["#"] * sizes.get(interface.heads, 1)
    if chosen > 1:
        return blocks * chosen
    if chosen == 1 or device.type != "cuda":
        return 0
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return processors if guard_or_false(blocks * LEAST_SEGMENTS <= processors) else 0


def room_for_summaries(interface: Interface, sizes: Sizes, options: Options, segments: int) -> int:
    room = 0
    for name in interface.outputs.keys() - interface.with_tokens:
        # A state's transition is at most a square matrix along its longest axis.
        axes = interface.axes(name, options)
        features = [sizes[axis] for axis in axes if axis in interface.features] or [1]
        room += segments * (math.prod(features) + max(features) ** 2) + 2 * ALIGNMENT
    return room


def count_small_states(interface: Interface, options: Options) -> int:
    """The states with at most one feature axis, if the spec also has a matrix state."""
    ranks = [
        sum(axis in interface.features for axis in interface.axes(name, options))
        for name in interface.outputs.keys() - interface.with_tokens
    ]
    return sum(rank <= 1 for rank in ranks) if max(ranks, default=0) > 1 else 0


def aligned(elements: int) -> int:
    return (elements + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def residual_room(interface: Interface, tensors: Tensors, options: Options, settings: str) -> int:
    """The f32 elements to allocate. It is 0 where they would take more memory than the outputs."""
    chosen, device = Settings.parse(settings), next(iter(tensors.values())).device
    if chosen.backend == "vulkan" or (device.type != "cuda" and chosen.segments <= 1):
        return 0
    sizes = {axis: math.prod(n) for axis, n in interface.sizes(tensors, options).items()}
    tokens = math.prod(sizes.get(x, 1) for x in ("B", "T", interface.heads))
    if segments := most_segments(interface, sizes, chosen.segments, device):
        room = room_for_summaries(interface, sizes, options, segments)
    elif interface.phase_axis in sizes:
        room = aligned(tokens * sizes[interface.phase_axis])
    elif small_states := count_small_states(interface, options):
        room = aligned(tokens) * small_states * NUMBERS_OF_SMALL_STATE
    else:
        return 0

    output_bytes = 0
    for name in interface.outputs.keys() & interface.with_tokens:
        elements = math.prod(sizes[axis] for axis in interface.axes(name, options))
        output_bytes += elements * interface.dtype_of(name, tensors).itemsize
    return room if guard_or_false(room * torch.float32.itemsize <= output_bytes) else 0
