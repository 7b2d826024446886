"""Lets these tests import the gallery, which is not installed with the package."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))
