"""What each case of gates.toml runs.

A workload takes a `Setup` and the case's arguments, and yields its figures by name. One whose gate
is relative to another measurement yields that gate too, as `FIGURE_gate`.
"""

import contextlib
import functools
import inspect
import itertools
import json
import math
import subprocess
import sys
import timeit
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import authors
import recurc
import timing
import torch
from cases import Case, collect, draw_direction, peak_megabytes, train
from first_call import first_calls
from peers import Tensors
from recurc import _native
from torch import Tensor
from torch.utils import _pytree as pytree

# The steps are those of the gallery, which is not installed with the package.
sys.path.append(str(Path(__file__).parents[1] / "examples"))
import gallery  # noqa: E402
from gallery.catalog import FULL_SIZES  # noqa: E402

Figures = Iterator[tuple[str, Any]]
Sizes = dict[str, int]
Run = Callable[[Tensors], Tensor]

#: The documents of a packed row of 32,768 tokens.
DOCUMENTS = [
    11020, 5300, 3712, 2600, 1931, 1500, 1210, 1024, 860, 733, 611,
    512, 420, 350, 290, 231, 170, 120, 83, 50, 31, 10,
]  # fmt: skip
#: The most of each size in a tiny run. Every other size is at most `TINY_WIDTH`.
TINY_SIZES, TINY_WIDTH = {"B": 2, "T": 6, "H": 2, "Hq": 1, "Hk": 1, "R": 1}, 2
#: The inputs of built-ins that are log decays. Mamba's are Δ times `a`.
LOG_DECAYS = ("g", "log_decay", "a")
#: A graph of a loop over every token would take minutes to capture, so this many are timed.
LOOP_TOKENS = 32
#: How often each of two eager calls is timed, in turn with the other.
EAGER_TURNS = 10
REQUESTS, REPLAY_STEPS = 64, 64


class NotAvailable(Exception):
    """The case needs something that recurc or this machine lacks."""


def feature(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise NotAvailable(f"there is no {owner.__name__}.{name}")
    return getattr(owner, name)


class Setup(NamedTuple):
    #: Runs on the CPU at tiny sizes, where the figures mean nothing.
    is_tiny: bool = False
    has_zero_decay: bool = False
    #: If not, each call is made once, which compiles it.
    is_timed: bool = True

    @property
    def device(self) -> str:
        return "cpu" if self.is_tiny else "cuda"

    @property
    def documents(self) -> list[int]:
        return [5, 3, 1] if self.is_tiny else DOCUMENTS

    def fit(self, sizes: Sizes) -> Sizes:
        if not self.is_tiny:
            return sizes
        return {axis: min(n, TINY_SIZES.get(axis, TINY_WIDTH)) for axis, n in sizes.items()}

    def case(self, name: str, sizes: Sizes | None = None) -> Case:
        case = Case(name, **self.fit(Case(name).sizes | (sizes or {})))
        case.device = self.device
        return case

    def draw(self, case: Case, **sizes: int) -> Tensors:
        inputs = case.draw(**sizes)
        if self.has_zero_decay:
            inputs |= {x: torch.zeros_like(inputs[x]) for x in LOG_DECAYS if x in inputs}
        return inputs

    def offsets(self, lengths: list[int]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], device=self.device).int()

    def time(
        self, work: timing.Work, method: Callable[[timing.Work], float] = timing.milliseconds
    ) -> float:
        """In ms."""
        if self.is_timed and not self.is_tiny:
            return method(work)
        return 1000 * timeit.timeit(work, number=1)

    def both_passes(self, run: Run, inputs: Tensors, direction: Tensor) -> Figures:
        yield "forward_ms", self.time(lambda: run(inputs))
        yield "training_ms", self.time(lambda: train(run, inputs, direction))


# Built-in operators


def prepare(
    setup: Setup, name: str, sizes: Sizes | None, is_packed: bool
) -> tuple[Run, Tensors, Tensor]:
    """A call of a built-in, its inputs, and a gradient for its output."""
    case = setup.case(name, sizes)
    inputs = setup.draw(case, B=1, T=sum(setup.documents)) if is_packed else setup.draw(case)
    offsets = setup.offsets(setup.documents) if is_packed else None
    return case.bind(case.peer, is_ours=True, offsets=offsets), inputs, draw_direction(inputs)


def held_megabytes(run: Run, inputs: Tensors) -> float:
    """What a forward pass keeps for the backward pass, beside the inputs and the output."""

    def requested() -> int:
        # Unlike `memory_allocated`, this does not count the allocator's rounding.
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    before = requested()
    out = run({name: x.detach().requires_grad_() for name, x in inputs.items()})
    return (requested() - before - out.nbytes) / 1e6


def kernels(setup: Setup, case: str, sizes: Sizes | None = None, packed: bool = False) -> Figures:
    run, inputs, direction = prepare(setup, case, sizes, packed)
    yield from setup.both_passes(run, inputs, direction)
    # PyTorch counts no memory on the CPU.
    is_counted = setup.is_timed and not setup.is_tiny
    yield "peak_mb", peak_megabytes(lambda: train(run, inputs, direction)) if is_counted else 0
    yield "held_mb", held_megabytes(run, inputs) if is_counted else 0
    yield "held_mb_gate", direction.nbytes / 1e6


def invariant(
    setup: Setup, case: str, factor: float, sizes: Sizes | None = None, packed: bool = False
) -> Figures:
    configure: Any = recurc.configure
    if "invariant" not in inspect.signature(configure).parameters:
        raise NotAvailable("there is no recurc.configure(invariant=True)")
    work = functools.partial(train, *prepare(setup, case, sizes, packed))
    yield "training_ms_gate", factor * setup.time(work)
    with configure(invariant=True):
        yield "training_ms", setup.time(work)


def f32(setup: Setup, case: str) -> Figures:
    wide = setup.case(case)
    wide.dtype = torch.float32
    inputs = setup.draw(wide)
    yield from setup.both_passes(wide.call, inputs, draw_direction(inputs))


@contextlib.contextmanager
def compiled_for(target: str, operator: recurc.Operator) -> Iterator[None]:
    """Python has no setting for the target, so this sets it in each `Config` that a call makes.

    `recurc bench --target` would take seconds for each case, to draw its inputs on the CPU.
    """
    make = _native.Config
    with (
        mock.patch.object(_native, "Config", side_effect=lambda: make().target(target)) as patched,
        mock.patch.dict(operator._runner._launches, clear=True),
        mock.patch.dict(operator._eager._calls, clear=True),
    ):
        yield
    if not patched.called:
        raise RuntimeError(f"the call was not compiled for {target}")


def chips(setup: Setup, case: str, target: str) -> Figures:
    chosen = setup.case(case)
    inputs = setup.draw(chosen)
    with compiled_for("cpu" if setup.is_tiny else target, chosen.operator):
        yield from setup.both_passes(chosen.call, inputs, draw_direction(inputs))


def command(setup: Setup, case: str, backend: str = "cuda", flags: str = "") -> Figures:
    """By `recurc bench`, for what Python cannot time. Training is the sum of the two passes."""
    chosen = setup.case(case)
    if setup.has_zero_decay and chosen.interface.inputs.keys() & LOG_DECAYS:
        raise NotAvailable("`recurc bench` draws its own decays")
    if setup.is_tiny:
        backend = "cpu"
        flags = " ".join(f"--set {axis}={json.dumps(n)}" for axis, n in chosen.sizes.items())
    elif not any(x["backend"] == backend and not x.get("software") for x in recurc.devices()):
        raise NotAvailable(f"there is no {backend} GPU")
    line = [
        str(Path(recurc.__file__).parent / "bin" / "recurc"),
        *(["bench", "--json", "--no-check"] if setup.is_timed else ["cache", "warm"]),
        *f"{chosen.peer.spec} --case {case} --backward --backend {backend} {flags}".split(),
    ]
    finished = subprocess.run(line, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(finished.stderr or f"exit code {finished.returncode}")
    if setup.is_timed:
        [result] = json.loads(finished.stdout)
        yield "forward_ms", result["forward_milliseconds"]
        yield "training_ms", result["milliseconds"]


# Steps


def prepare_step(
    setup: Setup, name: str, sizes: Sizes, is_loop: bool = False
) -> tuple[Run, Tensors, Tensor]:
    """As `prepare`. The initial state is one of the inputs. A loop runs in f32, as `scan` does."""
    step, make_inputs, _ = gallery.RECURRENCES[name]
    dtype = torch.float32 if is_loop else torch.bfloat16
    draw = gallery.Draw(sizes, setup.device, dtype, setup.has_zero_decay)
    leaves, structure = pytree.tree_flatten(make_inputs(draw))
    scan: Any = gallery.loop if is_loop else recurc.scan

    def run(given: Tensors) -> Tensor:
        state, inputs = structure.unflatten([given.get(str(i), x) for i, x in enumerate(leaves)])
        return scan(step, state, *inputs)[1]

    differentiable = {str(i): x for i, x in enumerate(leaves) if x.dtype != torch.bool}
    return run, differentiable, torch.randn_like(run(differentiable))


def steps(setup: Setup, step: str, sizes: Sizes | None = None) -> Figures:
    yield from setup.both_passes(*prepare_step(setup, step, setup.fit(FULL_SIZES | (sizes or {}))))


def forms(setup: Setup, step: str) -> Figures:
    yield "forms", gallery.RECURRENCES[step].derived_forms()


def beside_loop(setup: Setup, step: str, sizes: Sizes | None = None) -> Figures:
    """The gates are the times of a CUDA graph of the step's loop, scaled up from a few tokens."""
    full = setup.fit(FULL_SIZES | (sizes or {}))
    short = full | {"T": min(full["T"], LOOP_TOKENS)}

    def scaled(is_loop: bool) -> Figures:
        run, inputs, direction = prepare_step(setup, step, short, is_loop)
        # The loop's eager time is mostly the host's, so it needs a graph however slow it is.
        slowest = math.inf if is_loop else timing.SLOWEST_IN_GRAPH_MS
        method = functools.partial(timing.milliseconds, calls=1, slowest_in_graph=slowest)
        scale = full["T"] / short["T"]
        yield "forward_ms", scale * setup.time(lambda: run(inputs), method)
        yield "training_ms", scale * setup.time(lambda: train(run, inputs, direction), method)

    gates = dict(scaled(is_loop=True)) if setup.is_timed else {}
    yield from ((f"{name}_gate", x) for name, x in gates.items())
    estimates = dict(scaled(is_loop=False))
    # A call that is far from its gates could take minutes at full length.
    if any(x > max(2 * gates.get(name, -math.inf), 1000) for name, x in estimates.items()):
        yield from estimates.items()
        yield "note", f"scaled up from {short['T']} tokens"
    elif setup.is_timed:
        yield from steps(setup, step, sizes)


# Layers

#: The class, its width, and its other sizes in a tiny run.
OWN_LAYERS: dict[str, tuple[Any, int, Sizes]] = {
    "mamba2": (recurc.nn.Mamba2, 2560, {"d_state": 2, "headdim": 2}),
    "gdn2": (recurc.nn.GatedDeltaNet2, 2048, {"head_dim": 2, "num_heads": 2}),
}


def transformers_layer(name: str, is_tiny: bool) -> tuple[Any, int]:
    """The layer with recurc's fused forward method, and its width."""
    patch = feature(recurc.compat, "patch")
    try:
        from transformers.models.mamba2 import modeling_mamba2 as mamba2
        from transformers.models.qwen3_next import modeling_qwen3_next as qwen
    except ImportError as error:
        raise NotAvailable(f"it needs transformers: {error}") from error
    config: Any
    layer: Any
    if name == "qwen":
        tiny: dict[str, Any] = {
            "hidden_size": 32,
            "linear_key_head_dim": 4,
            "linear_value_head_dim": 4,
        }
        config = qwen.Qwen3NextConfig(**(tiny if is_tiny else {}))
        layer = qwen.Qwen3NextGatedDeltaNet(config, layer_idx=0)
    else:
        width = 32 if is_tiny else 2560
        config = mamba2.Mamba2Config(hidden_size=width, num_heads=2 * width // 64, n_groups=1)
        layer = mamba2.Mamba2Mixer(config, layer_idx=0)
    patch(layer)
    return layer, config.hidden_size


def layers(setup: Setup, layer: str) -> Figures:
    """The sum of the kernels of a training step, on 2 × 8,192 tokens."""
    torch.manual_seed(0)
    module: Any
    with torch.device(setup.device):
        if layer in OWN_LAYERS:
            make, width, tiny = OWN_LAYERS[layer]
            width = TINY_WIDTH if setup.is_tiny else width
            module = make(width, **(tiny if setup.is_tiny else {}))
        else:
            module, width = transformers_layer(layer, setup.is_tiny)
    module.to(torch.bfloat16)
    if setup.has_zero_decay:
        # Each of these layers multiplies its log decays by exp(A_log).
        torch.nn.init.constant_(module.A_log, -1000)
    shape = (*setup.fit({"B": 2, "T": 8192}).values(), width)
    u, direction = torch.randn(2, *shape, device=setup.device, dtype=torch.bfloat16)
    work = functools.partial(authors.train, module, u, direction)
    yield "training_ms", setup.time(work, timing.kernel_milliseconds)


# Serving, with gdn's heads and an f32 pool


def draw_pool(case: Case, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """A pool, and its slots in a random order as [rows, columns]."""
    shape = [rows * columns, *(case.sizes[axis] for axis in "HKV")]
    slots = torch.randperm(rows * columns, device=case.device).int().view(rows, columns)
    return 0.1 * torch.randn(shape, device=case.device), slots


def serve(
    inputs: Tensors, pool: Any, slots: recurc.Slots, offsets: Tensor | None = None
) -> timing.Work:
    q, k, v, g, beta = (inputs[name] for name in ("q", "k", "v", "g", "beta"))
    return lambda: recurc.ops.gated_delta_rule(
        q, k, v, g, beta, pool, cu_seqlens=offsets, slots=slots
    )


def serving(setup: Setup, tokens: int, every: int = 0, single_tokens: int = 0) -> Figures:
    """A prefill, with a state every so many tokens, or packed beside requests of one token."""
    if setup.is_tiny:
        tokens, every, single_tokens = 32, min(every, 16), min(single_tokens, 2)
    case, lengths = setup.case("gdn"), [tokens, *[1] * single_tokens]
    pool, table = draw_pool(case, len(lengths), 1 + (tokens // every if every else 0))
    checkpoints = table[:, 1:].contiguous() if every else None
    slots = recurc.Slots(read=table[:, 0].contiguous(), checkpoints=checkpoints, every=every)
    inputs = setup.draw(case, B=1, T=sum(lengths))
    yield "forward_ms", setup.time(serve(inputs, pool, slots, setup.offsets(lengths)))


def accepted_counts(case: Case) -> Tensor:
    """Every count from 1 to the drafted tokens, equally often."""
    return 1 + torch.arange(case.sizes["B"], device=case.device).int() % case.sizes["T"]


def decode(setup: Setup, tokens: int) -> Figures:
    """Several tokens are a draft, with a state after each."""
    case = setup.case("gdn", {"B": REQUESTS, "T": tokens})
    pool, table = draw_pool(case, case.sizes["B"], tokens)
    slots = recurc.Slots(read=table[:, 0])
    if tokens > 1:
        slots = recurc.Slots(read=table, checkpoints=table, every=1, accepted=accepted_counts(case))
    yield "forward_ms", setup.time(serve(setup.draw(case), pool, slots))


def replay(setup: Setup, tokens: int) -> Figures:
    """`decode` on a `Pool`. Only some steps write a state, so this is the mean of many."""
    make_pool = feature(recurc, "Pool")
    case = setup.case("gdn", {"B": REQUESTS, "T": tokens})
    states, table = draw_pool(case, case.sizes["B"], 1)
    slots = recurc.Slots(read=table[:, 0], accepted=accepted_counts(case) if tokens > 1 else None)
    work = serve(setup.draw(case), make_pool(states), slots)
    yield "forward_ms", setup.time(work, functools.partial(timing.milliseconds, calls=REPLAY_STEPS))


# Host time


def eager_side_by_side(setup: Setup, theirs: timing.Work, ours: timing.Work) -> tuple[float, float]:
    """The best mean of each, in ms. The host has slow spells, so the two take many turns."""

    def mean(work: timing.Work) -> float:
        return timing.eager_microseconds(work, calls=200) / 1000

    turns = [(setup.time(theirs, mean), setup.time(ours, mean)) for _ in range(EAGER_TURNS)]
    return min(x for x, _ in turns), min(x for _, x in turns)


def eager_training(setup: Setup, factor: float) -> Figures:
    """gdn on 64 tokens, beside PyTorch's attention."""
    run, inputs, direction = prepare(setup, "gdn", {"B": 1, "T": 64}, is_packed=False)
    heads_first = direction.transpose(1, 2).contiguous()
    qkv = {name: torch.randn_like(heads_first) for name in "qkv"}

    def attention(x: Tensors) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            x["q"], x["k"], x["v"], is_causal=True
        )

    theirs, ours = eager_side_by_side(
        setup, lambda: train(attention, qkv, heads_first), lambda: train(run, inputs, direction)
    )
    yield "training_ms_gate", factor * theirs
    yield "training_ms", ours


def compiled_decode(setup: Setup, factor: float) -> Figures:
    """One token of one sequence through `recurc.compile(step)`, beside the same built-in."""
    compiled = recurc.compile(gallery.delta.gated_delta)
    case = setup.case("gdn", {"B": 1, "T": 1})
    state, _ = draw_pool(case, 1, 1)
    q, k, v, g, beta = setup.draw(case).values()
    builtin = functools.partial(recurc.ops.gated_delta_rule, q, k, v, g, beta, state)
    work = functools.partial(compiled, state, q, k, v, g, beta)
    theirs, ours = eager_side_by_side(setup, builtin, work)
    yield "forward_ms_gate", factor * theirs
    yield "forward_ms", ours


@functools.cache
def first_calls_of_gdn(setup: Setup) -> dict[str, float]:
    return first_calls(setup.case("gdn"))


def first_call(setup: Setup, cache: str) -> Figures:
    if setup.is_timed:
        yield "training_ms", 1000 * first_calls_of_gdn(setup)[f"{cache}_s"]


WORKLOADS: dict[str, Callable[..., Figures]] = {
    x.__name__: x
    for x in (
        *(kernels, invariant, f32, chips, command, steps, forms, beside_loop, layers),
        *(serving, decode, replay, eager_training, compiled_decode, first_call),
    )
}


def gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def measure(workload: str, arguments: dict[str, Any], setup: dict[str, bool]) -> dict[str, Any]:
    """The figures of the workload of this name, with any "failure" or why it is "unavailable"."""
    chosen = Setup(**setup)

    def figures() -> Figures:
        try:
            yield from WORKLOADS[workload](chosen, **arguments)
        except NotAvailable as reason:
            yield "unavailable", str(reason)
        if not chosen.is_tiny:
            torch.cuda.synchronize()
            recurc.check_errors()
            # Other processes need the memory.
            torch.cuda.empty_cache()

    with warnings.catch_warnings(action="ignore", category=recurc.SerialWarning):
        return collect(figures(), is_ours=False)
