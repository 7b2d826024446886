"""Processes that run cases, so that a crash, a hang or a broken CUDA context ends only one case."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, cast

# Workers are forked from a server that has imported PyTorch, but has not touched the GPU.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["recurc"])


class WorkerLost(Exception):
    """The process died, or was killed for taking too long."""


def _serve(connection: Connection) -> None:
    # In a group of its own, so that the programs that a case starts can be killed with it.
    os.setpgid(0, 0)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        connection.send(pkgutil.resolve_name(function)(*arguments))


class Worker:
    """It starts a process at its first call, and another at the first call after `stop`."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, function: str, *arguments: Any) -> Any:
        """`function` is "module:name", so that the caller need not import it."""
        if self._running is None:
            ours, theirs = _context.Pipe()
            started = _context.Process(target=_serve, args=(theirs,))
            started.start()
            theirs.close()
            self._running = started, ours
        process, connection = self._running
        try:
            connection.send((function, arguments))
            if connection.poll(self.timeout):
                return connection.recv()
            problem = f"no result within {self.timeout:g} s"
        except (EOFError, ConnectionError):
            process.join(self.timeout)
            problem = f"the process ended with exit code {process.exitcode}"
        self.stop()
        raise WorkerLost(problem)

    def stop(self) -> None:
        if self._running is not None:
            (process, connection), self._running = self._running, None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(cast(int, process.pid), signal.SIGKILL)
            process.kill()
            process.join()
            connection.close()
