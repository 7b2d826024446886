// Gated DeltaNet-2, with a log decay g, an erase gate b and a write gate w:
//   S̄ = diag(exp g) S      u = w ⊙ v − S̄ᵀ(b ⊙ k)      S = S̄ + k uᵀ      out = scale Sᵀq
rec.func @gdn2 heads(H = 16) features(K = 128, V = 128) {
  %q = rec.input "q" [B, T, H/Hq, K] random unit
  %k = rec.input "k" [B, T, H/Hk, K] random unit
  %v = rec.input "v" [B, T, H, V]
  %g = rec.input "g" [B, T, H/Hg, K?] as f32 random log_decay
  %b = rec.input "b" [B, T, H/Hb, K?] random gate
  %w = rec.input "w" [B, T, H, V?] random gate
  %state = rec.input "state" [B, H, K, V] default 0.0 as f32
  %width = rec.size K
  %usual_scale = math.rsqrt %width : f32
  %scale = rec.option "scale" default %usual_scale

  %final, %out = rec.scan (%S : [K, V] = %state) {
    %decay = math.exp %g : f32
    %decayed = arith.mulf %decay, %S : f32
    %erase = arith.mulf %b, %k : f32
    %recalled = rec.contract %erase, %decayed over K
    %value = arith.mulf %w, %v : f32
    %u = arith.subf %value, %recalled : f32
    %write = rec.outer %k, %u
    %next = arith.addf %decayed, %write : f32
    %read = rec.contract %q, %next over K
    %o = arith.mulf %scale, %read : f32
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out like "v"
  rec.output "final_state" [B, H, K, V] = %final
}
