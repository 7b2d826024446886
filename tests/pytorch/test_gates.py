"""bench/gates.py, at tiny sizes on the CPU."""

import contextlib
import json
import math

import gates
import pytest
import recurc
import torch
import workers
import workloads
from library import ROOT

ENTRIES = {x.name: x for x in gates.read_entries(ROOT / "bench" / "gates.toml")}
#: What the workloads need that recurc may not have yet.
FEATURES = ("recurc.Pool", "recurc.compat.patch", "invariant=True")
#: Their backward passes take longest to compile, and run only with --long.
SLOW_BACKWARD = (
    "step:lstm",
    "step:ttt_linear_minibatch",
    "step:based",
    "step:rwkv4",
    "step:rg_lru",
    "step:mesanet__three_cg_steps",
    "step:mamba3_trapezoid",
    "step:mingru",
)

pytestmark = pytest.mark.xdist_group("gates")


def run(name, **setup):
    """In the serial form, which compiles soonest."""
    entry = ENTRIES[name]
    with recurc.configure(form="serial"):
        measured = workloads.measure(entry.workload, entry.arguments, {"is_tiny": True} | setup)
    return gates.judge(entry, measured)


def starts_programs(name):
    """These take seconds each, so one stands for all unless --long is given."""
    return ENTRIES[name].workload in ("command", "first_call") and name != "vulkan:conv"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.long] * starts_programs(x)) for x in ENTRIES]
)
def test_every_case_runs(name, request, monkeypatch):
    if name in SLOW_BACKWARD and not request.config.getoption("--long"):
        monkeypatch.setattr(workloads, "train", lambda *_: None)
    result = run(name)
    if result["status"] == gates.NOT_AVAILABLE:
        assert any(x in result["note"] for x in FEATURES)
    else:
        assert result["status"] != gates.ERROR, result["note"]
        assert result.get("forward_ms", 0) + result.get("training_ms", 0) > 0


def test_a_case_runs_once_its_feature_exists(monkeypatch):
    monkeypatch.delattr(recurc, "Pool", raising=False)
    assert run("replay_decode")["status"] == gates.NOT_AVAILABLE

    def configure(invariant=False, form=None):
        return contextlib.nullcontext() if invariant else real_configure(form=form)

    real_configure = recurc.configure
    monkeypatch.setattr(recurc, "configure", configure)
    monkeypatch.setattr(recurc, "Pool", lambda states: states, raising=False)
    for name in ("replay_decode", "invariant:gdn_packed"):
        assert run(name)["status"] in (gates.PASS, gates.FAIL)


def test_zero_decays():
    setup = workloads.Setup(is_tiny=True, has_zero_decay=True)
    for name, decay in (("gdn", "g"), ("ssd", "a"), ("mamba3", "log_decay")):
        inputs = setup.draw(setup.case(name))
        assert [x for x in inputs if not inputs[x].any()] == [decay]
    _, inputs, _ = workloads.prepare_step(setup, "gated_delta", setup.fit(workloads.FULL_SIZES))
    assert [x.dtype for x in inputs.values() if not x.any()] == [torch.float32]
    assert run("vulkan:gdn", has_zero_decay=True)["status"] == gates.NOT_AVAILABLE


@pytest.mark.parametrize(
    ("measured", "verdict"),
    [
        ({"forward_ms": 1, "peak_mb": 10}, "pass"),
        ({"forward_ms": 1.01, "peak_mb": 11}, "FAIL: forward, peak"),
        ({"forward_ms": math.nan, "peak_mb": 1}, "FAIL: forward"),
        ({"forward_ms": 1, "peak_mb": 1, "held_mb": 3, "held_mb_gate": 2}, "FAIL: held"),
        ({"forward_ms": 1}, "ERROR: it needs a gate, and a figure for each gate"),
        ({"forward_ms": 1, "peak_mb": 1, "failure": "two\nlines"}, "ERROR: two lines"),
        ({"unavailable": "no Pool"}, "not available: no Pool"),
    ],
)
def test_verdicts(measured, verdict):
    entry = gates.Entry("x", "kernels", "kernels", {}, {"forward_ms_gate": 1, "peak_mb_gate": 10})
    assert gates.Table(1, None).row("x", gates.judge(entry, measured)).endswith(f"  {verdict}")


def test_the_table_and_the_exit_code(tmp_path, capsys):
    cases, out, baseline = tmp_path / "cases.toml", tmp_path / "out.json", tmp_path / "old.json"
    cases.write_text("""
        [serving]
        raises = { workload = "kernels", case = "absent", forward = 1e6 }
        fast = { workload = "decode", tokens = 1, forward = 1e6 }
        slow = { workload = "decode", tokens = 1, forward = 0 }
        [chips]
        lacking = { workload = "command", case = "gdn", forward = 1e6 }
    """)
    baseline.write_text(json.dumps({"cases": {"fast": {"forward_ms": 0.5}}}))
    flags = ["--tiny", "--g0", "--jobs=2", f"--gates={cases}", f"--json={out}"]

    assert gates.main([*flags, f"--baseline={baseline}"]) == 1
    _, header, *rows, summary = capsys.readouterr().out.splitlines()
    results = json.loads(out.read_text())["cases"]
    assert [x["status"] for x in results.values()] == ["ERROR", "pass", "FAIL", "not available"]
    time = results["fast"]["forward_ms"]
    assert header.split()[:4] == ["case", "forward", "ms", "gate"]
    assert rows[0].endswith("ERROR: KeyError: 'absent'")
    assert rows[1].split() == ["fast", f"{time:g}", "1e+06", f"{2 * time:.2f}", "pass"]
    assert rows[2].endswith("FAIL: forward")
    assert summary.startswith("1 pass, 1 FAIL, 1 ERROR, 1 not available")

    for patterns, code in ((["f*", "chips"], 0), (["slow"], 1), (["raises"], 1)):
        assert gates.main([*flags, "--only", *patterns]) == code
    with pytest.raises(SystemExit, match="2"):
        gates.main([*flags, "--only", "fast", "misspelt"])


def test_a_worker_outlives_a_crash_and_a_hang():
    worker = workers.Worker(timeout=60)
    with pytest.raises(workers.WorkerLost, match="exit code 3"):
        worker.call("os:_exit", 3)
    assert worker.call("math:sqrt", 4) == 2
    worker.timeout = 0.05
    with pytest.raises(workers.WorkerLost, match="no result within"):
        worker.call("time:sleep", 60)
