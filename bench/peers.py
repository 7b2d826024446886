"""The hand-written kernels that people use today, each behind recurc's names and layouts.

recurc's drop-ins have the same signatures, so one adapter serves both.
"""

import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# fla would hand its calls to FlashQLA, which has a line of its own.
os.environ.setdefault("FLA_FLASH_QLA", "0")

Tensors = dict[str, Tensor]
Function = Callable[..., Any]
#: The packages that have no `Peer`. jla's adapters are in jla_peer.py.
OURS, JLA = "recurc", "jla"


def document_numbers(offsets: Tensor) -> Tensor:
    """The document of each token of a packed row, as [1, T]."""
    return torch.repeat_interleave(offsets.diff())[None].int()


class Peer(NamedTuple):
    spec: str
    module: str
    function: str
    #: Takes that function and the spec's inputs, and returns the spec's `out`.
    call: Callable[[Function, Tensors], Tensor]
    #: What is done to the inputs once, outside the timing.
    adapt: Callable[[Tensors], Tensors] = dict
    has_backward: bool = True

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def load(self, is_ours: bool) -> Function:
        """The peer's function, or recurc's drop-in for it."""
        module = importlib.import_module("recurc.compat" if is_ours else self.module)
        return getattr(module, self.function)

    def packing(self, offsets: Tensor) -> Tensors:
        """The keyword that tells the function where the documents of a packed row begin."""
        if self.package == "mamba_ssm":
            return {"seq_idx": document_numbers(offsets)}
        return {"cu_seqlens": offsets}


def conv(function: Function, x: Tensors) -> Tensor:
    return function(x["x"].mT, x["weight"], x["bias"], activation="silu").mT


def mamba1(function: Function, x: Tensors) -> Tensor:
    return function(*(x[name] for name in ("x", "dt", "a", "b", "c", "d", "z", "dt_bias")), True)


def ssd(function: Function, x: Tensors) -> Tensor:
    inputs = (x[name] for name in ("x", "dt", "a", "b", "c"))
    return function(*inputs, 256, D=x["d"], dt_bias=x["dt_bias"], dt_softplus=True)


def ssd_decode(function: Function, x: Tensors) -> Tensor:
    return function(
        *(x[name] for name in ("state", "x", "dt", "a", "b", "c", "d")), None, x["dt_bias"], True
    )


def mamba3(function: Function, x: Tensors) -> Tensor:
    scalars = (x[name].mT for name in ("log_decay", "dt", "trap"))
    return function(
        x["q"], x["k"], x["v"], *scalars, x["q_bias"], x["k_bias"], x["angles"], x["d"], x["z"]
    )


def delta(*gates: str) -> Callable[[Function, Tensors], Tensor]:
    def call(function: Function, x: Tensors) -> Tensor:
        inputs = (x[name] for name in ("q", "k", "v", "g", *gates))
        return function(*inputs, initial_state=x.get("state"), output_final_state=True)[0]

    return call


def one_token(inputs: Tensors) -> Tensors:
    width, size = inputs["state"].shape[2:]
    token = {name: inputs[name][:, 0] for name in ("x", "dt", "b", "c")}
    spread = {
        name: x[..., None].expand(*x.shape, width)
        for name, x in (inputs | token).items()
        if name in ("dt", "d", "dt_bias")
    }
    return inputs | token | spread | {"a": inputs["a"][:, None, None].expand(-1, width, size)}


def pack(x: Tensors) -> Tensors:
    batch, tokens = x["v"].shape[:2]
    offsets = tokens * torch.arange(batch + 1, device=x["v"].device)
    gates = {"decay": x["g"].exp(), "beta": x["beta"].float()}
    return {name: y.flatten(0, 1) for name, y in (x | gates).items()} | {"offsets": offsets}


def packed_delta(function: Function, x: Tensors) -> Tensor:
    inputs = (x[name] for name in ("q", "k", "v", "decay", "beta"))
    tokens = len(x["v"]) // (len(x["offsets"]) - 1)
    return function(*inputs, output_final_state=True, cu_seqlens=x["offsets"], max_seqlen=tokens)[0]


TRITON = "mamba_ssm.ops.triton"
GDN = Peer("gated_delta_rule", "fla.ops.gated_delta_rule", "chunk_gated_delta_rule", delta("beta"))
PEERS = {
    "conv": Peer("causal_conv1d", "causal_conv1d", "causal_conv1d_fn", conv),
    "mamba1": Peer(
        "selective_scan", "mamba_ssm.ops.selective_scan_interface", "selective_scan_fn", mamba1
    ),
    "ssd": Peer("ssd", f"{TRITON}.ssd_combined", "mamba_chunk_scan_combined", ssd),
    "mamba3": Peer(
        "mamba3_siso", f"{TRITON}.mamba3.mamba3_siso_combined", "mamba3_siso_combined", mamba3
    ),
    "gdn": GDN,
    "gdn_long": GDN,
    "kda": Peer("kda", "fla.ops.kda", "chunk_kda", delta("beta")),
    "gdn2": Peer("gdn2", "fla.ops.gdn2", "chunk_gdn2", delta("b", "w")),
    "gla": Peer("gla", "fla.ops.gla", "chunk_gla", delta()),
    "ssd_decode": Peer(
        "ssd", f"{TRITON}.selective_state_update", "selective_state_update", ssd_decode, one_token
    ),
    "gdn2_decode": Peer("gdn2", "fla.ops.gdn2", "fused_recurrent_gdn2", delta("b", "w")),
}
DECODES = ("ssd_decode", "gdn2_decode")
#: Faster kernels for some cases, which fewer people use.
FLASH_QLA = GDN._replace(module="flash_qla")
FLASH_INFER = GDN._replace(
    module="flashinfer.gdn_prefill", call=packed_delta, adapt=pack, has_backward=False
)
RIVALS = {"gdn": [FLASH_QLA, FLASH_INFER], "gdn_long": [FLASH_QLA, FLASH_INFER]}


def packages(case: str, is_plain: bool) -> list[str]:
    """Those to time on a case of specs/*.json. It is plain if no size or option is changed."""
    rivals = [x.package for x in RIVALS.get(case, []) if is_plain or x is not FLASH_INFER]
    # jla has no kernels for one token.
    return [OURS, PEERS[case].package, *rivals, *([] if case in DECODES else [JLA])]
