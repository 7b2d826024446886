"""bench/compare.py and bench/chart.py, at tiny sizes on the CPU."""

import json
import subprocess
import sys

import compare
import peers
import pytest
import recurc
import sides
import torch
from library import ROOT

CASES = compare.read_cases()

pytestmark = pytest.mark.xdist_group("gates")


@pytest.mark.parametrize("name", CASES)
def test_errors_are_measured_on_a_window(name, tmp_path, monkeypatch):
    # Four of six tokens, or the last two of three documents.
    monkeypatch.setattr(sides, "CHECKED_TOKENS", 4)
    trial = compare.Trial(name, CASES[name], tmp_path, tuning_ms=6, is_tiny=True)
    sides.save_reference(trial)
    with recurc.configure(form="serial"):
        line = sides.measure(trial, "recurc", is_timed=True)
    assert "failure" not in line, line["failure"]
    assert line["error"] < 1e-2
    assert name in peers.DECODES or line["gradient_error"] < 2e-2


def test_mamba_ssm_is_told_each_tokens_document():
    packing = peers.PEERS["ssd"].packing(torch.tensor([0, 2, 3]).int())
    assert packing["seq_idx"].tolist() == [[0, 0, 1]]


def test_a_peer_that_fails_does_not_stop_the_run(capsys):
    # The peer is either missing, or refuses tensors on the CPU.
    flags = ["--tiny", "--jobs=1", "--only", "recurc", "mamba_ssm"]
    assert compare.main(["ssd_decode", "gdn2_decode", *flags]) == 0
    lines = [json.loads(x) for x in capsys.readouterr().out.splitlines()]
    assert [(x["case"], x["package"], "failure" in x) for x in lines] == [
        ("ssd_decode", "recurc", False),
        ("ssd_decode", "mamba_ssm", True),
        ("gdn2_decode", "recurc", False),
    ]
    with pytest.raises(SystemExit, match="2"):
        compare.main(["misspelt", *flags])


def test_the_chart_has_the_fastest_peer(tmp_path):
    pytest.importorskip("matplotlib")
    times = {"recurc": 1.23, "fla": 7.89, "jla": 4.56}
    lines = [
        {"case": case, "package": package, "forward_ms": time, "training_ms": time}
        for case in CASES
        for package, time in times.items()
    ]
    lines.append({"case": "gdn", "package": "flash_qla", "failure": "missing"})
    command = [sys.executable, ROOT / "bench" / "chart.py", tmp_path / "speed.svg"]
    subprocess.run(command, input="\n".join(map(json.dumps, lines)), text=True, check=True)
    drawn = (tmp_path / "speed.svg").read_text()
    bars = 2 * (len(CASES) - len(peers.DECODES))
    assert [drawn.count(f">{x}<") for x in times.values()] == [bars, 0, bars]
