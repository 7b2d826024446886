// Mamba-3 of rank M: each token writes M outer products into one state, and reads it M times. The
// phase and the trapezoid are those of mamba3_siso, which is the case M = 1 without skip or gate:
//   S = exp(log_decay) (S + (1 − λ) dt Σ_m v′_m k̂′_mᵀ) + λ dt Σ_m v_m k̂_mᵀ      out_m = S q̂_m
rec.func @mamba3_mimo heads(H = 32) features(M = 4, P = 64, N = 128, R = 32) {
  %q = rec.input "q" [B, T, H/G, M, N]
  %k = rec.input "k" [B, T, H/G, M, N]
  %v = rec.input "v" [B, T, H, M, P]
  %log_decay = rec.input "log_decay" [B, T, H] as f32 random log_decay
  %dt = rec.input "dt" [B, T, H] as f32 random small
  %trap = rec.input "trap" [B, T, H]
  %angles = rec.input "angles" [B, T, H, R]
  %zero = rec.constant 0.0
  %pi = rec.constant 3.141592653589793

  %final_S, %final_phase, %final_k, %final_v, %out = rec.scan (
      %S : [P, N] = %zero, %last_phase : [R] = %zero,
      %last_k : [M, N] = %zero, %last_v : [M, P] = %zero) {
    %rate = math.tanh %angles : f32
    %half_turns = arith.mulf %rate, %dt : f32
    %unwrapped = math.fma %pi, %half_turns, %last_phase : f32
    %phase = rec.wrap %unwrapped by 6.283185307179586
    %key = rec.rotate %k along N by %phase along R
    %query = rec.rotate %q along N by %phase along R
    %write = rec.contract %v, %key over M
    %last_write = rec.contract %last_v, %last_k over M

    %share = rec.sigmoid %trap
    %now = arith.mulf %share, %dt : f32
    %before = arith.subf %dt, %now : f32
    %topped = math.fma %before, %last_write, %S : f32
    %decay = math.exp %log_decay : f32
    %decayed = arith.mulf %decay, %topped : f32
    %next = math.fma %now, %write, %decayed : f32
    %read = rec.contract %next, %query over N
    rec.yield %next, %phase, %key, %v, %read
  }
  rec.output "out" [B, T, H, M, P] = %out like "v"
}
