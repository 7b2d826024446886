"""Reduces a call's arguments to a key, under which the work of checking them can be cached.

`fingerprint(args, kwargs, has_gradients)` returns None unless every argument is *plain*: a number,
a string, None, a tensor whose memory can be read as it is, or a tuple of those. Otherwise it
returns three things:

- The key, as bytes. It covers the shape, strides, dtype, device and alignment of each tensor, and
  the value of everything else. With `has_gradients`, it also covers which tensors require one.
- The tensors, in order.
- Whether the call is differentiated: `has_gradients` is set, and some tensor requires a gradient.

It is written in C++, in `python/Fingerprinter.h`, since reading these facts from Python takes
longer than a kernel launch.
"""

import torch
from torch import Tensor

from recurc import _native

fingerprint = _native.Fingerprinter(Tensor.__dlpack_c_exchange_api__, Tensor, torch.nn.Parameter)
