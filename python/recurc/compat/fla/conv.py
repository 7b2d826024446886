"""The drop-in for fla's short causal convolution."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from recurc import ops
from recurc.compat.conv import causal_conv1d_fn, is_silu
from recurc.compat.fallback import drop_in, refuse
from recurc.compat.fla.common import Result
from recurc.compat.packing import contiguous_offsets


@drop_in
def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> Result:
    """x is [B, T, D], and a state [B, D, W]. The residual is added last.

    Every `backend` gives the same result, except that "cuda" also reads the keyword `seq_idx`.
    """
    refuse(cp_context=cp_context)
    if backend not in ("triton", "cuda", "mix"):
        raise ValueError(f"backend is {backend!r}; expected 'triton', 'cuda' or 'mix'")
    if weight is None:
        raise ValueError("'weight' is missing; without it there is no convolution")
    seq_idx = None if backend == "triton" or cu_seqlens is not None else kwargs.get("seq_idx")
    if seq_idx is not None and (backend == "mix" or initial_state is not None):
        raise ValueError("'seq_idx' needs backend='cuda' and no 'initial_state'; use 'cu_seqlens'")
    tokens = x.flatten(2) if x.ndim > 3 else x
    if initial_state is None and output_final_state:
        # fla's final state has W columns. recurc's has W - 1, unless the initial state has W.
        sequences = x.shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
        initial_state = x.new_zeros(sequences, *weight.shape)
    if seq_idx is None:
        out, final = ops.causal_conv1d(
            tokens,
            weight,
            bias,
            initial_state,
            activation=is_silu(activation),
            cu_seqlens=contiguous_offsets(cu_seqlens),
        )
    else:
        out = causal_conv1d_fn(tokens.mT, weight, bias, seq_idx, activation=activation).mT
        # fla's final state does not depend on seq_idx: it is the last W inputs of each row.
        width = weight.shape[-1]
        final = pad(tokens[:, -width:].mT, (width, 0))[..., -width:].contiguous()
    out = out.reshape(x.shape)
    if residual is not None:
        out = (out + residual.reshape(x.shape)).to(x.dtype)
    return out, final if output_final_state else None
