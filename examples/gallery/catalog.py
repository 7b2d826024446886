"""The list of the gallery's steps, and two ways to examine one: its forms, and a plain loop."""

import inspect
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import recurc
import torch
from torch import Tensor

from gallery.draw import Draw, Drawn

Step = TypeVar("Step", bound=Callable[..., Any])
Form = Literal["chunked", "streaming", "serial"]

#: The sizes at which the steps are timed.
FULL_SIZES = {"B": 4, "T": 4096, "H": 16, "K": 128, "V": 128}
#: A form depends on the feature sizes, but not on the others, so those can be small.
SIZES_FOR_FORMS = FULL_SIZES | {"B": 1, "T": 256, "H": 2}


class Recurrence(NamedTuple):
    """A step. Its docstring names its paper in one paragraph, and has equations in the next."""

    step: Callable[..., Any]
    make_inputs: Callable[[Draw], Drawn]
    #: The form that both of its passes should have.
    form: Form

    def description(self) -> tuple[str, list[str]]:
        """The paper, and the equations."""
        paper, equations, *_ = inspect.cleandoc(self.step.__doc__ or "").split("\n\n")
        return " ".join(paper.split()), equations.splitlines()

    def derived_forms(self) -> tuple[str, str]:
        """The forms that the compiler gives the forward and the backward pass, on an H100."""
        state, inputs = self.make_inputs(Draw(SIZES_FOR_FORMS, "cpu", torch.bfloat16))

        def form_of(backward: bool) -> str:
            text = recurc.explain(self.step, state, *inputs, target="sm_90a", backward=backward)
            [form] = re.findall(r"^form: (\w+)", text, re.MULTILINE)
            return "partly serial" if form != "serial" and "runs serially" in text else form

        return form_of(backward=False), form_of(backward=True)


#: By the name of the step.
RECURRENCES: dict[str, Recurrence] = {}


def recurrence(form: Form, make_inputs: Callable[[Draw], Drawn]) -> Callable[[Step], Step]:
    """Adds a step to the gallery."""

    def register(step: Step) -> Step:
        RECURRENCES[step.__name__] = Recurrence(step, make_inputs, form)
        return step

    return register


def loop(step: Callable[..., Any], state: Any, *inputs: Tensor) -> tuple[Any, Tensor]:
    """The plain loop over time, which `recurc.scan` replaces.

    A parameter is not copied for each sequence, so a weight takes part in one batched matmul.
    """
    tokens = max(x.shape[1] for x in inputs)
    is_parameter = [x.shape[:2] == (1, 1) for x in inputs]
    pairs = list(zip(inputs, is_parameter, strict=True))
    columns = [[x[0, 0]] * tokens if is_shared else x.unbind(1) for x, is_shared in pairs]
    over_batch = torch.vmap(step, (0, *[None if x else 0 for x in is_parameter]))
    over_heads = torch.vmap(over_batch, (1, *[0 if x else 1 for x in is_parameter]), 1)
    outs = []
    for token in zip(*columns, strict=True):
        state, out = over_heads(state, *token)
        outs.append(out)
    return state, torch.stack(outs, 1)
