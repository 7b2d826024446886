"""Steps that turn their keys, queries or outputs, by angles of several kinds."""

import pytest
from harness import assert_close, check, make_inputs, run
from test_gradients import check_by_differences, check_gradients, with_gradients

SPEC = """rec.func @turning heads(H = 2) features(K = 24, V = 20, R = 7) {
  %q = rec.input "q" [B, T, H, K] random unit
  %k = rec.input "k" [B, T, H, K] random unit
  %v = rec.input "v" [B, T, H, V]
  %g = rec.input "g" [B, T, H] as f32 random log_decay
  %rate = rec.input "rate" [B, T, H, R]
  %fixed = rec.input "fixed" [H, R]
  %state = rec.input "state" [B, H, K, V] as f32
  %first = rec.input "phase" [B, H, R] as f32
  %final, %last, %out = rec.scan (%S : [K, V] = %state, %phase : [R] = %first) {
    %sum = arith.addf %phase, %rate : f32
    %wrapped = rec.wrap %sum by 6.283185307179586
    %scaled = arith.mulf %rate, %fixed : f32
    %key = rec.rotate %k along K by ANGLE along R
    %query = rec.rotate %q along K by ANGLE along R
    %f = math.exp %g : f32
    %decayed = arith.mulf %f, %S : f32
    %write = rec.outer %key, %v
    %next = arith.addf %decayed, %write : f32
    %read = rec.contract %next, %query over K
    %turned = rec.rotate %read along V by ANGLE along R back
    rec.yield %next, %wrapped, RESULT
  }
  rec.output "out" [B, T, H, V] = %out like "v"
  rec.output "final_state" [B, H, K, V] = %final
  rec.output "final_phase" [B, H, R] = %last
}"""


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("angle", "result"),
    [(angle, "read") for angle in ("wrapped", "phase", "rate", "scaled", "fixed")]
    + [("wrapped", "turned"), ("scaled", "turned")],
)
def test_rotations(target, angle, result, dtype):
    spec = SPEC.replace("ANGLE", f"%{angle}").replace("RESULT", f"%{result}")
    inputs = make_inputs(spec, dtype, lengths=[0, 530, 37] if dtype == "f32" else [70, 1])
    tensors = with_gradients(spec, inputs)
    form = "chunked" if result == "read" else None
    check(spec, inputs, target, expect=form)
    check_gradients(spec, tensors, (), target, dtype, expect=form)
    if target == "cpu":
        check_by_differences(spec, tensors)


def test_segments_leave_the_phase_of_an_empty_sequence(target):
    spec = SPEC.replace("ANGLE", "%wrapped").replace("RESULT", "%read")
    inputs = make_inputs(spec, "f32", lengths=[0, 70, 1])
    inputs["phase"] += 9
    check(spec, inputs, target, segments=3)


@pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
@pytest.mark.parametrize(
    "sizes",
    [pytest.param({"lengths": [0, 600, 1, 65]}, marks=pytest.mark.core), {"B": 2, "T": 2100}],
    ids=str,
)
@pytest.mark.parametrize("heads, groups", [(4, 1), (6, 3), (1, 1)])
def test_turned_keys_are_made_and_summed_on_the_map(gpu, sizes, heads, groups):
    """A second run must give the same bits, although the map adds to memory."""
    spec = "mamba3_siso"
    inputs = make_inputs(spec, "bf16", H=heads, G=groups, P=64, N=128, R=32, **sizes)
    tensors = {
        name: x for name, x in with_gradients(spec, inputs).items() if name != "grad_final_state.k"
    }
    assert "_map" in str(check_gradients(spec, tensors, (), gpu, "bf16", segments=1))
    assert_close(*(run(spec, tensors, gpu, backward=True, segments=1) for _ in range(2)), 0)
