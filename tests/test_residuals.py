"""What a forward pass keeps for its backward pass, through the C API."""

import numpy as np
import pytest
from harness import assert_close, make_inputs, run
from kinds import KINDS, Kind
from library import RecurcError, launch, load_spec, make_config
from test_gradients import problem, with_gradients

RESIDUALS = "#residuals"


class Passes:
    """Both passes of one problem, on arrays of their own."""

    def __init__(self, name, target, segments=3):
        self.target, self.segments = target, segments
        if name in KINDS:
            self.spec, self.options = Kind(name, 2).spec(), ()
            inputs = make_inputs(self.spec, "bf16", lengths=[200, 0, 70])
            self.tensors = with_gradients(self.spec, inputs)
        else:
            self.spec, self.tensors, self.options = problem(name, "bf16", lengths=[200, 0, 70])
        # With this gradient, Mamba-3 would take four scans, which keep no angles.
        self.tensors.pop("grad_final_state.k", None)
        self.inputs = {n: x for n, x in self.tensors.items() if not n.startswith("grad_")}

    def plain(self, backward):
        """The results of a pass without residuals, and how many it could take."""
        plan = {}
        given = self.tensors if backward else self.inputs
        settings = {"options": self.options, "segments": self.segments, "backward": backward}
        return run(self.spec, given, self.target, plan=plan, **settings), plan["residuals"]

    def with_residuals(self, residuals, like, backward):
        results = {name: np.zeros_like(x) for name, x in like.items()}
        config = make_config(
            self.options, target=self.target, segments=self.segments, backward=backward
        )
        arrays = (self.tensors if backward else self.inputs) | results | {RESIDUALS: residuals}
        launch(load_spec(self.spec), config, arrays, self.target)
        return results


@pytest.mark.parametrize("name", [pytest.param("gdn", marks=pytest.mark.core), "gla", "ssd"])
def test_the_summaries_of_segments_change_no_bit(target, name):
    check_residuals(Passes(name, target))


@pytest.mark.core
@pytest.mark.parametrize("target", ["cpu", "sm_90a"], indirect=True)
def test_the_angles_of_a_phase_change_no_bit(target):
    check_residuals(Passes("mamba3", target, segments=1))


@pytest.mark.core
@pytest.mark.parametrize("name", ["normalizer", "feature_map"])
def test_a_normalizer_changes_no_bit(target, name):
    check_residuals(Passes(name, target, segments=1))


def test_a_pass_without_every_output_keeps_no_numbers():
    """The other pass might have other outputs, and as many numbers with another meaning."""
    passes = Passes("normalizer", "cpu", segments=1)
    del passes.tensors["grad_out"]
    assert passes.plain(False)[1] > 0 == passes.plain(True)[1]


def check_residuals(passes):
    (outputs, count), (gradients, backward_count) = passes.plain(False), passes.plain(True)
    assert count == backward_count > 0
    residuals = np.full(count, np.nan, np.float32)
    assert_close(passes.with_residuals(residuals, outputs, False), outputs, 0)
    kept = residuals.copy()
    assert_close(passes.with_residuals(residuals, gradients, True), gradients, 0)
    assert np.array_equal(residuals, kept, equal_nan=True)
    # The backward pass reads them, and does not find them again.
    spoiled = passes.with_residuals(np.zeros_like(residuals), gradients, True)
    assert not all(np.array_equal(spoiled[name], x) for name, x in gradients.items())


@pytest.mark.parametrize("extra, dtype", [(1, np.float32), (-1, np.float32), (0, np.float16)])
def test_residuals_of_another_size_or_type_are_refused(extra, dtype):
    passes = Passes("gdn", "cpu")
    outputs, count = passes.plain(False)
    with pytest.raises(RecurcError, match=RESIDUALS):
        passes.with_residuals(np.zeros(count + extra, dtype), outputs, False)
