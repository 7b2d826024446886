"""What compare.py's workers run. A side is one package on one case, and has a process to itself."""

import functools
import gc
import importlib
import os
from typing import TYPE_CHECKING, Any

import recurc
import torch
import tuning
import workloads
from cases import collect, draw_direction, peak_megabytes, relative_error, train
from compare import Trial
from peers import JLA, OURS, RIVALS, Peer, Tensors
from timing import eager_microseconds, milliseconds
from torch import Tensor
from workloads import Figures

if TYPE_CHECKING:
    from jla_peer import JaxSide

#: Errors are measured on at most this many tokens.
CHECKED_TOKENS = 2048


class Problem:
    """A case's inputs, and the window of them that errors are measured on.

    The window is the start of the first sequence, or the last documents of a packed row. No other
    token affects its outputs, nor its gradients when only it has a direction. So the reference
    runs on the window alone, while each side runs the same kernels as when it is timed.
    """

    def __init__(
        self,
        setup: workloads.Setup,
        case: str,
        sizes: workloads.Sizes | None = None,
        packed: bool = False,
    ) -> None:
        self.case = setup.case(case, sizes)
        self.offsets = None
        if packed:
            self.offsets = setup.offsets(setup.documents)
            total = sum(setup.documents)
            self.inputs = setup.draw(self.case, B=1, T=total)
            self.window = range(int(self.offsets[self.offsets >= total - CHECKED_TOKENS][0]), total)
        else:
            self.inputs = setup.draw(self.case)
            self.window = range(min(self.case.sizes["T"], CHECKED_TOKENS))
        self.direction = draw_direction(self.inputs)
        self.is_decode = self.case.sizes["T"] == 1
        # The inputs were drawn in f32, and other processes need that memory.
        torch.cuda.empty_cache()

    def cut(self, name: str, tensor: Tensor) -> Tensor:
        """A view of the window in "out", in an input, or in the gradient of either."""
        axes = self.case.interface.axes(name, self.case.options)
        tensor = tensor.view(self.direction.shape) if name == "out" else tensor
        if "B" in axes:
            tensor = tensor.narrow(axes.index("B"), 0, 1)
        if "T" in axes:
            tensor = tensor.narrow(axes.index("T"), self.window.start, len(self.window))
        return tensor

    def probe(self) -> Tensor:
        """The direction, with zeros outside the window."""
        probe = torch.zeros_like(self.direction)
        self.cut("out", probe).copy_(self.cut("out", self.direction))
        return probe

    def exact(self) -> Tensors:
        """The window's output and gradients, by the serial form in f64."""
        run = functools.partial(self.case.call, final_state=False)
        if self.offsets is not None:
            offsets = self.offsets.cpu() - self.window.start
            run = functools.partial(run, cu_seqlens=offsets[offsets >= 0])
        inputs = {name: self.cut(name, x).cpu().double() for name, x in self.inputs.items()}
        with recurc.configure(form="serial"):
            results = train(run, inputs, self.cut("out", self.direction).cpu().double())
        return {name: x.detach().float() for name, x in zip(["out", *inputs], results, strict=True)}

    def worst_error(self, got: Tensors, exact: Tensors) -> float:
        errors = [relative_error(self.cut(name, x), exact[name]) for name, x in got.items()]
        # Unlike Python's, this maximum keeps a NaN.
        return float(torch.tensor(errors).max())


class TorchSide:
    def __init__(self, problem: Problem, peer: Peer, is_ours: bool) -> None:
        self.has_backward = peer.has_backward
        self.adapt = peer.adapt
        self.inputs = peer.adapt(problem.inputs)
        self.run = problem.case.bind(peer, is_ours, problem.offsets)

    def output(self) -> Tensor:
        with torch.no_grad():
            return self.run(self.inputs)

    def gradients(self, direction: Tensor) -> Tensors:
        return dict(zip(self.inputs, train(self.run, self.inputs, direction)[1:], strict=True))

    def forward_ms(self) -> float:
        return milliseconds(self.output)

    def training_ms(self, direction: Tensor) -> float:
        return milliseconds(lambda: train(self.run, self.inputs, direction))

    def peak_mb(self, direction: Tensor) -> float:
        return peak_megabytes(lambda: train(self.run, self.inputs, direction))


def make_side(problem: Problem, package: str) -> "TorchSide | JaxSide":
    case = problem.case
    if package == JLA:
        # JAX would take three quarters of the GPU's memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jla_peer

        return jla_peer.JaxSide(case.peer.spec, case.options, problem.inputs, problem.offsets)
    rivals = {x.package: x for x in RIVALS.get(case.name, [])}
    return TorchSide(problem, rivals.get(package, case.peer), package == OURS)


def batch_1_figures(problem: Problem, side: TorchSide, is_timed: bool) -> Figures:
    work = functools.partial(side.run, side.adapt(problem.case.draw(B=1)))
    with torch.no_grad():
        work()
        if is_timed:
            yield "batch_1_graph_us", 1000 * milliseconds(work)
            yield "batch_1_eager_us", eager_microseconds(work)


def figures(trial: Trial, package: str, is_timed: bool) -> Figures:
    problem = Problem(workloads.Setup(trial.is_tiny), **trial.arguments)
    side = make_side(problem, package)
    yield "version", importlib.import_module(package).__version__
    exact = torch.load(trial.reference, problem.case.device) if is_timed else {}
    # Before any other call, since ssd's decode overwrites its state.
    out = side.output()
    if is_timed:
        yield "error", problem.worst_error({"out": out}, exact)
    # PyTorch has no graphs on the CPU, and counts no memory there.
    is_counted = is_timed and not trial.is_tiny
    if is_counted:
        yield "forward_ms", side.forward_ms()
    if problem.is_decode:
        assert isinstance(side, TorchSide)
        yield from batch_1_figures(problem, side, is_counted)
    elif side.has_backward:
        gradients = side.gradients(problem.probe())
        if is_timed:
            yield "gradient_error", problem.worst_error(gradients, exact)
        if is_counted:
            yield "training_ms", side.training_ms(problem.direction)
            yield "peak_mb", side.peak_mb(problem.direction)


def measure(trial: Trial, package: str, is_timed: bool) -> dict[str, Any]:
    """The side's figures, with any "failure". Untimed, it only compiles and tunes each call."""
    if package not in (OURS, JLA) and not trial.is_tiny:
        tuning.share_gpu(trial.folder / "tuning.lock", trial.tuning_ms)
    line = collect(figures(trial, package, is_timed), is_ours=False)
    if "failure" not in line:
        # Other processes need the memory.
        gc.collect()
        torch.cuda.empty_cache()
    return line


def save_reference(trial: Trial) -> None:
    torch.save(Problem(workloads.Setup(trial.is_tiny), **trial.arguments).exact(), trial.reference)
