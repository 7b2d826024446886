"""Diagonal recurrences: a vector state, each of whose channels evolves by itself."""

import torch
import torch.nn.functional as F
from torch import Tensor, exp, sigmoid

from gallery.catalog import recurrence
from gallery.draw import States


@recurrence("streaming", lambda d: (d.state("V"), (d.token("V"), d.token("V"))))
def mingru(h: Tensor, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """Were RNNs All We Needed? (2024).

    h ← (1 − σ(z)) ⊙ h + σ(z) ⊙ x
    """
    h = torch.lerp(h, x, sigmoid(z))
    return h, h


@recurrence("streaming", lambda d: (d.state("V"), (d.token("V"), d.token("V"), d.token("V"))))
def minlstm(h: Tensor, x: Tensor, f: Tensor, i: Tensor) -> tuple[Tensor, Tensor]:
    """Were RNNs All We Needed? (2024).

    h ← (f ⊙ h + i ⊙ x) / (f + i)
    """
    f, i = sigmoid(f), sigmoid(i)
    h = f / (f + i) * h + i / (f + i) * x
    return h, h


@recurrence(
    "streaming", lambda d: (d.state("V"), (d.token("V"), d.token("V"), sigmoid(d.parameter("V"))))
)
def hgrn(h: Tensor, x: Tensor, f: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """Hierarchically Gated Recurrent Neural Network (2023), without its rotation.

    h ← f ⊙ h + (1 − f) ⊙ silu(x)
    """
    f = floor + (1 - floor) * sigmoid(f)
    h = f * h + (1 - f) * F.silu(x)
    return h, h


@recurrence(
    "streaming",
    lambda d: (
        d.state("V"),
        (d.token("V"), d.token("V"), d.token("V"), d.parameter("V", shift=-3)),
    ),
)
def rg_lru(h: Tensor, x: Tensor, r: Tensor, i: Tensor, lam: Tensor) -> tuple[Tensor, Tensor]:
    """Griffin (2024).

    a = exp(−8 softplus(Λ) ⊙ σ(r))
    h ← a ⊙ h + √(1 − a²) ⊙ σ(i) ⊙ x
    """
    a = exp(-8 * F.softplus(lam) * sigmoid(r))
    h = a * h + torch.sqrt(1 - a**2) * (sigmoid(i) * x)
    return h, h


@recurrence(
    "streaming",
    lambda d: (
        torch.complex(d.state("V"), d.state("V")),
        (d.token("V"), d.parameter("V", shift=-3), d.parameter("V")),
    ),
)
def lru(h: Tensor, x: Tensor, nu: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
    """Resurrecting Recurrent Neural Networks for Long Sequences (2023).

    λ = exp(−exp(ν) + iθ)
    h ← λ ⊙ h + √(1 − abs(λ)²) ⊙ x
    o = Re h
    """
    lam = exp(torch.complex(-exp(nu), theta))
    h = lam * h + torch.sqrt(1 - lam.abs() ** 2) * x
    return h, h.real


@recurrence(
    "streaming",
    lambda d: (
        d.state(2 * d.sizes["V"]),
        (d.token("V"), d.parameter("V", shift=-3), d.parameter("V")),
    ),
)
def lru__real(h: Tensor, x: Tensor, nu: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
    """Resurrecting Recurrent Neural Networks for Long Sequences (2023).

    as lru, with the real and imaginary parts as the halves of one real vector
    """
    real, imag = h.chunk(2)
    radius = exp(-exp(nu))
    cos, sin = radius * theta.cos(), radius * theta.sin()
    out = cos * real - sin * imag + torch.sqrt(1 - radius**2) * x
    return torch.cat([out, sin * real + cos * imag]), out


@recurrence(
    "streaming",
    lambda d: (
        (d.state("V"), d.state("V", shift=1), d.state("V")),
        (d.token("V"), d.token("V"), d.parameter("V", shift=-2), d.parameter("V")),
    ),
)
def rwkv4(state: States, k: Tensor, v: Tensor, w: Tensor, u: Tensor) -> tuple[States, Tensor]:
    """RWKV: Reinventing RNNs for the Transformer Era (2023).

    o = (a + exp(u + k) ⊙ v) / (b + exp(u + k))
    a ← λ ⊙ a + exp(k) ⊙ v
    b ← λ ⊙ b + exp(k), with λ = exp(−exp(w))

    a and b are kept divided by exp(p), for the running maximum p of the exponents.
    """
    a, b, p = state
    top = torch.maximum(p, u + k)
    old, new = exp(p - top), exp(u + k - top)
    out = (old * a + new * v) / (old * b + new)
    top = torch.maximum(p - exp(w), k)
    old, new = exp(p - exp(w) - top), exp(k - top)
    return (old * a + new * v, old * b + new, top), out
