"""Times a gated delta rule with its neighbours in a layer: as separate calls, and as one step."""

import functools
import json
from collections.abc import Callable

import recurc
import torch
from cases import Case, relative_error, train
from peers import Tensors
from recurc import ops
from timing import milliseconds
from torch import Tensor
from torch.nn import functional

SIZES = {"B": 4, "T": 4096, "H": 32, "Hq": 32, "Hk": 32}
TAPS = 4
States = tuple[Tensor, ...]


def delta(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> States:
    q, k = (x * torch.rsqrt(x @ x + 1e-6) for x in (q, k))
    S = g.exp() * S
    S = S + torch.outer(k, beta * (v - k @ S))
    return S, q @ S


def with_norm(S: Tensor, z: Tensor, *tokens: Tensor) -> tuple[Tensor, Tensor]:
    S, out = delta(S, *tokens)
    return S, functional.rms_norm(out, out.shape, eps=1e-5) * functional.silu(z)


def with_convolution(
    states: States, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *taps: Tensor
) -> tuple[States, Tensor]:
    """The states are the matrix, and the last three values. The taps are the oldest first."""
    window = (*states[1:], v)
    v = functional.silu(functools.reduce(torch.add, map(torch.mul, taps, window)))
    S, out = delta(states[0], q, k, v, g, beta)
    return (S, *window[1:]), out


def core(x: Tensors) -> list[Tensor]:
    return [x[name] for name in ("q", "k", "v", "g", "beta")]


def zeros(x: Tensors, *axes: str) -> Tensor:
    batch, _, heads, _ = x["v"].shape
    return torch.zeros(batch, heads, *(x[name].shape[3] for name in axes), device=x["v"].device)


def scan(x: Tensors) -> Tensor:
    return ops.gated_delta_rule(*core(x), scale=1.0, qk_l2norm=True)[0]


def norm_apart(x: Tensors) -> Tensor:
    return ops.gated_norm(scan(x), x["z"])


def norm_fused(x: Tensors) -> Tensor:
    return recurc.scan(with_norm, zeros(x, "k", "v"), x["z"], *core(x))[1]


def convolution_apart(x: Tensors) -> Tensor:
    v = ops.causal_conv1d(x["v"].flatten(2), x["taps"].flatten(1).T, activation=True)[0]
    return scan(x | {"v": v.view_as(x["v"])})


def convolution_fused(x: Tensors) -> Tensor:
    states = (zeros(x, "k", "v"), *[zeros(x, "v")] * (TAPS - 1))
    return recurc.scan(with_convolution, states, *core(x), *x["taps"][:, None, None])[1]


def measure(
    extra: str, apart: Callable[[Tensors], Tensor], fused: Callable[[Tensors], Tensor]
) -> dict[str, float]:
    case = Case("gdn", **SIZES)
    inputs = case.draw()
    direction = torch.randn_like(inputs["v"])
    inputs[extra] = torch.randn_like(direction if extra == "z" else direction[0, :TAPS])
    line = {"difference": relative_error(fused(inputs), apart(inputs).cpu().double())}
    for side, run in (("apart", apart), ("fused", fused)):
        line[f"{side}_forward_ms"] = milliseconds(functools.partial(run, inputs))
        line[f"{side}_training_ms"] = milliseconds(functools.partial(train, run, inputs, direction))
    return {key: float(f"{value:.3g}") for key, value in line.items()}


def main() -> None:
    print(json.dumps({"norm": measure("z", norm_apart, norm_fused)}), flush=True)
    print(json.dumps({"convolution": measure("taps", convolution_apart, convolution_fused)}))


if __name__ == "__main__":
    main()
