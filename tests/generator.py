"""Seeded random recurrences, and random calls to them.

A step is a list of moves: decays, writes, erasures and reads, in any order and spelling. Its
vectors are tokens, gated tokens, earlier tokens or running averages. Values stay bounded.
"""

import random

from test_steps import Value

INPUTS = {
    "q": "[B, T, H/Hq, K] random unit",
    "k": "[B, T, H/Hk, K] random unit",
    "v": "[B, T, H, V]",
    "z": "[B, T, H, V]",
    "g": "[B, T, H] as f32 random log_decay",
    "gk": "[B, T, H/Hk, K] as f32 random log_decay",
    "gv": "[B, T, H, V] as f32 random log_decay",
    "beta": "[B, T, H] random gate",
    "bk": "[B, T, H, K] random gate",
    "bv": "[B, T, H, V] random gate",
    "rate": "[H] as f32 random gate",
    "bias": "[H, K] as f32 random small",
    "skip": "[H, V] as f32",
}


class Step:
    def __init__(self, seed):
        self.random, self.lines, self.used = random.Random(seed), [], {}
        #: The axes and the next value of each state.
        self.states = {}
        state = Value(self.lines, "%state")
        moves = [self.write, self.read]
        moves += self.random.choices(
            [self.decay, self.decay, self.write, self.delta, self.erase, self.read],
            k=self.random.randint(0, 3),
        )
        self.random.shuffle(moves)
        kinds = "".join(
            {self.write: "w", self.erase: "e", self.delta: "ew"}.get(x, "") for x in moves
        )
        #: Whether a token may erase most of what it has just written, which leaves the rounding.
        self.cancels = "we" in kinds
        self.reads = []
        for move in moves:
            state = move(state)
        if self.random.random() < 0.08:
            state = state.math("tanh")
        self.states["state"] = self.random.choice(["K, V", "V, K"]), state
        self.out = self.output()

    def __getattr__(self, name):
        self.used[name] = INPUTS[name]
        return Value(self.lines, f"%{name}")

    def pick(self, *choices):
        return self.random.choice(choices)()

    def product(self, *factors):
        """In any order and grouping."""
        factors = list(factors)
        while len(factors) > 1:
            self.random.shuffle(factors)
            factors.append(factors.pop() * factors.pop())
        return factors[0]

    def fed(self, value, axis):
        """The value, or less often its last token or its running average."""
        if self.random.random() < 0.8 or len(self.states) == 2:
            return value
        old = Value(self.lines, f"%state.{len(self.states)}")
        is_delay = self.random.random() < 0.5
        new = value if is_delay else old + self.beta * (value - old)
        self.states[old.name[1:]] = axis, new
        return old * 0.5 if is_delay else new * 0.5

    def key(self):
        key = self.pick(
            lambda: self.k,
            lambda: self.k,
            lambda: self.q,
            lambda: self.k * self.bk,
            lambda: self.k / (self.k @ self.k + 0.1).math("sqrt"),
            lambda: (self.k + self.bias * 0.2) * 0.7,
        )
        return key

    def value(self):
        value = self.pick(
            lambda: self.v,
            lambda: self.v,
            lambda: self.v * self.bv,
            lambda: self.v.math("tanh") * self.beta,
            lambda: self.z - self.v,
        )
        return self.fed(value, "V")

    def decay(self, state):
        factor = self.pick(
            lambda: self.g.math("exp"),
            lambda: self.gk.math("exp"),
            lambda: self.gv.math("exp"),
            lambda: (self.g * self.rate).math("exp2"),
            lambda: (self.gk + self.g).math("exp"),
            lambda: state.op(f"rec.sigmoid {(self.beta + 2.0).name}"),
            lambda: state.op("rec.constant 0.9"),
            lambda: self.beta * 0.3 + 0.7,
        )
        return self.pick(
            lambda: self.product(state, factor), lambda: state - state * (-factor + 1.0)
        )

    def write(self, state):
        written = self.product(self.fed(self.key(), "K"), self.value())
        return self.pick(lambda: state + written, lambda: written + state, lambda: state - written)

    def recall(self, key, state):
        return self.pick(
            lambda: key @ state, lambda: state @ key, lambda: (key * state).reduce("sum")
        )

    def delta(self, state):
        key = self.key()
        return state + self.product(key, self.beta, self.value() - self.recall(key, state))

    def erase(self, state):
        key = self.key()
        return state - self.product(key, self.recall(key * self.beta, state))

    def read(self, state):
        self.reads.append(
            self.recall(self.pick(lambda: self.q, lambda: self.q + self.bias, self.key), state)
        )
        return state

    def output(self):
        out = self.reads[0]
        for other in self.reads[1:]:
            out = out + other * 0.5
        return self.pick(
            lambda: out,
            lambda: out,
            lambda: out + self.skip * self.v,
            lambda: out * out.op(f"rec.silu {self.z.name}"),
            lambda: (out * 0.1).math("tanh"),
            lambda: out * ((out * out).reduce("sum", "V") + 1.0).math("rsqrt"),
        )

    def spec(self):
        like = "v" if "v" in self.used else next(iter(self.used))
        lines = ["rec.func @generated heads(H = 2) features(K = 16, V = 16) {"]
        lines += [f'%{name} = rec.input "{name}" {shape}' for name, shape in self.used.items()]
        for name, (axes, _) in self.states.items():
            lines.append(f'%first.{name} = rec.input "{name}" [B, H, {axes}] default 0.0 as f32')
        carried = (f"%{name} : [{axes}] = %first.{name}" for name, (axes, _) in self.states.items())
        lines.append("".join(f"%last.{name}, " for name in self.states) + "%out =")
        lines += [f"rec.scan ({', '.join(carried)}) {{", *self.lines]
        lines.append(
            "rec.yield " + "".join(f"{x.name}, " for _, x in self.states.values()) + self.out.name
        )
        lines += ["}", f'rec.output "out" [B, T, H, V] = %out like "{like}"']
        for name, (axes, _) in self.states.items():
            lines.append(f'rec.output "final_{name}" [B, H, {axes}] = %last.{name}')
        return "\n".join([*lines, "}"])

    def call(self):
        """The dtype, what `make_inputs` takes, and what `run` does."""
        pick = self.random.choice
        sizes = {axis: pick([3, 8, 16, 16, 24, 32, 50, 64, 128]) for axis in "KV"}
        sizes["H"] = heads = pick([1, 2, 3, 4])
        for group in ("Hq", "Hk"):
            if any(group in shape for shape in self.used.values()):
                sizes[group] = pick([n for n in range(1, 5) if heads % n == 0])
        lengths = [pick([0, 1, 7, 16, 33, 64, 70, 131]) for _ in range(pick([1, 2, 3]))]
        lengths[0] = pick([20, 65, 100, 530])
        sizes |= pick([{"lengths": lengths[::-1]}, {"B": len(lengths), "T": lengths[0]}])
        sizes["without"] = pick([[], [], list(self.states)])
        settings = {
            "layout": pick(
                ["plain", "plain", "wide", "odd", "even", "shifted", "transposed", "reversed"]
            ),
            "form": pick(["auto"] * 6 + ["serial", "decode"]),
            "segments": pick([1, 1, 1, 3]),
        }
        return pick(["f32", "f32", "bf16", "bf16", "f16"]), sizes, settings
