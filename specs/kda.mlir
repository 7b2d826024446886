// Kimi delta attention: the gated delta rule with a log decay for each key channel.
//   S̄ = diag(exp g) S      u = β (v − S̄ᵀk)      S = S̄ + k uᵀ      out = scale Sᵀq
rec.func @kda heads(H = 32) features(K = 128, V = 128) {
  %q = rec.input "q" [B, T, H/Hq, K] random unit
  %k = rec.input "k" [B, T, H/Hk, K] random unit
  %v = rec.input "v" [B, T, H, V]
  %g = rec.input "g" [B, T, H/Hg, K?] as f32 random log_decay
  %beta = rec.input "beta" [B, T, H/Hb] random gate
  %state = rec.input "state" [B, H, K, V] default 0.0 as f32
  %width = rec.size K
  %usual_scale = math.rsqrt %width : f32
  %scale = rec.option "scale" default %usual_scale

  %final, %out = rec.scan (%S : [K, V] = %state) {
    %decay = math.exp %g : f32
    %decayed = arith.mulf %decay, %S : f32
    %recalled = rec.contract %k, %decayed over K
    %error = arith.subf %v, %recalled : f32
    %u = arith.mulf %beta, %error : f32
    %write = rec.outer %k, %u
    %next = arith.addf %decayed, %write : f32
    %read = rec.contract %q, %next over K
    %o = arith.mulf %scale, %read : f32
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out like "v"
  rec.output "final_state" [B, H, K, V] = %final
}
