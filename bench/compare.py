"""Times recurc's drop-ins beside the real packages on one GPU, and prints a line of JSON for each.

Both are measured against the serial form in f64. The peers are fla-core, mamba-ssm, causal-conv1d,
flash-qla and flashinfer-python; one that is missing or that fails is reported with its reason.
"""

import argparse
import functools
import importlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import recurc
import torch
from peers import PEERS, RIVALS, Function, Peer, Tensors
from timing import eager_microseconds, milliseconds
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
#: Errors are measured on the first tokens of the first sequence.
CHECKED_TOKENS = 2048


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
    return float((got.detach().cpu().double().view(want.shape) - want).norm() / want.norm())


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

    def sample(self) -> tuple[Tensors, Tensor]:
        """The inputs that errors are measured on, and a gradient for their output."""
        inputs = self.draw(B=1, T=min(self.sizes["T"], CHECKED_TOKENS))
        return inputs, draw_direction(inputs)

    @functools.cached_property
    def exact(self) -> list[Tensor]:
        """The sample's output and gradients, by the serial form in f64."""
        run = functools.partial(self.call, final_state=False)
        inputs, probe = self.sample()
        with recurc.configure(form="serial"), torch.enable_grad():
            precise = {name: x.cpu().double() for name, x in inputs.items()}
            return train(run, precise, probe.cpu().double())

    def measure(self, peer: Peer, function: Function) -> Iterator[tuple[str, float]]:
        run = functools.partial(peer.call, function)
        small, probe = self.sample()
        inputs, small = peer.adapt(self.draw()), peer.adapt(small)
        with torch.no_grad():
            # A peer tunes itself on the first shape that it sees.
            yield "forward_ms", milliseconds(lambda: run(inputs))
            yield "error", relative_error(run(small), self.exact[0])
            if self.sizes["T"] == 1:
                yield "batch_1_graph_us", 1000 * milliseconds(lambda: run(small))
                yield "batch_1_eager_us", eager_microseconds(lambda: run(small))
            if self.sizes["T"] == 1 or not peer.has_backward:
                return
            direction = torch.randn_like(run(inputs))
        yield "training_ms", milliseconds(lambda: train(run, inputs, direction))
        pairs = zip(train(run, small, probe)[1:], self.exact[1:], strict=True)
        yield "gradient_error", max(relative_error(*pair) for pair in pairs)
        yield "peak_mb", peak_megabytes(lambda: train(run, inputs, direction))


def collect(figures: Iterator[tuple[str, Any]], is_ours: bool) -> dict[str, Any]:
    """A peer's failure is reported, beside what it gave until then."""
    line = {}
    try:
        for key, value in figures:
            line[key] = float(f"{value:.4g}") if isinstance(value, float) else value
    except Exception as error:
        if is_ours:
            raise
        line["failure"] = f"{type(error).__name__}: {error}"[:300]
    return line


def report(case: Case, peer: Peer, is_ours: bool) -> dict[str, Any]:
    package = "recurc" if is_ours else peer.package

    def figures() -> Iterator[tuple[str, Any]]:
        yield "version", importlib.import_module(package).__version__
        yield from case.measure(peer, peer.load(is_ours))

    return {"case": case.name, "package": package} | collect(figures(), is_ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(PEERS), help=", ".join(PEERS))
    parser.add_argument("--only", choices=["recurc", "peer", "flash_qla", "flashinfer"])
    given = parser.parse_args()
    if unknown := set(given.cases) - set(PEERS):
        parser.error(f"unknown cases {sorted(unknown)}; expected some of {list(PEERS)}")
    for case in map(Case, given.cases):
        sides = {"recurc": case.peer, "peer": case.peer}
        sides |= {x.package: x for x in RIVALS.get(case.name, [])}
        for side, peer in sides.items():
            if given.only in (None, side):
                print(json.dumps(report(case, peer, side == "recurc")), flush=True)


if __name__ == "__main__":
    main()
