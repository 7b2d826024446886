"""The tracer: turns a step written in PyTorch into a spec in the `rec` dialect.

The spec gives the values and gradients of a loop over the step. If no spec can, the tracer raises
an error at the user's source line. `tracing` drives the phases below.

Take this step, called with a state of [B, H, 16, 32]:

    def step(S, q, k, v, g):
        S = S * torch.exp(g) + torch.outer(k, v)
        return S, q @ S

1. **Record.** `recorder` calls the step on *stand-ins*: CPU tensors of zeros, shaped like one token
   of one head. It writes each PyTorch call on a `tape`, where every tensor has a value id:

       leaves:  0 = S [16, 32], 1 = q [16], 2 = k [16], 3 = v [32], 4 = g []
       entries: 5 = exp(4), 6 = mul(0, 5), 7 = outer(2, 3), 8 = add(6, 7), 9 = matmul(1, 8)
       results: 8, 9

   Work that depends only on closed-over tensors, such as `torch.exp(-A)` for a parameter A, is not
   recorded: `outside` runs it on the real tensors, and its result becomes one more leaf.
   `isolation` hides the recording from the caller's autocast, modes and transforms.
   `functions` adds the backward of each `autograd.Function` to the tape.

   This phase runs in every call of `scan`. The tape is the key of a cache, so the remaining phases
   run only the first time that a tape is seen. If tapes keep differing in a Python float, `floats`
   makes that a leaf too.

2. **Lower.** `lower` replays the tape, and sees the ATen ops that each call turns into: `outer` is
   a view and a `mul`, and this `matmul` is an `mm` between an unsqueeze and a squeeze.
   `decompositions` breaks up the more complex ops. `rules`, `moves`, `elementwise`, `integers` and
   `sums` give each remaining op its meaning in the index notation of `algebra`, where views vanish:

       next[i, j] = S[i, j] * exp(g) + k[i] * v[j]
       out[j]     = Σ_i q[i] * next[i, j]

   `complexes` turns complex ops into real ones, `slicing` moves slices down to the inputs, and
   `surrogate` gives a Function's result the gradient of its backward.

   Two rewrites then change what the spec carries, where that lets the compiler see a faster form.
   `cutting` makes a state of each piece of one that the step slices and joins again, and `merging`
   makes a matrix of a state with more axes. `patterns`, `masks` and `walks` serve both, and
   `carried` converts back.

3. **Name the axes.** PyTorch identifies axes by position, but `rec` broadcasts and reduces by name.
   `axes` names each index variable, so that i becomes K and j becomes V, and orders the ops.

4. **Emit.** `emit` prints the spec, with the batch, time and head axes that `arguments` found in
   front of each tensor's own. Each line also gets the user's source line, which is left out here:

       rec.func @step heads(H = 1) features(K = 16, V = 32) {
         %h0 = rec.input "state" [B, H, K, V]
         %x0 = rec.input "g" [B, T, H]
         %x1 = rec.input "k" [B, T, H, K]
         %x2 = rec.input "v" [B, T, H, V]
         %x3 = rec.input "q" [B, T, H, K]
         %r0, %r1 = rec.scan (%s0 : [K, V] = %h0) {
           %0 = math.exp %x0 : f32
           %1 = arith.mulf %s0, %0 : f32
           %2 = arith.mulf %x1, %x2 : f32
           %3 = arith.addf %1, %2 : f32
           %4 = rec.contract %x3, %3 over K
           rec.yield %3, %4
         }
         rec.output "final_state" [B, H, K, V] = %r0 like "state"
         rec.output "out0" [B, T, H, V] = %r1 like "q"
       }

5. **Verify.** `verify` runs the step itself for two tokens of random values, and compares its
   results and gradients with those of the spec, which `evaluate` interprets in PyTorch.

`binding` then makes the spec's inputs from the real tensors of a call.

`recurc.compile` skips even the recording. `closure` finds the Python values that the step can read,
`watch` notices when one is replaced, and `prelude` repeats the work on closed-over tensors.

Throughout, *arguments* are numbered in one order: the states, the inputs, the closed-over tensors,
the floats that keep changing, and last the tensors that PyTorch precomputes before the launch (see
`integers`).
"""
