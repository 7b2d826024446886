"""State space models: linear differential equations, discretized with a step size Δ."""

import torch
import torch.nn.functional as F
from torch import Tensor, exp, outer

from gallery.catalog import recurrence
from gallery.draw import States

#: The state entries for each channel, in the models that give each entry its own decay. Such
#: decays leave no matrix products to chunk, so those models run serially, parallel over channels.
MODES = 16


@recurrence(
    "serial",
    lambda d: (
        d.complex_state("V", MODES),
        (
            d.token("V"),
            d.parameter("V", shift=-3),
            d.parameter("V", MODES),
            d.parameter("V", MODES),
            d.complex_parameter("V", MODES),
        ),
    ),
)
def s4d(
    h: Tensor, x: Tensor, log_dt: Tensor, log_rate: Tensor, frequency: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    """On the Parameterization and Initialization of Diagonal State Space Models (2022).

    h ← exp(ΔA) ⊙ h + (exp(ΔA) − 1) / A · x, for each channel
    o = 2 Re Cᵀh
    """
    A = torch.complex(-exp(log_rate), frequency)
    decay = exp(exp(log_dt)[:, None] * A)
    h = decay * h + (decay - 1) / A * x[:, None]
    return h, 2 * (C * h).sum(-1).real


@recurrence(
    "chunked",
    lambda d: (
        d.complex_state("K"),
        (
            d.token("V"),
            d.parameter("K", shift=-3),
            d.parameter("K"),
            d.parameter("K"),
            d.complex_parameter("K", "V", scale=0.1),
            d.complex_parameter("V", "K", scale=0.1),
        ),
    ),
)
def s5(
    h: Tensor, x: Tensor, log_dt: Tensor, log_rate: Tensor, frequency: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    """Simplified State Space Layers for Sequence Modeling (2022).

    h ← exp(ΔΛ) ⊙ h + (exp(ΔΛ) − 1) / Λ ⊙ B x
    o = 2 Re C h
    """
    A = torch.complex(-exp(log_rate), frequency)
    decay = exp(exp(log_dt) * A)
    h = decay * h + (decay - 1) / A * torch.complex(B.real @ x, B.imag @ x)
    return h, 2 * (C @ h).real


@recurrence(
    "serial",
    lambda d: (
        d.state("V", MODES),
        (
            d.token("V"),
            d.token("V", shift=-2),
            d.unit(MODES),
            d.unit(MODES),
            d.parameter("V", MODES),
            d.parameter("V"),
        ),
    ),
)
def mamba1(
    h: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, log_rate: Tensor, skip: Tensor
) -> tuple[Tensor, Tensor]:
    """Mamba: Linear-Time Sequence Modeling with Selective State Spaces (2023).

    h ← exp(diag(Δ) A) ⊙ h + (Δ ⊙ x) bᵀ
    o = h c + D ⊙ x
    """
    dt = F.softplus(dt)
    h = exp(-dt[:, None] * exp(log_rate)) * h + outer(dt * x, b)
    return h, h @ c + skip * x


@recurrence(
    "serial",
    lambda d: (d.state("V", MODES), (d.token("V"), d.unit(MODES), d.unit(MODES), d.gate("V"))),
)
def longhorn(S: Tensor, x: Tensor, q: Tensor, k: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Longhorn: State Space Models are Amortized Online Learners (2024).

    ε = β / (1 + β kᵀk)
    S ← (1 − ε (k ⊙ k)ᵀ) ⊙ S + (ε ⊙ x) kᵀ
    o = S q
    """
    rate = beta / (1 + beta * (k @ k))
    S = (1 - outer(rate, k**2)) * S + outer(rate * x, k)
    return S, S @ q


@recurrence(
    "chunked",
    lambda d: (
        d.state("V", "K"),
        (d.token("V"), d.token(shift=-2), d.unit("K"), d.unit("K"), d.parameter(), d.parameter()),
    ),
)
def mamba2(
    h: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, log_rate: Tensor, skip: Tensor
) -> tuple[Tensor, Tensor]:
    """Transformers are SSMs (2024).

    h ← exp(ΔA) h + Δ x bᵀ
    o = h c + D x
    """
    dt = F.softplus(dt)
    h = exp(-dt * exp(log_rate)) * h + dt * outer(x, b)
    return h, h @ c + skip * x


def _turn(x: Tensor, angle: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)


@recurrence(
    "chunked",
    lambda d: (
        (d.state("K", "V"), d.state(d.sizes["K"] // 2), d.state("K"), d.state("V")),
        (
            d.token("V"),
            d.unit("K"),
            d.unit("K"),
            d.token(shift=-2),
            d.token(d.sizes["K"] // 2),
            d.gate(),
        ),
    ),
)
def mamba3_trapezoid(
    state: States, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, theta: Tensor, lam: Tensor
) -> tuple[States, Tensor]:
    """Mamba-3 (2025).

    b and c are rotated by Σ Δθ, and a = exp(−Δ)
    S ← a S + (1 − λ) Δ a b′ x′ᵀ + λ Δ b xᵀ, where ′ is the token before
    o = Sᵀc
    """
    S, angle, b_last, x_last = state
    dt = F.softplus(dt)
    a, angle = exp(-dt), angle + dt * theta
    b, c = _turn(b, angle), _turn(c, angle)
    S = a * S + (1 - lam) * dt * a * outer(b_last, x_last) + lam * dt * outer(b, x)
    return (S, angle, b, x), c @ S
