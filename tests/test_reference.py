"""Pins the serial form in f64, which every other test trusts.

Each line of data/reference.jsonl holds inputs, and the results of an independent token-by-token
NumPy definition of the operator.
"""

import json

import numpy as np
import pytest
from harness import assert_close, make_inputs, reference, run
from library import ROOT

CASES = [
    json.loads(line) for line in (ROOT / "tests/data/reference.jsonl").read_text().splitlines()
]


def arrays(lists):
    return {name: np.array(values) for name, values in lists.items()}


@pytest.mark.parametrize("case", CASES, ids=[case["spec"] for case in CASES])
def test_pinned_values(case):
    got = reference(case["spec"], arrays(case["inputs"]), case["options"])
    assert got.keys() == case["outputs"].keys()
    assert_close(got, arrays(case["outputs"]), 1e-14)


@pytest.mark.parametrize("spec", ["ssd", "gated_delta_rule", "gdn2", "examples/wy_by_hand.mlir"])
def test_the_chunked_form_is_exact_and_really_runs(spec):
    """It agrees to f64 rounding, but not bit for bit, as a renamed serial form would."""
    inputs, plan = make_inputs(spec, "f64", T=70, H=2), {}
    chunked, serial = run(spec, inputs, plan=plan), reference(spec, inputs)
    assert (plan["form"], plan["chunk"]) == ("chunked", 16)
    assert_close(chunked, serial, 1e-13)
    assert not np.array_equal(chunked["out"], serial["out"])
