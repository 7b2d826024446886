"""Write one token's step, and get chunked forward, backward and decode kernels for it.

The entry points are `scan` and `compile` (your own step, as a PyTorch function), `ops` (the
built-in recurrences), `load` (a spec or a compiled bundle from a file), `nn` (whole layers) and
`compat` (drop-ins for `fla`, `mamba_ssm` and `causal_conv1d`). A *spec* is a recurrence written in
the `rec` MLIR dialect. `scan` makes one by tracing the step; see `recurc.trace`.

A call reaches its kernels through these modules, from top to bottom:

    shortcut   Replays a known launch directly, to keep the host time of a short call low.
    operator   Checks arguments, and chooses a plain, in-place, sharded or context-parallel call.
    eager      Runs a call and its backward pass without the dispatcher, if nothing observes them.
    library    The PyTorch custom ops, which take all other calls, and their fake implementations.
    launch     Compiles for the given tensors, and binds the kernels to their layouts.
    launcher   Allocates the outputs, and launches.
    _native    The binding of the C API of the compiler and the runtime.
"""

from recurc import _native, compat, nn, ops
from recurc.compiled import CompiledStep, compile
from recurc.launch import SerialWarning
from recurc.operator import Operator, load
from recurc.parallel import ContextParallel
from recurc.scanning import explain, scan
from recurc.settings import configure, devices
from recurc.slots import Slots, check_errors

__version__ = _native.version()
__all__ = [
    "CompiledStep",
    "ContextParallel",
    "Operator",
    "SerialWarning",
    "Slots",
    "check_errors",
    "compat",
    "compile",
    "configure",
    "devices",
    "explain",
    "load",
    "nn",
    "ops",
    "scan",
]
