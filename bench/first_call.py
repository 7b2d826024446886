"""Times the first training call of a case in a new process: with an empty cache, then from disk.

The driver's own cache of assembled PTX starts empty too. PyTorch's start-up is left out.
"""

import argparse
import json
import os
import tempfile
import time
from multiprocessing import get_context
from unittest import mock

import torch
from cases import Case, draw_direction, train


def first_call(name: str, sizes: dict[str, int], device: str) -> float:
    case = Case(name, **sizes)
    case.device = device
    wait = torch.get_device_module(device).synchronize
    inputs = case.draw()
    direction = draw_direction(inputs)
    train(lambda x: 2 * x["warm"], {"warm": direction}, direction)
    function = case.peer.load(is_ours=True)
    wait()
    start = time.perf_counter()
    train(lambda x: case.peer.call(function, x), inputs, direction)
    wait()
    return round(time.perf_counter() - start, 4)


def first_calls(case: Case) -> dict[str, float]:
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        caches = {"RECURC_CACHE_DIR": f"{folder}/recurc", "CUDA_CACHE_PATH": f"{folder}/driver"}
        for key in ("empty_cache_s", "from_disk_s"):
            with mock.patch.dict(os.environ, caches), get_context("spawn").Pool(1) as process:
                seconds[key] = process.apply(first_call, (case.name, case.sizes, case.device))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="gdn")
    name = parser.parse_args().case
    print(json.dumps({"case": name} | first_calls(Case(name))))


if __name__ == "__main__":
    main()
