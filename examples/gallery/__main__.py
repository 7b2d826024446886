"""Lists the gallery's steps with the forms of their two passes on an H100. It needs no GPU."""

import argparse

from gallery import RECURRENCES

parser = argparse.ArgumentParser(prog="python -m gallery", description=__doc__)
parser.add_argument("names", nargs="*", metavar="STEP", help="by default, all")
names = parser.parse_args().names or list(RECURRENCES)
if unknown := [name for name in names if name not in RECURRENCES]:
    parser.error(f"there is no step '{unknown[0]}'; expected one of: {', '.join(RECURRENCES)}")

print(f"{'step':<28}{'forward':<16}backward")
for name in names:
    forward, backward = RECURRENCES[name].derived_forms()
    print(f"{name:<28}{forward:<16}{backward}", flush=True)
