"""Times one rank's share of context parallelism on one GPU, and counts the bytes that it gathers.

The rank is the last but one, which has the most to chain. The others are stand-ins whose messages
are copies of its own, so the times leave the network out.
"""

import functools
import json
from typing import Any
from unittest import mock

import recurc
import torch
import torch.distributed as dist
from cases import Case, draw_direction, train
from timing import milliseconds
from torch import Tensor

TOKENS = 32768


class Ranks:
    """What `recurc.ContextParallel` asks of torch.distributed."""

    def __init__(self, count: int) -> None:
        self.count, self.sent = count, 0

    def get_rank(self, group: None) -> int:
        return self.count - 2

    def get_world_size(self, group: None) -> int:
        return self.count

    def all_gather_object(self, gathered: list[Any], own: Any, group: None) -> None:
        gathered[:] = [own] * self.count

    def all_gather(self, gathered: list[Tensor], own: Tensor, group: None) -> None:
        self.sent += own.nbytes
        torch._foreach_copy_(gathered, [own] * self.count)


def measure(case: Case, count: int) -> dict[str, Any]:
    inputs, ranks = case.draw(), Ranks(count)
    direction = draw_direction(inputs)
    stand_ins = {x: getattr(ranks, x) for x in vars(Ranks) if not x.startswith("_")}
    with mock.patch.multiple(dist, **stand_ins):
        parallel = recurc.ContextParallel(TOKENS) if count > 1 else None
        run = functools.partial(case.call, parallel=parallel)
        train(run, inputs, direction)
        line = {"case": case.name, "ranks": count, "sent_mb": round(ranks.sent / 1e6, 2)}
        time = milliseconds(lambda: train(run, inputs, direction))
    return line | {"training_ms": round(time, 2)}


def main() -> None:
    for name in ("gdn", "ssd"):
        for count in (1, 8, 16, 32, 64):
            print(json.dumps(measure(Case(name, B=1, T=TOKENS), count)), flush=True)


if __name__ == "__main__":
    main()
