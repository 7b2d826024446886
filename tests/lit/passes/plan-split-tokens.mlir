// RUN: recurc-opt %s --split-input-file --plan-split-tokens | FileCheck %s

// The second write reads the first, so the keys are copied to one buffer, and serve as erasers too.
// CHECK:      plan.buffer "grad_[[KEYS:~[0-9]*]]" bf16 ["B", "T", "H", "K"] {{.*}}plan.subtokens = 2
// CHECK:      plan.recurrence minor
// CHECK:        rec.output "[[KEYS]]" [B, T, "subtoken of token" at first 0, H, K]
// CHECK:        rec.output "[[KEYS]]" [B, T, "subtoken of token" at first 1, H, K]
// CHECK:      plan.recurrence gradients {"grad_[[KEYS]]" =
// CHECK-NEXT:   rec.func {{.*}}plan.subtokens = 2
// CHECK:        %[[KEY:.*]] = rec.input "[[KEYS]]" [B, T, H, K]
// CHECK:        rec.contract %[[KEY]], %{{.*}} over K
// CHECK:        arith.mulf %[[KEY]],
// CHECK:      plan.recurrence minor gradients {grad_k1 =
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a", plan.options = #plan.options<backward = true>} {
  plan.program whole {
    plan.recurrence gradients {grad_k1 = #K} {
      rec.func @successive heads(H = 2) fixed features(K = 16, V = 16) {
        %q = rec.input "q" [B, T, H, K] bound #K
        %k0 = rec.input "k0" [B, T, H, K] bound #K
        %k1 = rec.input "k1" [B, T, H, K] bound #K
        %v = rec.input "v" [B, T, H, V] bound #V
        %zero = rec.constant 0.0
        %last, %out = rec.scan (%S : [K, V] = %zero) {
          %read0 = rec.contract %k0, %S over K
          %u0 = arith.subf %v, %read0 : f32
          %write0 = arith.mulf %k0, %u0 : f32
          %middle = arith.addf %S, %write0 : f32
          %read1 = rec.contract %k1, %middle over K
          %u1 = arith.subf %v, %read1 : f32
          %write1 = arith.mulf %k1, %u1 : f32
          %next = arith.addf %middle, %write1 : f32
          %o = rec.contract %q, %next over K
          rec.yield %next, %o
        }
        rec.output "out" [B, T, H, V] = %out bound #V
      }
    }
  }
}

// -----

// Two writes that both read the old state have no order.
// CHECK:      rec.func @simultaneous
// CHECK-NOT:  subtoken
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a", plan.options = #plan.options<backward = true>} {
  plan.program whole {
    plan.recurrence gradients {grad_k1 = #K} {
      rec.func @simultaneous heads(H = 2) fixed features(K = 16, V = 16) {
        %q = rec.input "q" [B, T, H, K] bound #K
        %k0 = rec.input "k0" [B, T, H, K] bound #K
        %k1 = rec.input "k1" [B, T, H, K] bound #K
        %v = rec.input "v" [B, T, H, V] bound #V
        %zero = rec.constant 0.0
        %last, %out = rec.scan (%S : [K, V] = %zero) {
          %read0 = rec.contract %k0, %S over K
          %u0 = arith.subf %v, %read0 : f32
          %write0 = arith.mulf %k0, %u0 : f32
          %middle = arith.addf %S, %write0 : f32
          %read1 = rec.contract %k1, %S over K
          %u1 = arith.subf %v, %read1 : f32
          %write1 = arith.mulf %k1, %u1 : f32
          %next = arith.addf %middle, %write1 : f32
          %o = rec.contract %q, %next over K
          rec.yield %next, %o
        }
        rec.output "out" [B, T, H, V] = %out bound #V
      }
    }
  }
}
