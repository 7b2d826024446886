// RUN: recurc-opt %s --split-input-file --chunk-derive | FileCheck %s

// S ← f S + k vᵀ and o = Sᵀq. For a chunk that starts from S:
//   S ← (total f) S + (k ⊙ suffix f)ᵀ V        O = (q ⊙ prefix f) S + (lower pair(q, k)) V
// CHECK-LABEL: @decayed
// CHECK:      %[[Q:.*]] = rec.input "q"
// CHECK:      %[[K:.*]] = rec.input "k"
// CHECK:      %[[V:.*]] = rec.input "v"
// CHECK:      %[[F:.*]] = rec.input "f"
// CHECK:      chunk.loop (%[[S:.*]] : [K, V] =
// CHECK-NEXT:   %[[TOTAL:.*]] = chunk.decay total %[[F]]
// CHECK-NEXT:   %[[KEPT:.*]] = arith.mulf %[[TOTAL]], %[[S]]
// CHECK-NEXT:   %[[SUFFIX:.*]] = chunk.decay suffix %[[F]]
// CHECK-NEXT:   %[[KEYS:.*]] = arith.mulf %[[K]], %[[SUFFIX]]
// CHECK-NEXT:   %[[WRITES:.*]] = rec.contract %[[KEYS]], %[[V]] over T
// CHECK-NEXT:   %[[NEXT:.*]] = arith.addf %[[KEPT]], %[[WRITES]]
// CHECK-NEXT:   %[[PREFIX:.*]] = chunk.decay prefix %[[F]]
// CHECK-NEXT:   %[[QUERIES:.*]] = arith.mulf %[[Q]], %[[PREFIX]]
// CHECK-NEXT:   %[[OLD:.*]] = rec.contract %[[QUERIES]], %[[S]] over K
// CHECK-NEXT:   %[[PAIRS:.*]] = chunk.pair lower %[[Q]], %[[K]] over K decay %[[F]]
// CHECK-NEXT:   %[[NEW:.*]] = chunk.matmul %[[PAIRS]], %[[V]]
// CHECK-NEXT:   %[[O:.*]] = arith.addf %[[OLD]], %[[NEW]]
// CHECK-NEXT:   rec.yield %[[NEXT]], %[[O]]
rec.func @decayed heads(H = 2) features(K = 4, V = 4) {
  %q = rec.input "q" [B, T, H, K]
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %f = rec.input "f" [B, T, H]
  %zero = rec.constant 0.0
  %final, %out = rec.scan (%S : [K, V] = %zero) {
    %kept = arith.mulf %f, %S : f32
    %write = arith.mulf %k, %v : f32
    %next = arith.addf %kept, %write : f32
    %o = rec.contract %q, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out
}

// -----

// Each write u = v − Sᵀk reads the writes before it, so the chunk solves for all of them at once:
//   U = (I + strict pair(k, k))⁻¹ (V − K S)
// CHECK-LABEL: @delta
// CHECK:      %[[Q:.*]] = rec.input "q"
// CHECK:      %[[K:.*]] = rec.input "k"
// CHECK:      %[[V:.*]] = rec.input "v"
// CHECK:      chunk.loop (%[[S:.*]] : [K, V] =
// CHECK-NEXT:   %[[L:.*]] = chunk.pair strict %[[K]], %[[K]] over K
// CHECK-NEXT:   %[[W:.*]] = chunk.inverse %[[L]]
// CHECK-NEXT:   %[[RECALLED:.*]] = rec.contract %[[K]], %[[S]] over K
// CHECK-NEXT:   %[[ERROR:.*]] = arith.subf %[[V]], %[[RECALLED]]
// CHECK-NEXT:   %[[U:.*]] = chunk.matmul %[[W]], %[[ERROR]]
// CHECK-NEXT:   rec.contract %[[K]], %[[U]] over T
// CHECK:        %[[PAIRS:.*]] = chunk.pair lower %[[Q]], %[[K]] over K
// CHECK-NEXT:   chunk.matmul %[[PAIRS]], %[[U]]
rec.func @delta heads(H = 2) features(K = 4, V = 4) {
  %q = rec.input "q" [B, T, H, K]
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %zero = rec.constant 0.0
  %final, %out = rec.scan (%S : [K, V] = %zero) {
    %recalled = rec.contract %k, %S over K
    %error = arith.subf %v, %recalled : f32
    %write = arith.mulf %k, %error : f32
    %next = arith.addf %S, %write : f32
    %o = rec.contract %q, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out
}
