"""Steps and built-ins under torch.compile, torch.export, torch.func.grad and vmap."""

import functools
import types

import numpy as np
import pytest
import recurc
import torch
from common import assert_close, conv_inputs, delta_inputs, loss_of, ssd_inputs, with_gradients
from recurc import dynamo, ops
from test_compiled import Cell, Layer, decay
from test_trace import Pair, loop, vectors
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.utils._pytree import tree_leaves, tree_map

SCALE = 0.5


@pytest.fixture(autouse=True)
def serial():
    torch._dynamo.reset()
    with recurc.configure(form="serial"):
        yield


def whole_graph(function, **options):
    if not dynamo.CAN_CAPTURE:
        pytest.skip("needs PyTorch 2.16")
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


class Model(nn.Module):
    """Has a compiled module, a compiled method, and a local step that closes over a new tensor."""

    def __init__(self, scan=recurc.scan):
        super().__init__()
        self.cell, self.rate = recurc.compile(Cell()), nn.Parameter(torch.rand(3))
        self.method, self.scan = recurc.compile(self.step), scan

    def step(self, h, x):
        return decay(h, x, self.rate)

    def forward(self, h, x):
        rate = self.rate * x.mean()

        def local(state, x):
            h, out = decay(state["h"], x * SCALE, rate.float().cos().to(x))
            return {"h": h}, (out, -out)

        for inner in (self.cell, self.method):
            h, x = inner(h, x) if self.scan is recurc.scan else loop(inner.step, h, x)
        return self.scan(local, {"h": h}, x)


def twins(device):
    """A model, and one with the same parameters that runs loops."""
    ours, theirs = Model(), Model(loop)
    theirs.load_state_dict(ours.state_dict())
    return ours.to(device), theirs


def with_parameter_gradients(model, arguments):
    results = model(*arguments)
    parameters = [x for _, x in sorted(model.named_parameters())]
    return results, torch.autograd.grad(loss_of(results), parameters)


TRACERS = {
    "compile": lambda model, _: whole_graph(model),
    "dynamic": lambda model, _: whole_graph(model, dynamic=True),
    "export": lambda model, example: torch.export.export(model, example, strict=False).module(),
    "strict": lambda model, example: torch.export.export(model, example, strict=True).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_steps_in_one_graph(device, tracer):
    if tracer == "strict" and not dynamo.CAN_CAPTURE:
        pytest.skip("needs PyTorch 2.16")
    ours, theirs = twins(device)
    graph = TRACERS[tracer](ours, tuple(x.to(device) for x in vectors()))
    for _ in range(2):
        arguments = [torch.randn_like(x) / 2 for x in vectors()]
        got = with_parameter_gradients(graph, [x.to(device) for x in arguments])
        assert_close(got, with_parameter_gradients(theirs, arguments), 1e-3)
        for x in (*graph.parameters(), *theirs.parameters()):
            x.data.neg_()


def test_a_graph_follows_what_its_step_closes_over(monkeypatch):
    options, (h, x) = types.SimpleNamespace(rate=None), vectors()

    def step(h, x):
        return decay(h, x, options.rate * SCALE)

    graph = whole_graph(lambda h, x: recurc.scan(step, h, x))
    for scale, rate in (
        (0.5, 1),
        (0.25, 1),
        (0.75, 1),
        (0.75, 2),
        (0.5, torch.rand(3)),
        (0.5, torch.rand(3)),
    ):
        monkeypatch.setitem(globals(), "SCALE", scale)
        options.rate = rate
        assert_close(graph(h, x), loop(step, h, x))


def test_a_graph_sees_variables_that_it_has_just_assigned(monkeypatch):
    rate = 1

    def step(state, x):
        h, out = decay(state.first, x * SCALE, rate)
        return Pair(h, state.second + out), out

    def run(scan, h, x):
        global SCALE
        nonlocal rate
        SCALE, rate = x.mean(), h.mean()
        return scan(step, Pair(h, -h), x)

    monkeypatch.setitem(globals(), "SCALE", 1)
    assert_close(whole_graph(run)(recurc.scan, *vectors()), run(loop, *vectors()))


def test_a_graph_takes_sixteen_bit_parameters_and_every_keyword(device):
    cell, (h, x) = Cell().to(device, torch.bfloat16), (z.to(device) for z in vectors())
    offsets, slots = (torch.tensor(z, device=device) for z in ([0, 1, 3], [2, 0]))

    @torch.no_grad()
    def run(pool, x):
        where = {"cu_seqlens": offsets, "slots": recurc.Slots(slots)}
        return recurc.scan(cell, pool, x.bfloat16(), reverse=True, form="serial", **where)[1]

    pools = [h.repeat(3, 1, 1) for _ in range(2)]
    assert_close((whole_graph(run)(pools[0], x), pools[0]), (run(pools[1], x), pools[1]), 0)


def test_what_a_graph_cannot_hold_breaks_it():
    rates, (h, x) = np.random.default_rng(0), vectors()

    def run(h, x):
        return recurc.scan(lambda h, x: decay(h, x, 0.5 if rates else 0), h, x)

    assert_close(torch.compile(run, backend="eager")(h, x), run(h, x))
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="an object of type Generator"):
        whole_graph(run)(h, x)


def test_an_attribute_of_a_tensor_is_not_lost():
    weight, (h, x) = torch.ones(3), vectors()
    weight.rate = 0.5

    def run(scan, h, x):
        return scan(lambda h, x: decay(h, x, getattr(weight, "rate", 1)), h, x)

    assert_close(torch.compile(run, backend="aot_eager")(recurc.scan, h, x), run(loop, h, x))


def test_a_graph_tells_steps_apart():
    graph, (h, x) = whole_graph(lambda step, h, x: recurc.scan(step, h, x)), vectors()
    for step in (lambda h, x: decay(h, x, 0.5), lambda h, x: decay(h, x, 0.25), Cell(), Cell()):
        assert_close(graph(step, h, x), loop(step, h, x))


def test_gradients_for_each_sample(device):
    def per_sample(model, h, xs):
        def loss(parameters, x):
            return sum(
                y.sin().sum() for y in tree_leaves(functional_call(model, parameters, (h, x)))
            )

        parameters = dict(model.named_parameters())
        if model.scan is recurc.scan:
            return vmap(grad(loss), (None, 0))(parameters, xs)
        return stacked([grad(loss)(parameters, x) for x in xs])

    ours, theirs = twins(device)
    h, xs = vectors()[0], torch.randn(3, 1, 4, 2, 3) / 2
    assert_close(per_sample(ours, h.to(device), xs.to(device)), per_sample(theirs, h, xs), 1e-3)


def test_an_ensemble_maps_over_closed_over_parameters(device):
    layer, rates = Layer(), torch.rand(2, 3)

    def ensemble(rates, h, x):
        return vmap(lambda rate: functional_call(layer, {"rate": rate}, (h, x)))(rates)

    def by_hand(rates, h, x):
        return stacked([loop(functools.partial(decay, rate=rate), h, x) for rate in rates])

    arguments = rates, *vectors()
    assert_close(with_gradients(ensemble, arguments, device), with_gradients(by_hand, arguments))


def stacked(results):
    return tree_map(lambda *x: torch.stack(x), *results)


def packed_gla(q, k, v, g):
    return ops.gla(q, k, v, g, cu_seqlens=torch.tensor([0, 2, 5], device=q.device))


SUBJECTS = {
    "conv": (ops.causal_conv1d, lambda: conv_inputs(tokens=5)),
    "ssd": (ops.ssd, lambda: ssd_inputs(tokens=5, width=2, size=2)),
    "packed": (packed_gla, lambda: delta_inputs(1, 5, keys=2, values=2)[:4]),
    "step": (functools.partial(recurc.scan, decay), lambda: [*vectors(), torch.rand(1, 1, 1)]),
}


@pytest.mark.parametrize("subject", SUBJECTS)
def test_grad_and_vmap(device, subject):
    function, make_inputs = SUBJECTS[subject]
    inputs = [x.to(device) for x in make_inputs()]

    def loss(*inputs):
        return sum(x.sin().sum() for x in function(*inputs))

    def by_autograd(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(loss(*leaves), leaves)

    gradient = grad(loss, tuple(range(len(inputs))))
    assert_close(gradient(*inputs), by_autograd(*inputs))
    # Every other input is mapped, along its last dimension.
    dims = tuple(None if n % 2 else -1 for n in range(len(inputs)))
    halved = [x / 2 if dim else x for x, dim in zip(inputs, dims, strict=True)]
    both = [
        torch.stack([x, y], -1) if dim else x
        for x, y, dim in zip(inputs, halved, dims, strict=True)
    ]
    assert_close(vmap(function, dims)(*both), stacked([function(*inputs), function(*halved)]))
    assert_close(vmap(gradient, dims)(*both), stacked([gradient(*inputs), gradient(*halved)]))


def test_transforms_compose():
    x, *rest = conv_inputs(1, 3, 2)

    def function(x):
        return ops.causal_conv1d(x, *rest)[0].sin()

    assert_close(jacrev(function)(x), torch.autograd.functional.jacobian(function, x))
    gradient, xs = grad(lambda x: function(x).sum()), torch.stack([x, -x])
    want = stacked([gradient(x), gradient(-x)])
    assert_close(grad(lambda xs: vmap(function)(xs).sum())(xs), want)
    assert_close(vmap(vmap(gradient))(xs[None])[0], want)
    with pytest.raises(NotImplementedError, match="pool in place, which vmap cannot"):
        vmap(lambda x: ops.causal_conv1d(x, *rest, slots=recurc.Slots()))(xs)

    # With a parameter that requires a gradient, the compiler also traces the second derivative.
    rest[0].requires_grad_()
    got = whole_graph(vmap(gradient))(xs)
    assert_close(got, want)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        got.sum().backward()
