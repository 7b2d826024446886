"""More blocks than a GPU holds at once, so that launches take their sequences in slabs."""

import numpy as np
import pytest
from harness import assert_close, check, make_inputs, reference
from library import device_of, launch, load_spec, make_config
from test_feeders import normalized_output
from test_gradients import check_gradients, with_gradients
from test_steps import spec_of

pytestmark = pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
TOKENS = 1003


def assert_slabs_keep_the_bits(gpu, index, heads, values, tokens=TOKENS):
    inputs = make_inputs("gdn2", "bf16", B=1, T=tokens, H=heads, K=128, V=values)
    results = []
    for lends_workspace in (True, False):
        state = inputs["state"].copy()
        outputs = {"out": np.zeros_like(inputs["v"]), "final_state": state}
        arrays = inputs | outputs | {"state": state}
        config = make_config(target=gpu)
        plan = launch(load_spec("gdn2"), config, arrays, gpu, index, lends_workspace)
        assert plan["workspace"] > 0 and plan["segments"] == 1
        results.append(outputs)
    assert_close(results[0], reference("gdn2", inputs), 1e-2)
    assert_close(*results, 0)
    return plan["steps"][0]["variants"][plan["variant"]]["notes"]


@pytest.mark.core
def test_slabs_give_the_bits_of_a_launch_without_a_workspace(gpu, crowded):
    assert_slabs_keep_the_bits(gpu, *crowded, values=64)


@pytest.mark.long
def test_slabs_keep_a_cluster_in_one_launch(gpu):
    """With fewer tokens, one wave of blocks that have all the rows would be quicker."""
    heads = device_of("cuda")["processors"] // 2 + 1
    notes = assert_slabs_keep_the_bits(gpu, 0, heads, values=128, tokens=4003)
    assert any("cluster" in note for note in notes)


@pytest.mark.parametrize("spec", ["ssd", "gated_delta_rule", "kda", "gla"])
def test_gradients(gpu, crowded, spec):
    index, heads = crowded
    sizes = {"N": 128, "P": 128} if spec == "ssd" else {"K": 128, "V": 128}
    inputs = make_inputs(spec, "bf16", B=1, T=TOKENS, H=heads, **sizes)
    check_gradients(spec, with_gradients(spec, inputs), (), gpu, "bf16", index=index)


def test_an_epilogue(gpu, crowded):
    index, heads = crowded
    spec = spec_of(normalized_output)
    inputs = make_inputs(spec, "bf16", B=1, T=TOKENS, H=heads, K=128, V=128)
    assert check(spec, inputs, gpu, index=index)["variant"] == 0
