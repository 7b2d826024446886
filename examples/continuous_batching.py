"""Serves requests that come and go, with their states in one pool of slots.

Each turn prefills the requests that have just found a slot, as one packed call, and then decodes a
token for all that are running. The decode batch keeps its size by padding, so on a GPU it is one
CUDA graph. Slot 0 stays zero: a new request reads it, and writes its own.
"""

import itertools
import sys
from collections import deque
from dataclasses import dataclass

import recurc
import torch
from torch import Tensor, nn

SYMBOLS, WIDTH, SLOTS = 100, 64, 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Request:
    tokens: list[int]
    prompt: int
    total: int


def integers(values: list[int]) -> Tensor:
    return torch.tensor(values, device=DEVICE)


class Server:
    def __init__(self) -> None:
        self.embed = nn.Embedding(SYMBOLS, WIDTH, device=DEVICE)
        self.layer = recurc.nn.Mamba2(WIDTH, 32, headdim=32, device=DEVICE)
        self.predict = nn.Linear(WIDTH, SYMBOLS, device=DEVICE)
        _, self.pool = self.layer(torch.empty(1 + SLOTS, 0, WIDTH, device=DEVICE))
        self.running: dict[int, Request] = {}
        self.last, self.slots = integers([0] * SLOTS), integers([-1] * SLOTS)
        self.graph = torch.cuda.CUDAGraph() if DEVICE == "cuda" else None
        self.next = self.step()
        if self.graph:
            with torch.cuda.graph(self.graph):
                self.next = self.step()

    def step(self) -> Tensor:
        out, _ = self.layer(
            self.embed(self.last[:, None]), self.pool, slots=recurc.Slots(self.slots)
        )
        return self.predict(out[:, 0]).argmax(-1)

    def prefill(self, new: dict[int, Request]) -> None:
        offsets = integers([0, *itertools.accumulate(len(x.tokens) for x in new.values())])
        tokens = integers([token for x in new.values() for token in x.tokens])
        slots = recurc.Slots(read=integers([0] * len(new)), write=integers(list(new)))
        out, _ = self.layer(self.embed(tokens[None]), self.pool, cu_seqlens=offsets, slots=slots)
        for request, token in zip(
            new.values(), self.predict(out[0, offsets[1:] - 1]).argmax(-1).tolist(), strict=True
        ):
            request.tokens.append(token)
        self.running |= new

    def decode(self) -> None:
        spare = SLOTS - len(self.running)
        self.last.copy_(integers([x.tokens[-1] for x in self.running.values()] + [0] * spare))
        self.slots.copy_(integers([*self.running] + [-1] * spare))
        if self.graph:
            self.graph.replay()
        else:
            self.next = self.step()
        for request, token in zip(self.running.values(), self.next.tolist(), strict=False):
            request.tokens.append(token)
        self.running = {slot: x for slot, x in self.running.items() if len(x.tokens) < x.total}

    def serve(self, waiting: deque[Request]) -> None:
        while waiting or self.running:
            free = [slot for slot in range(1, SLOTS + 1) if slot not in self.running]
            if new := {slot: waiting.popleft() for slot in free if waiting}:
                self.prefill(new)
            self.decode()

    def agrees(self, request: Request) -> bool:
        """With the whole text in one call."""
        out, _ = self.layer(self.embed(integers(request.tokens[:-1])[None]))
        return (
            self.predict(out[0, request.prompt - 1 :]).argmax(-1).tolist()
            == request.tokens[request.prompt :]
        )


@torch.no_grad()
def main() -> int:
    torch.manual_seed(0)
    server = Server()
    requests = [
        Request(torch.randint(SYMBOLS, (prompt,)).tolist(), prompt, prompt + 2 + prompt % 7)
        for prompt in torch.randint(5, 60, (12,)).tolist()
    ]
    server.serve(deque(requests))
    if not all(map(server.agrees, requests)):
        return 1
    print(f"all {len(requests)} requests match their runs alone")
    return 0


if __name__ == "__main__":
    sys.exit(main())
