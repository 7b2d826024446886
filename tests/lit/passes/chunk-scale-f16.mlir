// RUN: recurc-opt %s --chunk-scale-f16 | FileCheck %s

// q² can leave the range of f16. Each token's is divided by a scale from its largest entry, and both
// products get that scale back in f32. The stored keys and values need none.
// CHECK:      %[[Q:.*]] = rec.input "q"
// CHECK:      %[[K:.*]] = rec.input "k"
// CHECK:      %[[V:.*]] = rec.input "v"
// CHECK:      rec.contract %[[K]], %[[V]] over T
// CHECK:      %[[QUERY:.*]] = arith.mulf %[[Q]], %[[Q]]
// CHECK-NEXT: %[[SIZE:.*]] = math.absf %[[QUERY]]
// CHECK-NEXT: rec.reduce max %[[SIZE]] over K
// CHECK:      %[[INVERSE:.*]] = arith.divf %{{.*}}, %[[SCALE:.*]] : f32
// CHECK-NEXT: %[[SCALED:.*]] = arith.mulf %[[QUERY]], %[[INVERSE]]
// CHECK-NEXT: %[[OLD:.*]] = rec.contract %[[SCALED]], %{{.*}} over K
// CHECK-NEXT: arith.mulf %[[SCALE]], %[[OLD]]
// CHECK-NEXT: %[[PAIRS:.*]] = chunk.pair lower %[[SCALED]], %[[K]] over K
// CHECK-NEXT: arith.mulf %[[SCALE]], %[[PAIRS]]
#K = #rec.binding<dtype = f16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = f16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  rec.func @squared heads(H = 2) fixed features(K = 64, V = 64)
      attributes {plan.chunking = #plan.chunking<tokens = 32, rows = "V">,
                  plan.precision = #plan.precision<operand = f16>} {
    %q = rec.input "q" [B, T, H, K] bound #K
    %k = rec.input "k" [B, T, H, K] bound #K
    %v = rec.input "v" [B, T, H, V] bound #V
    %zero = rec.constant 0.0
    %final, %out = chunk.loop (%S : [K, V] = %zero) {
      %writes = rec.contract %k, %v over T
      %next = arith.addf %S, %writes : f32
      %query = arith.mulf %q, %q : f32
      %old = rec.contract %query, %S over K
      %pairs = chunk.pair lower %query, %k over K
      %new = chunk.matmul %pairs, %v
      %o = arith.addf %old, %new : f32
      rec.yield %next, %o
    }
    rec.output "out" [B, T, H, V] = %out bound #V
  }
}
