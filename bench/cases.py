"""What the benchmarks share: the cases of specs/*.json, their inputs, and measures of a call."""

import functools
import json
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import recurc
import torch
from peers import PEERS, Peer, Tensors
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent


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
