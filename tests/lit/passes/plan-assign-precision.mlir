// RUN: recurc-opt %s --split-input-file --plan-assign-precision | FileCheck %s

// Tokens come and go in bf16, so the products take bf16.
// CHECK: @narrow {{.*}} #plan.precision<operand = bf16>
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  rec.func @narrow heads(H = 2) fixed features(K = 64, V = 64) {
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

// An output in f32 asks for the accuracy of f32, whatever the keys are stored as.
// CHECK: @wide {{.*}} #plan.precision<operand = f32>
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = f32, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  rec.func @wide heads(H = 2) fixed features(K = 64, V = 64) {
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
