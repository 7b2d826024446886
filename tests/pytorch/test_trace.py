"""A traced step gives the values and gradients of a loop over it, or else raises at its line."""

import collections
import functools
import random
import re

import pytest
import recurc
import torch
import torch.nn.functional as F
from common import assert_close, compare
from recurc.trace import rules
from torch.func import functional_call, grad, jacrev, vjp, vmap
from torch.utils._pytree import tree_leaves, tree_map

scan = functools.partial(recurc.scan, form="serial")


def loop(step, state, *inputs):
    """The step, called for one sequence and head at a time."""
    batch, heads = tree_leaves(state)[0].shape[:2]
    tokens = max(x.shape[1] for x in inputs)
    inputs = [x.expand(batch, tokens, heads, *x.shape[3:]) for x in inputs]

    def stack(items, dim=0):
        return tree_map(lambda *x: torch.stack(x, dim), *items)

    def run(b, h):
        own, outs = tree_map(lambda x: x[b, h].clone(), state), []
        for t in range(tokens):
            own, out = step(own, *(x[b, t, h].clone() for x in inputs))
            outs.append(out)
        return own, stack(outs)

    rows = [[run(b, h) for h in range(heads)] for b in range(batch)]
    finals = stack([stack([final for final, _ in row]) for row in rows])
    return finals, stack([stack([out for _, out in row], 1) for row in rows])


def check(step, state, *inputs, device="cpu"):
    arguments = state, *inputs
    compare(functools.partial(scan, step), functools.partial(loop, step), arguments, device)


def check_values(step, state, *inputs, device="cpu"):
    """It compiles no backward pass. Tracing has compared the gradients of the spec all the same."""
    got = scan(step, *tree_map(lambda x: x.to(device), (state, *inputs)))
    assert_close(got, loop(step, state, *inputs))


def spec_of(step, *arguments):
    return recurc.explain(step, *arguments, target="cpu").split("// What was derived")[0]


def refused_at(step, offset, message):
    line = step.__code__.co_firstlineno + offset
    return pytest.raises(NotImplementedError, match=f"test_trace.py:{line}: .*{message}")


def vectors(count=1, size=3):
    """A state, and this many inputs."""
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 1, 4, 2, size, generator=random)
    return torch.randn(1, 2, size, generator=random), *inputs


def test_test_time_training(device):
    def run(scan, gain, W, k, v):
        def step(W, k, v):
            def loss(W):
                return F.mse_loss(torch.tanh(k @ W) * gain.exp(), v)

            W = W - 0.5 * grad(loss)(W)
            return W, k @ W

        return scan(step, W, k, v)

    arguments = torch.randn(3), torch.randn(1, 2, 3, 3), *vectors(2)[1:]
    compare(functools.partial(run, scan), functools.partial(run, loop), arguments, device)


def test_a_linear_step_that_is_written_with_grad_is_chunked():
    def step(W, q, k, v):
        W = W - 0.1 * torch.outer(k, grad(lambda z: (z - v).square().sum())(k @ W))
        return W, q @ W

    arguments = torch.zeros(1, 2, 16, 16), *vectors(3, 16)[1:]
    arguments = arguments[0], *(x.repeat(1, 8, 1, 1) for x in arguments[1:])
    assert "form: chunked" in recurc.explain(step, *arguments, target="sm_90a")


def test_transforms_of_closed_over_tensors_and_modules(device):
    def run(scan, W, h, x):
        layer = torch.nn.Linear(3, 3, device="meta")

        def step(h, x):
            def loss(weights):
                return functional_call(layer, weights, x).square().sum()

            slopes = grad(loss)({"weight": W, "bias": h})
            pulled = vjp(lambda W: W.tanh() @ h, W)[1](x)[0]
            rows = vmap(torch.dot, (0, None))(W, h)
            return h - 0.1 * slopes["bias"], (
                pulled,
                rows,
                jacrev(torch.sin)(h),
                vmap(torch.exp)(W),
            )

        return scan(step, h, x)

    arguments = torch.randn(3, 3), *vectors()
    assert_close(run(scan, *(x.to(device) for x in arguments)), run(loop, *arguments))


def test_distances_do_not_cancel(device):
    centers = torch.randn(8, 4) + 10
    keys = centers[None, :, None] + 1e-4 * torch.randn(1, 8, 1, 4)

    def run(scan, centers, h, k):
        def step(h, k):
            gaps = k[:, None] - (k + 1e-3)[None, :]
            return h, ((k - centers).norm(dim=-1), (k - centers) @ h, gaps.square() @ h)

        return scan(step, h, k)[1]

    arguments = centers, torch.ones(1, 1, 4), keys
    got, want = run(scan, *(x.to(device) for x in arguments)), run(loop, *arguments)
    for x, y in zip(got, want, strict=True):
        torch.testing.assert_close(
            x.cpu().diagonal(0, 1, 3), y.diagonal(0, 1, 3), rtol=1e-4, atol=1e-9
        )


def test_the_norm_of_a_difference_of_outer_products_is_not_negative():
    def step(h, k, v):
        return h, (torch.outer(k, v) - torch.outer(k * (1 + 1e-4), v)).norm()

    h, k, v = vectors(2)
    assert_close(scan(step, h, k, v)[1], loop(step, h, k, v)[1], 1e-2)


def reflection(k):
    return torch.eye(16) - torch.outer(k, k)


@pytest.mark.parametrize(
    "update",
    [
        lambda S, q, k: reflection(k) @ reflection(q).T @ S,
        lambda S, q, k: (q[:, None] * reflection(k) - torch.diag(k)) @ S,
        lambda S, q, k: (torch.eye(16) - (torch.outer(k, q) + torch.outer(k, k))) @ S,
        lambda S, q, k: S + reflection(q) @ torch.outer(k, k),
    ],
)
def test_transitions_are_chunked(update):
    def step(S, q, k):
        S = update(S, q, k)
        return S, q @ reflection(k) @ S

    x = torch.zeros(1, 32, 1, 16)
    assert "form: chunked" in recurc.explain(step, torch.zeros(1, 1, 16, 16), x, x, target="sm_90a")


def test_a_diagonal_transition_does_not_cancel():
    def step(S, keep, k):
        S = (torch.eye(2) - torch.diag(keep)) @ S
        return S, k @ S

    state, keep = torch.randn(1, 1, 2, 2), torch.full((1, 2, 1, 2), 1 - 2.0**-20)
    assert_close(scan(step, state, keep, keep + 1), loop(step, state, keep, keep + 1))


def test_closed_over_tensors_are_computed_in_f32(device):
    rate = torch.nn.Parameter(torch.tensor([0.0013, 0.002, 0.0033], device=device).bfloat16())
    mix, scale = torch.eye(3, device=device) * 1.001, torch.tensor(1.0, dtype=torch.float64)

    def step(h, x):
        return h * torch.exp(-(mix @ rate.to(x.dtype))) + x * scale.to(device), h

    with torch.autocast(device, torch.bfloat16):
        final, _ = scan(step, torch.zeros(1, 1, 3, device=device), mix.new_ones(1, 2000, 1, 3))
    wide = rate.detach().double().requires_grad_()
    keep = torch.exp(-1.001 * wide)
    want = (1 - keep**2000) / (1 - keep)
    assert_close(final[0, 0], want, 1e-3)
    assert_close(
        torch.autograd.grad(final.sum(), rate), torch.autograd.grad(want.sum(), wide), 1e-2
    )


def test_a_closed_over_f64_scalar(device):
    for place in {"cpu", device}:
        half = torch.tensor(0.5, dtype=torch.float64, device=place)
        h, x = (z.to(device) for z in vectors())
        final, out = scan(lambda h, x, half=half: (half * h + x, h), h, x)
        assert final.dtype == out.dtype == torch.float32
        assert_close((final, out), loop(lambda h, x: (0.5 * h + x, h), h, x))


def test_constants_follow_the_inputs_to_their_device(device):
    def step(h, x):
        scale = torch.linspace(1, 2, 3).to(x) * torch.ones(3, device=x.device).cumprod(0)
        return h + scale * x * torch.tensor([1, 2, 3]).type_as(x), h * (2 if x.is_cuda else 1)

    h, x = (z.to(device) for z in vectors())
    assert_close(scan(step, h, x), loop(step, h, x))


def test_f64_inputs_keep_closed_over_tensors_in_f64():
    def run(rate, h, x):
        return scan(lambda h, x: (h * torch.exp(-0.1 * rate) + x, h), h, x)[0]

    arguments = [z.double().requires_grad_() for z in (torch.randn(3), *vectors())]
    assert torch.autograd.gradcheck(run, arguments)


def test_changes_in_place_that_stay_in_the_step():
    bias = torch.randn(3)

    def step(h, x):
        total, mask = bias * 2, torch.tensor([1.0, 1.0, 1.0])
        mask[1] = 0
        x *= mask
        total += x
        h[0] = total[2]
        return h, total

    check(step, *vectors())


def test_unrolled_and_long_steps():
    def unrolled(h, x, gate):
        for i in range(32):
            h[i] = 0.5 * h[i - 1] + x[i] * gate[i]
        return h, h.sum()

    def long(h, x):
        for _ in range(1500):
            h = h.tanh()
        return h + x, h

    h, x, gate = vectors(2, 32)
    check_values(unrolled, h, x, gate)
    assert scan(long, h.to("meta"), x.to("meta"))[1].shape == x.shape


Pair = collections.namedtuple("Pair", "first second")
Swapped = collections.namedtuple("Swapped", "second first")


def test_states_are_matched_by_name():
    def with_dict(state, x):
        return {"b": 0.5 * state["b"] - x, "a": state["a"] + x}, state["a"]

    def with_names(state, x):
        return Swapped(0.5 * state.second - x, state.first + x), state.first

    def changed(state, x):
        a, state["b"] = state.pop("a"), 0.5 * state["b"] - x
        return state | {"a": a + x}, a

    a, x = vectors()
    total = a + x.sum(1)
    for step in (with_dict, changed):
        final, _ = scan(step, {"a": a, "b": -a}, x)
        assert list(final) == ["b", "a"]
        assert_close(final["a"], total)
    assert_close(scan(with_names, Pair(a, -a), x)[0].first, total)
    with pytest.raises(ValueError, match=r"a state like {'a': \[3\]}, but returns {'c': \[3\]}"):
        scan(lambda state, x: ({"c": x}, x), {"a": a}, x)


def test_large_integers(device):
    def step(h, x, now, before, flags):
        gap = now - before
        seconds = (now.double() / 1000 - before.double() / 1000).float()
        h = h * torch.exp(-gap / 10) + x * (flags & 2 > 0)
        return h, (gap * 1.0, seconds, (now == before + 7) * 1.0, now % 3 + now // before * 1.0)

    h, x = vectors()
    before = 1_700_000_000 + torch.arange(2).view(1, 1, 2)
    now = before + torch.tensor([7, 0, 1, 30]).view(1, 4, 1)
    check_values(step, h, x, now, before, now[..., :1].to(torch.uint8), device=device)


def test_small_integers_need_nothing_before_the_launch():
    def step(h, x, length):
        return torch.where(length == 0, h, x * (torch.arange(3) < length)), (x > 0).sum() - 1

    assert "precomputed" not in spec_of(step, *vectors(), torch.ones(1, 4, 2, dtype=torch.int64))


def test_casts_to_narrower_types_round():
    def step(h, x):
        return (0.9 * h + x).to(torch.float8_e4m3fn).float(), x.bfloat16().float()

    h, x = vectors()
    assert_close(scan(step, h, x), loop(step, h, x), 1e-6)
    with refused_at(step, 1, "would round the gradient"):
        scan(step, h, x.requires_grad_())


def test_a_cast_to_the_type_of_the_inputs_is_left_out():
    def step(S, k):
        S = S + torch.outer(k, k.bfloat16())
        return S, k @ S.to(torch.bfloat16)

    k = torch.ones(1, 32, 1, 16, dtype=torch.bfloat16)
    assert "floor" not in spec_of(step, torch.zeros(1, 1, 16, 16), k)


def test_empty_tensors():
    def step(state, x, nothing):
        h, window = state
        return (h + torch.cat([window, x, nothing]), x[3:]), x[:0]

    h, x = vectors()
    (final, window), out = scan(step, (h, h[..., :0]), x, x[..., :0])
    assert (window.shape, out.shape) == ((1, 2, 0), (1, 4, 2, 0))
    assert_close(final, h + x.sum(1))


def test_inputs_for_each_packed_sequence(device):
    def step(h, x, rate, now, start):
        return rate * h + x * (now - start), h

    def packed(*arguments):
        return scan(step, *arguments, cu_seqlens=torch.tensor([0, 1, 1, 4], device=device))

    def by_hand(h, x, rate, now, start):
        first, last = (
            loop(step, h[[n]], x[:, part], rate[[n]], now[:, part], start[[n]])
            for n, part in ((0, slice(1)), (2, slice(1, 4)))
        )
        return torch.cat([first[0], h[[1]], last[0]]), torch.cat([first[1], last[1]], 1)

    now, start = (2**40 + torch.arange(n).view(*s, 1) for n, s in ((4, (1, 4)), (3, (3, 1))))
    arguments = torch.randn(3, 2, 3), vectors()[1], torch.rand(3, 1, 2), now, start
    compare(packed, by_hand, arguments, device)


def test_requires_grad_is_answered_as_in_a_loop():
    weight = torch.ones(3)

    def step(h, x):
        if h.requires_grad:
            h.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return h * weight + x, h

    h, x = vectors()
    assert_close(scan(step, h, x)[0], h + x.sum(1))
    for leaf in (h, x, weight):
        leaf.requires_grad_()
        with refused_at(step, 2, "cannot hold a hook"):
            scan(step, h, x)
        with torch.no_grad():
            scan(step, h, x)
        leaf.requires_grad_(False)


COUNT = torch.zeros(3, dtype=torch.bfloat16)
NORM = torch.nn.BatchNorm1d(3)
TABLE = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda h, x, n: (h, x * COUNT.add_(1)), "cannot change a tensor from outside"),
        (lambda h, x, n: (h, x * TABLE[0].mul_(2)), "cannot change a tensor from outside"),
        (lambda h, x, n: (h, TABLE.data[0].copy_(x)), "cannot change a tensor from outside"),
        (lambda h, x, n: (h, torch.exp(x, out=TABLE[0])), "cannot change a tensor from outside"),
        (lambda h, x, n: (h, x * NORM(TABLE)), "cannot change a tensor from outside"),
        (lambda h, x, n: (h, x * n.add_(1)), "changes an argument in place"),
        (lambda h, x, n: (h, F.dropout(x, 0.5)), "dropout is random"),
        (lambda h, x, n: (h, x * F.dropout(TABLE, 0.5)), "dropout is random"),
        (lambda h, x, n: (h, torch.empty(3).exponential_()), "exponential_ is random"),
        (lambda h, x, n: (h, x * random.random()), "differs from one token to the next"),
        (lambda h, x, n: (h, x * torch.tensor(random.random())), "differs from one token"),
        (lambda h, x, n: (h, x * (TABLE + random.random())), "differs from one token"),
        (lambda h, x, n: (h, torch.autograd.grad(x.sum(), x)[0]), "use torch.func.grad"),
        (lambda h, x, n: (h, torch.tensor([x[0], x[1]])), "use torch.stack"),
        (lambda h, x, n: (h, x.new_full((3,), x[0])), "cannot hold this use of new_full"),
        (lambda h, x, n: (h, x[x > 0].sum()), "cannot hold this use of __getitem__"),
        (lambda h, x, n: (h, x + x[x > 0]), "cannot hold this use of __getitem__"),
        (lambda h, x, n: (h, F.pad(x[None], (1, 0), "circular")), "cannot hold this use of pad"),
        (lambda h, x, n: (h, x.view(torch.int32)), "cannot hold this use of view"),
        (lambda h, x, n: (h, x.div(2, rounding_mode="trunc")), "cannot hold this use of div"),
        (lambda h, x, n: (h, torch.complex(x, x).tanh()), "cannot hold this use of tanh"),
        (lambda h, x, n: (h, torch.where(x > 0, n, 0) - n), "integer arithmetic"),
        (lambda h, x, n: (h, n.double() - x[0]), "integer arithmetic"),
        (lambda h, x, n: (h, (x > 0).byte() - 1), "integer arithmetic"),
        (lambda h, x, n: (h, (x > 0) * 2**30 + 1), "integer arithmetic"),
    ],
)
def test_refusals_name_the_line(step, message):
    with refused_at(step, 0, message):
        scan(step, *vectors(), torch.ones(1, 1, 2, dtype=torch.int64))
    assert not COUNT.any() and TABLE.eq(1).all() and not NORM.running_mean.any()


def test_what_only_a_loop_shows_is_refused():
    last = torch.zeros(3)

    def keeps_a_token(h, x):
        nonlocal last
        out, last = x - last, x
        return h, out

    def aliases_its_states(state, x):
        state[0].add_(x)
        return (state[0], state[0]), state[1] * 1

    def reads_by_position(state, x):
        first, second = state.values()
        return dict(zip(reversed(state), (second, first + x), strict=True)), x

    h, x = vectors()
    with refused_at(keeps_a_token, 2, "differs from one token to the next"):
        scan(keeps_a_token, h, x)
    for step, state in ((aliases_its_states, (h, -h)), (reads_by_position, {"a": h, "b": -h})):
        with refused_at(step, 0, "values of the traced step differ"):
            scan(step, state, x)


def test_a_change_that_autograd_does_not_see_has_no_gradient():
    def step(h, x):
        h = (h + x).tanh()
        h.data.clamp_(-0.5, 0.5)
        return h, h

    h, x = vectors()
    check_values(step, h, x)
    with refused_at(step, 2, "hides a change in place from autograd"):
        scan(step, h, x.requires_grad_())


def test_a_wrong_rule_is_caught(monkeypatch):
    def step(h, x):
        h = h + x
        return h, (h + 3).log().cos()

    cosine, sine, detach = (rules.RULES[name] for name in ("cos", "sin", "detach"))
    h, x = vectors()
    monkeypatch.setitem(rules.RULES, "cos", sine)
    with refused_at(step, 0, "values of the traced step differ"):
        scan(step, h, x)
    monkeypatch.setitem(rules.RULES, "cos", lambda shape, x: detach(shape, cosine(shape, x)))
    with refused_at(step, 0, "gradients of the traced step differ"):
        scan(step, h, x.requires_grad_())


@functools.cache
def cached_mask(size):
    return torch.ones(size, size).tril()


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x: ((h + x).log(), (x - 5).sqrt()),
        lambda h, x: ((h * 1e3).sin() * 1e3 + x, (x * 1e6).floor() % 2),
        lambda h, x: (h + (x + 1e5).softmax(0).sum(), (x + 1e4).std() / (x.sum() * 1e-9)),
        lambda h, x: ((h * 200).exp(), x.softmax(0).sum() - 1),
        lambda h, x: (F.layer_norm(h + x + 1e4, (3,)), (h @ x > 0) * 1e9),
        lambda h, x: (h, cached_mask(3) @ x),
        lambda h, x: (h, x * torch.from_numpy(TABLE.numpy().copy())),
    ],
)
def test_hard_steps_raise_no_false_alarm(step):
    h, x = (z.to("meta").requires_grad_() for z in vectors())
    if "TABLE" in step.__code__.co_names:
        h, x = vectors()
    assert scan(step, h, x)[0].shape == h.shape


def test_a_saved_spec_has_the_names_of_the_step(tmp_path):
    rate = torch.tensor([0.5, 0.9])

    def step(S, q, k, v, β, slots):
        S = rate[:, None] * S + torch.outer(k * β, v[1:] * slots)
        return S, q @ S

    state, (q, k), v, beta = torch.randn(1, 2, 2, 2), vectors(2, 2)[1:], vectors()[1], rate[0]
    beta = beta.expand(1, 4, 2)
    text = spec_of(step, state, q, k, v, beta, beta * 3)
    assert re.search(r'"v_0" \[B, T, H, \w\] loc\S+  // v\[\.\.\., 1:3\]', text)
    (tmp_path / "step.mlir").write_text(text)
    others = {"input_0": beta, "slots_0": beta * 3, "closed_over0": rate}
    with recurc.configure(form="serial"):
        got = recurc.load(tmp_path / "step.mlir")(state=state, q=q, k=k, v_0=v[..., 1:], **others)
    assert_close((got["final_state"], got["out0"]), loop(step, state, q, k, v, beta, beta * 3))
