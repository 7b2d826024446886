"""Linear attention: a matrix state that decays, and gains the outer product of key and value."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, exp, outer, sigmoid

from gallery.catalog import recurrence
from gallery.draw import Draw, Drawn, States


def _normalized(d: Draw) -> Drawn:
    return (d.state("K", "V"), d.state("K").abs() + 1), (
        d.token("K", scale=0.5),
        d.token("K", scale=0.5),
        d.token("V"),
    )


@recurrence("chunked", _normalized)
def linear_attention(state: States, q: Tensor, k: Tensor, v: Tensor) -> tuple[States, Tensor]:
    """Transformers are RNNs (2020).

    S ← S + φ(k) vᵀ
    z ← z + φ(k)
    o = Sᵀφ(q) / zᵀφ(q), with φ = elu + 1
    """
    S, z = state
    q, k = F.elu(q) + 1, F.elu(k) + 1
    S, z = S + outer(k, v), z + k
    return (S, z), (q @ S) / (q @ z + 1e-6)


def _taylor(x: Tensor) -> Tensor:
    return torch.cat([x.new_ones(1), x, outer(x, x).flatten() / math.sqrt(2)])


@recurrence(
    "chunked",
    lambda d: ((d.state(73, "V"), d.state(73, scale=0.01)), (d.unit(8), d.unit(8), d.token("V"))),
)
def based(state: States, q: Tensor, k: Tensor, v: Tensor) -> tuple[States, Tensor]:
    """Simple Linear Attention Language Models Balance the Recall-Throughput Tradeoff (2024).

    S ← S + φ(k) vᵀ
    z ← z + φ(k)
    o = Sᵀφ(q) / zᵀφ(q), with φ(x) = (1, x, x ⊗ x / √2)
    """
    S, z = state
    q, k = _taylor(q), _taylor(k)
    S, z = S + outer(k, v), z + k
    return (S, z), (q @ S) / (q @ z + 1e-6)


@recurrence(
    "chunked",
    lambda d: (d.state(16, 16, "V"), (d.unit(16), d.unit(16), d.token("V"), d.log_gate())),
)
def power_attention(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Scaling Context Requires Rethinking Attention (2025).

    S ← exp(g) S + k ⊗ k ⊗ v
    o = Σᵢⱼ qᵢ qⱼ Sᵢⱼ

    This is degree 2, with the full tensor power and no normalizer.
    """
    S = exp(g) * S + torch.einsum("a,b,v->abv", k, k, v)
    return S, torch.einsum("abv,a,b->v", S, q, q)


@recurrence("chunked", lambda d: (d.state("K", "V"), (*d.qkv(), sigmoid(d.parameter(shift=3)))))
def retnet(S: Tensor, q: Tensor, k: Tensor, v: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    """Retentive Network (2023).

    S ← γ S + k vᵀ
    o = Sᵀq
    """
    S = gamma * S + outer(k, v)
    return S, q @ S


@recurrence("chunked", lambda d: (d.state("K", "V"), (*d.qkv(), d.token("K"))))
def gla(S: Tensor, q: Tensor, k: Tensor, v: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """Gated Linear Attention Transformers with Hardware-Efficient Training (2023).

    S ← diag(σ(a)^(1/16)) S + k vᵀ
    o = Sᵀq
    """
    alpha = sigmoid(a) ** (1 / 16)
    S = alpha[:, None] * S + outer(k, v)
    return S, q @ S


@recurrence(
    "chunked",
    lambda d: (d.complex_state("K", "V"), (*d.qkv(), d.token("K", shift=3), d.token("K"))),
)
def gateloop(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, gamma: Tensor, theta: Tensor
) -> tuple[Tensor, Tensor]:
    """GateLoop (2023).

    S ← diag(σ(γ) exp(iθ)) S + k vᵀ
    o = Re Sᵀq
    """
    a = torch.polar(sigmoid(gamma), theta)
    S = a[:, None] * S + outer(k, v)
    return S, q @ S.real


@recurrence(
    "chunked",
    lambda d: (
        d.state("K", "V"),
        (d.unit("K"), d.token("K", shift=2), d.token("V"), sigmoid(d.parameter("K"))),
    ),
)
def hgrn2(S: Tensor, q: Tensor, f: Tensor, v: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """HGRN2: Gated Linear RNNs with State Expansion (2024).

    S ← diag(f) S + (1 − f) vᵀ
    o = Sᵀq
    """
    f = floor + (1 - floor) * sigmoid(f)
    S = f[:, None] * S + outer(1 - f, v)
    return S, q @ S


@recurrence(
    "chunked",
    lambda d: (d.state("K", "V"), (*d.qkv(), d.parameter("K", shift=-3), d.parameter("K"))),
)
def rwkv5(
    S: Tensor, r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor
) -> tuple[Tensor, Tensor]:
    """Eagle and Finch (2024).

    o = (S + diag(u) k vᵀ)ᵀr
    S ← diag(exp(−exp(w))) S + k vᵀ
    """
    kv = outer(k, v)
    out = r @ (S + u[:, None] * kv)
    return exp(-exp(w))[:, None] * S + kv, out


@recurrence(
    "chunked", lambda d: (d.state("K", "V"), (*d.qkv(), d.token("K", shift=-3), d.parameter("K")))
)
def rwkv6(
    S: Tensor, r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor
) -> tuple[Tensor, Tensor]:
    """Eagle and Finch (2024).

    as rwkv5, with a w for each token
    """
    return rwkv5(S, r, k, v, w, u)


@recurrence(
    "chunked",
    lambda d: (
        (d.state("K", "V"), d.state("K"), d.state()),
        (*d.qkv(), d.token(), d.token(shift=3)),
    ),
)
def mlstm(
    state: States, q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor
) -> tuple[States, Tensor]:
    """xLSTM (2024).

    C ← f C + i k vᵀ
    n ← f n + i k
    o = Cᵀq / max(abs(nᵀq), 1)

    C and n are kept divided by exp(m), for the running maximum m of the gates' logarithms.
    """
    C, n, m = state
    log_f = F.logsigmoid(f)
    m_new = torch.maximum(log_f + m, i)
    f, i = exp(log_f + m - m_new), exp(i - m_new)
    C, n = f * C + i * outer(k, v), f * n + i * k
    return (C, n, m_new), (q @ C) / torch.maximum((q @ n).abs(), exp(-m_new))


@recurrence(
    "chunked",
    lambda d: (
        (d.state("K", 32), d.state(32, "V"), d.state(32).abs() + 1),
        (*d.qkv(), d.token(32)),
    ),
)
def abc(state: States, q: Tensor, k: Tensor, v: Tensor, s: Tensor) -> tuple[States, Tensor]:
    """ABC: Attention with Bounded-Memory Control (2021).

    K ← K + k wᵀ, V ← V + w vᵀ, z ← z + w, with w = exp(s)
    o = Vᵀ(softmax(Kᵀq / z) / z)
    """
    keys, values, total = state
    w = exp(s)
    keys, values, total = keys + outer(k, w), values + outer(w, v), total + w
    weights = torch.softmax(q @ keys / total, -1)
    return (keys, values, total), (weights / total) @ values


@recurrence("chunked", lambda d: ((d.state("K", 32), d.state(32, "V")), (*d.qkv(), d.log_gate(32))))
def gsa(state: States, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[States, Tensor]:
    """Gated Slot Attention for Efficient Linear-Time Sequence Modeling (2024).

    K ← K diag(a) + k (1 − a)ᵀ
    V ← diag(a) V + (1 − a) vᵀ
    o = Vᵀ softmax(Kᵀq)
    """
    keys, values = state
    a = exp(g)
    keys = keys * a + outer(k, 1 - a)
    values = a[:, None] * values + outer(1 - a, v)
    return (keys, values), torch.softmax(q @ keys, -1) @ values
