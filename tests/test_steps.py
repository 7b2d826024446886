"""Steps that are not built in: equal spellings, random recurrences, and every elementwise op."""

import math
import random

import numpy as np
import pytest
from harness import assert_close, check, make_inputs, run, seeds

INPUTS = """
  %q = rec.input "q" [B, T, H, K] random unit
  %k = rec.input "k" [B, T, H, K] random unit
  %v = rec.input "v" [B, T, H, V]
  %f = rec.input "f" [B, T, H] random gate
  %fk = rec.input "fk" [B, T, H, K] random gate
  %fv = rec.input "fv" [B, T, H, V] random gate
  %beta = rec.input "beta" [B, T, H] random gate
  %bias = rec.input "bias" [H, K] random small
  %state = rec.input "state" [B, H, K, V] as f32
"""


class Value:
    """Writes a spec's ops as Python evaluates an expression."""

    def __init__(self, lines, name):
        self.lines, self.name = lines, name

    def op(self, text):
        self.lines.append(f"%t{len(self.lines)} = {text}")
        return Value(self.lines, f"%t{len(self.lines) - 1}")

    def binary(self, name, other):
        other = other if isinstance(other, Value) else self.op(f"rec.constant {other:.3f}")
        return self.op(f"arith.{name} {self.name}, {other.name} : f32")

    def __add__(self, other):
        return self.binary("addf", other)

    def __sub__(self, other):
        return self.binary("subf", other)

    def __mul__(self, other):
        return self.binary("mulf", other)

    def __truediv__(self, other):
        return self.binary("divf", other)

    def __neg__(self):
        return self.op(f"arith.negf {self.name} : f32")

    def __matmul__(self, other):
        return self.op(f"rec.contract {self.name}, {other.name} over K")

    def reduce(self, kind, axis="K"):
        return self.op(f"rec.reduce {kind} {self.name} over {axis}")

    def math(self, name):
        return self.op(f"math.{name} {self.name} : f32")


def spec_of(step):
    lines = []
    names = ("S", "q", "k", "v", "f", "fk", "fv", "beta", "bias")
    state, out = step(**{name: Value(lines, f"%{name}") for name in names})
    body = "\n    ".join(lines)
    return f"""rec.func @step heads(H = 2) features(K = 24, V = 20) {{{INPUTS}
  %final, %out = rec.scan (%S : [K, V] = %state) {{
    {body}
    rec.yield {state.name}, {out.name}
  }}
  rec.output "out" [B, T, H, V] = %out like "v"
  rec.output "final_state" [B, H, K, V] = %final
}}"""


def reading(update):
    def step(q, **values):
        state = update(q=q, **values)
        return state, q @ state

    return step


SPELLINGS = [
    lambda S, k, v, f, beta, **_: f * S + k * (beta * (v - k @ (f * S))),
    lambda S, k, v, f, beta, **_: (v - (S * f) @ k) * beta * k + S * f,
    lambda S, k, v, f, beta, **_: f * S - (beta * k) * (f * (k @ S)) + (k * v) * beta,
    lambda S, k, v, f, beta, **_: f * (S - k * ((beta * k) @ S)) + k * (beta * v),
    lambda S, k, v, f, beta, **_: S * f + k * (-((f * S * k).reduce("sum") - v) * beta),
]


def test_equal_steps_have_one_chunked_form(recurc, tmp_path):
    forms = set()
    for spelling in SPELLINGS:
        (tmp_path / "step.mlir").write_text(spec_of(reading(spelling)))
        flags = ["--target=cpu", "--set=K=8", "--set=V=8", "--form=chunked", "--emit=chunk", "-o-"]
        forms.add(recurc("compile", tmp_path / "step.mlir", *flags).stdout)
    assert len(forms) == 1
    assert "chunk.inverse" in forms.pop()


def random_step(seed):
    pick = random.Random(seed).choice

    def step(S, q, k, v, f, fk, fv, beta, bias):
        decayed = pick(
            [
                lambda: S,
                lambda: S * 0.9,
                lambda: S * -0.7,
                lambda: f * S,
                lambda: fk * S,
                lambda: (f - 0.5) * (S * fk),
                lambda: S / (fk + 1.0),
                lambda: S * (-bias).math("exp"),
            ]
        )()
        key = pick([lambda: k, lambda: k / (k @ k).math("sqrt"), lambda: (k + bias) * beta * 0.8])()
        update = pick([lambda: v, lambda: v * fv, lambda: v.math("tanh") * beta, lambda: beta])()
        update = pick(
            [
                lambda: update,
                lambda: update - key @ decayed,
                lambda: (update - (key * fk) @ decayed) * beta,
            ]
        )()
        state = decayed + key * update
        state = pick([lambda: state, lambda: state + q * (fv * 0.3)])()
        out = pick(
            [
                lambda: q @ state,
                lambda: q @ decayed + v * fk.reduce("max"),
                lambda: (q @ state).math("tanh") * (k @ state),
                lambda: state.reduce("sum") * (bias @ bias),
            ]
        )()
        return state, out

    return step


@pytest.mark.parametrize("seed", seeds(quick=12, total=200))
def test_random_linear_steps(target, seed):
    spec = spec_of(random_step(seed))
    inputs = make_inputs(spec, ["f32", "bf16"][seed % 2], B=2, T=53, seed=seed)
    check(spec, inputs, target, expect="chunked")


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (reading(lambda S, k, v, **_: (S + k * v).math("tanh")), "not linear"),
        (reading(lambda S, k, v, fk, fv, **_: (-fk * fv).math("exp") * S + k * v), "both axes"),
        (reading(lambda S, k, v, fv, **_: S + k * (fv * (v - k @ S))), "weight that varies"),
        (lambda S, k, v, **_: (S + k * v, S.reduce("max")), "not linear"),
    ],
)
@pytest.mark.parametrize("sizes", [{}, {"K": 128, "V": 100}])
def test_other_steps_run_serially_with_a_remark(target, step, reason, sizes):
    spec = spec_of(step)
    plan = check(spec, make_inputs(spec, T=20, **sizes), target, expect="serial")
    assert reason in plan["remarks"][0]
    assert plan["remarks"][0].startswith("test.mlir:")


@pytest.mark.parametrize(
    "write",
    [
        lambda k, v, **_: k - v,
        lambda k, v, **_: (k - v) * (k - v),
        lambda k, v, fk, fv, **_: (k * fv - fk * v) * (k * fv - fk * v),
    ],
)
def test_a_write_is_not_multiplied_out_into_terms_that_cancel(target, write):
    """k and v are near 1,000 and 1 apart, so k² − 2kv + v² would keep one digit in f32."""
    spec = spec_of(reading(lambda S, f, **values: f * S + write(**values)))
    inputs = make_inputs(spec, T=53)
    for name in ("k", "v"):
        inputs[name] += 1000
    for name in ("fk", "fv"):
        inputs[name][...] = 1
    check(spec, inputs, target, tolerance=1e-5)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    "step",
    [
        lambda S, q, k, v, fk, **_: (fk * S + k * v, q @ S),
        lambda S, q, k, v, f, **_: (f * S + k * (v - k @ S), q @ S),
        lambda S, q, k, v, fv, **_: (fv * S + k * v, q @ S),
        reading(lambda S, k, v, f, fv, **_: fv * (f * S + k * v)),
    ],
)
def test_reads_before_the_decay_and_decays_of_rows(target, step, dtype):
    spec = spec_of(step)
    check(spec, make_inputs(spec, dtype, T=53), target, expect="chunked")


def test_several_states_and_heads_without_features(target):
    spec = """rec.func @swap heads(D = 70) features() {
      %x = rec.input "x" [B, T, D]
      %zero = rec.constant 0.0
      %a, %b, %y = rec.scan (%p : [] = %zero, %r : [] = %zero) {
        %sum = arith.addf %r, %x : f32
        rec.yield %sum, %p, %sum
      }
      rec.output "out" [B, T, D] = %y
      rec.output "older" [B, D] = %b
    }"""
    x = make_inputs(spec, B=2, T=10)["x"]
    want = x.reshape(2, 5, 2, 70).cumsum(1).reshape(x.shape)
    assert_close(run(spec, {"x": x}, target), {"out": want, "older": want[:, -2]}, 1e-6)


FUNCTIONS = {
    "math.exp": np.exp,
    "math.exp2": np.exp2,
    "math.expm1": np.expm1,
    "math.log": np.log,
    "math.log2": np.log2,
    "math.log1p": np.log1p,
    "math.tanh": np.tanh,
    "math.sqrt": np.sqrt,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.absf": np.abs,
    "math.sin": np.sin,
    "math.cos": np.cos,
    "math.erf": np.vectorize(math.erf),
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "rec.sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rec.silu": lambda x: x / (1 + np.exp(-x)),
    "rec.softplus": lambda x: np.logaddexp(0, x),
}


@pytest.mark.core
@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementwise_accuracy(target, name):
    spec = f"""rec.func @apply heads(D = 1) features() {{
      %x = rec.input "x" [B, T, D]
      %y = rec.scan () {{
        %r = {name} %x {": f32" if name.startswith("math") else ""}
        rec.yield %r
      }}
      rec.output "out" [B, T, D] = %y
    }}"""
    magnitudes = np.r_[np.geomspace(1e-12, 60, 400), 1e3, 1e6, 0]
    x = np.r_[magnitudes, -magnitudes[:-1]].astype(np.float32).reshape(1, -1, 1)
    with np.errstate(all="ignore"):
        want = FUNCTIONS[name](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run(spec, {"x": x}, target)["out"], want, rtol=2e-5, atol=1e-30)
