// RUN: recurc-opt %s --plan-differentiate | FileCheck %s

// The first stage saves the state at the start of each span. The second runs backwards, and replays
// each span from that state. With λ as the adjoint of the state, dx = (λ + dout) (1 − s²).
// CHECK:      %[[SAVED:.*]] = plan.buffer "~0" f32 ["B", "H", "K"] of ["#spans" / 32, "H", 8]
// CHECK:      plan.stage "the state at each span's start" writes(%[[SAVED]])
// CHECK:        rec.output "~0" [B/32, H, K]
// CHECK:      plan.stage "the gradients" reads(%[[SAVED]])
// CHECK-NEXT:   #plan.work<reverse = true, span = 32, replayed = 1>
// CHECK:        %[[DOUT:.*]] = rec.input "grad_out"
// CHECK:        rec.scan (%{{.*}} : [K] = %{{.*}}, %[[ADJOINT:.*]] : [K] = %{{.*}}) {
// CHECK:          %[[S:.*]] = math.tanh
// CHECK-NEXT:     %[[SUM:.*]] = arith.addf %[[ADJOINT]], %[[DOUT]]
// CHECK-NEXT:     %[[SQUARE:.*]] = arith.mulf %[[S]], %[[S]]
// CHECK-NEXT:     %[[SLOPE:.*]] = arith.subf %{{.*}}, %[[SQUARE]]
// CHECK-NEXT:     %[[DX:.*]] = arith.mulf %[[SUM]], %[[SLOPE]]
// CHECK-NEXT:     rec.yield %[[S]], %[[DX]], %[[DX]]
// CHECK:        rec.output "grad_x"
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole {
    plan.recurrence gradients {grad_x = #K} {
      plan.form serial {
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
  }
}
