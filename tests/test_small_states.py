"""Serial kernels for strips of small states: transposed buffers, waypoints and swapped pairs."""

import pytest
from harness import assert_close, check, make_inputs, run
from test_gradients import check_gradients, exact_gradients, with_gradients

SPEC = """
rec.func @small heads(D = 64) features(N = 16) {{
  %x = rec.input "x" [B, T, D]
  %g = rec.input "g" [B, T, D] random log_decay
  %b = rec.input "b" [B, T, D/G, N]
  %c = rec.input "c" [B, T, D/G, N]
  %a = rec.input "a" [D, N] as f32 random gate
  %w = rec.input "w" [N] as f32 random gate
  %state = rec.input "state" [B, D, N] as f32
  %final, %y = rec.scan (%s : [N] = %state) {{
    %rate = arith.mulf %g, %a : f32
    %decay = math.exp %rate : f32
    %kept = arith.mulf %decay, %s : f32
    %write = arith.mulf %x, %b : f32
    %sum = arith.addf %kept, %write : f32
    {step}
    rec.yield %next, %read
  }}
  rec.output "out" [B, T, D] = %y like "x"
  rec.output "final_state" [B, D, N] = %final
}}
"""
#: The ends of some steps. The first three run on swapped pairs, and the others must not.
STEPS = {
    "parameter_without_heads": """
        %next = arith.mulf %sum, %w : f32
        %read = rec.contract %next, %c over N""",
    "nonlinear": """
        %next = math.tanh %sum : f32
        %read = rec.contract %next, %c over N""",
    "index": """
        %n = rec.index N
        %slope = math.cos %n : f32
        %next = arith.mulf %sum, %slope : f32
        %read = rec.contract %next, %c over N""",
    "sum_in_step": """
        %read = rec.contract %sum, %c over N
        %small = rec.constant 0.01
        %leak = arith.mulf %read, %small : f32
        %next = arith.subf %sum, %leak : f32""",
    "partner": """
        %next = rec.partner %sum along N
        %read = rec.contract %next, %c over N""",
}
#: No whole group, only whole groups, and both.
LENGTHS = [13, 0, 64, 55]


def check_both_passes(spec, inputs, options, target, dtype):
    check(spec, inputs, target, options=options, expect="serial")
    check_gradients(spec, with_gradients(spec, inputs, options), options, target, dtype, "serial")


@pytest.mark.core
@pytest.mark.parametrize("channels_first", [False, True])
def test_whole_and_short_groups(gpu, channels_first):
    options = {"channels_first": channels_first, "dt_softplus": True}
    for dtype, size in (("f32", {"lengths": LENGTHS}), ("bf16", {"B": 2, "T": 72})):
        inputs = make_inputs("selective_scan", dtype, D=64, G=1, N=16, **size, **options)
        check_both_passes("selective_scan", inputs, options, gpu, dtype)


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(
    ("channels", "groups", "entries"),
    [
        (32, 1, 1),
        (32, 1, 2),
        (32, 1, 4),
        (64, 2, 8),
        (32, 1, 14),
        (32, 2, 16),
        (8, 2, 16),
        (6, 3, 3),
    ],
)
def test_other_sizes(gpu, channels_first, channels, groups, entries):
    options = {"channels_first": channels_first, "dt_softplus": True}
    sizes = {"B": 1, "T": 56, "D": channels, "G": groups, "N": entries}
    inputs = make_inputs("selective_scan", **sizes, **options)
    check_both_passes("selective_scan", inputs, options, gpu, "f32")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.core] * (x in ("index", "partner"))) for x in STEPS]
)
def test_other_steps(gpu, name):
    spec = SPEC.format(step=STEPS[name])
    check_both_passes(spec, make_inputs(spec, B=1, T=39, D=32, G=1), {}, gpu, "f32")


@pytest.mark.parametrize("heads", [32, 45])
def test_states_without_features(gpu, heads):
    """Nothing is grouped, so the last strip may be partly filled."""
    spec = """
    rec.func @scalars heads(D = 64) features() {
      %x = rec.input "x" [B, T, D]
      %g = rec.input "g" [B, T, D] random log_decay
      %shared = rec.input "shared" [B, T]
      %zero = rec.constant 0.0
      %final_s, %final_r, %y = rec.scan (%s : [] = %zero, %r : [] = %zero) {
        %decay = math.exp %g : f32
        %kept = arith.mulf %decay, %s : f32
        %next = arith.addf %kept, %x : f32
        %scaled = arith.mulf %shared, %r : f32
        %sum = arith.addf %scaled, %next : f32
        %squashed = math.tanh %sum : f32
        rec.yield %next, %squashed, %squashed
      }
      rec.output "out" [B, T, D] = %y like "x"
    }
    """
    check_both_passes(spec, make_inputs(spec, lengths=LENGTHS, D=heads), {}, gpu, "f32")


def test_segments(gpu):
    inputs = make_inputs("selective_scan", B=1, T=1100, D=32, G=1, N=16)
    check("selective_scan", inputs, gpu, segments=3)
    check_gradients(
        "selective_scan", with_gradients("selective_scan", inputs), {}, gpu, "f32", segments=3
    )


def test_gradients_in_f16_have_its_precision(target):
    """Neither the saved states nor the strips' partial sums pass through bf16."""
    inputs = make_inputs("selective_scan", "f16", B=1, T=70, D=128, G=1, N=16)
    tensors = with_gradients("selective_scan", inputs)
    got = run("selective_scan", tensors, target, backward=True)
    assert_close(got, exact_gradients("selective_scan", tensors), 4e-4)


def test_a_nonlinear_step_is_replayed_from_exact_states(target):
    spec = SPEC.format(step=STEPS["nonlinear"])
    tensors = with_gradients(spec, make_inputs(spec, "bf16", B=1, T=70, D=32, G=1))
    got = run(spec, tensors, target, backward=True)
    assert_close({"grad_a": got["grad_a"]}, exact_gradients(spec, tensors), 1e-4)
