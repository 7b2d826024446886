"""Slices of computed values become views of the inputs, where that repeats no work."""

import gallery
import pytest
import torch
from recurc.trace import tracing
from recurc.trace.arguments import Arguments
from test_trace import check, scan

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


def test_the_gradient_of_slices_is_one_cat():
    h, x, W = (z.requires_grad_() for z in draw())
    _, out = scan(lstm, h, x, W)
    with torch.profiler.profile() as profile:
        out.sum().backward()
    names = [event.name for event in profile.events()]
    assert names.count("aten::cat") == 2 and not {"SliceBackward0", "SelectBackward0"} & {*names}


def test_lerp_has_no_branch_and_is_exact_at_its_ends(device):
    h, x = torch.randn(1, 1, 2, device=device) * 1e6, torch.randn(1, 1, 1, 2, device=device)
    arguments = lambda h, x, w: (h.lerp(x, w), h), h, x, torch.tensor([[[[0.0, 1]]]], device=device)
    assert "select" not in spec_of(*arguments)
    assert scan(*arguments)[0].flatten().tolist() == [h[0, 0, 0].item(), x[0, 0, 0, 1].item()]
