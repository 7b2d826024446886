"""Inputs of the kinds that have broken other kernels, for each built-in and on every backend."""

import subprocess
import sys

import numpy as np
import pytest
from harness import assert_close, check, guarded, make_inputs, reference, run, skip_past_limit
from library import (
    ROOT,
    Device,
    RecurcError,
    create,
    describe,
    launch,
    load_spec,
    make_config,
    query,
    resolve,
)
from test_gradients import OPERATORS, check_gradients, exact_gradients, problem, with_gradients
from test_serving import BUILTINS, assert_slots, inputs_of, make_pools, run_on_pools, tokens_of

SCANS = BUILTINS[1:]


def forward_of(tensors):
    return {name: x for name, x in tensors.items() if not name.startswith("grad_")}


def check_both(spec, tensors, options, target, dtype, **settings):
    check(spec, forward_of(tensors), target, options=options, **settings)
    check_gradients(spec, tensors, options, target, dtype, **settings)


@pytest.mark.parametrize("name", SCANS)
def test_strong_decay(target, name):
    spec, tensors, options = problem(name, "bf16", T=103)
    key = {"mamba1": "a", "ssd": "a", "mamba3": "log_decay"}.get(name, "g")
    usual = tensors[key]
    place = np.arange(usual.size).reshape(usual.shape) if key == "a" else np.indices(usual.shape)[1]
    decays = [0, -20, -1000 * (place % 2)]
    # A rate of minus infinity would have a gradient of 0 times infinity in its step.
    decays += [np.where(place % 37 == 20, -np.inf, usual)] * (key != "a")
    options = options | {"gate_activation": False} if name == "kda" else options
    for decay in decays:
        tensors[key] = np.broadcast_to(decay, usual.shape).astype(usual.dtype)
        check_both(spec, tensors, options, target, "bf16")


@pytest.mark.parametrize("name", BUILTINS)
def test_ragged_tails_and_empty_sequences(target, name):
    for tokens in (0, 1, 63, 65, 103, 255, 257, 300):
        check_both(*problem(name, "bf16", T=tokens), target, "bf16")
    for lengths in ([0, 5, 0, 65, 0], [0, 0]):
        spec, tensors, options = problem(name, "bf16", lengths=lengths)
        check_both(spec, tensors, options, target, "bf16")
        got = run(spec, forward_of(tensors), target, options=options)
        for final in got.keys() - {"out"}:
            assert np.array_equal(got[final][0], tensors[final.removeprefix("final_")][0])


@pytest.mark.parametrize("name", BUILTINS)
def test_a_sequence_leaks_into_no_other(target, name):
    spec, tensors, options = problem(name, "bf16", lengths=[3, 1, 70])

    def others():
        results = run(spec, forward_of(tensors), target, options=options)
        results |= run(spec, tensors, target, options=options, backward=True)
        return {
            name: x[1:] if "state" in name else x[:, 3:]
            for name, x in results.items()
            if "state" in name or x.shape[:2] == (1, 74)
        }

    clean = others()
    for factor in (1000, np.nan):
        for name, x in tensors.items():
            first = (
                np.s_[:1] if "state" in name else np.s_[:, :3] if x.shape[:2] == (1, 74) else None
            )
            if first is not None:
                x[first] = x[first].astype(np.float32) * factor
        assert_close(others(), clean, 0)


@pytest.mark.parametrize("name", BUILTINS)
def test_wrong_offsets_stay_in_bounds(target, name):
    spec, tensors, options = problem(name, "bf16", lengths=[30, 1, 39])
    for offsets in (
        [0, 50, 20, 70],
        [0, 30, 71, 2**31 - 1],
        [-(2**31), -1, 5, 70],
        [70, 50, 20, 0],
    ):
        tensors["cu_seqlens"][:] = offsets
        for given, is_backward in ((forward_of(tensors), False), (tensors, True)):
            config = make_config(options, target=target, backward=is_backward)
            like = given["x" if "x" in given else "v"]
            wanted = f"grad_{'x' if 'x' in given else 'v'}" if is_backward else "out"
            out = guarded(like.shape, like.dtype, "plain")
            # Sequences that overlap write the same tokens, which the simulator reports first.
            with pytest.raises(RecurcError, match="must not decrease|race: "):
                launch(load_spec(spec), config, given | {wanted: out}, target)
            out[...] = np.nan
            assert np.isnan(out.base.astype(np.float32)).all()


@pytest.mark.parametrize("name", BUILTINS)
@pytest.mark.parametrize("layout", ["even", "shifted"])
def test_slices_of_wider_rows(target, name, layout):
    check_both(*problem(name, "bf16", T=70), target, "bf16", layout=layout)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("conv", {"D": 1}),
        ("conv", {"D": 1028}),
        ("mamba1", {"D": 7, "G": 1}),
        ("mamba1", {"D": 1028, "G": 1}),
        *[("ssd", {"P": size, "N": 256, "H": 2}) for size in (16, 48, 80)],
        ("mamba3", {"P": 80, "N": 256, "R": 32}),
        ("gdn", {"K": 96, "V": 192, "H": 6}),
        ("kda", {"K": 100, "V": 100, "H": 3, "Hq": 1, "Hk": 1}),
        ("gdn2", {"K": 96, "V": 192, "H": 2}),
        ("gla", {"K": 256, "V": 512, "H": 1}),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(map(str, x.values())),
)
def test_odd_sizes(target, name, sizes):
    # The portable target has 128 threads, so each holds 1,024 elements of the largest state.
    is_crowded = target == "vulkan_portable" and sizes.get("V") == 512
    with skip_past_limit(is_crowded, "hold too many values"):
        check_both(*problem(name, "bf16", B=1, T=70, **sizes), target, "bf16")


@pytest.mark.parametrize("name", ["ssd", "gdn", "gdn2"])
def test_f16_keeps_a_large_state_and_a_small_gradient(target, name):
    spec, tensors, options = problem(name, "f16", T=70)
    tensors["state"][:, :, 3, 5] = 65536
    tensors["grad_final_state"][:], tensors["grad_out"][:] = 2.0**-25, 0
    if name == "ssd":
        tensors["c"] /= 16
    check(spec, forward_of(tensors), target, options=options)
    got = run(spec, tensors, target, options=options, backward=True)
    assert_close({"grad_state": got["grad_state"]}, exact_gradients(spec, tensors, options), 2e-2)


@pytest.mark.parametrize("name", ["gdn", "gdn2"])
@pytest.mark.parametrize("beta", [0.95, 1.9])
def test_nearly_parallel_keys_without_decay(target, name, beta):
    for dtype, tolerance in (("f32", 1e-4), ("bf16", 1e-2)):
        spec, inputs, options = inputs_of(name, dtype, B=1, T=1024, K=64, V=32)
        keys = inputs["k"][:, :1].astype(np.float32) + 0.05 * inputs["k"].astype(np.float32)
        inputs["k"][:], inputs["g"][:] = keys / np.linalg.norm(keys, axis=-1, keepdims=True), 0
        inputs["beta" if name == "gdn" else "b"][:] = beta
        check(spec, inputs, target, options=options, tolerance=tolerance)


@pytest.mark.parametrize("name", ["mamba1", "ssd", "mamba3", "gdn2"])
def test_sixteen_thousand_tokens_without_decay(target, name):
    sizes = {"D": 4} if name == "mamba1" else {"H": 2}
    for dtype in ("f32", "bf16"):
        spec, inputs, options = inputs_of(name, dtype, B=1, T=16384, **sizes)
        inputs[{"mamba3": "log_decay", "gdn2": "g"}.get(name, "a")][:] = 0
        check(spec, inputs, target, options=options)


@pytest.mark.parametrize("kilobytes", [32, 48, 64, 99])
@pytest.mark.parametrize("name", BUILTINS)
def test_small_shared_memory(gpu, name, kilobytes):
    sizes = {"conv": {}, "mamba1": {}, "ssd": {"P": 64, "N": 128}, "mamba3": {"P": 64, "N": 128}}
    spec, tensors, options = problem(
        name, "bf16", B=1, T=70, **sizes.get(name, {"K": 128, "V": 128})
    )
    limit = kilobytes << 10
    for plan in (
        check(spec, forward_of(tensors), gpu, options=options, shared_memory=limit),
        check_gradients(spec, tensors, options, gpu, "bf16", shared_memory=limit),
    ):
        assert all(x["shared_bytes"] <= limit for step in plan["steps"] for x in step["variants"])
        assert plan["form"] == "chunked" or name == "conv" or plan["remarks"]


@pytest.mark.parametrize("name", BUILTINS)
def test_twenty_backward_runs_give_the_same_bits(target, name):
    spec, tensors, options = problem(name, "bf16", T=70)
    first, *others = (run(spec, tensors, target, options=options, backward=True) for _ in range(20))
    for other in others:
        assert_close(other, first, 0)


def test_fresh_processes_give_the_same_bits(target, tmp_path, monkeypatch):
    script = f"""
import hashlib
from test_gradients import problem, run
for name in ("mamba1", "mamba3", "gdn2"):
    spec, tensors, options = problem(name, "bf16", T=70)
    found = run(spec, tensors, {target!r}, options=options, backward=True)
    print(hashlib.sha256(b"".join(x.tobytes() for x in found.values())).hexdigest())"""
    printed = set()
    for cache in "ab":
        monkeypatch.setenv("RECURC_CACHE_DIR", str(tmp_path / cache))
        printed.add(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "tests"))
    assert len(printed) == 1 and len(printed.pop().split()) == 3


@pytest.mark.parametrize("name", [*BUILTINS, "conv_first", "mamba1_first"])
def test_fifty_lengths_take_a_handful_of_kernels(target, name):
    spec, _, sizes, options = OPERATORS[name]
    loaded, origins = load_spec(spec), []
    for i, tokens in enumerate(np.geomspace(1000, 60000, 50).astype(int)):
        config = make_config(sizes | options | {"B": 1 + i % 5, "T": tokens}, {"": "bf16"})
        arrays = {
            x["name"]: np.empty(x["shape"], "f2" if x["dtype"] == "bf16" else "f4")
            for x in query("example", loaded, config)
        }
        tensors = describe(arrays, Device(resolve(target)[0], 0), lambda _: 0)
        kernel = create("prepare", loaded, make_config(options, target=target), *tensors)
        origins.append(query("kernel_plan", kernel)["origin"])
    assert len(origins) - origins.count("memory") <= (8 if name.endswith("first") else 2)


@pytest.mark.parametrize("name", BUILTINS)
def test_padding_slots(target, name):
    spec, inputs, options = inputs_of(name, B=3, T=9)
    for slots, pad, live in (([3, 0, 0], 0, [0]), ([0, -1, 2], -1, [0, 2]), ([-1, -1, -1], -1, [])):
        used = [slots[row] for row in live]
        pools = make_pools(tokens_of(inputs, slice(None), live), used)
        run_on_pools(spec, inputs, pools, target, options, {"state_slots": slots}, pad_slot=pad)
        assert all((np.delete(pool, used, 0) == 7).all() for pool in pools.values())
        if live:
            assert_slots(
                pools, used, reference(spec, tokens_of(inputs, slice(None), live), options)
            )


@pytest.mark.simulator
def test_a_device_that_is_not_the_first(recurc):
    flags = ["--set", "H=2", "--set", "T=70", "--dtype", "bf16", "--backward", "--device", "1"]
    assert "Simulated" in recurc("check", "gla", *flags).stdout


@pytest.mark.core
@pytest.mark.parametrize("size", [3, 16, 24])
def test_segments_of_few_keys(target, size):
    spec, inputs, options = inputs_of("gdn", B=1, T=200, H=2, K=size, V=16)
    check_both(spec, with_gradients(spec, inputs, options), options, target, "f32", segments=3)


@pytest.mark.core
@pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("sizes", [{"B": 1, "T": 150}, {"lengths": [37, 0, 70]}])
def test_tma_also_feeds_warp_instructions(gpu, sizes):
    """A Hopper GPU runs the code for sm_90, which has TMA but no wgmma."""
    inputs = make_inputs("gdn2", "bf16", H=2, K=64, V=64, **sizes)
    plan = check("gdn2", inputs, "sm_90")
    notes = " ".join(plan["steps"][0]["variants"][plan["variant"]]["notes"])
    assert "by mma.sync" in notes and "by TMA" in notes
    check_gradients("gdn2", with_gradients("gdn2", inputs), (), "sm_90", "bf16")
