"""What decides the benchmarks' times, and can be counted without a GPU."""

import json
import math
import re

import pytest
from library import ROOT, load_spec, make_config, query
from test_ptx import BENCHMARKS

#: The most of each, forward and then backward: megabytes that the kernels touch, instructions that
#: multiply matrices, and bytes spilled. The instructions are those of every variant, with their
#: careful paths. Lower a figure when a change earns it.
BUDGETS = {
    "causal_conv1d": ((353, 0, 0), (557, 0, 0)),
    "selective_scan": ((674, 0, 0), (2190, 0, 0)),
    "ssd": ((358, 52, 0), (2237, 92, 0)),
    "mamba3_siso": ((565, 32, 0), (4047, 124, 0)),
    "gated_delta_rule": ((820, 171, 0), (5269, 470, 0)),
    "kda": ((815, 92, 0), (4073, 328, 0)),
    "gdn2": ((542, 92, 0), (2622, 328, 0)),
    "gla": ((407, 74, 0), (1884, 92, 0)),
}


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
        if size == "#spans":
            return sizes["B"] * math.ceil(sizes["T"] / divisor)
        return math.ceil(sizes["B" if size[0] == "#" else size] / divisor) if size else divisor

    return temporary["elementBytes"] * math.prod(count(**x) for x in temporary["shape"])


def megabytes(recurc, folder, name, is_backward):
    """Each kernel counts every tensor that it takes once."""
    case = json.loads((ROOT / "specs" / f"{name}.json").read_text())["cases"][0]
    path = folder / "kernels.bundle"
    flags = *BENCHMARKS[name], "--backward", "--target=sm_90a", "--emit=bundle"
    recurc("compile", *flags, "-o", path)
    header = json.loads(path.read_bytes().split(b"\n")[1][64:])
    plan = json.loads(header["kernels"][is_backward]["plan"])
    sizes = tensor_bytes(case, name, is_backward)
    sizes |= {x["name"]: temporary_bytes(x, case["set"]) for x in plan["temporaries"]}
    taken = [
        {x["tensor"] for x in step["variants"][0]["kernel"]["arguments"]} - {"", "#saved"}
        for step in plan["steps"]
    ]
    return sum(sizes[x] for tensors in taken for x in tensors) / 1e6


@pytest.mark.parametrize("is_backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("name", BUDGETS)
def test_benchmarks_keep_to_their_budgets(recurc, assemble, tmp_path, name, is_backward):
    ptx, report = assemble("sm_90a", *BENCHMARKS[name], *["--backward"] * is_backward)
    assert "serialized" not in report, report
    costs = (
        megabytes(recurc, tmp_path, name, is_backward),
        len(re.findall(r"mma_async|mma\.sync", ptx)),
        sum(map(int, re.findall(r"(\d+) bytes spill stores", report))),
    )
    budget = BUDGETS[name][is_backward]
    assert all(cost <= most for cost, most in zip(costs, budget, strict=True)), costs
    assert costs[0] > 0.9 * budget[0], costs


def test_a_phase_takes_a_map_that_neither_spills_nor_serializes(assemble):
    """As in training, no gradient is given for the last key."""
    flags = *BENCHMARKS["mamba3_siso"], "--backward", "--without", "grad_final_state.k"
    ptx, report = assemble("sm_90a", *flags)
    assert "_map(" in ptx and "serialized" not in report, report
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
