"""`configure`: choices that change how a result is computed, but not its value beyond rounding.

`settings.current` holds the calling thread's settings, as JSON text. It is worked out on each read
from the `configure` blocks that are open. So nothing has to be restored when a block closes, and
the blocks of different threads or asyncio tasks may close in any order.
"""

import contextlib
import contextvars
import dataclasses
import json
import os
import sys
import types
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

import torch

from recurc import _native

Form = Literal["auto", "serial", "chunked", "decode"]
FORMS = get_args(Form)


class Settings(NamedTuple):
    """The arguments of `configure`, with their defaults."""

    form: Form = "auto"
    chunk: int = 0
    segments: int = 0
    tf32: bool = False
    backend: str = "auto"

    @staticmethod
    def parse(text: str) -> "Settings":
        return Settings(**json.loads(text or "{}"))

    def text(self) -> str:
        """As JSON, since a custom op can take a string but not an object. The defaults give ""."""
        return "" if self == Settings() else json.dumps(self._asdict())

    def updated(self, **changes: Any) -> "Settings":
        """A validated copy with these fields changed. A value of None leaves its field as it is."""
        settings = self._replace(**{name: x for name, x in changes.items() if x is not None})
        if settings.form not in FORMS:
            raise ValueError(f"form is {settings.form!r}; expected one of {', '.join(FORMS)}")
        if settings.backend not in ("auto", "vulkan"):
            raise ValueError(f"backend is {settings.backend!r}; expected 'auto' or 'vulkan'")
        return settings


@dataclasses.dataclass(frozen=True, eq=False)
class _Block:
    """One `with configure(...)`."""

    #: The settings of calls in the block.
    inside: str
    #: The settings that threads outside any block inherit from this one. They are the same but
    #: without tf32, since those threads have not agreed to lose precision.
    elsewhere: str
    #: The block around it, in its own thread.
    outer: "_Block | None"


#: The open blocks of all threads, oldest first. It needs no lock, since each access is a single
#: list operation, which is atomic.
_open_blocks: list[_Block] = []
#: The block that this thread or asyncio task entered last. It may have closed since.
_last_entered: contextvars.ContextVar[_Block | None] = contextvars.ContextVar(
    "recurc.configure", default=None
)


def _first_open(block: _Block | None) -> _Block | None:
    """The block itself if it is still open, or else the nearest open block around it."""
    while block is not None and block not in _open_blocks:
        block = block.outer
    return block


def _own_block() -> _Block | None:
    """The innermost open block of this thread."""
    block = _first_open(_last_entered.get())
    # Activation checkpointing recomputes on autograd's threads. PyTorch gives them the context
    # variables of the thread that called backward(), under this key. Version 2.11 does not, so
    # there they count as threads that are inside no block.
    if block is None and torch._C._is_key_in_tls("context"):
        return _first_open(torch._C._get_obj_in_tls("context").get(_last_entered))
    return block


class _Module(types.ModuleType):
    """Makes `settings.current` a property.

    torch.compile cannot trace a function that reads a context variable. It does read an attribute
    of a module, and checks it again before each call of the graph.
    """

    @property
    def current(self) -> str:
        if not _open_blocks:
            return ""
        if own := _own_block():
            return own.inside
        newest = _open_blocks[-1:]  # A slice, since another thread may just have closed the last.
        return newest[0].elsewhere if newest else ""


current: str
sys.modules[__name__].__class__ = _Module


@contextlib.contextmanager
def configure(
    *,
    form: Form | None = None,
    chunk: int | None = None,
    segments: int | None = None,
    tf32: bool | None = None,
    backend: Literal["auto", "vulkan"] | None = None,
) -> Iterator[None]:
    """Sets how calls in this block are computed, and their backward passes too.

    Blocks nest. A thread or asyncio task that is inside a block follows only its own blocks. A
    thread that is inside none, such as a worker of `nn.DataParallel`, follows the newest open block
    of any other thread. The exception is `tf32`: no thread lowers the precision of another.

    A forward pass that activation checkpointing recomputes follows the blocks around the call of
    `backward`. With PyTorch 2.11 on a GPU, autograd's threads count as being inside no block, so
    the recomputation runs without `tf32`.

    Args:
        form: "serial", "chunked" or "decode". Asking for a form that the recurrence does not have
            is an error. "auto" decodes calls of up to four tokens a sequence, and otherwise lets
            the compiler choose.
        chunk: The tokens in a chunk, which one round of tensor-core products takes: 16, 32 or 64,
            or 0 to let the compiler choose.
        segments: Cuts each sequence into this many segments, which are scanned in parallel. 0 lets
            the runtime choose.
        tf32: Lets f32 matrix products round their operands to tf32.
        backend: "vulkan" copies CPU tensors to a Vulkan device and back, in every call.
    """
    outer = _own_block()
    settings = Settings.parse(outer.inside if outer else "").updated(
        form=form, chunk=chunk, segments=segments, tf32=tf32, backend=backend
    )
    block = _Block(settings.text(), settings._replace(tf32=False).text(), outer)
    _last_entered.set(block)
    _open_blocks.append(block)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # A fork may have closed it already.
            _open_blocks.remove(block)


def _close_blocks_of_other_threads() -> None:
    """Runs in a forked child, where the other threads are gone and cannot close their blocks."""
    own = []
    block = _own_block()
    while block is not None:
        own.append(block)
        block = _first_open(block.outer)
    _open_blocks[:] = reversed(own)


os.register_at_fork(after_in_child=_close_blocks_of_other_threads)


def devices() -> list[dict[str, Any]]:
    """The CPU, then each CUDA and Vulkan device: its "backend", "index", "name" and "target"."""
    return json.loads(_native.devices())["devices"]
