"""Which calls a `configure` block reaches, and for how long."""

import asyncio
import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import recurc
import torch
from common import assert_close, conv_inputs
from recurc import ops, settings
from recurc.parallel import _Call
from recurc.settings import Settings
from torch.utils.checkpoint import checkpoint


def current():
    return Settings.parse(settings.current)


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextlib.contextmanager
def held_by_another_thread(**changes):
    block = recurc.configure(**changes)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(block.__enter__).result()
        try:
            yield
        finally:
            pool.submit(block.__exit__, None, None, None).result()


def test_blocks_nest_and_close_after_an_error():
    with recurc.configure(chunk=32, tf32=True):
        with pytest.raises(KeyError), recurc.configure(form="serial", tf32=False):
            assert current() == Settings(form="serial", chunk=32)
            raise KeyError
        assert current() == Settings(chunk=32, tf32=True)
    assert current() == Settings()


@pytest.mark.parametrize("first_to_close", [0, 1])
@pytest.mark.parametrize("enter", [held_by_another_thread, recurc.configure])
def test_overlapping_blocks_leave_nothing_on(enter, first_to_close):
    blocks = [enter(tf32=True, chunk=16), recurc.configure(tf32=True)]
    for block in blocks:
        block.__enter__()
    blocks.pop(first_to_close).__exit__(None, None, None)
    blocks.pop().__exit__(None, None, None)
    assert current() == in_a_thread(current) == Settings()


def test_other_threads_follow_all_but_tf32():
    with recurc.configure(form="serial", tf32=True):
        assert in_a_thread(current) == Settings(form="serial")


def test_a_thread_in_a_block_follows_only_its_own():
    with held_by_another_thread(form="serial"), recurc.configure(chunk=32):
        with held_by_another_thread(chunk=16, tf32=True):
            assert current() == Settings(chunk=32)
        assert current() == Settings(chunk=32)


def test_asyncio_tasks_keep_their_own_precision():
    async def request(tf32):
        with recurc.configure(tf32=tf32):
            await asyncio.sleep(0)
            return current().tf32

    async def serve():
        return await asyncio.gather(request(True), request(False), request(True))

    assert asyncio.run(serve()) == [True, False, True]
    assert current() == Settings()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_drops_the_blocks_of_other_threads():
    with held_by_another_thread(form="serial"):
        block = recurc.configure(chunk=32)
        with block:
            child = os.fork()
            inside = current()
        if child == 0:
            os._exit(int((inside, current()) != (Settings(chunk=32), Settings())))
    assert os.waitpid(child, 0)[1] == 0


def expected_on_autograds_thread():
    """PyTorch 2.11 does not tell that thread whose backward pass it runs."""
    return Settings(chunk=32, tf32=torch._C._is_key_in_tls("context"))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_recomputation_has_the_settings_of_the_backward_call(device, is_reentrant):
    seen, caller, chosen = [], threading.get_ident(), Settings(chunk=32, tf32=True)

    def block(x):
        is_caller = threading.get_ident() == caller
        seen.append(current() == (chosen if is_caller else expected_on_autograds_thread()))
        return x.sin()

    x = torch.ones(2, device=device, requires_grad=True)
    with recurc.configure(chunk=32, tf32=True):
        checkpoint(block, x, use_reentrant=is_reentrant).sum().backward()
    assert seen == [True, True]


def test_autograds_threads_have_the_callers_block_on_the_cpu_too():
    """The engine moves backward passes to a thread of its own once they nest deeply enough."""
    seen, caller = [], threading.get_ident()

    def nest(_=None):
        if threading.get_ident() != caller:
            seen.extend([current(), expected_on_autograds_thread()])
            return
        x = torch.ones((), requires_grad=True)
        x.register_hook(nest)
        x.backward()

    with recurc.configure(chunk=32, tf32=True):
        nest()
    got, want = seen
    assert got == want and (got.tf32 or torch.__version__ < "2.16")


def test_a_compiled_graph_follows_the_settings_of_each_call():
    graphs, seen = [], []

    def backend(graph, _):
        [call] = [x for x in graph.graph.nodes if "causal_conv1d" in str(x.target)]
        [chosen] = [Settings.parse(x) for x in call.args if isinstance(x, str)]
        graphs.append(chosen)
        return lambda *inputs: (seen.append(chosen), graph(*inputs))[1]

    compiled = torch.compile(lambda *x: ops.causal_conv1d(*x), backend=backend, fullgraph=True)
    inputs = conv_inputs()
    compiled(*inputs)
    with recurc.configure(tf32=True):
        compiled(*inputs)
        in_a_thread(lambda: compiled(*inputs))
    compiled(*inputs)
    assert [x.tf32 for x in seen] == [False, True, False, False]
    assert len(graphs) == 2


def test_tf32_switches_do_not_reach_the_chaining_of_ranks(device):
    runner = recurc.load("gdn2")._runner
    call = _Call(SimpleNamespace(_own=None, _is_packed=False), runner, {}, "")
    transition, state = torch.randn(2, 1, 2, 64, 64, device=device)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device):
            got = call.apply(call.state_infos[0], transition, state, is_transposed=False)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(got, transition.double() @ state.double(), 1e-6)


def test_a_block_inside_a_compiled_function():
    @torch.compile(backend="eager")
    def inside(x):
        with recurc.configure(chunk=32):
            return x + 1, settings.current

    assert Settings.parse(inside(torch.ones(1))[1]) == Settings(chunk=32)
    assert current() == Settings()
