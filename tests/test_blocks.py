"""Blocks of a chunked kernel that take two heads, form a cluster, or divide a head's keys."""

import pytest
from harness import check, make_inputs
from test_gradients import check_gradients, with_gradients


@pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
@pytest.mark.parametrize(
    "group, shares",
    [pytest.param(2, True, marks=pytest.mark.core), (4, True), (1, False), (3, False)],
)
def test_two_heads_share_a_block_only_within_a_group(gpu, crowded, group, shares):
    index, blocks = crowded
    # Two heads for each multiprocessor are one full wave of blocks that take two.
    groups = 2 * (blocks - 1) // group or 1
    inputs = make_inputs("ssd", "bf16", B=1, T=150, H=groups * group, G=groups, P=64, N=128)
    plan = check("ssd", inputs, gpu, index=index)
    notes = plan["steps"][0]["variants"][plan["variant"]]["notes"]
    assert any("which share its keys" in note for note in notes) == shares


@pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
@pytest.mark.parametrize(
    "spec", ["gated_delta_rule", pytest.param("kda", marks=pytest.mark.core), "gdn2", "gla"]
)
@pytest.mark.parametrize("sizes", [{"B": 1, "T": 1003}, {"lengths": [0, 33, 1, 64, 450]}], ids=str)
def test_a_cluster_shares_its_chunks(gpu, spec, sizes):
    """The lengths give odd and even numbers of chunks, and fewer chunks than blocks."""
    inputs = make_inputs(spec, "bf16", H=1, K=128, V=128, **sizes)
    plan = check(spec, inputs, gpu, segments=1)
    notes = plan["steps"][0]["variants"][plan["variant"]]["notes"]
    assert any("cluster" in note for note in notes)
    check_gradients(spec, with_gradients(spec, inputs), (), gpu, "bf16", segments=1)


@pytest.mark.parametrize(
    "keys, dtype",
    [pytest.param(128, "bf16", marks=pytest.mark.core), (200, "bf16"), (20, "f16"), (72, "f32")],
)
def test_the_chain_of_segments_runs_on_tensor_cores(gpu, keys, dtype):
    spec = "gated_delta_rule"
    inputs = make_inputs(spec, dtype, lengths=[200, 0, 70], H=1, Hq=1, Hk=1, K=keys, V=40)
    inputs["g"] *= 0.01
    assert "_chain" in str(check(spec, inputs, gpu, segments=3))
    check_gradients(spec, with_gradients(spec, inputs), (), gpu, dtype, segments=3)


@pytest.mark.parametrize(
    "spec, keys, dtype",
    [
        pytest.param("gated_delta_rule", 512, "bf16", marks=pytest.mark.core),
        ("gated_delta_rule", 300, "f16"),
        ("gla", 264, "bf16"),
        ("kda", 384, "bf16"),
        ("gated_delta_rule", 320, "f32"),
    ],
)
def test_more_than_256_keys_are_chunked(gpu, spec, keys, dtype):
    inputs = make_inputs(spec, dtype, lengths=[21, 0, 50], H=2, K=keys, V=40)
    check(spec, inputs, gpu, expect="chunked")


@pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("values", [64, pytest.param(1024, marks=pytest.mark.core)])
def test_gradients_of_512_keys_are_chunked(gpu, values):
    """Four scans take 64 values. 1,024 take a map with one slot of panels."""
    inputs = make_inputs("gated_delta_rule", "bf16", B=1, T=70, H=1, Hq=1, Hk=1, K=512, V=values)
    tensors = with_gradients("gated_delta_rule", inputs)
    check_gradients("gated_delta_rule", tensors, (), gpu, "bf16", expect="chunked")


@pytest.mark.parametrize(
    "chip, dtype, keys, values, size",
    [
        ("sm_89", "bf16", 256, 512, 1),
        ("sm_89", "f16", 256, 512, 1),
        ("sm_90a", "f32", 256, 512, 1),
        ("sm_90a", "f16", 512, 1024, 2**-13),
    ],
)
@pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
def test_a_map_that_lacks_shared_memory_is_still_chunked(gpu, chip, dtype, keys, values, size):
    """A small gradient makes f16 repeat its attempt, with a map that needs more memory."""
    spec = "gated_delta_rule"
    inputs = make_inputs(spec, dtype, lengths=[70, 3], H=2, Hq=1, Hk=1, K=keys, V=values)
    tensors = with_gradients(spec, inputs)
    for name in ("grad_out", "grad_final_state"):
        tensors[name] *= size
    plan = check_gradients(spec, tensors, (), chip, dtype, expect="chunked")
    assert "without tensor cores" in str(plan["remarks"])
