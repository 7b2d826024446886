"""Random recurrences and calls agree with the serial form in f64, on every backend.

RECURC_SEEDS=FIRST:END picks the seeds of a run of your own.
"""

import pytest
from generator import Step
from harness import TOLERANCES, check, chosen_seeds, make_inputs
from library import RecurcError
from test_gradients import check_by_differences, check_gradients, with_gradients


@pytest.mark.parametrize("seed", chosen_seeds(quick=9, total=300, core=3))
def test_outputs_and_gradients(target, seed):
    step = Step(seed)
    spec, (dtype, sizes, settings) = step.spec(), step.call()
    inputs = make_inputs(spec, dtype, seed=seed, **sizes)
    slack = 3 if step.cancels else 1
    tolerance = slack * TOLERANCES[4 if dtype == "f32" else 2]
    try:
        check(spec, inputs, target, tolerance=tolerance, **settings)
    except RecurcError as error:
        assert "time cannot be split" in str(error)
        settings["segments"] = 1
        check(spec, inputs, target, tolerance=tolerance, **settings)
    tensors = with_gradients(spec, inputs)
    settings["form"] = settings["form"].replace("decode", "auto")
    check_gradients(spec, tensors, (), target, dtype, slack=slack, **settings)
    if target == "cpu":
        check_by_differences(spec, tensors, form="serial")
