"""Draws what compare.py prints: python bench/compare.py | python bench/chart.py speed.svg"""

import argparse
import json
import sys

from matplotlib import pyplot, rcParams

PASSES = {"forward_ms": "Forward", "training_ms": "Forward and backward"}
SIDES = {"recurc": "#0b6bcb", "fastest peer timed": "#b0b7bf"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    path = parser.parse_args().out
    lines = [x for x in map(json.loads, sys.stdin) if "decode" not in x["case"]]
    cases = list(dict.fromkeys(x["case"] for x in lines))
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "recurc", "font.size": 9})
    inches = (9, 0.8 + 0.36 * len(cases))
    figure, panels = pyplot.subplots(1, 2, figsize=inches, sharey=True, layout="constrained")
    for panel, (key, title) in zip(panels, PASSES.items(), strict=True):
        for index, (side, color) in enumerate(SIDES.items()):
            own = [x for x in lines if key in x and (x["package"] == "recurc") == (index == 0)]
            best = {x["case"]: x[key] for x in sorted(own, key=lambda x: -x[key])}
            places = [cases.index(case) + 0.4 * index - 0.2 for case in best]
            bars = panel.barh(places, list(best.values()), 0.4, color=color, label=side)
            panel.bar_label(bars, fmt="%.3g", padding=2)
        panel.set(title=title, xlabel="ms; shorter is faster")
        panel.margins(x=0.1, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(cases)), cases)
    panels[0].invert_yaxis()
    panels[0].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
