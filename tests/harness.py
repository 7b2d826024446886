"""Random inputs, guarded memory, and comparison with the serial form in f64."""

import contextlib
import os

import numpy as np
import pytest
from library import (
    DTYPES,
    Device,
    RecurcError,
    describe,
    launch,
    load_spec,
    make_config,
    owner_of,
    query,
)

GUARD = 64
TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-11}


def seeds(quick, total, core=0):
    """The first `quick` seeds always run, and the first `core` of them on slow devices too."""
    marks = [pytest.mark.core] * core + [()] * (quick - core) + [pytest.mark.long] * (total - quick)
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]


def chosen_seeds(quick, total, core=0):
    """As `seeds`, unless RECURC_SEEDS=FIRST:END names others."""
    if chosen := os.environ.get("RECURC_SEEDS"):
        first, end = map(int, chosen.split(":"))
        return [pytest.param(x, marks=pytest.mark.core) for x in range(first, end)]
    return seeds(quick, total, core)


def draw(distribution, shape, random):
    normal = random.standard_normal(shape)
    if distribution == "unit":
        return normal / np.linalg.norm(normal, axis=-1, keepdims=True)
    if distribution == "log_decay":
        return -np.logaddexp(0, -normal) / 16
    bounds = {"gate": (0, 1), "negative": (-2, -0.01), "small": (0.001, 0.1)}
    return random.uniform(*bounds[distribution], shape) if distribution in bounds else normal


def make_inputs(
    spec, dtype="f32", *, lengths=None, without=(), drop=(), dtypes=(), seed=0, **values
):
    present = dict.fromkeys(without, False)
    if lengths is not None:
        values |= {"B": len(lengths), "T": sum(lengths)}
        present["cu_seqlens"] = True
    config = make_config(values, {"": dtype, **dict(dtypes)}, drop, present)
    random = np.random.default_rng(seed)
    inputs = {}
    for tensor in query("example", load_spec(spec), config):
        if tensor["name"] == "cu_seqlens":
            inputs["cu_seqlens"] = np.cumsum([0, *lengths]).astype(DTYPES[tensor["dtype"]])
        elif not tensor["output"]:
            drawn = draw(tensor["distribution"], tensor["shape"], random)
            inputs[tensor["name"]] = np.asarray(drawn).astype(DTYPES[tensor["dtype"]])
    return inputs


def guarded(shape, dtype, layout):
    """A view with NaN all around it, and between its rows where the layout has gaps."""
    shape = list(shape)
    stored = shape[::-1] if layout == "transposed" else shape.copy()
    if stored:
        stored[-1] += {"wide": 24 - stored[-1] % 8, "odd": 3, "even": 2}.get(layout, 0)
    memory = np.full(int(np.prod(stored)) + 3 * GUARD, np.nan, dtype)
    start = GUARD + -memory.ctypes.data % 16 // memory.itemsize + (layout == "shifted")
    view = memory[start : start + int(np.prod(stored))].reshape(stored)
    if layout == "reversed":
        return view[(slice(None, None, -1),) * len(shape)]
    return view.T if layout == "transposed" else view[..., : shape[-1]] if shape else view


def run(spec, inputs, target="cpu", *, layout="plain", options=(), plan=None, index=0, **settings):
    """Returns the outputs, after checking that nothing around them was written."""
    spec = load_spec(spec)
    config = make_config(options, target=target, **settings)
    arrays = dict(inputs)
    for name, array in inputs.items():
        if name != "cu_seqlens" and layout != "as_given":
            arrays[name] = guarded(array.shape, array.dtype, layout)
            arrays[name][...] = array
    outputs = {
        output["name"]: guarded(output["shape"], DTYPES[output["dtype"]], layout)
        for output in query("infer_outputs", spec, config, *describe(arrays, Device(0, 0)))
    }
    found = launch(spec, config, arrays | outputs, target, index)
    if plan is not None:
        plan.update(found)
    results = {name: output.copy() for name, output in outputs.items()}
    for name, output in outputs.items():
        output[...] = np.nan
        assert np.isnan(owner_of(output).astype(np.float32)).all(), f"wrote outside {name}"
    return results


def reference(spec, inputs, options=()):
    return run(spec, inputs, options=options, form="serial", f64=True)


def relative_error(got, want):
    difference = np.linalg.norm(got.astype(np.float64) - want.astype(np.float64))
    return 0.0 if difference == 0 else difference / np.linalg.norm(want.astype(np.float64))


def assert_close(got, want, tolerance):
    assert got
    errors = {name: relative_error(got[name], want[name]) for name in got}
    assert all(got[name].shape == want[name].shape for name in got)
    assert all(error <= tolerance for error in errors.values()), errors


def check(spec, inputs, target, *, expect=None, tolerance=None, options=(), **settings):
    """Compares with the reference, to the accuracy that the narrowest tensor is due."""
    plan = {}
    got = run(spec, inputs, target, options=options, plan=plan, **settings)
    assert expect is None or plan["form"] == expect, plan["remarks"]
    width = min(array.itemsize for array in (inputs | got).values())
    assert_close(got, reference(spec, inputs, options), tolerance or TOLERANCES[width])
    return plan


@contextlib.contextmanager
def skip_past_limit(may_be_past, refusal):
    """For a case that only some devices have room for: skips if it is refused in these words."""
    try:
        yield
    except RecurcError as error:
        if may_be_past and refusal in str(error):
            pytest.skip(f"past a limit of this device or target: {error}")
        raise
