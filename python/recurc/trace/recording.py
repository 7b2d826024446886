"""Calls a step once under the recorder, and checks what it returns.

The tape holds flat lists of tensors. This module maps between those and the tuples, lists and dicts
in which the step takes its state and returns its results.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from recurc.trace.arguments import Complex, is_complex, join_complex, split_complex
from recurc.trace.recorder import Recorder
from recurc.trace.tape import Line, Tape

#: The structure of `(tensor, tensor)`. Most steps return that, and it skips the slow pytree calls.
_TWO_TENSORS = pytree.tree_structure((0, 0))


class ResultForm(NamedTuple):
    """How the step arranges its next states and its outputs."""

    #: The pytree structure of the `(state, out)` that the step returned.
    structure: pytree.TreeSpec
    #: For each of the tape's results, its position among the leaves of that structure.
    places: list[int]
    #: The shape of each of the tape's results.
    shapes: list[torch.Size]
    #: Whether the structure holds a `Complex`.
    has_complex: bool

    def unflatten(self, results: Sequence[Any]) -> Any:
        """Arranges the next states and the outputs as the step returned them."""
        if self.structure is _TWO_TENSORS:
            return tuple(results)
        # The places that no result takes are those of the outputs that are None.
        ordered: list[Any] = [None] * self.structure.num_leaves
        for place, x in zip(self.places, results, strict=True):
            ordered[place] = x
        return pytree.tree_unflatten(ordered, self.structure)

    def complex_results(self) -> list[int]:
        """The numbers of the tape's results that are parts of complex tensors."""
        numbers: list[Any] = []
        join_complex(self.unflatten(range(len(self.places))), numbers.extend)
        return numbers


class Recording(NamedTuple):
    """The outcome of one recorded call of a step."""

    recorder: Recorder
    tape: Tape
    form: ResultForm

    @property
    def results(self) -> list[Tensor]:
        return [self.recorder.tensors[value_id] for value_id in self.tape.results]


def _match_leaves(given: Any, returned: Any, first: int) -> list[int] | None:
    """For each leaf of the state `given`, the position of its next value among returned leaves.

    Entries of dicts and of named tuples are matched by name, and others by position. Positions are
    counted from `first`. Returns None if the two structures do not match.
    """
    if isinstance(given, Tensor) or isinstance(returned, Tensor):
        return [first] if isinstance(given, Tensor) and isinstance(returned, Tensor) else None
    if isinstance(given, Complex) != isinstance(returned, Complex):
        return None
    if isinstance(given, dict) and isinstance(returned, dict):
        old, new = given, returned
    elif isinstance(given, (tuple, list)) and isinstance(returned, (tuple, list)):
        old, new = dict(enumerate(given)), dict(enumerate(returned))
        if hasattr(given, "_asdict") and hasattr(returned, "_asdict"):
            old, new = given._asdict(), returned._asdict()
    else:
        # A class that was registered with PyTorch's pytrees.
        structure = pytree.tree_structure(given)
        leaves, found = pytree.tree_flatten(returned)
        is_same = found == structure and all(x is not None for x in leaves)
        return list(range(first, first + structure.num_leaves)) if is_same else None
    if old.keys() != new.keys():
        return None
    starts = {}
    for key, x in new.items():
        starts[key] = first
        first += 1 if isinstance(x, Tensor) else len(pytree.tree_leaves(x))
    places = []
    for key in old:
        inner = _match_leaves(old[key], new[key], starts[key])
        if inner is None:
            return None
        places += inner
    return places


def _inputs_of_step(inputs: Sequence[Any], tokens: Sequence[Tensor]) -> list[Any]:
    """Puts stand-ins in the places of the tensors among the inputs. See `Arguments.inputs`."""
    rest = iter(tokens)
    given: list[Any] = []
    for x in inputs:
        if x is Complex:
            given.append(Complex(next(rest), next(rest)))
        else:
            given.append(next(rest) if x is Tensor else x)
    return given


def record(
    recorder: Recorder,
    step: Callable[..., Any],
    state: Any,
    states: Sequence[Tensor],
    tokens: Sequence[Tensor],
    line: Line,
) -> Recording:
    """Calls the step on stand-ins, and returns its tape.

    Args:
        state: The caller's state, which is used only for its structure. The step gets new
            containers of that structure, so it cannot change the caller's.
        states: The stand-ins for the leaves of `state`.
        tokens: The stand-ins for one token of each real tensor among the inputs.
        line: Where the step is defined, for errors.
    """
    given = (
        states[0] if isinstance(state, Tensor) else pytree.tree_structure(state).unflatten(states)
    )
    for x in (*states, *tokens):
        recorder.add_leaf(x)
    old = [x.shape for x in states]
    inputs = _inputs_of_step(recorder.call_info.inputs, tokens)
    if recorder.call_info.has_complex:
        given, inputs = join_complex((given, inputs), lambda x: recorder.join_leaves(x, line))
    returned = recorder.run(step, given, *inputs)

    if not isinstance(returned, (tuple, list)) or len(returned) != 2:
        raise TypeError(f"{line}: a step must return (state, out)")
    if isinstance(returned[0], Tensor) and isinstance(returned[1], Tensor):
        leaves, structure = list(returned), _TWO_TENSORS
    else:
        leaves, structure = pytree.tree_flatten(tuple(returned))
    if not all(x is None or isinstance(x, Tensor) for x in leaves):
        raise TypeError(f"{line}: a step's state and out must be tensors, or tuples of them")
    if has_complex := any(map(is_complex, leaves)):
        returned = split_complex(tuple(returned), lambda x: recorder.split_result(x, line))
        leaves, structure = pytree.tree_flatten(returned)
    places = _match_leaves(state, returned[0], 0)
    if places is None:
        taken = pytree.tree_structure(state).unflatten(states)
        forms = pytree.tree_map_only(Tensor, lambda x: list(x.shape), (taken, returned[0]))
        raise ValueError(f"{line}: the step takes a state like {forms[0]}, but returns {forms[1]}")
    new = [leaves[place].shape for place in places]
    if old != new:
        raise ValueError(
            f"{line}: the step takes a state of shapes {[*map(list, old)]}, "
            f"but returns {[*map(list, new)]}"
        )
    places += [n for n in range(len(states), len(leaves)) if leaves[n] is not None]
    results = [leaves[place] for place in places]
    form = ResultForm(structure, places, [x.shape for x in results], has_complex)
    return Recording(recorder, recorder.finish(results), form)
