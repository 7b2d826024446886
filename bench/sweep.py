"""Times the shapes of published models, and many lengths and batches, beside their floors."""

import argparse
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from cases import Case, collect, train
from peers import Tensors
from timing import milliseconds
from torch import Tensor

BYTES_PER_MILLISECOND = 3.01e9
UNEVEN = [8192, 3001, 2048, 1500, 777, 512, 200, 100, 37, 16, 1]
#: Each changes some sizes of one of the cases of specs/*.json. B × T is 16,384 unless it says not.
SHAPES: dict[str, tuple[str, dict[str, int]]] = (
    {
        "Mamba 130M": ("mamba1", {"D": 1536}),
        "Mamba-2 130M": ("ssd", {"H": 24}),
        "Nemotron-H 8B": ("ssd", {"H": 128, "G": 8}),
        "Nemotron-H 56B": ("ssd", {"H": 256, "G": 8, "N": 256}),
        "Granite 4.0 H Tiny": ("ssd", {"H": 48}),
        "Qwen3.5 2B": ("gdn", {"T": 4096, "H": 16}),
        "Qwen3.5 27B": ("gdn", {"T": 4096, "H": 48}),
        "Qwen3.5 397B, 1 GPU of 8": ("gdn", {"T": 4096, "H": 8, "Hq": 2, "Hk": 2}),
        "Olmo Hybrid 7B": ("gdn", {"T": 4096, "H": 30, "Hq": 30, "Hk": 30, "K": 96, "V": 192}),
        "GLM-5.3-Flash": ("kda", {"H": 64}),
    }
    | {
        f"{case} {batch}x{tokens}": (case, {"B": batch, "T": tokens})
        for case in ("conv", "mamba1", "ssd", "gdn", "gdn2")
        for batch, tokens in ((1, 128), (1, 2048), (1, 16384), (1, 65536), (64, 128), (16, 1024))
    }
    | {f"{case} packed": (case, {"B": 1, "T": sum(UNEVEN)}) for case in ("ssd", "gdn", "gdn2")}
)


class Shape:
    def __init__(self, name: str) -> None:
        self.name, self.case = name, Case(SHAPES[name][0], **SHAPES[name][1])
        self.settings: dict[str, Any] = {"final_state": False}
        if name.endswith("packed"):
            offsets = [0, *itertools.accumulate(UNEVEN)]
            self.settings["cu_seqlens"] = torch.tensor(offsets, device="cuda")
            self.numbers = torch.repeat_interleave(torch.tensor(UNEVEN))[None].int().cuda()

    def run(self, inputs: Tensors) -> Tensor:
        return self.case.call(inputs, **self.settings)

    def run_peer(self, inputs: Tensors) -> Tensor:
        packing = {x: self.settings[x] for x in self.settings.keys() & {"cu_seqlens"}}
        if packing and self.case.name == "ssd":
            packing = {"seq_idx": self.numbers}
        function = functools.partial(self.case.peer.load(is_ours=False), **packing)
        return self.case.peer.call(function, inputs)

    def times(self, run: Callable[[Tensors], Tensor]) -> Iterator[tuple[str, float]]:
        inputs = self.case.draw()
        direction = torch.randn_like(run(inputs))
        read = sum(x.nbytes for x in inputs.values())
        yield "forward_ms", milliseconds(lambda: run(inputs))
        yield "forward_floor_ms", (read + direction.nbytes) / BYTES_PER_MILLISECOND
        yield "training_floor_ms", (3 * read + 2 * direction.nbytes) / BYTES_PER_MILLISECOND
        yield "training_ms", milliseconds(lambda: train(run, inputs, direction))

    def measure(self, is_ours: bool) -> dict[str, Any]:
        times = self.times(self.run if is_ours else self.run_peer)
        return {"shape": self.name, "side": "recurc" if is_ours else "peer"} | collect(
            times, is_ours
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="", help="only the shapes with this in the name")
    parser.add_argument("--peer", action="store_true", help="time the peer too")
    given = parser.parse_args()
    for name in SHAPES:
        for is_ours in (True, False) if given.peer else (True,):
            if given.part in name:
                print(json.dumps(Shape(name).measure(is_ours)), flush=True)


if __name__ == "__main__":
    main()
