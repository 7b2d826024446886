"""Uses of every op and keyword that a step may hold. x and y are f32 tensors of [2, 4]."""

import functools
import math

import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, vjp, vmap
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils._pytree import tree_leaves


def changed(x, change):
    """A copy of x, after a change in place."""
    x = x.clone()
    change(x)
    return x


def slope(function):
    """A case that differentiates inside the step, so that its own gradient is a second one."""
    return lambda x, y: vjp(function, x)[1](y)[0]


def count(x):
    return (x > 0).sum(1)


def without_gradient(x):
    with torch.no_grad():
        return x.tanh()


def on_complex(case):
    """A case on two complex tensors, whose complex results are compared part by part."""

    @functools.wraps(case)
    def real_case(x, y):
        results = tree_leaves(case(torch.complex(x, y), torch.complex(y.flip(0), -x)))
        return [torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in results]

    return real_case


class Spike(torch.autograd.Function):
    """A step function with a surrogate gradient."""

    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        [x] = ctx.saved_tensors
        return gradient / (1 + ctx.slope * x.abs()) ** 2, None


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > 1] = 0
        return gradient


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Mixed(torch.autograd.Function):
    """Has several arguments and results, and a backward that mixes entries."""

    @staticmethod
    def forward(ctx, matrix, scale, vector):
        ctx.save_for_backward(matrix, vector)
        signs = matrix.sign()
        ctx.mark_non_differentiable(signs)
        return matrix * scale, signs, matrix @ vector

    @staticmethod
    def backward(ctx, first, _, last):
        matrix, vector = ctx.saved_tensors
        return first.flip(1) - torch.outer(last, vector), None, last @ matrix + first.mean()


# fmt: off
ARITHMETIC = [
    lambda x, y: (x + y, torch.add(x, y, alpha=3), x - y, torch.sub(x, y, alpha=-2), -x),
    lambda x, y: (1 - x, torch.rsub(x, y, alpha=2), x * y, x / 3, (x / 3).floor(), x.ceil()),
    lambda x, y: (x / y, x.reciprocal(), 2 / x),
    lambda x, y: (x % 2, x % -2, x.sign(), x.sgn()),
    lambda x, y: x % y,
    lambda x, y: (x.abs(), x.copysign(y), x.copysign(-0.0)),
    lambda x, y: (torch.addcmul(x, x, y, value=2), x.lerp(y, 0.3), x.lerp(y, y), x.deg2rad()),
    lambda x, y: (torch.addcdiv(x, x, y, value=2), x.rad2deg()),
    lambda x, y: (x**0, x**1, x**2, x**3, x.square(), x**6),
    lambda x, y: x**0.5,
    lambda x, y: (x**-0.5, x**-1, x**-2),
    lambda x, y: x**1.5,
    lambda x, y: x**y,
    lambda x, y: (2**x, 0.5**x, 1**x),
    lambda x, y: 0**x,
    lambda x, y: (x.exp(), x.exp2(), x.expm1()),
    lambda x, y: (x.log(), x.log2(), x.log10(), x.log1p()),
    lambda x, y: (x.sqrt(), y.rsqrt()),
    lambda x, y: (x.sin(), x.cos(), x.tanh(), x.erf(), x.sigmoid()),
    lambda x, y: ((x / 1000).tan(), (y / 5).tanh().tan(), (x / 20).sinh(), (y / 20).cosh()),
    lambda x, y: x.atanh(),
    lambda x, y: (x.round(), (x + 0.5).round(), x.round(decimals=1), (x * 50).round(decimals=-2)),
    lambda x, y: (x.atan2(y), (-x).atan2(-y), x.atan(), (1 / (x / 4).round()).detach()),
    lambda x, y: (x / y).detach().atan2((1 / y).detach()),
    lambda x, y: (x.logit(), y.logit(0.25)),
    lambda x, y: (x.xlogy(y), x.sinc()),
    lambda x, y: (x.logaddexp(y), x.logaddexp2(y)),
]
SELECTIONS = [
    lambda x, y: (x.maximum(y), x.minimum(y), torch.max(x, -y)),
    lambda x, y: (x.clamp(-1, 1), x.clamp(min=0), x.clamp(max=0.5), x.clamp(1, 1), x.clamp(2, 1)),
    lambda x, y: (x.clamp_min(0), x.clamp_max(1), x.clamp_min(y), x.clamp_max(y)),
    lambda x, y: (x.clamp(min=y), x.clamp(max=y)),
    lambda x, y: x.clamp(y, y.flip(0)),
    lambda x, y: (torch.where(x > y, x, y), torch.where(x > 0, 1.5, y), x.masked_fill(y < 0, 2)),
    lambda x, y: torch.where(x > 0, x.sqrt(), y),
    lambda x, y: torch.where(x > 0, (x - 4).log(), y).nan_to_num(1, 2, 3),
    lambda x, y: ((x / y).isnan(), (x / y).isinf(), (x / y).isfinite(), (x / y).isposinf()),
    lambda x, y: ((x / y).isneginf(), x.detach().heaviside(y.detach()), x.isclose(y)),
    lambda x, y: (x * x.detach(), x.data * y, x * without_gradient(y)),
]
ACTIVATIONS = [
    lambda x, y: (F.relu(x), F.relu6(x), F.hardtanh(x), F.hardtanh(x, -2, 0.5)),
    lambda x, y: (F.leaky_relu(x), F.leaky_relu(x, 0.3), F.prelu(x, y[0])),
    lambda x, y: (F.elu(x), F.elu(x, 2), F.selu(x), F.celu(x), F.celu(x, 2)),
    lambda x, y: (F.softplus(x), F.softplus(x, 2), F.softplus(x, 1, 0.5), F.softplus(x, -1, 2)),
    lambda x, y: (F.silu(x), F.mish(x), F.logsigmoid(x), F.softsign(x), F.tanhshrink(x)),
    lambda x, y: (F.gelu(x), F.gelu(x, approximate="tanh"), F.glu(x), F.glu(y, 0)),
    lambda x, y: (F.hardsigmoid(x), F.hardswish(x), F.threshold(x, 1, 5)),
    lambda x, y: (F.hardshrink(x), F.hardshrink(x, 1), F.softshrink(x), F.softshrink(x, 1)),
    lambda x, y: (F.dropout(x, 0.0), F.dropout(x, 0.5, training=False)),
]
LOSSES = [
    lambda x, y: (F.mse_loss(x, y), F.mse_loss(x, y, reduction="sum"), F.l1_loss(x, y)),
    lambda x, y: (F.smooth_l1_loss(x, y), F.smooth_l1_loss(x, y, reduction="none", beta=2)),
    lambda x, y: (F.huber_loss(x, y), F.huber_loss(x, y, reduction="none", delta=2)),
    lambda x, y: F.soft_margin_loss(x.tanh(), y.detach().sign(), reduction="sum"),
    lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    lambda x, y: F.binary_cross_entropy_with_logits(
        x, y.sigmoid(), y[0].detach(), reduction="none", pos_weight=y[1].detach()
    ),
]
REDUCTIONS = [
    lambda x, y: (x.sum(), x.sum(0), x.sum((0, -1), keepdim=True), x[0, 0].sum(0)),
    lambda x, y: (x.mean(), x.mean(-1, keepdim=True), x.cumsum(1), x.cumsum(0)),
    lambda x, y: ((x / y).nansum(), (x / y).nansum(1, keepdim=True)),
    lambda x, y: (x.amax(), x.amax(1), x.amax(0, keepdim=True), x.max(), y.min()),
    lambda x, y: (x.amin(), x.amin(1, keepdim=True), *y.detach().aminmax(dim=1, keepdim=True)),
    lambda x, y: (*x.max(1), *x.max(0, keepdim=True), *y.min(-1), *y.min(0, keepdim=True)),
    lambda x, y: (x.argmax(), x.argmax(1), (x / y).argmax(0, keepdim=True), y.argmin(1, True)),
    lambda x, y: (x.prod(), x.prod(1), x[:, 1:].prod(1, keepdim=True), x[:, :0].prod(1)),
    lambda x, y: (x.cumprod(1), y.cumprod(0), x[0, 1:].cumprod(0), x[0, 0].cumprod(0)),
    lambda x, y: ((1 / x.prod(1)).detach(), (1 / x.cumprod(1)).detach(), (x > 0).cumprod(1)),
    lambda x, y: (x.var(), x.var(1, correction=0, keepdim=True), x.var(0, unbiased=False)),
    lambda x, y: (x.std(), x.std(1, correction=0, keepdim=True), x.std(0)),
    lambda x, y: (*torch.var_mean(x), *torch.std_mean(y, 1, correction=0, keepdim=True)),
    lambda x, y: (x.norm(), x.norm(dim=1, keepdim=True), x.norm(1), x.norm(3, 0), x.norm(0)),
    lambda x, y: (x.norm(math.inf), x.norm(-math.inf, 1), y.norm(0.5, 1)),
    lambda x, y: (F.normalize(x), F.normalize(x, 1, 0, 0.5), F.cosine_similarity(x, y)),
    lambda x, y: (F.pairwise_distance(x, y, keepdim=True), F.pairwise_distance(x, y, 1, 0)),
    lambda x, y: x.renorm(2, 0, 1.3),
    lambda x, y: (torch._weight_norm(x, y[:, :1]), torch._weight_norm(x, y[:1], 1)),
    lambda x, y: (x.softmax(-1), x.softmax(0), y.log_softmax(1), F.softmin(y, 1)),
    lambda x, y: (x.logsumexp(1), x.logsumexp((0, 1), keepdim=True)),
    lambda x, y: x.masked_fill(y > 0, -math.inf).logsumexp(1),
    lambda x, y: (F.layer_norm(x, (4,)), F.layer_norm(x, (2, 4), y, y, 0.1)),
    lambda x, y: (F.group_norm(x, 2, eps=0.1), F.group_norm(x[None], 1, y[0, :2], y[1, :2], 0.1)),
    lambda x, y: (F.one_hot(x.argmax(1), 4), F.one_hot(count(x), num_classes=5) * y[:, :1]),
    lambda x, y: (F.rms_norm(x, (4,)), F.rms_norm(x, (4,), y[0], 0.1)),
    lambda x, y: (x.any(), x.any(1, keepdim=True), (x > 0).all(), x.all(0, keepdim=True)),
    lambda x, y: (x.any((0, 1)), (x > 0).any(()), y.all((0, 1))),
    lambda x, y: (x.count_nonzero(), x.count_nonzero(1), x[:, :2].trace()),
]
PRODUCTS = [
    lambda x, y: (x @ y.T, x @ y[0], x[0] @ y.T, x[0] @ y[0], x[:, None] @ y[..., None]),
    lambda x, y: (F.linear(x, y, x[:, 0]), torch.outer(x[0], y[1]), torch.inner(x, y)),
    lambda x, y: (torch.addmm(x[:, :2], x, y.T, beta=2, alpha=3), torch.kron(x[0], y[:, 0])),
    lambda x, y: torch.addmv(x[:, 0], x, y[0], beta=2, alpha=3),
    lambda x, y: torch.addr(x, y[:, 0], y[0], beta=2, alpha=3),
    lambda x, y: torch.baddbmm(x[:, :1, None], x[:, None], y[..., None], beta=2, alpha=3),
    lambda x, y: (torch.einsum("ik,jk->ji", x, y), torch.einsum("ab,ab", [x, y])),
    lambda x, y: (torch.einsum("...k,...k->...", x, y), torch.einsum("ii->i", x[:, :2])),
    lambda x, y: (torch.tensordot(x, y, 2), torch.linalg.vecdot(x, y), torch.vdot(x[0], y[1])),
    lambda x, y: (attend(x.tanh(), y.tanh(), y), attend(x.tanh(), y.tanh(), x, is_causal=True)),
    lambda x, y: attend(x.tanh(), y.tanh(), y, x[:, :2] > 0, scale=2),
    lambda x, y: attend(x.tanh()[:, None], y.tanh()[None], y[None], x[0, :2], enable_gqa=True),
    lambda x, y: (torch.diag(x[0]) @ y.T, (torch.eye(4) - torch.outer(x[0], x[1])) @ y.T),
]
#: A view of an input is taken before the launch, so these also view x + y.
VIEWS = [
    lambda x, y: (x.T, x.t(), x.mT, x.permute(1, 0), (x + y).transpose(0, 1), x[None, :, None]),
    lambda x, y: (x.view(8), x.T.reshape(8), (x + y).view(4, 2), (x + y).unflatten(1, (2, 2))),
    lambda x, y: (x[None].squeeze(0), x[:, None].expand(2, 3, 4), x[...], (x + y)[None].squeeze()),
    lambda x, y: (x[1], x[:, -1], x[:, 1::2], (x + y)[1], (x + y)[:, 1:], (x + y)[:, :3:2]),
    lambda x, y: (*x.chunk(2, 1), *(x + y).split([1, 3], 1), *y.unbind(1), *x.unsafe_split(2, 1)),
    lambda x, y: (torch.cat([x, y]), torch.cat([x[:, 1:], y], 1), torch.stack([x, y], -1)),
    lambda x, y: (x[:, :0], x[:, 4:].sum(1), torch.cat([x[:0], y]), x[:, :0] @ y[:, :0].T),
    lambda x, y: (x.flip(1), x.flip(0, 1), x.roll(1), x.roll((1, -1), (0, 1)), x.diff()),
    lambda x, y: (F.pad(x, (1, 0)), F.pad(x, (-1, 2, 1, 0), value=2), torch.block_diag(x, y[0])),
    lambda x, y: (x.repeat(2, 3), x[:1].repeat(2, 3, 1), (x + y).tile(2), x[0, 0].repeat(2)),
    lambda x, y: (*(x.T @ y).tanh().chunk(2), *(x[0] * y[1]).view(2, 2), (x.T @ y)[1:, ::2]),
    lambda x, y: (torch.cat([x, y], 1).sin()[:, 5:7], torch.cat([x, y], 1)[1, 3:6]),
    lambda x, y: (torch.cat([x[0, 1:], y[0, :1]]) @ y.T, torch.stack([x, y]).exp().sum((0, 2))),
    lambda x, y: ((torch.eye(4) * x[0])[1:3], x.softmax(1)[:, 1], (x[:, :2] * 2).diagonal()[1:]),
    lambda x, y: (x.rot90(), x.rot90(3, (1, 0))),
    lambda x, y: (F.pixel_shuffle(x.T[..., None], 2), F.pixel_unshuffle(x[None], 2)),
    lambda x, y: F.channel_shuffle(x[..., None], 2),
    lambda x, y: (x.tril(), x.tril(1), x.triu(), x.triu(-1)),
    lambda x, y: (x.diagonal(), (x + y).diagonal(1), x.diagonal(-1, 1, 0), x[0].diag(1)),
    lambda x, y: (x.diag_embed(), x.diag_embed(-1, 2, 0), x.diagonal_scatter(y[:, 0], -1, 1, 0)),
]
CHANGES = [
    lambda x, y: (changed(x, lambda z: z.mul_(y).add_(1)), changed(x, lambda z: z[1].copy_(y[0]))),
    lambda x, y: changed(x, lambda z: z[:, 1:4:2].add_(y[:, :2])),
    lambda x, y: (changed(x, lambda z: z.T[1].zero_()), changed(x, lambda z: z[0].fill_(2))),
    lambda x, y: (changed(x, lambda z: z.diagonal(1).mul_(3)), x.clone().fill_(y[0, 0])),
    lambda x, y: (changed(x, lambda z: z.__setitem__(0, 1.5)), changed(x, F.relu_)),
    lambda x, y: (changed(x, lambda z: z.view(8)[3:6].neg_()), x[:, 1:].clone().clamp_(0, 1)),
    lambda x, y: (changed(x, lambda z: z.__setitem__(y > 0, 2.0)), (x * y).fill_diagonal_(2)),
    lambda x, y: changed(torch.empty(2, 4), lambda z: z.copy_(x, non_blocking=True)),
    lambda x, y: (torch.empty_like(x).copy_(y), x.new_empty(4).copy_(y[0])),
]
CONSTANTS = [
    lambda x, y: (x + torch.zeros(4), x * torch.ones(4), x * torch.full((4,), 2.5)),
    lambda x, y: (torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 3), torch.eye(2, 4)),
    lambda x, y: (x.new_zeros(2), x.new_ones(2), x.new_full((2,), -math.inf), x.new_tensor(2.0)),
    lambda x, y: (x * torch.arange(4), x * torch.arange(1, 5), x * torch.arange(1, 0, -0.25)),
    lambda x, y: x * (torch.arange(2**40, 2**40 + 4) - 2**40 + torch.arange(-2, 2) // 3),
    lambda x, y: (x * x.new_tensor([1, 2, 3, 4]), x * torch.arange(1.0, 5).cumprod(0)),
]
TYPES = [
    lambda x, y: (x == y, x != y, x < y, x <= y, x > 0.5, x >= 0.5, x.bool()),
    lambda x, y: ((x > 0) & (y > 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0), ~(x > 0)),
    lambda x, y: (x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.logical_not()),
    lambda x, y: ((x > 0) + (x > 2), (x > 0) * (y > 0), (x > 0) + 1, (x > 0).maximum(y > 0)),
    lambda x, y: (x * ((x > 0) + True), (x > 0).sum(dtype=torch.bool), (x > 0).cumsum(1)),
    lambda x, y: (count(x) - count(y), count(x) // 3, (count(x) - 3) % 2, count(x) / 3),
    lambda x, y: (count(x) ** 2, count(x) > count(y), (x > 0).int() * torch.arange(4)),
    lambda x, y: (x.double().float(), x.to(y.device, y.dtype), x.type_as(y), x.cpu().to(y)),
    lambda x, y: (x + (x.bfloat16().float() - x).detach(), (x * 100).detach().half().float()),
    lambda x, y: (x.detach().bfloat16() * y.detach().bfloat16()).float(),
    lambda x, y: x.detach().to(torch.float8_e4m3fn).float(),
    lambda x, y: (y / 999).detach().to(torch.float8_e5m2).float(),
]
TRANSFORMS = [
    lambda x, y: grad(lambda z: F.mse_loss(z.tanh(), y) + F.l1_loss(z, y, reduction="sum"))(x),
    lambda x, y: grad(lambda z: F.smooth_l1_loss(z, y) + F.huber_loss(z, y))(x),
    lambda x, y: grad(lambda z: (z[0, 1:] * z[:, 1:].diagonal().sum()).sum() + z.norm())(x + 0.1),
    lambda x, y: (jacrev(lambda z: (y @ z).sin())(x[0]), vmap(torch.outer, (0, None), 1)(x, y[0])),
    lambda x, y: vmap(grad(lambda z, w: (z @ w).sigmoid()), (None, 0))(x[0], y),
    *map(slope, (torch.sigmoid, F.silu, F.gelu, F.softplus, F.logsigmoid, F.elu, F.leaky_relu)),
    *map(slope, (F.relu, F.hardtanh, lambda z: z.clamp(0, 1), lambda z: z.abs() * z.amax())),
    *map(slope, (lambda z: z.softmax(1), lambda z: z.log_softmax(0))),
    slope(lambda z: F.gelu(z, approximate="tanh")),
    slope(lambda z: F.glu(torch.cat([z, z], 1))),
    lambda x, y: vjp(lambda z, w: F.layer_norm(z, (4,), w, w, 0.1), x, y[0])[1](y),
    slope(lambda z: F.rms_norm(z, (4,), eps=0.1)),
]
COMPLEX = list(map(on_complex, [
    lambda z, w: (z + w, z - 2 * w, 1j - z, -z, z * w, z * w.real, z.add(w, alpha=1 + 2j)),
    lambda z, w: (z / w, z.real / w),
    lambda z, w: (z / 2, z / 2j, z**2, z**0, z.lerp(w, 0.3)),
    lambda z, w: (z.abs(), z.angle(), z.sgn(), z.norm(dim=1)),
    lambda z, w: ((z / 200).exp(), (w / 200).exp().abs(), torch.polar(z.real, w.imag)),
    lambda z, w: (z.log(), z.reciprocal()),
    lambda z, w: (z.conj(), z.conj().imag, z.conj() * w, z.mH @ w, torch.vdot(z[0], w[1])),
    lambda z, w: (z @ w.T, z @ w[0], torch.outer(z[0], w[1]), torch.einsum("ik,jk->ij", z, w)),
    lambda z, w: (z.sum(), z.mean(1), z.cumsum(1), z.T, z[1, 1:], torch.cat([z, w]), z.view(8)),
    lambda z, w: (torch.where(z.real > 0, z, w), z.where(z == w, 0), z.masked_fill(z != w, 1)),
    lambda z, w: torch.view_as_complex(torch.view_as_real(z * w).flip(-1)),
    lambda z, w: (z.real.to(z.dtype) @ w.T, z * z.detach(), changed(z, lambda u: u[0].mul_(w[1]))),
    lambda z, w: (z @ torch.eye(4, dtype=z.dtype), z + torch.ones_like(z), z.new_zeros(2)),
    lambda z, w: (z * z.new_tensor([1, 2j, 3, 4j]), z * torch.exp(1j * torch.arange(4))),
]))
FUNCTIONS = [
    lambda x, y: (Spike.apply(x, 2.0) * y, Straight.apply(x * y), Reversed.apply(x) * 3),
    lambda x, y: Spike.apply(Reversed.apply(Straight.apply(x)), 0.5).mul_(y),
    lambda x, y: Mixed.apply(x.tanh(), 3, y[0].tanh()),
]
# fmt: on

#: The edges whose gradients depend most on how the compiler differentiates.
KINKS = [
    lambda x, y: (x.abs(), x.maximum(y), x.clamp(-1, 1), x.clamp(min=y), F.softplus(x)),
    lambda x, y: (x.amax(), x.max(1).values, x.norm(dim=1), x.std(1)),
    lambda x, y: x**y,
    lambda x, y: (x.atan2(y), 1 / x.round().detach(), x.prod(1), 1 / x.prod(1).detach()),
    lambda x, y: (torch.where(x > 0, x.sqrt(), y), x + (x.bfloat16().float() - x).detach()),
]

CASES = [
    *ARITHMETIC,
    *SELECTIONS,
    *ACTIVATIONS,
    *LOSSES,
    *REDUCTIONS,
    *PRODUCTS,
    *VIEWS,
    *CHANGES,
    *CONSTANTS,
    *TYPES,
    *TRANSFORMS,
    *COMPLEX,
    *FUNCTIONS,
]
