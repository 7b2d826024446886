// RWKV-7's state update. It reads the state before the decay, and writes twice. The vectors a and b
// come from a unit key κ and a rate η, as in the model:
//   a = −κ      b = η ⊙ κ      S = diag(exp w) S + b (aᵀS) + k vᵀ      out = Sᵀr
rec.func @rwkv7 heads(H = 32) features(K = 64, V = 64) {
  %r = rec.input "r" [B, T, H, K] random unit
  %w = rec.input "w" [B, T, H, K] as f32 random log_decay
  %k = rec.input "k" [B, T, H, K] random unit
  %v = rec.input "v" [B, T, H, V]
  %kappa = rec.input "kappa" [B, T, H, K] random unit
  %eta = rec.input "eta" [B, T, H, K] random gate
  %state = rec.input "state" [B, H, K, V] default 0.0 as f32

  %final, %out = rec.scan (%S : [K, V] = %state) {
    %a = arith.negf %kappa : f32
    %b = arith.mulf %eta, %kappa : f32
    %recalled = rec.contract %a, %S over K
    %correction = rec.outer %b, %recalled
    %decay = math.exp %w : f32
    %decayed = arith.mulf %decay, %S : f32
    %corrected = arith.addf %decayed, %correction : f32
    %write = rec.outer %k, %v
    %next = arith.addf %corrected, %write : f32
    %o = rec.contract %r, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out like "v"
  rec.output "final_state" [B, H, K, V] = %final
}
