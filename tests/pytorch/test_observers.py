"""PyTorch's tracers, modes and transforms see each call. They get the right result, or an error."""

import io

import plain
import pytest
import recurc
import torch
from common import assert_close, conv_inputs
from library import ROOT
from recurc import ops
from recurc.observers import is_observed
from test_layers import LAYERS
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated"
)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tuple(tree_leaves(self.function(*inputs)))


def loaded_convolution():
    operator = recurc.load(ROOT / "specs" / "causal_conv1d.mlir")
    return lambda x, weight, bias, state: operator(x=x, weight=weight, bias=bias, state=state)


def decode_into_a_pool(x, weight, bias, pool):
    return ops.causal_conv1d(x, weight, bias, pool, slots=recurc.Slots())[0]


SUBJECTS = {
    "built-in": lambda: (ops.causal_conv1d, conv_inputs),
    "loaded": lambda: (loaded_convolution(), conv_inputs),
    "pool": lambda: (decode_into_a_pool, conv_inputs),
    "layer": lambda: (LAYERS["mamba1"](), lambda: (torch.randn(2, 37, 16),)),
}
TRACERS = {
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "pre_dispatch": lambda module, inputs: make_fx(module, pre_dispatch=True)(*inputs),
    "functionalized": lambda module, inputs: make_fx(torch.func.functionalize(module))(*inputs),
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "strict_export": lambda module, inputs: torch.export.export(
        module, inputs, strict=True
    ).module(),
    "jit": lambda module, inputs: torch.jit.trace(module, inputs, check_trace=False),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("subject", SUBJECTS)
@torch.no_grad()
def test_a_traced_graph_computes_on_new_inputs(device, subject, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("needs a PyTorch that has torch.jit.trace")
    function, make_inputs = SUBJECTS[subject]()
    module = Calls(function).to(device)
    example, fresh = (tuple(x.to(device) for x in make_inputs()) for _ in range(2))
    # The second call is the first that a shortcut serves.
    module(*example), module(*example)
    if (subject, tracer) == ("pool", "functionalized"):
        # torch.func.functionalize takes no custom op that mutates its arguments.
        with pytest.raises(RuntimeError, match="causal_conv1d_inplace"):
            TRACERS[tracer](module, example)
        return
    graph = TRACERS[tracer](module, example)
    copies = [x.clone() for x in fresh]
    assert_close((graph(*fresh), fresh), (module(*copies), copies))


def test_an_exported_layer_is_saved_and_trains():
    layer, u = LAYERS["mamba1"](), torch.randn(2, 37, 16, requires_grad=True)
    torch.export.save(torch.export.export(layer, (u,)), file := io.BytesIO())
    file.seek(0)
    got, want = torch.export.load(file).module()(u), layer(u)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(out.square().sum(), u) for out, _ in (got, want)))


def test_a_function_mode_sees_the_op():
    class Log(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, inputs = [], conv_inputs()
    want = [ops.causal_conv1d(*inputs) for _ in range(2)][-1]
    with Log():
        assert_close(ops.causal_conv1d(*inputs), want, 0)
    assert torch.ops.recurc.causal_conv1d.default in seen


def test_a_default_device_changes_nothing():
    inputs = conv_inputs()
    want = plain.causal_conv1d(*inputs)
    with torch.device("meta"):
        assert not is_observed()
        got = [ops.causal_conv1d(*inputs) for _ in range(2)]
    assert_close(got, [want, want])


ENTRIES = {
    "function": lambda x, *rest: ops.causal_conv1d(x, *rest)[0],
    "op": lambda x, *rest: torch.ops.recurc.causal_conv1d(x, *rest)[0],
    "op_in_place": lambda x, *rest: torch.ops.recurc.causal_conv1d_inplace(x, *rest)[0],
    "op_backward": lambda x, *rest: torch.ops.recurc.causal_conv1d_backward(
        x, *rest, grad0=x, wanted="x"
    )[0],
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_tangents_are_refused(entry):
    x, *rest = conv_inputs()
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(lambda x: ENTRIES[entry](x, *[y.clone() for y in rest]), (x,), (x,))
    refused = pytest.raises(NotImplementedError, match="no forward-mode")
    with forward_ad.dual_level(), torch.no_grad(), refused:
        ENTRIES[entry](forward_ad.make_dual(x, x), *rest)


def test_tangents_of_gradients_are_refused():
    x, *rest = conv_inputs()
    out, _ = ops.causal_conv1d(x.requires_grad_(), *rest)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.autograd.grad(out, x, forward_ad.make_dual(x.detach(), x.detach()))


def test_tangents_may_start_after_a_call():
    inputs = conv_inputs()
    one = torch.ones(())
    _, tangent = torch.func.jvp(lambda y: y * ops.causal_conv1d(*inputs)[0], (one,), (one,))
    assert_close(tangent, plain.causal_conv1d(*inputs)[0])


def test_the_op_that_updates_a_pool_refuses_gradients():
    x, *rest = conv_inputs()
    with pytest.raises(NotImplementedError, match="'slots' updates a pool in place"):
        torch.ops.recurc.causal_conv1d_inplace(x.requires_grad_(), *rest)


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.jacfwd,
        torch.func.hessian,
        lambda f: torch.func.grad(lambda x: torch.func.grad(f)(x).square().sum()),
        lambda f: lambda x: torch.func.jvp(torch.func.grad(f), (x,), (x,))[1],
        lambda f: lambda x: torch.func.linearize(f, x)[1](x),
        lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f: lambda x: torch.autograd.functional.hvp(f, x, x)[1],
    ],
    ids=["jacfwd", "hessian", "grad_of_grad", "jvp_of_grad", "linearize", "vectorized", "hvp"],
)
def test_a_transform_is_right_or_raises(transform):
    x, *rest = conv_inputs()
    ours, theirs = (
        transform(lambda x, m=m: m.causal_conv1d(x, *rest)[0].square().sum()) for m in (ops, plain)
    )
    want = theirs(x)
    try:
        got = ours(x)
    except (NotImplementedError, RuntimeError) as error:
        assert any(x in str(error) for x in ("recurc", "causal_conv1d", "functorch"))
    else:
        assert_close(got, want)
