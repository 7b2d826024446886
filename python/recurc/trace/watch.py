"""Notices when anything that a step can read from Python has been replaced."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from recurc.trace.closure import Edge, Variables, capture

#: CPython has one object for each integer up to this, so such lengths can be compared with `is`.
_LARGEST_SHARED_INTEGER = 256


def _reader(x: Any, edge: Edge) -> Callable[[], Any]:
    """A function that follows the edge from x again, without running any Python code."""
    kind, name = edge
    if kind == "item":
        return functools.partial(operator.getitem, x, name)
    if kind == "global":
        return functools.partial(x.__globals__.get, name)
    if kind in ("attribute", "table"):
        return functools.partial(vars(x).get, name)
    if kind == "member":
        depth, member = name
        return functools.partial(vars(x.__mro__[depth]).get, member)
    if kind == "cell":
        cell = x.__closure__[x.__code__.co_freevars.index(name)]
        return functools.partial(getattr, cell, "cell_contents")
    if kind == "type":
        return functools.partial(type, x)
    return functools.partial(getattr, x, name)


class Watch:
    """The references that lead from a step to all that it can read, and where they led at first.

    It does not look inside tensors. Their values are read in each call, and their shapes and types
    are part of the key under which a trace is cached.
    """

    def __init__(self, step: Callable[..., Any]) -> None:
        closure = capture(step, Variables())
        self.step = step
        #: If the step can read something that cannot be watched, what that is.
        self.obstacle = closure.obstacle
        #: The tensors that the step can reach.
        self.tensors = tuple({id(x): x for x in closure.values if isinstance(x, Tensor)}.values())
        self._readers: list[Callable[[], Any]] = []
        for (kind, _, edges), x in zip(closure.nodes, closure.values, strict=True):
            if isinstance(x, tuple) or kind in ("method", "partial", "slice", "builtin"):
                continue  # These cannot change.
            if kind in ("sequence", "dict"):
                self._watch_length(x)
            elif kind in ("instance", "class", "module") or isinstance(x, Tensor):
                # A new attribute may hide an inherited one, or change what `hasattr` says.
                self._watch_length(vars(x))
            elif kind == "function":
                self._readers.append(_reader(x, ("field", "__code__")))
            self._readers += [_reader(x, edge) for edge, _ in edges]
        self._found = [read() for read in self._readers]

    def _watch_length(self, container: Any) -> None:
        if len(container) <= _LARGEST_SHARED_INTEGER:
            self._readers.append(functools.partial(len, container))
        else:
            length = len(container)
            self._readers.append(lambda: len(container) == length)

    def holds(self) -> bool:
        """Whether every reference still leads to the same object."""
        try:
            return all(map(operator.is_, map(operator.call, self._readers), self._found))
        except (LookupError, AttributeError, ValueError):
            # An item, an attribute or a variable has been deleted.
            return False
