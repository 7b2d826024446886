"""Refuses an argument that would be ignored, such as `a_log` without `gate_activation`.

No spec lists such pairs. The compiler folds the flags and options into the step and removes what is
then dead, so an argument has no effect exactly if the step comes out the same without it.
"""

import functools
import itertools
import re
from typing import NamedTuple

from recurc import _native
from recurc.interface import is_state
from recurc.launch import Runner
from recurc.settings import FORMS

REC_LEVEL = 0
#: A remedy changes at most this many other arguments.
MAX_CHANGES = 2
#: Calls that were found sound are remembered, since the compiler takes milliseconds to answer.
MAX_CACHED_CALLS = 4096

_VALUE = re.compile(r"%\w+")


class _Specialization(NamedTuple):
    """A spec with a choice of its optional tensors and its options."""

    runner: Runner
    #: The options that are set, and True for each optional tensor that is given.
    given: dict[str, bool | float]

    def step(self) -> list[str] | None:
        """Its IR, without the inputs that nothing reads, and with values numbered in order.

        None if the compiler refuses this variant, or if the spec is a bundle, which holds no IR. A
        bundle takes only the arguments that it was compiled for.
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
        """The changes to other arguments that give this one an effect, if there are any."""
        options = self.runner.interface.options
        flags = [other for other, option in options.items() if option["boolean"]]
        switches = {x: not self.given.get(x, options[x]["default"]) for x in flags}
        switches |= {x: True for x in _optional_tensors(self.runner) if x not in self.given}
        if name in flags:
            # Two flags may ask for the same thing. Neither is then ignored.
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
    """States are left out: a pool has to be given, whether or not the step reads it."""
    inputs = runner.interface.inputs
    return [name for name in inputs if inputs[name]["optional"] and not is_state(name)]


@functools.lru_cache(MAX_CACHED_CALLS)
def refuse_unused(
    runner: Runner, tensors: tuple[str, ...], options: tuple[tuple[str, bool | float], ...]
) -> None:
    """Raises ValueError for a tensor or an option that only other arguments would give an effect.

    Args:
        tensors: The names of those that are given.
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
