import ctypes
import os
import shutil
import subprocess

import pytest
from library import BUILD, ROOT, SIMULATOR, VULKAN_TARGETS, device_of, device_target, query

PTXAS = shutil.which("ptxas") or shutil.which("ptxas", path=BUILD / "bin")
# The loader passes over a layer that is not installed. test_vulkan.py checks that this one is.
os.environ.setdefault("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the larger cases")
    parser.addoption("--simulate", action="store_true", help="run the CUDA tests on the simulator")


def pytest_configure(config):
    if config.getoption("--simulate"):
        # Once it is loaded, it is what the name libcuda.so.1 means, here and in child processes.
        ctypes.CDLL(str(SIMULATOR))
        os.environ["LD_LIBRARY_PATH"] = str(SIMULATOR.parent)


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("--simulate") and collection_path.name == "pytorch") or None


def target_of(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return given.get("target") or given.get("gpu") or ""


def pytest_collection_modifyitems(config, items):
    """A CPU that stands in for a GPU is slow, so it takes only the core unless --long is given."""
    is_simulated = config.getoption("--simulate")
    if is_simulated:
        items[:] = [x for x in items if target_of(x).startswith("sm_") or "simulator" in x.keywords]
    is_slow = {"sm": is_simulated, "vu": device_of("vulkan").get("software")}
    if not config.getoption("--long"):
        items[:] = [
            x
            for x in items
            if "long" not in x.keywords
            and ("for_gpus" not in x.keywords or target_of(x) != "cpu")
            and ("core" in x.keywords or not is_slow.get(target_of(x)[:2]))
        ]
    for item in items:
        if "hardware" in item.keywords and is_slow.get(target_of(item)[:2], is_simulated):
            item.add_marker(pytest.mark.skip(reason="needs a real GPU"))
        elif "simulator" in item.keywords and not is_simulated:
            item.add_marker(pytest.mark.skip(reason="runs with --simulate"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RECURC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def require(target):
    if target.startswith("vulkan"):
        if device_target("vulkan") is None:
            pytest.skip("needs a Vulkan device")
        if target != "vulkan" and "f16=1" not in device_target("vulkan"):
            pytest.skip("needs a Vulkan device with cooperative matrices")
    elif target != "cpu":
        if device_target("cuda") is None:
            pytest.skip("needs a CUDA GPU")
        if target == "sm_90a" and device_target("cuda") != target:
            pytest.skip("needs a Hopper GPU")
    return target


@pytest.fixture(params=["cpu", "sm_80", "sm_90a", *VULKAN_TARGETS])
def target(request, capfd):
    """Every backend. A later GPU also runs the PTX for sm_80."""
    yield require(request.param)
    ctypes.CDLL(None).fflush(None)
    assert "Validation" not in "".join(capfd.readouterr())


@pytest.fixture(params=["sm_80", "sm_90a"])
def gpu(request):
    return require(request.param)


@pytest.fixture
def crowded(gpu):
    """The index of the GPU with the fewest multiprocessors, and one more head than it has."""
    devices = (x for x in query("devices")["devices"] if x["backend"] == "cuda")
    device = min(devices, key=lambda x: x["processors"])
    return device["index"], device["processors"] + 1


@pytest.fixture
def recurc():
    """Runs the command line from the project's root, and checks its exit code."""

    def invoke(*arguments, status=0, **environment):
        command = [BUILD / "bin" / "recurc", *map(str, arguments)]
        result = subprocess.run(
            command, capture_output=True, text=True, cwd=ROOT, env=os.environ | environment
        )
        assert result.returncode == status, result.stderr
        return result

    return invoke


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """For the tests of the Python package."""
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def assemble(recurc, tmp_path):
    """Returns the PTX and the assembler's report."""
    if PTXAS is None:
        pytest.skip("needs ptxas")

    def run(target, *flags):
        path = tmp_path / "kernel.ptx"
        recurc("compile", *flags, "--target", target, "--emit", "ptx", "-o", path)
        command = [PTXAS, "-v", f"-arch={target}", path, "-o", tmp_path / "kernel.cubin"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return path.read_text(), result.stderr

    return run
