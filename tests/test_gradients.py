"""The backward pass. Directional differences of the f64 forward form check the f64 backward one,
and that checks every backend."""

import numpy as np
import pytest
from harness import assert_close, make_inputs, reference, run, seeds, skip_past_limit
from library import RecurcError
from test_steps import FUNCTIONS, random_step, reading, spec_of

TOLERANCES = {"f32": 1e-3, "bf16": 2e-2, "f16": 2e-2}
DELTA = {"H": 4, "K": 24, "V": 40}
#: The spec, the form of its backward pass, its sizes and its options.
OPERATORS = {
    "conv": ("causal_conv1d", "streaming", {"D": 40}, {"activation": True}),
    "conv_first": (
        "causal_conv1d",
        "streaming",
        {"D": 7, "W": 3, "S": 3},
        {"channels_first": True},
    ),
    "conv_wide": ("causal_conv1d", "streaming", {"D": 3, "W": 18}, {"return_preactivation": True}),
    "mamba1": ("selective_scan", "serial", {"D": 64, "G": 2}, {"dt_softplus": True}),
    "mamba1_first": (
        "selective_scan",
        "serial",
        {"D": 12, "G": 2, "N": 5},
        {"channels_first": True},
    ),
    "ssd": ("ssd", "chunked", {"H": 4, "G": 2, "P": 24, "N": 40}, {"dt_softplus": True}),
    "mamba3": ("mamba3_siso", "chunked", {"H": 2, "G": 1, "P": 8, "N": 12, "R": 4}, {}),
    "gdn": ("gated_delta_rule", "chunked", DELTA | {"Hq": 2, "Hk": 2}, {}),
    "gdn_fused": (
        "gated_delta_rule",
        "chunked",
        DELTA,
        {"qk_l2norm": True, "gate_activation": True},
    ),
    "kda": ("kda", "chunked", DELTA, {"gate_activation": True, "lower_bound": -0.5}),
    "gdn2": ("gdn2", "chunked", DELTA | {"Hg": 1, "Hb": 2}, {}),
    "gla": ("gla", "chunked", DELTA, {}),
    "rwkv7": ("examples/rwkv7.mlir", "chunked", DELTA, {}),
    "retention": ("examples/gated_retention.mlir", "chunked", DELTA, {}),
    "wy_by_hand": ("examples/wy_by_hand.mlir", "chunked", DELTA, {}),
    "mimo": ("examples/mamba3_mimo.mlir", "chunked", {"H": 2, "M": 2, "P": 4, "N": 6, "R": 2}, {}),
    "delta_product": ("examples/delta_product.mlir", "chunked", DELTA, {}),
    "tanh": ("examples/tanh_memory.mlir", "serial", DELTA, {}),
}


def with_gradients(spec, inputs, options=()):
    """Adds a random gradient for each output."""
    random = np.random.default_rng(1)
    return inputs | {
        f"grad_{name}": random.standard_normal(output.shape).astype(output.dtype)
        for name, output in run(spec, inputs, options=options).items()
    }


def problem(name, dtype, **settings):
    spec, _, sizes, options = OPERATORS[name]
    usual = {} if "lengths" in settings else {"B": 2, "T": 550}
    inputs = make_inputs(spec, dtype, **(usual | sizes | options | settings))
    return spec, with_gradients(spec, inputs, options), options


def exact_gradients(spec, tensors, options=()):
    return run(spec, tensors, options=options, backward=True, form="serial", f64=True)


def check_gradients(spec, tensors, options, target, dtype, expect=None, slack=1, **settings):
    plan = {}
    got = run(spec, tensors, target, options=options, backward=True, plan=plan, **settings)
    assert expect in (None, plan["form"]), plan["remarks"]
    assert_close(got, exact_gradients(spec, tensors, options), slack * TOLERANCES[dtype])
    return plan


def check_by_differences(spec, tensors, options=(), **settings):
    tensors = {n: x if n == "cu_seqlens" else x.astype(np.float64) for n, x in tensors.items()}
    inputs = {name: x for name, x in tensors.items() if not name.startswith("grad_")}
    gradients = run(spec, tensors, options=options, backward=True, **settings)
    assert gradients.keys() == {f"grad_{name}" for name in inputs if name != "cu_seqlens"}

    def loss(name, change):
        outputs = reference(spec, inputs | {name: inputs[name] + change}, options)
        return sum(np.vdot(x, tensors[f"grad_{output}"]) for output, x in outputs.items())

    for name, gradient in gradients.items():
        step = 1e-7 * np.random.default_rng(2).standard_normal(gradient.shape)
        difference = (loss(name[5:], step) - loss(name[5:], -step)) / 2
        limit = 1e-11 * np.linalg.norm(gradient) + 1e-12
        assert abs(np.vdot(gradient, step) - difference) <= limit, name


@pytest.mark.parametrize("name", OPERATORS)
def test_directional_differences(name):
    for form in ("serial", "chunked") if OPERATORS[name][1] == "chunked" else ("serial",):
        check_by_differences(*problem(name, "f64"), form=form)


@pytest.mark.parametrize("name", ["conv", "mamba1", "ssd", "mamba3", "gdn2"])
def test_directional_differences_of_packed_sequences(name):
    check_by_differences(*problem(name, "f64", lengths=[0, 517, 1, 0, 37]))


@pytest.mark.parametrize("dtype", ["f32", pytest.param("bf16", marks=pytest.mark.for_gpus)])
@pytest.mark.parametrize("name", OPERATORS)
def test_operators(target, name, dtype):
    check_gradients(*problem(name, dtype), target, dtype, expect=OPERATORS[name][1])


@pytest.mark.parametrize(
    ("taps", "columns"),
    [
        pytest.param(7, 7, marks=pytest.mark.core),
        (2, 1),
        (128, 127),
        (131, 131),
        (256, 256),
        (512, 511),
    ],
)
def test_convolutions_of_any_width(target, taps, columns):
    """Filters and states may be longer than a sequence, and than a span of its tokens."""
    spec, tensors, options = problem("conv", "f32", D=3, W=taps, S=columns, lengths=[0, 300, 5])
    # A thread holds several values for each tap, and Vulkan's drivers limit what it may spill.
    with skip_past_limit(target.startswith("vulkan") and taps > 256, "hold too many values"):
        check_gradients(spec, tensors, options, target, "f32", expect="streaming")
    if target == "cpu":
        check_by_differences(spec, tensors, options)


@pytest.mark.parametrize("name", ["ssd", "mamba3", "gdn", "gdn2"])
def test_serial_form(target, name):
    check_gradients(*problem(name, "f32", T=70), target, "f32", form="serial", expect="serial")


@pytest.mark.parametrize("name", ["conv", "mamba1", "ssd", "mamba3", "gdn", "gdn2"])
def test_lengths(target, name):
    for tokens in (0, 1, 17, 512, 1025):
        check_gradients(*problem(name, "bf16", T=tokens), target, "bf16")
    for lengths in ([0, 0], [0, 517, 1, 0, 37, 600]):
        check_gradients(*problem(name, "bf16", lengths=lengths), target, "bf16")


@pytest.mark.parametrize("name", ["mamba1", "gdn2"])
@pytest.mark.parametrize("layout", ["odd", "transposed"])
def test_views_in_f16(target, name, layout):
    check_gradients(*problem(name, "f16", T=70), target, "f16", layout=layout)


@pytest.mark.parametrize(("keys", "values"), [(128, 128), (100, 200), (256, 16)])
@pytest.mark.parametrize("name", ["gdn", "gdn2"])
@pytest.mark.for_gpus
def test_sizes(target, name, keys, values):
    check_gradients(*problem(name, "bf16", B=1, K=keys, V=values), target, "bf16", expect="chunked")


@pytest.mark.parametrize("name", ["gdn", "gdn2"])
def test_any_decay(target, name):
    spec, tensors, options = problem(name, "bf16")
    usual = tensors["g"]
    token = np.arange(550).reshape(-1, *[1] * (usual.ndim - 2))
    for g in (0, -20, -1000 * (token % 2), np.where(token % 37 == 20, -np.inf, usual)):
        tensors["g"] = np.broadcast_to(g, usual.shape).astype(usual.dtype)
        check_gradients(spec, tensors, options, target, "bf16", expect="chunked")


@pytest.mark.parametrize("name", ["conv", "mamba1", "ssd", "gdn2"])
def test_the_same_bits_every_run(target, name):
    spec, tensors, options = problem(name, "bf16")
    first, *others = (run(spec, tensors, target, options=options, backward=True) for _ in range(5))
    for other in others:
        assert_close(other, first, 0)


@pytest.mark.parametrize("name", ["conv", "mamba1", "ssd", "mamba3", "gdn2"])
def test_pieces_equal_the_whole(target, name):
    spec, tensors, options = problem(name, "f32", T=45)
    whole = exact_gradients(spec, tensors, options)
    states = [name for name in tensors if name.startswith("state")]
    of_tokens = [name for name, x in tensors.items() if x.shape[:2] == (2, 45)]
    early, late = (
        tensors | {n: tensors[n][:, part] for n in of_tokens} for part in np.s_[:30, 30:]
    )

    inputs = {name: x for name, x in early.items() if not name.startswith("grad_")}
    middle = run(spec, inputs, target, options=options)
    late |= {name: middle[f"final_{name}"] for name in states}
    second = run(spec, late, target, options=options, backward=True)
    early |= {f"grad_final_{name}": second[f"grad_{name}"] for name in states}
    joined = run(spec, early, target, options=options, backward=True)
    for name in joined:
        if name[5:] in of_tokens:
            joined[name] = np.concatenate([joined[name], second[name]], 1)
        elif name[5:] not in states:
            joined[name] += second[name]
    assert_close(joined, whole, 1e-3)


@pytest.mark.parametrize("given", ["grad_out", "grad_final_state"])
@pytest.mark.parametrize("name", ["conv", "mamba1", "ssd", "gdn2"])
def test_one_given_gradient(target, name, given):
    spec, tensors, options = problem(name, "bf16", T=70)
    tensors = {n: x for n, x in tensors.items() if n == given or not n.startswith("grad_")}
    check_gradients(spec, tensors, options, target, "bf16")


def test_a_gradient_that_is_not_wanted_costs_nothing(target):
    spec, tensors, options = problem("gdn2", "bf16")
    unwanted = {f"grad_{name}": False for name in ("q", "k", "g", "b", "a_log", "dt_bias")}
    plan = check_gradients(spec, tensors, options, target, "bf16", present=unwanted)
    # On Vulkan, a scan has a kernel before it that prepares its chunks.
    assert len(plan["steps"]) == (2 if target.startswith("vulkan") else 1)
    assert target.startswith("vulkan") or plan["workspace"] == 0


@pytest.mark.parametrize("seed", seeds(quick=8, total=16))
def test_random_linear_steps(target, seed):
    spec = spec_of(random_step(seed))
    tensors = with_gradients(spec, make_inputs(spec, B=2, T=53, seed=seed))
    check_gradients(spec, tensors, (), target, "f32")
    if target == "cpu":
        check_by_differences(spec, tensors)


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"math.floor", "math.ceil"}))
def test_each_elementwise_rule(name):
    def update(S, k, fv, **_):
        x = fv + 0.1
        return S * 0.5 + k * x.op(f"{name} {x.name} {': f32' if 'math' in name else ''}")

    spec = spec_of(reading(update))
    check_by_differences(spec, with_gradients(spec, make_inputs(spec, "f64", T=5)), form="serial")


@pytest.mark.parametrize(
    "op",
    ["arith.divf", "arith.maximumf", "arith.minnumf", "math.powf", "math.copysign", "math.fma"],
)
def test_each_binary_rule(op):
    def update(S, k, v, fv, beta, **_):
        operands = [(fv + 0.1).name, v.name] + [beta.name] * (op == "math.fma")
        return S * 0.5 + k * v.op(f"{op} {', '.join(operands)} : f32")

    spec = spec_of(reading(update))
    check_by_differences(spec, with_gradients(spec, make_inputs(spec, "f64", T=5)), form="serial")


def test_a_power_of_zero_has_finite_gradients(target):
    spec = """rec.func @power heads(H = 4) features(K = 1) {
      %x = rec.input "x" [B, T, H]
      %y = rec.input "y" [B, T, H]
      %out = rec.scan () {
        %power = math.powf %x, %y : f32
        rec.yield %power
      }
      rec.output "out" [B, T, H] = %out
    }"""
    values = {"x": [0, 0, 0, 2], "y": [0, 1, 2, 3], "grad_out": [1, 1, 1, 1]}
    tensors = {name: np.array([[x]], np.float32) for name, x in values.items()}
    got = run(spec, tensors, target, backward=True)
    np.testing.assert_allclose(got["grad_x"].ravel(), [0, 1, 0, 12], atol=1e-5)
    np.testing.assert_allclose(got["grad_y"].ravel(), [0, 0, 0, 8 * np.log(2)], atol=1e-5)


def test_an_op_without_a_derivative_is_reported_at_its_line():
    spec = spec_of(reading(lambda S, k, v, **_: S + k * v.math("floor")))
    tensors = with_gradients(spec, make_inputs(spec, T=5))
    with pytest.raises(RecurcError, match="test.mlir:13:11: error: 'math.floor' has no derivative"):
        run(spec, tensors, backward=True)
    assert "grad_k" in run(spec, tensors, backward=True, present={"grad_v": False})


def test_misshapen_and_missing_gradients_are_refused_by_name():
    spec, tensors, _ = problem("gla", "f32", T=5)
    with pytest.raises(RecurcError, match="V is 39 in 'grad_out'"):
        run(spec, tensors | {"grad_out": tensors["grad_out"][..., 1:]}, backward=True)
    with pytest.raises(RecurcError, match="needs the gradient of an output, such as 'grad_out'"):
        run(spec, {n: x for n, x in tensors.items() if "grad" not in n}, backward=True)
