"""Steps as people write them, against the same function in a loop."""

import functools
import warnings

import pytest
import recurc
import torch
import torch.nn.functional as F
from common import assert_close, compare, delta_inputs
from torch.utils._pytree import tree_map


def loop(step, state, *inputs):
    outs = []
    for token in zip(*(x.unbind(1) for x in inputs), strict=True):
        state, out = torch.vmap(torch.vmap(step))(state, *token)
        outs.append(out)
    return state, tree_map(lambda *x: torch.stack(x, 1), *outs)


def gated_delta(S, q, k, v, g, b, w):
    S = S * torch.exp(g.mean())
    S = S + torch.outer(k, b[0] * (v - k @ S))
    return S, q @ S


def with_einsum(S, q, k, v, g, b, w):
    S = torch.einsum("k,kv->kv", g.exp(), S)
    S = S + torch.einsum("k,v", k, w * v - torch.einsum("k,k,kv->v", b, k, S))
    return S, torch.einsum("kv,k->v", [S, q]) / q.shape[-1] ** 0.5


def with_broadcasts(S, q, k, v, g, b, w):
    S = torch.sigmoid(g + 3)[:, None] * S + k.unsqueeze(-1) * F.silu(v)[None, :]
    return S, (S * q.view(-1, 1)).sum(0)


def with_transposes(S, q, k, v, g, b, w):
    St = S.T * 0.9 + (v - S.t() @ k)[:, None] @ k[None]
    return St.mT, St @ q


def householder(S, q, k, v, g, b, w):
    reflect = torch.eye(len(k), dtype=k.dtype, device=k.device) - torch.outer(k, b * k)
    S = reflect @ torch.diag(g.exp()) @ S + torch.outer(k, v)
    return S, S.T @ q


def with_norms(S, q, k, v, g, b, w):
    v = v * torch.rsqrt(v.pow(2).mean() + 1e-5)
    k = F.normalize(k + b, dim=-1)
    S = torch.exp(F.logsigmoid(g + 4))[:, None] * S + torch.outer(k, v - k @ S)
    return S, (q / q.norm()) @ S * torch.where(w > 0.5, w, 0.1)


def in_place(S, q, k, v, g, b, w):
    S = S.clone()
    S *= 0.95
    S += torch.outer(k.float().to(v.dtype), v.to(S.device))
    return S, q @ S


def output_norm(S, q, k, v, g, b, w):
    S = 0.9 * S + torch.outer(F.softmax(k, -1), v)
    return S, F.layer_norm(q @ S, v.shape) + F.rms_norm(v, v.shape)


def nonlinear(S, q, k, v, g, b, w):
    S = torch.tanh(S * 0.9 + torch.outer(k, v))
    return S, (q @ S, S.amax(0))


def symmetric(S, q, k, v, g, b, w):
    S = 0.45 * (S + S.T) + torch.outer(k, k)
    return S, torch.diagonal(S) + S[1]


CHUNKED = [
    output_norm,
    gated_delta,
    with_einsum,
    with_broadcasts,
    with_transposes,
    householder,
    with_norms,
    in_place,
]


def check(step, state, inputs, device, **settings):
    scan = functools.partial(recurc.scan, step, **settings)
    compare(scan, functools.partial(loop, step), (state, *inputs), device)


@pytest.mark.parametrize("step", CHUNKED)
def test_spellings_are_chunked(device, step):
    *inputs, state = delta_inputs()
    check(step, state, inputs, device, form="chunked")
    assert "form: chunked" in recurc.explain(step, state, *inputs, target="sm_90a", backward=True)


@pytest.mark.filterwarnings("ignore::recurc.SerialWarning")
@pytest.mark.parametrize("step", [nonlinear, symmetric])
def test_other_steps(device, step):
    *inputs, state = delta_inputs(tokens=9, keys=8, values=8)
    check(step, state, inputs, device)


def test_tuple_states(device):
    def step(state, q, k, v):
        total, S, last = state
        S, total = 0.9 * S + torch.outer(last, v), 0.9 * total + k.abs()
        return (total, S, k), q @ S / (1 + q.abs() @ total)

    q, k, v, *_, state = delta_inputs()
    check(
        step,
        (torch.rand(2, 2, 16), state, torch.randn(2, 2, 16)),
        (q, k, v),
        device,
        form="chunked",
    )


def test_functions(device):
    def step(h, x, reset):
        activations = (
            F.gelu(x), F.gelu(x, approximate="tanh"), F.elu(x), F.relu(x), F.leaky_relu(x),
            F.mish(x), F.softplus(x, 2),
            x.clamp(-0.5, 0.5), F.hardsigmoid(x), torch.lerp(h, x, 0.3),
            1 - x**3, 2**x, x.square().log1p(), x.sign(),
            torch.maximum(x, h), x.masked_fill(~(x > 0) & (h < 1), 2),
            x.std(), x.max(), x.logsumexp(0), x.detach().floor(), x % 2,
        )  # fmt: skip
        moves = (
            x.roll(1), x.flip(0), x.cumsum(0), torch.cat([h[3:], x[:3]]),
            x.view(2, 3).T.reshape(6), h.view(3, 2).sum(1),
            torch.stack(x.chunk(2)), F.pad(x[:-1], (1, 0)),
            torch.arange(6, device=x.device) * x, x[None, :1],
        )  # fmt: skip
        return torch.where(reset, x, 0.5 * h + x), (activations, moves)

    inputs = torch.randn(2, 5, 3, 6), torch.rand(2, 5, 3) > 0.5
    check(step, torch.randn(2, 3, 6), inputs, device, form="serial")


def test_closed_over_parameters_get_gradients(device):
    def run(scan, W, bias, rate, h, x):
        def step(h, x):
            h = torch.tanh(F.linear(h, W.T / 2, bias) + x * (-rate).exp())
            return h, h

        return scan(step, h, x)

    arguments = (
        torch.randn(6, 6),
        torch.randn(6),
        torch.tensor(0.3),
        torch.randn(2, 3, 6),
        torch.randn(2, 9, 3, 6),
    )
    scan = functools.partial(recurc.scan, form="serial")
    compare(functools.partial(run, scan), functools.partial(run, loop), arguments, device)


def test_each_call_sees_what_the_step_closes_over_now(device):
    state, x = torch.zeros(1, 1, device=device), torch.ones(1, 5, 1, device=device)
    closed = {}

    def step(h, x):
        return h + x * closed["number"] * closed["tensor"], h

    for number, tensor in [(1, 1.0), (2, 1.0), (2, 3.0)]:
        closed.update(number=number, tensor=torch.tensor(tensor))
        assert recurc.scan(step, state, x, form="serial")[0].item() == 5 * number * tensor


def test_shared_grouped_and_packed_inputs(device):
    def step(S, v, q, k, rate):
        S = torch.exp(-rate) * S + torch.outer(k, v)
        return S, q @ S

    def packed(state, *inputs):
        return recurc.scan(
            step, state, *inputs, cu_seqlens=torch.tensor([0, 20, 30], device=device)
        )

    def by_hand(state, v, q, k, rate):
        inputs = v, q.repeat_interleave(2, 2), k.expand(-1, -1, 4, -1), rate.expand(1, 37, 4)
        first, second = (
            loop(step, state[[n]], *(x[:, part] for x in inputs))
            for n, part in enumerate([slice(20), slice(20, 30)])
        )
        return torch.cat([first[0], second[0]]), torch.cat([first[1], second[1], v[:, 30:] * 0], 1)

    q, k, v, *_ = delta_inputs(batch=1, heads=4)
    compare(
        packed,
        by_hand,
        (torch.randn(2, 4, 16, 16), v, q[:, :, :2], k[:, :, :1], torch.rand(1, 1, 4)),
        device,
    )


def test_sixteen_bits_in_a_compiled_function(device):
    *inputs, state = delta_inputs()
    inputs = [x.bfloat16() for x in inputs]
    compiled = torch.compile(lambda *x: recurc.scan(with_einsum, *x), backend="aot_eager")
    final, out = compiled(state.to(device), *(x.to(device) for x in inputs))
    assert (final.dtype, out.dtype) == (torch.float32, torch.bfloat16)
    assert_close((final, out), loop(with_einsum, state, *(x.float() for x in inputs)), 1e-2)


def test_the_serial_form_warns_once_at_the_line():
    def step(S, k):
        return torch.sin(S + torch.outer(k, k + 1)), k

    state, k = torch.zeros(1, 1, 4, 4), torch.ones(1, 9, 1, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (9, 8):
            recurc.scan(step, state, k[:, :tokens])
    [warning] = [x for x in caught if x.category is recurc.SerialWarning]
    assert (
        f"test_scan.py:{step.__code__.co_firstlineno + 1}:1: the forward pass runs serially: "
        in str(warning.message)
    )
    with pytest.raises(NotImplementedError, match="there is no chunked form"):
        recurc.scan(step, state, k, form="chunked")


def test_explain():
    *inputs, state = delta_inputs()
    text = recurc.explain(householder, state, *inputs, target="sm_90a")
    assert all(
        x in text for x in ("rec.scan", "chunk.inverse", "form: chunked, on sm_90a", "scan warps")
    )
    backward = recurc.explain(gated_delta, state, *inputs, backward=True)
    assert "the gradients within each chunk" in backward


OUTSIDE = torch.zeros(4)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda h, x: (h + x.sort().values, x), "cannot hold this use of sort"),
        (lambda h, x: (h + x[x.argmax()], x), "cannot hold this use of"),
        (lambda h, x: (h + x.long(), x), "cannot hold this use of long"),
        (lambda h, x: (h + x if x.sum() > 0 else h, x), "cannot branch on a tensor"),
        (lambda h, x: (h + torch.randn(4), x), "randn is random"),
        (lambda h, x: (h + OUTSIDE.add_(x), x), "cannot change a tensor from outside"),
    ],
)
def test_what_is_unsupported_is_reported_at_its_line(step, message):
    place = step.__code__.co_firstlineno
    with pytest.raises(NotImplementedError, match=f"test_scan.py:{place}: .*{message}"):
        recurc.scan(step, torch.zeros(1, 1, 4), torch.ones(1, 9, 1, 4))


@pytest.mark.parametrize(
    ("step", "state", "x", "message"),
    [
        (lambda h, x: (h, x), None, torch.ones(1, 9, 1), "state is NoneType"),
        (lambda h, x: (h, x), torch.ones(1, 2), torch.ones(9), r"inputs\[0\] has the shape \[9\]"),
        (
            lambda h, x: (h, x),
            torch.ones(1, 2),
            torch.ones(1, 9, 3),
            r"inputs\[0\] .* expected \[1, 9, 2",
        ),
        (
            lambda h, x: (h, x),
            torch.ones(1, 2),
            torch.ones(1, 9, 2, device="meta"),
            r"inputs\[0\] is on meta",
        ),
        (lambda h, x: h + x, torch.ones(1, 2), torch.ones(1, 9, 2), r"must return \(state, out\)"),
        (
            lambda h, x: (h + x, x),
            torch.ones(1, 2),
            torch.ones(1, 9, 2, 3),
            r"shapes \[\[\]\], but returns \[\[3\]\]",
        ),
    ],
)
def test_bad_arguments_are_named(step, state, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        recurc.scan(step, state, x)
