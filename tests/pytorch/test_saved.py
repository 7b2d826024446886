"""A call in segments or with a phase saves residuals by every route, for the same gradients."""

import contextlib

import plain
import pytest
import recurc
import torch
from common import assert_close, delta_inputs, with_gradients
from recurc import ops
from test_eager import Log
from torch.utils.checkpoint import checkpoint

#: So many tokens that the output is larger than the residuals.
TOKENS = 300


def step(*inputs):
    return ops.gdn2(*inputs[:-1], state=inputs[-1])


ROUTES = {
    "eager": (step, contextlib.nullcontext),
    "op": (step, Log),
    "checkpoint": (lambda *x: checkpoint(step, *x, use_reentrant=False), contextlib.nullcontext),
    "compile": (torch.compile(step, backend="aot_eager", fullgraph=True), contextlib.nullcontext),
    "dynamic": (
        torch.compile(lambda *x: step(*x), backend="aot_eager", fullgraph=True, dynamic=True),
        contextlib.nullcontext,
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_gradients_with_residuals(device, route):
    function, context = ROUTES[route]
    with recurc.configure(segments=3), context():
        for tokens in (TOKENS, TOKENS, TOKENS + 77, 9):
            inputs = delta_inputs(tokens=tokens)
            want = with_gradients(
                lambda *x: plain.gdn2(*x[:-1], state=x[-1]), inputs, dtype=torch.float64
            )
            assert_close(with_gradients(function, inputs, device), want, 1e-3)


@pytest.mark.parametrize("route", ["eager", "op", "compile"])
def test_the_backward_pass_reads_what_was_saved(device, route):
    function, context = ROUTES[route]
    inputs = delta_inputs(tokens=TOKENS)
    # The residuals are the only vector among the saved tensors.
    erase = torch.autograd.graph.saved_tensors_hooks(
        lambda x: x, lambda x: x if x.ndim > 1 else torch.zeros_like(x)
    )
    with recurc.configure(segments=3), context():
        _, want = with_gradients(function, inputs, device)
        with erase:
            _, got = with_gradients(function, inputs, device)
    assert not all(map(torch.equal, got, want))


@pytest.mark.parametrize("segments, tokens", [(1, TOKENS), (3, 9)])
def test_no_residuals_are_saved_where_they_do_not_pay(device, segments, tokens):
    inputs = [x.to(device).requires_grad_() for x in delta_inputs(tokens=tokens)]
    with recurc.configure(segments=segments):
        assert len(step(*inputs)[0].grad_fn.saved_tensors) == len(inputs)


@pytest.mark.parametrize("route", ["eager", "compile"])
def test_the_angles_of_a_phase_are_saved(device, route):
    """They take as much memory as the output. Only CUDA keeps them, where they save launches."""
    batch, tokens, heads = 2, 200, 20

    def draw(*shape, dtype=torch.bfloat16):
        return torch.randn(*shape, device=device).to(dtype)

    scalars = [draw(batch, tokens, heads, dtype=torch.float32).sigmoid() for _ in range(3)]
    inputs = [
        draw(batch, tokens, 1, 32),
        draw(batch, tokens, 1, 32),
        draw(batch, tokens, heads, 16),
    ]
    inputs += [-scalars[0], *scalars[1:], draw(heads, 32), draw(heads, 32)]
    inputs += [draw(batch, tokens, heads, 8)]
    leaves = [x.requires_grad_() for x in inputs]

    def output(*x):
        return ops.mamba3_siso(*x)[0]

    with recurc.configure(form="serial"):
        want = torch.autograd.grad(output(*leaves).sum(), leaves)
    if route == "compile":
        output = torch.compile(output, backend="aot_eager", fullgraph=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = output(*leaves)
    assert any(x.dim() == 1 and x.nbytes == out.nbytes for x in saved) == (device == "cuda")
    assert_close(torch.autograd.grad(out.sum(), leaves), want, 2e-2)
