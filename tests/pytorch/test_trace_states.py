"""States that a step cuts into pieces, states of many axes, and the names of a matrix's axes."""

import functools
import re

import pytest
import recurc
import recurc.dynamo
import torch
import torch.nn.functional as F
from common import assert_close, compare
from recurc.trace import tracing
from recurc.trace.arguments import Arguments
from test_trace import check, loop, scan
from torch import cat, einsum, outer, stack
from torch.utils._pytree import tree_leaves, tree_map

#: Beside a matrix, the compiler unrolls axes of up to 8 entries, so those are not cut.
N, HALF, V = 20, 10, 16


def draw(states, *inputs, tokens=5):
    """Each shape is that of one token. A list of shapes makes a tuple of states."""
    torch.manual_seed(0)
    shapes = states if isinstance(states, list) else [states]
    drawn = tuple(torch.randn(2, 2, *shape) / 2 for shape in shapes)
    tensors = (torch.randn(2, tokens, 2, *shape) / 3 for shape in inputs)
    return drawn if isinstance(states, list) else drawn[0], *tensors


def spec_of(step, state, *inputs):
    """Tracing has compared it with the step, gradients included."""
    spec = tracing.trace(step, Arguments(state, inputs, None, True))[0].spec
    assert spec.gradient_refusal is None
    return spec.program.text


def ranks_of_states(text):
    return [len(x.split(",")) for x in re.findall(r"%s\d+ : \[(.*?)\]", text)]


def form_of(step, *arguments):
    return re.search(r"form: (.+), on", recurc.explain(step, *arguments, target="sm_90a"))[1]


def turned(a, b, angle):
    return a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()


def halves(h, x, angle):
    h = 0.9 * cat(turned(*h.chunk(2), angle)) + x
    return h, h * x


def pairs(h, x, angle):
    h = stack(turned(h[0::2], h[1::2], angle), -1).flatten() + x
    return h, h


def as_complex(h, x, angle):
    z = torch.view_as_complex(h.view(-1, 2)) * torch.polar(torch.ones_like(angle), angle)
    h = torch.view_as_real(z).flatten() + x
    return h, h[0::2]


def assigned(h, x, angle):
    new = torch.empty_like(h)
    new[0::2], new[1::2] = turned(h[0::2], h[1::2], angle)
    return new + x, new @ x


def rotate_half(h, x, angle):
    angle = cat([angle, angle])
    h = h * angle.cos() + cat([-h[HALF:], h[:HALF]]) * angle.sin() + x
    return h, h


def rolled(h, x, angle):
    return 0.5 * h.roll(HALF) + x, h[:HALF] * angle


@pytest.mark.parametrize("step", [halves, pairs, as_complex, assigned, rotate_half, rolled])
def test_a_vector_in_two_pieces_streams(step):
    arguments = draw((N,), (N,), (HALF,), tokens=64)
    assert ranks_of_states(spec_of(step, *arguments)) == [1, 1]
    assert form_of(step, *arguments) == "streaming"


def rows(S, q, k, v, angle):
    S = cat(turned(*S.chunk(2), angle[:, None])) + outer(k, v)
    return S, q @ S


def row_pairs(S, q, k, v, angle):
    S = stack(turned(*S.view(HALF, 2, V).unbind(1), angle[:, None]), 1).flatten(0, 1)
    S = S + outer(k, v - k @ S)
    return S, q @ S


def columns(S, q, k, v, angle):
    S = cat(turned(*S.T.chunk(2, 1), angle), 1).T + outer(k, v)
    return S, (S * q[:, None]).sum(0)


MATRIX = (N, V), (N,), (N,), (V,), (HALF,)


@pytest.mark.parametrize("step", [rows, row_pairs, columns])
def test_a_matrix_in_two_pieces_has_no_masks(step):
    text = spec_of(step, *draw(*MATRIX))
    assert ranks_of_states(text) == [2, 2] and "select" not in text


def convolution(state, x, v, w):
    S, window = state
    window = cat([window[1:], x[None]])
    k = F.silu((w * window).sum(0))
    S = S + outer(k, v - k @ S)
    return (S, window), x @ S


def rolled_convolution(state, x, v, w):
    S, window = state
    window = window.roll(-1, 0)
    window[-1] = x
    k = einsum("wk,wk->k", w, window)
    return (S + outer(k, v - k @ S), window), x @ S


def with_window(width, **sizes):
    return draw([(N, V), (width, N)], (N,), (V,), (width, N), **sizes)


@pytest.mark.parametrize("step", [convolution, rolled_convolution])
@pytest.mark.parametrize(("width", "ranks"), [(4, [2, 2]), (16, [2] + [1] * 16)])
def test_a_delay_line_feeds_a_chunked_delta_rule(step, width, ranks):
    arguments = with_window(width, tokens=64)
    assert ranks_of_states(spec_of(step, *arguments)) == ranks
    assert form_of(step, *arguments) == "chunked"


def stacked(h, x, angle):
    h = stack(turned(*h.unbind(), angle)) + x
    return h, h[0]


def complex_pairs(h, x, angle):
    z = torch.view_as_complex(h) * torch.exp(1j * angle) + x
    return torch.view_as_real(z), z.real


def joined_then_sliced(window, x, w):
    window = cat([window, x[:, None]], 1)
    return window[:, 1:], window.sum(1) * w


def attention_over_a_window(keys, q, k):
    keys = cat([keys[1:], k[None]])
    return keys, F.scaled_dot_product_attention(q[None], keys, keys)[0]


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (stacked, (2, V)),
        (complex_pairs, (V, 2)),
        (joined_then_sliced, (V, 3)),
        (attention_over_a_window, (3, V)),
    ],
)
def test_a_stack_of_a_few_vectors_streams(step, shape, device):
    arguments = draw(shape, (V,), (V,), tokens=20)
    assert ranks_of_states(spec_of(step, *arguments)) == [1] * min(shape)
    assert form_of(step, *arguments) == "streaming"
    compare(functools.partial(recurc.scan, step), functools.partial(loop, step), arguments, device)


def test_an_output_is_reshaped_by_the_host(device):
    def step(S, q, k, v):
        S = 0.9 * S + outer(k, v)
        out = q @ S
        return S, (out.flatten(), out.reshape(V, 4), (k @ S).view(2, -1)[None])

    arguments = draw((N, V), (4, N), (N,), (V,), tokens=20)
    assert "select" not in spec_of(step, *arguments)
    assert form_of(step, *arguments) == "chunked"
    check(step, *arguments, device=device)
    compiled, want = recurc.compile(step), loop(step, *arguments)
    for _ in range(2):
        assert_close(compiled(*(x.to(device) for x in arguments), form="serial"), want)


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x: (h.roll(1) + x, h),  # Too many pieces.
        lambda h, x: (h.flip(0) + x, h),
        lambda h, x: (cat([h[HALF:], h[:HALF]]) + x, h.amax()),  # Ties span the pieces.
        lambda h, x: (h + cat([x[HALF:], x[:HALF]]), h),
    ],
)
def test_other_states_stay_whole(step):
    assert ranks_of_states(spec_of(step, *draw((N,), (N,)))) == [1]


def second_order(S, p, q, j, k, v):
    S = S + einsum("a,b,v->abv", j, k, v)
    return S, einsum("abv,a,b->v", S, p, q)


def decays_along_one(S, p, q, j, k, v):
    S = S * k.sigmoid()[:, None] + j[:, None, None] * outer(k, v)
    return S, p @ (q @ S)


def flattened(S, p, q, j, k, v):
    S = 0.9 * S + outer(outer(j, k).flatten(), v).view(S.shape)
    return S, outer(p, q).flatten() @ S.flatten(0, 1)


def with_feedback(S, p, q, j, k, v):
    key = outer(j, k)[..., None]
    S = S + key * (v - (key * S).sum((0, 1)))
    return S, torch.tensordot(outer(p, q), S, 2)


def values_first(S, p, q, j, k, v):
    S = S + einsum("a,b,v->abv", j, k, v)
    return S, S.permute(2, 0, 1) @ q @ p


def two_value_axes(S, p, q, j, k, v):
    S = 0.9 * S + einsum("a,b,v->abv", j, k, v)
    return S, einsum("a,abv->bv", p, S)


CUBE = (12, 10, V), (12,), (10,), (12,), (10,), (V,)


@pytest.mark.parametrize(
    "step", [second_order, decays_along_one, flattened, with_feedback, values_first, two_value_axes]
)
def test_axes_that_are_treated_alike_are_chunked(step):
    arguments = draw(*CUBE, tokens=64)
    assert ranks_of_states(spec_of(step, *arguments)) == [2]
    assert form_of(step, *arguments) == "chunked"


def normalized(state, p, q, j, k, v):
    S, Z = state
    S, out = second_order(S, p, q, j, k, v)
    Z = Z + outer(j, k)
    return (S, Z), out / (1 + (p @ Z @ q) ** 2)


NORMALIZED = [CUBE[0], (12, 10)], *CUBE[1:]


def test_a_normalizer_is_merged_too():
    assert ranks_of_states(spec_of(normalized, *draw(*NORMALIZED))) == [2, 1]


def test_a_key_may_come_from_another_state():
    def step(state, p, q, j, k, v):
        S, last = state
        S, out = second_order(S, p * last, q, last, k, v)
        return (S, j), out

    assert ranks_of_states(spec_of(step, *draw([CUBE[0], (12,)], *CUBE[1:]))) == [2, 1]


def test_axes_that_differ_are_not_merged():
    def step(S, p, q, j, k, v):
        return S + einsum("a,b,v->abv", j, k, v), q @ S

    assert ranks_of_states(spec_of(step, *draw(*CUBE))) == [3]


RUNS = [
    (pairs, ((N,), (N,), (HALF,))),
    (rows, MATRIX),
    (normalized, NORMALIZED),
    (two_value_axes, CUBE),
]


@pytest.mark.parametrize(("step", "shapes"), RUNS)
@pytest.mark.filterwarnings("ignore::recurc.SerialWarning")
def test_values_and_gradients(step, shapes, device):
    run, reference = functools.partial(recurc.scan, step), functools.partial(loop, step)
    compare(run, reference, draw(*shapes, tokens=20), device)


def test_a_long_delay_line(device):
    check(convolution, *with_window(9), device=device)


@pytest.mark.parametrize(("step", "shapes"), RUNS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_pool_is_updated_in_place(step, shapes, is_transposed, device):
    state, *inputs = draw(*shapes)
    want_state, want = loop(step, state, *inputs)

    def pool_of(x):
        pool = cat([x[1:], torch.zeros_like(x[:1]), x[:1]]).to(device)
        return pool.mT.contiguous().mT if is_transposed else pool

    pool, slots = tree_map(pool_of, state), recurc.Slots(torch.tensor([2, 0], device=device))
    final, out = scan(step, pool, *(x.to(device) for x in inputs), slots=slots)
    assert all(x is y for x, y in zip(tree_leaves(final), tree_leaves(pool), strict=True))
    assert_close((pool, out), (tree_map(pool_of, want_state), want))


def test_a_pool_that_a_kernel_cannot_write_is_refused():
    h, *inputs = draw((N,), (N,), (HALF,))
    with pytest.raises(TypeError, match="a pool is torch.float8_e5m2"):
        scan(pairs, h.to(torch.float8_e5m2), *inputs, slots=recurc.Slots())


@pytest.mark.parametrize(("step", "shapes"), RUNS[:3])
def test_compiled(step, shapes, device):
    arguments = draw(*shapes)
    want = loop(step, *arguments)
    state, *inputs = tree_map(lambda x: x.to(device), arguments)
    compiled = recurc.compile(step)
    in_graph = torch.compile(compiled, backend="aot_eager", fullgraph=recurc.dynamo.CAN_CAPTURE)
    for run in (compiled, compiled, in_graph):
        assert_close(run(state, *inputs, form="serial"), want)
        pool = tree_map(torch.clone, state)
        _, out = run(pool, *inputs, form="serial", slots=recurc.Slots())
        assert_close((pool, out), want)


def test_a_vector_is_renamed_rather_than_a_matrix(device):
    def step(G, q, k):
        G = 0.9 * G + outer(k, k)
        return G, G @ (G @ q).tanh()

    arguments = draw((V, V), (V,), (V,), tokens=64)
    assert spec_of(step, *arguments).count("arith.select") == 1
    assert form_of(step, *arguments) == "chunked"
    compare(functools.partial(recurc.scan, step), functools.partial(loop, step), arguments, device)


def test_an_output_is_named_so_that_nothing_is_computed_twice(device):
    """The output's rows and the rows of g are the two axes of q kᵀ, so they need two names."""

    def step(S, q, k):
        g = (k @ S).tanh()
        return S - k.T @ g, torch.tril(q @ k.T) @ g

    arguments = draw((N, V), (12, N), (12, N))
    assert spec_of(step, *arguments).count("math.tanh") == 1
    compare(functools.partial(recurc.scan, step), functools.partial(loop, step), arguments, device)
