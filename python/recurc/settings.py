"""Choices that change how a result is computed, and the result only within rounding."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

from recurc import _native

Form = Literal["auto", "serial", "chunked", "decode"]
FORMS = get_args(Form)


class Settings(NamedTuple):
    form: Form = "auto"
    chunk: int = 0
    segments: int = 0
    tf32: bool = False
    backend: str = "auto"

    @staticmethod
    def parse(text: str) -> "Settings":
        return Settings(**json.loads(text or "{}"))


#: As JSON, since that can be an argument of a custom op.
current = ""


def changed(**changes: Any) -> str:
    """The current settings, with the changes that are not None."""
    given = {name: value for name, value in changes.items() if value is not None}
    settings = Settings.parse(current)._replace(**given)
    if settings.form not in FORMS:
        raise ValueError(f"form is {settings.form!r}; expected one of {', '.join(FORMS)}")
    if settings.backend not in ("auto", "vulkan"):
        raise ValueError(f"backend is {settings.backend!r}; expected 'auto' or 'vulkan'")
    return json.dumps(settings._asdict())


@contextlib.contextmanager
def configure(
    *,
    form: Form | None = None,
    chunk: int | None = None,
    segments: int | None = None,
    tf32: bool | None = None,
    backend: Literal["auto", "vulkan"] | None = None,
) -> Iterator[None]:
    """Sets how calls in this block are computed, in every thread, and their backward passes too.

    Args:
        form: A form that cannot be had is an error. "auto" decodes up to four tokens a sequence.
        chunk: 16, 32 or 64 tokens, or 0 to let the compiler choose.
        segments: Cuts each sequence into so many, which run in parallel. 0 lets the runtime choose.
        tf32: Lets f32 matrix products round their operands to tf32.
        backend: "vulkan" copies CPU tensors to a Vulkan device and back, in every call.
    """
    global current
    previous = current
    current = changed(form=form, chunk=chunk, segments=segments, tf32=tf32, backend=backend)
    try:
        yield
    finally:
        current = previous


def devices() -> list[dict[str, Any]]:
    """The CPU, then each CUDA and Vulkan device: its "backend", "index", "name" and "target"."""
    return json.loads(_native.devices())["devices"]
