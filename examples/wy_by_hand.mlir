// Gated DeltaNet-2, written a chunk at a time. It takes the tensors of `gdn2` and gives its results.
// The inverse is applied to the erasers and to the values apart, as the WY representation is
// usually written, where the compiler would apply it once to their difference:
//   W = (I + strict pair(b ⊙ k, k))⁻¹      U = W (w ⊙ v) − (W (b ⊙ k ⊙ prefix)) S
//   out = scale ((q ⊙ prefix) S + lower pair(q, k) U)      S = total ⊙ S + (k ⊙ suffix)ᵀ U
rec.func @wy_by_hand heads(H = 16) features(K = 128, V = 128) {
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

  %final, %out = chunk.loop (%S : [K, V] = %state) {
    %f = math.exp %g : f32
    %prefix = chunk.decay prefix %f
    %suffix = chunk.decay suffix %f
    %total = chunk.decay total %f

    %erase = arith.mulf %b, %k : f32
    %L = chunk.pair strict %erase, %k over K decay %f
    %W = chunk.inverse %L
    %erase_from_start = arith.mulf %erase, %prefix : f32
    %erasers = chunk.matmul %W, %erase_from_start
    %value = arith.mulf %w, %v : f32
    %values = chunk.matmul %W, %value
    %recalled = rec.contract %erasers, %S over K
    %U = arith.subf %values, %recalled : f32

    %q_from_start = arith.mulf %q, %prefix : f32
    %from_state = rec.contract %q_from_start, %S over K
    %P = chunk.pair lower %q, %k over K decay %f
    %from_chunk = chunk.matmul %P, %U
    %read = arith.addf %from_state, %from_chunk : f32
    %o = arith.mulf %scale, %read : f32

    %k_to_end = arith.mulf %k, %suffix : f32
    %written = rec.contract %k_to_end, %U over T
    %kept = arith.mulf %total, %S : f32
    %next = arith.addf %kept, %written : f32
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out like "v"
  rec.output "final_state" [B, H, K, V] = %final
}
