"""Whole programs: several ranks, the examples and the README's."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from library import ROOT

EXAMPLES = ROOT / "examples"


def python(*arguments, folder=None):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(ROOT / "tests"), str(ROOT / "bench"), os.environ.get("PYTHONPATH", "")]
    )
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=environment, cwd=folder, timeout=900
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def torchrun(ranks, *arguments):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(
        "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}", *arguments
    )


def test_ranks_match_one_process():
    for ranks in (2, 4):
        assert torchrun(ranks, Path(__file__).with_name("run_ranks.py")).count("agrees") == ranks


def test_the_context_parallel_example():
    first, *_, last = map(
        float, re.findall(r"loss (\S+)", torchrun(2, EXAMPLES / "context_parallel.py", "--cpu"))
    )
    assert last < 0.9 * first


def test_the_continuous_batching_example():
    assert "all 12 requests match" in python(EXAMPLES / "continuous_batching.py")


def test_associative_recall_is_solved(tmp_path):
    assert "solved" in python(EXAMPLES / "associative_recall.py", folder=tmp_path)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def readme_example():
    return re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]


def test_the_readme_example(tmp_path):
    assert "torch.Size([2, 256, 4, 64])" in python("-c", readme_example(), folder=tmp_path)


def test_the_tutorial(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.S)
    assert "form: chunked" in python("-Werror::UserWarning", "-c", "".join(blocks), folder=tmp_path)


@pytest.mark.parametrize(
    "source", ["wheel", "git", pytest.param("git_from_scratch", marks=pytest.mark.long)]
)
def test_installing_into_a_fresh_environment(tmp_path, source):
    """It borrows only PyTorch, which is gigabytes, from the environment of the tests."""
    import torch

    stage = ROOT / "build" / "stage"
    if not stage.exists() or (source != "wheel" and not (ROOT / ".git").exists()):
        pytest.skip("needs ./dev wheel, in a git checkout")
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    package = (
        next((ROOT / "build" / "wheel").glob("*.whl"))
        if source == "wheel"
        else f"git+{ROOT.as_uri()}"
    )
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    if source == "git":
        environment["SKBUILD_CMAKE_DEFINE"] = f"RECURC_PREBUILT={stage}"

    def run(program, *arguments):
        return subprocess.check_output(
            [tmp_path / "bin" / program, *arguments], cwd=tmp_path, env=environment, text=True
        )

    run("pip", "install", "-q", "--no-deps", package)
    [site] = tmp_path.glob("lib/*/site-packages")
    (site / "torch.pth").write_text(str(Path(torch.__file__).parent.parent))
    printed = run("python", "-c", f"{readme_example()}\nprint(recurc.__file__)")
    assert "torch.Size([2, 256, 4, 64])" in printed and str(site) in printed
    assert "gdn2" in run("recurc", "list")
    linked = subprocess.check_output(["ldd", *site.glob("recurc/**/*.so")], text=True)
    assert not re.search(r"lib(torch|c10|LLVM|MLIR)|not found", linked)
