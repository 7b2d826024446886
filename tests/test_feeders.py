"""Steps with several states: delays and running values that feed a matrix, and several writes."""

import pytest
from harness import check, make_inputs
from library import ROOT
from test_gradients import check_by_differences, check_gradients, with_gradients
from test_steps import INPUTS, Value, reading, spec_of

STATES = {"S": "K, V", "a": "K", "b": "K", "c": "V", "n": ""}


def spec_with_feeders(step):
    """`step` returns the output, and the next value of each state that changes."""
    lines = []
    names = (*STATES, "q", "k", "v", "f", "fk", "fv", "beta", "bias")
    out, changed = step(**{name: Value(lines, f"%{name}") for name in names})
    small = {name: f"B, H, {STATES[name]}".rstrip(", ") for name in changed if name != "S"}
    text = "rec.func @fed heads(H = 2) features(K = 24, V = 20) {" + INPUTS
    text += "".join(f'%{n}0 = rec.input "state.{n}" [{x}] as f32\n' for n, x in small.items())
    text += "".join(f"%{name}1, " for name in changed) + "%out = rec.scan ("
    text += ", ".join(
        f"%{name} : [{STATES[name]}] = %{'state' if name == 'S' else name + '0'}"
        for name in changed
    )
    text += ") {\n" + "\n".join(lines)
    text += f"\nrec.yield {', '.join(x.name for x in [*changed.values(), out])}\n}}\n"
    text += 'rec.output "out" [B, T, H, V] = %out like "v"\n'
    text += 'rec.output "final_state" [B, H, K, V] = %S1\n'
    text += "".join(f'rec.output "final_state.{n}" [{x}] = %{n}1\n' for n, x in small.items())
    return text + "}"


def decay(fk):
    return (fk * -0.2).math("exp")


def token_shift(S, c, q, k, v, fk, fv, beta, **_):
    decayed = decay(fk) * S
    state = decayed + k * (beta * (v + fv * (c - v) - k @ decayed))
    return q @ state, {"c": v, "S": state}


def delay_of_a_delay(S, a, b, q, k, v, f, **_):
    state = decay(f) * S + (k + a * 0.5 + b * 0.25) * v
    return q @ state, {"S": state, "a": k, "b": a}


def trapezoid(S, a, c, q, k, v, fk, beta, **_):
    state = decay(fk) * (S - a * (beta * c)) + k * v
    return q @ state, {"S": state, "a": k, "c": v}


def trapezoid_read_early(S, a, c, q, k, v, f, beta, **_):
    return q @ S, {"S": decay(f) * (S + a * (beta * c)) + k * v, "a": k, "c": v}


def normalizer(S, a, q, v, f, fk, **_):
    state, total = decay(f) * S + fk * v, decay(f) * a + fk
    return (q @ state) / (total @ total + 1.0), {"S": state, "a": total}


def chained_averages(S, a, b, n, q, k, v, f, fk, beta, **_):
    first = a + fk * (k - a)
    second = (first - b * beta) / (f + 1.0)
    state = decay(f) * S + second * (v * n.math("cos"))
    return q @ state, {"S": state, "a": first, "b": second, "n": n + 0.01}


def delayed_average(S, a, b, q, k, v, f, **_):
    state = decay(f) * S + b * v
    return (q + a) @ state, {"S": state, "a": a * 0.5 + k, "b": a.math("tanh")}


def average_of_unit_keys(S, a, q, k, v, f, beta, **_):
    """The norm's gradient needs the average's, so it must come in a later stage."""
    mean = a + beta * (k * (k @ k + 0.1).math("rsqrt") - a)
    state = decay(f) * S + mean * v
    return q @ state, {"S": state, "a": mean}


def nonlinear_feeder(S, a, q, k, v, f, **_):
    key = (a * 0.5 + k).math("tanh")
    state = decay(f) * S + key * v
    return q @ state, {"S": state, "a": key}


def feeders_of_each_other(S, a, b, q, k, v, f, **_):
    state = decay(f) * S + a * v
    return q @ state, {"S": state, "a": b * 0.5 + k, "b": a * 0.5}


STEPS = [
    token_shift,
    delay_of_a_delay,
    trapezoid,
    trapezoid_read_early,
    normalizer,
    chained_averages,
    delayed_average,
    average_of_unit_keys,
    nonlinear_feeder,
    feeders_of_each_other,
]
LENGTHS = [0, 1, 530, 2, 37]


@pytest.mark.parametrize("dtype", ["f32", pytest.param("bf16", marks=pytest.mark.for_gpus)])
@pytest.mark.parametrize("step", STEPS)
def test_feeders(target, step, dtype):
    spec = spec_with_feeders(step)
    sizes = {"lengths": LENGTHS} if dtype == "f32" else {"B": 2, "T": 530}
    inputs = make_inputs(spec, dtype, **sizes)
    check(spec, inputs, target, expect="chunked")
    check_gradients(spec, with_gradients(spec, inputs), (), target, dtype, expect="chunked")


@pytest.mark.parametrize("step", STEPS)
def test_directional_differences(step):
    spec = spec_with_feeders(step)
    check_by_differences(spec, with_gradients(spec, make_inputs(spec, lengths=LENGTHS)))


def three_delta_steps(S, q, k, v, fk, fv, beta, bias, **_):
    state = decay(fk) * S
    for key, value in ((k, v), (q, fv), (bias, v * fv)):
        state = state + key * (beta * (value - key @ state))
    return state


def two_reads_before_the_decay(S, q, k, v, f, beta, **_):
    return decay(f) * S + k * (v - (k @ S) * beta * 0.5) - q * ((q @ S) * 0.3) + beta * v


@pytest.mark.parametrize("dtype", ["f32", pytest.param("bf16", marks=pytest.mark.for_gpus)])
@pytest.mark.parametrize("update", [three_delta_steps, two_reads_before_the_decay])
def test_feedback_into_several_writes(target, update, dtype):
    spec = spec_of(reading(update))
    inputs = make_inputs(spec, dtype, B=2, T=53)
    # Three writes do not fit the least shared memory that a Vulkan device has.
    expect = None if target.startswith("vulkan") and update is three_delta_steps else "chunked"
    check(spec, inputs, target, expect=expect)
    check_gradients(spec, with_gradients(spec, inputs), (), target, dtype, expect=expect)


def unit(x, axis):
    return x * ((x * x).reduce("sum", axis) + 0.1).math("rsqrt")


def normalized_values(S, q, k, v, f, **_):
    state = decay(f) * S + unit(k, "K") * unit(v, "V")
    return state, q @ state


def normalized_output(S, q, k, v, fk, fv, beta, **_):
    decayed = decay(fk) * S
    state = decayed + k * (beta * (v - k @ decayed))
    return state, unit(q @ state, "V") * fv


def normalized_query_and_output(S, q, k, v, f, **_):
    state = decay(f) * S + k * v
    return state, unit(unit(q, "K") @ state, "V")


def normalized_skip(S, q, k, v, f, **_):
    state = decay(f) * S + k * v
    return state, q @ state + unit(v, "V")


def softmax_of_the_output(S, q, k, v, f, **_):
    state = decay(f) * S + k * v
    read = q @ state * 0.3
    power = (read - read.reduce("max", "V")).math("exp")
    return state, power / power.reduce("sum", "V") + k @ S


@pytest.mark.parametrize(
    "dtype", ["f32", pytest.param("bf16", marks=[pytest.mark.core, pytest.mark.for_gpus])]
)
@pytest.mark.parametrize(
    "step",
    [
        normalized_values,
        normalized_output,
        normalized_query_and_output,
        normalized_skip,
        softmax_of_the_output,
    ],
)
def test_sums_along_the_values_leave_the_matrix_chunked(target, step, dtype):
    spec = spec_of(step)
    inputs = make_inputs(spec, dtype, lengths=[0, 530, 37] if dtype == "f32" else [70, 1])
    tensors = with_gradients(spec, inputs)
    check(spec, inputs, target, expect="chunked")
    check_gradients(spec, tensors, (), target, dtype, expect="chunked")
    if target == "cpu":
        check_by_differences(spec, tensors)


@pytest.mark.parametrize(
    ("dtype", "values", "tokens"),
    [
        pytest.param("bf16", 128, 83, marks=pytest.mark.core),
        ("bf16", 64, 16),
        ("f16", 100, 300),
        ("f32", 40, 150),
    ],
)
@pytest.mark.parametrize("step", [normalized_output, softmax_of_the_output])
def test_a_block_with_every_value_finishes_the_output(gpu, crowded, step, dtype, values, tokens):
    spec, (index, heads) = spec_of(step), crowded
    inputs = make_inputs(spec, dtype, B=1, T=tokens, H=heads - 1, K=64, V=values)
    plan = check(spec, inputs, gpu, index=index)
    notes = plan["steps"][0]["variants"][plan["variant"]]["notes"]
    assert "it also does the next step's work, which then has no launch" in notes


@pytest.mark.core
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_step_without_states_is_parallel_over_time(target, dtype):
    spec = (ROOT / "python" / "recurc" / "gated_norm.mlir").read_text()
    inputs = make_inputs(spec, dtype, lengths=[0, 300, 37], H=2, G=1, V=40)
    check(spec, inputs, target, expect="streaming")
    check_gradients(spec, with_gradients(spec, inputs), (), target, dtype, expect="streaming")
