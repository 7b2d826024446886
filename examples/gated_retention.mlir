// A memory with a forget gate for each key channel, and no feedback. The key is what the gate
// lets go of, so the state stays a weighted mean of the values:
//   f = sigmoid(gate + 4)      S = diag(f) S + (1 − f) vᵀ      out = Sᵀq
rec.func @gated_retention heads(H = 16) features(K = 128, V = 128) {
  %q = rec.input "q" [B, T, H, K] random unit
  %gate = rec.input "gate" [B, T, H, K] as f32
  %v = rec.input "v" [B, T, H, V]
  %state = rec.input "state" [B, H, K, V] default 0.0 as f32
  %bias = rec.option "bias" default 4.0
  %one = rec.constant 1.0

  %final, %out = rec.scan (%S : [K, V] = %state) {
    %logit = arith.addf %gate, %bias : f32
    %keep = rec.sigmoid %logit
    %k = arith.subf %one, %keep : f32
    %kept = arith.mulf %keep, %S : f32
    %write = rec.outer %k, %v
    %next = arith.addf %kept, %write : f32
    %o = rec.contract %q, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out like "v"
  rec.output "final_state" [B, H, K, V] = %final
}
