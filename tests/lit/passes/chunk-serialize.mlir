// RUN: recurc-opt %s --chunk-serialize | FileCheck %s --implicit-check-not chunk.

// With one token, a sum over T has one term, and a matrix between tokens is the number q·k.
// CHECK:      %[[Q:.*]] = rec.input "q"
// CHECK:      %[[K:.*]] = rec.input "k"
// CHECK:      %[[V:.*]] = rec.input "v"
// CHECK:      rec.scan (%[[S:.*]] : [K, V] =
// CHECK-NEXT:   arith.mulf %[[K]], %[[V]]
// CHECK:        %[[PAIR:.*]] = rec.contract %[[Q]], %[[K]] over K
// CHECK-NEXT:   arith.mulf %[[PAIR]], %[[V]]
rec.func @linear heads(H = 2) features(K = 4, V = 4) {
  %q = rec.input "q" [B, T, H, K]
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %zero = rec.constant 0.0
  %final, %out = chunk.loop (%S : [K, V] = %zero) {
    %writes = rec.contract %k, %v over T
    %next = arith.addf %S, %writes : f32
    %old = rec.contract %q, %S over K
    %pairs = chunk.pair lower %q, %k over K
    %new = chunk.matmul %pairs, %v
    %o = arith.addf %old, %new : f32
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out
}
