// RUN: recurc-opt %s --split-input-file --plan-choose-form --verify-diagnostics | FileCheck %s

// The chunked form is blocked, so the serial form's stage replaces the recurrence.
// CHECK:      plan.remarks = ["step.mlir:7:13: remark: runs serially: this is not linear"]
// CHECK-NEXT: plan.program whole is serial {
// CHECK-NEXT:   plan.stage "the outputs" {
// CHECK-NEXT:     rec.func @sum
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
plan.program whole {
  plan.recurrence {
    plan.form chunked blocked "this is not linear" at loc("step.mlir":7:13) {}
    plan.form serial {
      plan.stage "the outputs" {
        rec.func @sum heads(H = 2) fixed features(K = 8) {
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

// With no form left, the obstacle of the most general one is an error.
plan.program whole {
  plan.recurrence {
    plan.form chunked blocked "this is not linear" at loc("step.mlir":7:13) {}
    // expected-error @unknown {{the state is too large}}
    plan.form serial blocked "the state is too large" at loc(unknown) {}
  }
}

// -----

// Segments only save time, so a plan that can take whole sequences does without them.
// CHECK:      plan.remarks = ["step.mlir:7:13: remark: runs without segments: the chain is too large"]
// CHECK-NEXT: plan.program whole is serial {
// CHECK-NOT:  plan.program
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
plan.program whole {
  plan.recurrence {
    plan.form serial {
      plan.stage "the outputs" {
        rec.func @sum heads(H = 2) fixed features(K = 8) {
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
plan.program segments {
  plan.recurrence {
    plan.form serial blocked "the chain is too large" at loc("step.mlir":7:13) {}
  }
}

// -----

// A form that spills yields to another of its kind, but not to a worse kind.
// CHECK-NOT:  plan.remarks
// CHECK:      plan.program whole is chunked {
// CHECK-NEXT:   plan.stage "by scans"
// CHECK:        plan.stage "the only chunked form"
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
plan.program whole {
  plan.recurrence {
    plan.form chunked attributes {spills} {
      plan.stage "with a map" {
        rec.func @copy heads(H = 2) fixed features(K = 8) {
          %x = rec.input "x" [B, T, H, K] bound #K
          %out = rec.scan () { rec.yield %x }
          rec.output "out" [B, T, H, K] = %out bound #K
        }
      }
    }
    plan.form chunked attributes {byScans} {
      plan.stage "by scans" {
        rec.func @copy heads(H = 2) fixed features(K = 8) {
          %x = rec.input "x" [B, T, H, K] bound #K
          %out = rec.scan () { rec.yield %x }
          rec.output "out" [B, T, H, K] = %out bound #K
        }
      }
    }
  }
  plan.recurrence {
    plan.form chunked attributes {spills} {
      plan.stage "the only chunked form" {
        rec.func @copy heads(H = 2) fixed features(K = 8) {
          %x = rec.input "x" [B, T, H, K] bound #K
          %out = rec.scan () { rec.yield %x }
          rec.output "out" [B, T, H, K] = %out bound #K
        }
      }
    }
    plan.form serial {
      plan.stage "token by token" {
        rec.func @copy heads(H = 2) fixed features(K = 8) {
          %x = rec.input "x" [B, T, H, K] bound #K
          %out = rec.scan () { rec.yield %x }
          rec.output "out" [B, T, H, K] = %out bound #K
        }
      }
    }
  }
}
