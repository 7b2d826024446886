// RUN: recurc-opt %s --plan-list-forms --plan-partition --plan-repeat-selects | FileCheck %s

// The chunked form of a reset finds a flag from its final state. The serial form follows, for the
// sequences whose flag is not finite.
// CHECK:      plan.form chunked
// CHECK:        %[[FLAG:.*]] = plan.buffer "~flag0" f32 ["B"]
// CHECK:        plan.stage "the outputs" chunked
// CHECK:        plan.stage {{.*}} writes(%[[FLAG]])
// CHECK:        plan.stage "the outputs again, if the flag is set" reads(%[[FLAG]])
// CHECK-NEXT:     plan.repeated = "~flag0"
// CHECK:      plan.form serial
// CHECK-NOT:    plan.repeated
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
#H = #rec.binding<dtype = f32, unitAxis = "H", alignment = 4, mappable = false>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole {
    plan.recurrence {
      rec.func @resetting heads(H = 2) fixed features(K = 16, V = 16) {
        %q = rec.input "q" [B, T, H, K] bound #K
        %k = rec.input "k" [B, T, H, K] bound #K
        %v = rec.input "v" [B, T, H, V] bound #V
        %reset = rec.input "reset" [B, T, H] bound #H
        %zero = rec.constant 0.0
        %last_S, %out = rec.scan (%S : [K, V] = %zero) {
          %resets = arith.cmpf ogt, %reset, %zero : f32
          %kept = arith.select %resets, %zero, %S : f32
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
