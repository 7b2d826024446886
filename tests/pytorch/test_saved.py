"""A call in segments saves residuals, by every route, and its gradients are the same."""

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
