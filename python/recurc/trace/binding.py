"""Makes the inputs of a traced spec from the real tensors of a call."""

import collections
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from recurc.interface import Tensors
from recurc.launch import MAX_DECODE_TOKENS
from recurc.trace.algebra import Reshape, Slice
from recurc.trace.arguments import Arguments
from recurc.trace.tracing import Traced

View = Slice | Reshape
Views = tuple[View, ...]


def _split_together(x: Tensor, views: Iterable[View]) -> dict[View, Tensor]:
    """Takes those of the views that are disjoint slices along one axis, with one `split` an axis.

    The backward pass of each separate slice would fill a tensor of x's size with zeros, copy the
    slice's gradient into it, and add it to the others. That of `split` is a single `cat`.
    """
    by_axis = collections.defaultdict(list)
    for view in views:
        if isinstance(view, Slice) and view.step == 1:
            by_axis[view.axis].append(view)
    taken: dict[View, Tensor] = {}
    for axis, slices in by_axis.items():
        sizes: list[int] = []
        places, end = {}, 0
        for view in sorted(slices):
            if view.start >= end:
                sizes += [view.start - end] if view.start > end else []
                places[view], end = len(sizes), view.stop
                sizes.append(view.stop - view.start)
        if len(places) > 1:
            pieces = x.split(sizes + ([x.shape[axis] - end] if end < x.shape[axis] else []), axis)
            taken |= {view: pieces[place] for view, place in places.items()}
    return taken


def _take_views(x: Tensor, wanted: Sequence[Views]) -> dict[Views, Tensor]:
    """Applies each series of views to x. Series that start alike share their first views."""
    found: dict[Views, Tensor] = {(): x}
    rests = collections.defaultdict(list)
    for views in filter(None, wanted):
        rests[views[0]].append(views[1:])
    if not rests:
        return found
    taken = _split_together(x, rests)
    for view, rest in rests.items():
        inner = _take_views(taken[view] if view in taken else view(x), rest)
        found |= {(view, *views): y for views, y in inner.items()}
    return found


def _may_chunk(arguments: Arguments) -> bool:
    """Whether a call has a matrix state, and is too long to be a decode."""
    # Comparing a symbolic length would add a guard to the graph that is being traced.
    is_short = isinstance(arguments.tokens, int) and arguments.tokens <= MAX_DECODE_TOKENS
    return not is_short and any(x.ndim > 3 for x in arguments.tensors[: arguments.states])


def tensors_for_spec(
    traced: Traced, arguments: Arguments, closed_over: Sequence[Tensor]
) -> Tensors:
    """The tensors to pass to the spec's operator, by name."""
    spec, device = traced.spec, arguments.device
    for x in closed_over:
        if x.ndim and x.device != device:
            raise ValueError(
                f"{traced.line}: the step uses a tensor of shape {list(x.shape)} on {x.device}, "
                f"but the state is on {device}; move them to one device"
            )
    numbers = [
        torch.full((), x, dtype=arguments.working_dtype, device=device) for x in traced.numbers
    ]
    sources = dict(enumerate([*arguments.tensors, *closed_over, *numbers]))
    for number, recipe in spec.recipes.items():
        with torch._C._DisableAutocast():
            sources[number] = arguments.precompute(recipe, closed_over)
    wanted = collections.defaultdict(list)
    for source in filter(None, spec.program.inputs.values()):
        wanted[source.argument].append(source.views)
    views = {n: _take_views(arguments.in_kernel_type(sources[n]), x) for n, x in wanted.items()}
    tensors = {}
    for name, declared in spec.program.inputs.items():
        if declared is None:
            tensors[name] = arguments.placeholder()
        else:
            x, axes = views[declared.argument][declared.views], spec.leading[declared.argument]
            if "T" in axes and x.ndim > len(axes) and x.stride(-1) == 2 and _may_chunk(arguments):
                # The parts of a complex input, and slices such as x[0::2], take every other number.
                # A chunked kernel can load its tiles in bulk only if their rows are contiguous.
                x = x.contiguous()
            tensors[name] = arguments.in_kernel_shape(x, declared, axes)
    return tensors
