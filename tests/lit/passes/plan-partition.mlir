// RUN: recurc-opt %s --plan-partition | FileCheck %s

// A small state, the running mean of the keys, feeds the matrix. It is affine, so three stages find
// it for all spans of 256 tokens at once. The matrix's stage reads its values from a buffer.
// CHECK:      %[[MEANS:.*]] = plan.buffer "~0" f32 ["B", "T", "H", "K"]
// CHECK:      plan.stage "what each span does to a running state"
// CHECK-NEXT:   #plan.work<span = 256, parallel = true>
// CHECK:      plan.stage "that state at each span's edge"
// CHECK-NEXT:   #plan.work<overSpans = 256>
// CHECK:      plan.stage "that state at each token, and what needs it" {{.*}} writes(%[[MEANS]])
// CHECK-NEXT:   #plan.work<span = 256, parallel = true>
// CHECK:      plan.stage "the outputs" chunked reads(%[[MEANS]])
// CHECK:        rec.input "~0" [B, T, H, K]
// CHECK:        rec.scan (%{{[a-z0-9]*}} : [K, V] = %{{[0-9]*}}) {
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole {
    plan.recurrence {
      plan.form chunked {
        rec.func @smoothed heads(H = 2) fixed features(K = 16, V = 16) {
          %q = rec.input "q" [B, T, H, K] bound #K
          %k = rec.input "k" [B, T, H, K] bound #K
          %v = rec.input "v" [B, T, H, V] bound #V
          %zero = rec.constant 0.0
          %half = rec.constant 0.5
          %last_mean, %final, %out = rec.scan (%mean : [K] = %zero, %S : [K, V] = %zero) {
            %sum = arith.addf %mean, %k : f32
            %key = arith.mulf %half, %sum : f32
            %write = arith.mulf %key, %v : f32
            %next = arith.addf %S, %write : f32
            %o = rec.contract %q, %next over K
            rec.yield %key, %next, %o
          }
          rec.output "out" [B, T, H, V] = %out bound #V
        }
      }
    }
  }
}
