"""jax-linear-attention (jla) behind recurc's names and layouts. It is in JAX, unlike other peers.

Its ops are asked for their Mosaic GPU kernels by name, since they would otherwise fall back to
plain JAX in silence. They return no final state.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import torch
from jla import ops
from jla.layers import mamba2_fused
from jla.ops.mosaic_gpu import mamba3_fused, short_conv
from peers import Tensors, document_numbers
from timing import CALLS_IN_GRAPH, REPLAYS
from torch import Tensor

Array = Any
Arrays = dict[str, Array]
KERNELS = "mosaic_gpu"
#: The inputs of mamba1 that recurc takes channels-first. jla takes only channels-last.
CHANNELS_FIRST = ("x", "dt", "b", "c", "z")


def conv(x: Arrays) -> Array:
    return short_conv.short_conv(x["x"], x["weight"], x["bias"], activation=True)


def mamba1(x: Arrays) -> Array:
    b, c = (x[name].squeeze(2) for name in "bc")
    others = {name: x[name] for name in ("dt", "a", "d", "z", "dt_bias")}
    return ops.linear_attention("mamba1", c, b, x["x"], impl=KERNELS, dt_softplus=True, **others)[0]


def ssd(x: Arrays, segment_ids: Array = None) -> Array:
    """With the options of jla's Mamba-2 layer. Its kernels leave softplus and the skip to XLA."""
    dt = jax.nn.softplus(x["dt"].astype("float32") + x["dt_bias"])
    values = (x["x"] * dt[..., None]).astype(x["x"].dtype)
    scanned = mamba2_fused.ssd_core(
        *(values, dt * x["a"], x["b"], x["c"]),
        segment_ids=segment_ids,
        impl=KERNELS,
        chunk_size=64,
        grouped_key_grads=True,
        v_parts=(x["x"], dt),
    )
    return (scanned + x["d"].astype("float32")[:, None] * x["x"]).astype(scanned.dtype)


def mamba3(x: Arrays) -> Array:
    names = ("q", "k", "v", "log_decay", "dt", "trap", "q_bias", "k_bias", "angles", "d", "z")
    return mamba3_fused.mamba3_siso_fused(*(x[name] for name in names))[0]


def attention(kind: str, x: Arrays, **options: Any) -> Array:
    return ops.linear_attention(kind, impl=KERNELS, **x, **options)[0]


#: By the name of recurc's spec.
CALLS: dict[str, Callable[..., Array]] = {
    "causal_conv1d": conv,
    "selective_scan": mamba1,
    "ssd": ssd,
    "mamba3_siso": mamba3,
    "gated_delta_rule": functools.partial(attention, "gated_deltanet"),
    **{kind: functools.partial(attention, kind) for kind in ("kda", "gdn2", "gla")},
}


@functools.cache
def programs(spec: str, is_normed: bool) -> tuple[Any, Any]:
    """The forward pass and the training step, each jitted as one program."""
    flags = {"use_qk_l2norm": True} if is_normed else {}

    def infer(x: Arrays, packing: Arrays) -> Array:
        return CALLS[spec](x, **packing, **flags)

    def train(x: Arrays, packing: Arrays, direction: Array) -> tuple[Array, Arrays]:
        out, pull_back = jax.vjp(lambda leaves: infer(leaves, packing), x)
        return out, pull_back(direction)[0]

    return jax.jit(infer), jax.jit(train)


def milliseconds(work: Callable[[], object]) -> float:
    """As `timing.milliseconds`, for a call that XLA launches on a stream of its own.

    PyTorch's graphs and events cannot see that stream. Instead, JAX's asynchronous dispatch keeps
    the GPU's queue full, and the host's clock notes when each group of 4 calls ends. The result is
    the median of the 15 intervals, per call.
    """

    def launch_group() -> object:
        for _ in range(CALLS_IN_GRAPH - 1):
            work()
        return work()

    jax.block_until_ready(work())
    running, ends = launch_group(), []
    for _ in range(REPLAYS + 1):
        queued = launch_group()
        jax.block_until_ready(running)
        ends.append(time.perf_counter())
        running = queued
    jax.block_until_ready(running)
    return 1000 * statistics.median(b - a for a, b in itertools.pairwise(ends)) / CALLS_IN_GRAPH


class JaxSide:
    """Has the methods of `sides.TorchSide`."""

    has_backward = True

    def __init__(
        self, spec: str, options: dict[str, int], inputs: Tensors, offsets: Tensor | None
    ) -> None:
        self.moved = CHANNELS_FIRST if options.get("channels_first") else ()
        self.inputs = {name: self.to_jax(x, name) for name, x in inputs.items()}
        # The documents are an argument of the program, as they differ in each training step.
        self.packing = {}
        if offsets is not None:
            self.packing["segment_ids"] = self.to_jax(document_numbers(offsets), "segment_ids")
        self.infer, self.train = programs(spec, bool(options.get("qk_l2norm")))

    def to_jax(self, tensor: Tensor, name: str = "x") -> Array:
        """The output, and so its gradient, has the layout of `x`."""
        tensor = (tensor.movedim(-1, 1) if name in self.moved else tensor).contiguous()
        torch.get_device_module(tensor.device).synchronize()
        return jax.dlpack.from_dlpack(tensor)

    def to_torch(self, array: Array, name: str = "x") -> Tensor:
        tensor = torch.from_dlpack(array.block_until_ready())
        return tensor.movedim(1, -1) if name in self.moved else tensor

    def output(self) -> Tensor:
        return self.to_torch(self.infer(self.inputs, self.packing))

    def gradients(self, direction: Tensor) -> Tensors:
        _, gradients = self.train(self.inputs, self.packing, self.to_jax(direction))
        return {name: self.to_torch(x, name) for name, x in gradients.items()}

    def forward_ms(self) -> float:
        return milliseconds(functools.partial(self.infer, self.inputs, self.packing))

    def training_ms(self, direction: Tensor) -> float:
        arguments = self.inputs, self.packing, self.to_jax(direction)
        return milliseconds(functools.partial(self.train, *arguments))

    def peak_mb(self, direction: Tensor) -> float:
        """The results and the workspace that XLA plans for."""
        lowered = self.train.lower(self.inputs, self.packing, self.to_jax(direction))
        plan = lowered.compile().memory_analysis()
        return (plan.output_size_in_bytes + plan.temp_size_in_bytes) / 1e6
