"""The hand-written kernels that people use today, each behind recurc's names and layouts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Peer:
    spec: str
    package: str
    #: Takes the spec's inputs, and returns its `out`.
    run: Callable[[Tensors], torch.Tensor]


def conv(x: Tensors) -> torch.Tensor:
    from causal_conv1d import causal_conv1d_fn

    return causal_conv1d_fn(x["x"].mT, x["weight"], x["bias"], activation="silu").mT


def ssd(x: Tensors) -> torch.Tensor:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    inputs = (x[name] for name in ("x", "dt", "a", "b", "c"))
    return mamba_chunk_scan_combined(
        *inputs,
        256,
        D=x["d"][:, 0],
        dt_bias=x["dt_bias"],
        dt_softplus=True,
        return_final_states=True,
    )[0]


def fla(module: str, *names: str) -> Callable[[Tensors], torch.Tensor]:
    def run(x: Tensors) -> torch.Tensor:
        function = getattr(__import__(f"fla.ops.{module}", fromlist=["_"]), f"chunk_{module}")
        return function(
            **{name: x[name] for name in ("q", "k", "v", "g", *names)}, output_final_state=True
        )[0]

    return run


PEERS = {
    "conv": Peer("causal_conv1d", "causal_conv1d", conv),
    "ssd": Peer("ssd", "mamba_ssm", ssd),
    "gdn": Peer("gated_delta_rule", "fla", fla("gated_delta_rule", "beta")),
    "gdn2": Peer("gdn2", "fla", fla("gdn2", "b", "w")),
    "kda": Peer("kda", "fla", fla("kda", "beta")),
    "gla": Peer("gla", "fla", fla("gla")),
}
