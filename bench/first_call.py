"""Times the first training call of a case in a new process: with an empty cache, then from disk.

The driver's own cache of assembled PTX starts empty too. PyTorch's start-up is left out.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time

import torch
from compare import Case, draw_direction


def first_call(name: str) -> float:
    case = Case(name)
    inputs = case.draw()
    direction = draw_direction(inputs)
    case.train(lambda x: 2 * x["warm"], {"warm": direction}, direction)
    function = case.peer.load(is_ours=True)
    torch.cuda.synchronize()
    start = time.perf_counter()
    case.train(lambda x: case.peer.call(function, x), inputs, direction)
    torch.cuda.synchronize()
    return round(time.perf_counter() - start, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="gdn")
    line = {"case": parser.parse_args().case}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(RECURC_CACHE_DIR=f"{folder}/recurc", CUDA_CACHE_PATH=f"{folder}/driver")
        for key in ("empty_cache_s", "from_disk_s"):
            with multiprocessing.get_context("spawn").Pool(1) as process:
                line[key] = process.apply(first_call, (line["case"],))
    print(json.dumps(line))


if __name__ == "__main__":
    main()
