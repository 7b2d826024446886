// RUN: recurc-opt %s --rec-unroll-ranks | FileCheck %s

// A write of rank two becomes two outer products, each of its own entries of k and v.
// CHECK-DAG: %[[K0:.*]] = rec.input "k" [B, T, H, M at first 0, K]
// CHECK-DAG: %[[K1:.*]] = rec.input "k" [B, T, H, M at first 1, K]
// CHECK-DAG: %[[V0:.*]] = rec.input "v" [B, T, H, M at first 0, V]
// CHECK-DAG: %[[V1:.*]] = rec.input "v" [B, T, H, M at first 1, V]
// CHECK:     rec.scan
// CHECK:     arith.mulf %[[K0]], %[[V0]]
// CHECK:     arith.mulf %[[K1]], %[[V1]]
// CHECK-NOT: over M
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
rec.func @rank_two heads(H = 2) fixed features(K = 16, V = 16, M = 2) {
  %q = rec.input "q" [B, T, H, K] bound #K
  %k = rec.input "k" [B, T, H, M, K] bound #K
  %v = rec.input "v" [B, T, H, M, V] bound #V
  %zero = rec.constant 0.0
  %final, %out = rec.scan (%S : [K, V] = %zero) {
    %write = rec.contract %k, %v over M
    %next = arith.addf %S, %write : f32
    %o = rec.contract %q, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out bound #V
}
