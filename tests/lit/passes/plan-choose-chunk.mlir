// RUN: recurc-opt %s --split-input-file --plan-choose-chunk --verify-diagnostics | FileCheck %s

// Reads sum over K, so warps divide V. With no inverse and no decay for each key, a long chunk gains.
// CHECK: @light {{.*}} #plan.chunking<tokens = 32, rows = "V">
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  rec.func @light heads(H = 2) fixed features(K = 64, V = 64)
      attributes {plan.precision = #plan.precision<operand = bf16>} {
    %q = rec.input "q" [B, T, H, K] bound #K
    %k = rec.input "k" [B, T, H, K] bound #K
    %v = rec.input "v" [B, T, H, V] bound #V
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
    rec.output "out" [B, T, H, V] = %out bound #V
  }
}

// -----

// The state of 256 keys leaves registers for only a short chunk.
// CHECK: @many_keys {{.*}} #plan.chunking<tokens = 16, rows = "V">
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  rec.func @many_keys heads(H = 2) fixed features(K = 256, V = 64)
      attributes {plan.precision = #plan.precision<operand = bf16>} {
    %q = rec.input "q" [B, T, H, K] bound #K
    %k = rec.input "k" [B, T, H, K] bound #K
    %v = rec.input "v" [B, T, H, V] bound #V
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
    rec.output "out" [B, T, H, V] = %out bound #V
  }
}
