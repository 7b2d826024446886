"""Refuses an argument that would be silently ignored, such as `a_log` without `gate_activation`.

Specs do not declare which arguments depend on which. Instead, the compiler is asked to specialize
the step, which folds in the flags and options and removes dead code. An argument has no effect
exactly if the specialized IR is the same with and without it.
"""

import functools
import itertools
import re
from typing import NamedTuple

from recurc import _native
from recurc.interface import is_state
from recurc.launch import Runner
from recurc.settings import FORMS

#: The C API's number for the `rec` level of IR.
REC_LEVEL = 0
#: The search for a remedy tries changes to at most this many other arguments at once.
MAX_CHANGES = 2
#: How many accepted combinations of arguments are cached. A check takes milliseconds.
MAX_CACHED_CALLS = 4096

#: An SSA value in MLIR text.
_VALUE = re.compile(r"%\w+")


class _Specialization(NamedTuple):
    """A spec with a choice of its optional tensors and its options."""

    runner: Runner
    #: The options that are set, and True for each optional tensor that is given.
    given: dict[str, bool | float]

    def step(self) -> list[str] | None:
        """The lines of the specialized IR, normalized so that equal steps compare equal.

        Inputs that nothing reads are dropped, and values are renumbered in order of appearance.

        Returns None if the compiler refuses this choice of arguments, or if the spec is a compiled
        bundle. A bundle holds no IR, and accepts only the arguments that it was compiled for.
        """
        interface, config = self.runner.interface, _native.Config()
        config.target("cpu").form(FORMS.index("serial"))
        for name, feature in interface.features.items():
            config.set_number(name, feature["example"])
        for name in _optional_tensors(self.runner):
            config.present(name, name in self.given)
        for name in interface.options.keys() & self.given.keys():
            if interface.options[name]["boolean"]:
                config.set_bool(name, bool(self.given[name]))
            else:
                config.set_number(name, self.given[name])
        try:
            text = self.runner.spec.emit(REC_LEVEL, [], config)[0]
        except (NotImplementedError, ValueError):
            return None
        mentions = _VALUE.findall(text)
        lines = [
            line
            for line in text.splitlines()
            if "= rec.input " not in line or mentions.count(line.split()[0]) > 1
        ]
        order = dict.fromkeys(_VALUE.findall("\n".join(lines)))
        numbers = {value: f"%{index}" for index, value in enumerate(order)}
        return [_VALUE.sub(lambda found: numbers[found[0]], line) for line in lines]

    def without(self, name: str) -> "_Specialization":
        return self._replace(given={other: x for other, x in self.given.items() if other != name})

    def remedy(self, name: str) -> str | None:
        """Finds the fewest other arguments to pass or flip so that `name` has an effect.

        Returns them as text for the error message, or None if there are none.
        """
        options = self.runner.interface.options
        flags = [other for other, option in options.items() if option["boolean"]]
        switches = {x: not self.given.get(x, options[x]["default"]) for x in flags}
        switches |= {x: True for x in _optional_tensors(self.runner) if x not in self.given}
        if name in flags:
            # If two given flags ask for the same thing, either one looks redundant, yet the caller
            # gets what both ask for. So flipping another given flag is not a remedy.
            switches = {other: x for other, x in switches.items() if other not in self.given}
        for count in range(1, MAX_CHANGES + 1):
            for changes in itertools.combinations(switches.items(), count):
                changed = self._replace(given=self.given | dict(changes))
                step = changed.step()
                if step is not None and step != changed.without(name).step():
                    return " and ".join(
                        f"{other}={x}" if other in options else f"'{other}'" for other, x in changes
                    )
        return None


def _optional_tensors(runner: Runner) -> list[str]:
    """The optional inputs except states: a pool must be passed even if the step never reads it."""
    inputs = runner.interface.inputs
    return [name for name in inputs if inputs[name]["optional"] and not is_state(name)]


@functools.lru_cache(MAX_CACHED_CALLS)
def refuse_unused(
    runner: Runner, tensors: tuple[str, ...], options: tuple[tuple[str, bool | float], ...]
) -> None:
    """Raises `ValueError` for a tensor or option that has no effect without some other argument.

    Args:
        tensors: The names of the tensors that the call passes.
        options: The name and value of each option that it passes.
    """
    given: dict[str, bool | float] = {x: True for x in _optional_tensors(runner) if x in tensors}
    given |= {name: x for name, x in options if x != runner.interface.options[name]["default"]}
    if not given:
        return
    specialization = _Specialization(runner, given)
    step = specialization.step()
    if step is None:
        return
    for name in given:
        if specialization.without(name).step() == step and (remedy := specialization.remedy(name)):
            raise ValueError(
                f"'{name}' has no effect on {runner.interface.name} without {remedy}; "
                f"pass that too, or leave '{name}' out"
            )
