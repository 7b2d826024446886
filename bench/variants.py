"""Times two recurrences that are not built in, per byte moved, beside the nearest built-ins."""

import json
from collections.abc import Callable

import recurc
import torch
from cases import Case, train
from peers import Tensors
from timing import milliseconds
from torch import Tensor


def gated_retention(S: Tensor, q: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The key is what the gate lets go of."""
    keep = torch.sigmoid(g + 4)
    S = keep[:, None] * S + torch.outer(1 - keep, v)
    return S, q @ S


def normalized_delta(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    k = k / torch.sqrt(k @ k + 1e-6)
    S = torch.sigmoid(g + 4) * S
    S = S + torch.outer(k, beta * (v - k @ S))
    return S, q @ S


def terabytes_per_second(run: Callable[[Tensors], Tensor], inputs: Tensors) -> list[float]:
    """Forward, and in training."""
    direction = torch.randn_like(run(inputs))
    read, written = sum(x.nbytes for x in inputs.values()), direction.nbytes
    forward = (read + written) / milliseconds(lambda: run(inputs))
    training = (3 * read + 2 * written) / milliseconds(lambda: train(run, inputs, direction))
    return [round(x / 1e9, 2) for x in (forward, training)]


def measure(step: Callable[..., tuple[Tensor, Tensor]], name: str, names: str) -> dict[str, object]:
    case = Case(name)
    inputs, builtin = case.draw(), case.peer.load(is_ours=True)
    state = torch.zeros([case.sizes[axis] for axis in "BHKV"], device="cuda")
    own = {x: inputs[x] for x in names.split()}
    return {
        step.__name__: terabytes_per_second(
            lambda x: recurc.scan(step, state, *x.values())[1], own
        ),
        name: terabytes_per_second(lambda x: case.peer.call(builtin, x), inputs),
    }


def main() -> None:
    print(json.dumps(measure(gated_retention, "gla", "q v g")))
    print(json.dumps(measure(normalized_delta, "gdn", "q k v g beta")))


if __name__ == "__main__":
    main()
