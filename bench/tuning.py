"""Lets several processes autotune their Triton kernels on one GPU at once."""

import fcntl
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any


@functools.cache
def share_gpu(lock: Path, milliseconds: float) -> None:
    """Call it before importing a peer. Each candidate is then timed for about this long.

    Processes compile their candidates at the same time, but take turns to time them.
    """
    import triton.testing

    # fla's tuned results on disk are keyed by head sizes alone, so gdn's would serve gdn_1x8k.
    os.environ["FLA_CACHE_RESULTS"] = "0"
    do_bench = triton.testing.do_bench

    def in_turn(launch: Callable[[], object], **options: Any) -> Any:
        # The first launch compiles.
        launch()
        with lock.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return do_bench(launch, **options | {"warmup": milliseconds / 4, "rep": milliseconds})

    triton.testing.do_bench = in_turn
