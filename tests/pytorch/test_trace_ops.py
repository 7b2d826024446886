"""Every op and keyword that a step may hold, against PyTorch's values and gradients."""

import collections
import inspect

import pytest
import recurc
import torch
from recurc.trace import lower, tracing
from recurc.trace.decompositions import DECOMPOSED
from recurc.trace.evaluate import evaluate
from recurc.trace.integers import INTEGER_RULES
from recurc.trace.rules import RULES
from recurc.trace.verify import verify
from torch.utils._pytree import tree_leaves
from trace_cases import CASES, KINKS

#: Cases share a kernel, each with inputs of its own, so that one's NaN stays out of the others.
CASES_IN_A_KERNEL = 4
GROUPS = [CASES[n : n + CASES_IN_A_KERNEL] for n in range(0, len(CASES), CASES_IN_A_KERNEL)]
#: Zero, and every bound and threshold that a case has.
EDGES = torch.tensor([-3, -2, -1, -0.5, 0, 0, 0.25, 0.5, 0.75, 1, 1, 2, 3, 6])


def draw(seed):
    """x or y for each token, as [1, tokens, 1, 2, 4]."""
    random = torch.Generator().manual_seed(seed)
    normal = torch.randn(4, 2, 4, generator=random)
    edges = EDGES[torch.randint(len(EDGES), (10, 2, 4), generator=random)]
    ties = torch.randint(-1, 2, (4, 2, 4), generator=random).float()
    equal = torch.tensor([0.0, 1.0, 0.375])[:, None, None].expand(3, 2, 4)
    large = [normal[:1] * 30, normal[:1] + 1000, normal[:1] - 1000]
    return torch.cat([normal, normal[:2].sigmoid(), edges, ties, equal, *large])[None, :, None]


def step_of(cases):
    def step(h, *tokens):
        return h, [case(*tokens[2 * n : 2 * n + 2]) for n, case in enumerate(cases)]

    return step


def loss_of(outputs, inputs):
    random = torch.Generator().manual_seed(2)
    weights = [torch.randn(x.numel(), generator=random).to(x.device) for x in outputs]
    weighted = [(x.flatten() * weight).sum() for x, weight in zip(outputs, weights, strict=True)]
    return sum(weighted) + sum(x.sum() for x in inputs)


def rows_of(tensors):
    """With a row for each token."""
    return [x.detach().cpu().double().flatten(2)[0] for x in tensors]


def with_gradients(outputs, inputs):
    return rows_of([*outputs, *torch.autograd.grad(loss_of(outputs, inputs), inputs)])


def in_pytorch(case, x, y, noise=0.0):
    random = torch.Generator().manual_seed(3)
    inputs = [z * (1 + noise * torch.randn(z.shape, generator=random)) for z in (x, y)]
    inputs = [z.requires_grad_() for z in inputs]
    tokens = [
        tree_leaves(case(*token)) for token in zip(*(z[0, :, 0] for z in inputs), strict=True)
    ]
    outputs = [torch.stack(z).float()[None, :, None] for z in zip(*tokens, strict=True)]
    return with_gradients(outputs, inputs)


def largest(x):
    return x.abs().nan_to_num(0, 0).amax(1, keepdim=True)


def mismatches(case, got, x, y):
    """Compares values everywhere, and gradients wherever PyTorch's are finite."""
    want, nearby = in_pytorch(case, x, y), in_pytorch(case, x, y, noise=2e-7)
    is_large = largest(torch.cat([x, y], 3).flatten(2)[0]) > 10
    found = []
    for n, (mine, theirs, moved) in enumerate(zip(got, want, nearby, strict=True)):
        if theirs.numel() == 0:
            continue
        # With large inputs, an ulp of them may move the result by far more than an ulp.
        allowed = 2e-5 * (largest(theirs) + 1) + is_large * 10 * largest(moved - theirs)
        is_right = ((mine - theirs).abs() <= allowed) | (mine == theirs)
        is_gradient = n >= len(want) - 2
        is_right |= ~theirs.isfinite() if is_gradient else mine.isnan() & theirs.isnan()
        for token, entry in (~is_right).nonzero()[:1].tolist():
            found.append(
                f"{inspect.getsource(case).strip()}\n{'gradient' if is_gradient else 'result'} {n} "
                f"is {mine[token, entry]} for {theirs[token, entry]}, at entry {entry} with "
                f"x = {x[0, token].flatten().tolist()}, y = {y[0, token].flatten().tolist()}"
            )
    return found


def traced(case, monkeypatch):
    """The case's spec as a function of one token. It is verified, but not compiled."""
    found = []

    def verify_and_keep(step, state, recording, lowered, body, *rest):
        found.extend([lowered, body])
        assert verify(step, state, recording, lowered, body, *rest) is None

    monkeypatch.setattr(tracing, "verify", verify_and_keep)
    monkeypatch.setattr(tracing, "_specs", {})
    x = torch.zeros(1, 1, 1, 2, 4, device="meta")
    recurc.scan(step_of([case]), torch.zeros(1, 1, device="meta"), x, x + 1)
    lowered, body = found
    constants = [recipe.compute({}, torch.device("cpu")) for recipe in lowered.recipes]
    state = torch.zeros(())
    return lambda x, y: evaluate(body, [state, x, y, *constants], state.dtype)[1:]


@pytest.mark.parametrize(
    "case", CASES, ids=lambda case: f"line{inspect.unwrap(case).__code__.co_firstlineno}"
)
def test_specs_equal_pytorch_at_edges(case, monkeypatch):
    x, y = map(draw, (0, 1))
    inputs = [z.clone().requires_grad_() for z in (x, y)]
    outputs = torch.vmap(traced(case, monkeypatch))(*(z[0, :, 0] for z in inputs))
    got = with_gradients([z[None, :, None] for z in outputs], inputs)
    assert not (found := mismatches(case, got, x, y)), "\n".join(found)


@pytest.mark.parametrize(
    "cases", [KINKS, *(pytest.param(x, marks=pytest.mark.long) for x in GROUPS)]
)
def test_kernels_equal_pytorch_at_edges(device, cases):
    x, y = map(draw, (0, 1))
    inputs = [z.to(device, copy=True).requires_grad_() for _ in cases for z in (x, y)]
    state = torch.zeros(1, 1, device=device)
    _, outputs = recurc.scan(step_of(cases), state, *inputs, form="serial")
    leaves = [tree_leaves(each) for each in outputs]
    # One backward pass serves all the cases.
    loss = sum(loss_of(each, inputs[2 * n : 2 * n + 2]) for n, each in enumerate(leaves))
    gradients = torch.autograd.grad(loss, inputs)
    found = []
    for n, case in enumerate(cases):
        found += mismatches(case, rows_of([*leaves[n], *gradients[2 * n : 2 * n + 2]]), x, y)
    assert not found, "\n".join(found)


def test_every_op_and_keyword_has_a_case(monkeypatch):
    optional, given = collections.defaultdict(set), collections.defaultdict(set)
    dispatch = lower._Lowerer.__torch_dispatch__

    def spy(self, op, types, args=(), kwargs=None):
        name, schema = op.overloadpacket.__name__, op._schema.arguments
        values = dict(zip((x.name for x in schema), args, strict=False)) | (kwargs or {})
        defaults = {x.name: x.default_value for x in schema if x.has_default_value()}
        optional[name] |= defaults.keys() - lower._STORAGE
        for key in defaults.keys() & values.keys():
            if isinstance(values[key], torch.Tensor) or values[key] != defaults[key]:
                given[name].add(key)
        return dispatch(self, op, types, args, kwargs)

    monkeypatch.setattr(lower._Lowerer, "__torch_dispatch__", spy)
    monkeypatch.setattr(tracing, "verify", lambda *_: None)
    monkeypatch.setattr(tracing, "_specs", {})
    state, x = torch.zeros(1, 1, device="meta"), torch.zeros(1, 1, 1, 2, 4, device="meta")
    for case in CASES:
        recurc.scan(step_of([case]), state, x, x + 1)
    supported = {*RULES, *INTEGER_RULES, *DECOMPOSED}
    # Some versions of PyTorch take this one apart before the tracer sees it.
    untested = sorted(supported - optional.keys() - {"binary_cross_entropy_with_logits"})
    untested += sorted(f"{op}({key}=)" for op in supported for key in optional[op] - given[op])
    assert not untested
