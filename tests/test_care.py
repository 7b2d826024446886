"""Chunks on which plain matrix products would go wrong: with a NaN, or with a large inverse."""

import numpy as np
import pytest
from harness import TOLERANCES, assert_close, make_inputs, reference, run
from test_gradients import OPERATORS, exact_gradients, with_gradients

HEAD = {"B": 1, "H": 1, "Hq": 1, "Hk": 1, "Hg": 1, "Hb": 1}


def token_inputs(inputs, tokens):
    return [name for name, x in inputs.items() if x.ndim >= 3 and x.shape[1] == tokens]


def assert_spoils_as_a_loop(spec, inputs, options, target, name, place, value, **settings):
    """What a loop over tokens leaves finite keeps its bits, and the rest is not finite."""
    clean = run(spec, inputs, target, options=options, **settings)
    spoiled = inputs | {name: inputs[name].copy()}
    spoiled[name][place] = value
    got = run(spec, spoiled, target, options=options, **settings)["out"].astype(np.float32)
    is_finite = np.isfinite(reference(spec, spoiled, options)["out"])
    assert np.array_equal(np.isfinite(got), is_finite), (name, place)
    token = place[1]
    assert np.array_equal(got[:, :token], clean["out"][:, :token].astype(np.float32)), (name, place)


@pytest.mark.parametrize(
    "name, dtype",
    [
        pytest.param("gdn", "bf16", marks=pytest.mark.core),
        pytest.param("ssd", "bf16", marks=pytest.mark.core),
        *[(x, "bf16") for x in ("gdn_fused", "kda", "gdn2", "gla", "rwkv7", "mamba3")],
        *[(x, "bf16") for x in ("delta_product", "wy_by_hand", "mimo", "retention")],
        *[(x, dtype) for x in ("gdn", "gla") for dtype in ("f16", "f32")],
    ],
)
def test_a_nan_reaches_only_later_tokens(target, name, dtype):
    spec, _, sizes, options = OPERATORS[name]
    tokens = 37
    inputs = make_inputs(spec, dtype, **(sizes | options | {"B": 1, "T": tokens}))
    assert token_inputs(inputs, tokens)
    for tensor in token_inputs(inputs, tokens):
        assert_spoils_as_a_loop(spec, inputs, options, target, tensor, (0, 15), np.nan)
        one_entry = (0, 21, *[0] * (inputs[tensor].ndim - 2))
        assert_spoils_as_a_loop(spec, inputs, options, target, tensor, one_entry, np.nan)


@pytest.mark.parametrize("chunk", [16, 32, 64])
def test_uninitialised_padding_in_any_chunk(target, chunk):
    if chunk == 64 and target.startswith("vulkan"):
        pytest.skip("a chunk of 64 tokens does not fit every Vulkan device's shared memory")
    inputs = make_inputs("gated_delta_rule", "bf16", **HEAD, T=64, K=32, V=32)
    clean = run("gated_delta_rule", inputs, target, chunk=chunk)["out"]
    for length, filler in ((1, np.nan), (16, np.inf), (27, np.nan), (50, -np.inf)):
        padded = {name: x.copy() for name, x in inputs.items()}
        for name in token_inputs(inputs, 64):
            padded[name][:, length:] = filler
        got = run("gated_delta_rule", padded, target, chunk=chunk)["out"]
        assert np.array_equal(got[:, :length], clean[:, :length]), length


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("gdn", marks=pytest.mark.core),
        *["gdn_fused", "ssd", "kda", "gdn2", "gla", "retention", "wy_by_hand", "mamba3"],
    ],
)
def test_a_nan_reaches_only_the_gradients_that_a_loop_takes_it_to(target, name):
    spec, _, sizes, options = OPERATORS[name]
    tokens, bad = 70, 21
    inputs = make_inputs(spec, "bf16", **(sizes | options | {"B": 2, "T": tokens}))
    tensors = with_gradients(spec, inputs, options)
    # As in training. With this gradient, Mamba-3 would take four scans everywhere.
    tensors.pop("grad_final_state.k", None)
    clean = run(spec, tensors, target, options=options, backward=True)
    for tensor in token_inputs(tensors, tokens):
        spoiled = tensors | {tensor: tensors[tensor].copy()}
        spoiled[tensor][0, bad] = np.nan
        got = run(spec, spoiled, target, options=options, backward=True)
        want = exact_gradients(spec, spoiled, options)
        assert not all(np.isfinite(x.astype(np.float32)).all() for x in got.values()), tensor
        for gradient in token_inputs(got, tokens):
            is_checked = np.isfinite(want[gradient])
            finite = [{gradient: x[gradient][is_checked]} for x in (got, want)]
            assert_close(*finite, 2e-2)
            assert np.array_equal(got[gradient][1], clean[gradient][1]), (tensor, gradient)


@pytest.mark.parametrize(
    "name, dtype",
    [
        pytest.param("gdn", "f32", marks=pytest.mark.core),
        *[(x, "f32") for x in ("gdn_fused", "ssd", "kda", "gla", "rwkv7", "delta_product")],
        *[("mamba3", dtype) for dtype in ("bf16", "f16")],
    ],
)
@pytest.mark.parametrize("lengths", [None, (30, 0, 570)])
def test_four_scans_keep_the_gradients_between_two_nans(target, name, dtype, lengths):
    """The first spoils the adjoint of all tokens before it, and the second the state after it."""
    spec, _, sizes, options = OPERATORS[name]
    tokens = 600
    inputs = make_inputs(spec, dtype, **(sizes | options | {"B": 1, "T": tokens}), lengths=lengths)
    tensors, plan = with_gradients(spec, inputs, options), {}
    run(spec, tensors, target, options=options, backward=True, plan=plan)
    if not any("after a NaN" in step["purpose"] for step in plan["steps"]):
        pytest.skip("takes a map over chunks here")
    reader = "c" if name == "ssd" else "r" if "r" in tensors else "q"
    values = next(x for x in ("x", "v", "v1") if x in tensors)
    for first, token in (("grad_out", 51), (reader, 51), (reader, 511), ("grad_out", 550)):
        spoiled = tensors | {x: tensors[x].copy() for x in (first, values)}
        spoiled[first][(0, token, *[0] * (tensors[first].ndim - 2))] = np.nan
        spoiled[values][0, token + 30] = np.nan
        got = run(spec, spoiled, target, options=options, backward=True)
        want = exact_gradients(spec, spoiled, options)
        for gradient in token_inputs(got, tokens):
            is_finite = np.isfinite(want[gradient])
            finite = [{gradient: x[gradient][is_finite]} for x in (got, want)]
            assert_close(*finite, 1e-3 if dtype == "f32" else 2e-2)
            is_spoiled = ~np.isfinite(got[gradient].astype(np.float32))
            assert is_spoiled[~is_finite].all(), (first, token, gradient)


def parallel_keys(spec, spread, beta, tokens, values=32):
    """No decay, and unit keys within about `spread` radians of one another."""
    inputs = make_inputs(spec, "bf16", **HEAD, T=tokens, K=128, V=values)
    random = np.random.default_rng(0)
    keys = random.normal(size=128) + spread * random.normal(size=inputs["k"].shape)
    inputs["k"][...] = keys / np.linalg.norm(keys, axis=-1, keepdims=True)
    inputs["g"][...] = 0
    for gate in inputs.keys() & {"beta", "b", "w"}:
        inputs[gate][...] = beta
    return inputs


@pytest.mark.parametrize("spread, beta", [(0, 1.9), (0.03, 1.9), (0.03, 1.5), (0, 1), (0.3, 1.9)])
@pytest.mark.parametrize(
    "spec", [pytest.param("gated_delta_rule", marks=pytest.mark.core), "kda", "gdn2"]
)
def test_nearly_parallel_keys_keep_the_bound(target, spec, spread, beta):
    inputs = parallel_keys(spec, spread, beta, tokens=1024)
    assert_close(run(spec, inputs, target), reference(spec, inputs), TOLERANCES[2])


@pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("spec", [pytest.param("gated_delta_rule", marks=pytest.mark.core), "kda"])
def test_both_blocks_of_a_cluster_correct_a_large_inverse(gpu, spec):
    inputs, plan = parallel_keys(spec, 0.03, 1.9, tokens=500, values=128), {}
    assert_close(run(spec, inputs, gpu, plan=plan), reference(spec, inputs), TOLERANCES[2])
    assert "cluster" in str(plan["steps"][0]["variants"][plan["variant"]]["notes"])


@pytest.mark.parametrize("spread, beta", [(0, 1.9), (0.03, 1.9), (0.03, 0.95)])
@pytest.mark.parametrize("spec", ["gated_delta_rule", "kda"])
@pytest.mark.for_gpus
def test_gradients_of_nearly_parallel_keys(target, spec, spread, beta):
    """Identical keys, and four scans, are held to the figures that the manual gives for them."""
    tensors, plan = with_gradients(spec, parallel_keys(spec, spread, beta, tokens=1024)), {}
    got = run(spec, tensors, target, backward=True, plan=plan)
    want = exact_gradients(spec, tensors)
    has_map = any("within each chunk" in step["purpose"] for step in plan["steps"])
    assert_close(got, want, 2e-2 if has_map and spread > 0 else 3e-2)


@pytest.mark.parametrize("spec", ["gated_delta_rule", "kda"])
def test_the_gradient_of_a_rate_that_is_zero_small_or_negative(target, spec):
    """A large rate's gradient is a quotient by that rate, and a small one's must not be."""
    inputs = make_inputs(spec, "bf16", **HEAD, T=70, K=32, V=32)
    inputs["beta"][0, :, 0] = np.resize([0, 1e-30, 0.03, 0.035, -0.5, 1, -1e-3], 70)
    tensors = with_gradients(spec, inputs)
    assert_close(run(spec, tensors, target, backward=True), exact_gradients(spec, tensors), 1e-2)


def test_a_large_inverse_changes_no_earlier_token(target):
    inputs = make_inputs("gated_delta_rule", "bf16", **HEAD, T=32, K=128, V=32)
    clean = run("gated_delta_rule", inputs, target)["out"]
    inputs["k"][:, 25:], inputs["beta"][:, 25:], inputs["g"][:, 25:] = inputs["k"][:, 24:25], 1.9, 0
    got = run("gated_delta_rule", inputs, target)
    assert np.array_equal(got["out"][:, :25], clean[:, :25])
    assert_close(got, reference("gated_delta_rule", inputs), TOLERANCES[2])
