"""Trains each layer through recurc and through plain PyTorch autograd, and prints JSON.

The plain layer has the same weights, and takes one token at a time. Both work in f32. Vulkan is
given CPU tensors, so its times include the copies, and its plain layer runs on the CPU.
"""

import argparse
import copy
import functools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import plain
import recurc
import torch
from recurc import nn
from torch import Tensor


class Case(NamedTuple):
    layer: "functools.partial[Any]"
    batch: int
    tokens: int
    chunk: int = 0


SMALL_MAMBA3 = functools.partial(
    nn.Mamba3,
    d_model=128,
    d_state=16,
    headdim=64,
    ngroups=4,
    rope_fraction=1.0,
    a_activation="softplus",
)
CASES = {
    "mamba3_1x32": Case(SMALL_MAMBA3, 1, 32, 32),
    "mamba3_2x64": Case(SMALL_MAMBA3, 2, 64, 32),
    "mamba3": Case(functools.partial(nn.Mamba3, d_model=768, a_activation="softplus"), 1, 1024),
    "mamba2": Case(functools.partial(nn.Mamba2, d_model=768), 1, 1024),
    "mamba1": Case(functools.partial(nn.Mamba1, d_model=768), 1, 1024),
    "gdn2": Case(functools.partial(nn.GatedDeltaNet2, hidden_size=2048), 1, 1024),
}


def timed(work: Callable[[], Any], device: str) -> tuple[Any, float]:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return result, 1000 * (time.perf_counter() - start)


def train(
    layer: Any, u: Tensor, warmups: int, repetitions: int
) -> tuple[dict[str, float], dict[str, Tensor]]:
    """The median times, and what one step computes."""
    first, last = ("in_proj", "out_proj") if hasattr(layer, "in_proj") else ("v_proj", "o_proj")
    direction, times = torch.cos(3 * u.detach()), []
    for _ in range(warmups + repetitions):
        layer.zero_grad()
        u.grad = None
        (out, state), forward = timed(lambda: layer(u), u.device.type)
        _, backward = timed(functools.partial(out.backward, direction), u.device.type)
        times.append((forward, backward))
    forward, backward = map(statistics.median, zip(*times[warmups:], strict=True))
    results = {"output": out, **{f"state.{name}": x for name, x in state._asdict().items()}}
    results |= {
        "grad_input": u.grad,
        **{f"grad_{name}": getattr(layer, name).weight.grad for name in (first, last)},
    }
    speed = u.shape[0] * u.shape[1] * 1000 / (forward + backward)
    return {"forward_ms": forward, "backward_ms": backward, "tokens_per_s": speed}, results


def errors(name: str, got: Tensor, want: Tensor) -> dict[str, float]:
    difference = got.detach().double() - want.detach()
    if name == "state.angle":
        difference = (difference + torch.pi) % (2 * torch.pi) - torch.pi
    size = difference.abs()
    return {
        "max_abs": float(size.max()),
        "mean_abs": float(size.mean()),
        "rmse": float(size.square().mean().sqrt()),
    }


def measure(case: Case, backend: str, warmups: int, repetitions: int) -> dict[str, Any]:
    torch.manual_seed(0)
    device = "cuda" if backend == "cuda" else "cpu"
    layer = case.layer().to(device)
    reference = copy.deepcopy(layer)
    reference.ops = plain
    width = case.layer.keywords.get("d_model") or case.layer.keywords["hidden_size"]
    u = torch.randn(case.batch, case.tokens, width, device=device, requires_grad=True)
    with recurc.configure(chunk=case.chunk, backend="vulkan" if backend == "vulkan" else "auto"):
        ours, got = train(layer, u, warmups, repetitions)
    theirs, want = train(reference, u, warmups, repetitions)
    return {
        "compiled": ours,
        "plain": theirs,
        "forward_speedup": theirs["forward_ms"] / ours["forward_ms"],
        "backward_speedup": theirs["backward_ms"] / ours["backward_ms"],
        "errors": {name: errors(name, x, want[name]) for name, x in got.items()},
    }


def main() -> None:
    present = list(dict.fromkeys(x["backend"] for x in recurc.devices()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--backends", nargs="+", default=present, choices=present)
    parser.add_argument("--warmups", type=int, default=1)
    parser.add_argument("--repetitions", type=int, default=5)
    given = parser.parse_args()
    if unknown := set(given.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; expected some of {list(CASES)}")
    if given.warmups < 0 or given.repetitions < 1:
        parser.error("there must be at least one repetition, and no fewer than zero warm-ups")
    report = [
        {
            "case": name,
            "layer": {"class": CASES[name].layer.func.__name__, **CASES[name].layer.keywords},
            "batch": CASES[name].batch,
            "tokens": CASES[name].tokens,
            "chunk": CASES[name].chunk or "auto",
            "warmups": given.warmups,
            "repetitions": given.repetitions,
            "backends": {
                x: measure(CASES[name], x, given.warmups, given.repetitions) for x in given.backends
            },
        }
        for name in given.cases
    ]
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
