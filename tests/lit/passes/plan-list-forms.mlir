// RUN: recurc-opt %s --split-input-file --plan-list-forms | FileCheck %s

// Each form gets its own copy of the function, the best form first. This state is diagonal.
// CHECK:      plan.form streaming {
// CHECK-NEXT:   rec.func @open
// CHECK:      plan.form serial {
// CHECK-NEXT:   rec.func @open
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
plan.program whole {
  plan.recurrence {
    rec.func @open heads(H = 2) fixed features(K = 8) {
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

// -----

// The caller has asked for the serial form.
// CHECK-LABEL: form = serial
// CHECK-NOT:   plan.form streaming
// CHECK:       plan.form serial {
// CHECK-NEXT:    rec.func @asked
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {plan.options = #plan.options<form = serial>} {
  plan.program whole {
    plan.recurrence {
      rec.func @asked heads(H = 2) fixed features(K = 8) {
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

// -----

// A step without a state has nothing to wait for.
// CHECK:      plan.form streaming {
// CHECK-NEXT:   rec.func @stateless
// CHECK-NOT:  plan.form
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
plan.program whole {
  plan.recurrence {
    rec.func @stateless heads(H = 2) fixed features(K = 8) {
      %x = rec.input "x" [B, T, H, K] bound #K
      %out = rec.scan () {
        %y = math.tanh %x : f32
        rec.yield %y
      }
      rec.output "out" [B, T, H, K] = %out bound #K
    }
  }
}

// -----

// A matrix state may be chunked, and a backward pass has a second way to do so.
// CHECK:      plan.recurrence gradients
// CHECK-NEXT:   plan.form chunked {
// CHECK:        plan.form chunked attributes {byScans} {
// CHECK:        plan.form serial {
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
plan.program whole {
  plan.recurrence gradients {grad_x = #K} {
    rec.func @backward heads(H = 2) fixed features(K = 8, V = 8) {
      %x = rec.input "x" [B, T, H, K] bound #K
      %zero = rec.constant 0.0
      %final, %out = rec.scan (%s : [K, V] = %zero) {
        %next = arith.addf %s, %x : f32
        %y = rec.reduce sum %next over V
        rec.yield %next, %y
      }
      rec.output "out" [B, T, H, K] = %out bound #K
    }
  }
}

// -----

// A small state that is not diagonal has its obstacle noted.
// CHECK:      plan.form streaming blocked "'math.tanh' is not linear in the state"
// CHECK:      plan.form serial {
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
plan.program whole {
  plan.recurrence {
    rec.func @squashed heads(H = 2) fixed features(K = 8) {
      %x = rec.input "x" [B, T, H, K] bound #K
      %zero = rec.constant 0.0
      %final, %out = rec.scan (%s : [K] = %zero) {
        %sum = arith.addf %s, %x : f32
        %next = math.tanh %sum : f32
        rec.yield %next, %next
      }
      rec.output "out" [B, T, H, K] = %out bound #K
    }
  }
}
