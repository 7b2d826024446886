"""Published recurrences, each one token's step for one head, spelled as its paper spells it.

    step, make_inputs = ZOO[name]
    state, inputs = make_inputs(Draw({"B": 4, "T": 64, "H": 2, "K": 16, "V": 16}, device, dtype))
    final, out = recurc.scan(step, state, *inputs)

They are samples of kinds: other steps of each kind, and other spellings, should be as fast.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, exp, outer, sigmoid, tanh

States = tuple[Tensor, ...]
#: An initial state, and the inputs.
Drawn = tuple[Tensor | States, tuple[Tensor, ...]]
Step = TypeVar("Step", bound=Callable[..., Any])

ZOO: dict[str, tuple[Callable[..., Any], Callable[["Draw"], Drawn]]] = {}


class Draw:
    """Random tensors of one call. A size is a letter of `sizes`, or a number."""

    def __init__(
        self, sizes: dict[str, int], device: str, dtype: torch.dtype, has_zero_decay: bool = False
    ) -> None:
        self.sizes, self.device, self.dtype = sizes, device, dtype
        self.has_zero_decay = has_zero_decay
        self.generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: str | int) -> Tensor:
        sizes = [self.sizes[x] if isinstance(x, str) else x for x in shape]
        return torch.randn(sizes, generator=self.generator, device=self.device)

    def token(self, *shape: str | int, scale: float = 1, shift: float = 0) -> Tensor:
        return (self.normal("B", "T", "H", *shape) * scale + shift).to(self.dtype)

    def unit(self, *shape: str | int) -> Tensor:
        return F.normalize(self.normal("B", "T", "H", *shape), dim=-1).to(self.dtype)

    def gate(self, *shape: str | int, shift: float = 0) -> Tensor:
        return sigmoid(self.normal("B", "T", "H", *shape) + shift).to(self.dtype)

    def log_gate(self, *shape: str | int) -> Tensor:
        """In f32, as the built-ins' log decays are."""
        g = F.logsigmoid(self.normal("B", "T", "H", *shape)) / 16
        return g.zero_() if self.has_zero_decay else g

    def flag(self) -> Tensor:
        return self.normal("B", "T", "H") > 1.5

    def parameter(self, *shape: str | int, scale: float = 1, shift: float = 0) -> Tensor:
        return (self.normal(1, 1, "H", *shape) * scale + shift).to(self.dtype)

    def state(self, *shape: str | int, scale: float = 0.1, shift: float = 0) -> Tensor:
        return self.normal("B", "H", *shape) * scale + shift

    def eye(self) -> Tensor:
        eye = torch.eye(self.sizes["K"], device=self.device)
        return eye.repeat(self.sizes["B"], self.sizes["H"], 1, 1)

    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.unit("K"), self.unit("K"), self.token("V")


def entry(make_inputs: Callable[[Draw], Drawn]) -> Callable[[Step], Step]:
    def register(step: Step) -> Step:
        ZOO[step.__name__] = step, make_inputs
        return step

    return register


def loop(step: Callable[..., Any], state: Any, *inputs: Tensor) -> tuple[Any, Tensor]:
    """The plain loop over time, as a rival to `recurc.scan`.

    A parameter is not copied for each sequence, so a weight takes part in one batched matmul.
    """
    tokens = max(x.shape[1] for x in inputs)
    is_parameter = [x.shape[:2] == (1, 1) for x in inputs]
    pairs = list(zip(inputs, is_parameter, strict=True))
    columns = [[x[0, 0]] * tokens if is_shared else x.unbind(1) for x, is_shared in pairs]
    over_batch = torch.vmap(step, (0, *[None if x else 0 for x in is_parameter]))
    over_heads = torch.vmap(over_batch, (1, *[0 if x else 1 for x in is_parameter]), 1)
    outs = []
    for token in zip(*columns, strict=True):
        state, out = over_heads(state, *token)
        outs.append(out)
    return state, torch.stack(outs, 1)


@entry(lambda d: (d.state("K", "V"), (*d.qkv(), sigmoid(d.parameter(shift=3)))))
def retnet(S: Tensor, q: Tensor, k: Tensor, v: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    S = gamma * S + outer(k, v)
    return S, q @ S


@entry(lambda d: (d.state("K", "V"), (*d.qkv(), d.token("K"))))
def gla(S: Tensor, q: Tensor, k: Tensor, v: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    alpha = sigmoid(a) ** (1 / 16)
    S = alpha[:, None] * S + outer(k, v)
    return S, q @ S


def _normalized(d: Draw) -> Drawn:
    return (d.state("K", "V"), d.state("K").abs() + 1), (
        d.token("K", scale=0.5),
        d.token("K", scale=0.5),
        d.token("V"),
    )


@entry(_normalized)
def linear_attention(state: States, q: Tensor, k: Tensor, v: Tensor) -> tuple[States, Tensor]:
    S, z = state
    q, k = F.elu(q) + 1, F.elu(k) + 1
    S, z = S + outer(k, v), z + k
    return (S, z), (q @ S) / (q @ z + 1e-6)


def _taylor(x: Tensor) -> Tensor:
    return torch.cat([x.new_ones(1), x, outer(x, x).flatten() / math.sqrt(2)])


@entry(
    lambda d: ((d.state(73, "V"), d.state(73, scale=0.01)), (d.unit(8), d.unit(8), d.token("V")))
)
def based(state: States, q: Tensor, k: Tensor, v: Tensor) -> tuple[States, Tensor]:
    S, z = state
    q, k = _taylor(q), _taylor(k)
    S, z = S + outer(k, v), z + k
    return (S, z), (q @ S) / (q @ z + 1e-6)


@entry(
    lambda d: (
        (d.state("K", "V"), d.state("K"), d.state()),
        (*d.qkv(), d.token(), d.token(shift=3)),
    )
)
def mlstm(
    state: States, q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor
) -> tuple[States, Tensor]:
    C, n, m = state
    log_f = F.logsigmoid(f)
    m_new = torch.maximum(log_f + m, i)
    f, i = exp(log_f + m - m_new), exp(i - m_new)
    C, n = f * C + i * outer(k, v), f * n + i * k
    return (C, n, m_new), (q @ C) / torch.maximum((q @ n).abs(), exp(-m_new))


@entry(
    lambda d: (
        (d.state("V"), d.state("V")),
        (d.token(4 * d.sizes["V"]), d.parameter(4 * d.sizes["V"], "V", scale=d.sizes["V"] ** -0.5)),
    )
)
def lstm(state: States, x: Tensor, W: Tensor) -> tuple[States, Tensor]:
    h, c = state
    i, f, g, o = (x + W @ h).chunk(4)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(c)
    return (h, c), h


@entry(lambda d: (d.state("V"), (d.token("V"), d.token("V"))))
def mingru(h: Tensor, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    h = torch.lerp(h, x, sigmoid(z))
    return h, h


@entry(
    lambda d: (d.state("V"), (d.token("V"), d.token("V"), d.token("V"), d.parameter("V", shift=-3)))
)
def rg_lru(h: Tensor, x: Tensor, r: Tensor, i: Tensor, lam: Tensor) -> tuple[Tensor, Tensor]:
    a = exp(-8 * F.softplus(lam) * sigmoid(r))
    h = a * h + torch.sqrt(1 - a**2) * (sigmoid(i) * x)
    return h, h


@entry(
    lambda d: (
        (d.state("V"), d.state("V", shift=1), d.state("V")),
        (d.token("V"), d.token("V"), d.parameter("V", shift=-2), d.parameter("V")),
    )
)
def rwkv4(state: States, k: Tensor, v: Tensor, w: Tensor, u: Tensor) -> tuple[States, Tensor]:
    a, b, p = state
    top = torch.maximum(p, u + k)
    old, new = exp(p - top), exp(u + k - top)
    out = (old * a + new * v) / (old * b + new)
    top = torch.maximum(p - exp(w), k)
    old, new = exp(p - exp(w) - top), exp(k - top)
    return (old * a + new * v, old * b + new, top), out


@entry(
    lambda d: (
        torch.complex(d.state("V"), d.state("V")),
        (d.token("V"), d.parameter("V", shift=-3), d.parameter("V")),
    )
)
def lru(h: Tensor, x: Tensor, nu: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
    lam = exp(torch.complex(-exp(nu), theta))
    h = lam * h + torch.sqrt(1 - lam.abs() ** 2) * x
    return h, h.real


@entry(lambda d: ((d.state("K", 32), d.state(32, "V")), (*d.qkv(), d.log_gate(32))))
def gsa(state: States, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[States, Tensor]:
    keys, values = state
    a = exp(g)
    keys = keys * a + outer(k, 1 - a)
    values = a[:, None] * values + outer(1 - a, v)
    return (keys, values), torch.softmax(q @ keys, -1) @ values


@entry(lambda d: (d.state("K", "V"), (*d.qkv(), d.log_gate(), d.gate())))
def gated_delta(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    S = S * exp(g)
    S = S + outer(k, beta * (v - k @ S))
    return S, q @ S


@entry(lambda d: (d.state("V", "K"), (*d.qkv(), d.gate(shift=3), d.gate())))
def gated_delta__as_in_paper(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    eye = torch.eye(len(k), dtype=k.dtype, device=k.device)
    S = S @ (alpha * (eye - beta * outer(k, k))) + beta * outer(v, k)
    return S, S @ q


@entry(lambda d: (d.state("V", "K"), (*d.qkv(), d.token("K"), d.token("K"), d.gate("K"))))
def rwkv7(
    S: Tensor, r: Tensor, k: Tensor, v: Tensor, w: Tensor, kappa: Tensor, a: Tensor
) -> tuple[Tensor, Tensor]:
    w = exp(-math.exp(-0.5) * sigmoid(w))
    kappa = F.normalize(kappa, dim=-1)
    S = S @ (torch.diag(w) - outer(kappa, a * kappa)) + outer(v, k)
    return S, S @ r


def _products(n: int) -> Callable[[Draw], Drawn]:
    return lambda d: (
        d.state("K", "V"),
        (d.unit("K"), d.unit(n, "K"), d.token(n, "V"), d.log_gate(), 2 * d.gate(n)),
    )


@entry(_products(2))
def delta_product2(
    S: Tensor, q: Tensor, ks: Tensor, vs: Tensor, g: Tensor, betas: Tensor
) -> tuple[Tensor, Tensor]:
    S = S * exp(g)
    for k, v, beta in zip(ks, vs, betas, strict=True):
        S = S + outer(k, beta * (v - k @ S))
    return S, q @ S


@entry(_products(3))
def delta_product3(
    S: Tensor, q: Tensor, ks: Tensor, vs: Tensor, g: Tensor, betas: Tensor
) -> tuple[Tensor, Tensor]:
    return delta_product2(S, q, ks, vs, g, betas)


@entry(
    lambda d: (d.state("K", "V"), (d.unit("K"), d.unit("K"), d.unit("V"), d.log_gate(), d.gate()))
)
def oja(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    S = S * exp(g)
    S = S + beta * outer(k - S @ v, v)
    return S, q @ S


def _mesa(d: Draw) -> Drawn:
    return (d.eye() * 0.1, d.state("K", "V")), (
        *d.qkv(),
        d.log_gate(),
        d.gate(),
        sigmoid(d.parameter("K")) + 0.25,
    )


@entry(_mesa)
def mesanet__three_cg_steps(
    state: States, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, lam: Tensor
) -> tuple[States, Tensor]:
    G, S = state
    G, S = exp(g) * G + beta * outer(k, k), exp(g) * S + beta * outer(k, v)
    x, r, p = torch.zeros_like(q), q, q
    for _ in range(3):
        Ap, before = G @ p + lam * p, r @ r
        size = before / (p @ Ap + 1e-5)
        x, r = x + size * p, r - size * Ap
        p = r + (r @ r) / (before + 1e-5) * p
    return (G, S), x @ S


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


@entry(_ttt)
def ttt_linear(
    state: States, q: Tensor, k: Tensor, v: Tensor, eta: Tensor, gain: Tensor, bias: Tensor
) -> tuple[States, Tensor]:
    W, b = state
    g = eta * _norm_loss_gradient(k @ W + b, v - k, gain, bias)
    W, b = W - outer(k, g), b - g
    return (W, b), q + F.layer_norm(q @ W + b, b.shape, gain, bias, 1e-6)


@entry(lambda d: _ttt(d, 16))
def ttt_linear_minibatch(
    state: States, q: Tensor, k: Tensor, v: Tensor, eta: Tensor, gain: Tensor, bias: Tensor
) -> tuple[States, Tensor]:
    """One step takes 16 tokens, so T counts mini-batches."""
    W, b = state
    g = eta[:, None] * _norm_loss_gradient(k @ W + b, v - k, gain, bias)
    z = q @ W + b - torch.tril(q @ k.T + 1) @ g
    return (W - k.T @ g, b - g.sum(0)), q + F.layer_norm(z, b.shape, gain, bias, 1e-6)


@entry(
    lambda d: (
        (d.state("K", "V"), d.state("K", "V")),
        (*d.qkv(), d.gate(shift=-3), d.gate(), d.gate(shift=-2)),
    )
)
def titans(
    state: States, q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, eta: Tensor, theta: Tensor
) -> tuple[States, Tensor]:
    M, S = state
    S = eta * S - theta * outer(k, k @ M - v)
    M = (1 - alpha) * M + S
    return (M, S), q @ M


def _turn(x: Tensor, angle: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)


@entry(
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
    )
)
def mamba3_trapezoid(
    state: States, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, theta: Tensor, lam: Tensor
) -> tuple[States, Tensor]:
    S, angle, b_last, x_last = state
    dt = F.softplus(dt)
    a, angle = exp(-dt), angle + dt * theta
    b, c = _turn(b, angle), _turn(c, angle)
    S = a * S + (1 - lam) * dt * a * outer(b_last, x_last) + lam * dt * outer(b, x)
    return (S, angle, b, x), c @ S


def _episodes(d: Draw) -> Drawn:
    return d.state("K", "V"), (*d.qkv(), d.log_gate(), d.gate(), d.flag())


@entry(_episodes)
def reset_where(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, done: Tensor
) -> tuple[Tensor, Tensor]:
    return gated_delta(torch.where(done, 0.0, S), q, k, v, g, beta)
