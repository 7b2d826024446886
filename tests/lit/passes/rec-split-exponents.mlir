// RUN: recurc-opt %s --rec-split-exponents | FileCheck %s

// The largest entry along V moves to the other factor, unless it is not finite.
// CHECK:      rec.func @both
// CHECK-DAG:    %[[A:.*]] = rec.input "a"
// CHECK-DAG:    %[[B:.*]] = rec.input "b"
// CHECK:        %[[LARGEST:.*]] = rec.reduce max %[[B]] over V
// CHECK:        %[[SHIFT:.*]] = arith.select %{{.*}}, %{{.*}}, %[[LARGEST]]
// CHECK:        %[[RAISED:.*]] = arith.addf %[[A]], %[[SHIFT]]
// CHECK:        %[[KEYS:.*]] = math.exp %[[RAISED]]
// CHECK:        %[[LOWERED:.*]] = arith.subf %[[B]], %[[SHIFT]]
// CHECK:        %[[ROWS:.*]] = math.exp %[[LOWERED]]
// CHECK:        arith.mulf %[[KEYS]], %[[ROWS]]
rec.func @both heads(H = 2) features(K = 16, V = 16) {
  %a = rec.input "a" [B, T, H, K]
  %b = rec.input "b" [B, T, H, V]
  %state = rec.input "state" [B, H, K, V]
  %final = rec.scan (%S : [K, V] = %state) {
    %sum = arith.addf %a, %b : f32
    %f = math.exp %sum : f32
    %next = arith.mulf %f, %S : f32
    rec.yield %next
  }
  rec.output "final_state" [B, H, K, V] = %final
}

// A product of two vectors is no sum of them.
// CHECK:      rec.func @product
// CHECK-NOT:    rec.reduce
// CHECK:        rec.output
rec.func @product heads(H = 2) features(K = 16, V = 16) {
  %a = rec.input "a" [B, T, H, K]
  %b = rec.input "b" [B, T, H, V]
  %state = rec.input "state" [B, H, K, V]
  %final = rec.scan (%S : [K, V] = %state) {
    %product = arith.mulf %a, %b : f32
    %f = math.exp %product : f32
    %next = arith.mulf %f, %S : f32
    rec.yield %next
  }
  rec.output "final_state" [B, H, K, V] = %final
}
