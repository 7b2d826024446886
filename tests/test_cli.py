import json
import re

import numpy as np
import pytest
from harness import assert_close, make_inputs, reference, run
from library import device_target
from safetensors.numpy import load_file, save_file

SMALL = ["--set", "H=2", "--set", "K=16", "--set", "V=16"]


@pytest.fixture
def inputs():
    return make_inputs("gdn2", "f16", B=2, T=20, H=2, K=16, V=8)


@pytest.fixture
def run_files(recurc, tmp_path):
    """Runs gdn2 over an existing output file, which a failure must leave as it was."""

    def run(inputs, *flags, status=0):
        source, result = tmp_path / "in $(x).safetensors", tmp_path / "out.safetensors"
        source.write_bytes(inputs) if isinstance(inputs, bytes) else save_file(inputs, source)
        result.write_text("earlier")
        done = recurc("run", "gdn2", "--in", source, "--out", result, *flags, status=status)
        if status == 0:
            return load_file(result)
        assert result.read_text() == "earlier"
        return done.stderr

    return run


def test_run(run_files, inputs):
    got = run_files(inputs, "--set", "scale=0.5")
    assert {name: array.dtype for name, array in got.items()} == {"out": "f2", "final_state": "f4"}
    assert_close(got, reference("gdn2", inputs, {"scale": 0.5}), 1e-2)


def test_run_writes_gradients_when_given_one(run_files, inputs):
    inputs["grad_out"] = inputs["v"].copy()
    got = run_files(inputs)
    want = run("gdn2", inputs, backward=True, form="serial", f64=True)
    assert got.keys() == want.keys() | {"out", "final_state"}
    assert_close({name: got[name] for name in want}, want, 2e-2)
    inputs["grad_out"] = inputs["v"][:1]
    assert "in 'grad_out'" in run_files(inputs, status=1)


def test_check_bench_and_explain_take_the_backward_pass(recurc):
    flags = ["gla", *SMALL, "--set", "T=40", "--backward", "--without", "final_state,grad_k"]
    checked = recurc("check", *flags).stdout
    assert "grad_g" in checked and "grad_k" not in checked
    [result] = json.loads(recurc("bench", *flags, "--json").stdout)
    assert result["backward_milliseconds"] > 0 and result["errors"]["grad_q"] < 2e-2
    assert "the gradients within each chunk" in recurc("explain", *flags).stdout


def test_run_in_f64(run_files, inputs):
    wide = {name: array.astype(np.float64) for name, array in inputs.items()}
    assert_close(run_files(wide), reference("gdn2", inputs), 1e-13)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("k"), "missing the input 'k', of shape [B, T, H/Hk, K]"),
        (lambda x: x.update(stat=x.pop("state")), "unknown tensor 'stat' (did you mean 'state'?)"),
        (lambda x: x.update(k=x["k"][..., :7].copy()), "K is 7 in 'k'"),
        (lambda x: x.update(v=x["v"][0]), "'v' has the shape [20, 2, 8]; expected [B, T, H, V]"),
        (lambda x: x.update(q=x["q"].astype(np.int32)), "'q' is i32; expected f32, bf16 or f16"),
        (lambda x: x.update(q=x["q"].astype(np.int8)), "cannot read 'q'"),
        (lambda x: x.update(q=np.zeros((2, 20, 3, 16), "f4")), "expected a divisor of H = 2"),
        (lambda x: x.update(cu_seqlens=np.array([0, 5, 20])), "the batch must be 1"),
        (lambda x: x.update(out=x["v"].copy()), "'out' is an output"),
    ],
)
def test_bad_tensors(run_files, inputs, change, message):
    change(inputs)
    assert message in run_files(inputs, status=1)


@pytest.mark.parametrize("offsets", [[0, 6, 5], [0, 2, 9], [-1, 2, 5]])
def test_bad_sequence_offsets(run_files, offsets):
    inputs = make_inputs("gdn2", lengths=[2, 3], H=1, K=4, V=4) | {"cu_seqlens": np.array(offsets)}
    assert "offsets must not decrease" in run_files(inputs, status=1)


@pytest.mark.parametrize("contents", [b"", b"\xff" * 20, b"\x02\0\0\0\0\0\0\0[]"])
def test_bad_tensor_files(run_files, contents):
    assert "is not a safetensors file" in run_files(contents, status=1)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--set scal=1", 1, "unknown size or option 'scal' (did you mean 'scale'?)"),
        ("--set scale=true", 1, "'scale' takes a number"),
        ("--set scale=big", 1, "expected true, false or a number"),
        ("--set K=32", 1, "K is 16 in 'q'"),
        ("--set K", 2, "expected NAME=VALUE"),
        ("--chunk 24", 2, "--chunk"),
        ("--form serial --chunk 16", 1, "the serial form has no chunks"),
        ("--dtype bf16", 1, "inputs keep the types"),
    ],
)
def test_bad_settings(run_files, inputs, flags, status, message):
    assert message in run_files(inputs, *flags.split(), status=status)


def test_a_missing_gpu_is_an_error(recurc):
    if device_target("cuda"):
        pytest.skip("needs a machine without a GPU")
    assert "CUDA" in recurc("check", "gla", "--backend", "cuda", status=1).stderr


def test_a_bad_spec_is_reported_at_its_place(recurc, tmp_path):
    spec, out = tmp_path / "bad.mlir", tmp_path / "out"
    spec.write_text('rec.func @f heads(H = 1) features(K = 2) {\n  %x = rec.input "x" [B, Q]\n}\n')
    out.write_text("earlier")
    error = recurc("compile", spec, "--target", "cpu", "-o", out, status=1).stderr
    assert error.startswith(f"{spec}:2:8: error: unknown axis 'Q'")
    assert out.read_text() == "earlier"


def test_compile_needs_feature_sizes_and_a_known_target(recurc):
    flags = ["compile", "gdn2", "-o", "-", "--set", "K=16"]
    assert "specialized on V" in recurc(*flags, "--target", "sm_80", status=1).stderr
    assert "sm_90a" in recurc(*flags, "--set", "V=8", "--target", "sm_75", status=1).stderr


def test_a_form_that_cannot_be_had_is_an_error(recurc):
    spec = "examples/tanh_memory.mlir"
    assert f"{spec}:15:13: remark: runs serially" in recurc("check", spec).stderr
    assert f"{spec}:15:13: error" in recurc("check", spec, "--form", "chunked", status=1).stderr
    assert "'math.tanh' is not linear" in recurc("explain", spec).stdout


def test_check_fails_on_a_wrong_result(recurc):
    flags = ["--dtype", "f16", "--set", "scale=1e9"]
    assert "FAILED" in recurc("check", "gla", *SMALL, *flags, status=1).stdout


def test_explain_needs_no_device(recurc):
    text = recurc("explain", "gdn2", "--target", "sm_90a", "--dtype", "bf16").stdout
    assert "chunk.inverse" in text and "wgmma" in text and "bytes of shared memory" in text


def test_list_and_version(recurc):
    assert {"causal_conv1d", "ssd", "gated_delta_rule", "gdn2"} <= set(
        recurc("list").stdout.split()
    )
    assert recurc("--version").stdout.startswith("recurc 0.")
    assert recurc("devices").stdout.startswith("cpu 0")


def test_bench(recurc):
    [result] = json.loads(
        recurc("bench", "gdn2", "--case=gdn2", *SMALL, "--set", "T=64", "--json").stdout
    )
    assert result["form"] == "chunked" and 0 < result["error"] < 1e-2
    assert result["milliseconds"] > 0 and result["floor_share"] > 0


def test_case_files_and_the_cache(recurc, tmp_path):
    def cache(*arguments):
        return recurc("cache", *arguments, RECURC_CACHE_DIR=str(tmp_path)).stdout

    (tmp_path / "mine.txt").write_text("kept")
    assert cache("warm", "tests/data/cases_v1.json").count("compiled") == 2
    assert cache("warm", "tests/data/cases_v1.json", "--set", "H=6").count("already cached") == 2
    assert len(json.loads(cache("list", "--json"))["entries"]) == 2
    cache("clear")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
    assert "packed" in recurc("bench", "tests/data/cases_v1.json", "--case", "packed").stdout


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "must be an object"),
        ('{"version": 2}', "needs a later recurc"),
        ('{"version": 1, "spec": "gla", "cases": []}', 'one or more "cases"'),
        ('{"version": 1, "spec": "gla", "cases": [{"sets": {}}]}', "case 1 has the unknown key"),
        ('{"version": 1, "spec": "gla", "cases": [{"lengths": [-1]}]}', "a list of token counts"),
        ('{"version": 1, "spec": "gla", "cases": [{"dtype": "f8"}]}', "unknown dtype 'f8'"),
    ],
)
def test_bad_case_files(recurc, tmp_path, contents, message):
    (tmp_path / "cases.json").write_text(contents)
    assert message in recurc("cache", "warm", tmp_path / "cases.json", status=1).stderr


def test_tune_stores_what_later_calls_take(recurc, tmp_path):
    flags = ["gla", "--backend=cpu", "--set=T=200", "--set=H=2", "--set=K=16", "--set=V=16"]
    report = recurc("tune", *flags, "--backward", RECURC_CACHE_DIR=str(tmp_path)).stdout
    assert report.count("by default") == 2 and "differ" not in report
    chunk = int(re.findall(r"stored chunk (\d+)", report)[0])
    timed = recurc("bench", *flags, "--json", RECURC_CACHE_DIR=str(tmp_path)).stdout
    assert json.loads(timed)[0]["chunk"] == (chunk or 16)
    assert "drop --form" in recurc("tune", *flags, "--chunk", 32, status=1).stderr
