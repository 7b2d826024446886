"""Includes run one way between the folders of the C++ sources."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
#: Top folders that keep every source in a subfolder, with no cycle between the subfolders.
LAYERED = ["lowering", "runtime"]
SOURCE_SUFFIXES = {".c", ".cpp", ".h", ".hpp", ".td"}
INCLUDE = re.compile(r'^\s*#?\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def sources(top):
    found = [x.relative_to(ROOT) for x in (ROOT / top).rglob("*") if x.suffix in SOURCE_SUFFIXES]
    assert found, f"there are no sources in {top}"
    return sorted(found)


def includes(top):
    """Each (source, header) under `top` whose header is in this repository, as paths from ROOT."""
    for source in sources(top):
        for name in INCLUDE.findall((ROOT / source).read_text()):
            # The compiler searches beside the source, and then these two include directories.
            for folder in (source.parent, "", "runtime/include"):
                header = (ROOT / folder / name).resolve()
                if header.is_file() and header.is_relative_to(ROOT):
                    yield source, header.relative_to(ROOT)
                    break


def find_cycle(pairs):
    """Describes one cycle between folders, by an include for each of its edges, or returns None.

    An include joins the two folders at which its paths part, so that a/x/f.cpp including b/y/g.h
    makes a depend on b, whichever subfolders of those the way back takes.
    """
    graph = defaultdict(dict)
    for source, header in pairs:
        user, used = source.parent.parts, header.parent.parts
        if user == used:
            continue
        depth = 1
        while user[:depth] == used[:depth]:
            depth += 1
        graph[user[:depth]][used[:depth]] = f"{source} includes {header}"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        folders = error.args[1]
        return [graph[user][used] for used, user in zip(folders, folders[1:], strict=False)]
    return None


@pytest.mark.parametrize("top", LAYERED)
def test_no_source_lies_loose(top):
    assert [str(x) for x in sources(top) if x.parent == Path(top)] == []


@pytest.mark.parametrize("top", ["dialect", *LAYERED])
def test_folders_have_no_cycle(top):
    cycle = find_cycle(includes(top))
    assert cycle is None, "\n".join(cycle)


@pytest.mark.parametrize(
    ("top", "forbidden", "exception"),
    [
        ("dialect", "lowering", None),
        ("dialect", "runtime", None),
        ("lowering", "runtime", None),
        ("runtime", "lowering", "runtime/jit"),
    ],
)
def test_top_folders_keep_their_order(top, forbidden, exception):
    wrong = [
        f"{source} includes {header}"
        for source, header in includes(top)
        if header.is_relative_to(forbidden) and not (exception and source.is_relative_to(exception))
    ]
    assert wrong == []


def test_a_cycle_is_found_through_subfolders():
    forth = (Path("top/a/x/f.cpp"), Path("top/b/g.h"))
    back = (Path("top/b/g.cpp"), Path("top/a/y/h.h"))
    assert find_cycle([forth]) is None
    assert len(find_cycle([forth, back])) == 2
