"""The built-in recurrences. Each returns `(out, final_state)`, and is differentiable.

The tensors of a call may have different dtypes, and any strides. A missing initial state is zero.
In the shapes below, B is the batch, T is time, H counts heads and D counts channels. G is any
divisor of H: each of a tensor's G heads is then shared by H / G neighbouring heads, as in
grouped-query attention. Behind each function is the custom op `torch.ops.recurc.NAME`.

They all take these by keyword:
    cu_seqlens: The offsets of sequences that are packed along time. The batch is then 1, with a
        state for each sequence. Tokens outside every sequence are padding, and get zeros.
    slots: Makes the state a pool of state slots, which is updated in place and returned. See
        `recurc.Slots`.
    parallel: Says that the tokens are this rank's segment of longer sequences. See
        `recurc.ContextParallel`.
"""

import math
from importlib.resources import files
from typing import Any, NamedTuple

from torch import Tensor

from recurc import settings
from recurc.operator import BUILTINS, from_text, load
from recurc.parallel import ContextParallel
from recurc.shortcut import with_shortcuts
from recurc.slots import Slots

_OPERATORS = {name: load(name) for name in BUILTINS}
_GATED_NORM = from_text("gated_norm", files("recurc").joinpath("gated_norm.mlir").read_text())


class Mamba3State(NamedTuple):
    """Everything that Mamba-3 carries from one token to the next."""

    ssm: Tensor  #: [B, H, P, N]
    angle: Tensor  #: [B, H, R], from 0 to 2π
    k: Tensor  #: [B, H, N], the last key, biased and rotated
    v: Tensor  #: [B, H, P], the last value


def _run(
    name: str, slots: Slots | None, parallel: ContextParallel | None, arguments: dict[str, Any]
) -> dict[str, Tensor]:
    operator = _OPERATORS[name]
    tensors, options = operator._split_arguments(arguments)
    return operator._apply(tensors, options, slots, parallel, True, settings.current)


@with_shortcuts
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    activation: bool = False,
    channels_first: bool = False,
    cu_seqlens: Tensor | None = None,
    slots: Slots | None = None,
    parallel: ContextParallel | None = None,
) -> tuple[Tensor, Tensor]:
    """A causal depthwise convolution, followed by silu if `activation` is set.

    x is [B, T, D], or [B, D, T] if `channels_first`. weight is [D, W], and its last column
    multiplies the current token. The state is [B, D, S]: the last S inputs, oldest first, where S
    is W - 1 or W.
    """
    arguments = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "state": state,
        "activation": activation,
        "channels_first": channels_first,
        "cu_seqlens": cu_seqlens,
    }
    results = _run("causal_conv1d", slots, parallel, arguments)
    return results["out"], results["final_state"]


@with_shortcuts
def selective_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    dt_softplus: bool = False,
    channels_first: bool = False,
    cu_seqlens: Tensor | None = None,
    slots: Slots | None = None,
    parallel: ContextParallel | None = None,
) -> tuple[Tensor, Tensor]:
    """Mamba-1: s = exp(Δ a) s + Δ x b, and out = (s·c + d x) silu(z), where Δ is dt + dt_bias.

    x, dt and z are [B, T, D]; b and c [B, T, G, N]; a [D, N]; the state [B, D, N]. With
    `channels_first`, time is the last axis of each.
    """
    arguments = {
        "x": x,
        "dt": dt,
        "a": a,
        "b": b,
        "c": c,
        "d": d,
        "z": z,
        "dt_bias": dt_bias,
        "state": state,
        "dt_softplus": dt_softplus,
        "channels_first": channels_first,
        "cu_seqlens": cu_seqlens,
    }
    results = _run("selective_scan", slots, parallel, arguments)
    return results["out"], results["final_state"]


@with_shortcuts
def ssd(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    cu_seqlens: Tensor | None = None,
    slots: Slots | None = None,
    parallel: ContextParallel | None = None,
) -> tuple[Tensor, Tensor]:
    """Mamba-2: S = exp(Δ a) S + Δ x bᵀ, and out = (S c + d x) silu(z), where Δ is dt + dt_bias.

    x and z are [B, T, H, P]; dt [B, T, H]; b and c [B, T, G, N]; a and dt_bias [H]; d [H] or
    [H, P]; the state [B, H, P, N].
    """
    arguments = {
        "x": x,
        "dt": dt,
        "a": a,
        "b": b,
        "c": c,
        "d": d,
        "z": z,
        "dt_bias": dt_bias,
        "state": state,
        "dt_softplus": dt_softplus,
        "cu_seqlens": cu_seqlens,
    }
    if len(dt_limit) != 2:
        raise ValueError(f"dt_limit is {dt_limit}; expected (least, most)")
    limits = {"dt_limit.min": dt_limit[0], "dt_limit.max": dt_limit[1]}
    results = _run("ssd", slots, parallel, arguments | limits)
    return results["out"], results["final_state"]


@with_shortcuts
def mamba3_siso(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    dt: Tensor,
    trap: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    angles: Tensor,
    d: Tensor | None = None,
    z: Tensor | None = None,
    state: Mamba3State | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    slots: Slots | None = None,
    parallel: ContextParallel | None = None,
) -> tuple[Tensor, Mamba3State]:
    """Mamba-3, single-input single-output. It applies sigmoid to `trap` and tanh to `angles`.

    q and k are [B, T, G, N]; v and z [B, T, H, P]; log_decay, dt and trap [B, T, H]; the biases
    [H, N]; angles [B, T, G, R], whose G may differ from that of q and k.
    """
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "log_decay": log_decay,
        "dt": dt,
        "trap": trap,
        "q_bias": q_bias,
        "k_bias": k_bias,
        "angles": angles,
        "d": d,
        "z": z,
        "cu_seqlens": cu_seqlens,
    }
    parts = (
        {}
        if state is None
        else {f"state.{part}": x for part, x in zip(Mamba3State._fields, state, strict=True)}
    )
    results = _run("mamba3_siso", slots, parallel, arguments | parts)
    return results["out"], Mamba3State(
        *[results[f"final_state.{part}"] for part in Mamba3State._fields]
    )


@with_shortcuts
def gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    qk_l2norm: bool = False,
    gate_activation: bool = False,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    cu_seqlens: Tensor | None = None,
    slots: Slots | None = None,
    parallel: ContextParallel | None = None,
) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet-2: S̄ = exp(g) S, S = S̄ + k (w v - S̄ᵀ(b k))ᵀ, and out = scale Sᵀq.

    g is the log decay, b is the erase gate and w is the write gate. q, k, g and b are [B, T, G, K],
    and each may have a different G; v and w are [B, T, H, V]; the state is [B, H, K, V].

    Args:
        scale: K^-½ by default.
        qk_l2norm: Scales q and k to unit length first.
        gate_activation: Treats g as a raw gate. With A = exp(a_log) and x = g + dt_bias, the log
            decay is then -A softplus(x), or lower_bound · sigmoid(A x) if `lower_bound` is given.
            Without this flag, passing `a_log`, `dt_bias` or `lower_bound` is an error.
    """
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "b": b,
        "w": w,
        "state": state,
        "scale": scale,
        "qk_l2norm": qk_l2norm,
        "gate_activation": gate_activation,
        "a_log": a_log,
        "dt_bias": dt_bias,
        "lower_bound": lower_bound,
        "cu_seqlens": cu_seqlens,
    }
    results = _run("gdn2", slots, parallel, arguments)
    return results["out"], results["final_state"]


@with_shortcuts
def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    qk_l2norm: bool = False,
    gate_activation: bool = False,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    cu_seqlens: Tensor | None = None,
    slots: Slots | None = None,
    parallel: ContextParallel | None = None,
) -> tuple[Tensor, Tensor]:
    """Kimi delta attention: `gdn2` where one gate `beta`, [B, T, G], both erases and writes."""
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "beta": beta,
        "state": state,
        "scale": scale,
        "qk_l2norm": qk_l2norm,
        "gate_activation": gate_activation,
        "a_log": a_log,
        "dt_bias": dt_bias,
        "lower_bound": lower_bound,
        "cu_seqlens": cu_seqlens,
    }
    results = _run("kda", slots, parallel, arguments)
    return results["out"], results["final_state"]


@with_shortcuts
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    qk_l2norm: bool = False,
    gate_activation: bool = False,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    cu_seqlens: Tensor | None = None,
    slots: Slots | None = None,
    parallel: ContextParallel | None = None,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule: `kda` with one log decay for each head, so g is [B, T, G]."""
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "beta": beta,
        "state": state,
        "scale": scale,
        "qk_l2norm": qk_l2norm,
        "gate_activation": gate_activation,
        "a_log": a_log,
        "dt_bias": dt_bias,
        "lower_bound": lower_bound,
        "cu_seqlens": cu_seqlens,
    }
    results = _run("gated_delta_rule", slots, parallel, arguments)
    return results["out"], results["final_state"]


@with_shortcuts
def gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    slots: Slots | None = None,
    parallel: ContextParallel | None = None,
) -> tuple[Tensor, Tensor]:
    """Gated linear attention: S = exp(g) S + k vᵀ, which is `gdn2` with b = 0 and w = 1."""
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "state": state,
        "scale": scale,
        "cu_seqlens": cu_seqlens,
    }
    results = _run("gla", slots, parallel, arguments)
    return results["out"], results["final_state"]


@with_shortcuts
def gated_norm(
    x: Tensor, z: Tensor, weight: Tensor | None = None, *, eps: float = 1e-5, sigmoid: bool = False
) -> Tensor:
    """x / rms(x) · weight · silu(z) in one kernel: the gated norm that follows many recurrences.

    It has no state, so it returns only its output, and takes no `cu_seqlens`, `slots` or
    `parallel`.

    Args:
        x: [B, T, H, V], as is z. Each head is normalized separately, along V.
        weight: [G, V].
        sigmoid: Gates by sigmoid(z) instead of silu(z).
    """
    return _GATED_NORM(x=x, z=z, weight=weight, eps=eps, sigmoid=sigmoid)["out"]
