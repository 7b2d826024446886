"""Random recurrences and calls agree with the serial form in f64, on every backend.

RECURC_SEEDS=FIRST:END picks the seeds of a run of your own.
"""

import os

import pytest
from generator import Step
from harness import check, make_inputs
from library import RecurcError
from test_gradients import check_by_differences, check_gradients, with_gradients


def seeds():
    if chosen := os.environ.get("RECURC_SEEDS"):
        return [
            pytest.param(x, marks=pytest.mark.core) for x in range(*map(int, chosen.split(":")))
        ]
    marks = [pytest.mark.core] * 3 + [()] * 27 + [pytest.mark.long] * 270
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]


@pytest.mark.parametrize("seed", seeds())
def test_outputs_and_gradients(target, seed):
    step = Step(seed)
    spec, (dtype, sizes, settings) = step.spec(), step.call()
    inputs = make_inputs(spec, dtype, seed=seed, **sizes)
    try:
        check(spec, inputs, target, **settings)
    except RecurcError as error:
        assert "time cannot be split" in str(error)
        settings["segments"] = 1
        check(spec, inputs, target, **settings)
    tensors = with_gradients(spec, inputs)
    settings["form"] = settings["form"].replace("decode", "auto")
    check_gradients(spec, tensors, (), target, dtype, **settings)
    if target == "cpu":
        check_by_differences(spec, tensors, form="serial")
