"""Eager calls are bound once, and then behave as the custom ops do without going through them.

Most tests repeat a call, since the first binds it and only the later ones take a shortcut.
"""

import contextlib
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import plain
import pytest
import recurc
import torch
from common import assert_close, compare, conv_inputs, delta_inputs, with_gradients
from recurc import compat, ops
from recurc.launcher import contiguous_layout, picker
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

REPEATS = range(3)


class Log(TorchDispatchMode):
    """Sends calls through the custom ops, and lists those."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "recurc":
            self.seen.append(op.name())
        return op(*args, **kwargs or {})


def leaves(device="cpu"):
    return [x.to(device).requires_grad_() for x in conv_inputs()]


def gradients(function, inputs, direction=None):
    out = function(*inputs)[0]
    direction = out.detach().cos() if direction is None else direction
    return torch.autograd.grad(out, [x for x in inputs if x.requires_grad], direction)


def assert_right_gradients(inputs, direction=None):
    assert_close(*(gradients(m.causal_conv1d, inputs, direction) for m in (ops, plain)))


def by_name(x, weight, bias, state):
    operator = recurc.load("causal_conv1d")
    return tuple(operator(state=state, bias=bias, weight=weight, x=x).values())


def scanned(x, weight, bias, state):
    return recurc.scan(lambda s, x: (s / 2 + x, s * x), state[..., 0], x)


def gla_inputs():
    return delta_inputs(tokens=5)[:4]


ENTRIES = {
    "built-in": (ops.causal_conv1d, conv_inputs),
    "by name": (by_name, conv_inputs),
    "scan": (scanned, conv_inputs),
    "drop-in": (lambda q, k, v, g: compat.chunk_gla(g=g, v=v, k=k, q=q)[0], gla_inputs),
    "drop-in of views": (
        lambda x, weight, bias, _: compat.causal_conv1d_fn(x.mT, weight, bias),
        conv_inputs,
    ),
}


@pytest.mark.filterwarnings("ignore::recurc.SerialWarning")
@pytest.mark.parametrize("entry", ENTRIES)
def test_training_gives_the_bits_of_the_custom_ops_without_calling_them(device, entry, monkeypatch):
    function, make_inputs = ENTRIES[entry]
    for _ in REPEATS:
        inputs = make_inputs()
        with Log() as log:
            want = with_gradients(function, inputs, device)
        assert len(log.seen) == 2
        with monkeypatch.context() as patch:
            patch.delattr(recurc.library.CustomOps, "arguments")
            assert_close(with_gradients(function, inputs, device), want, 0)


def test_a_repeated_call_is_not_checked_or_bound_again(monkeypatch):
    def train():
        return with_gradients(lambda *x: compat.chunk_gla(*x)[0], gla_inputs())

    train()
    operator = recurc.load("gla")
    launches = operator.launches
    monkeypatch.delattr(recurc.Operator, "_split_arguments")
    monkeypatch.delattr(recurc.launch.Runner, "bind")
    train()
    assert operator.launches == launches + 2


def test_any_inputs_may_need_gradients(device):
    for _, needs in itertools.product(range(2), ([0], [1], [1, 3], [0, 1, 2, 3])):
        inputs = [x.to(device).requires_grad_(i in needs) for i, x in enumerate(conv_inputs())]
        assert_right_gradients(inputs)
        with torch.no_grad():
            assert not ops.causal_conv1d(*inputs)[0].requires_grad


def test_any_outputs_may_have_gradients(device):
    for _, used in itertools.product(range(2), (slice(1), slice(1, 2), slice(2))):
        ours, theirs = (lambda *x, m=m, i=used: m.causal_conv1d(*x)[i] for m in (ops, plain))
        compare(ours, theirs, conv_inputs(), device)


def test_no_output_may_have_a_gradient():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    for _ in REPEATS:
        inputs = leaves()
        Stop.apply(ops.causal_conv1d(*inputs)[0]).sum().backward()
        assert all(x.grad is None for x in inputs)


def test_a_gradient_may_be_laid_out_or_stored_in_any_way(device):
    inputs = leaves(device)
    dense = torch.randn_like(inputs[0])
    shifted = torch.randn(dense.numel() + 1, device=device)[1:].view_as(dense)
    expanded = dense[0, 0].expand_as(dense)
    for direction in 2 * [dense, shifted, expanded, dense.mT.contiguous().mT, dense._neg_view()]:
        assert_right_gradients(inputs, direction)
    lazy_zeros = torch._efficientzerotensor(dense.shape, device=device)
    assert not any(x.any() for x in gradients(ops.causal_conv1d, inputs, lazy_zeros))


def test_one_tensor_may_be_two_arguments():
    def shared(module):
        return lambda x, weight, bias, state: module.causal_conv1d(x, weight, bias, x)

    def apart(module):
        return module.causal_conv1d

    # With these sizes, x has the shape of a state. Each batch size starts with another way.
    for way, batch in ((shared, 1), (apart, 1), (apart, 2), (shared, 2), (apart, 2)):
        compare(way(ops), way(plain), conv_inputs(batch, tokens=3, channels=3), "cpu")


def test_a_drop_in_that_passes_a_view_differentiates_it():
    def ours(q, k, v, g, state):
        return compat.chunk_gla(q, k, v, g, initial_state=state, state_v_first=True)[0]

    for _ in REPEATS:
        inputs = *gla_inputs(), torch.randn(2, 2, 16, 16)
        with Log():
            want = with_gradients(ours, inputs)
        assert_close(with_gradients(ours, inputs), want, 0)


def test_hooks_may_return_saved_tensors_in_another_layout(device):
    class Subclass(torch.Tensor):
        pass

    def transposed(x):
        return x.transpose(0, -1).contiguous().transpose(0, -1)

    inputs = leaves(device)
    want = gradients(plain.causal_conv1d, inputs)
    for unpack in 2 * [torch.clone, transposed, lambda x: x.as_subclass(Subclass)]:
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
            assert_close(gradients(ops.causal_conv1d, inputs), want)


def test_autograd_guards_the_saved_tensors():
    for _ in REPEATS:
        inputs = leaves()
        loss = ops.causal_conv1d(*inputs)[0].sum()
        loss.backward(retain_graph=True), loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        out, _ = ops.causal_conv1d(*inputs)
        assert out.grad_fn.name() == "recurc_causal_conv1dBackward"
        inputs[1].detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_a_second_derivative_is_refused():
    for creates_graph in (False, True, True):
        x, *rest = leaves()
        out, _ = ops.causal_conv1d(x, *rest)
        [gradient] = torch.autograd.grad(out.sum(), x, create_graph=creates_graph)
        if creates_graph:
            with pytest.raises(NotImplementedError, match="no second derivative"):
                gradient.sum().backward()


def test_a_mode_sees_a_backward_pass_whose_forward_pass_it_missed(device):
    inputs = leaves(device)
    want = gradients(ops.causal_conv1d, inputs)
    out, _ = ops.causal_conv1d(*inputs)
    with Log() as log:
        assert_close(torch.autograd.grad(out, inputs, out.detach().cos()), want, 0)
    assert log.seen == ["recurc::causal_conv1d_backward"]


@pytest.mark.parametrize("modes", [(Log, contextlib.nullcontext), (contextlib.nullcontext, Log)])
def test_checkpointing_may_recompute_by_the_other_route(modes):
    def checkpointed(*inputs):
        return checkpoint(
            by_name, *inputs, use_reentrant=False, context_fn=lambda: [x() for x in modes]
        )

    compare(checkpointed, plain.causal_conv1d, conv_inputs(), "cpu")


def test_compiled_autograd_traces_an_eager_call():
    for _ in REPEATS:
        inputs = leaves()
        out, _ = ops.causal_conv1d(*inputs)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            out.backward(out.detach().cos())
        assert_close([x.grad for x in inputs], gradients(plain.causal_conv1d, inputs))


def test_grad_mode_inside_inference_mode_records_nothing():
    inputs = leaves()
    for _ in REPEATS:
        ops.causal_conv1d(*inputs)
        with torch.inference_mode(), torch.enable_grad():
            out, _ = ops.causal_conv1d(*inputs)
        assert out.is_inference() and out.grad_fn is None


def test_nothing_outlives_a_call():
    for _ in REPEATS:
        inputs = leaves()
        outputs = ops.causal_conv1d(*inputs)
        found = torch.autograd.grad(outputs[0].sum(), inputs, retain_graph=True)
        references = [weakref.ref(x) for x in (*inputs, *outputs, *found)]
        del inputs, outputs, found
        assert all(x() is None for x in references)


def test_threads_share_bound_calls_each_on_its_own_stream(device):
    def train(inputs):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            inputs = [x.to(device) for x in inputs]
            if stream:
                # A launch on any other stream would read the inputs before they are doubled.
                torch.cuda._sleep(10**7)
            assert_right_gradients([(2 * x).requires_grad_() for x in inputs])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(train, [conv_inputs(tokens=9 + i % 2) for i in range(16)]))


def test_running_out_of_memory_raises_the_error_of_pytorch(device):
    if device == "cpu":
        pytest.skip("needs a CUDA GPU")
    # The output would take a terabyte.
    x = torch.zeros(1, 1, 2**16, device=device).expand(2**6, 2**16, -1)
    with pytest.raises(torch.OutOfMemoryError):
        ops.causal_conv1d(x, torch.zeros(2**16, 4, device=device))


def test_a_tensor_whose_memory_was_freed_is_named():
    inputs = leaves()
    for _ in REPEATS:
        ops.causal_conv1d(*inputs)
    inputs[1].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="'weight' has elements, but no data"):
        ops.causal_conv1d(*inputs)


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 5), (2, 0, 5)])
def test_outputs_have_the_strides_that_the_fake_implementations_give(shape):
    assert contiguous_layout(shape, torch.float32)[1] == torch.empty(shape).stride()


@pytest.mark.parametrize("indices", [[], [1], [2, 0, 0]])
def test_a_picker_always_returns_a_tuple(indices):
    assert picker(indices)((0, 1, 2)) == tuple(indices)
