import subprocess
import sys
from pathlib import Path

import plain
import pytest
import torch
import torch.nn.functional as F
from common import assert_close, compare, delta_inputs, ssd_inputs
from recurc import compat, nn

SEQ_IDX = torch.tensor([[0] * 20 + [1] * 17, [0] * 37], dtype=torch.int32)
PIECES = [(0, slice(20)), (0, slice(20, 37)), (1, slice(37))]


def test_transformers_models_run_unchanged(device, tmp_path):
    results = []
    for arguments in ([], ["install"]):
        script = Path(__file__).with_name("run_models.py")
        subprocess.run([sys.executable, script, device, tmp_path / "out", *arguments], check=True)
        results.append(torch.load(tmp_path / "out"))
    for name, scan, layers in (
        ("mamba", "selective_scan", 2),
        ("mamba2", "ssd", 2),
        ("qwen3_next", "gated_delta_rule", 1),
    ):
        theirs, ours = (x[name] for x in results)
        assert_close(ours["logits"], theirs["logits"])
        assert_close(ours["gradients"], theirs["gradients"], 1e-3)
        assert torch.equal(ours["tokens"], theirs["tokens"])
        # Each layer runs forwards and backwards, and then once for each generated token.
        assert ours["launches"] == [
            dict.fromkeys(["causal_conv1d", scan], n * layers) for n in (2, 8)
        ]
        assert theirs["launches"] == [{}, {}]


def test_install_leaves_the_rest_of_a_real_package(tmp_path):
    (tmp_path / "causal_conv1d").mkdir()
    (tmp_path / "causal_conv1d" / "__init__.py").write_text(
        "def causal_conv1d_fn(): ...\nother = 1"
    )
    (tmp_path / "causal_conv1d" / "layer.py").write_text("from . import causal_conv1d_fn as conv")
    program = """
import causal_conv1d.layer, recurc
recurc.compat.install()
recurc.compat.install()
from fla.ops.gdn2 import chunk_gdn2
from fla.modules.causal_conv1d import causal_conv1d as conv
assert causal_conv1d.other == 1 and causal_conv1d.layer.conv is recurc.compat.causal_conv1d_fn
assert (chunk_gdn2, conv) == (recurc.compat.chunk_gdn2, recurc.compat.causal_conv1d)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0


def test_seq_idx(device):
    def ours(x, dt, a, b, c, d, z, bias, state):
        return compat.mamba_chunk_scan_combined(
            x,
            dt,
            a,
            b,
            c,
            256,
            d,
            z,
            bias,
            state,
            SEQ_IDX.to(device),
            dt_softplus=True,
            return_final_states=True,
        )

    def by_pieces(x, dt, a, b, c, d, z, bias, state):
        outs, finals = zip(*(
            plain.ssd(x[[n], t], dt[[n], t], a, b[[n], t], c[[n], t], d, z[[n], t], bias,
                      None if t.start else state[[n]], dt_softplus=True)
            for n, t in PIECES
        ), strict=True)  # fmt: skip
        return torch.cat(outs, 1).view(x.shape), torch.cat(finals[1:])

    compare(ours, by_pieces, ssd_inputs(), device)
    compare(
        lambda x, w: (
            compat.causal_conv1d_fn(x.mT, w, seq_idx=SEQ_IDX.to(device), activation="swish").mT
        ),
        lambda x, w: torch.cat(
            [plain.causal_conv1d(x[[n], t], w, activation=True)[0] for n, t in PIECES], 1
        ).view(x.shape),
        (torch.randn(2, 37, 6), torch.randn(6, 4)),
        device,
    )


@pytest.mark.parametrize(("columns", "is_ring"), [(3, False), (4, False), (7, False), (5, True)])
def test_convolution_updates(device, columns, is_ring):
    x, weight = torch.randn(2, 6, 9, device=device), torch.randn(6, 4, device=device)
    state, outs = x.new_zeros(2, 6, columns), []
    for start, end in ((0, 1), (1, 3), (3, 9)):
        seen = torch.tensor([start, start + 2], device=device) if is_ring else None
        outs.append(
            compat.causal_conv1d_update(x[..., start:end], state, weight, cache_seqlens=seen)
        )
    assert_close(torch.cat(outs, -1), compat.causal_conv1d_fn(x, weight))
    assert torch.equal(state[0].roll(-9 * is_ring, -1), x[0, :, -columns:])


@pytest.mark.parametrize("is_tied", [True, False])
def test_state_updates(device, is_tied):
    x, dt, a, b, c, d, z, bias, state = (y.to(device) for y in ssd_inputs(tokens=1))
    want = plain.ssd(x, dt, a, b, c, d, z, bias, state, dt_softplus=True)
    spread = (
        dt[:, 0, :, None].expand(-1, -1, 8),
        a[:, None, None].expand(-1, 8, 16),
        d[:, None].expand(-1, 8),
        bias[:, None].expand(-1, 8),
    )
    dt, a, d, bias = spread if is_tied else (y.contiguous() for y in spread)
    pool, slots = torch.cat([state, state]), torch.tensor([2, -1], device=device)
    out = compat.selective_state_update(
        pool, x[:, 0], dt, a, b[:, 0], c[:, 0], d, z[:, 0], bias, True, slots
    )
    assert_close((out[0], pool[2]), (want[0][0, 0], want[1][0]))
    assert not out[1].any() and torch.equal(pool[[0, 3]], state)


def test_the_fused_mamba2_function_equals_the_layer(device):
    layer, u = (
        nn.Mamba2(16, 16, headdim=8, ngroups=2, norm_before_gate=True, device=device),
        torch.randn(2, 37, 16, device=device),
    )
    out = compat.mamba_split_conv1d_scan_combined(
        layer.in_proj(u), layer.conv1d.weight[:, 0], layer.conv1d.bias, layer.dt_bias,
        -layer.A_log.exp(), layer.D, 64, rmsnorm_weight=layer.norm.weight, rmsnorm_eps=1e-5,
        outproj_weight=layer.out_proj.weight, headdim=8, ngroups=2,
    )  # fmt: skip
    assert_close(out, layer(u)[0])


def test_constant_b_and_c(device):
    u, delta = torch.rand(2, 2, 6, 9, device=device)
    a, b, c = -torch.rand(3, 6, 4, device=device)
    want = plain.selective_scan(
        u.mT,
        delta.mT,
        a,
        b.expand(2, 9, 6, 4),
        c.expand(2, 9, 6, 4),
        None,
        None,
        0,
        None,
        dt_softplus=False,
    )
    assert_close(
        compat.selective_scan_fn(u, delta, a, b, c, return_last_state=True), (want[0].mT, want[1])
    )


def test_mamba3_orders_its_arguments(device):
    v, dt, _, k, q, d, z, _, ssm = (x.to(device).bfloat16().float() for x in ssd_inputs())
    q_bias, k_bias, angles, angle, last_k, last_v = (
        torch.rand(x, device=device).bfloat16().float()
        for x in ((4, 16), (4, 16), (2, 37, 4, 3), (2, 4, 3), (2, 4, 16), (2, 4, 8))
    )
    step = dt.sigmoid() / 4
    got = compat.mamba3_siso_combined(
        q,
        k,
        v,
        -step.mT,
        step.mT,
        dt.mT,
        q_bias,
        k_bias,
        angles,
        d,
        z,
        (angle, ssm, last_k, last_v),
        return_final_states=True,
    )
    out, state = plain.mamba3_siso(
        q, k, v, -step, step, dt, q_bias, k_bias, angles, d, z, (ssm, angle, last_k, last_v)
    )
    assert_close(got, (out, state.angle, state.ssm, state.k, state.v), 1e-2)


@pytest.mark.parametrize("kind", ["chunk", "fused_recurrent"])
def test_the_delta_rules(device, kind):
    q, k, v, g, b, w, state = (x.to(device) for x in delta_inputs(values=8))
    a_log, bias, beta = torch.rand(2, device=device), torch.randn(32, device=device), b[..., :1]
    gate = -a_log.exp()[:, None] * F.softplus(g + bias.view(2, 16))
    common = {
        "initial_state": state.mT.contiguous(),
        "output_final_state": True,
        "state_v_first": True,
    }
    for name, arguments, options, (decay, erase, write) in (
        (
            "gdn2",
            (g, b, w),
            {"use_gate_in_kernel": True, "A_log": a_log, "dt_bias": bias},
            (gate, b, w),
        ),
        (
            "kda",
            (g, beta[..., 0].logit()),
            {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True},
            (g, 2 * beta, 2 * beta),
        ),
        ("gated_delta_rule", (g[..., 0],), {"beta": beta[..., 0]}, (g[..., :1], beta, beta)),
        ("gla", (g,), {}, (g, 0 * b, w**0)),
    ):
        out, final = getattr(compat, f"{kind}_{name}")(q, k, v, *arguments, **options, **common)
        assert final.is_contiguous()
        assert_close((out, final.mT), plain.gdn2(q, k, v, decay, erase, write, state))


def test_rwkv7_and_the_convolution_of_fla(device):
    q, k, v, g, b, w, _ = (x.to(device) for x in delta_inputs())
    got = compat.chunk_rwkv7(q, g, k, w * v, -b * k * g.exp(), k, 0.25, output_final_state=True)
    assert_close(got, plain.gdn2(q, k, v, g, b, w))
    x, weight = v.flatten(2), torch.randn(32, 4, device=device)
    got = compat.causal_conv1d(x, weight, residual=x, output_final_state=True, activation="silu")
    assert_close(got, (plain.causal_conv1d(x, weight, activation=True)[0] + x, x[:, -4:].mT))


def test_no_argument_is_ignored():
    q, k, v, g, b, w, _ = delta_inputs()
    for options, message in (
        ({"return_intermediate_states": True}, "does not support 'return_intermediate_states'"),
        ({"cp_context": object()}, "does not support 'cp_context'"),
        ({"A_log": g[0, 0, :, 0]}, "need use_gate_in_kernel=True"),
        ({"cu_seqlens_cpu": torch.tensor([0, 37])}, "must be a copy of 'cu_seqlens'"),
        ({"head_first": True}, "head_first"),
    ):
        with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
            compat.chunk_gdn2(q, k, v, g, b, w, **options)
    with pytest.raises(NotImplementedError, match="activation is 'gelu'"):
        compat.causal_conv1d_fn(v[0], g[0, 0], activation="gelu")
