"""Slices of computed values become views of the inputs, where that repeats no work."""

import functools

import gallery
import pytest
import torch
from common import assert_close, compare
from recurc.trace import tracing
from recurc.trace.arguments import Arguments
from test_trace import check, loop, scan
from torch.utils.checkpoint import checkpoint

SIZE = 3


def draw():
    """A state of [V], and x of [4 V] and W of [4 V, V] for each token."""
    shapes = (1, 2, SIZE), (1, 4, 2, 4 * SIZE), (1, 1, 2, 4 * SIZE, SIZE)
    return [torch.randn(shape) / 2 for shape in shapes]


def spec_of(step, state, *inputs):
    """Tracing has compared it with the step, gradients included."""
    spec = tracing.trace(step, Arguments(state, inputs, None, True))[0].spec
    assert spec.gradient_refusal is None
    return spec.program.text


def lstm(h, x, W):
    (h, _), out = gallery.nonlinear.lstm((h, h), x, W)
    return h, out


@pytest.mark.parametrize(
    ("out", "contractions"),
    [
        (lambda h, x, W: (x + W @ h).chunk(4), 4),
        (lambda h, x, W: (x + h @ W.T).sigmoid().view(4, SIZE).unbind(), 4),
        (lambda h, x, W: torch.einsum("gk,k->g", W, h).unflatten(0, (SIZE, 4))[:, 1], 1),
        (lambda h, x, W: (x * (W @ h))[1:][1::4], 1),
        (lambda h, x, W: torch.cat([x, h, x]).tanh()[4 * SIZE : 5 * SIZE], 0),
        (lambda h, x, W: torch.stack([h, W[:SIZE] @ h]).exp()[1], 1),
        (lambda h, x, W: W.T[:, : SIZE + 2] @ torch.cat([h, x[:2]]), 2),
        (lambda h, x, W: torch.cat([W, W], 1)[:2, SIZE:] @ h, 1),
    ],
)
def test_no_masked_sum_is_left(out, contractions):
    text = spec_of(lambda h, x, W: (h, out(h, x, W)), *draw())
    assert text.count("rec.contract") == contractions
    # Comparing two indices only renames an axis of the state. A slice adds an offset to one first.
    assert text.count("arith.select") <= 1 and "= 12" not in text.partition("\n")[0]


@pytest.mark.parametrize(
    "out",
    [
        lambda y, x: (y[:SIZE], y),
        lambda y, x: (y[1:], y[:-1]),
        lambda y, x: y.softmax(0)[:SIZE],
        lambda y, x: (y.view(4, SIZE)[0], y.sum()),
    ],
)
def test_no_contraction_is_repeated(out):
    text = spec_of(lambda h, x, W: (h, out(W @ h, x)), *draw())
    assert text.count("rec.contract") == 1 and '"W" ' in text


def test_a_state_is_sliced_once_after_the_work_on_it():
    text = spec_of(lambda h, x, W: (h, (h * x[:SIZE]).exp()[1:]), *draw())
    assert text.count("arith.select") == 1 and text.index("math.exp") < text.index("arith.select")


def test_a_vector_is_passed_once_for_its_flattened_square():
    def step(h, x):
        h = 0.9 * h + torch.outer(x, x).flatten()
        return h, h

    h, x = torch.randn(2, 3, 16), torch.randn(2, 9, 3, 4)
    assert spec_of(step, h, x).count('rec.input "x') == 1
    check(step, h, x)


def test_too_many_slices_stay_in_the_kernel():
    h, x, W = draw()
    text = spec_of(lambda h, x, W: (h, sum((x * W[:, 0] + W[:, 1]).unbind())), h, x, W)
    assert text.count("rec.input") == 4


def test_lstm(device):
    check(lstm, *draw(), device=device)


@pytest.mark.parametrize(("kind", "gates"), [(torch.nn.GRUCell, 3), (torch.nn.LSTMCell, 4)])
def test_pytorchs_cells(kind, gates):
    cell, (h, x, _) = kind(4 * SIZE, SIZE), draw()
    text = spec_of(lambda state, x: (cell(x, state), x), h if gates == 3 else (h, -h), x)
    assert text.count("rec.contract") == 2 * gates


def ops_in_backward(out):
    with torch.profiler.profile() as profile:
        out.sum().backward()
    return [event.name for event in profile.events()]


def test_the_kernel_writes_the_gradients_of_slices_in_place():
    h, x, W = (z.requires_grad_() for z in draw())
    names = ops_in_backward(scan(lstm, h, x, W)[1])
    assert not {"aten::cat", "aten::zeros", "aten::slice_backward"} & {*names}


def test_under_a_mode_the_gradient_of_slices_is_one_cat():
    h, x, W = (z.requires_grad_() for z in draw())
    with torch.overrides.BaseTorchFunctionMode():
        _, out = scan(lstm, h, x, W)
    names = ops_in_backward(out)
    assert names.count("aten::cat") == 2 and "aten::slice_backward" not in names


def sliced(h, x, W):
    """Its slices leave a gap, overlap, have a stride, pass no gradient, and are used whole too."""
    gate = (x[:3] * x[2:5] + x[5:11:2]).sigmoid()
    h = gate * h + W[3:6] @ h.tanh() * x[11] + W[0] * W[1].detach() + W[6:9, 1] + W.mean()
    return h, h


@pytest.mark.parametrize("kind", ["plain", "shared", "transposed", "packed"])
def test_gradients_of_all_kinds_of_slices(device, kind, monkeypatch):
    def full_of_nan(*arguments, **keywords):
        return empty(*arguments, **keywords).fill_(torch.nan)

    def run(scan, h, x, W):
        if kind == "packed":
            offsets = torch.tensor([1, 3], device=h.device)
            if scan is not loop:
                return scan(sliced, h, x, W, cu_seqlens=offsets)
            final, out = loop(sliced, h, x[:, 1:3], W)
            return final, torch.nn.functional.pad(out, (0, 0, 0, 0, 1, 1))
        if kind == "shared":
            h = torch.cat([h, -h])
        return scan(sliced, h, x, W.mT.contiguous().mT if kind == "transposed" else W)

    empty = torch.empty
    monkeypatch.setattr(torch, "empty", full_of_nan)
    for _ in range(2):
        compare(functools.partial(run, scan), functools.partial(run, loop), draw(), device)


def test_gradients_of_slices_by_every_route():
    h, x, W = draw()
    directions = torch.randn(2, 1, 4, 2, SIZE)

    def by_autograd(run, direction, **keywords):
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(run(leaf), leaf, direction, **keywords)[0]

    def ours(x):
        return scan(lstm, h, x, W)[1]

    def recomputed(x):
        return checkpoint(ours, x, use_reentrant=False)

    want = [by_autograd(lambda x: loop(lstm, h, x, W)[1], each) for each in directions]
    assert_close(by_autograd(recomputed, directions[0]), want[0])
    assert_close(by_autograd(ours, directions[0], create_graph=True), want[0])
    assert_close(torch.vmap(torch.func.vjp(ours, x)[1])(directions), torch.stack(want))
    out = ours(x.requires_grad_())
    mapped = torch.vmap(lambda each: torch.autograd.grad(out, x, each))(directions)
    assert_close(mapped, torch.stack(want))


def test_lerp_has_no_branch_and_is_exact_at_its_ends(device):
    h, x = torch.randn(1, 1, 2, device=device) * 1e6, torch.randn(1, 1, 1, 2, device=device)
    arguments = lambda h, x, w: (h.lerp(x, w), h), h, x, torch.tensor([[[[0.0, 1]]]], device=device)
    assert "select" not in spec_of(*arguments)
    assert scan(*arguments)[0].flatten().tolist() == [h[0, 0, 0].item(), x[0, 0, 0, 1].item()]
