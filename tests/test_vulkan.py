"""What only the Vulkan backend has. The other files run every operator on it."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from harness import check, make_inputs
from library import BUILD
from test_gradients import check_gradients, problem
from test_ptx import BENCHMARKS

VALIDATOR = shutil.which("spirv-val", path=BUILD / "spirv" / "bin") or shutil.which("spirv-val")
MATRICES = "vulkan:lanes=32,shared=49152,f16=1,bf16=1"
IN_ORDER = 0o76543210
TARGETS = {
    "portable": "vulkan",
    "wide": "vulkan:lanes=64,threads=1024,shared=65536",
    "matrices": MATRICES,
    "known_matrices": f"{MATRICES},left={IN_ORDER},right={IN_ORDER},result={IN_ORDER}",
}


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("name", BENCHMARKS)
def test_modules_are_valid_and_fit(recurc, tmp_path, name, kind):
    if VALIDATOR is None:
        pytest.skip("needs spirv-val")
    version = subprocess.run([VALIDATOR, "--version"], capture_output=True, text=True).stdout
    if "matrices" in kind and re.search(r"v?(20\d\d\.\d)", version)[1] < "2025.2":
        pytest.skip("needs spirv-val 2025.2")
    for passes in ([], ["--backward"]):
        flags = [*BENCHMARKS[name], "--target", TARGETS[kind], *passes]
        recurc("compile", *flags, "--emit", "spirv", "-o", tmp_path / "k.spv")
        command = [VALIDATOR, "--target-env", "vulkan1.3", tmp_path / "k.spv"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        if kind == "portable":
            plan = json.loads(recurc("explain", *flags, "--json").stdout)
            assert (plan["form"] == "chunked") == (name not in ("causal_conv1d", "selective_scan"))
            for kernel in (step["variants"][0] for step in plan["steps"]):
                assert kernel["shared_bytes"] <= 32768 and kernel["threads"] in (64, 128)


@pytest.mark.parametrize("name", ["ssd", "gated_delta_rule", "gdn2"])
def test_sixteen_bits_use_cooperative_matrices(recurc, name):
    flags = [*BENCHMARKS[name], "--emit", "gpu", "-o-", "--target"]
    text = recurc("compile", *flags, MATRICES).stdout
    assert "CooperativeMatrixMulAdd" in text
    # A driver may truncate when it converts to bf16.
    assert not re.search(r"FConvert.* to .*bf16", text)
    assert "CooperativeMatrix" not in recurc("compile", *flags, "vulkan").stdout


@pytest.mark.parametrize("form", ["chunked", "serial"])
def test_more_tokens_than_a_loop_may_turn(target, form):
    inputs = make_inputs("gla", lengths=[100_000, 0, 4096, 4097], H=1, K=8, V=8)
    inputs["g"][:] = np.log(0.999)
    check("gla", inputs, target, form=form)


@pytest.mark.parametrize("name", ["mamba1", "ssd"])
def test_gradients_over_many_slabs(target, name):
    sizes = {"D": 2, "N": 4} if name == "mamba1" else {"H": 2}
    check_gradients(*problem(name, "f32", lengths=[8200, 3, 1024], **sizes), target, "f32")


def test_no_loader(recurc, tmp_path):
    (tmp_path / "libvulkan.so.1").touch()
    broken = {"LD_LIBRARY_PATH": str(tmp_path)}
    result = recurc("check", "gla", "--backend", "vulkan", status=1, **broken)
    assert "there is no Vulkan loader" in result.stderr
    assert "cpu 0" in recurc("devices", **broken).stdout


def test_no_driver(recurc, tmp_path):
    missing = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    result = recurc("check", "gla", "--backend", "vulkan", status=1, **missing)
    assert re.search("there is no Vulkan (driver|device|loader)", result.stderr)


def test_auto_passes_over_a_software_device(recurc):
    devices = json.loads(recurc("devices", "--json").stdout)["devices"]
    gpus = [device for device in devices[1:] if not device["software"]]
    assert (gpus or devices)[0]["name"] in recurc("check", "causal_conv1d", "--set", "D=8").stdout


def test_the_validation_layer_is_on(recurc):
    if "vulkan 0" not in recurc("devices").stdout or not shutil.which("spirv-val"):
        pytest.skip("needs the Vulkan packages that ./dev installs")
    log = recurc("devices", VK_LOADER_DEBUG="layer").stderr
    assert 'Insert instance layer "VK_LAYER_KHRONOS_validation"' in log


@pytest.mark.parametrize("name", ["vulkan:lanes=7", "vulkan:warps=2", "vulkan:f16=1"])
def test_a_misspelled_target_is_refused(recurc, name):
    result = recurc("compile", *BENCHMARKS["gla"], "--target", name, "-o-", status=1)
    assert re.search("no setting of a Vulkan target|need lanes=32", result.stderr)
