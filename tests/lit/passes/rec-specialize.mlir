// RUN: recurc-opt %s --split-input-file --rec-specialize --verify-diagnostics | FileCheck %s

// The caller sets K and the gain, gives no state, and does not want the final state.
// CHECK-LABEL: rec.func @sum heads(H = 2) fixed features(K = 8)
// CHECK:       %[[X:.*]] = rec.input "x" [B, T, H, K] bound #bf16_along_K
// CHECK-NOT:   rec.input
// CHECK-DAG:   %[[ZERO:.*]] = rec.constant 0.0
// CHECK-DAG:   %[[GAIN:.*]] = rec.constant 3.0
// CHECK:       rec.scan (%{{.*}} : [K] = %[[ZERO]])
// CHECK:       arith.mulf %[[GAIN]], %[[X]]
// CHECK:       rec.output "out" {{.*}} bound #bf16_along_K
// CHECK-NOT:   rec.output
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {plan.signature = #plan.signature<features = {K = 8}, options = {gain = 3.0},
                                                    tensors = {x = #K, out = #K}>} {
  rec.func @sum heads(H = 2) features(K = 4) {
    %x = rec.input "x" [B, T, H, K]
    %state = rec.input "state" [B, H, K] default 0.0
    %gain = rec.option "gain" default 1.0
    %final, %out = rec.scan (%s : [K] = %state) {
      %scaled = arith.mulf %gain, %x : f32
      %next = arith.addf %s, %scaled : f32
      rec.yield %next, %next
    }
    rec.output "out" [B, T, H, K] = %out
    rec.output "final_state" [B, H, K] = %final
  }
}

// -----

// expected-error @+1 {{the module has no plan.signature}}
module {}
