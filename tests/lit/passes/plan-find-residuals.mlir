// RUN: recurc-opt %s --plan-find-residuals | FileCheck %s

// The first buffer comes from an input. The second comes from a gradient, and the third from that.
// CHECK:      plan.buffer residual "~0"
// CHECK-NEXT: plan.buffer "~1"
// CHECK-NEXT: plan.buffer "~2"
#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
module attributes {plan.options = #plan.options<backward = true>} {
  plan.program whole {
    %0 = plan.buffer "~0" f32 ["B", "T", "H", "K"] of ["#rows", "T", "H", 8]
    %1 = plan.buffer "~1" f32 ["B", "T", "H", "K"] of ["#rows", "T", "H", 8]
    %2 = plan.buffer "~2" f32 ["B", "T", "H", "K"] of ["#rows", "T", "H", 8]
    plan.stage "from an input" writes(%0) {
      rec.func @f heads(H = 2) fixed features(K = 8) {
        %x = rec.input "x" [B, T, H, K] bound #K
        %y = rec.scan () { rec.yield %x }
        rec.output "~0" [B, T, H, K] = %y bound #K
      }
    }
    plan.stage "from a gradient" writes(%1) {
      rec.func @f heads(H = 2) fixed features(K = 8) {
        %x = rec.input "grad_out" [B, T, H, K] bound #K
        %y = rec.scan () { rec.yield %x }
        rec.output "~1" [B, T, H, K] = %y bound #K
      }
    }
    plan.stage "from that" reads(%1) writes(%2) {
      rec.func @f heads(H = 2) fixed features(K = 8) {
        %x = rec.input "~1" [B, T, H, K] bound #K
        %y = rec.scan () { rec.yield %x }
        rec.output "~2" [B, T, H, K] = %y bound #K
      }
    }
  }
}
