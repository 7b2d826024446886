// RUN: recurc-opt %s --chunk-hoist-scales | FileCheck %s

// β leaves the keys, which both products then take as they are stored. It scales the values of the
// write, and the columns of the pairs.
// CHECK:      %[[Q:.*]] = rec.input "q"
// CHECK:      %[[K:.*]] = rec.input "k"
// CHECK:      %[[V:.*]] = rec.input "v"
// CHECK:      %[[BETA:.*]] = rec.input "beta"
// CHECK:      %[[VALUES:.*]] = arith.mulf %[[BETA]], %[[V]]
// CHECK-NEXT: rec.contract %[[K]], %[[VALUES]] over T
// CHECK:      %[[COLUMNS:.*]] = chunk.source %[[BETA]]
// CHECK-NEXT: %[[PAIRS:.*]] = chunk.pair lower %[[Q]], %[[K]] over K
// CHECK-NEXT: arith.mulf %[[COLUMNS]], %[[PAIRS]]
rec.func @gated heads(H = 2) features(K = 4, V = 4) {
  %q = rec.input "q" [B, T, H, K]
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %beta = rec.input "beta" [B, T, H]
  %zero = rec.constant 0.0
  %final, %out = chunk.loop (%S : [K, V] = %zero) {
    %key = arith.mulf %beta, %k : f32
    %writes = rec.contract %key, %v over T
    %next = arith.addf %S, %writes : f32
    %old = rec.contract %q, %S over K
    %pairs = chunk.pair lower %q, %key over K
    %new = chunk.matmul %pairs, %v
    %o = arith.addf %old, %new : f32
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out
}
