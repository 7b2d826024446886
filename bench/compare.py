"""Times recurc beside the hand-written kernels on one GPU, and prints a line of JSON for each.

The cases are the section `kernels` of gates.toml, and two of one token. The peers are fla-core,
mamba-ssm, causal-conv1d, flash-qla, flashinfer-python and jax-linear-attention; one that is missing
or that fails is reported with its reason. Errors are against the serial form in f64.

A few cases at a time compile and tune in parallel, with a process for each package. Those are then
timed one by one, while the others wait. The exit code is 1 if recurc itself fails.
"""

import argparse
import contextlib
import functools
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gates
import recurc
import torch
from peers import DECODES, OURS, PEERS, Peer, Tensors, packages
from torch import Tensor
from workers import Worker, WorkerLost

ROOT = Path(__file__).resolve().parent.parent
#: A case takes about 7 GB of the GPU while its packages warm up.
MOST_JOBS = 6


def draw(distribution: str, shape: list[int], device: str) -> Tensor:
    normal = torch.randn(shape, device=device)
    if distribution == "unit":
        return torch.nn.functional.normalize(normal, dim=-1)
    if distribution == "log_decay":
        return torch.nn.functional.logsigmoid(normal) / 16
    bounds = {"gate": (0.0, 1.0), "negative": (-2.0, -0.01), "small": (0.001, 0.1)}
    return normal.uniform_(*bounds[distribution]) if distribution in bounds else normal


def draw_direction(inputs: Tensors) -> Tensor:
    """A gradient for the output, which is like the values."""
    return torch.randn_like(inputs["v" if "v" in inputs else "x"])


def train(run: Callable[[Tensors], Tensor], inputs: Tensors, direction: Tensor) -> list[Tensor]:
    """The output, and the gradients of every input."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    out = run(leaves)
    return [out, *torch.autograd.grad(out, list(leaves.values()), direction)]


def peak_megabytes(work: Callable[[], object]) -> float:
    """What a call allocates at most: its results, and its workspace."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def relative_error(got: Tensor, want: Tensor) -> float:
    want = want.double()
    return float((got.detach().to(want).reshape(want.shape) - want).norm() / want.norm())


class Case:
    """One of the cases of specs/*.json."""

    #: Of the inputs that `draw` makes. The spec fixes the types of some.
    device, dtype = "cuda", torch.bfloat16

    def __init__(self, name: str, /, **changes: int) -> None:
        self.name, self.peer = name, PEERS[name]
        cases = json.loads((ROOT / "specs" / f"{self.peer.spec}.json").read_text())["cases"]
        self.case = next(case for case in cases if case["name"] == name)
        self.operator = recurc.load(self.peer.spec)
        self.interface = self.operator._interface
        self.sizes = self.case["set"] | changes
        self.options = {x: value for x, value in self.sizes.items() if x in self.interface.options}

    def draw(self, **changes: int) -> Tensors:
        torch.manual_seed(0)
        sizes, inputs = self.sizes | changes, {}
        for name, declared in self.interface.inputs.items():
            if name not in self.case["without"]:
                dims = [
                    x
                    for x in self.interface.dims(name, self.options)
                    if (name, x["axis"]) != ("d", "P")
                ]
                shape = [sizes.get(x["group"], sizes[x["axis"]]) for x in dims]
                dtype = torch.float32 if declared["dtype"] else self.dtype
                inputs[name] = draw(declared["distribution"], shape, self.device).to(dtype)
        return inputs

    def call(self, inputs: Tensors, **settings: Any) -> Tensor:
        arguments: dict[str, Any] = inputs | self.options | settings
        return self.operator(**arguments)["out"]

    def bind(
        self, peer: Peer, is_ours: bool, offsets: Tensor | None = None
    ) -> Callable[[Tensors], Tensor]:
        """A call of the peer, or of recurc's drop-in for it. `offsets` are a packed row's."""
        if is_ours and offsets is not None:
            # mamba_ssm's signature would have recurc find the offsets again from `seq_idx`.
            return functools.partial(self.call, cu_seqlens=offsets)
        keywords: dict[str, Any] = {} if offsets is None else peer.packing(offsets)
        if self.options.get("qk_l2norm"):
            keywords["use_qk_l2norm_in_kernel"] = True
        return functools.partial(peer.call, functools.partial(peer.load(is_ours), **keywords))


def collect(figures: Iterator[tuple[str, Any]], is_ours: bool) -> dict[str, Any]:
    """A peer's failure is reported, beside what it gave until then."""
    line = {}
    try:
        for key, value in figures:
            line[key] = float(f"{value:.4g}") if isinstance(value, float) else value
    except Exception as error:
        if is_ours:
            raise
        # A bare assertion's only reason is its line.
        reason = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
        line["failure"] = f"{type(error).__name__}: {reason}"[:300]
    return line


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
