"""The convolution on every backend, against its definition in NumPy."""

import numpy as np
import pytest
from harness import TOLERANCES, assert_close, make_inputs, run
from library import launch, load_spec, make_config

SPEC = "causal_conv1d"


def convolve(x, weight, bias=0, state=None, activation=False, channels_first=False):
    x = x.astype(np.float64) if channels_first else x.astype(np.float64).swapaxes(-1, -2)
    taps, tokens = weight.shape[1], x.shape[-1]
    state = np.zeros((*x.shape[:-1], taps - 1)) if state is None else state
    joined = np.concatenate([state.astype(np.float64), x], -1)
    window = joined[..., state.shape[-1] - (taps - 1) :]
    y = sum(
        weight[:, j, None].astype(np.float64) * window[..., j : j + tokens] for j in range(taps)
    )
    y = y + np.asarray(bias, np.float64)[..., None]
    y = y if channels_first else y.swapaxes(-1, -2)
    out = y / (1 + np.exp(-y)) if activation else y
    return {"out": out, "preactivation": y, "final_state": joined[..., tokens:]}


def compare(inputs, target, layout="plain", **options):
    got = run(SPEC, inputs, target, layout=layout, options=options | {"return_preactivation": True})
    assert got.keys() == {"out", "preactivation", "final_state"}
    assert_close(got, convolve(**inputs, **options), TOLERANCES[inputs["x"].itemsize])


@pytest.fixture(params=[False, True], ids=["channels_last", "channels_first"])
def order(request):
    return {"channels_first": request.param}


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize(
    ("taps", "columns"), [(1, 0), (1, 1), (2, 1), (4, 3), (4, 4), (9, 8), (40, 40)]
)
def test_widths(target, order, dtype, taps, columns):
    for tokens in (0, 1, 2, 8, 39, 600):
        inputs = make_inputs(SPEC, dtype, B=2, T=tokens, D=40, W=taps, S=columns, **order)
        compare(inputs, target, activation=True, **order)


@pytest.mark.parametrize("layout", ["plain", "wide", "odd", "shifted", "transposed", "reversed"])
def test_channels_and_views(target, order, layout):
    for channels in (1, 7, 1028):
        compare(make_inputs(SPEC, "bf16", B=2, T=75, D=channels, **order), target, layout, **order)


@pytest.mark.core
def test_without_bias_or_state(target, order):
    inputs = make_inputs(SPEC, B=2, T=50, D=24, without=["bias", "state"], **order)
    compare(inputs, target, **order)


@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3)])
def test_leading_axes(target, order, leading, layout):
    inputs = make_inputs(SPEC, B=int(np.prod(leading)), T=20, D=12, **order)
    for name in ("x", "state"):
        inputs[name] = inputs[name].reshape(*leading, *inputs[name].shape[1:])
    compare(inputs, target, layout, **order)


@pytest.mark.parametrize("lengths", [[0, 5, 0, 65, 0], [0, 0], [1, 2, 3, 1300, 128, 1], [2] * 70])
def test_packed_sequences(target, order, lengths):
    inputs = make_inputs(SPEC, "bf16", lengths=lengths, D=24, **order)
    got = run(SPEC, inputs, target, options=order)
    starts = inputs.pop("cu_seqlens")
    for i, (start, end) in enumerate(zip(starts, starts[1:], strict=False)):
        own = np.s_[..., start:end] if order["channels_first"] else np.s_[:, start:end]
        alone = inputs | {"x": inputs["x"][own], "state": inputs["state"][i : i + 1]}
        part = {"out": got["out"][own], "final_state": got["final_state"][i : i + 1]}
        assert_close(part, convolve(**alone, **order), 1e-2)


@pytest.mark.core
@pytest.mark.parametrize("tokens", [1, 700])
def test_state_in_place(target, order, tokens):
    inputs = make_inputs(SPEC, B=3, T=tokens, D=40, **order)
    want = convolve(**inputs, **order)
    outputs = {"out": np.zeros_like(inputs["x"]), "final_state": inputs["state"]}
    launch(load_spec(SPEC), make_config(order, target=target), inputs | outputs, target)
    assert_close(outputs, want, 1e-6)
