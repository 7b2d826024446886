"""Every built-in and two examples, in both directions, on small ragged shapes and every backend."""

import pytest
from harness import check
from test_gradients import OPERATORS, check_gradients, problem

RAGGED = {"lengths": [0, 67, 1, 18]}
#: Enough chunks to go around every ring of stages.
LONG = {"B": 1, "T": 421, "H": 2}
CASES = {
    "conv": ("conv", "bf16", RAGGED),
    "conv_first": ("conv_first", "f16", {"T": 150}),
    "mamba1": ("mamba1", "bf16", RAGGED),
    "mamba1_first": ("mamba1_first", "f32", {"T": 70}),
    "ssd": ("ssd", "bf16", LONG | {"G": 1, "P": 64, "N": 128}),
    "mamba3": ("mamba3", "bf16", RAGGED | {"P": 16, "N": 32, "R": 8}),
    "gdn": ("gdn", "bf16", LONG | {"Hq": 1, "Hk": 1, "K": 128, "V": 128}),
    "kda": ("kda", "f16", RAGGED | {"H": 8}),
    "gdn2": ("gdn2", "bf16", RAGGED),
    "gla": ("gla", "f32", RAGGED),
    "retention": ("retention", "bf16", {"T": 70}),
    "tanh": ("tanh", "f32", {"T": 37}),
}


@pytest.mark.core
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(target, case):
    name, dtype, sizes = CASES[case]
    spec, tensors, options = problem(name, dtype, **sizes)
    inputs = {name: x for name, x in tensors.items() if not name.startswith("grad_")}
    check(spec, inputs, target, options=options, expect=OPERATORS[name][1])
    check_gradients(spec, tensors, options, target, dtype, expect=OPERATORS[name][1])


@pytest.mark.core
def test_the_serial_form_of_a_matrix(target):
    spec, tensors, options = problem("gdn2", "f32", **RAGGED)
    check_gradients(spec, tensors, options, target, "f32", form="serial", expect="serial")
