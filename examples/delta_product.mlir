// DeltaProduct: two delta-rule updates for each token, the second of which sees the first.
//   S = exp(g) S      S += k₁ β₁ (v₁ − Sᵀk₁)ᵀ      S += k₂ β₂ (v₂ − Sᵀk₂)ᵀ      out = Sᵀq
rec.func @delta_product heads(H = 16) features(K = 128, V = 128) {
  %q = rec.input "q" [B, T, H, K] random unit
  %g = rec.input "g" [B, T, H] as f32 random log_decay
  %k1 = rec.input "k1" [B, T, H, K] random unit
  %k2 = rec.input "k2" [B, T, H, K] random unit
  %v1 = rec.input "v1" [B, T, H, V]
  %v2 = rec.input "v2" [B, T, H, V]
  %beta1 = rec.input "beta1" [B, T, H] random gate
  %beta2 = rec.input "beta2" [B, T, H] random gate
  %state = rec.input "state" [B, H, K, V] default 0.0 as f32

  %final, %out = rec.scan (%S : [K, V] = %state) {
    %decay = math.exp %g : f32
    %S0 = arith.mulf %decay, %S : f32

    %recalled1 = rec.contract %k1, %S0 over K
    %error1 = arith.subf %v1, %recalled1 : f32
    %u1 = arith.mulf %beta1, %error1 : f32
    %S1 = math.fma %k1, %u1, %S0 : f32

    %recalled2 = rec.contract %k2, %S1 over K
    %error2 = arith.subf %v2, %recalled2 : f32
    %u2 = arith.mulf %beta2, %error2 : f32
    %S2 = math.fma %k2, %u2, %S1 : f32

    %o = rec.contract %q, %S2 over K
    rec.yield %S2, %o
  }
  rec.output "out" [B, T, H, V] = %out like "v1"
  rec.output "final_state" [B, H, K, V] = %final
}
