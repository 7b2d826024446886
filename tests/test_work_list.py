"""Packed sequences in more blocks than a GPU runs at once, which then take the longest first."""

import numpy as np
import pytest
from harness import assert_close, make_inputs, reference
from library import device_of, launch, load_spec, make_config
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


@pytest.mark.parametrize(
    "lengths, leads",
    [
        pytest.param([0, 30, 420, 17, 45, 1, 2], True, marks=pytest.mark.core),
        ([130] * 4 + [9] * 3, False),
    ],
)
@pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
def test_only_a_sequence_that_leads_takes_the_other_variant(gpu, lengths, leads):
    """That variant has longer chunks, so it rounds differently."""
    heads = device_of("cuda")["processors"] // 4
    sizes = {"H": heads, "Hq": heads, "Hk": heads, "K": 16, "V": 128}
    inputs = make_inputs("gated_delta_rule", "bf16", lengths=lengths, **sizes)
    results = []
    for lends_workspace in (True, False):
        # The state is updated in place, so a sequence that both variants took would advance twice.
        state = inputs["state"].copy()
        outputs = {"out": np.full_like(inputs["v"], np.nan), "final_state": state}
        arrays = inputs | outputs | {"state": state}
        launch(
            load_spec("gated_delta_rule"), make_config(target=gpu), arrays, gpu, 0, lends_workspace
        )
        results.append(outputs)
    assert_close(results[0], reference("gated_delta_rule", inputs), 1e-2)
    states = zip(*(x["final_state"] for x in results), strict=True)
    differ = [not np.array_equal(*pair) for pair in states]
    assert differ == [leads and x == max(lengths) for x in lengths]
