"""What decides the benchmarks' times, and can be counted without a GPU."""

import json
import math
import re

import pytest
from library import ROOT, load_spec, make_config, query
from test_ptx import BENCHMARKS

#: The most of each, forward and then backward: megabytes that the kernels touch, instructions that
#: multiply matrices, and bytes spilled. The instructions are those of every variant, with their
#: careful paths. A careful map runs only after a NaN, and is not counted.
#: Lower a figure when a change earns it.
BUDGETS = {
    "causal_conv1d": ((353, 0, 0), (557, 0, 0)),
    "selective_scan": ((674, 0, 0), (2190, 0, 0)),
    "ssd": ((358, 52, 0), (2237, 92, 0)),
    "mamba3_siso": ((464, 32, 0), (1953, 116, 0)),
    "gated_delta_rule": ((820, 171, 0), (5269, 480, 0)),
    "kda": ((815, 92, 0), (4078, 332, 0)),
    "gdn2": ((542, 92, 0), (2622, 364, 0)),
    "gla": ((407, 74, 0), (1884, 134, 0)),
}
#: What CUDA's driver reserves for each thread's stack. More would take device memory at a launch.
RESERVED_STACK_BYTES = 1024


def backward_flags(name):
    """As in training, no gradient is given for Mamba-3's last key."""
    absent = ["--without", "grad_final_state.k"] if name == "mamba3_siso" else []
    return *BENCHMARKS[name], "--backward", *absent


def tensor_bytes(case, name, is_backward):
    absent = [f"grad_{x}" if is_backward and x.startswith("final") else x for x in case["without"]]
    config = make_config(
        case["set"],
        {"": case["dtype"]},
        case.get("drop", ()),
        dict.fromkeys(absent, False),
        backward=is_backward,
    )
    return {
        x["name"]: math.prod(x["shape"]) * (4 if x["dtype"] == "f32" else 2)
        for x in query("example", load_spec(name), config)
    }


def temporary_bytes(temporary, sizes):
    def count(size, divisor):
        # At these sizes, a map's strips are whole groups of heads.
        if size.startswith("#parts of"):
            return 0
        if size == "#strips":
            return 1
        if size == "#spans":
            return sizes["B"] * math.ceil(sizes["T"] / divisor)
        return math.ceil(sizes["B" if size[0] == "#" else size] / divisor) if size else divisor

    return temporary["elementBytes"] * math.prod(count(**x) for x in temporary["shape"])


def megabytes(recurc, folder, name, is_backward):
    """Each kernel counts every tensor that it takes once."""
    case = json.loads((ROOT / "specs" / f"{name}.json").read_text())["cases"][0]
    path = folder / "kernels.bundle"
    flags = *backward_flags(name), "--target=sm_90a", "--emit=bundle"
    recurc("compile", *flags, "-o", path)
    header = json.loads(path.read_bytes().split(b"\n")[1][64:])
    plan = json.loads(header["kernels"][is_backward]["plan"])
    sizes = tensor_bytes(case, name, is_backward)
    sizes |= {x["name"]: temporary_bytes(x, case["set"]) for x in plan["temporaries"]}
    kernels = [step["variants"][0]["kernel"] for step in plan["steps"]]
    taken = [
        {x["tensor"] for x in kernel["arguments"]} - {"", "#saved"}
        for kernel in kernels
        if "careful" not in kernel["name"]
    ]
    return sum(sizes[x] for tensors in taken for x in tensors) / 1e6


@pytest.mark.parametrize("is_backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("name", BUDGETS)
def test_benchmarks_keep_to_their_budgets(recurc, assemble, tmp_path, name, is_backward):
    ptx, report = assemble("sm_90a", *(backward_flags(name) if is_backward else BENCHMARKS[name]))
    assert "serialized" not in report, report
    frames = re.findall(r"for (\w+)\n +(\d+) bytes stack frame, (\d+) bytes spill", report)
    assert max(int(stack) for _, stack, _ in frames) <= RESERVED_STACK_BYTES, frames
    costs = (
        megabytes(recurc, tmp_path, name, is_backward),
        len(re.findall(r"mma_async|mma\.sync", ptx)),
        sum(int(spilled) for kernel, _, spilled in frames if "careful" not in kernel),
    )
    budget = BUDGETS[name][is_backward]
    assert all(cost <= most for cost, most in zip(costs, budget, strict=True)), costs
    assert costs[0] > 0.9 * budget[0], costs


@pytest.mark.parametrize("name", ["gated_delta_rule", pytest.param("kda", marks=pytest.mark.long)])
def test_watching_f16_neither_serializes_nor_spills_much(assemble, name):
    flags = [x.replace("bf16", "f16") for x in backward_flags(name)]
    ptx, report = assemble("sm_90a", *flags)
    assert "max.NaN.f16x2" in ptx and "serialized" not in report, report
    frames = re.findall(r"for (\w+)\n.* (\d+) bytes spill stores", report)
    assert max(int(spilled) for kernel, spilled in frames if "careful" not in kernel) <= 64, frames
