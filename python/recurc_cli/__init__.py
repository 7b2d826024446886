"""Starts the `recurc` program. It stands apart from the package so as not to import PyTorch."""

import os
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent.parent / "recurc" / "bin" / "recurc"
    os.execv(program, [str(program), *sys.argv[1:]])
