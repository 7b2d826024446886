// A memory that saturates. It is not linear in the state, so it runs one token at a time, and
// `recurc explain` points at the tanh:
//   S = tanh(0.9 S + k vᵀ)      out = Sᵀq
rec.func @tanh_memory heads(H = 4) features(K = 32, V = 32) {
  %q = rec.input "q" [B, T, H, K] random unit
  %k = rec.input "k" [B, T, H, K] random unit
  %v = rec.input "v" [B, T, H, V]
  %state = rec.input "state" [B, H, K, V] default 0.0 as f32
  %keep = rec.constant 0.9

  %final, %out = rec.scan (%S : [K, V] = %state) {
    %kept = arith.mulf %keep, %S : f32
    %write = rec.outer %k, %v
    %sum = arith.addf %kept, %write : f32
    %next = math.tanh %sum : f32
    %o = rec.contract %q, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out like "v"
  rec.output "final_state" [B, H, K, V] = %final
}
