// RUN: recurc-opt %s --split-input-file --plan-split-states | FileCheck %s

// The second matrix stores what is read from the first. That read crosses through a buffer.
// CHECK:      plan.buffer "[[READ:[^"]*]]" {{.*}} ["B", "T", "H", "V"]
// CHECK:      plan.recurrence
// CHECK:        rec.scan (%{{[a-z0-9]*}} : [K, V] = %{{[0-9]*}}) {
// CHECK:        rec.output "[[READ]]"
// CHECK:      plan.recurrence
// CHECK:        rec.input "[[READ]]"
// CHECK:        rec.scan (%{{[a-z0-9]*}} : [K, V] = %{{[0-9]*}}) {
// CHECK:        rec.output "out"
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole {
    plan.recurrence {
      rec.func @stacked heads(H = 2) fixed features(K = 16, V = 16) {
        %q = rec.input "q" [B, T, H, K] bound #K
        %k = rec.input "k" [B, T, H, K] bound #K
        %v = rec.input "v" [B, T, H, V] bound #V
        %zero = rec.constant 0.0
        %last_A, %last_B, %out = rec.scan (%A : [K, V] = %zero, %B : [K, V] = %zero) {
          %kv = arith.mulf %k, %v : f32
          %first = arith.addf %A, %kv : f32
          %read = rec.contract %q, %first over K
          %write = arith.mulf %k, %read : f32
          %second = arith.addf %B, %write : f32
          %o = rec.contract %q, %second over K
          rec.yield %first, %second, %o
        }
        rec.output "out" [B, T, H, V] = %out bound #V
      }
    }
  }
}

// -----

// A momentum flows into its matrix as a whole, so the two stay together.
// CHECK:      rec.func @momentum
// CHECK-NOT:  plan.recurrence
// CHECK:      // -----
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole {
    plan.recurrence {
      rec.func @momentum heads(H = 2) fixed features(K = 16, V = 16) {
        %q = rec.input "q" [B, T, H, K] bound #K
        %k = rec.input "k" [B, T, H, K] bound #K
        %v = rec.input "v" [B, T, H, V] bound #V
        %zero = rec.constant 0.0
        %last_S, %last_Z, %out = rec.scan (%S : [K, V] = %zero, %Z : [K, V] = %zero) {
          %kv = arith.mulf %k, %v : f32
          %momentum = arith.addf %Z, %kv : f32
          %next = arith.addf %S, %momentum : f32
          %o = rec.contract %q, %next over K
          rec.yield %next, %momentum, %o
        }
        rec.output "out" [B, T, H, V] = %out bound #V
      }
    }
  }
}

// -----

// Weights become a state that never changes, in a part before the state that they feed.
// CHECK:      rec.func @projected
// CHECK:        %[[WEIGHTS:.*]] = rec.input "w"
// CHECK:        rec.scan (%[[W:.*]] : [K, V] = %[[WEIGHTS]]) {
// CHECK:          rec.yield %[[W]],
// CHECK:      plan.recurrence minor
// CHECK:        rec.scan (%{{[a-z0-9]*}} : [K] =
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole {
    plan.recurrence {
      rec.func @projected heads(H = 2) fixed features(K = 16, V = 16) {
        %w = rec.input "w" [H, K, V] bound #V
        %x = rec.input "x" [B, T, H, V] bound #V
        %zero = rec.constant 0.0
        %last, %out = rec.scan (%h : [K] = %zero) {
          %u = rec.contract %w, %x over V
          %next = arith.addf %h, %u : f32
          rec.yield %next, %next
        }
        rec.output "out" [B, T, H, K] = %out bound #K
      }
    }
  }
}
