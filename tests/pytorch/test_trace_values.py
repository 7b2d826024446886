"""Steps with Python numbers, `autograd.Function` and complex tensors."""

import functools
import math

import gallery
import pytest
import recurc
import torch
import torch.nn.functional as F
from common import assert_close, compare, with_gradients
from recurc.trace import tracing
from test_trace import check, loop, scan, spec_of, vectors
from test_transforms import whole_graph
from torch.utils._pytree import tree_map
from trace_cases import Reversed, Spike, Straight


def refused_at(step, offset, message):
    line = step.__code__.co_firstlineno + offset
    return pytest.raises(NotImplementedError, match=f"test_trace_values.py:{line}: .*{message}")


def test_numbers_and_none_reach_the_step_as_they_are(device):
    def step(h, rate, x, bias, times, is_negated):
        for _ in range(times):
            h = rate * h + (x if bias is None else x + bias)
        return h, -h if is_negated else h

    def by_hand(h, x):
        return loop(lambda h, x: step(h, 0.5, x, None, 2, True), h, x)

    compare(lambda h, x: scan(step, h, 0.5, x, None, 2, True), by_hand, vectors(), device)
    h, x = vectors()
    assert '"x" [B, T, H, K]' in spec_of(step, h, 0.5, x, None, 2, True)
    with pytest.raises(TypeError, match=r"inputs\[2\] is str; expected a tensor .* number or None"):
        scan(step, h, 0.5, x, "bias", 2, True)
    with pytest.raises(ValueError, match="at least one input that is a tensor"):
        scan(step, h, 0.5)


@pytest.mark.parametrize("entry", ["closed over", "input", "compiled"])
def test_a_float_that_keeps_changing_becomes_an_argument(device, entry, monkeypatch):
    def step(h, x, rate):
        slope = torch.func.grad(lambda z: (rate * z - x).square().sum())(h)
        h = math.exp(-rate) * h.add(slope, alpha=-rate / 4) + rate**x + x.clamp(max=rate)
        return h, torch.where(x > rate, rate, F.leaky_relu(h, rate)).masked_fill(x < -rate, rate)

    def closed(h, x):
        return step(h, x, rate)

    compiled = recurc.compile(closed)
    run = {
        "closed over": functools.partial(scan, closed),
        "input": lambda h, x: scan(step, h, x, rate),
        "compiled": functools.partial(compiled, form="serial"),
    }[entry]
    h, x = vectors()
    for rate in (0.1, 0.2):  # noqa: B007
        run(h.to("meta"), x.to("meta"))
    for rate in (0.25, 0.5, 0.75, 1.0):
        x[0, 0, 0, 0] = rate
        compare(run, functools.partial(loop, closed), (h, x), device)
        monkeypatch.setattr(tracing, "_write_spec", None)


def test_a_float_that_cannot_be_an_argument_warns():
    def run(beta):
        return scan(lambda h, x: (h, F.softplus(x, beta)), *(x.to("meta") for x in vectors()))

    run(1.5), run(2.5)
    with pytest.warns(UserWarning, match="test_trace_values.py:.* softplus keeps changing"):
        run(3.5)


def test_a_spiking_neuron_has_its_surrogate_gradient(device):
    def step(h, x):
        h = 0.9 * Reversed.apply(h) + Straight.apply(x)
        spike = Spike.apply(h - 0.5, 2.0)
        with torch.no_grad():
            reset = Spike.apply(h, 1.0)
        return h - spike - reset / 2, spike

    check(step, *vectors(), device=device)


class Learned(torch.autograd.Function):
    """Rounds to multiples of a size, which gets a gradient too."""

    @staticmethod
    def forward(ctx, x, size):
        ctx.save_for_backward(x / size, size)
        return (x / size).round() * size

    @staticmethod
    def backward(ctx, gradient):
        scaled, size = ctx.saved_tensors
        return gradient * size.sqrt(), (gradient * (scaled.round() - scaled)).sum()


@pytest.mark.parametrize("entry", ["scan", "compiled", "graph"])
def test_a_function_may_take_closed_over_tensors(device, entry):
    apply = Learned.apply

    def run(scan, size, h, x):
        def step(h, x):
            return apply(h + x, size), apply(h, size.exp()) * Spike.apply(size * 3, 2.0)

        return scan(step, h, x)

    def compiled(step, h, x):
        own = recurc.compile(step)
        with pytest.warns(UserWarning, match="autograd.Function of closed-over tensors alone"):
            own(h, x, form="serial")
        return own(h, x, form="serial")

    ours = functools.partial(run, compiled if entry == "compiled" else scan)
    if entry == "graph":
        ours = whole_graph(ours)
    compare(ours, functools.partial(run, loop), (torch.tensor(0.3), *vectors()), device)


@pytest.mark.parametrize("entry", ["scan", "compiled", "graph"])
def test_outputs_may_be_none(entry):
    def silent(h, x):
        return 0.5 * h + x, None

    def partly_silent(h, x):
        return 0.5 * h + x, (None, h * x, None)

    def with_outputs(h, x):
        return 0.5 * h + x, h * x

    h, x = vectors()
    final, out = loop(with_outputs, h, x)
    for step, want in ((silent, None), (partly_silent, (None, out, None))):
        run = functools.partial(scan, step)
        run = {"scan": run, "compiled": recurc.compile(step), "graph": whole_graph(run)}[entry]
        for _ in range(2):
            torch.testing.assert_close(run(h, x), (final, want))


def test_a_state_may_not_become_none():
    with pytest.raises(ValueError, match=r"takes a state like \[3\], but returns None"):
        scan(lambda h, x: (None, x), *vectors())


def test_one_hot_of_an_input(device):
    def step(h, x, slot):
        return h + F.one_hot(slot, 3) * x, h

    check(step, *vectors(), torch.arange(8).view(1, 4, 2) % 3, device=device)


def function_of(forward, backward):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), members).apply


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, g: g.clamp(-100, 100), "backward of Custom is not linear in its gradient"),
        (lambda ctx, g: g + 1, "backward of Custom is not linear in its gradient"),
        (lambda ctx, g: g.sort().values, "cannot hold this use of sort"),
    ],
)
def test_a_backward_that_cannot_be_expressed_is_refused(backward, message):
    apply = function_of(lambda ctx, x: x, backward)

    def step(h, x):
        return h + apply(x), h

    h, x = vectors()
    assert_close(scan(step, h, x)[0], h + x.sum(1))
    with refused_at(backward, 0, message) if "sort" in message else refused_at(step, 1, message):
        scan(step, h, x.requires_grad_())


def test_a_function_that_works_in_place_is_refused():
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    apply = function_of(forward, lambda ctx, g: g)
    with refused_at(forward, 2, "Custom changes an argument in place"):
        scan(lambda h, x: (h + apply(x * 1), h), *vectors())


@pytest.mark.parametrize(
    "apply",
    [
        function_of(lambda ctx, x: x.sign(), lambda ctx, g: g),
        function_of(lambda ctx, x: x.clamp(-1, 1), lambda ctx, g: 2 * g.flip(0) - g.sum()),
        lambda x: Reversed.apply(x).clamp(-1, 1) + Spike.apply(x, 2.0),
    ],
)
def test_an_infinite_input_gets_its_gradient(apply, device):
    def step(h, x):
        h = 0.5 * h + apply(x + h)
        return h, h

    h, x = vectors()
    x[0, 1, :, 0], x[0, 2, :, 1] = math.inf, -math.inf
    check(step, h, x, device=device)


def test_an_infinite_derivative_leaves_the_value_alone():
    def forward(ctx, x):
        ctx.root = x.sqrt()
        return ctx.root * 1

    apply = function_of(forward, lambda ctx, g: g / (2 * ctx.root))
    x = torch.tensor([0, 4, math.inf]).view(1, 1, 1, 3)
    assert torch.equal(scan(lambda h, x: (h, apply(x)), x[0], x)[1], x.sqrt())


def compare_complex(run, arguments, device):
    """`run(scan, ...)` gets complex tensors, whose parts `arguments` has along a last axis."""

    def real_run(scan, *parts):
        results = run(scan, *map(torch.view_as_complex, parts))
        return tree_map(lambda x: torch.view_as_real(x) if x.is_complex() else x, results)

    compare(functools.partial(real_run, scan), functools.partial(real_run, loop), arguments, device)


def test_a_complex_matrix_state(device):
    def run(scan, turn, S, q, k, v, decay):
        def step(state, q, k, v, decay):
            S = turn.exp() * decay[:, None] * state["S"] + torch.outer(k.conj(), v.real)
            return {"S": S, "size": state["size"] + k.abs()}, (q @ S, S.sum().angle())

        return scan(step, {"S": S, "size": S.real[..., 0]}, q.conj(), k, v, decay)

    tokens = torch.randn(4, 1, 4, 2, 3, 2) / 2
    compare_complex(run, (torch.randn(2) / 4, torch.randn(1, 2, 3, 3, 2), *tokens), device)


def test_lru_with_sixteen_bit_parameters(device):
    step, make_inputs, _ = gallery.RECURRENCES["lru"]
    draw = gallery.Draw({"B": 1, "T": 6, "H": 2, "K": 4, "V": 4}, "cpu", torch.bfloat16)
    state, inputs = make_inputs(draw)

    def run(scan, state, *inputs):
        final, out = scan(step, torch.view_as_complex(state), *inputs)
        return torch.view_as_real(final), out

    arguments = torch.view_as_real(state), *inputs
    got = with_gradients(functools.partial(run, scan), arguments, device)
    assert [x.dtype for x in got[0]] == [torch.float32, torch.bfloat16]
    want = with_gradients(functools.partial(run, loop), arguments, dtype=torch.float64)
    assert_close(got, want, 1e-2)


def spin(h, x):
    h = 0.9j * h + x
    return h, h


def test_a_complex_output_of_sixteen_bit_inputs(device):
    h, x = (z.to(device) for z in vectors())
    h, x = torch.complex(h, -h), x.bfloat16()
    got, want = scan(spin, h, x), loop(spin, h, x.float())
    assert [z.dtype for z in got] == [torch.complex64] * 2
    assert_close(*tree_map(torch.view_as_real, (got, want)))
    with pytest.raises(ValueError, match=r"takes a state like \[3\], but returns Complex"):
        scan(spin, h.real, x)


def test_a_complex_pool(device):
    h, x = (z.to(device) for z in vectors())
    pool, slots = torch.complex(h, -h).repeat(3, 1, 1), torch.tensor([1], device=device)
    want = pool.clone()
    want[1:2], out = loop(spin, pool[:1], x)
    got = scan(spin, pool, x, slots=recurc.Slots(slots))
    assert got[0] is pool
    assert_close(*tree_map(torch.view_as_real, (got, (want, out))))
