"""The simulator does what an H100 does, and finds the faults that are planted in kernels."""

import hashlib
import json
import re

import pytest
from conftest import require
from harness import assert_close, make_inputs, reference, run
from library import ROOT, RecurcError
from probes import DriverError, box_store, paired_exchange, probes, run_probe, warpgroup_product

MEASURED = json.loads((ROOT / "tests" / "data" / "probes_h100.json").read_text())
PRODUCT = warpgroup_product(128, False, "bf16", 0)


@pytest.mark.core
@pytest.mark.parametrize("gpu", ["sm_90a"])
@pytest.mark.parametrize("name", probes())
def test_each_instruction_gives_the_bits_of_an_h100(gpu, name):
    require(gpu)
    assert run_probe(*probes()[name]) == MEASURED[name]


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("st.shared.b32 [%own], %a1; ld.shared.b32 %d0, [%row];", "race: shared byte"),
        (
            "ld.shared.b32 %d0, [%start+4096]; st.shared.b32 [%own], %a1;",
            "race: .* is read by warp 0",
        ),
        ("ld.shared.b32 %d0, [%own+256];", "overrun: shared byte 16512"),
        ("ld.global.b32 %d0, [%data+128];", "overrun: byte 16384 of an allocation"),
        ("ld.global.b32 %d0, [%data+2];", "misaligned"),
        ("ld.shared.b32 %d0, [%barrier]; mul.f32 %d0, %d0, %d1;", "unwritten: this value"),
        ("setp.lt.u32 %p, %thread, 5; @%p bar.warp.sync -1;", "deadlock:\n.* warp 0 wait"),
        (PRODUCT.replace("wgmma.fence", "// "), "no wgmma.fence"),
        (PRODUCT.replace("wgmma.wait_group", "// "), "used before its wait"),
        ("st.shared.b32 [%own], 0; bar.sync 0;" + PRODUCT, "no fence.proxy.async"),
        (PRODUCT.replace("wgmma.commit", "st.shared.b32 [%own], 0; wgmma.commit"), "still read it"),
        (paired_exchange(64), "race: shared byte"),
        ("bar.sync 1, 96;", "deadlock"),
        (box_store(8, 3, wait=""), "ends while a TMA store"),
        (box_store(8, 3, wait="st.shared.b32 [%start], 0;"), "still read it"),
        ("redux.sync.add.s32 %d0, %a0, -1;", "the simulator does not know `redux"),
    ],
    ids=lambda text: text[:24].strip(),
)
def test_each_kind_of_fault_is_reported(body, report):
    with pytest.raises(DriverError, match=report):
        run_probe(body, "bf16")


class Mutants:
    """Runs a built-in from its bundle, with a piece of the PTX replaced."""

    def __init__(self, recurc, folder, spec, target):
        self.spec, self.target, self.path = spec, target, folder / "kernel.bundle"
        flags = ["--dtype=bf16", "--set=K=64", "--set=V=64", "--without=a_log,dt_bias"]
        if target == "sm_80":
            # With more, the bundle has a second kernel for chips of 99 KB, which would not run.
            flags.append(f"--shared-memory={99 * 1024}")
        recurc("compile", spec, *flags, "--target", target, "--emit=bundle", "-o", self.path)
        self.header, rest = self.path.read_bytes().split(b"\n", 1)
        self.body = rest[64:]
        self.inputs = make_inputs(
            spec, "bf16", T=300, H=2, K=64, V=64, without=["a_log", "dt_bias"]
        )

    def places(self, pattern):
        return [match.span() for match in re.finditer(pattern, self.body)]

    def check(self, place=(0, 0), text=b""):
        body = self.body[: place[0]] + text.ljust(place[1] - place[0]) + self.body[place[1] :]
        self.path.write_bytes(
            self.header + b"\n" + hashlib.sha256(body).hexdigest().encode() + body
        )
        got = run(str(self.path), self.inputs, self.target)
        assert_close(got, reference(self.spec, self.inputs), 1e-2)


@pytest.mark.simulator
@pytest.mark.parametrize("chip", ["sm_80", "sm_90a"])
def test_each_removed_barrier_is_caught(recurc, tmp_path, chip):
    mutants = Mutants(recurc, tmp_path, "gated_delta_rule", chip)
    mutants.check()
    for pattern, report in [
        (rb"bar\.sync\s+0;", "race|not been initialized"),
        (rb"\{ \.reg \.pred done;[^}]*\}", "race|unwritten"),
        (rb"\smbarrier\.arrive[^;]*;", "deadlock"),
    ]:
        assert mutants.places(pattern)
        for place in mutants.places(pattern):
            # A repeated wait only gives a branch an effect; see ScanRole::pin.
            text = mutants.body[place[0] : place[1]]
            if b"try_wait" in text and text in mutants.body[: place[0]]:
                continue
            with pytest.raises(RecurcError, match=report):
                mutants.check(place)


@pytest.mark.simulator
def test_a_ring_slot_needs_a_fence_before_tma_overwrites_it(recurc, tmp_path):
    mutants = Mutants(recurc, tmp_path, "gated_delta_rule", "sm_90a")
    [place] = mutants.places(rb"(?s)fence\.proxy\.async[^;]*;(?=(?:(?!fence).)*expect_tx)")
    with pytest.raises(RecurcError, match="no fence.proxy.async follows the (read|write)"):
        mutants.check(place)


@pytest.mark.simulator
def test_a_wrong_swizzle_is_caught(recurc, tmp_path):
    mutants = Mutants(recurc, tmp_path, "gated_delta_rule", "sm_90a")
    # The upper half of a descriptor: rows of 128 bytes, in groups 1024 bytes apart.
    found = (int(mutants.body[start:end]) for start, end in mutants.places(rb"\b4611686\d{12}\b"))
    place, descriptor = mutants.places(rb"\b4611686\d{12}\b")[0], next(found)
    with pytest.raises((AssertionError, RecurcError), match="'out'|race|unwritten"):
        mutants.check(place, str(descriptor - (1 << 62)).encode())
