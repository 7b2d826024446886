// RUN: recurc-opt %s --split-input-file --plan-create | FileCheck %s

// CHECK:      plan.program whole {
// CHECK-NEXT:   plan.recurrence {
// CHECK-NEXT:     rec.func @plain
// CHECK-NOT:  index_check
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  rec.func @plain heads(H = 2) fixed features(K = 8) {
    %x = rec.input "x" [B, T, H, K] bound #K
    %zero = rec.constant 0.0
    %final, %out = rec.scan (%s : [K] = %zero) {
      %next = arith.addf %s, %x : f32
      rec.yield %next, %next
    }
    rec.output "out" [B, T, H, K] = %out bound #K
  }
}

// -----

// Packed sequences come with their offsets, which a second program checks.
// CHECK:      plan.recurrence {
// CHECK-NEXT:   rec.func @packed
// CHECK:      plan.program index_check {
// CHECK-NEXT:   plan.stage
// CHECK:          rec.output "out"
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  rec.func @packed heads(H = 2) fixed features(K = 8) packed i32
      attributes {plan.indices = {cu_seqlens = i32}} {
    %x = rec.input "x" [B, T, H, K] bound #K
    %zero = rec.constant 0.0
    %final, %out = rec.scan (%s : [K] = %zero) {
      %next = arith.addf %s, %x : f32
      rec.yield %next, %next
    }
    rec.output "out" [B, T, H, K] = %out bound #K
  }
}
