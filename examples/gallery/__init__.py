"""Published recurrences, each written as one token's step for one head.

    entry = gallery.RECURRENCES["gated_delta"]
    draw = gallery.Draw({"B": 4, "T": 64, "H": 2, "K": 16, "V": 16}, "cpu", torch.float32)
    state, inputs = entry.make_inputs(draw)
    final_state, out = recurc.scan(entry.step, state, *inputs)

`python -m gallery`, run in `examples`, lists them with the forms that the compiler gives them.
"""

from gallery import delta, diagonal, linear, nonlinear, state_space
from gallery.catalog import RECURRENCES, loop
from gallery.draw import Draw

__all__ = ["RECURRENCES", "Draw", "delta", "diagonal", "linear", "loop", "nonlinear", "state_space"]
