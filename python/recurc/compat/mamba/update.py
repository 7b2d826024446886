"""The drop-in for the decode function that Mamba-1 and Mamba-2 share in `mamba_ssm`."""

import math

import torch
from torch import Tensor

from recurc import ops
from recurc.compat.fallback import drop_in
from recurc.shortcut import with_shortcuts
from recurc.slots import Slots


@with_shortcuts
@drop_in
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Decodes one token, and updates the state, [B, D, N] or [B, H, P, N], in place.

    With `state_batch_indices` the state is a pool of state slots, and a negative index marks
    padding. This is not differentiable.
    """
    if torch.is_grad_enabled():
        with torch.no_grad():
            return selective_state_update(
                state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices
            )
    slots, batch = Slots(state_batch_indices), x.shape[0]
    # B and C become [B, T = 1, G, N].
    B, C = (y.unsqueeze(1) if y.ndim == 3 else y[:, None, None] for y in (B, C))
    # Mamba-2 has one A, dt and dt_bias for each head, and passes them expanded over the head's
    # channels. So strides of zero identify it, and it can use `ops.ssd`.
    if (
        (state.ndim, x.ndim, dt.ndim) == (4, 3, 3)
        and A.stride()[1:] == (0, 0)
        and dt.stride(2) == 0
        and (dt_bias is None or dt_bias.stride()[1:] == (0,))
    ):
        out, _ = ops.ssd(
            x.unsqueeze(1),
            dt[:, None, :, 0],
            A[:, 0, 0],
            B,
            C,
            D,
            None if z is None else z.unsqueeze(1),
            None if dt_bias is None else dt_bias[:, 0],
            state,
            dt_softplus=dt_softplus,
            dt_limit=(-math.inf, math.inf),
            slots=slots,
        )
        return out.squeeze(1)

    # Otherwise run it as Mamba-1, with any heads flattened into the channel axis.
    shape = (batch, *state.shape[1:-1])
    if state.ndim == 4:
        _, heads, width, _ = state.shape
        if 1 not in (heads, width) and state.stride(1) != width * state.stride(2):
            raise NotImplementedError(
                "recurc needs a state whose heads and channels flatten without a copy, "
                "unless 'A', 'dt' and 'dt_bias' are expanded along each head"
            )
        state = state.flatten(1, 2)
    out, _ = ops.selective_scan(
        x.reshape(batch, 1, state.shape[1]),
        dt.reshape(batch, 1, state.shape[1]),
        A.flatten(0, -2),
        B,
        C,
        None if D is None else D.flatten(),
        None if z is None else z.reshape(batch, 1, state.shape[1]),
        None if dt_bias is None else dt_bias.flatten(),
        state,
        dt_softplus=dt_softplus,
        slots=slots,
    )
    return out.view(shape)
