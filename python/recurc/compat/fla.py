"""The functions of `fla`. Tensors are [B, T, H, ...], and each returns `(out, final_state)`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recurc import ops
from recurc.compat.common import is_silu, refuse
from recurc.scanning import scan
from recurc.shortcut import with_shortcuts

Result = tuple[Tensor, Tensor | None]


def _run(
    operator: Callable[..., tuple[Tensor, Tensor]],
    tensors: tuple[Tensor, ...],
    state: Tensor | None,
    wants_state: bool,
    is_transposed: bool,
    **options: Any,
) -> Result:
    out, final = operator(
        *tensors, state.mT if state is not None and is_transposed else state, **options
    )
    if not wants_state:
        return out, None
    return out, final.mT.contiguous() if is_transposed else final


def _checked(cu_seqlens: Tensor | None, on_host: Tensor | None, tokens: int) -> Tensor | None:
    """A kernel can only clamp wrong offsets. With a copy on the host, they are refused."""
    if on_host is not None:
        edges = [0, *on_host.tolist(), tokens]
        if cu_seqlens is None or cu_seqlens.shape != on_host.shape or edges != sorted(edges):
            raise ValueError("'cu_seqlens_cpu' must be a copy of 'cu_seqlens', rising from 0 to T")
    return cu_seqlens


def _gate(
    g: Tensor,
    is_raw: bool,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
    is_bounded: bool = False,
) -> dict[str, Any]:
    if not is_raw:
        if a_log is not None or dt_bias is not None or (lower_bound is not None and not is_bounded):
            raise ValueError("'A_log', 'dt_bias' and 'lower_bound' need use_gate_in_kernel=True")
        return {}
    if lower_bound is None and (is_bounded or a_log is None):
        raise ValueError("'use_gate_in_kernel' needs 'lower_bound', or 'A_log' and no 'safe_gate'")
    bias = None if dt_bias is None else dt_bias.view(g.shape[2:])
    return {"gate_activation": True, "a_log": a_log, "dt_bias": bias, "lower_bound": lower_bound}


def _beta(beta: Tensor, is_raw: bool, is_doubled: bool) -> Tensor:
    if is_doubled and not is_raw:
        raise ValueError("'allow_neg_eigval' needs use_beta_sigmoid_in_kernel=True")
    if not is_raw:
        return beta
    return 2 * beta.float().sigmoid() if is_doubled else beta.float().sigmoid()


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> Result:
    """See `recurc.ops.gated_delta_rule`."""
    refuse(
        chunk_indices=chunk_indices,
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
        disable_recompute=disable_recompute,
        use_graph=use_graph,
        max_num_seqs=max_num_seqs,
    )
    beta = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _run(
        ops.gated_delta_rule,
        (q, k, v, g, beta),
        initial_state,
        output_final_state,
        state_v_first,
        scale=scale,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=_checked(cu_seqlens, cu_seqlens_cpu, q.shape[1]),
        **_gate(g, use_gate_in_kernel, A_log, dt_bias),
    )


@with_shortcuts
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """`gk` is a further log decay for each key channel."""
    refuse(gv=gv, use_gate_in_kernel=use_gate_in_kernel and (g is None or gk is not None))
    beta = _beta(
        v.new_ones(v.shape[:3]) if beta is None else beta,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
    )
    g = v.new_zeros(v.shape[:3]) if g is None else g
    g = g if gk is None else g[..., None] + gk
    return _run(
        ops.gated_delta_rule if gk is None else ops.kda,
        (q, k, v, g, beta),
        initial_state,
        output_final_state,
        state_v_first,
        scale=scale,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        **_gate(g, use_gate_in_kernel, A_log, dt_bias),
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> Result:
    """See `recurc.ops.kda`."""
    refuse(
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
        disable_recompute=disable_recompute,
        use_graph=use_graph,
        max_num_seqs=max_num_seqs,
    )
    beta = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _run(
        ops.kda,
        (q, k, v, g, beta),
        initial_state,
        output_final_state,
        state_v_first,
        scale=scale,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=_checked(cu_seqlens, cu_seqlens_cpu, q.shape[1]),
        **_gate(g, use_gate_in_kernel, A_log, dt_bias, lower_bound, safe_gate),
    )


@with_shortcuts
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """See `recurc.ops.kda`."""
    beta = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _run(
        ops.kda,
        (q, k, v, g, beta),
        initial_state,
        output_final_state,
        state_v_first,
        scale=scale,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        **_gate(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
    )


def chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cp_context: object = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> Result:
    """See `recurc.ops.gdn2`."""
    refuse(
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
        disable_recompute=disable_recompute,
    )
    return _run(
        ops.gdn2,
        (q, k, v, g, b, w),
        initial_state,
        output_final_state,
        state_v_first,
        scale=scale,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=_checked(cu_seqlens, cu_seqlens_cpu, q.shape[1]),
        **_gate(g, use_gate_in_kernel, A_log, dt_bias, lower_bound, safe_gate),
    )


@with_shortcuts
def fused_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """See `recurc.ops.gdn2`."""
    return _run(
        ops.gdn2,
        (q, k, v, g, b, w),
        initial_state,
        output_final_state,
        state_v_first,
        scale=scale,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        **_gate(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
    )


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
    return _run(
        ops.gla,
        (q, k, v, g),
        initial_state,
        output_final_state,
        state_v_first,
        scale=scale,
        cu_seqlens=_checked(cu_seqlens, cu_seqlens_cpu, q.shape[1]),
    )


@with_shortcuts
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
) -> Result:
    """See `recurc.ops.gla`."""
    refuse(gv=gv, reverse=reverse, out=out)
    g = k.new_zeros(k.shape[:3]) if gk is None else gk
    return _run(
        ops.gla,
        (q, k, v, g),
        initial_state,
        output_final_state,
        state_v_first,
        scale=scale,
        cu_seqlens=cu_seqlens,
    )


def chunk_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: object = None,
    lower_bound: float | None = None,
) -> Result:
    """S = exp(gk) S + b (aᵀS) + k vᵀ, and out = scale Sᵀq."""
    refuse(
        safe_gate=safe_gate,
        disable_recompute=disable_recompute,
        cp_context=cp_context,
        lower_bound=lower_bound,
    )
    factor = k.shape[-1] ** -0.5 if scale is None else scale

    def step(S: Tensor, *token: Tensor) -> tuple[Tensor, Tensor]:
        v, q, k, a, b, gk = token
        S = gk.exp()[:, None] * S + torch.outer(b, a @ S) + torch.outer(k, v)
        return S, factor * (q @ S)

    if initial_state is None:
        count = v.shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
        initial_state = torch.zeros(k.shape[-1], v.shape[-1], device=v.device).expand(
            count, v.shape[2], -1, -1
        )
    final, out = scan(
        step,
        initial_state,
        v,
        q,
        k,
        a,
        b,
        gk,
        cu_seqlens=_checked(cu_seqlens, cu_seqlens_cpu, q.shape[1]),
    )
    return out, final if output_final_state else None


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: object = None,
    lower_bound: float | None = None,
) -> Result:
    """`chunk_dplr_delta_rule`, with r as q and w as gk."""
    return chunk_dplr_delta_rule(
        r,
        k,
        v,
        a,
        b,
        w,
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        cu_seqlens_cpu,
        safe_gate,
        chunk_size,
        disable_recompute,
        cp_context,
        lower_bound,
    )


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
) -> Result:
    """x is [B, T, D], and a state [B, D, W]. The residual is added last."""
    refuse(backend=backend != "triton", chunk_indices=chunk_indices, cp_context=cp_context)
    if weight is None:
        raise NotImplementedError("recurc needs 'weight'; without one there is no convolution")
    if initial_state is None and output_final_state:
        initial_state = x.new_zeros(
            x.shape[0] if cu_seqlens is None else len(cu_seqlens) - 1, *weight.shape
        )
    out, final = ops.causal_conv1d(
        x,
        weight,
        bias,
        initial_state,
        activation=is_silu(activation),
        cu_seqlens=_checked(cu_seqlens, cu_seqlens_cpu, x.shape[1]),
    )
    return out if residual is None else out + residual, final if output_final_state else None


class FusedRMSNormGated(torch.nn.Module):
    """rms(x) · weight · activation(g). Models import it beside the delta rules."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.is_sigmoid = eps, activation == "sigmoid" or not is_silu(activation)
        ones = torch.ones(hidden_size, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(ones) if elementwise_affine else None

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor:
        refuse(residual=residual, prenorm=prenorm, residual_in_fp32=residual_in_fp32)
        tokens, gates = (y.reshape(1, -1, 1, x.shape[-1]) for y in (x, g))
        weight = None if self.weight is None else self.weight[None]
        return ops.gated_norm(tokens, gates, weight, eps=self.eps, sigmoid=self.is_sigmoid).view(
            x.shape
        )
