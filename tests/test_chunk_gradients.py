"""The backward pass that is the adjoint of a step's chunk form: two scans and a map over chunks."""

import numpy as np
import pytest
from harness import assert_close, make_inputs, run, seeds
from library import VULKAN_TARGETS, device_of
from test_gradients import (
    check_by_differences,
    check_gradients,
    exact_gradients,
    problem,
    with_gradients,
)
from test_rotations import SPEC as TURNING
from test_steps import random_step, reading, spec_of

#: The targets that take the map where they can, and those that take it for some steps.
preferring_maps = pytest.mark.parametrize("target", ["cpu", "sm_90a"], indirect=True)
with_maps = pytest.mark.parametrize(
    "target", ["cpu", "sm_80", "sm_90a", *VULKAN_TARGETS], indirect=True
)

DECAYS = {
    "input": lambda S, f, **_: f * S,
    "complement": lambda S, f, **_: (-f + 1.0) * S,
    "power": lambda S, f, beta, **_: f.op(f"math.powf {f.name}, {beta.name} : f32") * S,
    "either_sign": lambda S, f, **_: (f * 2.0 - 1.0) * S,
    "from_a_sum": lambda S, q, k, **_: (q @ k).math("cos") * S,
}
WRITES = {
    "plain": lambda S, k, v, **_: S + k * v,
    "delta": lambda S, k, v, beta, **_: S + k * (beta * (v - k @ S)),
}


def gated_rows(S, q, k, v, fv, beta, **_):
    state = (fv * 2.0 - 1.0) * S + (k * beta) * v
    return state, (q @ state).math("tanh") * v


#: Steps whose decay varies along the keys, or along the rows.
FEATURE_DECAYS = {
    "keys": reading(lambda S, k, v, fk, **_: fk * S + k * v),
    "keys_delta": reading(lambda S, fk, **x: WRITES["delta"](fk * S, **x)),
    "keys_constant": reading(lambda S, k, v, bias, **_: (-bias).math("exp") * S + k * v),
    "keys_complement": reading(lambda S, v, fk, **_: (-fk + 1.0) * S + fk * v),
    "keys_read_early": lambda S, q, k, v, fk, beta, **_: (
        (fk * 2.0 - 1.0) * S + k * (beta * (v - k @ S)),
        (q / (q @ q)) @ S,
    ),
    "rows": reading(lambda S, k, v, fv, **_: fv * S + k * v),
    "rows_complement": reading(lambda S, k, fv, **_: (-fv + 1.0) * S + k * fv),
    "rows_read_early": lambda S, q, k, v, fv, **_: (fv * S + k * v, q @ S + k @ (fv * S)),
    "rows_gated": gated_rows,
}


def step_with(decay, write):
    return spec_of(reading(lambda S, **x: WRITES[write](DECAYS[decay](S, **x), **x)))


def check_map(spec, tensors, options, target, dtype, **settings):
    plan = check_gradients(spec, tensors, options, target, dtype, expect="chunked", **settings)
    assert "the gradients within each chunk" in str(plan["steps"])


@with_maps
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("decay", DECAYS)
def test_any_single_decay(target, decay, write):
    spec = step_with(decay, write)
    tensors = with_gradients(spec, make_inputs(spec, "bf16", B=2, T=150))
    check_map(spec, tensors, (), target, "bf16")
    if target == "cpu":
        check_by_differences(spec, tensors, form="chunked")


@with_maps
@pytest.mark.parametrize("write", ["plain", pytest.param("delta", marks=pytest.mark.core)])
def test_a_decay_of_zero_has_its_gradient(target, write):
    """It is the product of the other factors, which no division or logarithm can give."""
    spec = step_with("input", write)
    inputs = make_inputs(spec, "f32", B=1, H=1, T=80)
    token = np.arange(80)[:, None]
    is_zero = np.isin(token, [0, 7, 8, 63, 64, 79])
    inputs["f"][0] = np.where(is_zero, 0, np.where(token % 5 == 0, -0.98, 0.99))
    tensors = with_gradients(spec, inputs)
    check_map(spec, tensors, (), target, "f32")
    at_zeros = [
        {"grad_f": run(spec, tensors, backward=True, **settings)["grad_f"][0][is_zero]}
        for settings in ({"target": target}, {"form": "serial", "f64": True})
    ]
    assert_close(*at_zeros, 1e-4)


@with_maps
@pytest.mark.parametrize("name", FEATURE_DECAYS)
def test_any_decay_for_each_feature(target, name):
    spec = spec_of(FEATURE_DECAYS[name])
    tensors = with_gradients(spec, make_inputs(spec, "bf16", lengths=[85, 0, 17]))
    # lavapipe and the portable target multiply only f32, so they take an exponential by four scans.
    is_lavapipe = target == "vulkan" and device_of("vulkan")["software"]
    if name == "keys_constant" and (is_lavapipe or target == "vulkan_portable"):
        check_gradients(spec, tensors, (), target, "bf16", expect="chunked")
    else:
        check_map(spec, tensors, (), target, "bf16")
    if target == "cpu":
        check_by_differences(spec, tensors, form="chunked")


@preferring_maps
@pytest.mark.parametrize(
    ("name", "factor"), [pytest.param("keys_delta", "fk", marks=pytest.mark.core), ("rows", "fv")]
)
def test_a_features_decay_of_zero_has_its_gradient(target, name, factor):
    spec = spec_of(FEATURE_DECAYS[name])
    inputs = make_inputs(spec, "f32", B=1, H=1, T=80)
    kind = np.random.default_rng(0).integers(20, size=inputs[factor].shape)
    inputs[factor][...] = np.where(kind == 0, 0, np.where(kind < 5, -0.98, 0.99))
    tensors = with_gradients(spec, inputs)
    check_map(spec, tensors, (), target, "f32")
    at_zeros = [
        {"at_zeros": run(spec, tensors, backward=True, **settings)[f"grad_{factor}"][kind == 0]}
        for settings in ({"target": target}, {"form": "serial", "f64": True})
    ]
    assert_close(*at_zeros, 1e-4)


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90a", "vulkan_opaque"], indirect=True)
@pytest.mark.parametrize(
    ("name", "dtype", "keys", "values"),
    [
        pytest.param("kda", "bf16", 72, 72, marks=pytest.mark.core),
        ("kda", "f16", 256, 512),
        ("gdn2", "bf16", 200, 8),
        ("gla", "bf16", 8, 1024),
    ],
)
@pytest.mark.for_gpus
def test_keys_that_blocks_and_warps_divide(target, name, dtype, keys, values):
    check_map(*problem(name, dtype, B=1, T=90, H=2, K=keys, V=values), target, dtype)


@preferring_maps
@pytest.mark.for_gpus
def test_two_readers_and_two_writers(target):
    """Their accumulators do not fit beside the pairs', so the other warpgroup takes them."""
    check_map(*problem("rwkv7", "bf16", B=1, T=90, H=2, K=128, V=128), target, "bf16")


@with_maps
@pytest.mark.parametrize("g", [0, -5])
@pytest.mark.for_gpus
def test_a_decay_for_each_key_is_accurate_in_a_long_sequence(target, g):
    """No error builds up from chunk to chunk, and none is left where the gradient is tiny."""
    spec, tensors, _ = problem("kda", "bf16", B=1, T=2048, H=1, K=32, V=32)
    tensors["g"][...] = g
    plan = {}
    got = run(spec, tensors, target, backward=True, plan=plan)
    has_map = "the gradients within each chunk" in str(plan["steps"])
    assert_close(got, exact_gradients(spec, tensors), 1e-2 if has_map else 2e-2)


@with_maps
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.for_gpus
def test_large_heads_with_a_decay_that_is_an_input(target, dtype):
    spec = step_with("input", "delta")
    keys = 128 if dtype == "bf16" else 64
    inputs = make_inputs(spec, dtype, K=keys, V=200, lengths=[130, 0, 64, 5])
    check_map(spec, with_gradients(spec, inputs), (), target, dtype)


@preferring_maps
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize(("keys", "values"), [(8, 8), (96, 192), (200, 72), (256, 512)])
@pytest.mark.for_gpus
def test_slices_of_keys_and_panels_of_rows(target, keys, values, dtype):
    check_map(*problem("gdn", dtype, B=1, T=140, K=keys, V=values), target, dtype)


@preferring_maps
@pytest.mark.parametrize(
    ("sequences", "tokens"),
    [
        pytest.param(1, 70, marks=pytest.mark.core),
        pytest.param(3, 1400, marks=pytest.mark.for_gpus),
        pytest.param(9, 1000, marks=pytest.mark.for_gpus),
    ],
)
@pytest.mark.parametrize(
    ("name", "heads"), [("ssd", {"H": 6, "G": 1}), ("gdn", {"H": 12, "Hq": 2, "Hk": 4})]
)
def test_strips_of_a_group(target, name, heads, sequences, tokens):
    """With more chunks, an H100 takes strips of one head, then of half a group, then of all."""
    check_map(*problem(name, "bf16", B=sequences, T=tokens, **heads), target, "bf16")


@preferring_maps
@pytest.mark.parametrize("layout", [pytest.param("plain", marks=pytest.mark.core), "odd"])
@pytest.mark.parametrize("name", ["ssd", "gdn_fused", "kda"])
def test_a_short_chunk_reads_nothing_of_the_next_sequence(target, name, layout):
    spec, tensors, options = problem(name, "bf16", lengths=[65, 0, 3, 64])
    clean = run(spec, tensors, target, options=options, backward=True, layout=layout)
    check_map(spec, tensors, options, target, "bf16", layout=layout)
    of_tokens = [x for x, array in tensors.items() if array.shape[:2] == (1, 132)]
    for x in of_tokens:
        tensors[x][:, 65:68] = np.nan
    got = run(spec, tensors, target, options=options, backward=True, layout=layout)
    others = np.r_[:65, 68:132]
    for x in got.keys() & {f"grad_{x}" for x in of_tokens}:
        np.testing.assert_array_equal(got[x][:, others], clean[x][:, others], x)


@with_maps
@pytest.mark.parametrize("seed", seeds(quick=16, total=100))
@pytest.mark.for_gpus
def test_random_linear_steps_in_16_bits(target, seed):
    spec = spec_of(random_step(seed))
    dtype = ["bf16", "f16"][seed % 2]
    tensors = with_gradients(spec, make_inputs(spec, dtype, lengths=[70, 0, 53], seed=seed))
    check_gradients(spec, tensors, (), target, dtype)


@pytest.mark.parametrize("dtype", ["bf16", pytest.param("f16", marks=pytest.mark.core)])
@pytest.mark.for_gpus
def test_keys_in_one_orthant_without_decay(target, dtype):
    """Each update is then a small difference of a value and a read, and so is β's gradient."""
    sizes = {"B": 1, "T": 320, "H": 1, "Hq": 1, "Hk": 1, "K": 128, "V": 128}
    spec, tensors, options = problem("gdn", dtype, without=["state"], **sizes)
    random = np.random.default_rng(0)
    for name in ("q", "k", "v"):
        x = random.random(tensors[name].shape)
        tensors[name][...] = x if name == "v" else x / np.linalg.norm(x, axis=-1, keepdims=True)
    tensors["g"][...] = 0
    tensors["beta"][...] = 1 / (1 + np.exp(-random.random(tensors["beta"].shape)))
    plan, want = {}, exact_gradients(spec, tensors, options)
    got = run(spec, tensors, target, options=options, backward=True, plan=plan)
    # The manual gives this figure for the running sum of four scans, whose terms cancel.
    if "the gradients within each chunk" not in str(plan["steps"]):
        assert_close({"grad_g": got.pop("grad_g")}, want, 6e-2)
    assert_close(got, want, 2e-2)


@with_maps
@pytest.mark.parametrize("dtype", [pytest.param("f32", marks=pytest.mark.core), "bf16"])
def test_rotated_keys(target, dtype):
    """In 16 bits, the map takes rotations only if their angles need no gradient."""
    spec = TURNING.replace("ANGLE", "%wrapped").replace("RESULT", "%read")
    spec = spec.replace("math.exp %g", "math.cos %g")
    tensors = with_gradients(spec, make_inputs(spec, dtype, lengths=[70, 1]))
    unwanted = {} if dtype == "f32" else {"grad_rate": False, "grad_phase": False}
    check_map(spec, tensors, (), target, dtype, present=unwanted)


@pytest.mark.core
@preferring_maps
def test_the_gradient_of_a_running_angle_is_accurate_in_a_long_sequence(target):
    """It sums terms that cancel over all later tokens, so their rounding errors add up."""
    spec, tensors, options = problem("mamba3", "bf16", B=1, T=4096, H=1, P=16, N=16, R=8)
    got = run(spec, tensors, target, options=options, backward=True)
    want = exact_gradients(spec, tensors, options)
    assert_close({"grad_angles": got["grad_angles"]}, want, 8e-3)
