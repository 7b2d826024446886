"""The built-ins as PyTorch sees them."""

import functools

import plain
import pytest
import recurc
import torch
from common import assert_close, compare, delta_inputs, ssd_inputs, with_gradients
from conftest import require
from library import ROOT
from recurc import ops
from torch.utils.checkpoint import checkpoint


def arguments_of(name):
    q, k, v, g, b, w, state = delta_inputs()
    x, dt, a, ssd_b, c, d, z, bias, ssd_state = ssd_inputs()
    scalars = -dt.sigmoid(), dt.sigmoid(), dt
    return {
        "causal_conv1d": (torch.randn(2, 37, 6), torch.randn(6, 4), torch.randn(6)),
        "selective_scan": (z[..., 0], dt.sigmoid(), -torch.rand(4, 16), ssd_b, c, d),
        "ssd": (x, dt.sigmoid(), a, ssd_b, c, d, z, bias, ssd_state),
        "mamba3_siso": (c, ssd_b, x, *scalars, *torch.randn(2, 4, 16), torch.randn(2, 37, 1, 4)),
        "gated_delta_rule": (q, k, v, g[..., 0], b[..., 0]),
        "kda": (q, k, v, g, b[..., 0]),
        "gla": (q, k, v, g, state),
        "gdn2": (q, k, v, g, b, w),
    }[name]


@pytest.mark.parametrize("name", recurc.operator.BUILTINS)
def test_opcheck(device, name):
    arguments = [x.to(device).contiguous().requires_grad_() for x in arguments_of(name)]
    results = torch.library.opcheck(getattr(torch.ops.recurc, name), arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_in_place(device):
    arguments = [x.to(device) for x in arguments_of("gla")]
    slots = {"state_slots": torch.tensor([1, 0], device=device)}
    assert set(torch.library.opcheck(torch.ops.recurc.gla_inplace, arguments, slots).values()) == {
        "SUCCESS"
    }


def test_values_and_gradients(device):
    compare(ops.gdn2, plain.gdn2, delta_inputs(), device)
    ours, theirs = (functools.partial(x.ssd, dt_softplus=True) for x in (ops, plain))
    compare(ours, theirs, ssd_inputs(), device)


def test_staged_to_vulkan():
    require("vulkan")

    def staged(*arguments):
        with recurc.configure(backend="vulkan"):
            return ops.causal_conv1d(*arguments)

    compare(staged, plain.causal_conv1d, arguments_of("causal_conv1d"), "cpu")


def test_whole_graphs_compile(device):
    def model(*arguments):
        out, state = ops.gdn2(*arguments, scale=0.25)
        return out.tanh(), state

    compiled = torch.compile(
        model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for tokens in (37, 20, 21):
        compare(
            compiled, lambda *x: model(*(y.float() for y in x)), delta_inputs(tokens=tokens), device
        )


def test_decoding_into_a_pool_compiles(device):
    *inputs, state = (x.to(device) for x in delta_inputs(tokens=1))
    pool, slots = torch.cat([state, state]), torch.tensor([2, 1], device=device)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def decode(pool, *inputs):
        return ops.gdn2(*inputs, pool, slots=recurc.Slots(slots))[0]

    assert_close((decode(pool, *inputs), pool[slots]), ops.gdn2(*inputs, state))
    assert torch.equal(pool[[0, 3]], state)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_autocast_and_checkpointing(device, is_reentrant):
    def block(weight, q, k, v, *rest):
        return ops.gdn2(q, k, v @ weight, *rest)[0]

    def run(wrap):
        weight = torch.eye(16, device=device, requires_grad=True)
        with torch.autocast(device, torch.bfloat16):
            out = wrap(block)(weight, *inputs)
        out.sum().backward()
        assert out.dtype == torch.bfloat16
        return out, weight.grad

    inputs = [x.to(device) for x in delta_inputs()]
    recomputed = run(lambda f: functools.partial(checkpoint, f, use_reentrant=is_reentrant))
    assert_close(recomputed, run(lambda f: f), 0)
    assert_close(recomputed[0], plain.gdn2(*inputs)[0], 1e-2)


def test_graphs_replay_with_other_lengths_and_slots(device):
    if device == "cpu":
        pytest.skip("needs a CUDA GPU")
    inputs = [x.cuda() for x in delta_inputs(batch=1, tokens=200)[:-1]]
    pool = torch.randn(6, 2, 16, 16, device="cuda")
    offsets, slots, marks = (
        torch.zeros(n, dtype=torch.int32, device="cuda") for n in (3, 2, (2, 1))
    )
    call = functools.partial(
        ops.gdn2,
        *inputs,
        pool,
        cu_seqlens=offsets,
        slots=recurc.Slots(slots, checkpoints=marks, every=64),
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = call()
    for cuts, rows in (([0, 150, 200], [3, 1]), ([0, 7, 90], [0, 3])):
        (
            offsets.copy_(torch.tensor(cuts)),
            slots.copy_(torch.tensor(rows)),
            marks.copy_(torch.tensor([[4], [5]])),
        )
        want = ops.gdn2(*inputs, pool[rows], cu_seqlens=offsets)
        graph.replay()
        assert_close((out, pool[rows]), want)


def test_training_in_a_graph_on_a_side_stream(device):
    if device == "cpu":
        pytest.skip("needs a CUDA GPU")
    inputs = delta_inputs()
    graphed = torch.cuda.make_graphed_callables(
        lambda *x: ops.gdn2(*x), tuple(x.cuda().requires_grad_() for x in inputs)
    )
    with torch.cuda.stream(torch.cuda.Stream()):
        compare(graphed, plain.gdn2, delta_inputs(), "cuda")


def test_a_spec_from_a_file(device, tmp_path):
    path = tmp_path / "é 1.mlir"
    path.write_bytes(
        b"\xef\xbb\xbf" + (ROOT / "specs" / "gla.mlir").read_bytes().replace(b"\n", b"\r\n")
    )
    operator = recurc.load(path)

    def loaded(q, k, v, g, state):
        return tuple(operator(q=q, k=k, v=v, g=g, state=state, scale=2).values())

    arguments = arguments_of("gla")
    assert_close(
        *(
            with_gradients(f, arguments, device)
            for f in (loaded, functools.partial(ops.gla, scale=2))
        )
    )
    assert operator.launches == 2 and recurc.load(path) is operator


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"k": x["k"][..., 1:]}, "K is 15 in 'k'"),
        (lambda x: {"v": x["v"][0]}, r"'v' has the shape \[37, 2, 16\]"),
        (lambda x: {"g": x["g"].long()}, "'g' is i64; expected f32"),
        (lambda x: {"g": x["g"].bool()}, "'g' is torch.bool"),
        (lambda x: {"g": x["g"].tolist()}, "'g' is list; expected a tensor"),
        (lambda x: {"q": None}, "gla needs the tensor 'q'"),
        (lambda x: {"scale": torch.ones(())}, "'scale' is Tensor; expected a Python number"),
        (lambda x: {"scales": 1}, "no argument 'scales'"),
        (
            lambda x: {"cu_seqlens": torch.tensor([0, 37])},
            "count of sequences in 'cu_seqlens'|batch must be 1",
        ),
        (lambda x: {"slots": recurc.Slots(), "state": None}, "'slots' needs a pool"),
        (lambda x: {"slots": recurc.Slots((1, 0))}, "'state_slots' is tuple; expected a tensor"),
    ],
)
def test_bad_arguments_are_named(change, message):
    given = dict(zip(["q", "k", "v", "g", "state"], arguments_of("gla"), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        recurc.load("gla")(**given | change(given))


def test_mixed_devices_are_named(device):
    q, k, v, g, _ = arguments_of("gla")
    with pytest.raises(ValueError, match="'k' is on"):
        ops.gla(q, k.to("meta" if device == "cpu" else device), v, g)


def test_what_has_no_derivative_is_refused():
    q, k, v, g, state = arguments_of("gla")
    [gradient] = torch.autograd.grad(
        ops.gla(q.requires_grad_(), k.requires_grad_(), v, g)[0].sum(), q, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(lambda v: ops.gla(q, k, v, g), (v,), (v,))
    with pytest.raises(NotImplementedError, match="'slots' updates a pool in place"):
        ops.gla(q, k, v, g, state, slots=recurc.Slots())


def test_a_repeated_call_sees_new_tensors_and_shapes(device):
    def fresh(tokens):
        *inputs, state = (x.to(device) for x in delta_inputs())
        return *(x[:, :tokens].clone() for x in inputs), state

    kept = []
    for tokens in (1, 1, 1, 2, 2, 1):
        arguments = fresh(tokens)
        kept.append((ops.gdn2(*arguments), plain.gdn2(*arguments)))
    for got, want in kept:
        assert_close(got, want)
    leaves = [x.requires_grad_() for x in fresh(1)]
    assert ops.gdn2(*leaves)[0].grad_fn is not None


def test_a_repeated_call_updates_the_pool_that_it_is_given(device):
    *tokens, _ = (x.to(device)[:, :1] for x in delta_inputs())
    for order in ([0, 1], [1, 0], [1, 0]):
        pool, slots = delta_inputs()[-1].to(device), torch.tensor(order, device=device)
        want, version = plain.gdn2(*tokens, pool[slots]), pool._version
        out, _ = ops.gdn2(*tokens, pool, slots=recurc.Slots(slots))
        assert_close((out, pool[slots]), want)
        assert pool._version > version


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("groups", [1, 3])
def test_the_gated_norm(device, sigmoid, groups):
    arguments = *torch.randn(2, 2, 300, 3, 24), torch.randn(groups, 24)
    ours, theirs = (functools.partial(x.gated_norm, sigmoid=sigmoid) for x in (ops, plain))
    compare(ours, theirs, arguments, device)
