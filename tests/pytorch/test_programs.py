"""Whole programs: several ranks, the examples and the README's."""

import os
import re
import subprocess
import sys
from pathlib import Path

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


def test_dtensors_match_one_process():
    assert torchrun(4, Path(__file__).with_name("run_dtensors.py")).count("agrees") == 4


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
