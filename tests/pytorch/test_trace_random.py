"""Random steps. Tracing compares each spec with its loop, so a wrong one would raise."""

import random

import pytest
import recurc
import torch

SIZE = 3
#: Each makes a matrix from two matrices and two vectors. All axes have one size, so that any two
#: could be given the same name by mistake.
MATRICES = [
    lambda A, B, u, v: A.T,
    lambda A, B, u, v: A @ B / 2,
    lambda A, B, u, v: A * B.T,
    lambda A, B, u, v: A - B,
    lambda A, B, u, v: A.tanh() + u,
    lambda A, B, u, v: A.softmax(0),
    lambda A, B, u, v: A.flip(0).tril(),
    lambda A, B, u, v: torch.outer(u, v),
    lambda A, B, u, v: torch.diag(u) - torch.outer(u, v),
    lambda A, B, u, v: torch.eye(SIZE) - A,
    lambda A, B, u, v: torch.eye(SIZE) * u + v[:, None],
    lambda A, B, u, v: u[:, None] - v,
    lambda A, B, u, v: torch.einsum("ij,jk,k->ki", A, B, u),
    lambda A, B, u, v: torch.cat([A[1:], u[None]]),
    lambda A, B, u, v: A.T.flatten().roll(2).view(SIZE, SIZE),
    lambda A, B, u, v: torch.where(u < A, B, v[:, None]),
    lambda A, B, u, v: torch.func.grad(lambda W: (W @ u - v).sin() @ (v @ W))(A),
    lambda A, B, u, v: torch.cat([A, B.T * v, torch.ones(2, SIZE)]).sin()[SIZE + 2 :][:SIZE],
    lambda A, B, u, v: torch.cat([A, B], 1) @ torch.cat([B, u.expand(SIZE, SIZE)]) / 3,
    lambda A, B, u, v: torch.stack([A, B.T, torch.outer(u, v)], 1).tanh()[:, :, 1],
    lambda A, B, u, v: (torch.cat([A, B, A.T]) @ u).view(SIZE, SIZE),
    lambda A, B, u, v: torch.vmap(torch.mul, (1, 0), 1)(A, B),
]
VECTORS = [
    lambda A, B, u, v: A @ u,
    lambda A, B, u, v: u @ A,
    lambda A, B, u, v: A.diagonal(),
    lambda A, B, u, v: (A * B).sum(0),
    lambda A, B, u, v: A.amax(1),
    lambda A, B, u, v: A[1] * B[:, 2],
    lambda A, B, u, v: torch.cat([A, torch.ones(SIZE, SIZE)]).sum(1)[SIZE:] * u,
    lambda A, B, u, v: torch.cat([u, A @ v]).exp()[::2].tanh(),
    lambda A, B, u, v: v * torch.cat([u.new_ones(2), u])[:2].sum() + torch.cat([u, v]).mean(),
    lambda A, B, u, v: A.trace() * v,
    lambda A, B, u, v: u.cumsum(0).sigmoid(),
]


def random_step(seed):
    def step(state, M, x):
        choices = random.Random(seed)
        matrices, vectors = [state[0], M], [state[1], x]
        for _ in range(8):
            made, kinds = choices.choice([(matrices, MATRICES)] * 2 + [(vectors, VECTORS)])
            operands = choices.choices(matrices[-3:], k=2) + choices.choices(vectors[-3:], k=2)
            made.append(choices.choice(kinds)(*operands))
        return (matrices[-1], vectors[-1]), (matrices[-2], vectors[-2])

    return step


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 20))]
)
def test_random_steps_equal_their_loops(first):
    def empty(*shape):
        return torch.empty(shape, device="meta", requires_grad=True)

    state = empty(1, 1, SIZE, SIZE), empty(1, 1, SIZE)
    for seed in range(40 * first, 40 * first + 40):
        inputs = empty(1, 2, 1, SIZE, SIZE), empty(1, 2, 1, SIZE)
        _, (matrix, _) = recurc.scan(random_step(seed), state, *inputs)
        assert matrix.shape == (1, 2, 1, SIZE, SIZE) and matrix.requires_grad
