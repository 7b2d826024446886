// RUN: recurc-opt %s --plan-find-residuals | FileCheck %s

// A stage is spared if all that it writes is a residual, or is read only by stages that are spared.
// CHECK: plan.stage "for the residual" {{.*}}recomputes
// CHECK: plan.stage "the residual" {{.*}}recomputes
// CHECK: plan.stage "from that"
// CHECK-NOT: recomputes
#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
module attributes {plan.options = #plan.options<backward = true>} {
  plan.program whole {
    %0 = plan.buffer "~0" f32 ["B", "T", "H", "K"] of ["#rows", "T", "H", 8]
    %1 = plan.buffer residual "~1" f32 ["B", "T", "H", "K"] of ["#rows", "T", "H", 8]
    plan.stage "for the residual" writes(%0) {
      rec.func @f heads(H = 2) fixed features(K = 8) {
        %x = rec.input "x" [B, T, H, K] bound #K
        %y = rec.scan () { rec.yield %x }
        rec.output "~0" [B, T, H, K] = %y bound #K
      }
    }
    plan.stage "the residual" reads(%0) writes(%1) {
      rec.func @f heads(H = 2) fixed features(K = 8) {
        %x = rec.input "~0" [B, T, H, K] bound #K
        %y = rec.scan () { rec.yield %x }
        rec.output "~1" [B, T, H, K] = %y bound #K
      }
    }
    plan.stage "from that" reads(%1) {
      rec.func @f heads(H = 2) fixed features(K = 8) {
        %x = rec.input "~1" [B, T, H, K] bound #K
        %y = rec.scan () { rec.yield %x }
        rec.output "grad_x" [B, T, H, K] = %y bound #K
      }
    }
  }
}
