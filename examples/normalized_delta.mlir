// A delta rule that normalizes its own keys, and decays by a sigmoid:
//   k̂ = k / √(kᵀk + ε)      S̄ = sigmoid(gate + 4) S      S = S̄ + β k̂ (v − S̄ᵀk̂)ᵀ      out = Sᵀq
rec.func @normalized_delta heads(H = 32) features(K = 128, V = 128) {
  %q = rec.input "q" [B, T, H/G, K] random unit
  %k = rec.input "k" [B, T, H/G, K]
  %v = rec.input "v" [B, T, H, V]
  %gate = rec.input "gate" [B, T, H]
  %beta = rec.input "beta" [B, T, H] random gate
  %state = rec.input "state" [B, H, K, V] default 0.0 as f32
  %bias = rec.option "bias" default 4.0
  %epsilon = rec.option "epsilon" default 1.0e-6

  %final, %out = rec.scan (%S : [K, V] = %state) {
    %square = rec.contract %k, %k over K
    %padded = arith.addf %square, %epsilon : f32
    %length = math.sqrt %padded : f32
    %unit = arith.divf %k, %length : f32
    %logit = arith.addf %gate, %bias : f32
    %keep = rec.sigmoid %logit
    %kept = arith.mulf %keep, %S : f32
    %recalled = rec.contract %unit, %kept over K
    %error = arith.subf %v, %recalled : f32
    %u = arith.mulf %beta, %error : f32
    %write = rec.outer %unit, %u
    %next = arith.addf %kept, %write : f32
    %o = rec.contract %q, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out like "v"
  rec.output "final_state" [B, H, K, V] = %final
}
