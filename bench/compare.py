"""Times recurc beside the hand-written kernels on one GPU, and prints a line of JSON for each.

The cases are the section `kernels` of gates.toml, and two of one token. The peers are fla-core,
mamba-ssm, causal-conv1d, flash-qla, flashinfer-python and jax-linear-attention; one that is missing
or that fails is reported with its reason. Errors are against the serial form in f64.

A few cases at a time compile and tune in parallel, with a process for each package. Those are then
timed one by one, while the others wait. The exit code is 1 if recurc itself fails.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gates
import torch
from cases import ROOT
from peers import DECODES, OURS, PEERS, packages
from workers import Worker, WorkerLost

#: A case takes about 7 GB of the GPU while its packages warm up.
MOST_JOBS = 6


class Trial(NamedTuple):
    """A case, and what the processes of its packages need to know."""

    name: str
    #: Its keys in gates.toml, without the gates.
    arguments: dict[str, Any]
    #: A temporary one, which all processes share.
    folder: Path
    tuning_ms: float
    is_tiny: bool

    @property
    def reference(self) -> Path:
        return self.folder / f"{self.name}.pt"

    @property
    def packages(self) -> list[str]:
        return packages(self.arguments["case"], is_plain=len(self.arguments) == 1)


def read_cases() -> dict[str, dict[str, Any]]:
    entries = gates.read_entries(ROOT / "bench" / "gates.toml")
    kernels = {x.name: x.arguments for x in entries if x.section == "kernels"}
    return kernels | {name: {"case": name} for name in DECODES}


def run_side(worker: Worker, trial: Trial, package: str, is_timed: bool) -> dict[str, Any]:
    try:
        line = worker.call("sides:measure", trial, package, is_timed)
    except WorkerLost as error:
        line = {"failure": str(error), "lost": True}
    if is_timed or "failure" in line:
        # That frees its memory, and a kernel's fault breaks its CUDA context for good.
        worker.stop()
    return line


def save_reference(worker: Worker, trial: Trial) -> None:
    # Without a reference, each of the case's packages reports a failure.
    with contextlib.suppress(WorkerLost):
        worker.call("sides:save_reference", trial)
    worker.stop()


def run_round(trials: list[Trial], given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Warms up every package on these cases at once, and then times each in the same process."""
    with contextlib.ExitStack() as cleanup:

        def new_worker() -> Worker:
            worker = Worker(given.timeout)
            cleanup.callback(worker.stop)
            return worker

        sides = [
            (new_worker(), trial, package)
            for trial in trials
            for package in trial.packages
            if not given.only or package in given.only
        ]
        with ThreadPoolExecutor(len(sides) + len(trials)) as threads:
            references = [threads.submit(save_reference, new_worker(), x) for x in trials]
            warm_ups = [threads.submit(run_side, *side, False) for side in sides]
            for reference in references:
                reference.result()
        for (worker, trial, package), warm_up in zip(sides, warm_ups, strict=True):
            line = warm_up.result()
            # Other failures get a second try: memory may have run out beside the other processes.
            if "lost" not in line:
                line = run_side(worker, trial, package, is_timed=True)
            line.pop("lost", None)
            yield {"case": trial.name, "package": package} | line


def main(argv: list[str] | None = None) -> int:
    cases = read_cases()
    known = sorted({x for case in PEERS for x in packages(case, is_plain=True)})
    jobs = min(max((os.cpu_count() or 1) // 2, 1), MOST_JOBS)
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=list(cases), help=", ".join(cases))
    add("--only", nargs="+", choices=known, help="packages")
    add("--jobs", type=int, default=jobs, help="cases that warm up at once")
    add("--timeout", type=float, default=1800, metavar="SECONDS", help="for a package on a case")
    add("--tuning-ms", type=float, default=6, help="for each Triton candidate; Triton's own is 100")
    add("--tiny", action="store_true", help="measure only errors, at tiny sizes on the CPU")
    given = parser.parse_args(argv)
    if unknown := set(given.cases) - set(cases):
        parser.error(f"unknown cases {sorted(unknown)}; expected some of {list(cases)}")
    if min(given.jobs, given.timeout, given.tuning_ms) <= 0:
        parser.error("--jobs, --timeout and --tuning-ms must be positive")
    if not given.tiny and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU; --tiny runs the cases on the CPU")

    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        trials = [
            Trial(name, cases[name], Path(folder), given.tuning_ms, given.tiny)
            for name in dict.fromkeys(given.cases)
        ]
        for start in range(0, len(trials), given.jobs):
            for line in run_round(trials[start : start + given.jobs], given):
                print(json.dumps(line), flush=True)
                has_failed |= line["package"] == OURS and "failure" in line
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
