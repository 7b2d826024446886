"""Online regression: a matrix state that learns to predict each value from its key."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, exp, outer, sigmoid

from gallery.catalog import recurrence
from gallery.draw import Draw, Drawn, States


@recurrence("chunked", lambda d: (d.state("K", "V"), (*d.qkv(), d.gate())))
def deltanet(S: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Linear Transformers Are Secretly Fast Weight Programmers (2021).

    S ← S + β k (v − Sᵀk)ᵀ
    o = Sᵀq
    """
    S = S + outer(k, beta * (v - k @ S))
    return S, q @ S


@recurrence(
    "chunked",
    lambda d: ((d.state("K", "V"), d.state(4, "K")), (*d.qkv(), d.gate(), d.parameter(4, "K"))),
)
def deltanet__short_convolution(
    state: States, q: Tensor, x: Tensor, v: Tensor, beta: Tensor, w: Tensor
) -> tuple[States, Tensor]:
    """Parallelizing Linear Transformers with the Delta Rule over Sequence Length (2024).

    as deltanet, with k = normalize(silu(Σⱼ wⱼ ⊙ xⱼ)) over the last four x
    """
    S, window = state
    window = torch.cat([window[1:], x[None]])
    k = F.normalize(F.silu((w * window).sum(0)), dim=0)
    S, out = deltanet(S, q, k, v, beta)
    return (S, window), out


@recurrence("chunked", lambda d: (d.state("K", "V"), (*d.qkv(), d.log_gate(), d.gate())))
def gated_delta(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Gated Delta Networks (2024).

    S ← exp(g) S
    S ← S + β k (v − Sᵀk)ᵀ
    o = Sᵀq
    """
    S = S * exp(g)
    S = S + outer(k, beta * (v - k @ S))
    return S, q @ S


@recurrence("chunked", lambda d: (d.state("V", "K"), (*d.qkv(), d.gate(shift=3), d.gate())))
def gated_delta__as_in_paper(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Gated Delta Networks (2024).

    S ← α S (I − β k kᵀ) + β v kᵀ
    o = S q
    """
    eye = torch.eye(len(k), dtype=k.dtype, device=k.device)
    S = S @ (alpha * (eye - beta * outer(k, k))) + beta * outer(v, k)
    return S, S @ q


def _episodes(d: Draw) -> Drawn:
    return d.state("K", "V"), (*d.qkv(), d.log_gate(), d.gate(), d.flag())


@recurrence("chunked", _episodes)
def reset_where(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, done: Tensor
) -> tuple[Tensor, Tensor]:
    """Gated Delta Networks (2024), reset between episodes as in reinforcement learning.

    as gated_delta, from S = 0 where an episode starts
    """
    return gated_delta(torch.where(done, 0.0, S), q, k, v, g, beta)


@recurrence("chunked", lambda d: (d.state("K", "V"), (*d.qkv(), d.log_gate("K"), d.gate())))
def kda(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Kimi Linear (2025).

    S ← (I − β k kᵀ) diag(exp(g)) S + β k vᵀ
    o = Sᵀq
    """
    return deltanet(exp(g)[:, None] * S, q, k, v, beta)


@recurrence(
    "chunked",
    lambda d: (
        d.state("K", "V"),
        (*d.qkv(), d.log_gate(), d.gate(), sigmoid(d.parameter()), d.parameter(scale=0.1)),
    ),
)
def comba(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, b: Tensor, d: Tensor
) -> tuple[Tensor, Tensor]:
    """Comba: Improving Bilinear RNNs with Closed-loop Control (2025).

    S ← (exp(g) I − b β k kᵀ) S + β k vᵀ
    o = Sᵀ(q − d k)
    """
    S = exp(g) * S + beta * outer(k, v - b * (k @ S))
    return S, (q - d * k) @ S


@recurrence(
    "chunked", lambda d: (d.state("V", "K"), (*d.qkv(), d.token("K"), d.token("K"), d.gate("K")))
)
def rwkv7(
    S: Tensor, r: Tensor, k: Tensor, v: Tensor, w: Tensor, kappa: Tensor, a: Tensor
) -> tuple[Tensor, Tensor]:
    """RWKV-7 "Goose" with Expressive Dynamic State Evolution (2025).

    S ← S (diag(w) − κ (a ⊙ κ)ᵀ) + v kᵀ
    o = S r
    """
    w = exp(-math.exp(-0.5) * sigmoid(w))
    kappa = F.normalize(kappa, dim=-1)
    S = S @ (torch.diag(w) - outer(kappa, a * kappa)) + outer(v, k)
    return S, S @ r


def _products(n: int) -> Callable[[Draw], Drawn]:
    return lambda d: (
        d.state("K", "V"),
        (d.unit("K"), d.unit(n, "K"), d.token(n, "V"), d.log_gate(), 2 * d.gate(n)),
    )


@recurrence("chunked", _products(2))
def delta_product2(
    S: Tensor, q: Tensor, ks: Tensor, vs: Tensor, g: Tensor, betas: Tensor
) -> tuple[Tensor, Tensor]:
    """DeltaProduct (2025).

    S ← exp(g) S
    S ← S + βⱼ kⱼ (vⱼ − Sᵀkⱼ)ᵀ, for j = 1, 2
    o = Sᵀq
    """
    S = S * exp(g)
    for k, v, beta in zip(ks, vs, betas, strict=True):
        S = S + outer(k, beta * (v - k @ S))
    return S, q @ S


@recurrence("chunked", _products(3))
def delta_product3(
    S: Tensor, q: Tensor, ks: Tensor, vs: Tensor, g: Tensor, betas: Tensor
) -> tuple[Tensor, Tensor]:
    """DeltaProduct (2025).

    as delta_product2, for j = 1, 2, 3
    """
    return delta_product2(S, q, ks, vs, g, betas)


@recurrence(
    "chunked",
    lambda d: (d.state("K", "V"), (d.unit("K"), d.unit("K"), d.unit("V"), d.log_gate(), d.gate())),
)
def oja(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Oja's A Simplified Neuron Model as a Principal Component Analyzer (1982), with a decay.

    S ← exp(g) S
    S ← S + β (k − S v) vᵀ
    o = Sᵀq
    """
    S = S * exp(g)
    S = S + beta * outer(k - S @ v, v)
    return S, q @ S


@recurrence(
    "chunked",
    lambda d: (
        (d.state("K", "V"), d.state("K", "V")),
        (*d.qkv(), d.gate(shift=-3), d.gate(), d.gate(shift=-2)),
    ),
)
def titans(
    state: States, q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, eta: Tensor, theta: Tensor
) -> tuple[States, Tensor]:
    """Titans: Learning to Memorize at Test Time (2024), with a linear memory.

    S ← η S − θ k (Mᵀk − v)ᵀ
    M ← (1 − α) M + S
    o = Mᵀq
    """
    M, S = state
    S = eta * S - theta * outer(k, k @ M - v)
    M = (1 - alpha) * M + S
    return (M, S), q @ M


def _mesa(d: Draw) -> Drawn:
    return (d.eye() * 0.1, d.state("K", "V")), (
        *d.qkv(),
        d.log_gate(),
        d.gate(),
        sigmoid(d.parameter("K")) + 0.25,
    )


@recurrence("chunked", _mesa)
def mesanet__three_cg_steps(
    state: States, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, lam: Tensor
) -> tuple[States, Tensor]:
    """MesaNet (2025).

    G ← exp(g) G + β k kᵀ
    S ← exp(g) S + β k vᵀ
    o = Sᵀ(G + diag(λ))⁻¹q, by three steps of conjugate gradients
    """
    G, S = state
    G, S = exp(g) * G + beta * outer(k, k), exp(g) * S + beta * outer(k, v)
    x, r, p = torch.zeros_like(q), q, q
    for _ in range(3):
        Ap, before = G @ p + lam * p, r @ r
        size = before / (p @ Ap + 1e-5)
        x, r = x + size * p, r - size * Ap
        p = r + (r @ r) / (before + 1e-5) * p
    return (G, S), x @ S
