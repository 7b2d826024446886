"""The ways to time a call on a GPU."""

import statistics
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]
CALLS_IN_GRAPH, REPLAYS, EAGER_CALLS = 4, 15, 2000
#: Replays take about this long at most, so slow calls get fewer, down to `FEWEST_REPLAYS`.
REPLAY_BUDGET_MS, FEWEST_REPLAYS = 600, 3
#: A slower call is timed without a graph, since the host's share of it is under 2%.
SLOWEST_IN_GRAPH_MS = 75


def event_milliseconds(work: Work) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def milliseconds(
    work: Work, calls: int = CALLS_IN_GRAPH, slowest_in_graph: float = SLOWEST_IN_GRAPH_MS
) -> float:
    """The median of replays of a CUDA graph of `calls` calls, as in `recurc bench`. Per call."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
        eager = event_milliseconds(work)
        if slowest_in_graph < eager < 1000:
            # The host may have stalled, as when Python collects garbage.
            eager = min(eager, event_milliseconds(work))
    if eager > slowest_in_graph:
        return eager
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            work()
    affordable = int(REPLAY_BUDGET_MS / (2 * calls * eager))
    timings = []
    for _ in range(min(max(affordable, FEWEST_REPLAYS), REPLAYS)):
        # The GPU works on this replay while the host launches the timed one.
        graph.replay()
        timings.append(event_milliseconds(graph.replay) / calls)
    return statistics.median(timings)


def kernel_milliseconds(work: Work) -> float:
    """The sum of a call's kernels, without the gaps between them."""
    work()
    work()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(CALLS_IN_GRAPH):
            work()
        torch.cuda.synchronize()
    kernels = [x for x in profile.events() if x.device_type == torch.profiler.DeviceType.CUDA]
    if not kernels:
        raise RuntimeError("PyTorch's profiler saw no kernels")
    return sum(x.time_range.elapsed_us() for x in kernels) / 1000 / CALLS_IN_GRAPH


def eager_microseconds(work: Work, calls: int = EAGER_CALLS) -> float:
    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / calls
