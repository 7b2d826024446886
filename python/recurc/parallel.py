"""Context parallelism: each rank scans one segment of time, and ranks exchange only summaries.

If a step is affine in its state, so is a whole segment: it takes the state s to M s + N. M is the
segment's *transition*. N is its *contribution*, the final state that it reaches from s = 0. In the
forward pass, each rank

1. computes the M and N of its own segment,
2. all-gathers those of the other ranks,
3. chains those of the earlier ranks into its true initial state, such as M₂ (M₁ N₀ + N₁) + N₂ for
   rank 3, where N₀ already includes the effect of the caller's initial state, and
4. runs the ordinary kernels from that state.

The backward pass mirrors this. A segment takes the adjoint Λ, the gradient of the state at its end,
to Mᵀ Λ + N′ at its start, where N′ comes from the gradients of the segment's own outputs. M is kept
from the forward pass, so only N′ is gathered.
"""

import itertools
import json
import string
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from recurc import _native
from recurc.interface import Options, Tensors
from recurc.launch import Request, Runner
from recurc.observers import is_recorded
from recurc.unused import refuse_unused


class _Segment(NamedTuple):
    """The tokens that one rank holds, and the sequences that they belong to."""

    #: The numbers of those sequences, among the sequences of all ranks.
    sequences: range
    #: The rank's own `cu_seqlens`, counted from its first token.
    offsets: list[int]
    #: Whether its first sequence started on an earlier rank.
    started_earlier: bool
    #: Whether its last sequence ends on a later rank.
    ends_later: bool

    @property
    def passes_through(self) -> bool:
        """Whether one sequence starts before the segment and ends after it, which needs its M."""
        return self.started_earlier and self.ends_later and len(self.sequences) == 1


def _make_segment(offsets: list[int], start: int, end: int) -> _Segment:
    """The segment of the tokens [start, end), given the `cu_seqlens` of all ranks together."""
    # A rank holds the sequences that overlap its tokens. An empty sequence on the boundary between
    # two ranks goes to the later one, and one at the very end goes to the last rank.
    held = [
        index
        for index, (first, last) in enumerate(itertools.pairwise(offsets))
        if (first < end or first == end == offsets[-1]) and (last > start or first >= start)
    ]
    own = offsets[held[0] : held[-1] + 2]
    cuts = [min(max(x, start), end) - start for x in own]
    return _Segment(range(held[0], held[-1] + 1), cuts, own[0] < start, own[-1] > end)


def _holds_data(x: Tensor) -> bool:
    """False for meta tensors, and for subclasses with `__torch_dispatch__`, like fake tensors."""
    return not x.is_meta and not torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python)


class ContextParallel:
    """Says that each rank of a process group holds one segment of time, in the order of the ranks.

    Making one is a collective call. Pass it as `parallel` to operators, layers and `recurc.scan`,
    in the same order on every rank, and run the backward pass on every rank.

    Initial states cover all sequences, and are the same on each rank. A rank's final states are
    those of its own `sequences`, at the end of its segment. Each rank gets only its share of the
    gradients of parameters and initial states; the shares of all ranks add up to the whole.

    Args:
        tokens: How many tokens this rank holds; at least one.
        group: The process group. By default, all processes.
        cu_seqlens: The offsets of packed sequences, counted over the tokens of all ranks together.
            A sequence may cross ranks.
    """

    def __init__(
        self,
        tokens: int,
        group: "dist.ProcessGroup | None" = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
    ) -> None:
        self._group, self._rank = group, dist.get_rank(group)
        lengths: list[Any] = [0] * dist.get_world_size(group)
        dist.all_gather_object(lengths, tokens, group)
        if min(lengths) < 1:
            raise ValueError(f"the ranks hold {lengths} tokens; give each at least one")
        edges = [0, *itertools.accumulate(lengths)]
        self._is_packed = cu_seqlens is not None
        offsets = [0, edges[-1]] if cu_seqlens is None else torch.as_tensor(cu_seqlens).tolist()
        if offsets[:1] != [0] or offsets[-1] != edges[-1] or offsets != sorted(offsets):
            raise ValueError(f"cu_seqlens must rise from 0 to all the ranks' {edges[-1]} tokens")
        self._sequence_count = len(offsets) - 1
        self._segments = [_make_segment(offsets, *edge) for edge in itertools.pairwise(edges)]
        self._own = self._segments[self._rank]
        self._offsets: dict[torch.device, Tensor] = {}

    @property
    def sequences(self) -> slice:
        """Which sequences this rank holds tokens of."""
        own = self._own.sequences
        return slice(own.start, own.stop) if self._is_packed else slice(None)

    def _run(self, runner: Runner, tensors: Tensors, options: Options, settings: str) -> Tensors:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._run)(runner, tensors, options, settings)
        # The kernels are launched directly, between collective calls, so no tracer sees them.
        if is_recorded() or not all(map(_holds_data, tensors.values())):
            raise NotImplementedError(
                "'parallel' needs plain tensors that hold data, so make_fx and torch.export "
                "cannot trace it; call it eagerly or under torch.compile"
            )
        if "cu_seqlens" in tensors:
            raise ValueError("give 'cu_seqlens' to ContextParallel, which cuts it for each rank")
        refuse_unused(runner, tuple(tensors), tuple(options.items()))
        call = _Call(self, runner, options, settings)
        results = _ParallelFunction.apply(
            call, tuple(tensors), *[x.resolve_neg() for x in tensors.values()]
        )
        return dict(zip(call.outputs, results, strict=True))

    def _gather(self, x: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(x) for _ in self._segments]
        dist.all_gather(gathered, x, self._group)
        return gathered

    def _local_offsets(self, device: torch.device) -> Tensors:
        """This rank's `cu_seqlens` as an extra input, or nothing if sequences are not packed."""
        if self._is_packed and device not in self._offsets:
            self._offsets[device] = torch.tensor(
                self._own.offsets, dtype=torch.int32, device=device
            )
        return {"cu_seqlens": self._offsets[device]} if self._is_packed else {}


class _StateInfo(NamedTuple):
    """How one of a spec's states crosses ranks. See `recurc_spec_summary` in `recurc.h`."""

    #: The names of the initial and the final state.
    input: str
    output: str
    #: The axis along which M acts as a matrix, or "" if M multiplies elementwise.
    mixed: str = ""
    #: If it is not zero, the state wraps around at this value, as Mamba-3's angles do at 2π.
    period: float = 0.0
    #: Computes M. A convolution has none: its M only shifts the history by the segment's length.
    transition: Runner | None = None


_known_state_infos: "weakref.WeakKeyDictionary[Runner, list[_StateInfo]]" = (
    weakref.WeakKeyDictionary()
)


def _state_infos_of(runner: Runner) -> list[_StateInfo]:
    """The spec's states, ordered so that each comes after the states that its update reads."""
    if runner not in _known_state_infos:
        interface = runner.interface
        if history := [name for name, x in interface.features.items() if x["history_of"]]:
            ends = [
                next((name for name in side if history[0] in interface.axes(name, {})), "")
                for side in (interface.inputs, interface.outputs)
            ]
            state_infos = [_StateInfo(ends[0], ends[1], history[0])]
        else:
            state_infos = []
            for x in json.loads(runner.spec.summary()):
                spec = _native.Spec.parse(interface.name, x["transition"])
                transition = Runner(spec, warns=False)
                state_infos.append(
                    _StateInfo(x["input"], x["output"], x["mixed"], x["period"], transition)
                )
        if not all(info.input and info.output for info in state_infos):
            raise NotImplementedError(
                f"to cross ranks, each state of {interface.name} needs an input and an output"
            )
        _known_state_infos[runner] = state_infos
    return _known_state_infos[runner]


class _Call:
    """One operator's forward and backward pass on this rank."""

    def __init__(
        self, context: ContextParallel, runner: Runner, options: Options, settings: str
    ) -> None:
        self.context, self.own, self.runner = context, context._own, runner
        self.interface, self.options = runner.interface, options
        self.state_infos, self.outputs = (
            _state_infos_of(runner),
            self.interface.wanted(options, True),
        )
        self.request = Request(tuple(options.items()), self.outputs, settings)
        #: For each state, every rank's M. For a convolution, M is the number of tokens to shift by.
        self.transitions: list[Sequence[Any]] = []
        # Select the states that can cross ranks, along the batch axis: those of the first and the
        # last sequence if sequences are packed, and otherwise those of the whole batch.
        self.first: slice = slice(0, 1) if context._is_packed else slice(None)
        self.last: slice = slice(-1, None) if context._is_packed else slice(None)

    def cut(self, tensors: Tensors, start: int, end: int, rows: slice) -> Tensors:
        """Slices per-token tensors to [start, end) in time, and per-sequence ones to `rows`.

        A tensor named "grad_NAME" is sliced like NAME.
        """
        pieces = {}
        for name, x in tensors.items():
            own = name.removeprefix("grad_")
            if own in self.interface.with_tokens:
                x = x.narrow(self.interface.position("T", own, x, self.options), start, end - start)
            elif "B" in self.interface.axes(own, self.options):
                x = x[rows]
            pieces[name] = x
        return pieces

    def apply(self, info: _StateInfo, transition: Any, x: Tensor, is_transposed: bool) -> Tensor:
        """Applies one rank's transition to a state or an adjoint: M x, or Mᵀ x if transposed."""
        axes = self.interface.axes(info.input, self.options)
        if info.transition is None:
            position = axes.index(info.mixed) - len(axes)
            columns, blank = x.shape[position], torch.zeros_like(x)
            shift = min(transition, columns)
            joined = torch.cat([blank, x] if is_transposed else [x, blank], position)
            return joined.narrow(position, columns - shift if is_transposed else shift, columns)
        # Build an einsum from the named axes. If M is a matrix, its last axis runs along the old
        # state's mixed axis.
        own = info.transition.interface.axes("transition", {})
        letters = dict(zip(dict.fromkeys(own + axes), string.ascii_letters, strict=False))
        old = [own[-1] if axis == info.mixed else axis for axis in axes]
        factor, before, after = ("".join(letters[axis] for axis in x) for x in (own, old, axes))
        source, result = (after, before) if is_transposed else (before, after)
        # Autocast or PyTorch's TF32 switches would round f32 operands, but they never touch f64.
        # The product is only the size of a state, so f64 costs little.
        product = torch.einsum(f"{factor},{source}->{result}", transition.double(), x.double())
        return product.to(x.dtype)

    def initial_states(self, tensors: Tensors) -> Tensors:
        """Copies of the initial states of this rank's sequences, in f32 or f64.

        A sequence that started on an earlier rank gets zeros, which is what computing N needs.
        `forward` later overwrites them with its true state.
        """
        context, tokens = self.context, self.interface.sizes(tensors, self.options).get("T")
        if tokens != (self.own.offsets[-1],):
            raise ValueError(f"T is {tokens}, but this rank holds {self.own.offsets[-1]} tokens")
        missing = tuple(info.output for info in self.state_infos if info.input not in tensors)
        # The spec decides what a missing initial state defaults to. Running it on zero tokens
        # returns that default as the final state.
        empty = self.cut(tensors, 0, 0, self.first)
        defaults = iter(
            self.runner.run(empty, self.request._replace(outputs=missing)) if missing else []
        )
        is_double = any(x.dtype == torch.float64 for x in tensors.values())
        initial_states = {}
        for info in self.state_infos:
            x = tensors[info.input] if info.input in tensors else next(defaults)
            if context._is_packed:
                if info.input in tensors and x.shape[0] != context._sequence_count:
                    raise ValueError(
                        f"'{info.input}' has {x.shape[0]} states; expected one for each of "
                        f"the {context._sequence_count} sequences"
                    )
                x = x.expand(context._sequence_count, *x.shape[1:])[context.sequences]
            x = x.to(
                torch.float64 if is_double else torch.float32,
                copy=True,
                memory_format=torch.contiguous_format,
            )
            if self.own.started_earlier:
                x[self.first] = 0
            initial_states[info.input] = x
        return initial_states

    def summarize(self, info: _StateInfo, tensors: Tensors) -> tuple[Sequence[Any], list[Tensor]]:
        """Computes M and N for this rank's last sequence, and returns those of every rank.

        An M or N that no rank will read is sent as zeros, since all ranks must join the all-gather.
        """
        start, end = self.own.offsets[-2:]
        sizes = self.interface.sizes(tensors, self.options)
        if info.transition is None:
            # A convolution's final state depends only on the last few tokens.
            start = max(start, end - sizes[info.mixed][0])
        tail = self.cut(tensors, start, end, self.last)
        contribution = torch.zeros_like(tail[info.input])
        if self.own.ends_later:
            [final] = self.runner.run(tail, self.request._replace(outputs=(info.output,)))
            contribution.copy_(final)
        if info.transition is None:
            shifts = [x.offsets[-1] for x in self.context._segments]
            return shifts, self.context._gather(contribution)
        values = self.request.values
        if info.mixed:
            values += ((f"{info.mixed}.old", sizes[info.mixed][0]),)
            sizes[f"{info.mixed}.old"] = sizes[info.mixed]
        if self.own.passes_through:
            [transition] = info.transition.run(
                tail, self.request._replace(values=values, outputs=("transition",))
            )
        else:
            axes = info.transition.interface.axes("transition", {})[1:]
            shape = [contribution.shape[0], *(sizes[axis][0] for axis in axes)]
            transition = contribution.new_zeros(shape)
        return self.context._gather(transition), self.context._gather(contribution)

    def forward(self, given: Tensors) -> tuple[Tensors, list[Tensor]]:
        """Returns the inputs with their true initial states, for `backward`, and the outputs."""
        tensors = given | self.initial_states(given)
        dtypes = {name: self.interface.dtype_of(name, given) for name in self.outputs}
        # The launches that compute summaries have no per-token output, whose dtype would tell the
        # compiler that 16-bit matrix products are precise enough. So the request says it.
        is_narrow = all(
            x.itemsize == 2 for name, x in dtypes.items() if name in self.interface.with_tokens
        )
        self.request = self.request._replace(is_narrow=is_narrow)
        for info in self.state_infos:
            transitions, contributions = self.summarize(info, tensors)
            self.transitions.append(transitions)
            # Chain the earlier ranks. Where a new sequence starts within a rank, the carried state
            # is dropped, and that rank's N alone is the state at its end.
            state = contributions[0]
            for rank in range(1, self.context._rank):
                carried, state = state, contributions[rank]
                if self.context._segments[rank].passes_through:
                    state = state + self.apply(info, transitions[rank], carried, False)
            if self.own.started_earlier:
                tensors[info.input][self.first] = state % info.period if info.period else state
        offsets_here = self.context._local_offsets(next(iter(tensors.values())).device)
        found = self.runner.run(tensors | offsets_here, self.request)
        return tensors, [x.to(dtype) for x, dtype in zip(found, dtypes.values(), strict=True)]

    def backward(self, tensors: Tensors, gradients: Sequence[Tensor], wanted: list[str]) -> Tensors:
        """Returns this rank's share of the gradients of the `wanted` inputs."""
        output_gradients = {
            f"grad_{name}": x.contiguous() for name, x in zip(self.outputs, gradients, strict=True)
        }
        request = self.request._replace(is_backward=True)
        for info, transitions in reversed(
            list(zip(self.state_infos, self.transitions, strict=True))
        ):
            state = tensors[info.input]
            final_gradient = output_gradients[f"grad_{info.output}"].to(state.dtype, copy=True)
            output_gradients[f"grad_{info.output}"] = final_gradient
            # N′ is the gradient of the first sequence's initial state, with nothing yet added from
            # later ranks.
            own = torch.zeros_like(state[self.first])
            if self.own.started_earlier:
                head = self.cut(tensors | output_gradients, 0, self.own.offsets[1], self.first)
                [own] = self.runner.run(head, request._replace(outputs=(f"grad_{info.input}",)))
            contributions = self.context._gather(own)
            # Chain the later ranks, from the last one back, into the adjoint at this rank's end.
            adjoint = contributions[-1]
            for rank in range(len(contributions) - 2, self.context._rank, -1):
                carried, adjoint = adjoint, contributions[rank]
                if self.context._segments[rank].passes_through:
                    adjoint = adjoint + self.apply(info, transitions[rank], carried, True)
            if self.own.ends_later:
                final_gradient[self.last] += adjoint
        every = tensors | output_gradients | self.context._local_offsets(state.device)
        outputs = tuple(f"grad_{name}" for name in wanted)
        found = dict(
            zip(wanted, self.runner.run(every, request._replace(outputs=outputs)), strict=True)
        )
        # The caller's initial state gets its gradient only from the rank where its sequence starts.
        for name in found.keys() & {info.input for info in self.state_infos}:
            local = found[name]
            if self.own.started_earlier:
                local[self.first] = 0
            if self.context._is_packed:
                found[name] = local.new_zeros(self.context._sequence_count, *local.shape[1:])
                found[name][self.context.sequences] = local
        return found


class _ParallelFunction(torch.autograd.Function):
    """Makes a `_Call` one node of the autograd graph."""

    @staticmethod
    def forward(
        ctx: Any, call: _Call, names: tuple[str, ...], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        tensors, results = call.forward(dict(zip(names, inputs, strict=True)))
        ctx.call, ctx.given, ctx.names = call, names, tuple(tensors)
        ctx.save_for_backward(*tensors.values())
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [name for name, x in zip(ctx.given, ctx.needs_input_grad[2:], strict=True) if x]
        found = ctx.call.backward(
            dict(zip(ctx.names, ctx.saved_tensors, strict=True)), gradients, wanted
        )
        return None, None, *(found.get(name) for name in ctx.given)
