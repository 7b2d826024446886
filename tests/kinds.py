"""Seeded random steps of each kind that has a form of its own, in several spellings.

generator.py draws the moves of one linear matrix. Here a kind fixes the structure, and the seed
picks how it is written, what else it has, and the call. Values stay bounded.
"""

import random

from test_steps import Value

INPUTS = {
    "q": "[B, T, H/Hq, K] random unit",
    "k": "[B, T, H, K] random unit",
    "x": "[B, T, H, K]",
    "v": "[B, T, H, V]",
    "z": "[B, T, H, V]",
    "unit_v": "[B, T, H, V] random unit",
    "g": "[B, T, H] as f32 random log_decay",
    "gk": "[B, T, H, K] as f32 random log_decay",
    "gv": "[B, T, H, V] as f32 random log_decay",
    "gn": "[B, T, H, N] as f32 random log_decay",
    "beta": "[B, T, H] random gate",
    "eta": "[B, T, H] random gate",
    "coin": "[B, T, H] random gate",
    "bv": "[B, T, H, V] random gate",
    "s": "[B, T, H]",
    "kn": "[B, T, H, N] random unit",
    "qn": "[B, T, H, N] random unit",
    "theta": "[B, T, H, N] random small",
    "rate": "[H, V] as f32 random gate",
    "weight": "[H, K, V] random unit",
    "keys": "[B, T, H, N, K] random unit",
    "values": "[B, T, H, N, V]",
    "rates": "[B, T, H, N] random gate",
    "short": "[B, T, H, N] random gate",
    "rows": "[B, T, H, R] random gate",
    "back": "[H, N, V] random unit",
    "mixing": "[B, T, H, V, N, R] random gate",
}
#: By name: the method of Kind that writes the step, and the form that it must get.
KINDS = {}


def kind(form):
    def register(method):
        KINDS[method.__name__] = method, form
        return method

    return register


class Kind:
    #: What `call` draws its dtype from.
    dtypes = ("f32", "bf16", "bf16", "f16")

    def __init__(self, name, seed):
        self.random, self.lines, self.used = random.Random(f"{name} {seed}"), [], {}
        self.axes, self.next = {}, {}
        pick = self.random.choice
        self.sizes = {"K": pick([16, 24, 32, 64]), "V": pick([16, 32, 40, 50]), "N": pick([12, 16])}
        self.out_axes = "V"
        method, self.form = KINDS[name]
        self.out = method(self)

    def __getattr__(self, name):
        self.used[name] = INPUTS[name]
        return Value(self.lines, f"%{name}")

    # Pieces of steps

    def pick(self, *choices):
        return self.random.choice(choices)()

    def op(self, text):
        return Value(self.lines, "").op(text)

    def state(self, axes):
        name = f"state.{len(self.axes)}"
        self.axes[name] = axes
        return Value(self.lines, f"%{name}")

    def carry(self, state, value):
        self.next[state.name[1:]] = value
        return value

    def number(self, value):
        return self.op(f"rec.constant {value:.3f}")

    def where(self, condition, first, second):
        return self.op(f"arith.select {condition.name}, {first.name}, {second.name} : f32")

    def compare(self, how, x, y):
        return self.op(f"arith.cmpf {how}, {x.name}, {y.name} : f32")

    def sometimes(self):
        return self.compare("ogt", self.coin, self.number(0.8))

    def dot(self, x, y, axis):
        return self.pick(
            lambda: self.op(f"rec.contract {x.name}, {y.name} over {axis}"),
            lambda: self.op(f"rec.contract {y.name}, {x.name} over {axis}"),
            lambda: (x * y).reduce("sum", axis),
        )

    def moved(self, x, source, target, shift=0):
        """y[i] = x[i + shift], or 0, as a trace writes slices and joins."""
        wanted = self.op(f"rec.index {target}") + float(shift)
        mask = self.compare("oeq", self.op(f"rec.index {source}"), wanted)
        return self.where(mask, x, self.number(0)).reduce("sum", source)

    def matrix(self, first="K", second="V"):
        return self.state(self.random.choice([f"{first}, {second}", f"{second}, {first}"]))

    def delta(self, state):
        return self.pick(
            lambda: state + self.k * (self.beta * (self.v - self.dot(self.k, state, "K"))),
            lambda: state - (self.k * self.beta) * (self.dot(self.k, state, "K") - self.v),
        )

    def written(self, state):
        return self.pick(lambda: state + self.k * self.v, lambda: self.delta(state))

    def decayed(self, state):
        return self.pick(
            lambda: state * self.g.math("exp"), lambda: self.gk.math("exp") * state, lambda: state
        )

    def finished(self, out):
        return self.pick(
            lambda: out,
            lambda: out * self.op(f"rec.silu {self.z.name}"),
            lambda: out * ((out * out).reduce("sum", "V") + 1.0).math("rsqrt"),
        )

    # Matrix states

    @kind("chunked")
    def select(self):
        old, when, zero = self.matrix(), self.sometimes(), self.number(0)
        new = self.pick(
            lambda: self.written(self.decayed(self.where(when, zero, old))),
            lambda: self.where(when, old, self.written(self.decayed(old))),
            lambda: self.decayed(old) + self.where(when, zero, self.k * self.v),
            lambda: self.where(when, self.k * self.v, self.written(old)),
            lambda: old + self.k * self.where(when, zero, self.v - self.dot(self.k, old, "K")),
            lambda: old + (self.k * self.v - old) * (self.beta * 0.2),
        )
        return self.finished(self.dot(self.q, self.carry(old, new), "K"))

    @kind("chunked")
    def independent(self):
        first, second = self.state("K, V"), self.state("K, V")
        first = self.carry(first, self.written(self.decayed(first)))
        second = self.carry(second, second * 0.9 + self.x * self.z * 0.1)
        return self.pick(
            lambda: self.dot(self.q, first + second * self.beta, "K"),
            lambda: self.dot(self.q, first, "K") * self.dot(self.k, second, "K").math("tanh"),
        )

    @kind("chunked")
    def stacked(self):
        """Gated slot attention, or a second memory that stores what the first one reads."""
        f = self.gn.math("exp")
        slots, values = self.matrix("K", "N"), self.matrix("N", "V")
        slots = self.carry(slots, slots * f + self.k * (-f + 1.0))
        scores = self.dot(self.q, slots, "K").math("exp")
        weights = scores / scores.reduce("sum", "N")
        key, reader = self.random.choice([(-f + 1.0, weights), (weights, self.qn)])
        return self.dot(reader, self.carry(values, f * values + key * self.v), "N")

    @kind("chunked")
    def momentum(self):
        memory, old = self.state("K, V"), self.state("K, V")
        eta = self.eta * 0.5
        error = self.pick(
            lambda: self.dot(self.k, memory, "K") - self.v,
            lambda: self.dot(self.k, memory + old * eta, "K") - self.v,
            lambda: self.v,
        )
        step = self.k * (self.beta * 0.3 * error)
        new = self.carry(old, old * eta - step)
        inflow = self.pick(lambda: new, lambda: old * 0.5, lambda: new * self.beta - step)
        memory = self.carry(memory, memory * self.g.math("exp") + inflow)
        return self.finished(self.dot(self.q, self.pick(lambda: memory, lambda: memory + new), "K"))

    @kind("chunked")
    def normalizer(self):
        matrix, vector = self.matrix(), self.state("K")
        key, reader = self.k.math("exp"), self.q.math("exp")
        keep, gain = self.g.math("exp"), self.beta
        if self.random.random() < 0.6:  # mLSTM's running maximum
            top = self.state("")
            new = self.carry(top, (top + self.g).binary("maximumf", self.s))
            new = self.pick(lambda: new, lambda: self.op(f"rec.detach {new.name}"))
            keep, gain = (top + self.g - new).math("exp"), (self.s - new).math("exp")
        matrix = self.carry(matrix, matrix * keep + key * self.v * gain)
        vector = self.carry(vector, keep * vector + gain * key)
        return self.dot(reader, matrix, "K") / (self.dot(reader, vector, "K").math("absf") + 1.0)

    @kind("chunked")
    def row_decay(self):
        old, rows, keys = self.matrix(), self.gv.math("exp"), self.gk.math("exp")
        new = self.pick(
            lambda: self.delta(old * rows),
            lambda: self.delta(old * rows * self.g.math("exp")),
            lambda: self.written(old * (keys * rows)),
            lambda: self.written(rows * (keys * old)),
        )
        return self.finished(self.dot(self.q, self.carry(old, new), "K"))

    @kind("chunked")
    def both_axes(self):
        """Oja's rule, or a read of what another read gives."""
        old = self.matrix()
        kept, v = old * self.g.math("exp"), self.unit_v
        if self.random.random() < 0.5:
            new = kept + (self.k - self.dot(kept, v, "V")) * self.beta * v
            return self.dot(self.q, self.carry(old, new), "K")
        new = self.carry(old, kept + self.k * v)
        return self.dot(self.dot(new, self.v, "V").math("tanh"), new, "K")

    @kind("chunked")
    def joined_keys(self):
        """Keys that are joined from halves, which may turn by a running angle."""
        half = self.sizes["N"]
        self.sizes["K"] = 2 * half + self.random.choice([0, 0, 3])
        if self.random.random() < 0.6:
            angle = self.state("N")
            angle = self.carry(angle, angle + self.theta)
            cosine, sine = angle.math("cos"), angle.math("sin")
        else:
            cosine, sine = self.theta + 1.0, self.number(0.5)

        def key(x):
            return self.moved(x * cosine, "N", "K") + self.moved(x * sine, "N", "K", -half)

        old = self.matrix()
        kept, turned = old * self.g.math("exp"), key(self.kn) * 0.7
        update = self.pick(lambda: self.v, lambda: self.v - self.dot(turned, kept, "K"))
        new = self.carry(old, kept + turned * update)
        return self.finished(self.dot(key(self.qn), new, "K"))

    @kind("chunked")
    def complex_decay(self):
        real, imaginary = self.state("K, V"), self.state("K, V")
        size = self.pick(lambda: self.gk, lambda: self.g).math("exp")
        size = self.pick(lambda: size, lambda: self.where(self.sometimes(), self.number(0), size))
        angle = self.pick(lambda: self.x, lambda: self.s, lambda: self.z)
        cosine, sine = size * angle.math("cos"), angle.math("sin") * size
        kept = imaginary * cosine
        written = self.pick(lambda: kept, lambda: self.k * self.z + kept)
        turned = self.carry(imaginary, sine * real + written)
        new = self.carry(real, cosine * real - sine * imaginary + self.k * self.v)
        return self.dot(self.q, self.pick(lambda: new, lambda: new - turned, lambda: real), "K")

    @kind("chunked")
    def three_axes(self):
        self.sizes["N"] = 2
        old = self.state("N, K, V")
        new = self.carry(old, old * self.gn.math("exp") + self.keys * self.v)
        return self.dot(self.q, new, "K").reduce("sum", "N")

    @kind("chunked")
    def successive_writes(self):
        """DeltaProduct: each of a token's writes reads what those before it have written."""
        count = self.sizes["N"] = self.random.choice([2, 2, 3])
        old = self.matrix()
        new = self.pick(lambda: self.decayed(old), lambda: old * self.beta)
        if "beta" in self.used:
            # In f16 the backward pass has no subtokens, and four scans do not take a plain gate.
            self.dtypes = ("f32", "bf16", "bf16", "bf16")
        style = self.random.choice(["update", "two products", "other eraser", "rate of erasing"])
        for number in range(count):
            is_own = self.compare("oeq", self.op("rec.index N"), self.number(number))
            key, value, rate = (
                self.where(is_own, x, self.number(0)).reduce("sum", "N")
                for x in (self.keys, self.values, self.rates)
            )
            read = self.dot(key * 0.8 + self.k * 0.2 if style == "other eraser" else key, new, "K")
            if style == "two products":
                new = new - key * rate * read + key * value * rate
            elif style == "rate of erasing":
                new = new + key * (value - read * rate)
            else:
                new = new + key * (rate * (value - read))
        return self.finished(self.dot(self.q, self.carry(old, new), "K"))

    @kind("chunked")
    def feature_map(self):
        """Based: keys that are a vector and its outer product with another, and a normalizer."""
        size = self.sizes["N"] = self.sizes["R"] = self.random.choice([4, 6, 9])
        self.sizes["K"] = size * size + size + self.random.choice([0, 1])

        def features(x):
            place = self.op("rec.index R") * float(size) + self.op("rec.index N") + float(size)
            mask = self.compare("oeq", place, self.op("rec.index K"))
            products = self.where(mask, x * self.rows, self.number(0))
            return self.moved(x, "N", "K") + products.reduce("sum", "R").reduce("sum", "N")

        key, reader = features(self.kn), features(self.qn)
        keep = self.pick(lambda: self.g.math("exp"), lambda: self.number(1))
        matrix, vector = self.matrix(), self.state("K")
        matrix = self.carry(matrix, matrix * keep + key * self.v)
        total = self.dot(reader, self.carry(vector, vector * keep + key), "K")
        return self.dot(reader, matrix, "K") * (total * total + 25.0).math("rsqrt")

    @kind("chunked")
    def turned_halves(self):
        """Keys and readers whose two halves turn into each other by a running phase."""
        half = self.sizes["N"]
        self.sizes["K"] = 2 * half + self.random.choice([0, 0, 3])
        before = self.state("N")
        after = self.carry(before, before + self.theta * self.s)
        angle = self.random.choice([before, after])
        cosine, sine = angle.math("cos"), angle.math("sin")
        sine = self.pick(lambda: sine, lambda: -sine)

        def turned(a, b):
            return self.pick(
                lambda: (
                    self.moved(a * cosine - b * sine, "N", "K")
                    + self.moved(sine * a + cosine * b, "N", "K", -half)
                ),
                lambda: (
                    self.moved(b * cosine + a * sine, "N", "K", -half)
                    - self.moved(b * sine + cosine * -a, "N", "K")
                ),
            )

        old, key = self.matrix(), turned(self.kn * 0.7, self.short * 0.2)
        kept = old * self.g.math("exp")
        update = self.pick(lambda: self.v, lambda: self.v - self.dot(key, kept, "K"))
        new = self.carry(old, kept + key * update)
        return self.finished(self.dot(turned(self.qn, self.rates * 0.2), new, "K"))

    @kind("chunked")
    def projections(self):
        """Weights before or after a state, as S5 has."""
        self.sizes["N"] = 16
        projected = self.dot(self.weight, self.v, "V")
        if self.random.random() < 0.5:
            old = self.state("K")
            new = self.carry(old, old * self.gk.math("exp") + projected)
            return self.finished(self.dot(new, self.weight, "K"))
        old = self.matrix("K", "N")
        new = self.carry(old, self.decayed(old) + projected * self.kn)
        return self.dot(self.dot(self.q, new, "K").math("tanh"), self.back, "N")

    @kind("chunked")
    def exponent_of_sum(self):
        old = self.matrix()
        exponent = self.pick(
            lambda: self.gk + self.gv,
            lambda: (self.gk + 100.0) + (self.gv - 100.0),
            lambda: (self.gk - self.rate) * self.beta + self.g,
        )
        new = self.carry(old, self.written(old * exponent.math("exp")))
        return self.finished(self.dot(self.q, new, "K"))

    @kind("chunked")
    def plain_gates(self):
        """A decay along V that is no exponential, with feedback or beside one along K."""
        old, rows = (
            self.matrix(),
            self.pick(lambda: self.bv * 0.8 + 0.2, lambda: self.bv * -0.5 - 0.4),
        )
        new = self.pick(
            lambda: self.delta(old * rows),
            lambda: self.delta(old * rows * (self.eta * 0.5 + 0.5)),
            lambda: self.written(old * (rows * (self.k * 0.3 + 0.7))),
        )
        return self.finished(self.dot(self.q, self.carry(old, new), "K"))

    # Diagonal states

    @kind("streaming")
    def blocks(self):
        """A state whose two columns are mixed by a small matrix for each channel."""
        self.sizes["N"] = self.sizes["R"] = 2
        old = self.matrix("V", "N")
        mixed = self.dot(self.mixing * 0.5, old, "N")
        mask = self.compare("oeq", self.op("rec.index R"), self.op("rec.index N"))
        new = self.where(mask, mixed, self.number(0)).reduce("sum", "R") + self.values
        return self.dot(self.carry(old, new), self.short, "N")

    @kind("streaming")
    def diagonal(self):
        self.sizes["V"] = self.random.choice([16, 40, 50, 128, 200])
        old, gate = self.state("V"), self.bv
        new = self.pick(
            lambda: old + (self.v - old) * gate,
            lambda: old * (self.rate * self.beta) + self.v,
            lambda: self.where(self.sometimes(), self.v, old * gate + self.z),
            lambda: self.where(self.sometimes(), old, (old - self.v) / (gate + 1.0)),
            lambda: self.v,
        )
        self.carry(old, new)
        if self.random.random() < 0.3:
            self.out_axes = ""
            return self.dot(new + old, self.z, "V")
        return self.finished(new * 0.5 + old)

    @kind("streaming")
    def coupled(self):
        real, imaginary = self.state("V"), self.state("V")
        cosine, sine = self.bv * self.z.math("cos"), self.bv * self.z.math("sin")
        self.carry(imaginary, sine * real + cosine * imaginary)
        return self.carry(real, cosine * real - sine * imaginary + self.v)

    @kind("streaming")
    def running_maximum(self):
        top, total = self.state("V"), self.state("V")
        sign, name = self.random.choice([(1.0, "maximumf"), (-1.0, "minimumf")])
        moved = top + self.gv * sign
        new = self.carry(top, moved.binary(name, self.z))
        old_weight, weight = (((x - new) * sign).math("exp") for x in (moved, self.z))
        return self.carry(total, total * old_weight + weight * self.v)

    @kind("streaming")
    def scalar(self):
        old, self.out_axes = self.state(""), ""
        return self.carry(old, old * self.beta + self.s)

    # Steps that stay serial

    @kind("serial")
    def weights(self):
        self.sizes["K"] = self.sizes["V"] = self.random.choice([24, 256, 300])
        old = self.state("K")
        out = (self.dot(old, self.weight, "K") * 0.5 + self.v).math("tanh")
        self.carry(old, self.moved(out, "V", "K"))
        return out

    @kind("serial")
    def nonlinear_read(self):
        self.sizes["K"], self.sizes["V"] = self.random.choice([(16, 24), (64, 128), (320, 256)])
        old = self.matrix()
        error = self.dot(self.k, old, "K") - self.v
        error = error * ((error * error).reduce("sum", "V") + 1.0).math("rsqrt")
        return self.dot(self.q, self.carry(old, old - self.k * (self.beta * error)), "K")

    @kind("serial")
    def products(self):
        old, self.out_axes = self.matrix(), "N, V"
        error = (self.dot(self.keys, old, "K") - self.values).math("tanh")
        new = self.carry(old, old * 0.9 - self.dot(self.keys, error * 0.1, "N"))
        return self.dot(self.keys, self.pick(lambda: old, lambda: new), "K")

    # The spec and its call

    def spec(self):
        def shape(*axes):
            return f"[{', '.join(x for x in axes if x)}]"

        features = ", ".join(f"{name} = {size}" for name, size in self.sizes.items())
        like = next(name for name, text in self.used.items() if "as f32" not in text)
        lines = [f"rec.func @generated heads(H = 2) features({features}) {{"]
        lines += [f'%{name} = rec.input "{name}" {text}' for name, text in self.used.items()]
        for name, axes in self.axes.items():
            lines.append(f'%first.{name} = rec.input "{name}" {shape("B, H", axes)} as f32')
        carried = (f"%{name} : [{axes}] = %first.{name}" for name, axes in self.axes.items())
        lines.append("".join(f"%last.{name}, " for name in self.axes) + "%out =")
        lines += [f"rec.scan ({', '.join(carried)}) {{", *self.lines]
        yielded = [*(self.next[x] for x in self.axes), self.out]
        lines.append(f"rec.yield {', '.join(x.name for x in yielded)}")
        lines += ["}", f'rec.output "out" {shape("B, T, H", self.out_axes)} = %out like "{like}"']
        for name, axes in self.axes.items():
            lines.append(f'rec.output "final_{name}" {shape("B, H", axes)} = %last.{name}')
        # A spec may not declare an axis that no tensor has.
        tensors = " ".join([*self.used.values(), *self.axes.values()])
        kept = (f"{name} = {size}" for name, size in self.sizes.items() if name in tensors)
        return "\n".join([*lines, "}"]).replace(features, ", ".join(kept))

    def call(self):
        """The dtype, what `make_inputs` takes, and what `run` does."""
        pick = self.random.choice
        sizes = {"H": pick([1, 2, 3]) if self.out_axes else pick([2, 37])}
        if "q" in self.used:
            sizes["Hq"] = pick([1, sizes["H"]])
        longest = {"chunked": [20, 65, 150], "streaming": [20, 150, 530], "serial": [5, 19, 37]}
        lengths = [pick(longest[self.form]), *self.random.choices([0, 1, 7], k=pick([0, 1]))]
        sizes |= pick([{"lengths": lengths[::-1]}, {"B": len(lengths), "T": lengths[0]}])
        layout = pick(["plain", "plain", "plain", "wide", "odd", "shifted", "transposed"])
        return pick(self.dtypes), sizes, {"layout": layout}
