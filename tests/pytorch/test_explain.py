"""`explain` and `SerialWarning` describe the kernels that a call really runs."""

import re
import warnings

import pytest
import recurc
import torch
from recurc.trace import binding, tracing
from recurc.trace.arguments import Arguments


def retention(S, q, k, v):
    S = 0.9 * S + torch.outer(k, v)
    return S, q @ S


def draw(device="cpu", tokens=64):
    q, k, v = torch.randn(3, 1, tokens, 2, 16, device=device).div(4).unbind()
    return torch.zeros(1, 2, 16, 16, device=device), q, k, v


def gradients_in(text):
    return set(re.findall(r'"grad_(state|[qkv]|gain)"', text))


def test_the_gradients_are_those_that_are_required():
    S, q, k, v = draw()
    everything = recurc.explain(retention, S, q, k, v, target="sm_90a", backward=True)
    assert gradients_in(everything) == {"state", "q", "k", "v"}
    q.requires_grad_()
    assert gradients_in(recurc.explain(retention, S, q, k, v, backward=True)) == {"q"}


def test_a_gradient_is_found_through_casts_under_no_grad():
    gain = torch.ones(16, dtype=torch.float64, requires_grad=True)
    with torch.no_grad():
        text = recurc.explain(
            lambda S, q, k, v: retention(S, q * gain, k, v), *draw(), backward=True
        )
    assert gradients_in(text) == {"gain"}


def test_a_backward_pass_that_would_be_refused_is_not_explained():
    def step(S, q, k, v):
        return retention(S, q.to(torch.float8_e5m2).float(), k, v)

    with pytest.raises(NotImplementedError, match="would round the gradient"):
        recurc.explain(step, *draw(), backward=True)


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = work()
    return result, [str(x.message) for x in caught if x.category is recurc.SerialWarning]


def test_a_chunked_step_gives_no_warning(device):
    arguments = [x.requires_grad_() for x in draw(device)]
    assert warnings_of(lambda: recurc.scan(retention, *arguments)[1].sum().backward())[1] == []


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("update", "form"), [(torch.maximum, "chunked"), (lambda m, v: (m + v).tanh(), "partly serial")]
)
def test_the_form_is_that_of_all_parts(update, form, backward):
    def step(state, q, k, v):
        m = update(state[1], v)
        S, out = retention(state[0], q, k, v - m)
        return (S, m), out

    S, *inputs = draw()
    text = recurc.explain(step, (S, S[:, :, 0]), *inputs, target="sm_90a", backward=backward)
    assert f"form: {form}, on" in text and ("remark:" in text) == (form != "chunked")


@pytest.mark.parametrize("wanted", ["q", "x"])
def test_the_backward_pass_warns_as_it_is_explained(wanted, device):
    def step(state, q, k, v, x):
        S, out = retention(state[0], q, k, v)
        # Each case has a spec of its own, since a spec gives each reason once.
        h = torch.tanh(state[1] + x + state[1].sum() / {"q": 16, "x": 17}[wanted])
        return (S, h), (out, h)

    S, q, k, v = draw(device)
    inputs = {"q": q, "k": k, "v": v, "x": v.clone()}
    inputs[wanted].requires_grad_()
    arguments = step, (S, S[:, :, 0]), *inputs.values()
    (_, outs), forward = warnings_of(lambda: recurc.scan(*arguments))
    _, backward = warnings_of(lambda: sum(outs).sum().backward())
    explained = recurc.explain(*arguments, backward=True)
    reasons = set(re.findall(r"^\S+ remark: (.*)", explained, re.MULTILINE))
    assert all(any(x.endswith(reason) for x in forward + backward) for reason in reasons)
    assert all(x.partition("the backward pass ")[2] in reasons for x in backward)


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (lambda S: torch.sigmoid(S), "'sigmoid' is not linear in the state"),
        (lambda S: torch.nn.functional.relu(S), "'relu' is not linear in the state"),
        (lambda S: S.square(), "'square' multiplies the state by itself"),
    ],
)
def test_a_remark_names_the_users_function_and_line(update, reason):
    text = recurc.explain(lambda S, *qkv: retention(update(S), *qkv), *draw(), target="sm_90a")
    line = update.__code__.co_firstlineno
    assert f"test_explain.py:{line}:1: remark: runs serially: {reason}" in text


def test_a_remark_about_an_input_is_at_the_step():
    def step(h, x, W):
        return 0.5 * h + W @ x, h

    text = recurc.explain(step, torch.zeros(1, 2, 16), draw()[1], torch.ones(1, 1, 2, 16, 16))
    place = f'test_explain.py":{step.__code__.co_firstlineno}:1)'
    declared = [x for x in text.partition("// What")[0].splitlines() if "rec.input" in x]
    assert declared and all(place in x for x in declared)


@pytest.mark.parametrize(("tokens", "stride"), [(1, 2), (64, 1)])
def test_complex_tokens_are_contiguous_for_a_chunked_kernel(tokens, stride):
    S, q, k, v = draw(tokens=tokens)
    arguments = Arguments(torch.complex(S, S), (q, k, torch.complex(v, q)), None, True)

    def step(S, q, k, v):
        S = 0.9 * S + torch.outer(k, v)
        return S, q @ S.real

    tensors, _ = binding.tensors_for_spec(tracing.trace(step, arguments)[0], arguments, [])
    assert tensors["v_real"].stride(-1) == tensors["v_imag"].stride(-1) == stride
