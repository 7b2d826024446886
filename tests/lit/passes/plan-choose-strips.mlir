// RUN: recurc-opt %s --split-input-file --plan-choose-strips | FileCheck %s

// 32 heads of 8 elements fit in a block.
// CHECK: rec.func @small {{.*}} strip 32
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {plan.options = #plan.options<strip = 32>} {
  plan.program whole {
    plan.recurrence {
      plan.form serial {
        rec.func @small heads(H = 64) fixed features(K = 8) {
          %x = rec.input "x" [B, T, H, K] bound #K
          %zero = rec.constant 0.0
          %final, %out = rec.scan (%s : [K] = %zero) {
            %next = arith.addf %s, %x : f32
            rec.yield %next, %next
          }
          rec.output "out" [B, T, H, K] = %out bound #K
        }
      }
    }
  }
}

// -----

// Heads that share a vector take strips however wide they are. A block holds 2,048 elements of a
// value, which is 4 heads of 512.
// CHECK: rec.func @large {{.*}} strip 4
// A wide head with vectors of its own has enough channels by itself.
// CHECK: rec.func @alone
// CHECK-NOT: strip
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {plan.options = #plan.options<strip = 32>} {
  plan.program whole {
    plan.recurrence {
      plan.form serial {
        rec.func @large heads(H = 64) fixed features(K = 512) {
          %x = rec.input "x" [B, T, K] bound #K
          %zero = rec.constant 0.0
          %final, %out = rec.scan (%s : [K] = %zero) {
            %next = arith.addf %s, %x : f32
            rec.yield %next, %next
          }
          rec.output "out" [B, T, H, K] = %out bound #K
        }
      }
    }
    plan.recurrence {
      plan.form serial {
        rec.func @alone heads(H = 64) fixed features(K = 512) {
          %x = rec.input "x" [B, T, H, K] bound #K
          %zero = rec.constant 0.0
          %final, %out = rec.scan (%s : [K] = %zero) {
            %next = arith.addf %s, %x : f32
            rec.yield %next, %next
          }
          rec.output "out" [B, T, H, K] = %out bound #K
        }
      }
    }
  }
}
