"""Every level of IR prints, verifies and parses back."""

import random
import re
import subprocess

import pytest
from library import BUILD, ROOT
from test_ptx import BENCHMARKS

BUILT_INS = sorted(path.stem for path in ROOT.glob("specs/*.mlir"))
LEVELS = ["rec", "chunk", "plan", "tile", "gpu"]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("name", BUILT_INS)
def test_each_level_is_read_back_unchanged(recurc, tmp_path, name, direction):
    flags = [*BENCHMARKS[name], "--target=sm_90a"] + ["--backward"] * (direction == "backward")
    printed = {level: tmp_path / f"{level}.mlir" for level in LEVELS}
    for level, path in printed.items():
        recurc("compile", *flags, "--emit", level, "-o", path)

    def resume(level, until):
        flags = ["--target=sm_90a", "--dtype=bf16", "--emit", until, "-o-"]
        # A forward pass of one stage prints as a spec, whose groups of heads are the caller's.
        if "rec.func" in printed[level].read_text().partition("\n")[0]:
            flags += [f"--set={x}" for x in BENCHMARKS[name] if x.startswith(("G=", "Hq=", "Hk="))]
        return recurc("compile", printed[level], *flags).stdout

    for level, path in printed.items():
        assert resume(level, level) == path.read_text(), level
    # A plan holds every decision, so the same kernels come from it as from the spec.
    assert resume("plan", "tile") == printed["tile"].read_text()


@pytest.mark.parametrize("chip", ["cpu", "sm_80", "vulkan"])
def test_a_plan_compiles_on_its_own_target_only(recurc, tmp_path, chip):
    path = tmp_path / "plan.mlir"
    recurc(
        "compile", "gla", "--set=K=16", "--set=V=16", "--target", chip, "--emit=plan", "-o", path
    )
    recurc("compile", path, "--target", chip, "-o", tmp_path / "code")
    assert (tmp_path / "code").stat().st_size > 0
    refused = recurc("compile", path, "--target=sm_90a", "-o-", status=1)
    assert f"was lowered for {chip}" in refused.stderr


#: Each edit replaces one match of a pattern by one of the texts.
EDITS = [
    (r"(?<== )\d+", ["0", "1", "3", "16", "4096"]),
    (r"\w+ = \w+, |plan\.work = #plan\.work<[^>]*>|rec\.output .*", [""]),
    (r"\b[BTHKV]\b", list("BTHKV")),
    (r"(?<=work<)", ["reverse = true, ", "parallel = true, ", "replayed = 1, "]),
]


@pytest.mark.parametrize("chip", ["vulkan", "sm_90a"])
def test_an_edited_plan_compiles_or_is_refused(recurc, tmp_path, chip):
    flags = ["gdn2", "--set=K=16", "--set=V=16", "--backward", "--target", chip]
    plan = recurc("compile", *flags, "--emit=plan", "-o-").stdout
    draw, path = random.Random(0), tmp_path / "edited.mlir"
    for _ in range(100):
        pattern, texts = draw.choice(EDITS)
        start, end = draw.choice(list(re.finditer(pattern, plan))).span()
        path.write_text(plan[:start] + draw.choice(texts) + plan[end:])
        command = [BUILD / "bin/recurc", "compile", path, "--target", chip, "--emit=tile", "-o-"]
        result = subprocess.run(command, capture_output=True)
        is_refused = result.returncode == 1 and b"error" in result.stderr
        assert result.returncode == 0 or is_refused, plan[start - 80 : end + 80] + str(
            result.stderr
        )
