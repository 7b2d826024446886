"""Times the gated delta rule on the CPU in f32, beside the chunked form in `transformers`."""

import json
import statistics
import timeit

import recurc
import torch
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

TOKENS, HEADS, WIDTH = 2048, 32, 128


def main() -> None:
    torch.manual_seed(0)
    q, k, v = torch.nn.functional.normalize(torch.randn(3, 1, TOKENS, HEADS, WIDTH), dim=-1)
    g = torch.nn.functional.logsigmoid(torch.randn(1, TOKENS, HEADS)) / 16
    beta = torch.rand(1, TOKENS, HEADS)
    sides = {
        "recurc": lambda: recurc.ops.gated_delta_rule(q, k, v, g, beta)[0],
        "transformers": lambda: torch_chunk_gated_delta_rule(q, k, v, g, beta)[0],
    }
    ours, theirs = (run() for run in sides.values())
    line = {
        f"{name}_ms": round(1000 * statistics.median(timeit.repeat(run, number=1, repeat=15)), 1)
        for name, run in sides.items()
    }
    difference = float((ours - theirs).norm() / theirs.norm())
    print(json.dumps(line | {"threads": torch.get_num_threads(), "difference": difference}))


if __name__ == "__main__":
    main()
