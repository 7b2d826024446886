"""What can be known of the GPU kernels without a GPU."""

import json
import re

import pytest
from harness import check, make_inputs
from library import ROOT

DELTA = ["--dtype", "bf16", "--set", "K=128", "--set", "V=128"]


def benchmark_flags(name):
    case = json.loads((ROOT / "specs" / f"{name}.json").read_text())["cases"][0]
    flags = [name, "--dtype", case["dtype"], "--without", ",".join(case["without"])]
    for flag, key in (("--set", "set"), ("--drop", "drop")):
        for setting, value in case.get(key, {}).items():
            flags += [flag, f"{setting}={value if isinstance(value, str) else json.dumps(value)}"]
    return flags


BENCHMARKS = {
    path.stem: benchmark_flags(path.stem) for path in sorted(ROOT.glob("specs/*.json"))
} | {name: [f"examples/{name}.mlir", *DELTA] for name in ("gated_retention", "normalized_delta")}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmarks_neither_spill_nor_serialize(assemble, name):
    ptx, report = assemble("sm_90a", *BENCHMARKS[name])
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
    assert not re.search(r"C75\d\d|serialized", report), report
    if name in ("causal_conv1d", "selective_scan"):
        assert "ld.global" in ptx and "mma" not in ptx
        assert ("cp.async" in ptx) == (name == "selective_scan")
    else:
        assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_other_chips_use_warp_instructions(assemble, target):
    ptx, _ = assemble(target, "gdn2", *DELTA)
    assert "mma.sync" in ptx and "wgmma" not in ptx
    assert ("cp.async.bulk.tensor" if target == "sm_90" else "cp.async.cg") in ptx


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    "flags",
    [
        "gdn2 --set K=100 --set V=48 --lengths 5,3",
        "gdn2 --set K=256 --set V=512 --dtype f16",
        "gdn2 --set K=128 --set V=128 --form serial",
        "gdn2 --set K=64 --set V=64 --set Hk=4 --dtype bf16 --backward --chunk 16 --lengths 5,3",
        "selective_scan --set N=16 --set G=1 --backward",
        "causal_conv1d --set W=4 --dtype bf16 --backward",
        "mamba3_siso --set P=64 --set N=128 --set R=32",
        "examples/wy_by_hand.mlir --set K=64 --set V=64 --dtype bf16 --chunk 32",
        "causal_conv1d --set W=7 --set S=7 --set channels_first=true --lengths 5,3",
    ],
)
def test_other_shapes_assemble(assemble, target, flags):
    ptx, _ = assemble(target, *flags.split())
    assert f".target {target}" in ptx


@pytest.mark.parametrize("level", ["rec", "chunk", "tile", "gpu"])
@pytest.mark.parametrize("name", ["gdn2", "causal_conv1d"])
def test_each_level_compiles_when_fed_back(assemble, recurc, tmp_path, name, level):
    path = tmp_path / "level.mlir"
    recurc("compile", *BENCHMARKS[name], "--target", "sm_90a", "--emit", level, "-o", path)
    direct, _ = assemble("sm_90a", *BENCHMARKS[name])
    again, _ = assemble("sm_90a", path, "--dtype", "bf16")
    for instruction in ("wgmma.mma_async", "mma.sync", "ld.global", "st.global", "ex2"):
        assert again.count(instruction) == direct.count(instruction)


def summed_inputs(count):
    """gla, whose value is the sum of so many more inputs with tokens."""
    lines = ["%v0 = arith.addf %v, %v : f32"]
    for i in range(count):
        lines += [
            f'%x{i} = rec.input "x{i}" [B, T, H/G{i}, V]',
            f"%v{i + 1} = arith.addf %v{i}, %x{i} : f32",
        ]
    spec = (ROOT / "specs" / "gla.mlir").read_text().replace("%k, %v", f"%k, %v{count}")
    return spec.replace("  %width =", "\n".join([*lines, "  %width ="]))


@pytest.mark.core
def test_parameters_past_4096_bytes_run(gpu):
    spec = summed_inputs(40)
    check(spec, make_inputs(spec, "bf16", T=20, H=1, K=16, V=16), gpu, expect="chunked")


def test_parameters_past_4096_bytes_assemble_or_are_refused(assemble, recurc, tmp_path):
    path, flags = tmp_path / "many.mlir", ["--dtype=bf16", "--set=K=16", "--set=V=16"]
    path.write_text(summed_inputs(40))
    assert ".version 8.1" in assemble("sm_90a", path, *flags)[0]
    path.write_text(summed_inputs(900))
    refused = recurc("compile", path, *flags, "--target=sm_90a", "-o-", status=1)
    assert "join some tensors" in refused.stderr


def test_cubin(assemble, recurc, tmp_path):
    recurc("compile", "gla", *DELTA, "--target", "sm_80", "--emit", "cubin", "-o", tmp_path / "k")
    assert (tmp_path / "k").read_bytes().startswith(b"\x7fELF")


def test_scans_that_run_side_by_side_note_their_rare_branches(assemble):
    """The runtime makes pragmas of those comments, and the simulator runs the result."""
    ptx, _ = assemble("sm_90a", *BENCHMARKS["kda"], "--backward")
    kernels = {x[: x.index("(")]: x for x in ptx.split(".visible .entry ")[1:]}
    noted = {name for name, text in kernels.items() if '//pragma "frequency 1";' in text}
    assert noted == {"recurc_chunked_64", "recurc_2_chunked_64"}
    assert ".version 8.0" in ptx
