"""The rule by which `torch.vmap` runs a spec's custom ops.

Heads are independent, so N entries with H heads each are one call with N · H heads. Merging into
the heads rather than the batch lets each entry have its own parameters, and its own gradients for
them. It also suits packed sequences, whose batch must be 1. Grouped heads stay right: if a tensor
has G heads, head n · H + h reads its entry (n · H + h) / (H / G), which is n · G + h / (H / G).

A tensor without a head axis, such as `cu_seqlens` or one that a step closes over, cannot differ
between the entries of one call. If it has to, or needs a gradient, there is a call for each entry.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurc.interface import Interface, Options


def run_batched(
    op: Callable[..., list[Tensor]],
    interface: Interface,
    options: Options,
    count: int,
    arguments: Sequence[tuple[Any, int | None, str | None]],
    results: Sequence[str],
) -> list[Tensor]:
    """Returns the op's results, each with the mapped dimension first.

    Args:
        count: The size of the mapped dimension.
        arguments: For each argument of the op, its value, its mapped dimension if it has one, and
            the name of the spec's tensor that is shaped like it, if there is one.
        results: For each result, the name of the spec's tensor that is shaped like it.
    """
    if count == 0:
        raise ValueError(f"vmap gave {interface.name} no entries; map over at least one")

    def has_heads(name: str | None) -> bool:
        return name in interface.tensors and interface.heads in interface.axes(name, options)

    mapped = [name for _, dim, name in arguments if dim is not None]
    if not all(map(has_heads, [*mapped, *results])):
        calls = [
            op(*[x if dim is None else x.select(dim, n) for x, dim, _ in arguments])
            for n in range(count)
        ]
        return [torch.stack(each) for each in zip(*calls, strict=True)]

    merged = []
    for x, dim, name in arguments:
        if x is not None and name is not None and has_heads(name):
            x = x.expand(count, *x.shape) if dim is None else x.movedim(dim, 0)
            heads = interface.position(interface.heads, name, x[0], options)
            x = x.movedim(0, heads).flatten(heads, heads + 1)
        merged.append(x)
    separated = []
    for name, x in zip(results, op(*merged), strict=True):
        heads = interface.position(interface.heads, name, x, options)
        separated.append(x.unflatten(heads, (count, x.shape[heads] // count)).movedim(heads, 0))
    return separated
