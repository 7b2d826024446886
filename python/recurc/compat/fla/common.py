"""The conventions that fla's recurrences share.

These arguments choose among fla's kernels, or save it work, and cannot change a result. They are
accepted and not read: `chunk_size`, `chunk_indices`, `cu_seqlens_cpu`, `disable_recompute`,
`max_num_seqs`, `safe_gate` and `use_graph`.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recurc.compat.fallback import check_state_size, refuse
from recurc.compat.packing import contiguous_offsets

Result = tuple[Tensor, Tensor | None]


def is_v_first(state_v_first: bool, kwargs: dict[str, Any], *, strict: bool = False) -> bool:
    """Whether states are laid out as [V, K] rather than [K, V].

    This also checks and removes the keywords that fla accepts only through `**kwargs`. Models pass
    on many other keywords that are meant for attention. Most of fla's functions ignore those;
    `strict` is for the ones that reject them.
    """
    if kwargs.pop("head_first", False):
        refuse(head_first=True)
    if "transpose_state_layout" in kwargs:
        if state_v_first:
            raise ValueError("give 'state_v_first' or 'transpose_state_layout', not both")
        if not torch.compiler.is_compiling():
            message = "fla has renamed 'transpose_state_layout' to 'state_v_first'"
            # The user's line is above the drop-in and its two decorators.
            warnings.warn(message, DeprecationWarning, stacklevel=5)
        state_v_first = kwargs.pop("transpose_state_layout")
    if strict and kwargs:
        raise TypeError(f"unexpected keyword arguments: {', '.join(kwargs)}")
    return state_v_first


def run(
    operator: Callable[..., tuple[Tensor, Tensor]],
    inputs: tuple[Tensor, ...],
    out_dtype: torch.dtype,
    initial_state: Tensor | None,
    output_final_state: bool,
    v_first: bool,
    cu_seqlens: Tensor | None,
    **options: Any,
) -> Result:
    """Calls a built-in with fla's conventions for the state's layout and the output's dtype.

    The built-in's inputs must start with q, k and v, and its state must be [K, V].
    """
    _, k, v, *_ = inputs
    check_state_size(k.shape[-1], v.shape[-1], *inputs, initial_state)
    if initial_state is not None and v_first:
        initial_state = initial_state.mT
    out, final = operator(
        *inputs, initial_state, cu_seqlens=contiguous_offsets(cu_seqlens), **options
    )
    # `to` takes microseconds even when it has nothing to do.
    if out.dtype != out_dtype:
        out = out.to(out_dtype)
    if not output_final_state:
        return out, None
    return out, final.mT.contiguous() if v_first else final
