// RUN: recurc-opt %s --plan-differentiate \
// RUN:   | FileCheck %s --implicit-check-not arith.divf --implicit-check-not math.log

// The decay is an input, so it may be zero. The first scan saves S, and computes no output.
// CHECK:      %[[ENDS:.*]] = plan.buffer "~0" bf16 ["B", "H", "V", "K"] of ["#spans" / 64,
// CHECK:      %[[STARTS:.*]] = plan.buffer "~1" bf16 ["B", "H", "V", "K"] of ["#spans" / 64,
// CHECK:      plan.stage "the state at each chunk's start" chunked writes(%[[STARTS]])
// CHECK-NOT:    rec.input "q"
// CHECK:        chunk.decay suffix

// dS = total f · dS′ + Qᵀ (prefix f ⊙ dY), which needs nothing of the first scan.
// CHECK:      plan.stage "the state's gradient at each chunk's end" chunked writes(%[[ENDS]])
// CHECK-NEXT:   #plan.work<reverse = true, span = 64, rows = "V">
// CHECK:        chunk.decay prefix
// CHECK:        rec.contract %{{.*}} over T
// CHECK:        chunk.decay total

// The map has no state. It takes both as inputs.
// CHECK:      plan.stage "the gradients within each chunk" chunked reads(%[[STARTS]], %[[ENDS]])
// CHECK-NEXT:   #plan.work<span = 64, parallel = true, rows = "V">
// CHECK:        %[[F:.*]] = rec.input "f"
// CHECK:        chunk.loop () {
// CHECK:          %[[DP:.*]] = chunk.pair lower %{{.*}} over V
// CHECK:          %[[D:.*]] = chunk.between %[[F]]
// CHECK:          %[[P:.*]] = chunk.pair lower %{{.*}} over K
// CHECK:          %[[DD:.*]] = arith.mulf %[[DP]], %[[P]]
// CHECK-NEXT:     %[[E:.*]] = chunk.between %[[F]] early
// CHECK-NEXT:     %[[UP_TO:.*]] = chunk.compose transposed %[[DD]], %[[E]]
// CHECK-NEXT:     %[[TERMS:.*]] = arith.mulf %[[UP_TO]], %[[D]]
// CHECK-NEXT:     chunk.matmul transposed %[[TERMS]]
// CHECK:          chunk.accumulate reverse %{{.*}} decay %[[F]]
// CHECK:          chunk.accumulate %{{.*}} decay %[[F]]
// CHECK:        rec.output "grad_f"
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
#T = #rec.binding<dtype = f32, unitAxis = "", alignment = 4, mappable = false>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole {
    plan.recurrence gradients {grad_f = #T, grad_k = #K, grad_v = #V} {
      plan.form chunked {
        rec.func @memory heads(H = 2) fixed features(K = 16, V = 16) {
          %q = rec.input "q" [B, T, H, K] bound #K
          %k = rec.input "k" [B, T, H, K] bound #K
          %v = rec.input "v" [B, T, H, V] bound #V
          %f = rec.input "f" [B, T, H] bound #T
          %zero = rec.constant 0.0
          %final, %out = rec.scan (%S : [K, V] = %zero) {
            %kept = arith.mulf %f, %S : f32
            %write = arith.mulf %k, %v : f32
            %next = arith.addf %kept, %write : f32
            %o = rec.contract %q, %next over K
            rec.yield %next, %o
          }
          rec.output "out" [B, T, H, V] = %out bound #V
        }
      }
    }
  }
}
