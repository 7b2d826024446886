"""`recurc.compile` traces once, and never gives a stale number."""

import copy
import dataclasses
import functools
import io
import pickle
import types

import numpy as np
import pytest
import recurc
import torch
from common import assert_close, compare, loss_of
from recurc import compiled
from test_trace import loop, vectors
from torch import nn


@pytest.fixture(autouse=True)
def serial():
    with recurc.configure(form="serial"):
        yield


@pytest.fixture
def traces(monkeypatch):
    """Grows by one whenever a compiled step is traced."""
    calls, trace = [], compiled.trace
    monkeypatch.setattr(compiled, "trace", lambda *given: calls.append(1) or trace(*given))
    return calls


def decay(h, x, rate):
    h = rate * h + x
    return h, h * x


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.rate = nn.Linear(3, 3), nn.Parameter(torch.randn(3))

    def forward(self, h, x):
        return decay(h, self.mix(x), self.rate.sigmoid())


class Layer(nn.Module):
    """Its step is a method. Its `forward` uses things that the step does not."""

    def __init__(self):
        super().__init__()
        self.rate, self.log = nn.Parameter(torch.rand(3)), io.StringIO()
        self.scan = recurc.compile(self.step)

    def step(self, h, x):
        return decay(h, x, self.rate)

    def forward(self, h, x):
        self.log.write("called")
        self.last = x.sum()
        return self.scan(h, x)


def test_it_traces_once_for_each_set_of_shapes(device, traces):
    scan = recurc.compile(decay)
    for tokens in (4, 4, 4, 1, 3):
        h, x, rate = vectors(2)
        arguments = h + tokens, x[:, :tokens], rate[:, :tokens]
        compare(scan, functools.partial(loop, decay), arguments, device)
    assert len(traces) == 1
    scan(*(x.to(device) for x in vectors(2, size=2)))
    assert len(traces) == 2


@pytest.mark.parametrize("is_training", [False, True])
def test_a_repeated_call_only_launches(device, monkeypatch, is_training):
    layer, arguments = Layer().to(device), [x.to(device) for x in vectors()]
    with torch.set_grad_enabled(is_training):
        layer(*arguments)
        monkeypatch.setattr(compiled, "run", None)
        layer.rate.data.neg_()
        arguments = [x + 1 for x in arguments]
        got, want = layer(*arguments), loop(layer.step, *arguments)
    assert_close(got, want)
    if is_training:
        assert_close(*(torch.autograd.grad(loss_of(x), layer.rate) for x in (got, want)))


def test_parameters_may_change_or_be_replaced(device):
    scan, arguments = recurc.compile(Cell()), vectors()
    changes = [
        lambda: scan.to(device),
        lambda: torch.optim.SGD(scan.parameters(), 0.1).step(),
        lambda: scan.step.load_state_dict(Cell().state_dict()),
        lambda: scan.step.load_state_dict(Cell().to(device).state_dict(), assign=True),
        lambda: setattr(scan.step, "mix", nn.Linear(3, 3).to(device)),
        lambda: setattr(scan, "step", Cell().to(device)),
        lambda: scan.step.mix.register_forward_hook(lambda _, __, y: -y),
        lambda: scan.bfloat16(),
    ]
    for change in changes:
        change()
        cell = copy.deepcopy(scan.step).cpu().float()
        want = loop(cell, *arguments)
        gradients = torch.autograd.grad(loss_of(want), list(cell.parameters()))
        for _ in range(2):
            scan.zero_grad()
            got = scan(*(x.to(device) for x in arguments))
            loss_of(got).backward()
            assert_close(got, want)
            assert_close([x.grad for x in scan.parameters()], gradients, 1e-2)


@pytest.mark.parametrize("scope", ["own", "global"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_replayed_call_runs_hooks(scope, kind):
    scan, (h, x), seen = recurc.compile(decay), vectors(), []
    arguments = h, x.requires_grad_(), 0.5
    scan(*arguments)
    owner, prefix = (scan, "") if scope == "own" else (nn.modules.module, "module_")
    with getattr(owner, f"register_{prefix}{kind}_hook")(lambda module, *_: seen.append(module)):
        loss_of(scan(*arguments)).backward()
    loss_of(scan(*arguments)).backward()
    assert seen == [scan]


def test_forward_and_the_call_of_all_modules_may_be_replaced(monkeypatch):
    scan, arguments = recurc.compile(decay), vectors(2)
    scan(*arguments)
    with monkeypatch.context() as patch:
        patch.setattr(nn.Module, "__call__", lambda *_: "called")
        assert scan(*arguments) == "called"
    scan.forward = lambda *_: "forwarded"
    assert scan(*arguments) == "forwarded"
    with pytest.raises(TypeError, match=r"CompiledStep.* unexpected keyword argument 'revert'"):
        recurc.compile(decay)(*arguments, revert=True)


RATE = None


def global_rate():
    return RATE


class Defaults:
    rate = None

    @property
    def through_a_property(self):
        return self.rate


@dataclasses.dataclass
class Config:
    rate: object = None


def holders():
    """Pairs of a function that reads a value, and one that replaces it."""
    variable, table, items, config, defaults = None, {}, [None], Config(), Defaults()
    space, module, name = types.SimpleNamespace(), types.ModuleType("options"), "rate"

    def set_variable(x):
        nonlocal variable
        variable = x

    def with_default(rate=None):
        return rate

    return {
        "variable": (lambda: variable, set_variable),
        "global": (global_rate, lambda x: globals().update(RATE=x)),
        "dict": (lambda: table["a"][0], lambda x: table.update(a=(x,))),
        "list": (lambda: items[-1], items.append),
        "dataclass": (lambda: config.rate, functools.partial(setattr, config, "rate")),
        "getattr": (lambda: getattr(space, name), functools.partial(setattr, space, "rate")),
        "module": (lambda: module.rate, functools.partial(setattr, module, "rate")),
        "class": (lambda: defaults.through_a_property, lambda x: setattr(Defaults, "rate", x)),
        "default": (with_default, lambda x: setattr(with_default, "__defaults__", (x,))),
    }


@pytest.mark.parametrize("holder", holders())
def test_a_replaced_value_is_seen(holder, traces):
    read, replace = holders()[holder]
    scan, (h, x) = recurc.compile(lambda h, x: decay(h, x, read())), vectors()
    for count, rate in enumerate((0.5, 0.25, torch.rand(3), torch.rand(3)), 1):
        replace(rate)
        for _ in range(3):
            assert_close(scan(h, x), loop(scan.step, h, x))
        assert len(traces) == count


def test_a_deleted_value_is_seen():
    table = {"rate": 0.5}
    scan, (h, x) = recurc.compile(lambda h, x: decay(h, x, table.get("rate", 0.25))), vectors()
    scan(h, x)
    table["other"] = table.pop("rate")
    assert_close(scan(h, x), loop(scan.step, h, x))


@pytest.mark.parametrize("kind", ["ndarray", "item", "attribute", "grad"])
def test_what_cannot_be_watched_is_traced_in_every_call(kind):
    array, tensor = np.array([0.5]), torch.tensor(0.5)
    tensor.rate = 0.5
    read = {
        "ndarray": lambda: array.item(),
        "item": lambda: tensor.item(),
        "attribute": lambda: tensor.rate,
        "grad": lambda: 0.5 if tensor.grad is None else 0.25,
    }[kind]
    scan, (h, x) = recurc.compile(lambda h, x: decay(h, x, read())), vectors()
    with pytest.warns(UserWarning, match=f"test_compiled.py:.* traced again in every call.*{kind}"):
        scan(h, x)
    array[0], tensor.rate, tensor.grad = 0.25, 0.25, tensor.fill_(0.25).clone()
    assert_close(scan(h, x), loop(scan.step, h, x))


@pytest.mark.parametrize("method", ["calls_self", "calls_this", "__call__"])
def test_a_method_may_call_its_module(method):
    class Decay(nn.Module):
        def forward(self, h, x):
            return decay(h, x, self.rate)

        def calls_self(self, h, x):
            return self(h, x)

        def calls_this(this, h, x):
            return this(h, x)

    module = Decay()
    scan = recurc.compile(getattr(module, method))
    for rate in (0.5, 0.25):
        module.rate = rate
        assert_close(scan(*vectors()), loop(module, *vectors()))


def test_closed_over_values_may_choose_entries_and_shapes():
    table, row, mask = torch.rand(2, 3), torch.tensor(0), torch.tensor([True, False])
    steps = (
        lambda h, x: decay(h, x, table[row]),
        lambda h, x: decay(h, x, table[mask].sum(0) / len(table[mask])),
    )
    scans, (h, x) = [*map(recurc.compile, steps)], vectors()
    for _ in range(2):
        for scan in scans * 2:
            assert_close(scan(h, x), loop(scan.step, h, x))
        row.fill_(1), mask.fill_(True)


def test_a_step_may_reach_its_own_compiled_step(traces):
    class Reflective(Layer):
        def __init__(self):
            super().__init__()
            del self.log

        def step(self, h, x):
            return decay(h, x, next(self.parameters()))

    layer = Reflective()
    for _ in range(3):
        assert_close(layer.scan(*vectors()), loop(layer.step, *vectors()))
    assert len(traces) == 1


def test_a_step_may_count_its_calls():
    calls = []

    def step(h, x):
        calls.append(1)
        return decay(h, x, 0.5)

    scan = recurc.compile(step)
    scan(*vectors())
    count = len(calls)
    assert_close(scan(*vectors()), loop(lambda h, x: decay(h, x, 0.5), *vectors()))
    assert len(calls) == count


def test_containers_and_pools(device):
    def step(state, x):
        h, out = decay(state["h"], x, 0.5)
        return {"h": h}, [out]

    scan, (h, x) = recurc.compile(step), (z.to(device) for z in vectors())
    slots, pool = recurc.Slots(torch.tensor([1], device=device)), torch.cat([h, h])
    in_place, want = recurc.compile(decay), h
    for _ in range(3):
        final, out = scan({"h": want}, x)
        assert isinstance(out, list)
        assert in_place(pool, x, 0.5, slots=slots)[0] is pool
        want = loop(lambda h, x: decay(h, x, 0.5), want, x)[0]
        assert_close((final["h"], pool), (want, torch.cat([h, want])))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_parameters_of_its_own(duplicate):
    layer, arguments = Layer(), vectors()
    before = layer(*arguments)
    other = duplicate(layer)
    other.rate.data.neg_()
    assert list(other.state_dict()) == ["rate"]
    assert_close(other(*arguments), loop(other.step, *arguments))
    assert_close(layer(*arguments), before, 0)


def test_it_is_saved_with_the_names_of_the_step(tmp_path):
    scan, (h, x, rate) = recurc.compile(decay), vectors(2)
    with pytest.raises(ValueError, match="has not been traced yet"):
        scan.save(tmp_path / "last.mlir")
    scan.save(tmp_path / "given.mlir", h, x, rate)
    want = scan(h, x, rate)
    scan.save(tmp_path / "last.mlir")
    assert (tmp_path / "given.mlir").read_text() == (tmp_path / "last.mlir").read_text()
    got = recurc.load(tmp_path / "last.mlir")(state=h, x=x, rate=rate)
    assert_close((got["final_state"], got["out0"]), want, 0)
    assert '"rate"' in recurc.explain(scan, h, x, rate)


ENTRIES = {"scan": lambda step: functools.partial(recurc.scan, step), "compile": recurc.compile}


def reversed_loop(h, x, rate):
    final, out = loop(decay, h, x.flip(1), rate)
    return final, out.flip(1)


@pytest.mark.parametrize("entry", ENTRIES)
def test_reverse(device, entry):
    scan, (h, x) = ENTRIES[entry](decay), vectors()
    for _ in range(2):
        arguments = h, x, torch.rand(1, 1, 2)
        compare(functools.partial(scan, reverse=True), reversed_loop, arguments, device)
        compare(scan, functools.partial(loop, decay), arguments, device)


@pytest.mark.parametrize("entry", ENTRIES)
def test_reverse_of_packed_sequences(device, entry):
    offsets = torch.tensor([1, 4, 4, 6], device=device, dtype=torch.int32)
    scan = functools.partial(ENTRIES[entry](decay), reverse=True, cu_seqlens=offsets)

    def by_hand(h, x, rate):
        first, last = (
            reversed_loop(h[[n]], x[:, part], rate[[n]])
            for n, part in ((0, slice(1, 4)), (2, slice(4, 6)))
        )
        outs = [x[:, :1] * 0, first[1], last[1], x[:, 6:] * 0]
        return torch.cat([first[0], h[[1]], last[0]]), torch.cat(outs, 1)

    arguments = torch.randn(3, 2, 3), torch.randn(1, 8, 2, 3), torch.rand(3, 1, 2)
    compare(scan, by_hand, arguments, device)
    # A meta tensor has no values, so this would fail if the host read the offsets.
    scan(*(x.to("meta") for x in arguments), cu_seqlens=offsets.to("meta"))
    with pytest.raises(ValueError, match="cu_seqlens"):
        scan(*arguments, cu_seqlens=torch.tensor([0, 20, -3, 5]))
