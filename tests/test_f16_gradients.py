"""Gradients of f16 tensors have f16's precision, and bf16's range.

A GPU attempts them in f16, and repeats in bf16 the sequences that have left its range.
"""

import numpy as np
import pytest
from harness import assert_close, make_inputs, relative_error, run
from test_chunk_gradients import FEATURE_DECAYS
from test_f16_range import scale
from test_gradients import OPERATORS, TOLERANCES, exact_gradients, problem, with_gradients
from test_steps import spec_of

#: A few roundings to f16. With bf16 operands or buffers, some gradient of each case misses it.
PRECISE = 2e-3
#: Each has one read, one write and its own kind of decay.
LINEAR = ["ssd", "gdn", "gla"]


def check(spec, tensors, options, target, tolerance, **settings):
    got = run(spec, tensors, target, options=options, backward=True, **settings)
    assert_close(got, exact_gradients(spec, tensors, options), tolerance)


def in_f32(tensors):
    """The setting for gradients that are too large or too small to be stored in f16."""
    return {"dtypes": {f"grad_{x}": "f32" for x in tensors if not x.startswith(("grad_", "cu_"))}}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.core] * (x in ("kda", "mamba1"))) for x in OPERATORS],
)
def test_operators(target, name):
    check(*problem(name, "f16", T=150), target, PRECISE)


@pytest.mark.parametrize("name", [*LINEAR, "kda"])
def test_segments_and_packed_sequences(target, name):
    check(*problem(name, "f16", B=1, T=200), target, PRECISE, segments=3)
    check(*problem(name, "f16", lengths=[3, 0, 70, 16]), target, PRECISE)


@pytest.mark.core
def test_keys_without_negative_entries_and_no_decay(target):
    """The terms of the gradient of beta cancel, and with bf16 operands it is 5% off."""
    random = np.random.default_rng(0)
    inputs = make_inputs(
        "gated_delta_rule", "f16", B=1, T=320, H=1, K=128, V=128, without=["a_log", "dt_bias"]
    )
    for name in "qkv":
        x = random.uniform(size=inputs[name].shape)
        inputs[name][:] = x if name == "v" else x / np.linalg.norm(x, axis=-1, keepdims=True)
    inputs["g"][:] = 0
    inputs["beta"][:] = 1 / (1 + np.exp(-random.uniform(size=inputs["beta"].shape)))
    options = {"scale": 0.1}
    check("gated_delta_rule", with_gradients("gated_delta_rule", inputs), options, target, 8e-3)


@pytest.mark.parametrize("factor", [2.0**-7, 2.0**4])
@pytest.mark.parametrize("name", LINEAR)
def test_a_scaled_loss_keeps_the_precision(target, name, factor):
    spec, tensors, options = problem(name, "f16", T=70)
    for given in ("grad_out", "grad_final_state"):
        scale(tensors, given, factor)
    check(spec, tensors, options, target, PRECISE)


@pytest.mark.parametrize("name", LINEAR)
def test_a_loss_on_one_token_keeps_the_precision(target, name):
    spec, tensors, options = problem(name, "f16", T=70)
    del tensors["grad_final_state"]
    tensors["grad_out"][:, np.arange(70) != 5] = 0
    check(spec, tensors, options, target, PRECISE)


@pytest.mark.for_gpus
@pytest.mark.parametrize("name", [pytest.param("gdn", marks=pytest.mark.core), "ssd", "gla", "kda"])
def test_each_sequence_has_its_own_range(target, name):
    """One sequence has tiny gradients, one huge ones and one NaN. The others are ordinary."""
    lengths = [70, 33, 70, 20, 66]
    spec, tensors, options = problem(name, "f16", lengths=lengths)
    settings = {"options": options, "backward": True, **in_f32(tensors)}
    ordinary = run(spec, tensors, target, **settings)
    tokens = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    for sequence, factor in ((0, 2.0**-20), (2, 2.0**13), (3, np.nan)):
        tensors["grad_out"][0, tokens[sequence]] *= np.float32(factor)
        tensors["grad_final_state"][sequence] *= np.float32(factor)
    got, want = run(spec, tensors, target, **settings), exact_gradients(spec, tensors, options)
    for result in (x for x in got if got[x].shape[:2] == (1, sum(lengths))):
        for sequence in (0, 2):
            part = (0, tokens[sequence])
            assert relative_error(got[result][part], want[result][part]) < TOLERANCES["f16"], result
        for sequence in (1, 4):
            part = (0, tokens[sequence])
            assert np.array_equal(got[result][part], ordinary[result][part]), result


@pytest.mark.for_gpus
def test_a_large_gradient_meets_a_state_that_has_faded(target):
    """Every operand is ordinary in some chunk, but the state is 1e-7 wherever the loss reads it."""
    inputs = make_inputs("gla", "f16", B=1, T=192, H=1, K=32, V=32)
    inputs["g"][:] = np.where(np.arange(192) < 64, -0.25, 0)[:, None, None]
    inputs["k"][:, 4:] = 0
    tensors = with_gradients("gla", inputs)
    tensors["grad_out"][:, :64] = 0
    scale(tensors, "grad_out", 4000)
    options = {"scale": 1}
    got = run("gla", tensors, target, options=options, backward=True)
    assert_close({"grad_q": got["grad_q"]}, exact_gradients("gla", tensors, options), 2e-2)


@pytest.mark.for_gpus
def test_a_function_of_a_read_does_not_hide_an_overflow(target):
    """One key's row of the state is past f16, and tanh would take the infinite read to ±1."""
    spec = """
    rec.func @saturated heads(H = 1) features(K = 64, V = 16) {
      %q = rec.input "q" [B, T, H, K]
      %k = rec.input "k" [B, T, H, K]
      %v = rec.input "v" [B, T, H, V]
      %state = rec.input "state" [B, H, K, V] as f32
      %final, %out = rec.scan (%S : [K, V] = %state) {
        %write = rec.outer %k, %v
        %next = arith.addf %S, %write : f32
        %read = rec.contract %q, %next over K
        %o = math.tanh %read : f32
        rec.yield %next, %o
      }
      rec.output "out" [B, T, H, V] = %out like "v"
    }"""
    inputs = make_inputs(spec, "f16", B=1, T=40)
    scale(inputs, "q", 0.02)
    inputs["q"][..., 40], inputs["state"][:, :, 40] = 2.0**-18, 2.0**17
    check(spec, with_gradients(spec, inputs), {}, target, TOLERANCES["f16"], **in_f32(inputs))


@pytest.mark.for_gpus
def test_an_unused_input_does_not_count_as_a_small_result(target):
    spec, _, sizes, _ = OPERATORS["kda"]
    tensors = with_gradients(spec, make_inputs(spec, "f16", B=1, T=70, **sizes))
    assert "a_log" in tensors
    check(spec, tensors, {}, target, PRECISE)


@pytest.mark.for_gpus
@pytest.mark.parametrize("step", FEATURE_DECAYS)
def test_a_decay_for_each_key_or_row_in_and_out_of_range(target, step):
    spec = spec_of(FEATURE_DECAYS[step])
    tensors = with_gradients(spec, make_inputs(spec, "f16", B=1, T=100))
    check(spec, tensors, {}, target, PRECISE, **in_f32(tensors))
    for given in [x for x in tensors if x.startswith("grad_")]:
        scale(tensors, given, 2.0**-21)
    check(spec, tensors, {}, target, TOLERANCES["f16"], **in_f32(tensors))
