"""Puts `scan` into a graph of `torch.compile` or of a strict `torch.export`, without a break.

Dynamo cannot trace recurc's tracer, which uses modes and Python frames. But the stages after Dynamo
can, as `make_fx` does. So Dynamo is given a function to leave in its graph as it is, and such a
function can take only tensors and constants, not a step. The step crosses over in three moves:

1. Dynamo traces `closure.capture` on the step and the arguments. So it guards every Python value
   that the step can read, and the tensors among them become values of its graph.
2. `_register` keeps the rest, which is constant, under a key.
3. `_scan_in_graph` takes the key and the tensors, builds a copy of the step that closes over those
   tensors, and scans with the copy.
"""

import builtins
import functools
import sys
import types
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables as trackers
from torch._dynamo.comptime import comptime
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.source import AttrSource, GlobalSource
from torch.utils import _pytree as pytree

from recurc.scanning import Options, trace_and_run
from recurc.trace.arguments import plain_number
from recurc.trace.closure import Node, Variables, capture, run_by_dynamo
from recurc.trace.isolation import allow_casts

#: Earlier versions of Dynamo cannot trace `capture`, so there a scan breaks the graph.
CAN_CAPTURE = torch.__version__ >= "2.16.0.dev0"
#: The graph of Python values of each scan that has been compiled, by its key.
_closures: dict[str, tuple[Node, ...]] = {}
#: Under the same key, the pytree structure of that scan's results. They are attributes because
#: Dynamo would copy a dict when it first reads it, and miss the entry of a later scan.
_structures = types.ModuleType("structures")


def _load_cell(context: Any) -> None:
    """Runs inside Dynamo, and sets the local `found` of `_VariablesInDynamo.in_cell`."""
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    cell = translator.symbolic_locals["cell"].realize()
    if isinstance(cell, trackers.CellVariable):
        value = translator.output.side_effects.load_cell(cell)
        translator.symbolic_locals["found"] = trackers.TupleVariable([value])


def _load_global(context: Any) -> None:
    """Runs inside Dynamo, and sets the local `found` of `_VariablesInDynamo.in_globals`."""
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function = translator.symbolic_locals["function"].realize()
    name = translator.symbolic_locals["name"].as_python_constant()
    if not isinstance(function, trackers.functions.BaseUserFunctionVariable):
        return
    variables, root = function.get_globals(), translator.output.root_tx
    module = variables.get("__name__", "")
    if variables is root.f_globals and name in root.symbolic_globals:
        # The code that is being compiled has assigned it, so the real variable is out of date.
        effects = translator.output.side_effects
        values = [effects.load_global(effects[root.symbolic_globals[name]], name)]
    elif variables is root.f_globals:
        build, source = trackers.VariableTracker.build, GlobalSource(name)
        values = [build(translator, variables[name], source)] if name in variables else []
    elif getattr(sys.modules.get(module), "__dict__", None) is variables:
        home = trackers.VariableTracker.build(
            translator, sys.modules[module], translator.import_source(module)
        )
        if translator.output.side_effects.has_pending_mutation_of_attr(home, name):
            values = [translator.output.side_effects.load_attr(home, name)]
        elif name in variables:
            member = AttrSource(translator.import_source(module), name)
            values = [trackers.VariableTracker.build(translator, variables[name], member)]
        else:
            values = []
    else:
        return
    translator.symbolic_locals["found"] = trackers.TupleVariable(values)


def _load_class(context: Any) -> None:
    """Runs inside Dynamo, and replaces the local `x` of `_VariablesInDynamo.plain_class`."""
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    x = translator.symbolic_locals["x"].realize()
    if isinstance(x, trackers.AutogradFunctionVariable):
        translator.symbolic_locals["x"] = trackers.UserDefinedClassVariable(
            x.fn_cls, source=x.source
        )


def _load_attributes(context: Any) -> None:
    """Runs inside Dynamo, and sets the local `own` of `_VariablesInDynamo.has_any_attribute`."""
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    x = translator.symbolic_locals["x"].realize()
    own = list(translator.output.side_effects.store_attr_mutations.get(x, ()))
    if x.source is not None:
        real = translator.output.resolve_source_value(x.source)
        own += vars(real) if type(real) in (Tensor, torch.nn.Parameter) else ()
    translator.symbolic_locals["own"] = trackers.VariableTracker.build(translator, tuple(own))


class _VariablesInDynamo(Variables):
    """Reads variables as the function's own code would, if Dynamo traced it.

    A function that is defined in the code that is being compiled does not exist yet. Dynamo models
    its cells and its globals, but lets no traced code read them, so `comptime` reaches inside.
    """

    def in_cell(self, cell: Any) -> Sequence[Any]:
        found = None
        comptime(_load_cell)
        return super().in_cell(cell) if found is None else found

    def in_globals(self, function: Any, name: str) -> Sequence[Any]:
        found = None
        comptime(_load_global)
        return super().in_globals(function, name) if found is None else found

    def has_any_attribute(self, x: Tensor, names: set[str]) -> bool:
        own: tuple[str, ...] = ()
        comptime(_load_attributes)
        return not names.isdisjoint(own)

    def plain_class(self, x: type) -> type:
        """Dynamo has a special model of an `autograd.Function`, which can only be applied."""
        comptime(_load_class)
        return x


@run_by_dynamo
def _register(nodes: tuple[Node, ...]) -> str:
    # The key is random, so that no cache of compiled graphs can take it for that of another step.
    key = uuid.uuid4().hex
    _closures[key] = nodes
    return key


@run_by_dynamo
def _reaches_through_a_class(nodes: tuple[Node, ...], tensors: tuple[int, ...]) -> bool:
    """Whether a class leads to one of the nodes in `tensors`, as by a global of a method.

    Classes are not copied, since `isinstance` and `super` would then give other answers. So their
    methods would go on reading the real tensor, and not the graph's.
    """
    waiting = [n for n, (kind, _, _) in enumerate(nodes) if kind == "class"]
    reached = set(waiting)
    while waiting:
        for _, number in nodes[waiting.pop()][2]:
            if number not in reached:
                reached.add(number)
                waiting.append(number)
    return not reached.isdisjoint(tensors)


class _Builder:
    """Builds copies of the values of a closure, with other leaves."""

    def __init__(self, nodes: tuple[Node, ...], leaves: Sequence[Any]) -> None:
        self._nodes = nodes
        numbers = [n for n, (kind, _, _) in enumerate(nodes) if kind == "leaf"]
        self._built = dict(zip(numbers, map(plain_number, leaves), strict=True))

    def build(self, number: int) -> Any:
        if number in self._built:
            return self._built[number]
        kind, constant, edges = self._nodes[number]
        if kind in ("constant", "class"):
            return constant
        if kind == "function":
            return self._build_function(number)
        if kind in ("module", "instance"):
            return self._build_object(number)
        parts = {name: self.build(n) for (_, name), n in edges}
        if kind == "sequence":
            is_named = hasattr(constant, "_make")
            return constant._make(parts.values()) if is_named else constant(parts.values())
        if kind == "dict":
            return constant(parts)
        if kind == "method":
            return types.MethodType(parts["__func__"], parts["__self__"])
        if kind == "builtin":
            return getattr(parts["__self__"], constant)
        if kind == "partial":
            return functools.partial(parts["func"], *parts["args"], **parts["keywords"])
        return slice(*parts.values())

    def _build_object(self, number: int) -> Any:
        kind, constant, edges = self._nodes[number]
        x: Any = types.ModuleType(constant) if kind == "module" else constant.__new__(constant)
        if isinstance(x, torch.nn.Module):
            torch.nn.Module.__init__(x)
        # The object is entered before its attributes are built, since they may refer back to it.
        self._built[number] = x
        vars(x).update({name: self.build(n) for (edge, name), n in edges if edge != "type"})
        return x

    def _build_function(self, number: int) -> Any:
        _, (code, library), edges = self._nodes[number]
        variables = vars(sys.modules[library]) if library else {"__builtins__": builtins}
        cells = {name: types.CellType() for name in code.co_freevars}
        function = types.FunctionType(code, variables, closure=tuple(cells.values()))
        self._built[number] = function
        for (edge, name), n in edges:
            if edge in ("cell", "type"):
                cells[name].cell_contents = self.build(n)
            elif edge == "global":
                variables[name] = self.build(n)
            else:
                setattr(function, name, self.build(n))
        return function


@torch.compiler.allow_in_graph
def _scan_in_graph(key: str, *leaves: Any) -> list[Tensor | None]:
    for x in leaves:
        allow_casts(x)
    step, state, inputs, options = _Builder(_closures[key], leaves).build(0)
    results = trace_and_run(step, state, inputs, Options(*options))
    tensors, structure = pytree.tree_flatten(results)
    vars(_structures).setdefault(key, structure)
    return tensors


_scan_eagerly = torch.compiler.disable(trace_and_run)


def scan(step: Callable[..., Any], state: Any, inputs: Sequence[Any], options: Options) -> Any:
    """What Dynamo traces in the place of `recurc.scan`."""
    if not torch.compiler.is_dynamo_compiling():
        return _scan_eagerly(step, state, inputs, options)
    obstacle: str | None
    if not CAN_CAPTURE:
        obstacle = "the step needs PyTorch 2.16; or save it as a spec, and load that"
    elif options.parallel is not None:
        obstacle = "'parallel' makes collective calls"
    else:
        nodes, values, obstacle = capture(
            (step, state, inputs, tuple(options)), _VariablesInDynamo()
        )
        tensors = tuple([n for n, x in enumerate(values) if isinstance(x, Tensor)])
        if obstacle is None and _reaches_through_a_class(nodes, tensors):
            obstacle = "a tensor that a method reads from a global or from its class"
        if obstacle is not None:
            obstacle = f"the step depends on {obstacle}; close over tensors and numbers instead"
    if obstacle is not None:
        torch._dynamo.graph_break(f"recurc.scan cannot be put in a graph, since {obstacle}")
        return _scan_eagerly(step, state, inputs, options)
    leaves = [x for x, node in zip(values, nodes, strict=True) if node[0] == "leaf"]
    key = _register(nodes)
    results = _scan_in_graph(key, *leaves)
    # Dynamo has just run that call on fake tensors, which has stored the structure.
    return pytree.tree_unflatten(results, getattr(_structures, key))


# After a graph break, Dynamo would compile `scan` as a frame of its own, and then each function of
# `capture` separately. This makes it run that frame as plain Python, which takes the first return.
skip_code(scan.__code__)
