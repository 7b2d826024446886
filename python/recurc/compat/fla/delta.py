"""Drop-ins for fla's delta rules: the gated delta rule, KDA and GDN-2.

As in fla, the output of a `chunk_` function has the dtype of q, and that of a `fused_recurrent_`
function has the dtype of v.
"""

from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from recurc import ops
from recurc.compat.fallback import drop_in, refuse
from recurc.compat.fla.common import Result, is_v_first, run
from recurc.shortcut import with_shortcuts


def _gate_options(
    g: Tensor, is_raw: bool, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> dict[str, Any]:
    """The options that make the kernel turn a raw gate into a log decay.

    If g is not raw, it is already a log decay, and fla ignores the other arguments. fla indexes
    `A_log` and `dt_bias` as flat memory, so models keep them in shapes like [1, 1, H, 1], which are
    reshaped here.
    """
    if not is_raw:
        return {}
    return {
        "gate_activation": True,
        "a_log": None if a_log is None else a_log.flatten(),
        "dt_bias": None if dt_bias is None else dt_bias.reshape(g.shape[2:]),
        "lower_bound": lower_bound,
    }


def _check_safe_gate(safe_gate: bool, is_raw: bool, lower_bound: float | None) -> None:
    if safe_gate and is_raw and lower_bound is None:
        raise ValueError("'safe_gate' with 'use_gate_in_kernel' needs 'lower_bound'")


def _beta(beta: Tensor, is_raw: bool, is_doubled: bool) -> Tensor:
    """Applies the sigmoid to a raw beta, and doubles it for `allow_neg_eigval`."""
    if beta.ndim == 4:
        raise NotImplementedError("recurc does not support a 'beta' for each value channel")
    if is_doubled and not is_raw:
        raise ValueError("'allow_neg_eigval' needs use_beta_sigmoid_in_kernel=True")
    if not is_raw:
        return beta
    return 2 * beta.float().sigmoid() if is_doubled else beta.float().sigmoid()


@with_shortcuts
@drop_in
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
    **kwargs: Any,
) -> Result:
    """See `recurc.ops.gated_delta_rule`."""
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    if use_gate_in_kernel and A_log is None:
        raise ValueError("'use_gate_in_kernel' needs 'A_log'")
    beta = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return run(
        ops.gated_delta_rule,
        (q, k, v, g, beta),
        q.dtype,
        initial_state,
        output_final_state,
        is_v_first(state_v_first, kwargs),
        scale=scale,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        **_gate_options(g, use_gate_in_kernel, A_log, dt_bias, None),
    )


@with_shortcuts
@drop_in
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
    **kwargs: Any,
) -> Result:
    """`gk` is a further log decay for each key channel, which makes the recurrence KDA."""
    refuse(gv=gv)
    if use_gate_in_kernel and (g is None or A_log is None):
        raise ValueError("'use_gate_in_kernel' needs 'g' and 'A_log'")
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    beta = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if g is None:
        g = v.new_zeros(v.shape[:3])
    gate = _gate_options(g, use_gate_in_kernel, A_log, dt_bias, None)
    if gk is not None:
        g = g.float()
        if gate:
            # The activation applies to g before gk is added, so the kernel cannot do it.
            shifted = g if dt_bias is None else g + gate["dt_bias"]
            g, gate = -gate["a_log"].float().exp() * softplus(shifted), {}
        g = g[..., None] + gk
    return run(
        ops.gated_delta_rule if gk is None else ops.kda,
        (q, k, v, g, beta),
        v.dtype,
        initial_state,
        output_final_state,
        is_v_first(state_v_first, kwargs, strict=True),
        scale=scale,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        **gate,
    )


@with_shortcuts
@drop_in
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
    **kwargs: Any,
) -> Result:
    """See `recurc.ops.kda`."""
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    _check_safe_gate(safe_gate, use_gate_in_kernel, lower_bound)
    beta = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return run(
        ops.kda,
        (q, k, v, g, beta),
        q.dtype,
        initial_state,
        output_final_state,
        is_v_first(state_v_first, kwargs),
        scale=scale,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        **_gate_options(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
    )


@with_shortcuts
@drop_in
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
    **kwargs: Any,
) -> Result:
    """See `recurc.ops.kda`."""
    beta = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return run(
        ops.kda,
        (q, k, v, g, beta),
        v.dtype,
        initial_state,
        output_final_state,
        is_v_first(state_v_first, kwargs),
        scale=scale,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        **_gate_options(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
    )


@with_shortcuts
@drop_in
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
    **kwargs: Any,
) -> Result:
    """See `recurc.ops.gdn2`."""
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    _check_safe_gate(safe_gate, use_gate_in_kernel, lower_bound)
    if use_gate_in_kernel and A_log is None and lower_bound is None:
        raise ValueError("'use_gate_in_kernel' needs 'A_log' or 'lower_bound'")
    return run(
        ops.gdn2,
        (q, k, v, g, b, w),
        q.dtype,
        initial_state,
        output_final_state,
        is_v_first(state_v_first, kwargs),
        scale=scale,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        **_gate_options(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
    )


@with_shortcuts
@drop_in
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
    **kwargs: Any,
) -> Result:
    """See `recurc.ops.gdn2`."""
    return run(
        ops.gdn2,
        (q, k, v, g, b, w),
        v.dtype,
        initial_state,
        output_final_state,
        is_v_first(state_v_first, kwargs),
        scale=scale,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        **_gate_options(g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
    )
