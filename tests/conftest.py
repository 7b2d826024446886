import os
import subprocess

import pytest
from library import BUILD, ROOT, gpu_target


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the larger cases")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "long" in item.keywords and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="runs with --long"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RECURC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def require_gpu(target):
    if gpu_target() is None:
        pytest.skip("needs a CUDA GPU")
    if target == "sm_90a" and gpu_target() != target:
        pytest.skip("needs a Hopper GPU")
    return target


@pytest.fixture(params=["cpu", "sm_80", "sm_90a"])
def target(request):
    """Every backend. A later GPU also runs the PTX for sm_80."""
    return request.param if request.param == "cpu" else require_gpu(request.param)


@pytest.fixture(params=["sm_80", "sm_90a"])
def gpu(request):
    return require_gpu(request.param)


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
