"""The steps of examples/gallery: their values, their gradients, their forms and their page."""

import functools
import re
import subprocess
import sys

import gallery
import pytest
import recurc
import steps
import torch
from common import compare
from library import ROOT
from torch.utils._pytree import tree_map

#: More than one chunk, with a partial one at the end. Axes of up to 8 entries would be unrolled.
SIZES = {"B": 2, "T": 21, "H": 2, "K": 16, "V": 16}


def with_real_tensors(scan, step, is_complex):
    """`compare` takes real tensors, so each complex one has an axis for its two parts."""

    def run(*arguments):
        given = tree_map(lambda x, y: torch.view_as_complex(x) if y else x, arguments, is_complex)
        return tree_map(as_real, scan(step, *given))

    return run


def as_real(x):
    return torch.view_as_real(x) if x.is_complex() else x


@pytest.mark.parametrize("name", gallery.RECURRENCES)
@pytest.mark.filterwarnings("ignore::recurc.SerialWarning")
def test_values_and_gradients(name, device):
    step, make_inputs, _ = gallery.RECURRENCES[name]
    state, inputs = make_inputs(gallery.Draw(SIZES, "cpu", torch.float32))
    is_complex = tree_map(torch.is_complex, (state, *inputs))
    run, reference = (with_real_tensors(x, step, is_complex) for x in (recurc.scan, gallery.loop))
    compare(run, reference, tree_map(as_real, (state, *inputs)), device)


@pytest.mark.parametrize("name", gallery.RECURRENCES)
def test_forms(name):
    entry = gallery.RECURRENCES[name]
    assert entry.derived_forms() == (entry.form, entry.form)


def test_the_page_has_every_step():
    rows = re.findall(r"^\| `.*", steps.PAGE.read_text(), re.MULTILINE)
    wanted = [steps.row(name, {}, {}) for name in gallery.RECURRENCES]
    assert [x.split(" | ")[:3] for x in rows] == [x.split(" | ")[:3] for x in wanted]


def test_the_list():
    run = functools.partial(subprocess.run, cwd=ROOT / "examples", capture_output=True, text=True)
    listed = run([sys.executable, "-m", "gallery", "mingru"], check=True)
    assert listed.stdout.split()[-3:] == ["mingru", "streaming", "streaming"]


def test_the_timing_script(tmp_path):
    page = tmp_path / "gallery.md"
    assert steps.main(["--tiny", "--only", "mingru", "--jobs", "1", "--write", str(page)]) == 0
    text = page.read_text()
    assert text.startswith("# Gallery") and re.search(r"\| streaming \| \d\S* \| \d\S* \|\n$", text)
