import ctypes
import os
import subprocess

import pytest
from library import BUILD, ROOT, VULKAN_TARGETS, device_target

# The loader passes over a layer that is not installed. test_vulkan.py checks that this one is.
os.environ.setdefault("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the larger cases")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "long" in item.keywords and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="runs with --long"))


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
