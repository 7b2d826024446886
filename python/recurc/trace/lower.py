"""Lowers a tape to index notation, by replaying it and applying a rule to each ATen op.

The replay runs under `torch.func.functionalize`, which turns in-place ops and writes through views
into pure ops. Below that, the dispatch mode `_Lowerer` sees each op. It runs the op on stand-ins to
get the shape and dtype of its result, and attaches an `Array` to that result by the first of these
that applies:

1. The op has a decomposition, whose ops are lowered in turn.
2. It takes or gives a complex tensor, and `complexes` turns it into real ops.
3. It has a rule, in `rules` or `integers`.
4. It depends only on constants and integer or boolean arguments, so PyTorch can precompute it.

Otherwise the result carries an error message, which is raised if a result of the step needs it.
"""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurc.trace import algebra as a
from recurc.trace import integers, surrogate
from recurc.trace.algebra import Array, Source
from recurc.trace.complexes import Pair, lower_complex
from recurc.trace.decompositions import REWRITES, decomposition_of
from recurc.trace.elementwise import clamp_ties, format_of, rounded
from recurc.trace.functions import GRADIENT_OF, WITH_BACKWARD
from recurc.trace.integers import Argument, Operand, Recipe, is_integer
from recurc.trace.isolation import DispatchMode, pushed
from recurc.trace.moves import MOVES, full
from recurc.trace.outside import by_name, refuse_if_random
from recurc.trace.recorder import run_on_stand_ins
from recurc.trace.rules import RULES
from recurc.trace.slicing import undo_repeated_work
from recurc.trace.tape import Entry, Line, Tape, map_arguments, replay, tensors_in

#: Keywords that say how a result is stored, and are not passed to rules. Only the dtype matters,
#: and that is read from the result itself.
_STORAGE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
#: These take many masked sums in a kernel, so PyTorch precomputes them where it can.
_COSTLY = {"prod", "cumprod", "repeat"}


class Lowered(NamedTuple):
    results: list[Array]
    #: The tensors that PyTorch computes before the launch. Their argument numbers follow the
    #: leaves.
    recipes: list[Recipe]
    #: If the spec's gradients would be wrong, the error to raise when a call needs them.
    gradient_refusal: str | None
    #: Whether it computes anything in a type that is narrower than f32.
    rounds: bool


class _Value(NamedTuple):
    """What is known about one tensor."""

    #: Its value in index notation, or the error that says why a spec cannot compute it.
    array: Array | str
    #: For integers, an upper bound on its magnitude. See `integers.Operand`.
    bound: float = 0
    #: How PyTorch could compute it before the launch, if it depends on no floating argument.
    recipe: Recipe | Argument | None = None
    #: Whether a gradient can flow from it to a leaf.
    has_gradient: bool = False
    #: If that gradient would differ from PyTorch's, the error that says why.
    gradient_refusal: str | None = None
    #: For a complex tensor, the real tensors that hold its parts. It then has no array of its own.
    parts: Pair | None = None


def _first_refusal(reasons: Sequence[Any]) -> str | None:
    """The first error message in the list, if there is one."""
    return next((x for x in reasons if isinstance(x, str)), None)


def _numbers_among(op: Any, args: Any, kwargs: dict[str, Any]) -> list[float]:
    """The Python numbers that are operands of the op, as opposed to dimensions or sizes."""
    given = by_name(op, args, kwargs)
    return [
        given[x.name]
        for x in op._schema.arguments
        if isinstance(given.get(x.name), (int, float))
        and str(x.type) in ("number", "Optional[number]", "Tensor")
    ]


def _memory_of(x: Tensor) -> int:
    """Identifies the storage of x, which its views share."""
    return x.untyped_storage()._cdata


class _Lowerer(DispatchMode):
    """Attaches a `_Value` to the result of every ATen op that runs under it."""

    def __init__(self, leaves: int, line: Line, takes_views: bool) -> None:
        #: The user's call that is being replayed, for errors and source locations.
        self.name, self.line = "this op", line
        self.recipes: list[Recipe] = []
        self.rounds = False
        self._leaves, self._takes_views = leaves, takes_views
        #: By the tensor's `id`. The tensor is held too, so that Python cannot reuse that `id`.
        self._values: dict[int, tuple[Tensor, _Value]] = {}
        #: The same tensors, grouped by their storage.
        self._views: dict[int, dict[int, Tensor]] = collections.defaultdict(dict)

    def bind(self, x: Tensor, value: _Value) -> None:
        if isinstance(value.array, Array):
            value.array.body.attach_line(self.line)
        self._values[id(x)] = x, value
        if x.layout == torch.strided:
            self._views[_memory_of(x)][id(x)] = x

    def value_of(self, x: Tensor) -> _Value:
        if id(x) not in self._values:
            # No op has produced this tensor, so PyTorch has made it from Python numbers.
            recipe = Recipe(torch.tensor, (x.tolist(),), {"dtype": x.dtype, "device": x.device})
            if x.is_complex():
                self.bind(x, self._complex_constant(x, recipe))
            elif x.numel() == 1:
                array = self._converted(full(x.shape, x.item()), x.dtype, False)
                self.bind(x, _Value(array, self._bound_of_constant(x), recipe))
            else:
                self.bind(x, self._precomputed(x, recipe))
        return self._values[id(x)][1]

    def _complex_constant(self, x: Tensor, recipe: Recipe) -> _Value:
        parts = [torch.tensor(part.tolist(), dtype=torch.float32) for part in (x.real, x.imag)]
        return _Value(self._refusal(), recipe=recipe, parts=Pair(*parts))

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
            # Normally the op itself runs too, below, and its results take the values of `parts`. An
            # in-place op must not, since it would change its operand a second time.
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
        elif op is GRADIENT_OF:
            found = [_Value(surrogate.gradient_placeholder(tuple(result.shape)))]
            recipe = None
        elif op is WITH_BACKWARD:
            found = [self._with_backward(*args)]
        elif any(x.is_complex() for x in (*made, *operands)):
            found = self._apply_complex_rule(op, args, kwargs, result)
        elif recipe is not None and op.overloadpacket.__name__ in _COSTLY:
            found = [_Value(self._refusal())]
        else:
            found = self._apply_rule(op, args, kwargs, result)
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            # A few of PyTorch's own functions work in place below functionalization. The values of
            # the other views of that storage are now stale, so any use of them is refused.
            for view in self._views[_memory_of(made[0])].values():
                self._values[id(view)] = view, _Value(self._refusal())
        for number, (x, value) in enumerate(zip(made, found, strict=True)):
            own = recipe
            if recipe is not None and not isinstance(result, Tensor):
                own = Recipe(operator.getitem, (recipe, number), {})
            if x.numel() == 0:
                value = _Value(full(x.shape, 0), parts=value.parts)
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
        """A recipe for the op's result, if the op is pure and each of its operands has a recipe."""
        if op._schema.is_mutable or any(value.recipe is None for value in values):
            return None
        return Recipe(op, *self._each_tensor(lambda value: value.recipe, (args, kwargs)))

    def _each_tensor(self, read: Callable[[_Value], Any], arguments: Any) -> Any:
        """Replaces each tensor among the arguments with what `read` takes from its `_Value`."""
        return map_arguments(
            lambda x: read(self.value_of(x)) if isinstance(x, Tensor) else x, arguments
        )

    def _precomputed(self, x: Tensor, recipe: Recipe) -> _Value:
        """Makes x a new input of the spec, which PyTorch computes by the recipe before launch."""
        source = Source(self._leaves + len(self.recipes), False, (), self._takes_views)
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
        """Converts a rule's result to the op's dtype: to or from a mask, or by rounding it.

        Args:
            is_computed: False if the op only moves entries, which then need no rounding.
        """
        if dtype == torch.bool and is_computed and not x.body.is_mask:
            return a.pointwise(a.as_mask, x.shape, x)
        if dtype != torch.bool and x.body.is_mask:
            return a.pointwise(a.as_number, x.shape, x)
        if is_computed and dtype.is_floating_point and dtype.itemsize < 4:
            self.rounds = True
            return a.pointwise(rounded, x.shape, x, format_of(dtype))
        return x

    def _apply_complex_rule(self, op: Any, args: Any, kwargs: Any, result: Any) -> list[_Value]:
        """As `_apply_rule`, for an op that takes or gives a complex tensor."""
        count = len(tensors_in(result))
        values = [self.value_of(x) for x in tensors_in((args, *kwargs.values())) if x.is_complex()]
        if refusal := _first_refusal([value.array for value in values if value.parts is None]):
            return [_Value(refusal)] * count

        def split(x: Any) -> Any:
            return self.value_of(x).parts if isinstance(x, Tensor) and x.is_complex() else x

        named = {key: x for key, x in kwargs.items() if key not in _STORAGE}
        args, named = map_arguments(split, (args, named))
        try:
            with pushed(self):
                found = lower_complex(op, args, named, result)
        except a.Unsupported as error:
            return [_Value(self._refusal(*error.args))] * count
        return [
            _Value(self._refusal(), parts=x) if isinstance(x, Pair) else self.value_of(x)
            for x in found
        ]

    def _with_backward(
        self, result: Tensor, placeholder: Tensor, inputs: list[Tensor], gradients: list[Tensor]
    ) -> _Value:
        """The result of an `autograd.Function`. If its backward fails, it serves for inference."""
        value = self.value_of(result)
        if any(x.is_complex() for x in (result, *inputs)):
            return _Value(self._refusal(f"{self.name} is complex; apply it to the two parts"))
        if isinstance(value.array, str):
            return value
        pairs = [
            pair
            for pair in zip(inputs, gradients, strict=True)
            if self.value_of(pair[0]).has_gradient
        ]
        if not pairs:
            return value
        arrays = self._each_tensor(
            lambda each: each.array, (placeholder, *zip(*pairs, strict=True))
        )
        refusal = _first_refusal([*arrays[1], *arrays[2]])
        if refusal is None:
            try:
                value = value._replace(array=surrogate.with_backward(value.array, *arrays))
                refusal = _first_refusal([self.value_of(x).gradient_refusal for x, _ in pairs])
            except a.Unsupported as error:
                refusal = self._refusal(
                    f"the backward of {self.name} {error}, so a step cannot differentiate it; "
                    "multiply the gradient by factors that do not depend on it"
                )
        return value._replace(has_gradient=True, gradient_refusal=refusal)

    def _apply_rule(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[_Value]:
        """The value of each of the op's results, which holds an error if no rule can lower it."""
        # An in-place op, which only PyTorch's own functions still use here, takes the pure rule.
        name = op.overloadpacket.__name__.removesuffix("_")
        operands, made = tensors_in((args, *kwargs.values())), tensors_in(result)
        if name.endswith("_like") or name.startswith("new_") or name in ("zero", "fill", "copy"):
            # The first operand gives only a shape and a type.
            operands = operands[1:]
        values = [self.value_of(x) for x in operands]
        if refusal := _first_refusal([value.array for value in values]):
            return [_Value(refusal)] * len(made)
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
        """Calls the op's rule, with an `Array` in place of each tensor."""
        made = tensors_in(result)
        rules = RULES | integers.INTEGER_RULES if is_integer(made[0].dtype) else RULES
        if op.namespace != "aten" or name not in rules or op is torch.ops.aten.view.dtype:
            raise a.Unsupported
        args, named = self._each_tensor(lambda value: value.array, (args, kwargs))
        if kwargs.get("dtype") is not None and name in ("sum", "mean", "cumsum", "prod", "cumprod"):
            # These convert their operand first.
            args = self._converted(args[0], kwargs["dtype"], True), *args[1:]
        named = {key: x for key, x in named.items() if key not in _STORAGE}
        if isinstance(result, Tensor):
            return [rules[name](tuple(result.shape), *args, **named)]
        return rules[name]([tuple(x.shape) for x in made], *args, **named)


def lower(tape: Tape, states: int, line: Line, takes_views: bool) -> Lowered:
    """Returns the step's next states and outputs in index notation.

    Args:
        states: How many of the tape's first leaves are states.
        line: Where the step is defined, for errors that belong to no call.
        takes_views: If true, each slice or reshape of an input becomes a separate input of the
            spec, which the host makes with a view. If false, the kernel picks the entries out of
            the whole input, which is slower but needs fewer arguments.
    """
    clamp_ties()
    lowerer = _Lowerer(len(tape.leaves), line, takes_views)
    leaves = [torch.zeros(leaf.shape, dtype=leaf.dtype) for leaf in tape.leaves]
    for number, x in enumerate(leaves):
        is_state = number < states
        array = a.tensor(tuple(x.shape), Source(number, is_state, (), takes_views and not is_state))
        recipe = None if x.is_floating_point() else Argument(number)
        bound = integers.bound_of_type(x.dtype)
        lowerer.bind(x, _Value(array, bound, recipe, x.is_floating_point()))

    def rewritten(entry: Entry) -> Entry:
        return entry._replace(function=REWRITES.get(entry.function, entry.function))

    def run(*arguments: Tensor) -> list[Tensor]:
        # The step may change its arguments in place.
        tensors = {leaf.value_id: x.clone() for leaf, x in zip(tape.leaves, arguments, strict=True)}
        for entry in replay(tape._replace(entries=tuple(map(rewritten, tape.entries))), tensors):
            lowerer.name = entry.name
            lowerer.line = entry.line._replace(call=entry.name.strip("_"))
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
    # Reshaping an output takes masked sums in the kernel, but only a view on the host.
    arrays[states:] = [x.before_reshape or x for x in arrays[states:]]
    undo_repeated_work(arrays)
    refusal = _first_refusal([value.gradient_refusal for value in values])
    return Lowered(arrays, lowerer.recipes, refusal, lowerer.rounds)
