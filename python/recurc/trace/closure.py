"""Finds the Python values that a step can read, without running it.

Running a step shows what it closes over now, but takes far longer than a decode, and Dynamo cannot
trace it. So `capture` follows the references that the step's code could follow, and lists what it
reaches as a graph. For a method whose code says `torch.exp(-self.rate) * h`, that is

    0  method      __func__ → 1, __self__ → 3
    1  function    the global `torch` → 2
    2  constant    the module torch
    3  instance    its class → 4, `_parameters` → 5
    4  class       `step` → 1
    5  dict        `rate` → 6
    6  leaf        a tensor

`watch` uses the graph to notice that something has changed since a step was traced. `recurc.dynamo`
has Dynamo trace `capture` itself, which turns the tensors into inputs of the compiled graph and
guards the rest. So this module keeps to the Python that Dynamo can trace.

An attribute is followed only if some reachable code mentions its name. Otherwise a step that is a
method would depend on the whole model. PyTorch and a few other libraries are taken to be constant.
"""

import abc
import dataclasses
import dis
import enum
import functools
import itertools
import numbers
import types
import typing
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

#: Packages whose functions give the same result whenever they get the same arguments. Their random
#: functions do not, but `verify` refuses a step that calls one.
_LIBRARIES = {
    *("torch", "recurc", "einops", "numpy", "math", "cmath", "operator", "_operator", "functools"),
    *("_functools", "itertools", "collections", "typing", "types", "builtins", "abc", "enum"),
    *("contextlib", "dataclasses", "warnings"),
}
_IMMUTABLE_TYPES = (
    *(type(None), type(...), str, bytes, range, frozenset, numbers.Number, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, type(Tensor.shape)),
)
#: The class of the fields of a named tuple, as members of its class.
_FIELD = type(dis.Positions.lineno)
#: Code that mentions one of these can reach attributes without naming them.
_REFLECTIVE = (
    *("getattr", "attrgetter", "methodcaller", "vars", "__dict__", "asdict", "astuple"),
    *("parameters", "named_parameters", "get_parameter", "buffers", "named_buffers", "get_buffer"),
    *("children", "named_children", "modules", "named_modules", "get_submodule", "state_dict"),
    *("_parameters", "_buffers", "_modules", "functional_call"),
)
#: These built-in functions read values to which no reference leads.
_UNTRACKABLE = {"globals", "eval", "exec", "open", "input", "__import__"}
#: Special methods that make, change or print an object. A step that only uses one never runs them.
_LIFECYCLE = (
    *("__init__", "__post_init__", "__new__", "__init_subclass__", "__del__", "__repr__"),
    *("__setattr__", "__delattr__", "__getstate__", "__setstate__", "__getnewargs__"),
    *("__replace__", "__annotate_func__"),
)
#: Where an `nn.Module` keeps the attributes that are not in its `__dict__`.
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
#: What calling an `nn.Module` reads, apart from what its `forward` does.
_MODULE_HOOKS = (
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
)
_MODULE_INTERNALS = tuple(name for name in vars(torch.nn.Module()) if name.startswith("_"))
#: The classes of libraries that add no hidden data to an instance, and read none of its attributes.
_PLAIN_BASES = (object, types.SimpleNamespace, abc.ABC, typing.Generic, torch.nn.Module)
#: CPython's Py_TPFLAGS_IMMUTABLETYPE, which classes that are written in C have.
_IS_WRITTEN_IN_C = 1 << 8
#: Checking more values than this would take about as long as running the step.
MAX_NODES = 2000
#: Keeps a list that contains itself, or a long chain of objects, within Python's recursion limit.
MAX_DEPTH = 60

#: A reference: its kind, such as "global" or "item", and its name or index.
Edge = tuple[str, Any]
#: One value: its kind, a constant that goes with that kind, and its edges with the numbers of the
#: nodes that they lead to. It is a plain tuple, since Dynamo has to pass it on as a constant.
Node = tuple[str, Any, tuple[tuple[Edge, int], ...]]


class Closure(NamedTuple):
    #: The first is the value that was captured.
    nodes: tuple[Node, ...]
    #: The Python object of each node.
    values: list[Any]
    #: If the step can read something that the graph does not show, what that is.
    obstacle: str | None


def run_by_dynamo(function: Function) -> Function:
    """Makes Dynamo call the function while it compiles, and take its result as a constant.

    This is `torch.compiler.assume_constant_result`, without the second that importing Dynamo takes.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _is_library(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in _LIBRARIES


@run_by_dynamo
def _read_code(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...], str | None]:
    """The globals that the code loads, the attributes that it may read, and any obstacle.

    The attributes include "self" if the code does more with `self` than read its attributes.
    """
    return _read_code_once(code)


@functools.lru_cache(maxsize=1024)
def _read_code_once(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...], str | None]:
    loaded, names, obstacle = set(), set(code.co_names), None
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for this, following in itertools.pairwise(instructions):
        if this.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded.add(this.argval)
        elif this.opname == "IMPORT_NAME" and not _is_library(this.argval):
            obstacle = f"an import of {this.argval} in {code.co_name}"
        elif "LOAD_FAST" in this.opname or this.opname == "LOAD_DEREF":
            # From Python 3.13 on, one instruction may load two variables.
            *others, last = this.argval if isinstance(this.argval, tuple) else (this.argval,)
            reads_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if "self" in others or (last == "self" and not reads_attribute):
                names.add("self")
    for constant in code.co_consts:
        if isinstance(constant, str) and constant.isidentifier():
            names.add(constant)
        elif isinstance(constant, types.CodeType):
            inner_loaded, inner_names, inner_obstacle = _read_code_once(constant)
            loaded.update(inner_loaded)
            names.update(inner_names)
            obstacle = obstacle or inner_obstacle
    for name in loaded & _UNTRACKABLE:
        obstacle = f"the call of {name} in {code.co_name}"
    return tuple(sorted(loaded)), tuple(sorted(names)), obstacle


@run_by_dynamo
def _is_transparent(kind: type) -> bool:
    """Whether an instance keeps all its data in its `__dict__`, and none in slots or in C."""
    for base in kind.__mro__:
        if base in _PLAIN_BASES or issubclass(base, torch.nn.Module):
            continue
        has_slots = bool(vars(base).get("__slots__"))
        is_native = base.__flags__ & _IS_WRITTEN_IN_C or not kind.__dictoffset__
        if has_slots or is_native or _is_library(base.__module__):
            return False
    return kind is not object


@run_by_dynamo
def _has_unread_code(kind: type) -> bool:
    """Whether a library's code, such as `nn.Linear.forward`, may read any attribute."""
    inherited = [x for x in kind.__mro__ if _is_library(x.__module__) and x not in _PLAIN_BASES]
    return bool(inherited) or dataclasses.is_dataclass(kind)


class Variables:
    """Reads the variables of functions. `recurc.dynamo` overrides this to read Dynamo's instead."""

    def in_cell(self, cell: Any) -> Sequence[Any]:
        """The value of a closed-over variable in a list, which is empty if it has no value yet."""
        try:
            return [cell.cell_contents]
        except ValueError:
            return []

    def in_globals(self, function: Any, name: str) -> Sequence[Any]:
        """As `in_cell`, for one of the function's globals."""
        return [function.__globals__[name]] if name in function.__globals__ else []

    def has_any_attribute(self, x: Tensor, names: set[str]) -> bool:
        """Whether a program has set one of these attributes on a plain tensor or a parameter."""
        return type(x) in (Tensor, torch.nn.Parameter) and not names.isdisjoint(vars(x))

    def plain_class(self, x: type) -> type:
        """The class itself."""
        return x


class _Walk:
    """One pass over all that is reachable through the attributes in `names`, which it adds to.

    `names` also carries to the next pass which classes are called or constructed, as entries such
    as "forward of Cell".
    """

    def __init__(self, names: set[str], variables: Variables) -> None:
        self.names, self._variables = names, variables
        self.nodes: list[Any] = []
        self.values: list[Any] = []
        self.obstacle: str | None = None
        #: The numbers of the nodes that may be reached again, through a cycle.
        self._shared: list[int] = []
        self._depth = 0

    def visit(self, x: Any, is_self: bool = False) -> int:
        """Returns the number of x's node. `is_self` says that code knows x by the name `self`."""
        if isinstance(x, Tensor) and self._variables.has_any_attribute(x, self.names):
            return self._give_up(x, "a Python attribute of a tensor")
        if isinstance(x, Tensor) or type(x) in (int, float):
            return self._add(x, "leaf")
        if isinstance(x, _IMMUTABLE_TYPES):
            return self._add(x, "constant", x)
        if len(self.nodes) > MAX_NODES or self._depth > MAX_DEPTH:
            return self._give_up(x, "too many Python values")
        if isinstance(x, tuple) or type(x) is list:
            edges = [(("item", n), item) for n, item in enumerate(x)]
            if type(x) not in (tuple, list, torch.Size):
                self._visit_class(type(x), False, False)
            return self._add(x, "sequence", type(x), edges)
        if type(x) in (dict, OrderedDict):
            return self._add(x, "dict", type(x), [(("item", key), y) for key, y in x.items()])
        if isinstance(x, type):
            return self._visit_class(x, True, True)
        if isinstance(x, types.ModuleType):
            return self._visit_module(x)
        if isinstance(x, types.FunctionType):
            return self._visit_function(x)
        if isinstance(x, types.BuiltinFunctionType):
            return self._visit_builtin(x)
        if isinstance(x, types.MethodType):
            self._note_method(x.__func__)
            return self._add_fields(x, "method", ("__func__", "__self__"))
        if type(x) is functools.partial:
            return self._add_fields(x, "partial", ("func", "args", "keywords"))
        if type(x) is slice:
            return self._add_fields(x, "slice", ("start", "stop", "step"))
        return self._visit_instance(x, is_self)

    def _add(
        self, x: Any, kind: str, constant: Any = None, edges: Iterable[tuple[Edge, Any]] = ()
    ) -> int:
        number = len(self.nodes)
        self.nodes.append(None)
        self.values.append(x)
        if kind in ("function", "module", "class", "instance"):
            self._shared.append(number)
        self._depth += 1
        followed = tuple([(edge, self._follow(edge, y)) for edge, y in edges])
        self._depth -= 1
        self.nodes[number] = kind, constant, followed
        return number

    def _follow(self, edge: Edge, x: Any) -> int:
        kind, name = edge
        if kind == "table":
            edges = [(("item", key), y) for key, y in x.items() if key in self.names]
            return self._add(x, "dict", type(x), edges)
        if kind == "type":
            return self._visit_class(x, name == "called", False)
        if kind == "member":
            if isinstance(x, (staticmethod, classmethod)):
                return self.visit(x.__func__)
            if isinstance(x, property):
                x = x.fget
            if isinstance(x, types.FunctionType):
                self._note_method(x)
        return self.visit(x, edge in (("cell", "self"), ("field", "__self__")))

    def _note_method(self, function: Any) -> None:
        """Assumes that a method calls its object, unless `_read_code` can tell that it does not."""
        is_read = isinstance(function, types.FunctionType) and not _is_library(function.__module__)
        if not is_read or function.__code__.co_varnames[:1] != ("self",):
            self.names.add("self")

    def _add_fields(self, x: Any, kind: str, names: tuple[str, ...]) -> int:
        return self._add(x, kind, None, [(("field", name), getattr(x, name)) for name in names])

    def _give_up(self, x: Any, obstacle: str) -> int:
        self.obstacle = self.obstacle or obstacle
        return self._add(x, "constant")

    def _find(self, x: Any) -> int | None:
        # A dict by `id` would make Dynamo compile again for each instance of a layer.
        for number in self._shared:
            if self.values[number] is x:
                return number
        return None

    def _visit_module(self, x: types.ModuleType) -> int:
        if _is_library(x.__name__):
            return self._add(x, "constant", x)
        if (number := self._find(x)) is not None:
            return number
        edges = [(("field", name), getattr(x, name)) for name in self._named_in(x)]
        return self._add(x, "module", x.__name__, edges)

    def _named_in(self, module: types.ModuleType) -> list[str]:
        wanted = dir(module) if "getattr" in self.names else sorted(self.names)
        return [name for name in wanted if not name.startswith("__") and hasattr(module, name)]

    def _visit_builtin(self, x: Any) -> int:
        # Dynamo cannot give the `__module__` of an autograd.Function's `apply`, which is None.
        module = None if x.__name__ == "apply" else x.__module__
        if _is_library(module):
            return self._add(x, "constant", x)
        # A method that is written in C, such as that or `weight.mul`.
        if module is None and x.__self__ is not None:
            self.names.add(x.__name__)
            return self._add(x, "builtin", x.__name__, [(("field", "__self__"), x.__self__)])
        return self._give_up(x, f"the function {module}.{x.__name__}")

    def _visit_function(self, x: Any) -> int:
        # A library's local function, such as the result of `torch.func.grad`, may hold the user's.
        if "<locals>" not in x.__qualname__ and _is_library(x.__module__):
            return self._add(x, "constant", x)
        if (number := self._find(x)) is not None:
            return number
        code = x.__code__
        edges: list[tuple[Edge, Any]] = []
        for name, cell in zip(code.co_freevars, x.__closure__ or (), strict=True):
            edge = "type" if name == "__class__" else "cell", name
            edges += [(edge, y) for y in self._variables.in_cell(cell)]
        # `functools.wraps` copies `__module__`, so that may not be where the code is from.
        [home] = self._variables.in_globals(x, "__name__") or [None]
        if not _is_library(home):
            loaded, names, obstacle = _read_code(code)
            self.names.update(names)
            self.obstacle = self.obstacle or obstacle
            for name in loaded:
                edges += [(("global", name), y) for y in self._variables.in_globals(x, name)]
            edges += [(("attribute", key), y) for key, y in vars(x).items() if key in self.names]
        if x.__defaults__:
            edges.append((("field", "__defaults__"), x.__defaults__))
        if x.__kwdefaults__:
            edges.append((("field", "__kwdefaults__"), x.__kwdefaults__))
        return self._add(x, "function", (code, home if _is_library(home) else None), edges)

    def _visit_class(self, x: type, is_called: bool, is_constructed: bool) -> int:
        """Visits the members of the class and of its bases.

        Args:
            is_called: Whether the step may call an instance, and so run its `forward`.
            is_constructed: Whether the step may make an instance.
        """
        x = self._variables.plain_class(x)
        if _is_library(x.__module__):
            return self._add(x, "constant", x)
        if is_called:
            self.names.add(f"forward of {x.__qualname__}")
        if is_constructed:
            self.names.add(f"__init__ of {x.__qualname__}")
        if (number := self._find(x)) is not None:
            return number
        wanted = set(self.names)
        if f"forward of {x.__qualname__}" in self.names:
            wanted.update(("forward", "backward", "setup_context"))
        if f"__init__ of {x.__qualname__}" in self.names:
            wanted.update(("__init__", "__post_init__"))
        edges: list[tuple[Edge, Any]] = []
        for depth, base in enumerate(x.__mro__):
            if _is_library(base.__module__):
                continue
            for name, member in vars(base).items():
                if not name.startswith("__"):
                    is_read = name in wanted or "getattr" in wanted
                else:
                    is_used = name in wanted or name not in _LIFECYCLE
                    is_read = is_used and isinstance(member, types.FunctionType)
                if is_read and type(member) is not _FIELD:
                    edges.append((("member", (depth, name)), member))
        return self._add(x, "class", x, edges)

    def _visit_instance(self, x: Any, is_self: bool) -> int:
        kind = type(x)
        if kind.__name__ == "ufunc":
            return self._add(x, "constant", x)
        if not _is_transparent(kind):
            return self._give_up(x, f"an object of type {kind.__name__}")
        is_module = isinstance(x, torch.nn.Module)
        is_called = not is_self or "self" in self.names or "__call__" in self.names
        if (number := self._find(x)) is not None:
            self._visit_class(kind, is_called, False)
            return number
        takes_all = _has_unread_code(kind) or any(name in self.names for name in _REFLECTIVE)
        edges: list[tuple[Edge, Any]] = [(("type", "called" if is_called else "read"), kind)]
        for name, y in vars(x).items():
            if name.startswith("_recurc_"):
                continue  # What a compiled step has cached.
            if is_module and name in _MODULE_TABLES:
                edges.append((("attribute" if takes_all else "table", name), y))
            elif is_module and name in _MODULE_INTERNALS:
                if is_called and name in _MODULE_HOOKS:
                    edges.append((("attribute", name), y))
            elif takes_all or name in self.names or (is_called and name == "forward"):
                edges.append((("attribute", name), y))
        return self._add(x, "instance", kind, edges)


def capture(root: Any, variables: Variables) -> Closure:
    """The graph of the values that code could read by starting from `root`."""
    names: set[str] = set()
    # Each pass may find code that names more attributes, and so lead the next pass further.
    while True:
        count, walk = len(names), _Walk(names, variables)
        walk.visit(root)
        if len(names) == count or walk.obstacle:
            return Closure(tuple(walk.nodes), walk.values, walk.obstacle)
