"""Inputs of the kinds that have broken other kernels, where those need PyTorch or a large GPU."""

import pytest
import recurc
import torch
from common import assert_close, delta_inputs
from recurc import ops
from test_ops import arguments_of

large = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.mem_get_info()[1] < 70e9,
    reason="needs a CUDA GPU of 80 GB",
)
#: Under pytest-xdist's --dist loadgroup, these take turns with the GPU's memory.
alone = pytest.mark.xdist_group("memory")


@pytest.fixture(autouse=True)
def return_memory():
    yield
    torch.cuda.empty_cache()


def train(function, arguments, direction=None, **settings):
    leaves = [x.detach().requires_grad_() for x in arguments]
    out = function(*leaves, **settings)[0]
    seed = out.detach() if direction is None else direction
    return [out.detach(), *torch.autograd.grad(out, leaves, seed)]


def stretched(arguments, batch, tokens):
    """New values of the same kinds, for another batch and length."""

    def redraw(x):
        if x.shape[:2] == (2, 37):
            picks = torch.randint(74, (batch, tokens), device="cuda")
            return x.cuda().flatten(0, 1)[picks]
        return x.cuda()[torch.arange(batch) % 2] if x.ndim == 4 else x.cuda()

    return [redraw(x) for x in arguments]


@large
@alone
@pytest.mark.parametrize("name", recurc.operator.BUILTINS)
def test_a_token_stride_of_half_a_million(name):
    arguments = stretched(arguments_of(name), 1, 4200)
    first = arguments[0] = arguments[0].bfloat16()
    memory = torch.empty(1, 4200, 1 << 19, dtype=first.dtype, device="cuda")
    view = memory[..., : first[0, 0].numel()].unflatten(2, first.shape[2:]).copy_(first)
    function = getattr(ops, name)
    assert_close(train(function, [view, *arguments[1:]]), train(function, arguments), 0)


@large
@alone
@pytest.mark.parametrize("tokens", [1, 37])
def test_the_last_slot_of_a_pool_of_eight_gigabytes(tokens):
    *inputs, state = (x.cuda() for x in delta_inputs(tokens=tokens))
    pool = torch.empty(4200, 1 << 19, device="cuda")[:, :512].unflatten(1, state.shape[1:])
    slots = torch.tensor([4199, 4096], dtype=torch.int32, device="cuda")
    pool[slots] = state
    out, _ = ops.gdn2(*inputs, pool, slots=recurc.Slots(slots))
    assert_close((out, pool[slots]), ops.gdn2(*inputs, state), 1e-6)


@large
@alone
def test_half_a_million_tokens_of_eighty_heads():
    """A decay of zero cuts the last tokens off, so they equal a short run."""
    tokens, last = 512_000, 1000
    x = torch.randn(1, tokens, 80, 64, dtype=torch.bfloat16, device="cuda")
    b, c = torch.randn(2, 1, tokens, 1, 32, dtype=torch.bfloat16, device="cuda")
    dt, a = torch.rand(1, tokens, 80, device="cuda") / 10, -torch.ones(80, device="cuda")
    dt[:, -last], x[:, -last] = 200, 0
    got = train(lambda x, dt, b, c: ops.ssd(x, dt, a, b, c), (x, dt, b, c), x)
    tail = [y[:, -last:] for y in (x, dt, b, c)]
    want = train(lambda x, dt, b, c: ops.ssd(x, dt, a, b, c), tail, tail[0])
    assert_close(*([y[:, 1 - last :] for y in results] for results in (got, want)), 1e-2)


@large
@pytest.mark.parametrize("name", recurc.operator.BUILTINS)
@pytest.mark.parametrize("tokens", [1, 32])
def test_more_than_65535_blocks(name, tokens):
    function, batch = getattr(ops, name), 66_000
    arguments = stretched(arguments_of(name), batch, tokens)
    whole = train(function, arguments)
    halves = [
        train(function, [x[part] if len(x) == batch else x for x in arguments])
        for part in (slice(batch // 2), slice(batch // 2, None))
    ]
    joined = [
        x + y if len(x) < batch // 2 else torch.cat([x, y]) for x, y in zip(*halves, strict=True)
    ]
    assert_close(whole, joined, 1e-3)


def test_a_long_decode_does_not_drift(device):
    q, k, v, g, state = (x.to(device) for x in arguments_of("gla"))
    q, k, v = (x[:, :1].half() for x in (q, k, 0 * v))
    g, pool = torch.full_like(g[:, :1], -1e-4), state.clone()
    for _ in range(8192):
        ops.gla(q, k, v, g, pool, slots=recurc.Slots())
    assert_close(pool, state * torch.tensor(-0.8192).exp(), 1e-3)


def test_gradients_that_are_slices_or_have_no_stride(device):
    arguments = [x.to(device) for x in delta_inputs()]
    wide = torch.randn(2, 37, 2, 35, device=device)
    for direction in (wide[..., 3:19], wide[:1, :1, :1, :1].expand(2, 37, 2, 16)):
        assert_close(*(train(ops.gdn2, arguments, x) for x in (direction, direction.clone())), 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", recurc.operator.BUILTINS)
def test_a_training_graph_replays_with_other_lengths(name):
    stateless = [x for x in arguments_of(name) if x.ndim < 4 or x.shape[1] == 37]
    arguments, function = stretched(stateless, 1, 256), getattr(ops, name)
    offsets = torch.tensor([0, 100, 256, 256], dtype=torch.int32, device="cuda")
    train(function, arguments, cu_seqlens=offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = train(function, arguments, cu_seqlens=offsets)
    offsets.copy_(torch.tensor([0, 1, 65, 256]))
    graph.replay()
    assert_close(got, train(function, arguments, cu_seqlens=offsets), 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_graph_lists_its_work_again_for_other_lengths():
    """512 blocks, which is more than a GPU runs at once, so that they take a work list."""
    shape = 1, 2048, 64
    q, k, v = (torch.randn(3, *shape, 64, device="cuda") / 8).bfloat16()
    arguments = [q, k, v, -torch.rand(shape, device="cuda"), torch.rand(shape, device="cuda")]
    offsets = torch.tensor([0, 5, 900, 900, 1000, 1001, 1500, 1600, 2048], device="cuda")
    train(ops.gated_delta_rule, arguments, cu_seqlens=offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = train(ops.gated_delta_rule, arguments, cu_seqlens=offsets)
    offsets.copy_(torch.tensor([0, 1200, 1201, 1300, 1300, 1700, 1716, 2047, 2048]))
    graph.replay()
    assert_close(got, train(ops.gated_delta_rule, arguments, cu_seqlens=offsets), 0)
