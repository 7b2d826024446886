"""The short causal convolution, followed by silu, that comes before a layer's recurrence.

Its parameters live in an ordinary `nn.Conv1d`, but normally that module is not called: one recurc
kernel reads its weights. If the module has an adapter or a hook, it does have to be called. Its
input is then the earlier tokens from the state, followed by the new ones.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from recurc.nn.common import Factory, Placement, can_fuse


def depthwise(channels: int, taps: int, bias: bool, factory: Factory) -> nn.Conv1d:
    """A depthwise convolution, padded so that output t reads the inputs t - taps + 1 to t."""
    return nn.Conv1d(
        channels, channels, taps, groups=channels, padding=taps - 1, bias=bias, **factory
    )


def taps_of(conv: nn.Module) -> int:
    """The kernel size of the convolution, which may be wrapped in an adapter."""
    for module in conv.modules():
        if size := getattr(module, "kernel_size", None):
            return size[0]
    raise TypeError(f"{type(conv).__name__} has no kernel_size; expected it to wrap an nn.Conv1d")


def convolve(
    ops: Any, conv: nn.Conv1d, x: Tensor, state: Tensor | None, placement: Placement
) -> tuple[Tensor, Tensor]:
    """Returns silu(conv(x)) and the final state.

    x and the output are [B, T, D]. The state is [B, D, taps - 1].
    """
    if can_fuse(conv, nn.Conv1d):
        return ops.causal_conv1d(
            x, conv.weight[:, 0], conv.bias, state, activation=True, **placement
        )
    taps = taps_of(conv)
    if any(given is not None for given in placement.values()):
        windows, final_state = _windows(ops, taps, x, state, placement)
        y = _call(conv, windows.flatten(0, 1), 1).reshape(x.shape)
    else:
        if state is None:
            state = x.new_zeros(x.shape[0], x.shape[2], taps - 1)
        inputs = torch.cat([state.to(x.dtype), x.mT], -1)
        final_state = inputs[..., x.shape[1] :].contiguous()
        y = _call(conv, inputs, x.shape[1]).mT
    return silu(y).contiguous(), final_state


def _call(conv: nn.Conv1d, inputs: Tensor, count: int) -> Tensor:
    """Calls the module on [N, D, length] inputs, and returns the last `count` tokens' outputs."""
    length, outputs = inputs.shape[-1], conv(inputs)
    if outputs.shape[-1] < length:
        raise ValueError(
            f"the convolution turned {length} tokens into {outputs.shape[-1]}; "
            "give it padding=kernel_size - 1"
        )
    return outputs[..., length - count : length]


def _windows(
    ops: Any, taps: int, x: Tensor, state: Tensor | None, placement: Placement
) -> tuple[Tensor, Tensor]:
    """Gathers each token's window of inputs, as [B, T, D, taps]. Also returns the final state.

    With packed sequences, a pool or context parallelism, only recurc's convolution knows which
    inputs come before a token. So it is called once for each tap, with a one-hot weight that makes
    it return that tap's inputs.
    """
    one_hot = torch.eye(taps, dtype=x.dtype, device=x.device)
    columns = []
    for tap in range(taps):
        # A call with `slots` updates the pool in place, so all calls but the last get a copy.
        needs_copy = placement.get("slots") is not None and tap < taps - 1
        start = state.clone() if needs_copy and state is not None else state
        weight = one_hot[tap].repeat(x.shape[2], 1)
        column, final_state = ops.causal_conv1d(x, weight, None, start, **placement)
        columns.append(column)
    return torch.stack(columns, -1), final_state
