// Mamba-3 with one input and one output. Keys and queries turn by a running phase, and the trapezoid
// rule, with λ = sigmoid(trap), writes the last token again beside this one:
//   φ = (φ + π tanh(angles) dt) mod 2π      k̂ = rotate(k + k_bias, φ)      q̂ = rotate(q + q_bias, φ)
//   S = exp(log_decay) (S + (1 − λ) dt v′ k̂′ᵀ) + λ dt v k̂ᵀ      out = (S q̂ + d v) ⊙ silu(z)
rec.func @mamba3_siso heads(H = 32) features(P = 64, N = 128, R = 32) {
  %q = rec.input "q" [B, T, H/G, N]
  %k = rec.input "k" [B, T, H/G, N]
  %v = rec.input "v" [B, T, H, P]
  %log_decay = rec.input "log_decay" [B, T, H] as f32 random log_decay
  %dt = rec.input "dt" [B, T, H] as f32 random small
  %trap = rec.input "trap" [B, T, H]
  %q_bias = rec.input "q_bias" [H, N] as f32
  %k_bias = rec.input "k_bias" [H, N] as f32
  %angles = rec.input "angles" [B, T, H/Ha, R]
  %d = rec.input "d" [H, P?] default 0.0 as f32
  %z = rec.input "z" [B, T, H, P] default 0.0
  %first_S = rec.input "state.ssm" [B, H, P, N] default 0.0 as f32
  %first_phase = rec.input "state.angle" [B, H, R] default 0.0 as f32 random gate
  %first_k = rec.input "state.k" [B, H, N] default 0.0 as f32
  %first_v = rec.input "state.v" [B, H, P] default 0.0 as f32
  %pi = rec.constant 3.141592653589793

  %final_S, %final_phase, %final_k, %final_v, %y = rec.scan (
      %S : [P, N] = %first_S, %last_phase : [R] = %first_phase,
      %last_k : [N] = %first_k, %last_v : [P] = %first_v) {
    %rate = math.tanh %angles : f32
    %half_turns = arith.mulf %rate, %dt : f32
    %advance = arith.mulf %pi, %half_turns : f32
    %unwrapped = arith.addf %last_phase, %advance : f32
    %phase = rec.wrap %unwrapped by 6.283185307179586
    %biased_k = arith.addf %k, %k_bias : f32
    %biased_q = arith.addf %q, %q_bias : f32
    %key = rec.rotate %biased_k along N by %phase along R
    %query = rec.rotate %biased_q along N by %phase along R

    %share = rec.sigmoid %trap
    %now = arith.mulf %share, %dt : f32
    %before = arith.subf %dt, %now : f32
    %old_u = arith.mulf %before, %last_v : f32
    %old_write = rec.outer %old_u, %last_k
    %topped = arith.addf %S, %old_write : f32
    %decay = math.exp %log_decay : f32
    %decayed = arith.mulf %decay, %topped : f32
    %u = arith.mulf %now, %v : f32
    %write = rec.outer %u, %key
    %next = arith.addf %decayed, %write : f32
    %read = rec.contract %next, %query over N
    rec.yield %next, %phase, %key, %v, %read
  }

  %has_d = rec.given %d
  %skip = arith.mulf %d, %v : f32
  %with_skip = arith.addf %y, %skip : f32
  %ungated = arith.select %has_d, %with_skip, %y : f32
  %has_z = rec.given %z
  %gate = rec.silu %z
  %gated = arith.mulf %ungated, %gate : f32
  %out = arith.select %has_z, %gated, %ungated : f32
  rec.output "out" [B, T, H, P] = %out like "v"
  rec.output "final_state.ssm" [B, H, P, N] = %final_S
  rec.output "final_state.angle" [B, H, R] = %final_phase
  rec.output "final_state.k" [B, H, N] = %final_k
  rec.output "final_state.v" [B, H, P] = %final_v
}
