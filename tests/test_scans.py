"""The built-in scans and the examples, on every backend, against the serial form in f64."""

import numpy as np
import pytest
from harness import assert_close, check, make_inputs, reference, run, skip_past_limit
from library import DTYPES, launch, load_spec, make_config

MAIN = ["ssd", "gated_delta_rule", "gdn2"]
EXAMPLES = [
    f"examples/{name}.mlir"
    for name in ("gated_retention", "normalized_delta", "rwkv7", "wy_by_hand")
]


def inputs_for(spec, dtype="bf16", keys=64, values=32, **settings):
    sizes = {"N": keys, "P": values} if spec == "ssd" else {"K": keys, "V": values}
    usual = {} if "lengths" in settings else {"B": 2, "T": 103}
    return make_inputs(spec, dtype, **(usual | {"H": 2} | sizes | settings))


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("spec", [*MAIN, "kda", "gla", *EXAMPLES])
def test_chunked_form(target, spec, dtype):
    check(spec, inputs_for(spec, dtype, 128, 128, T=300), target, expect="chunked")


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("spec", [*MAIN, *EXAMPLES])
def test_serial_form(target, spec, dtype):
    check(spec, inputs_for(spec, dtype, 100, 48), target, form="serial", expect="serial")


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("chunk", [16, 32, 64])
@pytest.mark.parametrize("spec", MAIN)
def test_chunk_lengths(target, spec, chunk, dtype):
    # With an inverse of 64 by 64, a chunk takes more than the 32 KB that Vulkan promises.
    with skip_past_limit(target.startswith("vulkan") and chunk == 64, "bytes of shared memory"):
        assert check(spec, inputs_for(spec, dtype, 32, 32), target, chunk=chunk)["chunk"] == chunk


@pytest.mark.parametrize("form", ["chunked", "serial"])
@pytest.mark.parametrize("spec", MAIN)
def test_any_length(target, spec, form):
    for tokens in (0, 1, 15, 16, 17, 63, 65, 255, 257):
        check(spec, inputs_for(spec, T=tokens), target, form=form)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("keys", "values"), [(1, 1), (7, 5), (16, 16), (96, 192), (100, 80), (160, 48), (256, 512)]
)
@pytest.mark.parametrize("spec", MAIN)
def test_any_size(target, spec, keys, values, dtype):
    check(spec, inputs_for(spec, dtype, keys, values, B=1, T=70), target, expect="chunked")


def test_largest_serial_state(target):
    check("gdn2", inputs_for("gdn2", "f32", 256, 512, B=1, T=9), target, form="serial")


@pytest.mark.core
@pytest.mark.parametrize("form", ["chunked", "serial"])
def test_grouped_heads(target, form):
    check("gdn2", inputs_for("gdn2", H=6, Hq=2, Hk=3, Hg=1, Hb=6), target, form=form)
    check("ssd", inputs_for("ssd", H=6, G=2), target, form=form)


@pytest.mark.parametrize("drop", [{"g": "K"}, {"b": "K", "w": "V"}, {"g": "K", "b": "K", "w": "V"}])
@pytest.mark.parametrize("spec", ["gdn2", "examples/wy_by_hand.mlir"])
def test_gates_of_one_channel(target, spec, drop):
    check(spec, inputs_for(spec, drop=drop), target, expect="chunked")


@pytest.mark.parametrize("without", [["d", "z", "dt_bias", "state"], ["z"], ["d"]])
def test_optional_inputs_and_options(target, without):
    inputs = inputs_for("ssd", without=without, drop={"d": "P"})
    options = {"dt_softplus": True, "dt_limit.min": 0.72, "dt_limit.max": 0.75}
    check("ssd", inputs, target, options=options, expect="chunked")


@pytest.mark.parametrize("unwanted", ["out", "final_state"])
@pytest.mark.parametrize("spec", [*MAIN, "gla"])
def test_one_output(target, spec, unwanted):
    check(spec, inputs_for(spec), target, present={unwanted: False}, expect="chunked")


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(
    ("channels", "groups", "entries", "form"),
    [(64, 1, 16, "serial"), (70, 70, 16, "streaming"), (6, 2, 100, "streaming")],
)
def test_selective_scan(target, dtype, channels_first, channels, groups, entries, form):
    options = {"channels_first": channels_first, "dt_softplus": True}
    for size in ({"B": 2, "T": 103}, {"B": 1, "T": 0}, {"lengths": [0, 37, 1, 64]}):
        inputs = make_inputs(
            "selective_scan", dtype, D=channels, G=groups, N=entries, **size, **options
        )
        check("selective_scan", inputs, target, options=options, expect=form)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_mamba3(target, dtype):
    inputs = make_inputs("mamba3_siso", dtype, B=2, T=70, H=4, G=2, Ha=1, P=24, N=40, R=12)
    check("mamba3_siso", inputs, target, expect="chunked")
    check("mamba3_siso", inputs, target, form="serial")


def test_mimo_is_a_sum_of_siso_terms(target):
    inputs = make_inputs("examples/mamba3_mimo.mlir", T=20, H=4, M=2, P=16, N=32, R=8)
    biases = dict.fromkeys(("q_bias", "k_bias"), np.zeros((4, 32)))

    def term(read, write):
        ranks = {"q": read, "k": write, "v": write}
        chosen = {name: inputs[name][..., rank, :] for name, rank in ranks.items()}
        return reference("mamba3_siso", inputs | chosen | biases)["out"]

    want = np.stack([term(read, 0) + term(read, 1) for read in (0, 1)], -2)
    assert_close(
        run("examples/mamba3_mimo.mlir", inputs, target, form="chunked"), {"out": want}, 1e-4
    )


@pytest.mark.parametrize("bound", [-np.inf, -5.0])
@pytest.mark.parametrize("spec", ["gated_delta_rule", "kda", "gdn2"])
def test_fused_norm_and_gate(target, spec, bound):
    plain = {name: x.astype(np.float64) for name, x in inputs_for(spec, "f32").items()}
    raw = {name: x.astype(np.float32) for name, x in (plain | {"k": 3 * plain["k"]}).items()}
    x = plain["g"] + plain.pop("dt_bias")
    rate = np.exp(plain.pop("a_log")).reshape(-1, *[1] * (x.ndim - 3))
    plain["g"] = bound / (1 + np.exp(-rate * x)) if bound > -np.inf else -rate * np.logaddexp(0, x)
    options = {"qk_l2norm": True, "gate_activation": True, "lower_bound": bound}
    got = run(spec, raw, target, options=options, form="chunked")
    assert_close(got, reference(spec, plain), 1e-4)


@pytest.mark.core
def test_mixed_types(target):
    dtypes = {"q": "f16", "k": "f32", "g": "bf16", "b": "f32", "w": "f16", "state": "bf16"}
    inputs = inputs_for("gdn2", dtypes=dtypes)
    check("gdn2", inputs, target, dtypes={"final_state": "f16"}, expect="chunked")


def test_f32_outputs_of_narrow_inputs_are_accurate(target):
    check("gdn2", inputs_for("gdn2"), target, dtypes={"out": "f32"}, tolerance=1e-4)


def test_tf32_is_opt_in(gpu):
    inputs = inputs_for("gdn2", "f32")
    rounded = run("gdn2", inputs, gpu, tf32=True)
    assert_close(rounded, reference("gdn2", inputs), 2e-3)
    assert not np.array_equal(rounded["out"], run("gdn2", inputs, gpu)["out"])


@pytest.mark.parametrize("layout", ["wide", "odd", "even", "shifted", "transposed", "reversed"])
@pytest.mark.parametrize(("spec", "dtype"), [("ssd", "bf16"), ("gdn2", "bf16"), ("gdn2", "f32")])
def test_strided_views(target, spec, dtype, layout):
    check(spec, inputs_for(spec, dtype), target, layout=layout, expect="chunked")


@pytest.mark.core
def test_broadcast_views(target):
    inputs = inputs_for("gdn2")
    for name, index in (("k", np.s_[:1]), ("g", np.s_[:, :1]), ("w", np.s_[..., :1])):
        inputs[name] = np.broadcast_to(inputs[name][index], inputs[name].shape)
    check("gdn2", inputs, target, layout="as_given", expect="chunked")


@pytest.mark.core
@pytest.mark.parametrize("form", ["chunked", "serial"])
@pytest.mark.parametrize("spec", MAIN)
def test_packed_sequences_equal_separate_runs(target, spec, form):
    for lengths, index in (([0, 5, 0, 65, 0], "i32"), ([0, 0], "i32"), ([3, 1, 70, 32], "i64")):
        inputs = inputs_for(spec, lengths=lengths, dtypes={"cu_seqlens": index})
        got = run(spec, inputs, target, form=form)
        starts = inputs.pop("cu_seqlens")
        for i, (start, end) in enumerate(zip(starts, starts[1:], strict=False)):
            alone = {n: x[:, start:end] if x.ndim > 2 else x for n, x in inputs.items()}
            want = reference(spec, alone | {"state": inputs["state"][i : i + 1]})
            part = {"out": got["out"][:, start:end], "final_state": got["final_state"][i : i + 1]}
            assert_close(part, want, 1e-2 if end > start else 0)


@pytest.mark.parametrize("spec", MAIN)
def test_sequences_do_not_leak(target, spec):
    inputs = inputs_for(spec, lengths=[3, 1, 70])
    clean = run(spec, inputs, target)
    for array in inputs.values():
        if array.ndim > 2 and array.shape[0] == 1:
            array[:, 3:4] = np.nan
    dirty = run(spec, inputs, target)
    others = np.r_[0:3, 4:74]
    assert np.array_equal(dirty["out"][:, others], clean["out"][:, others])
    assert np.array_equal(dirty["final_state"][::2], clean["final_state"][::2])


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("spec", ["gated_delta_rule", "gdn2"])
def test_any_decay(target, spec, dtype):
    inputs = inputs_for(spec, dtype)
    usual = inputs["g"]
    token = np.arange(103).reshape(-1, *[1] * (usual.ndim - 2))
    for g in (0, -20, -1000 * (token % 2), np.where(token % 37 == 20, -np.inf, usual), 0.01):
        inputs["g"] = np.broadcast_to(g, usual.shape).astype(usual.dtype)
        check(spec, inputs, target, expect="chunked")


@pytest.mark.parametrize("beta", [0.95, 1.9])
def test_repeated_key_in_f32(target, beta):
    inputs = inputs_for("gated_delta_rule", "f32", T=256)
    inputs["k"][:], inputs["g"][:], inputs["beta"][:] = inputs["k"][:, :1], 0, beta
    check("gated_delta_rule", inputs, target, expect="chunked")


@pytest.mark.parametrize("spec", ["gla", "gated_delta_rule"])
def test_f32_does_not_drift(target, spec):
    inputs = inputs_for(spec, "f32", 32, 16, B=1, T=16384)
    inputs["g"][:] = 0
    check(spec, inputs, target, expect="chunked")


@pytest.mark.parametrize("spec", ["gated_delta_rule", "gdn2"])
def test_state_beyond_the_range_of_f16(target, spec):
    inputs = inputs_for(spec, "f16")
    inputs["state"][:, :, 3, 5] = 65536 * 4
    check(spec, inputs, target, expect="chunked")


@pytest.mark.core
@pytest.mark.parametrize("form", ["chunked", "serial"])
def test_pieces_with_the_state_in_place(target, form):
    inputs = inputs_for("gdn2", "f32", T=15, without=["a_log", "dt_bias"])
    want = reference("gdn2", inputs)
    state, out = inputs.pop("state"), np.zeros_like(inputs["v"])
    for piece in (np.s_[:, :10], np.s_[:, 10:14], np.s_[:, 14:]):
        arrays = {name: array[piece] for name, array in (inputs | {"out": out}).items()}
        arrays |= {"state": state, "final_state": state}
        launch(load_spec("gdn2"), make_config(target=target, form=form), arrays, target)
    assert_close({"out": out, "final_state": state}, want, 1e-4)


@pytest.mark.core
@pytest.mark.parametrize("spec", ["gated_delta_rule", "gdn2"])
def test_each_variant(gpu, spec):
    plans = [check(spec, inputs_for(spec, "bf16", 128, 128, B=1, H=h), gpu) for h in (2, 256)]
    assert {plan["variant"] for plan in plans} == {0, 1}


def test_more_blocks_than_a_grid_axis_of_16_bits(target):
    inputs = make_inputs("gated_delta_rule", "bf16", lengths=[3] * 2050, H=32, K=8, V=8)
    check("gated_delta_rule", inputs, target, expect="chunked")


@pytest.mark.parametrize("kilobytes", [32, 48, 99])
def test_small_shared_memory(gpu, kilobytes):
    inputs = inputs_for("gated_delta_rule", "bf16", 128, 128)
    plan = check("gated_delta_rule", inputs, gpu, shared_memory=kilobytes << 10, expect="chunked")
    assert all(v["shared_bytes"] <= kilobytes << 10 for v in plan["steps"][0]["variants"])


@pytest.mark.hardware
@pytest.mark.parametrize("form", ["chunked", "serial"])
def test_offsets_beyond_32_bits(target, form):
    """On the CPU, only the pages under the views are ever touched."""
    if target.startswith("vulkan"):
        pytest.skip("a Vulkan buffer has at most 4 GiB on most devices")
    inputs = inputs_for("gated_delta_rule", "bf16", B=1, T=66)
    memory = np.zeros((66, 1 << 25), DTYPES["bf16"])
    values, out = (memory[:, i : i + 64].reshape(1, 66, 2, 32) for i in (0, 64))
    values[...] = inputs["v"]
    config = make_config(target=target, form=form)
    launch(load_spec("gated_delta_rule"), config, inputs | {"v": values, "out": out}, target)
    assert_close({"out": out}, reference("gated_delta_rule", inputs), 1e-2)


def test_wy_by_hand_matches_gdn2(target):
    inputs = inputs_for("gdn2", "f32", without=["a_log", "dt_bias"])
    by_hand = run("examples/wy_by_hand.mlir", inputs, target, form="chunked")
    assert_close(by_hand, reference("gdn2", inputs), 1e-5)
