"""Drop-ins for fla's gated linear attention. The output has the dtype of q."""

from typing import Any

from torch import Tensor

from recurc import ops
from recurc.compat.fallback import drop_in, refuse
from recurc.compat.fla.common import Result, is_v_first, run
from recurc.shortcut import with_shortcuts


def _reversed_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    state: Tensor | None,
    *,
    scale: float | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`ops.gla` from each sequence's last token to its first."""
    q, k, v, g = (x.flip(1) for x in (q, k, v, g))
    if cu_seqlens is None:
        out, final = ops.gla(q, k, v, g, state, scale=scale)
        return out.flip(1), final
    # Flipping a packed row also reverses the order of its sequences.
    offsets = v.shape[1] - cu_seqlens.flip(0)
    state = None if state is None else state.flip(0)
    out, final = ops.gla(q, k, v, g, state, scale=scale, cu_seqlens=offsets)
    return out.flip(1), final.flip(0)


@with_shortcuts
@drop_in
def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
) -> Result:
    """See `recurc.ops.gla`."""
    refuse(return_intermediate_states=return_intermediate_states)
    return run(
        ops.gla,
        (q, k, v, g),
        q.dtype,
        initial_state,
        output_final_state,
        state_v_first,
        scale=scale,
        cu_seqlens=cu_seqlens,
    )


@with_shortcuts
@drop_in
def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """See `recurc.ops.gla`. If `out` is given, the output is written to it."""
    refuse(gv=gv)
    result, final = run(
        _reversed_gla if reverse else ops.gla,
        (q, k, v, k.new_zeros(k.shape[:3]) if gk is None else gk),
        q.dtype if out is None else out.dtype,
        initial_state,
        output_final_state,
        is_v_first(state_v_first, kwargs, strict=True),
        scale=scale,
        cu_seqlens=cu_seqlens,
    )
    return result if out is None else out.copy_(result), final
