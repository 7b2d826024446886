"""Nonlinear recurrences: the update is not linear in the state, so tokens go one at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor, exp, outer, sigmoid, tanh

from gallery.catalog import recurrence
from gallery.draw import Draw, Drawn, States


@recurrence(
    "serial",
    lambda d: (
        (d.state("V"), d.state("V")),
        (d.token(4 * d.sizes["V"]), d.parameter(4 * d.sizes["V"], "V", scale=d.sizes["V"] ** -0.5)),
    ),
)
def lstm(state: States, x: Tensor, W: Tensor) -> tuple[States, Tensor]:
    """Long Short-Term Memory (1997), with a forget gate.

    (i, f, g, o) = x + W h
    c ← σ(f) ⊙ c + σ(i) ⊙ tanh(g)
    h ← σ(o) ⊙ tanh(c)
    """
    h, c = state
    i, f, g, o = (x + W @ h).chunk(4)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(c)
    return (h, c), h


def _gated(d: Draw, gates: int) -> tuple[Tensor, Tensor]:
    """The input's share of all the gates, and the recurrent weights."""
    width = d.sizes["V"]
    return d.token(gates * width), d.parameter(gates * width, "V", scale=width**-0.5)


@recurrence("serial", lambda d: (d.state("V"), _gated(d, 3)))
def gru(h: Tensor, x: Tensor, W: Tensor) -> tuple[Tensor, Tensor]:
    """Learning Phrase Representations using RNN Encoder-Decoder (2014), with the reset after the
    product.

    r = σ(x₁ + W₁h), z = σ(x₂ + W₂h)
    h ← z ⊙ h + (1 − z) ⊙ tanh(x₃ + r ⊙ W₃h)
    """
    (x_r, x_z, x_n), (h_r, h_z, h_n) = x.chunk(3), (W @ h).chunk(3)
    r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    h = z * h + (1 - z) * tanh(x_n + r * h_n)
    return h, h


@recurrence(
    "serial",
    lambda d: ((d.state("V"), d.state("V"), d.state("V", shift=1), d.state("V")), _gated(d, 4)),
)
def slstm(state: States, x: Tensor, W: Tensor) -> tuple[States, Tensor]:
    """xLSTM (2024).

    (i, f, z, o) = x + W h
    c ← σ(f) ⊙ c + exp(i) ⊙ tanh(z)
    n ← σ(f) ⊙ n + exp(i)
    h ← σ(o) ⊙ c / n

    c and n are kept divided by exp(m), for the running maximum m of the gates' logarithms.
    """
    h, c, n, m = state
    i, f, z, o = (x + W @ h).chunk(4)
    log_f = F.logsigmoid(f)
    m_new = torch.maximum(log_f + m, i)
    f, i = exp(log_f + m - m_new), exp(i - m_new)
    c, n = f * c + i * tanh(z), f * n + i
    h = sigmoid(o) * c / n
    return (h, c, n, m_new), h


def _norm_loss_gradient(z: Tensor, target: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    """The gradient in z of |layer_norm(z) - target|^2 / 2."""
    std = torch.sqrt(z.var(-1, unbiased=False, keepdim=True) + 1e-6)
    unit = (z - z.mean(-1, keepdim=True)) / std
    g = (gain * unit + bias - target) * gain
    return (g - g.mean(-1, keepdim=True) - unit * (g * unit).mean(-1, keepdim=True)) / std


def _ttt(d: Draw, *batch: int) -> Drawn:
    tokens = (
        d.unit(*batch, "K"),
        d.unit(*batch, "K"),
        d.token(*batch, "K"),
        d.gate(*batch) / d.sizes["K"],
    )
    return (d.state("K", "K", scale=1), d.state("K")), (
        *tokens,
        d.parameter("K", scale=0.1, shift=1),
        d.parameter("K", scale=0.1),
    )


@recurrence("serial", _ttt)
def ttt_linear(
    state: States, q: Tensor, k: Tensor, v: Tensor, eta: Tensor, gain: Tensor, bias: Tensor
) -> tuple[States, Tensor]:
    """Learning to (Learn at Test Time) (2024).

    f(x) = x + layer_norm(Wᵀx + b)
    (W, b) ← (W, b) − η ∇ ‖f(k) − v‖² / 2
    o = f(q)
    """
    W, b = state
    g = eta * _norm_loss_gradient(k @ W + b, v - k, gain, bias)
    W, b = W - outer(k, g), b - g
    return (W, b), q + F.layer_norm(q @ W + b, b.shape, gain, bias, 1e-6)


@recurrence("serial", lambda d: _ttt(d, 16))
def ttt_linear_minibatch(
    state: States, q: Tensor, k: Tensor, v: Tensor, eta: Tensor, gain: Tensor, bias: Tensor
) -> tuple[States, Tensor]:
    """Learning to (Learn at Test Time) (2024).

    as ttt_linear, with the gradients of 16 tokens taken at the same W and b

    One step takes those 16 tokens, so T counts mini-batches.
    """
    W, b = state
    g = eta[:, None] * _norm_loss_gradient(k @ W + b, v - k, gain, bias)
    z = q @ W + b - torch.tril(q @ k.T + 1) @ g
    return (W - k.T @ g, b - g.sum(0)), q + F.layer_norm(z, b.shape, gain, bias, 1e-6)
