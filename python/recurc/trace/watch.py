"""Notices when anything that a step can read from Python has been replaced."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from recurc import _native
from recurc.trace.closure import Edge, Variables, capture


def _as_item(x: Any, edge: Edge) -> tuple[Any, Any] | None:
    """The container and the key by which an edge leads from x, unless it reads an attribute."""
    kind, name = edge
    if kind == "item":
        return x, name
    if kind == "global":
        return x.__globals__, name
    if kind in ("attribute", "table"):
        return vars(x), name
    if kind == "member":
        depth, member = name
        return vars(x.__mro__[depth]), member
    return None


def _as_attribute(x: Any, edge: Edge) -> tuple[Any, str]:
    """The object and the name of its attribute, for any other edge from x."""
    kind, name = edge
    if kind == "cell":
        return x.__closure__[x.__code__.co_freevars.index(name)], "cell_contents"
    return x, "__class__" if kind == "type" else name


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
        items, attributes, containers = [], [], []
        for (kind, _, edges), x in zip(closure.nodes, closure.values, strict=True):
            if isinstance(x, tuple) or kind in ("method", "partial", "slice", "builtin"):
                continue  # These cannot change.
            if kind in ("sequence", "dict"):
                containers.append(x)
            elif kind in ("instance", "class", "module") or isinstance(x, Tensor):
                # A new attribute may hide an inherited one, or change what `hasattr` says.
                containers.append(vars(x))
            elif kind == "function":
                attributes.append((x, "__code__"))
            for edge, _ in edges:
                if item := _as_item(x, edge):
                    items.append(item)
                else:
                    attributes.append(_as_attribute(x, edge))
        #: Says whether every reference still leads to the same object.
        self.holds: Callable[[], bool] = functools.partial(
            _native.are_unchanged,
            tuple((x, key, x[key]) for x, key in items),
            tuple((x, name, getattr(x, name)) for x, name in attributes),
            tuple((x, len(x)) for x in containers),
        )
