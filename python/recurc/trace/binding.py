"""Makes the inputs of a traced spec from the real tensors of a call."""

import collections
import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from recurc.interface import Tensors
from recurc.launch import MAX_DECODE_TOKENS
from recurc.observers import is_observed, records_gradients
from recurc.sliced import Place, Sliced, Slicing
from recurc.trace.algebra import Reshape, Shape, Slice
from recurc.trace.arguments import Arguments
from recurc.trace.tape import share_memory
from recurc.trace.tracing import MAX_CACHED_SPECS, Spec, Traced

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


@functools.lru_cache(maxsize=MAX_CACHED_SPECS)
def _disjoint_slices(shape: Shape, inputs: tuple[tuple[str, Views], ...]) -> Slicing:
    """Chooses the views of a token whose gradients the kernel can write into that of the token.

    Of views that overlap, it takes the first, since autograd has to add the others to that one.

    Args:
        inputs: The name of each input of the spec that is a view of the token, and its views.
    """
    is_taken, places = torch.zeros(shape, dtype=torch.bool, device="cpu"), []
    for name, views in inputs:
        x = functools.reduce(lambda x, view: view(x), views, is_taken).squeeze()
        # A reshape of a slice may be a copy. And kernels store whole vectors only to contiguous
        # rows, so they would lose more time on a slice such as x[0::2] than the join takes.
        has_contiguous_rows = x.stride()[-1:] in ((), (1,))
        if share_memory(x, is_taken) and has_contiguous_rows and x.numel() and not x.any():
            x.fill_(True)
            places.append(Place(name, x.stride(), int(x.storage_offset())))
    return Slicing(math.prod(shape), tuple(places), not is_taken.all())


def _sliced_arguments(spec: Spec, wholes: dict[int, Tensor], arguments: Arguments) -> list[Sliced]:
    """The arguments whose slices can share one gradient buffer. See `recurc.sliced`."""
    inputs = collections.defaultdict(list)
    for name, source in spec.program.inputs.items():
        if source and any(isinstance(view, Slice) for view in source.views):
            inputs[source.argument].append((name, source.views))
    if not inputs or is_observed() or not records_gradients():
        return []
    found = []
    for number, views in inputs.items():
        whole, axes = wholes[number], spec.leading[number]
        # If the batch shares an input, autograd has to sum its slices' gradients over the batch.
        is_broadcast = "T" in axes and whole.shape[0] != arguments.batch
        if whole.requires_grad and not is_broadcast:
            leading = 0 if not axes else 2 if number < arguments.states else 3
            slicing = _disjoint_slices(tuple(whole.shape[leading:]), tuple(views))
            if slicing.places:
                found.append(Sliced(whole, slicing))
    return found


def tensors_for_spec(
    traced: Traced, arguments: Arguments, closed_over: Sequence[Tensor]
) -> tuple[Tensors, list[Sliced]]:
    """The tensors to pass to the spec's operator, by name, and those that they are slices of."""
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
    wholes = {n: arguments.in_kernel_type(sources[n]) for n in wanted}
    views = {n: _take_views(wholes[n], x) for n, x in wanted.items()}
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
    return tensors, _sliced_arguments(spec, wholes, arguments)
