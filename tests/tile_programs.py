"""Random tile kernels in program order, and what that order means.

A program has a few roles, which pass 64 by 64 matrices of small integers through buffers. Every
value is reduced modulo a prime, so all the arithmetic is exact.
"""

import contextlib
import itertools

import numpy as np

SIDE, MODULUS, TURNS = 64, 17, 3
TILE = 'tensor<64x64xf32, #tile.axes<"I", "J">>'
VECTOR = 'tensor<64xf32, #tile.axes<"{}">>'
MATRIX = '!tile.buffer<bf16, "{}" 64, "{}" 64>'
BUFFER = MATRIX.format("I", "J")
WINDOW = "!tile.window<bf16>"


class Program:
    """Each statement is both lines of IR and a function that changes a dictionary of arrays."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.roles = {f"role{i}": int(self.pick([1, 2, 4, 4])) for i in range(self.pick([1, 2, 3]))}
        self.lines, self.steps, self.names = [], [], itertools.count()
        #: The buffers and each role's tiles that are in scope, and the turns of the open loops.
        self.buffers, self.tiles, self.turn = [], {role: [] for role in self.roles}, "%c0"
        self.outputs, self.depth = 0, 0
        self.fetch()
        self.statements(12)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def define(self, text):
        name = f"%v{next(self.names)}"
        self.lines.append(f"{name} = {text}")
        return name

    def text(self):
        roles = self.roles | {"load": 1}
        listed = ", ".join(f'#tile.role<"{name}", warps = {n}>' for name, n in roles.items())
        maps = "".join(f", %out{warps}_map: !llvm.ptr" for warps in (1, 2, 4))
        return "\n".join(
            [
                "gpu.module @kernels {",
                f"gpu.func @random(%in: !llvm.ptr, %in_map: !llvm.ptr{maps}, %turns: i32) kernel",
                f"attributes {{tile.roles = [{listed}]}} {{",
                *(f"%c{n} = arith.constant {n} : i32" for n in range(TURNS + 1)),
                f"%side = arith.constant {SIDE} : i32",
                *(f"%by{n} = arith.constant {n} : i64" for n in (1, SIDE, SIDE**2)),
                f"%modulus = arith.constant {MODULUS} : i32",
                f"%moduli = tile.splat %modulus : i32 to {TILE.replace('f32', 'i32')}",
                *self.lines,
                "gpu.return }}",
            ]
        )

    def evaluate(self, inputs):
        """Takes a matrix for each turn of two nested loops, and returns that many for each send."""
        values = {"%c0": 0, "in": inputs}
        values["out"] = np.zeros((max(self.outputs, 1), *inputs.shape))
        for step in self.steps:
            step(values)
        return values["out"]

    def statements(self, count):
        kinds = [self.load, self.product, self.store, self.store, self.store_new, self.send]
        kinds += [self.add_sums, self.add]
        for _ in range(count):
            if self.random.random() < 0.2 and self.depth < 2:
                self.pick([self.loop, self.loop, self.branch])()
            else:
                self.pick(kinds)(self.pick(list(self.roles)))

    @contextlib.contextmanager
    def nested(self):
        """Gives the list of the inner steps."""
        outer = (
            self.steps,
            list(self.buffers),
            {r: list(x) for r, x in self.tiles.items()},
            self.turn,
        )
        self.steps = []
        self.depth += 1
        yield self.steps
        self.depth -= 1
        self.steps, self.buffers, self.tiles, self.turn = outer

    def loop(self):
        role, outer_turn = self.pick(list(self.roles)), self.turn
        start, index, carried = self.tile(role), *(f"%v{next(self.names)}" for _ in range(2))
        result = self.define(
            f"scf.for {index} = %c0 to %turns step %c1 iter_args({carried} = {start})"
            f" -> ({TILE}) : i32 {{"
        )
        with self.nested() as body:
            first = self.define(f"arith.muli {outer_turn}, %c{TURNS} : i32")
            turn = self.turn = self.define(f"arith.addi {first}, {index} : i32")
            self.tiles[role].append(carried)
            if self.random.random() < 0.7:
                self.fetch()
            self.statements(7)
            last = self.tiles[role][-1]
        self.lines.append(f"scf.yield {last} : {TILE} }}")
        self.tiles[role].append(result)

        def run(values):
            values[carried] = values[start]
            for i in range(TURNS):
                values[turn] = values[outer_turn] * TURNS + i
                for step in body:
                    step(values)
                values[carried] = values[last]
            values[result] = values[carried]

        self.steps.append(run)

    def branch(self):
        turn = self.turn
        parity = self.define(f"arith.remui {turn}, %c2 : i32")
        self.lines.append(f"scf.if {self.define(f'arith.cmpi eq, {parity}, %c0 : i32')} {{")
        depth = self.depth
        with self.nested() as body:
            # A loop would bring a ring, which a branch cannot have.
            self.depth = 2
            self.statements(3)
            self.depth = depth + 1
        self.lines.append("}")
        self.steps.append(lambda values: values[turn] % 2 == 0 and [x(values) for x in body])

    def assign(self, name, compute):
        self.steps.append(lambda values: values.update({name: compute(values)}))
        return name

    def new_buffer(self, slots):
        ring = f'{{ring = "ring{len(self.lines)}", slots = {slots}}}' if slots else ""
        self.buffers.append(self.define(f"tile.alloc {ring} : {BUFFER}"))
        return self.buffers[-1]

    def window(self, turn):
        wide = self.define(f"arith.extui {turn} : i32 to i64")
        offset = self.define(f"arith.muli {wide}, %by{SIDE**2} : i64")
        return self.define(
            f'tile.window %in[{offset}] ["I", "J"] origins(%c0, %c0) sizes(%side, %side)'
            f' strides(%by{SIDE}, %by1) {{vectorAxis = "J", width = 8 : i32}}'
            f" : !llvm.ptr to {WINDOW}"
        )

    def fetch(self):
        buffer, turn = self.new_buffer(self.pick([1, 2])), self.turn
        if self.random.random() < 0.5:
            source, kind = f"tile.fetch_mapped %in_map[%c0, %c0, {turn}]", "!llvm.ptr"
        else:
            source, kind = f"tile.fetch {self.window(turn)}", WINDOW
        self.lines.append(f'{source}, {buffer} {{tile.role = "load"}} : {kind} to {BUFFER}')
        self.assign(buffer, lambda values: values["in"][values[turn]])
        self.load(self.pick(list(self.roles)), buffer)

    def view(self, buffer, first, second):
        """The buffer as it is or transposed, its type, and how to get that matrix."""
        is_transposed = self.random.random() < 0.3
        kind = MATRIX.format(*((second, first) if is_transposed else (first, second)))
        name = self.define(f"tile.alias {buffer} : {BUFFER} to {kind}")
        return name, kind, np.transpose if is_transposed else np.asarray

    def keep(self, role, name, compute):
        self.tiles[role].append(self.assign(name, compute))
        return name

    def keep_reduced(self, role, name, compute):
        integers = TILE.replace("f32", "i32")
        whole = self.define(f"arith.fptosi {name} : {TILE} to {integers}")
        rest = self.define(f"arith.remui {whole}, %moduli : {integers}")
        name = self.define(f"arith.sitofp {rest} : {integers} to {TILE}")
        return self.keep(role, name, lambda values: compute(values) % MODULUS)

    def tile(self, role):
        return self.pick(self.tiles[role][-2:]) if self.tiles[role] else self.load(role)

    def load(self, role, buffer=None):
        buffer = buffer or self.pick(self.buffers)
        view, kind, orient = self.view(buffer, "I", "J")
        name = self.define(f'tile.load {view}[%c0] {{tile.role = "{role}"}} : {kind} to {TILE}')
        return self.keep(role, name, lambda values: orient(values[buffer]))

    def product(self, role):
        x, y = self.pick(self.buffers), self.pick(self.buffers)
        operands = [self.view(x, "I", "K"), self.view(y, "K", "J")]
        orient_x, orient_y = (operand[2] for operand in operands)
        # The order of the operands decides which axis the accumulator's rows are along.
        (left, left_kind, _), (right, right_kind, _) = operands[:: self.pick([1, 1, -1])]
        addend = self.tile(role)
        name = self.define(
            f'tile.product {left}, {right} over "K" plus {addend}'
            f" : ({left_kind}, {right_kind}, {TILE}) -> {TILE}"
        )
        self.assign(name, lambda v: v[addend] + orient_x(v[x]) @ orient_y(v[y]))
        # A store before the result is used may overwrite an operand of the running product.
        if self.random.random() < 0.5:
            self.store(self.pick(list(self.roles)))
        self.keep_reduced(role, name, lambda values: values[name])

    def add(self, role):
        x, y = self.tile(role), self.load(role)
        self.keep_reduced(role, self.define(f"arith.addf {x}, {y} : {TILE}"), lambda v: v[x] + v[y])

    def add_sums(self, role):
        x, axis = self.tile(role), self.pick([0, 1])
        vector = VECTOR.format("JI"[axis])
        sums = self.define(f'tile.reduce sum {x} along "{"IJ"[axis]}" : {TILE} to {vector}')
        repeated = self.define(f"tile.broadcast {sums} : {vector} to {TILE}")
        name = self.define(f"arith.addf {x}, {repeated} : {TILE}")
        self.keep_reduced(role, name, lambda v: v[x] + v[x].sum(axis, keepdims=True))

    def store(self, role, buffer=None, tile=None):
        tile, buffer = tile or self.tile(role), buffer or self.pick(self.buffers)
        view, kind, orient = self.view(buffer, "I", "J")
        self.lines.append(f"tile.store {tile}, {view}[%c0] : {TILE} to {kind}")
        self.assign(buffer, lambda values: orient(values[tile]))

    def store_new(self, role):
        tile, slots = self.tile(role), self.pick([0, 0, 2]) if self.depth == 1 else 0
        buffer = self.new_buffer(slots)
        self.store(role, buffer, tile)
        self.send(self.pick(list(self.roles)), buffer)

    def send(self, role, buffer=None):
        buffer, warps = buffer or self.pick(self.buffers), self.roles[role]
        turn, output = self.turn, self.outputs
        self.outputs += 1
        number = self.define(f"arith.constant {output} : i32")
        self.lines.append(
            f"tile.send_mapped {buffer}, %out{warps}_map[%c0, %c0, {turn}, {number}]"
            f' rows {SIDE // warps} {{tile.role = "{role}"}} : {BUFFER} to !llvm.ptr'
        )

        def run(values):
            values["out"][output, values[turn]] = values[buffer]

        self.steps.append(run)
