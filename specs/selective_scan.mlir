// Mamba-1, with a step size Δ = softplus(dt + dt_bias) and a decay for each channel and state entry:
//   s = exp(Δ a) ⊙ s + Δ x b      out = (sᵀc + d x) silu(z)
rec.func @selective_scan heads(D = 5120) features(N = 16) {
  %channels_first = rec.flag "channels_first" default false
  %x = rec.input "x" [B, T, D] or [B, D, T] when "channels_first"
  %dt = rec.input "dt" [B, T, D] or [B, D, T] when "channels_first" random small
  %a = rec.input "a" [D, N] as f32 random negative
  %b = rec.input "b" [B, T, D/G, N] or [B, D/G, N, T] when "channels_first"
  %c = rec.input "c" [B, T, D/G, N] or [B, D/G, N, T] when "channels_first"
  %d = rec.input "d" [D] default 0.0 as f32
  %z = rec.input "z" [B, T, D] or [B, D, T] when "channels_first" default 0.0
  %dt_bias = rec.input "dt_bias" [D] default 0.0 as f32 random small
  %state = rec.input "state" [B, D, N] default 0.0 as f32
  %dt_softplus = rec.flag "dt_softplus" default false

  %biased = arith.addf %dt, %dt_bias : f32
  %soft = rec.softplus %biased
  %step = arith.select %dt_softplus, %soft, %biased : f32

  %final, %y = rec.scan (%s : [N] = %state) {
    %rate = arith.mulf %step, %a : f32
    %decay = math.exp %rate : f32
    %decayed = arith.mulf %decay, %s : f32
    %u = arith.mulf %step, %x : f32
    %write = arith.mulf %u, %b : f32
    %next = arith.addf %decayed, %write : f32
    %read = rec.contract %next, %c over N
    rec.yield %next, %read
  }

  %has_d = rec.given %d
  %skip = arith.mulf %d, %x : f32
  %with_skip = arith.addf %y, %skip : f32
  %ungated = arith.select %has_d, %with_skip, %y : f32
  %has_z = rec.given %z
  %gate = rec.silu %z
  %gated = arith.mulf %ungated, %gate : f32
  %out = arith.select %has_z, %gated, %ungated : f32
  rec.output "out" [B, T, D] or [B, D, T] when "channels_first" = %out like "x"
  rec.output "final_state" [B, D, N] = %final
}
