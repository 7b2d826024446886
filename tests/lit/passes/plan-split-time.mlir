// RUN: recurc-opt %s --split-input-file --plan-split-time --verify-diagnostics | FileCheck %s

// Over a segment, s ← f s + x takes s to M s + N. N is the last state when the segment starts from
// zero, and M is the product of its f. A chain over the segments then finds where each one starts.
// CHECK:      plan.program segments
// CHECK:      plan.recurrence "what each segment adds to a state"
// CHECK:        %[[ZERO:.*]] = rec.constant 0.0
// CHECK-NEXT:   rec.scan (%{{.*}} : [K] = %[[ZERO]])
// CHECK:        rec.output "~end0" [B, H, K]
// CHECK:      plan.recurrence "what each segment keeps of that state"
// CHECK:        %[[ONE:.*]] = rec.constant 1.0
// CHECK-NEXT:   rec.scan (%{{.*}} : [K] = %[[ONE]])
// CHECK-NEXT:     arith.mulf
// CHECK-NEXT:     rec.yield
// CHECK:        rec.output "~transition0" [B, H, K]
// CHECK:      plan.recurrence "that state at each segment's start"
// CHECK-NEXT:   #plan.work<overSegments = true>
// CHECK:        rec.output "~start0" [B, T, H, K]
// CHECK:      plan.recurrence
// CHECK:        %[[START:.*]] = rec.input "~start0" [B, H, K]
// CHECK:        rec.scan (%{{.*}} : [K] = %[[START]])
// CHECK:        rec.output "out"
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a", plan.options = #plan.options<split = always>} {
  plan.program whole {
    plan.recurrence {
      rec.func @average heads(H = 2) fixed features(K = 8) {
        %x = rec.input "x" [B, T, H, K] bound #K
        %f = rec.input "f" [B, T, H, K] bound #K
        %zero = rec.constant 0.0
        %final, %out = rec.scan (%s : [K] = %zero) {
          %kept = arith.mulf %f, %s : f32
          %next = arith.addf %kept, %x : f32
          rec.yield %next, %next
        }
        rec.output "out" [B, T, H, K] = %out bound #K
      }
    }
  }
}

// -----

#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a", plan.options = #plan.options<split = always>} {
  plan.program whole {
    plan.recurrence {
      rec.func @squashed heads(H = 2) fixed features(K = 8) {
        %x = rec.input "x" [B, T, H, K] bound #K
        %zero = rec.constant 0.0
        %final, %out = rec.scan (%s : [K] = %zero) {
          %sum = arith.addf %s, %x : f32
          // expected-error @+1 {{time cannot be split: this op is not linear in the state}}
          %next = math.tanh %sum : f32
          rec.yield %next, %next
        }
        rec.output "out" [B, T, H, K] = %out bound #K
      }
    }
  }
}
