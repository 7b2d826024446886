"""Under torchrun: each rank compares its stretch with one process that has all the tokens."""

import copy
import itertools

import recurc
import torch
import torch.distributed as dist
from common import assert_close, delta_inputs
from test_layers import LAYERS, USUAL
from test_scan import householder, nonlinear
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_leaves, tree_map

dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
# One stretch is shorter than a convolution's edge.
EDGES = [0, 20, 47] if RANKS == 2 else [0, 20, 22, 35, 47]
OWN = slice(EDGES[RANK], EDGES[RANK + 1])


def compare(run, inputs, state, parameters, offsets):
    """`run(state, inputs, **placement)` returns the output and the state."""
    inputs, state = tree_map(lambda x: x.detach().requires_grad_(), (inputs, state))
    leaves = [*inputs, *tree_leaves(state), *parameters]
    packing = {} if offsets is None else {"cu_seqlens": torch.tensor(offsets)}
    out, final = run(state, inputs, **packing)
    directions = [torch.randn_like(x) for x in tree_leaves((out, final))]
    want = torch.autograd.grad(
        tree_leaves((out, final)), leaves, directions, materialize_grads=True
    )

    parallel = recurc.ContextParallel(OWN.stop - OWN.start, **packing)
    own_out, own_final = run(state, [x[:, OWN] for x in inputs], parallel=parallel)
    assert_close(own_out, out[:, OWN])
    loss = (own_out * directions[0][:, OWN]).sum()
    ends = (
        torch.tensor([EDGES[-1]] * len(out) if offsets is None else offsets[1:])[parallel.sequences]
        <= OWN.stop
    )
    for x, whole, direction in zip(
        tree_leaves(own_final), tree_leaves(final), directions[1:], strict=True
    ):
        assert_close(x[ends], whole[parallel.sequences][ends])
        loss = loss + (x * direction[parallel.sequences])[ends].sum()
    got = [x.contiguous() for x in torch.autograd.grad(loss, leaves, materialize_grads=True)]
    for x in got:
        dist.all_reduce(x)
    assert_close(got, want, 1e-3)


torch.manual_seed(0)
for name, offsets in itertools.product(USUAL, [None, [0, 5, 20, 20, 40, 47, 47]]):
    layer, batch = LAYERS[name](), 2 if offsets is None else 1
    _, state = layer(torch.randn(2 if offsets is None else 6, 5, 16))

    def run_layer(state, inputs, layer=layer, **placement):
        return layer(*inputs, state, **placement)

    compare(run_layer, [torch.randn(batch, 47, 16)], state, list(layer.parameters()), offsets)

*tokens, first = delta_inputs(tokens=47)
compare(
    lambda state, x, **where: recurc.scan(householder, state, *x, **where)[::-1],
    tokens,
    first,
    [],
    None,
)

stretch = recurc.ContextParallel(OWN.stop - OWN.start)
layer, u = LAYERS["mamba2"](), torch.randn(2, 47, 16)
assert_close(layer(u[:, OWN], parallel=stretch)[0], layer(u)[0][:, OWN])
try:
    recurc.scan(nonlinear, first, *(x[:, OWN] for x in tokens), parallel=stretch)
    raise AssertionError("a nonlinear step was split")
except NotImplementedError as error:
    assert "test_scan.py" in str(error) and "not linear in the state" in str(error)

for name in USUAL:
    layer, u = LAYERS[name](), torch.randn(RANKS, 2, 9, 16)
    replicated = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(layer))
    sharded = fully_shard(copy.deepcopy(layer), mesh=init_device_mesh("cpu", (RANKS,)))
    for model, batch in ((layer, u.flatten(0, 1)), (replicated, u[RANK]), (sharded, u[RANK])):
        model(batch)[0].square().mean().backward()
    want = [x.grad for x in layer.parameters()]
    assert_close([x.grad for x in replicated.parameters()], want, 1e-3)
    assert_close([x.grad.full_tensor() for x in sharded.parameters()], want, 1e-3)

print(f"rank {RANK} agrees", flush=True)
dist.destroy_process_group()
