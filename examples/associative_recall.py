"""Trains a small model to recall the value that went with each key, with a recurrence of its own.

The step is a delta rule that stores each token under the key of the token before it, and whose
erase gate may exceed one. It needs tqdm and matplotlib, and writes loss.png.
"""

import sys

import matplotlib.pyplot as plt
import recurc
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, softplus
from tqdm import trange

SYMBOLS, PAIRS, WIDTH, HEADS, BATCH, MOST_STEPS = 32, 12, 64, 2, 32, 1000
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def step(
    state: tuple[Tensor, Tensor], v: Tensor, q: Tensor, k: Tensor, gate: Tensor, rate: Tensor
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    S, last_key = state
    S = S * torch.exp(-softplus(rate))
    S = S + torch.outer(last_key, 2 * torch.sigmoid(gate) * (v - last_key @ S))
    return (S, normalize(k, dim=-1)), normalize(q, dim=-1) @ S


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.predict = nn.Embedding(2 * SYMBOLS, WIDTH), nn.Linear(WIDTH, 2 * SYMBOLS)
        self.vectors, self.gates = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, HEADS)
        self.rate = nn.Parameter(torch.full((1, 1, HEADS), -5.0))

    def forward(self, tokens: Tensor) -> Tensor:
        x, size = self.embed(tokens), WIDTH // HEADS
        v, q, k = self.vectors(x).unflatten(-1, (3, HEADS, size)).unbind(2)
        state = x.new_zeros(len(x), HEADS, size, size), x.new_zeros(len(x), HEADS, size)
        _, out = recurc.scan(step, state, v, q, k, self.gates(x), self.rate)
        return self.predict(out.flatten(2))


def draw() -> tuple[Tensor, Tensor]:
    """Keys, each followed by its value, and then the keys in another order; and their values."""
    keys = torch.rand(BATCH, SYMBOLS, device=DEVICE).argsort(1)[:, :PAIRS]
    values = torch.randint_like(keys, SYMBOLS, 2 * SYMBOLS)
    order = torch.rand(BATCH, PAIRS, device=DEVICE).argsort(1)
    pairs = torch.stack([keys, values], 2).flatten(1)
    return torch.cat([pairs, keys.gather(1, order)], 1), values.gather(1, order)


def main() -> int:
    torch.manual_seed(0)
    model = Model().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    losses, accuracy = [], 0.0
    with trange(MOST_STEPS) as progress:
        for _ in progress:
            tokens, answers = draw()
            logits = model(tokens)[:, -PAIRS:]
            loss = cross_entropy(logits.mT, answers)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            # Every batch is new, so this average is over data that the model had not seen.
            accuracy = 0.9 * accuracy + 0.1 * (logits.argmax(-1) == answers).float().mean().item()
            progress.set_postfix(loss=losses[-1], accuracy=accuracy)
            if accuracy > 0.99:
                break
    plt.semilogy(losses)
    plt.gca().set(xlabel="step", ylabel="loss", title="Associative recall")
    plt.savefig("loss.png")
    print(
        f"{'solved' if accuracy > 0.99 else 'gave up'} after {len(losses)} steps, at {accuracy:.1%}"
    )
    return 0 if accuracy > 0.99 else 1


if __name__ == "__main__":
    sys.exit(main())
