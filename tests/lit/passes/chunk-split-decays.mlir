// RUN: recurc-opt %s --chunk-split-decays | FileCheck %s

// Tokens i and j whose numbers first differ in the bit 8 lie in neighbouring blocks of 8. The decay
// from j to i is then that from j to its block's end, times that from the next block's start to i.
// Each bit has such a matmul, and the diagonal has one with no decay.
// CHECK:      %[[V:.*]] = rec.input "v"
// CHECK:      %[[F:.*]] = rec.input "f"
// CHECK:      %[[PAIRS:.*]] = chunk.pair lower
// CHECK:      chunk.level %[[PAIRS]] at 0
// CHECK:      chunk.level %[[PAIRS]] at 1
// CHECK:      chunk.level %[[PAIRS]] at 2
// CHECK:      chunk.level %[[PAIRS]] at 4
// CHECK:      %[[PREFIX:.*]] = chunk.decay prefix %[[F]] within 8
// CHECK-NEXT: %[[LEVEL:.*]] = chunk.level %[[PAIRS]] at 8
// CHECK-NEXT: %[[SUFFIX:.*]] = chunk.decay suffix %[[F]] within 8
// CHECK-NEXT: %[[VALUES:.*]] = arith.mulf %[[V]], %[[SUFFIX]]
// CHECK-NEXT: %[[SUM:.*]] = chunk.matmul %[[LEVEL]], %[[VALUES]]{{$}}
// CHECK-NEXT: arith.mulf %[[PREFIX]], %[[SUM]]
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
rec.func @decayed_rows heads(H = 2) fixed features(K = 16, V = 16)
    attributes {plan.chunking = #plan.chunking<tokens = 16, rows = "V">, plan.work = #plan.work<>} {
  %q = rec.input "q" [B, T, H, K] bound #K
  %v = rec.input "v" [B, T, H, V] bound #V
  %f = rec.input "f" [B, T, H, V] bound #V
  %out = chunk.loop () {
    %pairs = chunk.pair lower %q, %q over K
    %o = chunk.matmul %pairs, %v decay %f
    rec.yield %o
  }
  rec.output "out" [B, T, H, V] = %out bound #V
}
