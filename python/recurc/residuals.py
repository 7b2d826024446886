"""How much room a forward pass gets for its *residuals*, which spare its backward pass some work.

They are the summaries of a sequence's segments. Their exact size is known only once a plan is
bound, but a tracer must know a tensor's size from shapes alone, which may be symbolic. So the
tensor has room for as many segments as the call could take, and a launch fills its start, or none
of it.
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
#: The runtime starts each state and each transition at a multiple of so many elements.
ALIGNMENT = 64


def residual_room(interface: Interface, tensors: Tensors, options: Options, settings: str) -> int:
    """The f32 elements to allocate. It is 0 where they would take more memory than the outputs."""
    chosen, device = Settings.parse(settings), next(iter(tensors.values())).device
    takes_segments = chosen.segments > 1 or (chosen.segments == 0 and device.type == "cuda")
    if not takes_segments or chosen.backend == "vulkan":
        return 0
    sizes = {axis: math.prod(n) for axis, n in interface.sizes(tensors, options).items()}
    blocks = sizes["#"] * sizes.get(interface.heads, 1)
    if chosen.segments == 0:
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        if not guard_or_false(blocks * LEAST_SEGMENTS <= processors):
            return 0
        blocks = processors
    else:
        blocks *= chosen.segments

    room = output_bytes = 0
    for name in interface.outputs:
        axes = interface.axes(name, options)
        if name in interface.with_tokens:
            elements = math.prod(sizes[axis] for axis in axes)
            output_bytes += elements * interface.dtype_of(name, tensors).itemsize
        else:
            # A state's transition is at most a square matrix along its longest axis.
            features = [sizes[axis] for axis in axes if axis in interface.features] or [1]
            longest = max(features)
            room += blocks * (math.prod(features) + longest**2) + 2 * ALIGNMENT
    return room if guard_or_false(room * torch.float32.itemsize <= output_bytes) else 0
