"""The inputs of kernels/gated_delta_gradients.mlir, what it should give, and its launch."""

import numpy as np
from library import DTYPES

CHUNK, KEYS, WARP_ROWS = 64, 128, 16
SCALE = KEYS**-0.5
BF16 = DTYPES["bf16"]
GRADIENTS = ("dq", "dk", "dv", "dg", "dbeta")


def draw_tokens(batches, time, key_heads, group, values, decay, key_mean=0):
    """In f64, with values that the kernel's types hold exactly."""
    random, heads = np.random.default_rng(0), key_heads * group

    def unit(mean):
        x = random.normal(mean, 1, (batches, time, key_heads, KEYS))
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    narrow = {"q": unit(0), "k": unit(key_mean)}
    narrow |= {x: random.standard_normal((batches, time, heads, values)) for x in ("v", "do")}
    return {name: x.astype(BF16).astype(float) for name, x in narrow.items()} | {
        "g": random.uniform(*decay, (batches, time, heads)),
        "beta": random.uniform(0, 1, (batches, time, heads)).astype(np.float32).astype(float),
        "initial": random.standard_normal((batches, heads, KEYS, values)),
        "dfinal": 0.1 * random.standard_normal((batches, heads, KEYS, values)),
    }


def differentiate(tokens):
    """The adjoint of the recurrence, token by token. With a = exp g:

        z = v − a Sᵀ k      S ← a S + β k zᵀ      o = s Sᵀ q

    Returns the gradients, each chunk's first state, and the adjoint of its last state.
    """
    batches, time, key_heads, _ = tokens["q"].shape
    v, do, beta, a = tokens["v"], tokens["do"], tokens["beta"][..., None], np.exp(tokens["g"])
    q, k = (np.repeat(tokens[x], v.shape[2] // key_heads, axis=2) for x in "qk")

    def outer(keys, values):
        return keys[..., :, None] * values[..., None, :]

    def over_keys(state, keys):
        return np.einsum("bhkv,bhk->bhv", state, keys)

    def over_values(state, values):
        return np.einsum("bhkv,bhv->bhk", state, values)

    states, z = [tokens["initial"]], np.empty_like(v)
    for t in range(time):
        decayed = a[:, t, :, None, None] * states[t]
        z[:, t] = v[:, t] - over_keys(decayed, k[:, t])
        states.append(decayed + outer(k[:, t], beta[:, t] * z[:, t]))

    dq, dk, dv, dg, dbeta = (np.empty_like(x) for x in (q, k, v, a, a))
    adjoint, adjoints = tokens["dfinal"], []
    for t in reversed(range(time)):
        if t == time - 1 or t % CHUNK == CHUNK - 1:
            adjoints.insert(0, adjoint)
        decayed = a[:, t, :, None, None] * states[t]
        dq[:, t] = SCALE * over_values(states[t + 1], do[:, t])
        adjoint = adjoint + SCALE * outer(q[:, t], do[:, t])
        dwrite = over_keys(adjoint, k[:, t])
        dv[:, t] = beta[:, t] * dwrite
        dbeta[:, t] = (dwrite * z[:, t]).sum(-1)
        dk[:, t] = over_values(adjoint, beta[:, t] * z[:, t]) - over_values(decayed, dv[:, t])
        adjoint = adjoint - outer(k[:, t], dv[:, t])
        dg[:, t] = (adjoint * decayed).sum((-1, -2))
        adjoint = a[:, t, :, None, None] * adjoint

    dq, dk = (x.reshape(batches, time, key_heads, -1, KEYS).sum(3) for x in (dq, dk))
    gradients = dict(zip(GRADIENTS, (dq, dk, dv, dg, dbeta), strict=True))
    return gradients, np.stack(states[:time:CHUNK], 1), np.stack(adjoints, 1)


def by_chunk(x):
    """From [batch, time, head, ...] to [batch, chunk, head, token, ...], padded with zeros."""
    padding = [(0, 0), (0, -x.shape[1] % CHUNK)] + [(0, 0)] * (x.ndim - 2)
    return np.pad(x, padding).reshape(x.shape[0], -1, CHUNK, *x.shape[2:]).swapaxes(2, 3)


def gates_of(g, beta):
    total = by_chunk(g).cumsum(-1)
    gates = total / np.log(2), by_chunk(beta), np.exp(total), np.exp(total[..., -1:] - total)
    return np.concatenate(gates, -1).astype(np.float32)


def inverses_of(k, g, beta):
    """W, as [batch, time, head, 64]."""
    batches, time, heads = g.shape
    keys, total = by_chunk(np.repeat(k, heads // k.shape[2], axis=2)), by_chunk(g).cumsum(-1)
    decays = np.exp(np.tril(total[..., :, None] - total[..., None, :]))
    pairs = by_chunk(beta)[..., None] * decays * (keys @ keys.swapaxes(-1, -2))
    inverses = np.linalg.inv(np.eye(CHUNK) + np.tril(pairs, -1))
    return inverses.swapaxes(2, 3).reshape(batches, -1, heads, CHUNK)[:, :time]


def make_case(**settings):
    """The kernel's inputs, and the gradients in f64."""
    tokens = draw_tokens(**settings)
    gradients, states, adjoints = differentiate(tokens)
    inputs = {name: tokens[name] for name in ("q", "k", "v", "do")}
    inputs["w"] = inverses_of(tokens["k"], tokens["g"], tokens["beta"])
    inputs |= {"s": states.swapaxes(-1, -2), "ds": adjoints.swapaxes(-1, -2)}
    inputs = {name: x.astype(BF16) for name, x in inputs.items()}
    return inputs | {"gates": gates_of(tokens["g"], tokens["beta"])}, gradients


def random_inputs(batches, time, key_heads, group, values):
    """For timing. They have the usual magnitudes, but do not belong to one recurrence."""
    random, heads, chunks = np.random.default_rng(0), key_heads * group, -(-time // CHUNK)

    def normal(deviation, *shape):
        # Drawing every element would take longer than all the other tests of this kernel.
        return np.resize(random.normal(0, deviation, 1_000_003).astype(BF16), shape)

    inputs = {x: normal(SCALE, batches, time, key_heads, KEYS) for x in ("q", "k")}
    inputs |= {x: normal(1, batches, time, heads, values) for x in ("v", "do")}
    inputs["w"] = normal(0.05, batches, time, heads, CHUNK)
    inputs |= {x: normal(0.2, batches, chunks, heads, values, KEYS) for x in ("s", "ds")}
    g, beta = (random.uniform(*x, (batches, time, heads)) for x in ((-0.1, 0), (0, 1)))
    return inputs | {"gates": gates_of(g, beta)}


def upload(device, inputs):
    """Returns the kernel's arguments, and its outputs, which start as NaN."""
    batches, time, heads, values = inputs["v"].shape
    key_heads = inputs["q"].shape[2]
    arrays = {name: device.upload(x) for name, x in inputs.items()}
    outputs = {f"d{x}": np.full_like(inputs[x], np.nan) for x in "qkv"}
    outputs |= {x: np.full((batches, time, heads), np.nan, np.float32) for x in ("dg", "dbeta")}
    outputs = {name: device.upload(x) for name, x in outputs.items()}

    def by_token(array, rows):
        shape = batches, time, array.shape[2] * array.shape[3]
        return device.tensor_map(array, shape, (1, rows, 64))

    records = int(np.prod(inputs["gates"].shape[:3]))
    arguments = [by_token(arrays[x], CHUNK) for x in ("q", "k", "v", "do", "w")]
    for state in (arrays["s"], arrays["ds"]):
        arguments.append(device.tensor_map(state, (records, values, KEYS), (1, 64, 64)))
    arguments.append(device.tensor_map(arrays["gates"], (records, 4 * CHUNK), (1, 4 * CHUNK)))
    arguments += [by_token(outputs[x], WARP_ROWS) for x in ("dq", "dk", "dv")]
    arguments += [outputs["dg"], outputs["dbeta"]]
    return [*arguments, batches, time, key_heads, heads // key_heads, values], outputs
