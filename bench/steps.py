"""Times every step of the gallery on a GPU, and prints the tables of docs/gallery.md.

As gates.py does, it first compiles the steps in parallel processes, and then times one at a time.
The exit code is 1 if a step raises an error.
"""

import argparse
import contextlib
import itertools
import os
import sys
from pathlib import Path

from gates import MOST_JOBS, Entry, Result, compile_all, device_name, run_case
from workers import Worker
from workloads import gallery

PAGE = Path(__file__).parents[1] / "docs" / "gallery.md"
#: Everything on the page after this line is written by this script.
MARKER = "<!-- bench/steps.py writes the rest of this page. -->\n"
#: One step of this one takes 16 tokens, so it gets as many tokens as the others with fewer steps.
OWN_SIZES = {"ttt_linear_minibatch": {"T": 256}}


def row(name: str, forms: Result, times: Result) -> str:
    paper, equations = gallery.RECURRENCES[name].description()
    forward, backward = forms.get("forms", ("error", "error"))
    form = forward if forward == backward else f"{forward}; backward {backward}"
    figures = [f"{times[x]:.3g}" if x in times else "–" for x in ("forward_ms", "training_ms")]
    cells = [f"`{name}`", paper.removesuffix("."), "<br>".join(equations), form, *figures]
    return f"| {' | '.join(cells)} |"


def tables(forms: dict[str, Result], times: dict[str, Result], device: str | None) -> str:
    """A table for each module of the gallery, under the first line of that module's docstring."""
    lines = ["", f"The times were measured on this device: {device}." if device else "Not timed."]
    for module, names in itertools.groupby(forms, lambda x: gallery.RECURRENCES[x].step.__module__):
        title, _, summary = (sys.modules[module].__doc__ or "").partition(": ")
        lines += ["", f"## {title}", "", summary[0].upper() + summary[1:], ""]
        lines.append("| Step | Paper | Equations | Form | Forward, ms | Training, ms |")
        lines.append("|---|---|---|---|--:|--:|")
        lines += [row(name, forms[name], times.get(name, {})) for name in names]
    return "\n".join(lines) + "\n"


def time_all(names: list[str], given: argparse.Namespace, worker: Worker) -> dict[str, Result]:
    entries = [Entry(x, "", "steps", {"step": x, "sizes": OWN_SIZES.get(x)}, {}) for x in names]
    compiled = compile_all(entries, given)
    # A step that has raised gets a second try: memory may have run out beside the other processes.
    return {
        x.name: compiled[x.name] if "lost" in compiled[x.name] else run_case(worker, x, given, True)
        for x in entries
    }


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=gallery.RECURRENCES, metavar="STEP", help="by default, all")
    add("--write", nargs="?", type=Path, const=PAGE, metavar="FILE", help="update the page")
    add("--untimed", action="store_true", help="give only the forms, which needs no GPU")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, MOST_JOBS), help="compiling processes")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for one step")
    add("--tiny", action="store_true", help="check that the steps run, at tiny sizes on the CPU")
    parser.set_defaults(g0=False)
    given = parser.parse_args(argv)
    if given.jobs < 1 or given.timeout <= 0:
        parser.error("--jobs and --timeout must be positive")
    if given.write == PAGE and (given.only or given.tiny):
        parser.error("the page needs every step at full size; leave out --only and --tiny")
    if given.write and not given.write.parent.is_dir():
        parser.error(f"cannot write {given.write}, since its folder does not exist")
    return given


def main(argv: list[str] | None = None) -> int:
    given = parse_arguments(argv)
    names = [x for x in gallery.RECURRENCES if not given.only or x in given.only]
    device, times = None, {}
    if not given.untimed:
        with contextlib.ExitStack() as cleanup:
            worker = Worker(given.timeout)
            cleanup.callback(worker.stop)
            device = device_name(worker, given)
            if device is None:
                print("error: there is no CUDA GPU; --untimed gives the forms", file=sys.stderr)
                return 2
            times = time_all(names, given, worker)
    # Deriving a form runs nothing, and "tiny" keeps those processes off the GPU.
    off_gpu = argparse.Namespace(**vars(given) | {"tiny": True})
    forms = compile_all([Entry(x, "", "forms", {"step": x}, {}) for x in names], off_gpu)

    text = tables(forms, times, device)
    print(text)
    if given.write:
        given.write.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + text)
    failures = [(x, y["failure"]) for x, y in (*forms.items(), *times.items()) if "failure" in y]
    for name, failure in failures:
        print(f"error: {name}: {failure}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
