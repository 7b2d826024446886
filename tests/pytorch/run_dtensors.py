"""Under torchrun, on 4 ranks: calls on DTensors match those on whole tensors."""

import pytest
import recurc
import torch
import torch.distributed as dist
from common import assert_close, conv_inputs
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

dist.init_process_group("gloo")
MESH = init_device_mesh("cpu", (2, 2))
WHOLE = Replicate()
torch.manual_seed(0)


def distributed(inputs, placements):
    """A placement of None leaves that tensor plain."""
    return [
        (x.clone() if own is None else distribute_tensor(x, MESH, own)).requires_grad_()
        for x, own in zip(inputs, placements, strict=True)
    ]


def gathered(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def compare(function, inputs, placements, sharded_function=None):
    """Returns the placements of the results."""
    outcomes = []
    calls = (function, [None] * len(inputs)), (sharded_function or function, placements)
    for run, own in calls:
        leaves = distributed(inputs, own)
        results = run(*leaves)
        sum(x.sin().sum() for x in gathered(results)).backward()
        outcomes.append(gathered([*results, *(x.grad for x in leaves)]))
    assert_close(outcomes[1], outcomes[0])
    return [x.placements for x in results]


def layer(gain, h, x, grouped, shared, rate, scan=recurc.scan):
    def step(h, x, grouped, shared, rate):
        first, second = x.chunk(2)
        h = rate * h + first * gain.exp() + grouped * shared
        return h, h * second

    return scan(step, h, x, grouped, shared, rate, reverse=True, form="serial")


def compiled_layer(*inputs):
    return layer(*inputs, scan=lambda step, *rest, **more: recurc.compile(step)(*rest, **more))


shapes = (3,), (2, 4, 3), (2, 5, 4, 6), (2, 5, 2, 3), (2, 5, 1, 3), (1, 1, 4)
inputs = [torch.rand(shape) for shape in shapes]
tokens, states = (Shard(0), Shard(2)), (Shard(0), Shard(1))
usual = [(WHOLE, WHOLE), states, tokens, tokens, (Shard(0), WHOLE), (WHOLE, Shard(2))]
assert compare(layer, inputs, usual) == [states, tokens]
compare(layer, inputs, [None, *usual[1:]], compiled_layer)
# These are redistributed: a parameter as FSDP shards it, a state along a feature, whole inputs.
compare(layer, inputs, [(Shard(0), WHOLE), (Shard(2), WHOLE), tokens, *[(WHOLE, WHOLE)] * 3])
compare(layer, inputs, [(WHOLE, WHOLE)] * 6)

convolution = recurc.ops.causal_conv1d
by_channels = [tokens, (WHOLE, Shard(0)), (WHOLE, WHOLE), states]
assert compare(convolution, conv_inputs(), by_channels) == [tokens, states]
compiled = torch.compile(convolution, fullgraph=True, backend="aot_eager")
compare(convolution, conv_inputs(), by_channels, compiled)

for given, placements, message in (
    (conv_inputs(), [(Shard(1), WHOLE), *by_channels[1:]], "'x' is sharded along time"),
    (conv_inputs(), [*by_channels[:3], None], "'state' is a plain tensor among sharded ones"),
    (conv_inputs(batch=3), by_channels, "cannot be split evenly over 2 ranks"),
):
    with pytest.raises((TypeError, ValueError), match=message):
        convolution(*distributed(given, placements))

print(f"rank {dist.get_rank()} agrees", flush=True)
dist.destroy_process_group()
