"""Times the cases of bench/gates.toml against their gates, which are for an H100.

It first runs every case once in parallel processes, which fills the caches of compiled kernels.
Then it times one case at a time. The exit code is 1 if a case misses a gate or raises an error.
"""

import argparse
import contextlib
import fnmatch
import json
import os
import queue
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from workers import Worker, WorkerLost

#: A case's figures, as `FIGURE` and `FIGURE_gate`, with its "status" and any "note".
Result = dict[str, Any]
#: By the key of its gate in gates.toml. What is held for the backward pass has a relative gate.
FIGURES = {"forward": "forward_ms", "training": "training_ms", "peak": "peak_mb", "held": "held_mb"}
COLUMNS = {"forward_ms": "forward ms", "training_ms": "training ms", "peak_mb": "peak MB"}
PASS, FAIL, ERROR, NOT_AVAILABLE = "pass", "FAIL", "ERROR", "not available"
MOST_JOBS = 16


class Entry(NamedTuple):
    """One case of gates.toml."""

    name: str
    section: str
    workload: str
    arguments: dict[str, Any]
    gates: dict[str, float]

    def matches(self, pattern: str) -> bool:
        return pattern == self.section or fnmatch.fnmatchcase(self.name, pattern)


def read_entries(path: Path) -> list[Entry]:
    entries = []
    for section, cases in tomllib.loads(path.read_text()).items():
        for name, keys in cases.items():
            gates = {f"{figure}_gate": keys.pop(x) for x, figure in FIGURES.items() if x in keys}
            entries.append(Entry(name, section, keys.pop("workload", section), keys, gates))
    return entries


def judge(entry: Entry, measured: dict[str, Any]) -> Result:
    """`measured` is what `workloads.measure` returned."""
    result: Result = entry.gates | measured
    if "unavailable" in result:
        reason = result.pop("unavailable")
        return result | {"status": NOT_AVAILABLE, "note": reason}
    if "failure" in result:
        reason = result.pop("failure")
        return result | {"status": ERROR, "note": " ".join(reason.split())}
    gated = {name: x for name, x in FIGURES.items() if f"{x}_gate" in result}
    if not gated or not result.keys() >= set(gated.values()):
        return result | {"status": ERROR, "note": "it needs a gate, and a figure for each gate"}
    missed = [name for name, x in gated.items() if not result[x] <= result[f"{x}_gate"]]
    return result | {"status": FAIL if missed else PASS, "missed": missed}


class Table(NamedTuple):
    name_width: int
    #: The results of an earlier run, by case.
    baseline: dict[str, Result] | None

    def line(self, name: str, groups: list[tuple[str, str, str]], verdict: str) -> str:
        cells = [
            f"{figure:>13}{gate:>8}" + ("" if self.baseline is None else f"{ratio:>8}")
            for figure, gate, ratio in groups
        ]
        return f"{name:<{self.name_width}}{''.join(cells)}  {verdict}"

    def header(self) -> str:
        return self.line("case", [(x, "gate", "÷ base") for x in COLUMNS.values()], "result")

    def row(self, name: str, result: Result) -> str:
        def number(key: str) -> str:
            return f"{result[key]:g}" if key in result else ""

        earlier = (self.baseline or {}).get(name, {})
        ratios = {
            x: f"{result[x] / earlier[x]:.2f}"
            for x in COLUMNS.keys() & result.keys()
            if earlier.get(x)
        }
        groups = [(number(x), number(f"{x}_gate"), ratios.get(x, "")) for x in COLUMNS]
        details = "; ".join(filter(None, [", ".join(result.get("missed", [])), result.get("note")]))
        return self.line(name, groups, result["status"] + (f": {details}" if details else ""))


def run_case(worker: Worker, entry: Entry, given: argparse.Namespace, is_timed: bool) -> Result:
    setup = {"is_tiny": given.tiny, "has_zero_decay": given.g0, "is_timed": is_timed}
    start = time.perf_counter()
    try:
        measured = worker.call("workloads:measure", entry.workload, entry.arguments, setup)
    except WorkerLost as error:
        measured = {"failure": str(error), "lost": True}
    if "failure" in measured:
        # A kernel's fault breaks its CUDA context for good.
        worker.stop()
    return measured | {"seconds": round(time.perf_counter() - start, 2)}


def device_name(worker: Worker, given: argparse.Namespace) -> str | None:
    """What the cases will run on, or None if they need a GPU and there is none."""
    return "the CPU, at tiny sizes" if given.tiny else worker.call("workloads:gpu_name")


def compile_all(entries: list[Entry], given: argparse.Namespace) -> dict[str, Result]:
    workers = [Worker(given.timeout) for _ in range(given.jobs)]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def compile_case(entry: Entry) -> tuple[str, Result]:
        worker = idle.get()
        try:
            return entry.name, run_case(worker, entry, given, is_timed=False)
        finally:
            idle.put(worker)

    try:
        with ThreadPoolExecutor(given.jobs) as threads:
            return dict(threads.map(compile_case, entries))
    finally:
        for worker in workers:
            worker.stop()


def parse_arguments(argv: list[str] | None) -> tuple[argparse.Namespace, list[Entry], Table]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="PATTERN", help="cases, as gdn or 'step:*', or sections")
    add("--list", action="store_true", help="print the cases and their gates, and run nothing")
    add("--g0", action="store_true", help="set the log decays to zero")
    add("--json", type=Path, metavar="FILE", help="write the results here")
    add("--baseline", type=Path, metavar="FILE", help="also print ratios to an earlier --json")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, MOST_JOBS), help="compiling processes")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for one case")
    add(
        "--gates",
        type=Path,
        default=Path(__file__).with_suffix(".toml"),
        metavar="FILE",
        help="other cases and gates",
    )
    add("--tiny", action="store_true", help="check that the cases run, at tiny sizes on the CPU")
    given = parser.parse_args(argv)
    if given.jobs < 1 or given.timeout <= 0:
        parser.error("--jobs and --timeout must be positive")
    if given.json and not given.json.parent.is_dir():
        parser.error(f"cannot write {given.json}, since its folder does not exist")
    try:
        entries = read_entries(given.gates)
        baseline = json.loads(given.baseline.read_text())["cases"] if given.baseline else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read the gates or the baseline: {type(error).__name__}: {error}")
    patterns = given.only or ["*"]
    for pattern in patterns:
        if not any(x.matches(pattern) for x in entries):
            parser.error(f"no case or section matches '{pattern}'; --list prints them")
    entries = [x for x in entries if any(map(x.matches, patterns))]
    return given, entries, Table(max(len(x.name) for x in entries), baseline)


def main(argv: list[str] | None = None) -> int:
    given, entries, table = parse_arguments(argv)
    if given.list:
        rows = (table.row(x.name, x.gates | {"status": x.section}) for x in entries)
        print(table.header(), *rows, sep="\n")
        return 0

    start = time.perf_counter()
    results: dict[str, Result] = {}
    with contextlib.ExitStack() as cleanup:
        worker = Worker(given.timeout)
        cleanup.callback(worker.stop)
        device = device_name(worker, given)
        if device is None:
            print("error: there is no CUDA GPU; --tiny runs the cases on the CPU", file=sys.stderr)
            return 2
        compiled = compile_all(entries, given)
        print(f"Compiled in {time.perf_counter() - start:.0f} s. Timing on {device}.")
        print(table.header(), flush=True)
        for entry in entries:
            measured = compiled[entry.name]
            # Other errors get a second try: memory may have run out beside the other processes.
            if "lost" not in measured:
                measured = run_case(worker, entry, given, is_timed=True)
            if entry.workload == "layers" and "unavailable" not in measured:
                # PyTorch's profiler slows every later launch of its process.
                worker.stop()
            result = judge(entry, measured) | {"compile_seconds": compiled[entry.name]["seconds"]}
            results[entry.name] = result
            print(table.row(entry.name, result), flush=True)
            if given.json:
                report = {"device": device, "g0": given.g0, "cases": results}
                given.json.write_text(json.dumps(report, indent=1) + "\n")

    statuses = [x["status"] for x in results.values()]
    counts = ", ".join(f"{statuses.count(x)} {x}" for x in (PASS, FAIL, ERROR, NOT_AVAILABLE))
    print(f"{counts}, in {time.perf_counter() - start:.0f} s")
    return int(FAIL in statuses or ERROR in statuses)


if __name__ == "__main__":
    sys.exit(main())
