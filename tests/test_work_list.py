"""Packed sequences in more blocks than a GPU runs at once, which then take the longest first."""

import numpy as np
import pytest
from harness import assert_close, make_inputs, reference
from library import launch, load_spec, make_config
from test_gradients import check_gradients, with_gradients

#: Out of order, with ties, an empty sequence and one that ends inside a chunk.
LENGTHS = [3, 200, 0, 64, 200, 17, 64]


def heads_to_crowd(crowded):
    index, blocks = crowded
    return index, -(-blocks // len(LENGTHS))


@pytest.mark.core
@pytest.mark.parametrize("form", ["chunked", "serial"])
def test_the_list_gives_the_bits_of_a_launch_without_a_workspace(gpu, crowded, form):
    index, heads = heads_to_crowd(crowded)
    inputs = make_inputs("gla", "bf16", lengths=LENGTHS, H=heads, K=16, V=32)
    results = []
    for lends_workspace in (True, False):
        outputs = {"out": np.zeros_like(inputs["v"]), "final_state": np.zeros_like(inputs["state"])}
        config = make_config(target=gpu, form=form)
        plan = launch(load_spec("gla"), config, inputs | outputs, gpu, index, lends_workspace)
        assert plan["workspace"] == 4 * len(LENGTHS)
        results.append(outputs)
    assert_close(results[0], reference("gla", inputs), 1e-2)
    assert_close(*results, 0)


@pytest.mark.parametrize("spec", [pytest.param("gated_delta_rule", marks=pytest.mark.core), "kda"])
def test_gradients(gpu, crowded, spec):
    index, heads = heads_to_crowd(crowded)
    inputs = make_inputs(spec, "bf16", lengths=LENGTHS, H=heads, K=32, V=32)
    check_gradients(spec, with_gradients(spec, inputs), (), gpu, "bf16", index=index)
