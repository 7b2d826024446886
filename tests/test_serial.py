"""Seeded random serial steps: the panel kernel's homes and carried state, and each backward route.

RECURC_SEEDS=FIRST:END picks the seeds of a run of your own.
"""

import random

import numpy as np
import pytest
from harness import check, chosen_seeds, make_inputs, run
from kinds import Kind
from test_gradients import check_gradients, with_gradients

#: What the purpose of one stage says, in each backward route.
RECORDED, REPLAYED, DIVIDED = "each token's reads", "each span's start", "the remaining gradients"


class Step(Kind):
    """Each method that `KINDS` lists writes a step, and sets `route` to its backward route."""

    KINDS = ("minibatch", "recurrent_weights", "inner_loss", "channels")

    def __init__(self, name, seed):
        self.random, self.lines, self.used = random.Random(f"{name} {seed}"), [], {}
        self.axes, self.next, self.sizes = {}, {}, {}
        self.form, self.out_axes, self.route = "serial", "V", RECORDED
        self.out = getattr(self, name)()

    def mean(self, x, axis):
        return x.reduce("sum", axis) * (1 / self.sizes[axis])

    def normalized(self, x):
        centered = x - self.mean(x, "V")
        return centered * (self.mean(centered * centered, "V") + 1.0).math("rsqrt")

    def softmax(self, x):
        powers = (x - self.op(f"rec.detach {x.reduce('max', 'V').name}")).math("exp")
        return powers / powers.reduce("sum", "V")

    def mixed(self, x, *others):
        """A bounded function of x that mixes its entries along V, or by one of the `others`."""
        for _ in range(self.random.choice([1, 2])):
            x = self.pick(
                lambda x=x: self.normalized(x) * self.rate,
                lambda x=x: self.softmax(x) + x.math("tanh"),
                lambda x=x: self.where(self.sometimes(), self.normalized(x), x.math("sin")),
                *(lambda x=x, other=other: other(x) for other in others),
            )
        return x

    def kept(self, state):
        """The state as the next token gets it. Only a decay that has a gradient needs a replay."""

        def decayed():
            self.route = REPLAYED
            return state * self.g.math("exp")

        return self.pick(
            lambda: state,
            lambda: state * 0.9,
            lambda: self.where(self.sometimes(), self.number(0), state),
            decayed,
        )

    def minibatch(self):
        """Sizes of one panel and of several, with states that are small, carried and too large."""
        keys, values = self.random.choice(
            [(24, 40), (64, 64), (128, 128), (70, 100), (128, 40), (40, 200), (256, 48), (130, 129)]
        )
        self.sizes = {"K": keys, "V": values, "N": self.random.choice([12, 16, 16, 20])}
        old, bias = self.matrix(), self.state("V")
        error = self.mixed(
            self.dot(self.keys, old, "K") + bias - self.values,
            lambda x: (x - self.mean(x, "N")).math("tanh"),
            lambda x: x.math("tanh") * self.dot(self.qn, self.mean(x, "V"), "N").math("cos"),
        )
        error = error * self.kn * 0.2
        write = self.dot(self.keys, error, "N")
        new = self.carry(old, self.pick(lambda: self.kept(old) - write, lambda: -write + old))
        self.carry(bias, bias - self.mean(error, "N"))
        read = self.pick(lambda: old, lambda: new)
        self.out_axes = self.random.choice(["N, V", "N, V", "N, K", "V"])
        if self.out_axes == "N, K":
            return self.dot(self.values, read, "V")
        if self.out_axes == "V":
            return self.dot(self.q, read, "K") + self.mean(error, "N")
        return self.mixed(self.dot(self.keys * self.kn, read, "K") + error)

    def recurrent_weights(self):
        """Weights that are small, that fit in shared memory, and that do not."""
        self.sizes["K"] = self.sizes["V"] = self.random.choice([12, 40, 64, 128, 133, 384])
        hidden, cell = self.state("K"), self.state("V")
        read = self.dot(hidden, self.weight, "K") * 0.5
        gate = self.pick(lambda: self.bv, lambda: self.op(f"rec.sigmoid {(read * self.z).name}"))
        out = self.carry(cell, gate * cell + self.mixed(read + self.v)).math("tanh")
        self.carry(hidden, self.pick(lambda: self.moved(out, "V", "K"), lambda: self.back(out)))
        return out

    def back(self, x):
        return (self.dot(x, self.weight, "V") * 0.5).math("tanh")

    def inner_loss(self):
        """A step for each token, in the serial kernel or too large for it."""
        keys, values = self.random.choice([(16, 24), (40, 32), (64, 128), (70, 50), (260, 256)])
        self.sizes = {"K": keys, "V": values}
        old = self.matrix()
        error = self.mixed(self.dot(self.k, old, "K") - self.v)
        write = self.pick(
            lambda: self.k * (self.beta * error),
            lambda: (self.k * error) * self.beta,
            lambda: (self.k * error).math("tanh"),
        )
        new = self.carry(old, self.kept(old) - write * 0.5)
        return self.finished(self.dot(self.q, self.pick(lambda: old, lambda: new), "K"))

    def channels(self):
        """No op mixes the entries along V, which is longer than a block's share."""
        keys, values = self.random.choice([(16, 64), (16, 70), (4, 128), (7, 33), (32, 96)])
        self.sizes, self.route = {"K": keys, "V": values}, DIVIDED
        old = self.matrix()
        decay = self.pick(
            lambda: (self.gv * self.weight.math("exp")).math("exp"),
            lambda: (self.weight * self.rate).math("cos") * self.beta,
            lambda: -(self.bv * (self.k * self.k)) + 1.0,
        )
        new = old * decay + self.k * self.v
        new = self.pick(
            lambda: new,
            lambda: new.math("tanh"),
            lambda: new - self.k * self.dot(self.k, new, "K").math("tanh"),
            lambda: self.where(self.sometimes(), old, new),
        )
        return self.dot(self.q, self.carry(old, new), "K") + self.v * self.rate


def purposes(plan):
    return " | ".join(step["purpose"] for step in plan["steps"])


def check_step(target, name, seed):
    step = Step(name, seed)
    spec, (dtype, sizes, settings) = step.spec(), step.call()
    settings["form"] = "serial"
    inputs = make_inputs(spec, dtype, seed=seed, **sizes)
    check(spec, inputs, target, **settings)
    plan = check_gradients(spec, with_gradients(spec, inputs), (), target, dtype, **settings)
    # The CPU, which gives the reference, always replays.
    assert target == "cpu" or step.route in purposes(plan)


@pytest.mark.for_gpus
@pytest.mark.parametrize("seed", chosen_seeds(quick=4, total=40))
@pytest.mark.parametrize("name", Step.KINDS)
def test_outputs_gradients_and_routes(target, name, seed):
    check_step(target, name, seed)


@pytest.mark.core
@pytest.mark.for_gpus
@pytest.mark.parametrize(
    ("name", "seed"),
    [("minibatch", 4), ("recurrent_weights", 4), ("inner_loss", 1), ("channels", 3)],
)
def test_small_cases(target, name, seed):
    """These seeds draw sizes that a software device takes in seconds."""
    check_step(target, name, seed)


@pytest.mark.parametrize("name", Step.KINDS)
def test_a_sequence_has_the_same_bits_alone_and_packed(gpu, name):
    spec = Step(name, 0).spec()
    heads = {"Hq": 1} if "Hq" in spec else {}
    packed = with_gradients(spec, make_inputs(spec, "bf16", lengths=[18, 0, 5], H=1, **heads))

    def first_sequence(tensors):
        states = {k: x[:1] for k, x in tensors.items() if "state" in k}
        return states | {k: x[:, :18] for k, x in tensors.items() if x.shape[:2] == (1, 23)}

    alone = {k: x for k, x in packed.items() if k != "cu_seqlens"} | first_sequence(packed)
    want = run(spec, alone, gpu, backward=True, form="serial")
    got = first_sequence(run(spec, packed, gpu, backward=True, form="serial"))
    assert "grad_state.0" in got
    for tensor, gradient in got.items():
        np.testing.assert_array_equal(gradient, want[tensor], tensor)
