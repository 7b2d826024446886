"""Replays a tape, and gives each of PyTorch's core ops its meaning in index notation.

PyTorch's functionalization first turns changes in place, and changes through views, into pure ops.
"""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurc.trace import algebra as a
from recurc.trace import integers
from recurc.trace.algebra import Array, Source
from recurc.trace.decompositions import REWRITES, decomposition_of
from recurc.trace.elementwise import clamp_ties, format_of, rounded
from recurc.trace.integers import Argument, Operand, Recipe, is_integer
from recurc.trace.isolation import DispatchMode, pushed
from recurc.trace.outside import by_name, refuse_if_random
from recurc.trace.recorder import NO_COMPLEX, run_on_stand_ins
from recurc.trace.rules import MOVES, RULES, full
from recurc.trace.tape import Entry, Line, Tape, map_arguments, replay, tensors_in

#: Keywords that say how a result is stored. Of those, only its type matters, which it shows itself.
_STORAGE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}


class Lowered(NamedTuple):
    results: list[Array]
    #: What PyTorch computes before the launch. These are numbered as arguments, after the leaves.
    recipes: list[Recipe]
    #: Why the step has no gradient, if it has none.
    gradient_refusal: str | None
    #: Whether it computes anything in a type that is narrower than f32.
    rounds: bool


class _Value(NamedTuple):
    """What is known about one tensor."""

    #: Or else why a spec cannot compute it, which matters only if a result depends on it.
    array: Array | str
    #: See `integers.Operand`.
    bound: float = 0
    recipe: Recipe | Argument | None = None
    #: Whether a gradient can flow from it to a leaf, and why that gradient would be wrong.
    has_gradient: bool = False
    gradient_refusal: str | None = None


def _first_refusal(reasons: Sequence[Any]) -> str | None:
    return next((x for x in reasons if isinstance(x, str)), None)


def _numbers_among(op: Any, args: Any, kwargs: dict[str, Any]) -> list[float]:
    """The Python numbers that are operands. The schema tells them from axes and sizes."""
    given = by_name(op, args, kwargs)
    return [
        given[x.name]
        for x in op._schema.arguments
        if isinstance(given.get(x.name), (int, float))
        and str(x.type) in ("number", "Optional[number]", "Tensor")
    ]


def _memory_of(x: Tensor) -> int:
    return x.untyped_storage()._cdata


class _Lowerer(DispatchMode):
    def __init__(self, leaves: int, line: Line) -> None:
        self.name, self.line = "this op", line
        self.recipes: list[Recipe] = []
        self.rounds = False
        self._leaves = leaves
        #: By id. Holding the tensors keeps their ids from being used again.
        self._values: dict[int, tuple[Tensor, _Value]] = {}
        #: The same tensors, by the memory that they share.
        self._views: dict[int, dict[int, Tensor]] = collections.defaultdict(dict)

    def bind(self, x: Tensor, value: _Value) -> None:
        if isinstance(value.array, Array):
            value.array.body.attach_line(self.line)
        self._values[id(x)] = x, value
        if x.layout == torch.strided:
            self._views[_memory_of(x)][id(x)] = x

    def value_of(self, x: Tensor) -> _Value:
        if id(x) not in self._values:
            # PyTorch has made it from Python numbers.
            recipe = Recipe(torch.tensor, (x.tolist(),), {"dtype": x.dtype, "device": x.device})
            if x.numel() == 1 and not x.is_complex():
                array = self._converted(full(x.shape, x.item()), x.dtype, False)
                self.bind(x, _Value(array, self._bound_of_constant(x), recipe))
            else:
                self.bind(x, self._precomputed(x, recipe))
        return self._values[id(x)][1]

    def _refusal(self, reason: str = "") -> str:
        return f"{self.line}: " + (
            reason
            or f"a step cannot hold this use of {self.name}; compute it before the scan, "
            "or write it with other ops"
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        decomposition = decomposition_of(op)
        operands = tensors_in((args, *kwargs.values()))
        values = [self.value_of(x) for x in operands]
        recipe = self._recipe(op, args, kwargs, values)
        is_constant = recipe is not None and not recipe.arguments
        if decomposition is None:
            refuse_if_random(op, self.name, self.line)
            if not is_constant and self._depends_on_data(op, operands):
                raise NotImplementedError(self._refusal())

        parts = None
        if decomposition is not None:
            with pushed(self):
                parts = decomposition(*args, **kwargs)
            # Running the op itself as well would change its operand twice.
            if op._schema.is_mutable or not tensors_in(parts):
                return parts
        result = run_on_stand_ins(op, args, kwargs)
        made = tensors_in(result)
        if not made:
            if not is_constant:
                raise NotImplementedError(self._refusal())
            return result

        if parts is not None:
            found = [self.value_of(x) for x in tensors_in(parts)]
        else:
            found = self._apply_rule(op, args, kwargs, result)
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            # A few of PyTorch's own functions write through views, below functionalization.
            for view in self._views[_memory_of(made[0])].values():
                self._values[id(view)] = view, _Value(self._refusal())
        for number, (x, value) in enumerate(zip(made, found, strict=True)):
            own = recipe
            if recipe is not None and not isinstance(result, Tensor):
                own = Recipe(operator.getitem, (recipe, number), {})
            if x.numel() == 0:
                value = _Value(full(x.shape, 0))
            elif isinstance(value.array, str) and own is not None and not x.is_complex():
                value = self._precomputed(x, own)
            self.bind(x, value._replace(recipe=own))
        return result

    @staticmethod
    def _depends_on_data(op: Any, operands: Sequence[Tensor]) -> bool:
        """Whether Python could see the values of stand-ins, in the result or in its shape."""
        if op is torch.ops.aten.index.Tensor:
            return any(x.dtype in (torch.bool, torch.uint8) for x in operands[1:])
        return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
            op.tags
        )

    def _recipe(self, op: Any, args: Any, kwargs: Any, values: Sequence[_Value]) -> Recipe | None:
        if op._schema.is_mutable or any(value.recipe is None for value in values):
            return None
        return Recipe(op, *self._each_tensor(lambda value: value.recipe, (args, kwargs)))

    def _each_tensor(self, read: Callable[[_Value], Any], arguments: Any) -> Any:
        return map_arguments(
            lambda x: read(self.value_of(x)) if isinstance(x, Tensor) else x, arguments
        )

    def _precomputed(self, x: Tensor, recipe: Recipe) -> _Value:
        source = Source(self._leaves + len(self.recipes), False)
        self.recipes.append(recipe)
        if not recipe.arguments:
            bound = self._bound_of_constant(x)
        else:
            bound = integers.bound_of_type(torch.int64 if x.dtype == torch.float64 else x.dtype)
        return _Value(self._converted(a.tensor(x.shape, source), x.dtype, False), bound, recipe)

    @staticmethod
    def _bound_of_constant(x: Tensor) -> float:
        if is_integer(x.dtype) and x.numel():
            return x.double().abs().max().item()
        return integers.bound_of_type(x.dtype)

    def _converted(self, x: Array, dtype: torch.dtype, is_computed: bool) -> Array:
        """Gives an op's result its type. One that only moves entries needs no rounding."""
        if dtype == torch.bool and is_computed and not x.body.is_mask:
            return a.pointwise(a.as_mask, x.shape, x)
        if dtype != torch.bool and x.body.is_mask:
            return a.pointwise(a.as_number, x.shape, x)
        if is_computed and dtype.is_floating_point and dtype.itemsize < 4:
            self.rounds = True
            return a.pointwise(rounded, x.shape, x, format_of(dtype))
        return x

    def _apply_rule(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[_Value]:
        # Only PyTorch's own functions work in place here.
        name = op.overloadpacket.__name__.removesuffix("_")
        operands, made = tensors_in((args, *kwargs.values())), tensors_in(result)
        if name.endswith("_like") or name.startswith("new_") or name in ("zero", "fill", "copy"):
            # The first operand gives only a shape and a type.
            operands = operands[1:]
        values = [self.value_of(x) for x in operands]
        if refusal := _first_refusal([value.array for value in values]):
            return [_Value(refusal)] * len(made)
        if any(x.is_complex() for x in (*made, *operands)):
            return [_Value(self._refusal(NO_COMPLEX))] * len(made)
        tensors = [Operand(x.dtype, self.value_of(x).bound, x.numel()) for x in operands]
        numbers = _numbers_among(op, args, kwargs)
        try:
            bounds = [integers.bound_of_result(name, x.dtype, tensors, numbers) for x in made]
            arrays = self._arrays(name, op, args, kwargs, result)
        except a.Unsupported as error:
            return [_Value(self._refusal(*error.args))] * len(made)

        found = []
        flows = name != "detach" and any(value.has_gradient for value in values)
        for x, array, bound in zip(made, arrays, bounds, strict=True):
            value = _Value(self._converted(array, x.dtype, name not in MOVES), bound)
            if flows and x.is_floating_point():
                reasons = [value.gradient_refusal for value in values]
                if x.itemsize == 1:
                    reason = f"PyTorch would round the gradient to {x.dtype} too, and a step "
                    reason += "cannot; pass it through, as in x + (rounded - x).detach()"
                    reasons.append(self._refusal(reason))
                value = value._replace(has_gradient=True, gradient_refusal=_first_refusal(reasons))
            found.append(value)
        return found

    def _arrays(self, name: str, op: Any, args: Any, kwargs: Any, result: Any) -> list[Array]:
        made = tensors_in(result)
        rules = RULES | integers.INTEGER_RULES if is_integer(made[0].dtype) else RULES
        if op.namespace != "aten" or name not in rules or op is torch.ops.aten.view.dtype:
            raise a.Unsupported
        args, named = self._each_tensor(lambda value: value.array, (args, kwargs))
        if kwargs.get("dtype") is not None and name in ("sum", "mean", "cumsum"):
            # These convert their operand first.
            args = self._converted(args[0], kwargs["dtype"], True), *args[1:]
        named = {key: x for key, x in named.items() if key not in _STORAGE}
        if isinstance(result, Tensor):
            return [rules[name](tuple(result.shape), *args, **named)]
        return rules[name]([tuple(x.shape) for x in made], *args, **named)


def lower(tape: Tape, states: int, line: Line, takes_views: bool) -> Lowered:
    """The step's results in index notation.

    Args:
        states: How many of the tape's first leaves are states.
        line: That of the step itself.
        takes_views: Makes each slice of an input a tensor of its own, which the kernel reads as it
            is. Otherwise the kernel picks the entries out itself.
    """
    clamp_ties()
    lowerer = _Lowerer(len(tape.leaves), line)
    leaves = [torch.zeros(leaf.shape, dtype=leaf.dtype) for leaf in tape.leaves]
    for number, x in enumerate(leaves):
        array = a.tensor(tuple(x.shape), Source(number, number < states))
        if not takes_views:
            array = Array(array.shape, array.at)
        recipe = None if x.is_floating_point() else Argument(number)
        bound = integers.bound_of_type(x.dtype)
        lowerer.bind(x, _Value(array, bound, recipe, x.is_floating_point()))

    def rewritten(entry: Entry) -> Entry:
        return entry._replace(function=REWRITES.get(entry.function, entry.function))

    def run(*arguments: Tensor) -> list[Tensor]:
        # The step may change its arguments in place.
        tensors = {leaf.value_id: x.clone() for leaf, x in zip(tape.leaves, arguments, strict=True)}
        for entry in replay(tape._replace(entries=tuple(map(rewritten, tape.entries))), tensors):
            lowerer.name, lowerer.line = entry.name, entry.line
        return [tensors[value_id] for value_id in tape.results]

    try:
        with pushed(lowerer):
            results = torch.func.functionalize(run)(*leaves)
    except NotImplementedError:
        raise
    except RuntimeError as error:
        # The call worked when it was recorded, so it is one that PyTorch cannot functionalize.
        raise NotImplementedError(lowerer._refusal()) from error
    values = [lowerer.value_of(x) for x in results]
    arrays = []
    for value in values:
        if isinstance(value.array, str):
            raise NotImplementedError(value.array)
        arrays.append(value.array)
    refusal = _first_refusal([value.gradient_refusal for value in values])
    return Lowered(arrays, lowerer.recipes, refusal, lowerer.rounds)
