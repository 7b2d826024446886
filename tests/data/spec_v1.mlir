// A spec as the first release spelled it. It must keep its meaning, so do not edit it.
rec.func @stored heads(H = 2) features(K = 8, V = 6, R = 2) {
  %q = rec.input "q" [B, T, H/G, K] random unit
  %k = rec.input "k" [B, T, H/G, K] random unit
  %v = rec.input "v" [B, T, H, V]
  %g = rec.input "g" [B, T, H, K?] as f32 random log_decay
  %angles = rec.input "angles" [B, T, H, R] random small
  %d = rec.input "d" [H, V?] default 0.0 as f32
  %first_S = rec.input "state.memory" [B, H, K, V] default 0.0 as f32
  %first_phase = rec.input "state.phase" [B, H, R] default 0.0 as f32 random gate
  %is_gated = rec.flag "gated" default true
  %width = rec.size K
  %usual_scale = math.rsqrt %width : f32
  %scale = rec.option "scale" default %usual_scale
  %tenth = rec.constant 0.1

  %final_S, %final_phase, %y = rec.scan (%S : [K, V] = %first_S, %last : [R] = %first_phase) {
    %unwrapped = arith.addf %last, %angles : f32
    %phase = rec.wrap %unwrapped by 6.283185307179586
    %key = rec.rotate %k along K by %phase along R
    %position = rec.index K
    %slope = arith.mulf %tenth, %position : f32
    %swapped = rec.partner %q along K
    %query = math.fma %slope, %swapped, %q : f32
    %largest = rec.reduce max %k over K
    %fixed = rec.detach %largest
    %beta = rec.sigmoid %fixed
    %decay = math.exp %g : f32
    %decayed = arith.mulf %decay, %S : f32
    %recalled = rec.contract %key, %decayed over K
    %error = arith.subf %v, %recalled : f32
    %u = arith.mulf %beta, %error : f32
    %write = rec.outer %key, %u
    %next = arith.addf %decayed, %write : f32
    %read = rec.contract %query, %next over K
    rec.yield %next, %phase, %read
  }

  %scaled = arith.mulf %scale, %y : f32
  %has_d = rec.given %d
  %skip = rec.softplus %d
  %with_skip = math.fma %skip, %v, %scaled : f32
  %ungated = arith.select %has_d, %with_skip, %scaled : f32
  %gated = rec.silu %ungated
  %out = arith.select %is_gated, %gated, %ungated : f32
  rec.output "out" [B, T, H, V] = %out like "v"
  rec.output "final_state.memory" [B, H, K, V] = %final_S
  rec.output "final_state.phase" [B, H, R] = %final_phase
}
