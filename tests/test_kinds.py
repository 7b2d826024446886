"""Each kind of step gets its form, and agrees with the serial form in f64, on every backend.

RECURC_SEEDS=FIRST:END picks the seeds of a run of your own.
"""

import numpy as np
import pytest
from harness import assert_close, check, chosen_seeds, make_inputs, reference, relative_error, run
from kinds import KINDS, Kind
from library import RecurcError, launch, load_spec, make_config
from test_gradients import check_by_differences, check_gradients, exact_gradients, with_gradients
from test_serving import assert_slots, assert_untouched, make_pools


def assert_form(plan, step):
    remarks = plan["remarks"]
    assert plan["form"] == step.form, remarks
    assert any("runs serially" in x for x in remarks) == (step.form == "serial"), remarks


@pytest.mark.parametrize("seed", chosen_seeds(quick=2, total=24, core=1))
@pytest.mark.parametrize("name", KINDS)
def test_form_outputs_and_gradients(target, name, seed):
    step = Kind(name, seed)
    spec, (dtype, sizes, settings) = step.spec(), step.call()
    inputs = make_inputs(spec, dtype, seed=seed, **sizes)
    assert_form(check(spec, inputs, target, **settings), step)
    tensors = with_gradients(spec, inputs)
    assert_form(check_gradients(spec, tensors, (), target, dtype, **settings), step)
    if target == "cpu" and "coin" not in inputs and "rec.detach" not in spec:
        check_by_differences(spec, tensors, form="serial")


@pytest.mark.parametrize("seed", chosen_seeds(quick=1, total=6))
@pytest.mark.parametrize("name", [x for x, (_, form) in KINDS.items() if form != "serial"])
def test_segments(target, name, seed):
    step = Kind(name, seed)
    spec = step.spec()
    inputs = make_inputs(spec, seed=seed, lengths=[150, 0, 9], H=2)
    try:
        check(spec, inputs, target, segments=2)
    except RecurcError as error:
        assert "time cannot be split" in str(error)
        return
    check_gradients(spec, with_gradients(spec, inputs), (), target, "f32", segments=2)


@pytest.mark.parametrize("seed", chosen_seeds(quick=1, total=6))
@pytest.mark.parametrize("name", KINDS)
def test_pools_and_checkpoints(target, name, seed):
    """The first sequence is updated in place, the second moves, and the third is padding."""
    step = Kind(name, seed)
    spec = step.spec()
    inputs = make_inputs(spec, seed=seed, B=3, T=40, H=2)
    want = reference(spec, inputs)
    first = {k: x[:, :32] if ", T, " in step.used.get(k, "") else x for k, x in inputs.items()}
    early = reference(spec, first)
    pools = make_pools(inputs, [5, 1, 2])
    indices = {
        "state_slots": [5, 1, -1],
        "final_slots": [5, 3, 2],
        "checkpoint_slots": [[0], [4], [6]],
    }
    out = np.full_like(want["out"], np.nan, np.float32)
    finals = {f"final_{state}": pool for state, pool in pools.items()}
    tensors = inputs | pools | finals | {k: np.array(x, np.int32) for k, x in indices.items()}
    config = make_config((), target=target, checkpoint_every=32)
    launch(load_spec(spec), config, tensors | {"out": out}, target)
    assert_close({"out": out[:2]}, {"out": want["out"][:2]}, 1e-4)
    assert (out[2] == 0).all()
    assert_slots(pools, [5, 3], {k: x[:2] for k, x in want.items()})
    assert_slots(pools, [0, 4], {k: x[:2] for k, x in early.items()})
    assert_untouched(pools, [6, 7, 8])


@pytest.mark.core
@pytest.mark.parametrize("segments", [1, 4])
def test_a_running_angle_has_a_precise_gradient(target, segments):
    """Its terms cancel over the whole sequence, so any rounding of them grows with the length.

    The gradient of the first angle is stored in f32, and shows that long before it passes 2%. A
    pass that restarts the sum may round the terms, since its error is that of one span.
    """
    spec = Kind("joined_keys", 3).spec()
    assert "math.cos" in spec

    def find_error(tokens):
        tensors = with_gradients(spec, make_inputs(spec, "bf16", B=1, T=tokens, H=1))
        plan = {}
        got = run(spec, tensors, target, backward=True, segments=segments, plan=plan)
        want = exact_gradients(spec, tensors)
        return relative_error(got["grad_state.0"], want["grad_state.0"]), restarts_phase(plan)

    error, restarts = find_error(300)
    if restarts:
        assert max(error, find_error(4000)[0]) < 5e-3
    else:
        assert error < 2e-4


def restarts_phase(plan):
    return any(x["purpose"] == "the phase's gradient at each span's end" for x in plan["steps"])


@pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("seed", chosen_seeds(quick=2, total=8, core=1))
def test_a_spelled_rotation_restarts_its_phase(gpu, seed):
    """Such a pass takes the map. Without the restarts, its error would grow with the length."""
    spec = Kind("turned_halves", seed).spec()
    tensors = with_gradients(spec, make_inputs(spec, "bf16", lengths=[1100, 0, 70], H=1))
    plan = check_gradients(spec, tensors, (), gpu, "bf16", segments=1)
    assert restarts_phase(plan)


@pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
def test_keys_that_do_not_turn_take_no_phase(gpu):
    """With tanh for the sine, the step depends on the phase itself, and not only on its changes."""
    spec = Kind("turned_halves", 0).spec()
    spoiled = spec.replace("math.sin", "math.tanh")
    tensors = with_gradients(spoiled, make_inputs(spoiled, "bf16", B=1, T=70, H=1))
    plan = check_gradients(spoiled, tensors, (), gpu, "bf16", segments=1)
    assert spoiled != spec and not restarts_phase(plan)


@pytest.mark.parametrize("segments", [1, 3])
@pytest.mark.parametrize("sizes", [{"lengths": [201, 0, 70]}, {"B": 2, "T": 135}], ids=str)
@pytest.mark.parametrize("seed", chosen_seeds(quick=1, total=8, core=1))
def test_subtokens(target, seed, sizes, segments):
    spec = Kind("successive_writes", seed).spec()
    tensors = with_gradients(spec, make_inputs(spec, "bf16", H=2, Hq=1, **sizes))
    check_gradients(spec, tensors, (), target, "bf16", segments=segments)


@pytest.mark.parametrize("wanted", ["q", "values", "rates", "state.0"])
def test_subtokens_for_one_gradient(target, wanted):
    """Some of the copies then have no reader, and must still have room for every subtoken."""
    spec = Kind("successive_writes", 1).spec()
    tensors = with_gradients(spec, make_inputs(spec, "bf16", B=2, T=70, H=2, Hq=1))
    name = f"grad_{wanted}"
    got = {name: np.full_like(tensors[wanted], np.nan)}
    launch(load_spec(spec), make_config((), target=target, backward=True), tensors | got, target)
    assert_close(got, {name: exact_gradients(spec, tensors)[name]}, 2e-2)


@pytest.mark.core
@pytest.mark.parametrize("smallest", [0.01, 1e-6, 0])
def test_a_gate_near_zero_has_its_gradient(target, smallest):
    """Four scans divide by such a gate, so the smallest ones have to be repeated serially."""
    step = Kind("plain_gates", 0)
    step.lines.clear()
    old = step.state(step.axes.popitem()[1])
    step.out = step.dot(step.q, step.carry(old, step.delta(old * step.bv)), "K")
    spec = step.spec()
    inputs = make_inputs(spec, "bf16", B=1, T=70, H=1, Hq=1)
    inputs["bv"][...] = 0.97
    inputs["bv"][0, 40] = smallest
    tensors = with_gradients(spec, inputs)
    plan = {}
    got = run(spec, tensors, target, backward=True, plan=plan)["grad_bv"]
    assert plan["form"] == "chunked"
    assert relative_error(got[0, 40], exact_gradients(spec, tensors)["grad_bv"][0, 40]) < 2e-2


def resetting(axes):
    """A state that a select clears, and that a second one keeps from some tokens."""
    write = "arith.mulf %k, %v : f32" if "K" in axes else "arith.negf %v : f32"
    read = "rec.contract %k, %next over K" if "K" in axes else "arith.negf %next : f32"
    return f"""rec.func @resetting heads(H = 2) features(K = 16, V = 32) {{
      %k = rec.input "k" [B, T, H, K] random unit
      %v = rec.input "v" [B, T, H, V]
      %mode = rec.input "mode" [B, T, H] as f32
      %f = rec.input "f" [H] as f32 random gate
      %state = rec.input "state" [B, H, {axes}] as f32
      %final, %out = rec.scan (%S : [{axes}] = %state) {{
        %zero = rec.constant 0.0
        %resets = arith.cmpf ogt, %mode, %zero : f32
        %skips = arith.cmpf olt, %mode, %zero : f32
        %cleared = arith.select %resets, %zero, %S : f32
        %kept = arith.mulf %f, %cleared : f32
        %write = {write}
        %taken = arith.select %skips, %zero, %write : f32
        %next = arith.addf %kept, %taken : f32
        %o = {read}
        rec.yield %next, %o
      }}
      rec.output "out" [B, T, H, V] = %out like "v"
      rec.output "final_state" [B, H, {axes}] = %final like "state"
    }}"""


def assert_same_nans(got, want, tolerance):
    for name in got:
        np.testing.assert_array_equal(np.isnan(got[name].astype(float)), np.isnan(want[name]), name)
    got, want = ({k: np.nan_to_num(x.astype(float)) for k, x in y.items()} for y in (got, want))
    assert_close(got, want, tolerance)


@pytest.mark.core
@pytest.mark.parametrize("dtype", ["bf16", pytest.param("f16", marks=pytest.mark.long)])
@pytest.mark.parametrize(("axes", "form"), [("K, V", "chunked"), ("V", "streaming")])
def test_a_select_keeps_a_nan_out(target, axes, form, dtype):
    spec = resetting(axes)
    inputs = make_inputs(spec, dtype, lengths=[40, 0, 21, 9])
    mode = inputs["mode"]
    mode[...] = 0
    # A state that was never set, an episode that blows up, and a skipped token of garbage.
    inputs["state"][0, 0], mode[0, 0, 0] = np.nan, 1
    inputs["v"][0, 43, 1], mode[0, 50, 1] = np.nan, 1
    inputs["v"][0, 20, 1], mode[0, 20, 1] = np.inf, -1
    plan = {}
    got = run(spec, inputs, target, plan=plan)
    assert plan["form"] == form
    assert np.isfinite(got["final_state"]).all()
    assert_same_nans(got, reference(spec, inputs), 1e-2)
    tensors = with_gradients(spec, inputs)
    got = run(spec, tensors, target, backward=True)
    assert np.isfinite(got["grad_v"].astype(float)).all()
    assert_same_nans(got, exact_gradients(spec, tensors), 2e-2)
