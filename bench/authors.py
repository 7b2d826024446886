"""Times each layer of recurc.nn beside the authors' own, with the same weights, in bf16.

Those come from mamba-ssm and flash-linear-attention.
"""

import argparse
import functools
import importlib
import json
from collections.abc import Iterator
from typing import Any

import torch
from cases import collect
from recurc import nn
from timing import milliseconds
from torch import Tensor

BATCH, TOKENS = 4, 4096
#: Ours, the authors' module and class, and the model's width.
LAYERS: dict[str, tuple[Any, str, str, int]] = {
    "mamba1": (nn.Mamba1, "mamba_ssm.modules.mamba_simple", "Mamba", 2560),
    "mamba2": (nn.Mamba2, "mamba_ssm.modules.mamba2", "Mamba2", 2560),
    "mamba3": (
        lambda width: nn.Mamba3(width, a_activation="softplus"),
        "mamba_ssm.modules.mamba3",
        "Mamba3",
        1024,
    ),
    "gdn2": (nn.GatedDeltaNet2, "fla.layers.gdn2", "GatedDeltaNet2", 2048),
}


def forward(layer: Any, u: Tensor) -> Tensor:
    out = layer(u)
    return out[0] if isinstance(out, tuple) else out


def train(layer: Any, u: Tensor, direction: Tensor) -> tuple[Tensor, ...]:
    """Leaves are made anew, since a graph cannot be captured with those of another stream."""
    u = u.detach().requires_grad_()
    weights = {name: x.detach().requires_grad_() for name, x in layer.named_parameters()}
    out = forward(functools.partial(torch.func.functional_call, layer, weights), u)
    return torch.autograd.grad(out, [u, *weights.values()], direction)


def difference(x: Tensor, y: Tensor) -> float:
    return float((x.detach().float() - y.detach()).norm() / y.detach().float().norm())


def measure(name: str) -> Iterator[tuple[str, float]]:
    make, module, kind, width = LAYERS[name]
    torch.manual_seed(0)
    theirs = getattr(importlib.import_module(module), kind)(width).to("cuda", torch.bfloat16)
    ours = make(width).to("cuda", torch.bfloat16)
    ours.load_state_dict(theirs.state_dict())
    u, direction = torch.randn(2, BATCH, TOKENS, width, device="cuda", dtype=torch.bfloat16)

    yield "difference", difference(forward(ours, u), forward(theirs, u))
    yield "gradient_difference", difference(*(train(x, u, direction)[0] for x in (ours, theirs)))
    for side, layer in (("recurc", ours), ("authors", theirs)):
        with torch.no_grad():
            yield f"{side}_forward_ms", milliseconds(functools.partial(forward, layer, u))
        yield f"{side}_training_ms", milliseconds(functools.partial(train, layer, u, direction))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=list(LAYERS), help=", ".join(LAYERS))
    names = parser.parse_args().layers
    if unknown := set(names) - set(LAYERS):
        parser.error(f"unknown layers {sorted(unknown)}; expected some of {list(LAYERS)}")
    for name in names:
        print(json.dumps({"layer": name} | collect(measure(name), is_ours=False)), flush=True)


if __name__ == "__main__":
    main()
