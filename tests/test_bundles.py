"""Kernels that are compiled ahead of time, and the library that runs only those."""

import ctypes
import hashlib
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import assert_close, make_inputs, reference, run
from library import BUILD, ROOT, RecurcError, load_spec, query, resolve
from test_ptx import BENCHMARKS

SIZES = {"K": 16, "V": 16}
ABSENT = ["a_log", "dt_bias"]
FLAGS = ["--set", "K=16", "--set", "V=16", "--without", ",".join(ABSENT), "--emit", "bundle"]


def inputs_of(dtype="f32", **sizes):
    return make_inputs("gdn2", dtype, without=ABSENT, **SIZES | {"B": 2, "T": 37, "H": 2} | sizes)


@pytest.fixture
def bundle(recurc, tmp_path):
    def make(*flags):
        recurc("compile", "gdn2", *FLAGS, *flags, "-o", tmp_path / "gdn2.bundle")
        return str(tmp_path / "gdn2.bundle")

    return make


def test_a_bundle_serves_both_passes_at_any_length(bundle, target):
    name = resolve(target)[1] or "vulkan"
    path = bundle("--target", "sm_120", "--target", name, "--backward")
    for sizes in ({}, {"B": 1, "T": 3, "H": 5}):
        inputs, plan = inputs_of(**sizes), {}
        want = reference("gdn2", inputs)
        assert_close(run(path, inputs, target, plan=plan), want, 1e-4)
        assert plan["origin"] == "bundle"
    inputs |= {f"grad_{name}": x.astype(np.float32) for name, x in want.items()}
    want = run("gdn2", inputs, form="serial", f64=True, backward=True)
    assert_close(run(path, inputs, target, backward=True), want, 1e-3)


def test_a_call_that_no_kernel_suits_gets_each_reason(bundle):
    path = bundle("--target", "sm_80", "--target", "vulkan", "--target", "cpu")
    for inputs, settings, reason in [
        (inputs_of("bf16"), {}, "bf16"),
        (inputs_of(K=32), {}, "32"),
        (inputs_of(), {"options": {"scale": 2}}, "scale=its default"),
        (inputs_of(), {"layout": "transposed"}, "stride|contiguous"),
    ]:
        with pytest.raises(
            RecurcError, match=f"sm_80: it cannot run on .*\n  vulkan: .*\n  cpu: .*({reason})"
        ):
            run(path, inputs, **settings)


def test_a_damaged_or_newer_bundle_is_refused(bundle, tmp_path):
    bundle("--target", "cpu")
    whole, path = (tmp_path / "gdn2.bundle").read_bytes(), tmp_path / "changed.bundle"
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for changed, message in [
        *[(x, "is damaged; copy") for x in (flipped, whole[:middle], whole[:15], whole + b"\0")],
        (whole.replace(b"bundle 2", b"bundle 3", 1), "has version 3.*update recurc"),
    ]:
        path.write_bytes(changed)
        with pytest.raises(RecurcError, match=message):
            load_spec(str(path))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"axis":"K"', b'"axis":"Q"', "is damaged"),
        (b'\\"size\\":\\"H\\"', b'\\"size\\":\\"Q\\"', "is damaged"),
        (b"recurc_", b"recurc\xff", "is damaged"),
    ],
)
def test_a_bundle_at_odds_with_itself_is_refused(bundle, tmp_path, old, new, message):
    """Its digest is right, so only the reader's own checks can tell."""
    bundle("--target", "cpu")
    path = tmp_path / "gdn2.bundle"
    line, rest = path.read_bytes().split(b"\n", 1)
    body = rest[64:].replace(old, new, 1)
    path.write_bytes(line + b"\n" + hashlib.sha256(body).hexdigest().encode() + body)
    with pytest.raises(RecurcError, match=message):
        run(str(path), inputs_of("f32"))


@pytest.mark.core
def test_a_stored_bundle_of_version_1_still_runs(target):
    if target not in ("cpu", "sm_80", "vulkan_portable", "vulkan"):
        pytest.skip("the stored bundle has no kernel for this target")
    inputs = make_inputs("gla", B=2, T=37, H=2, **SIZES)
    got = run("tests/data/gla_v1.bundle", inputs, target)
    assert_close(got, reference("gla", inputs), 1e-4)


@pytest.mark.simulator
@pytest.mark.parametrize("lengths", [[1], [37, 37], [0, 16, 133]], ids=str)
def test_the_simulator_runs_every_cuda_kernel_of_version_1(lengths):
    """It takes no device fixture, so a simulator that fails to load is an error, not a skip."""
    paths = sorted((ROOT / "tests" / "data").glob("*_v1.bundle"))
    assert paths
    for path in paths:
        version, rest = path.read_bytes().split(b"\n", 1)
        header = json.loads(rest[64:].split(b"\n", 1)[0])
        kernels = [x for x in header["kernels"] if x["options"]["target"].startswith("sm_")]
        assert version == b"recurc bundle 1" and kernels
        for kernel in kernels:
            name, signature = header["interface"]["name"], kernel["signature"]
            assert not kernel["options"]["backward"], "this test runs only forward passes"
            if "cu_seqlens" in signature["indices"]:
                sizes = {"lengths": lengths}
            else:
                sizes = {"B": len(lengths), "T": max(lengths)}
            inputs = make_inputs(name, H=3, **sizes, **signature["features"])
            target, plan = kernel["options"]["target"], {}
            got = run(str(path), inputs, target, plan=plan)
            assert (plan["origin"], plan["target"]) == ("bundle", target)
            assert set(got) == {x["name"] for x in header["interface"]["outputs"]}
            assert_close(got, reference(name, inputs), 1e-4)


@pytest.mark.core
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("layout", ["plain", "wide"])
def test_stored_bundles_give_zeros_outside_their_sequences(target, version, layout):
    if target not in ("cpu", "sm_80") and (version == 1 or target != "vulkan_portable"):
        pytest.skip("the stored bundle has no such kernel for this target")
    inputs = make_inputs("gla", lengths=[20, 17], H=2, **SIZES)
    inputs["cu_seqlens"][:] = [3, 20, 30]
    got = run(f"tests/data/gla_packed_v{version}.bundle", inputs, target, layout=layout)
    assert_close(got, reference("gla", inputs), 1e-4)
    assert (got["out"][:, :3] == 0).all() and (got["out"][:, 30:] == 0).all()


@pytest.mark.core
@pytest.mark.parametrize("gpu", ["sm_80"], indirect=True)
def test_a_bundle_fits_later_chips_with_less_shared_memory(recurc, tmp_path, gpu):
    path, small = tmp_path / "gdn2.bundle", 99 * 1024
    flags = ["--set=K=128", "--set=V=128", "--dtype=bf16", "--without", ",".join(ABSENT)]
    recurc("compile", "gdn2", *flags, "--target=sm_80", "--emit=bundle", "-o", path)
    inputs = inputs_of("bf16", B=1, H=1, K=128, V=128)
    for cap, fits in ((0, False), (small, True)):
        plan = {}
        got = run(str(path), inputs, gpu, plan=plan, shared_memory=cap)
        assert_close(got, reference("gdn2", inputs), 1e-2)
        needed = max(x["shared_bytes"] for x in plan["steps"][0]["variants"])
        assert plan["form"] == "chunked" and (needed <= small) == fits


@pytest.mark.hardware
@pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
def test_the_assemblers_notices_stay_out_of_the_terminal(bundle, gpu, capfd):
    """ptxas puts a missing wgmma.fence back, and says so."""
    path = Path(bundle("--target", gpu, "--dtype=bf16"))
    line, rest = path.read_bytes().split(b"\n", 1)
    body, count = re.subn(rb"wgmma\.fence[^;]*;", lambda x: b" " * len(x[0]), rest[64:])
    path.write_bytes(line + b"\n" + hashlib.sha256(body).hexdigest().encode() + body)
    inputs = inputs_of("bf16")
    assert_close(run(str(path), inputs, gpu), reference("gdn2", inputs), 1e-2)
    ctypes.CDLL(None).fflush(None)
    assert count > 0 and "ptxas" not in "".join(capfd.readouterr())


def test_a_case_file_gives_a_kernel_for_each_case(recurc, tmp_path):
    cases = [{"set": SIZES, "without": ABSENT, "dtype": dtype} for dtype in ("f32", "bf16")]
    (tmp_path / "cases.json").write_text(json.dumps({"version": 1, "spec": "gdn2", "cases": cases}))
    path = tmp_path / "both.bundle"
    recurc("compile", tmp_path / "cases.json", "--target", "cpu", "--emit", "bundle", "-o", path)
    for inputs in map(inputs_of, ("f32", "bf16")):
        assert_close(run(str(path), inputs), reference("gdn2", inputs), 1e-2)


def test_a_c_program_runs_a_bundle_through_the_installed_package(recurc, tmp_path):
    if not (BUILD / "cmake_install.cmake").exists():
        pytest.skip("needs a build folder")
    prefix, app, example = tmp_path / "prefix", tmp_path / "app", ROOT / "examples" / "bundle"
    path = tmp_path / "conv.bundle"
    targets = ["--target", "sm_80", "--target", "cpu"]
    for command in [
        ["cmake", "--install", BUILD, "--prefix", prefix],
        ["cmake", "-GNinja", "-S", example, "-B", app, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["cmake", "--build", app],
        [prefix / "bin/recurc", "compile", example / "cases.json", *targets, "--emit=bundle"]
        + ["-o", path],
    ]:
        subprocess.run(command, check=True)
    (prefix / "lib" / "librecurc.so").unlink()
    assert (prefix / "lib" / "librecurc-runtime.so").stat().st_size < 2_000_000
    assert subprocess.check_output([app / "run_bundle", path], text=True).endswith("= 390\n")
    refused = subprocess.run(
        [app / "run_bundle", ROOT / "specs" / "gla.mlir"], capture_output=True, text=True
    )
    assert refused.returncode == 1 and "only runs bundles" in refused.stderr


@pytest.mark.parametrize("name", ["causal_conv1d", "selective_scan", "mamba3_siso"])
def test_other_kinds_of_interface_load(recurc, tmp_path, name):
    path = tmp_path / "other.bundle"
    recurc("compile", *BENCHMARKS[name], "--target=sm_80", "--emit=bundle", "-o", path)
    assert query("spec_interface", load_spec(str(path)))["name"] == name
