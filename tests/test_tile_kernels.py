"""Kernels in tile IR that name no layout, offset, barrier or fence. See docs/tiles.md."""

import dataclasses
import functools
import os
import re
import subprocess

import gated_delta_chunks
import numpy as np
import pytest
import tile_programs
from conftest import PTXAS, require
from harness import seeds
from library import DTYPES
from probes import DriverError
from tile_kernels import Gpu, compile_kernel, source_of

GRADIENT_KERNEL = "gated_delta_gradients"
#: Each has a short last chunk. With 3 blocks, every ring is used for several turns.
SMALL = {"batches": 2, "time": 150, "key_heads": 2, "group": 2, "values": 128}
CASES = {
    "mild_decay": SMALL | {"decay": (-0.05, 0)},
    "strong_decay": SMALL | {"decay": (-12, -4)},
    "aligned_keys": SMALL | {"decay": (0, 0), "key_mean": 2},
    "odd_counts": SMALL | {"decay": (-0.5, 0), "key_heads": 1, "group": 3, "values": 192},
    "one_step": SMALL | {"decay": (-0.5, 0), "time": 257, "group": 1, "values": 64},
}
LARGE = {"batches": 4, "time": 8192, "key_heads": 16, "group": 2, "values": 128}
MOST_MS = 1.1


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    return functools.cache(lambda name, target: compile_kernel(source_of(name), target, folder))


def relative_error(got, want):
    return np.linalg.norm(got.astype(float) - want) / np.linalg.norm(want)


def run_gradients(kernel, inputs, blocks):
    with Gpu() as device:
        arguments, outputs = gated_delta_chunks.upload(device, inputs)
        device.bind(kernel, blocks, arguments)()
        return {name: device.download(x) for name, x in outputs.items()}


def run_layers(kernel, rows, blocks):
    """Returns what the kernel gives, and what it should."""
    random = np.random.default_rng(0)
    shapes = (rows, 32), (32, 48), (48, 32), (32, 32)
    # Small integers make every sum exact.
    inputs = [random.integers(-3, 4, shape).astype(np.float16) for shape in shapes]
    x, a, b, c = (matrix.astype(float) for matrix in inputs)
    y = np.maximum(x @ a, 0) @ b + x @ c
    sums = np.stack([y[np.arange(rows) // 32 % blocks == i].sum(0) for i in range(blocks)])
    with Gpu() as device:
        outputs = [device.upload(np.full(x.shape, np.nan, np.float32)) for x in (y, sums)]
        device.bind(kernel, blocks, [*map(device.upload, inputs), *outputs, rows])()
        return [device.download(x) for x in outputs], [y, sums]


@pytest.mark.core
@pytest.mark.parametrize("gpu", ["sm_90a"])
@pytest.mark.parametrize("case", CASES)
def test_gradients_match_the_token_loop(compiled, gpu, case):
    inputs, wanted = gated_delta_chunks.make_case(**CASES[case])
    got = run_gradients(compiled(GRADIENT_KERNEL, require(gpu)), inputs, blocks=3)
    errors = {name: relative_error(got[name], wanted[name]) for name in wanted}
    print(case, *(f"{name} {error:.1e}" for name, error in errors.items()))
    assert all(error < 1e-2 for error in errors.values()), errors


@pytest.mark.hardware
@pytest.mark.parametrize("gpu", ["sm_90a"])
def test_gradients_repeat_their_bits_on_any_grid(compiled, gpu):
    kernel = compiled(GRADIENT_KERNEL, require(gpu))
    inputs = gated_delta_chunks.random_inputs(**LARGE)
    got = run_gradients(kernel, inputs, blocks=132)
    for name, again in run_gradients(kernel, inputs, blocks=101).items():
        assert np.isfinite(again).all() and again.tobytes() == got[name].tobytes(), name


@pytest.mark.hardware
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself")
@pytest.mark.parametrize("gpu", ["sm_90a"])
def test_gradients_are_fast(compiled, gpu):
    kernel = compiled(GRADIENT_KERNEL, require(gpu))
    with Gpu() as device:
        arguments, _ = gated_delta_chunks.upload(device, gated_delta_chunks.random_inputs(**LARGE))
        ms = device.median_ms(device.bind(kernel, device.processors(), arguments))
    print(f"{ms:.3f} ms")
    assert ms <= MOST_MS


@pytest.mark.core
@pytest.mark.parametrize("rows", [20, 500])
def test_two_layers_are_exact(compiled, gpu, rows):
    got, wanted = run_layers(compiled("two_layers", gpu), rows, blocks=2)
    for x, y in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize("gpu", ["sm_90a"])
@pytest.mark.parametrize("seed", seeds(16, 200, core=16))
def test_random_kernels_keep_their_program_order(tmp_path, gpu, seed):
    program, side, turns = tile_programs.Program(seed), tile_programs.SIDE, tile_programs.TURNS
    kernel = compile_kernel(program.text(), require(gpu), tmp_path, is_cramped=seed % 2 == 1)
    inputs = np.random.default_rng(0).integers(tile_programs.MODULUS, size=(turns**2, side, side))
    wanted = program.evaluate(inputs)
    with Gpu() as device:
        source = device.upload(inputs.astype(DTYPES["bf16"]))
        output = device.upload(np.zeros(wanted.shape, DTYPES["bf16"]))
        maps = [device.tensor_map(source, source.shape, (1, side, side))]
        maps += [
            device.tensor_map(output, output.shape, (1, 1, side // n, side)) for n in (1, 2, 4)
        ]
        # The simulator runs the warps of the second block in the opposite order.
        device.bind(kernel, 2, [source, *maps, turns])()
        np.testing.assert_array_equal(device.download(output).astype(float), wanted)


@pytest.mark.skipif(PTXAS is None, reason="needs ptxas")
@pytest.mark.parametrize("name", [GRADIENT_KERNEL, "two_layers"])
def test_kernels_neither_spill_nor_serialize(compiled, tmp_path, name):
    path = tmp_path / "kernel.ptx"
    path.write_text(compiled(name, "sm_90a").ptx)
    command = [PTXAS, "-v", "-arch=sm_90a", path, "-o", tmp_path / "kernel.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
    assert not re.search(r"C75\d\d|serialized", report), report


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("pattern", "report"),
    [
        (r"bar\.sync\s+\d+, 256;", "race"),
        (r"bar\.sync\s+\d+, 128;", "race"),
        (r"cp\.async\.bulk\.wait_group[^;]*;", "TMA store may still read"),
        (r"fence\.proxy\.async[^;]*;", "no fence.proxy.async"),
        (r"wgmma\.wait_group[^;]*;", "before its wait"),
    ],
    ids=["between_roles", "within_roles", "drains", "proxy_fences", "waits"],
)
def test_the_gradients_race_without_what_the_passes_insert(compiled, pattern, report):
    kernel = compiled(GRADIENT_KERNEL, "sm_90a")
    text, count = re.subn(pattern, "", kernel.ptx)
    assert count > 0
    inputs = gated_delta_chunks.random_inputs(**SMALL)
    with pytest.raises(DriverError, match=report):
        run_gradients(dataclasses.replace(kernel, ptx=text), inputs, blocks=3)
