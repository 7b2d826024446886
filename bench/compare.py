"""Times recurc beside its peers on one GPU, and measures both against the serial form in f64.

Needs PyTorch, safetensors, and the peers: fla-core, mamba-ssm and causal-conv1d. Each case runs in
a process of its own, and prints a line of JSON.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peers import PEERS, Tensors
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parent.parent
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
CALLS_IN_GRAPH, REPLAYS = 4, 15
#: Errors are measured on the first tokens of the first sequence.
CHECKED_TOKENS = 2048


def draw(distribution: str, shape: list[int]) -> torch.Tensor:
    normal = torch.randn(shape, device="cuda")
    if distribution == "unit":
        return torch.nn.functional.normalize(normal, dim=-1)
    if distribution == "log_decay":
        return torch.nn.functional.logsigmoid(normal) / 16
    bounds = {"gate": (0.0, 1.0), "negative": (-2.0, -0.01), "small": (0.001, 0.1)}
    return normal.uniform_(*bounds[distribution]) if distribution in bounds else normal


def milliseconds(work: Callable[[], object]) -> float:
    """The same method as `recurc bench`."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
        work()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(CALLS_IN_GRAPH):
            work()
    timings = []
    for _ in range(REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        timings.append(start.elapsed_time(end) / CALLS_IN_GRAPH)
    return statistics.median(timings)


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.cpu().double() - want).norm() / want.norm())


class Comparison:
    def __init__(self, name: str, program: str) -> None:
        self.name, self.peer, self.program = name, PEERS[name], program
        cases = json.loads((ROOT / "specs" / f"{self.peer.spec}.json").read_text())["cases"]
        self.case = next(case for case in cases if case["name"] == name)
        specs = json.loads(self.recurc("list", "--json"))
        self.interface = next(spec for spec in specs if spec["name"] == self.peer.spec)

    def recurc(self, *arguments: object) -> str:
        return subprocess.check_output([self.program, *map(str, arguments)], text=True)

    def run_ours(self, inputs: Tensors, *flags: str) -> Tensors:
        options = [option["name"] for option in self.interface["options"]]
        settings = [
            f"--set={k}={json.dumps(v)}" for k, v in self.case["set"].items() if k in options
        ]
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "in"), Path(folder, "out")
            save_file({name: x.contiguous() for name, x in inputs.items()}, source)
            self.recurc("run", self.peer.spec, "--in", source, "--out", result, *settings, *flags)
            return {name: x.clone() for name, x in load_file(result).items()}

    def measure(self) -> dict[str, Any]:
        flags = ("--case", self.name, "--backend", "cuda", "--no-check", "--json")
        [ours] = json.loads(self.recurc("bench", self.peer.spec, *flags))
        torch.manual_seed(0)
        inputs, prefix = {}, {}
        for declared in self.interface["inputs"]:
            name = declared["name"]
            if tensor := ours["tensors"].get(name):
                x = inputs[name] = draw(declared["distribution"], tensor["shape"]).to(
                    DTYPES[tensor["dtype"]]
                )
                has_tokens = any(dim["axis"] == "T" for dim in declared["dims"])
                prefix[name] = x[:1, :CHECKED_TOKENS].contiguous() if has_tokens else x
        want = self.run_ours(prefix, "--f64", "--form", "serial")["out"]
        return {
            "case": self.name,
            "device": ours["device"],
            "peer": f"{self.peer.package} {importlib.import_module(self.peer.package).__version__}",
            "ms": round(ours["milliseconds"], 4),
            "peer_ms": round(milliseconds(lambda: self.peer.run(inputs)), 4),
            "floor_ms": round(ours["floor_milliseconds"], 4),
            "error": relative_error(self.run_ours(prefix)["out"], want),
            "peer_error": relative_error(self.peer.run(inputs)[:1, :CHECKED_TOKENS], want),
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(PEERS), help=", ".join(PEERS))
    parser.add_argument("--recurc", default=str(ROOT / "build/bin/recurc"), help="the program")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(PEERS):
        parser.error(f"unknown cases {sorted(unknown)}; expected some of {list(PEERS)}")
    if len(arguments.cases) == 1:
        print(json.dumps(Comparison(arguments.cases[0], arguments.recurc).measure()), flush=True)
        return 0
    command = [sys.executable, __file__, "--recurc", arguments.recurc]
    return max(abs(subprocess.call([*command, case])) for case in arguments.cases)


if __name__ == "__main__":
    sys.exit(main())
