// DEFINE: %{add} = recurc-opt --plan-differentiate --plan-assign-precision --plan-choose-chunk \
// DEFINE:   --chunk-split-decays --plan-choose-schedule --plan-choose-form --plan-add-careful-maps

// Each scan gets marks, with a word for each of a head's warps. The careful map reads them, and
// writes what the plain one does.
// RUN: %{add} %s | FileCheck %s
// CHECK: %[[FORWARDS:.*]] = plan.buffer "~marks1" f32 ["sequence", "head", "warp"] of ["#sequences", "H", 1]
// CHECK: plan.stage "the state at each chunk's start" chunked writes(%{{.*}}, %[[FORWARDS]])
// CHECK: %[[BACKWARDS:.*]] = plan.buffer "~marks2"
// CHECK: plan.stage "the state's gradient at each chunk's end" chunked writes(%{{.*}}, %[[BACKWARDS]])
// CHECK: plan.stage "the gradients within each chunk"
// CHECK:   #plan.precision<operand = bf16>
// CHECK: plan.stage "those again, for heads that have a NaN" chunked reads({{.*}}, %[[FORWARDS]], %[[BACKWARDS]])
// CHECK:   #plan.precision<operand = f32, careful = true>
// CHECK:   rec.output "grad_k"

// A map that multiplies without tensor cores is careful itself.
// RUN: sed s/sm_90a/vulkan/ %s | %{add} | FileCheck %s --check-prefix ALONE --implicit-check-not marks
// ALONE:     plan.stage "the gradients within each chunk"
// ALONE:       #plan.precision<operand = f32, careful = true>
// ALONE-NOT: plan.stage
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
#T = #rec.binding<dtype = f32, unitAxis = "", alignment = 4, mappable = false>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole {
    plan.recurrence gradients {grad_f = #T, grad_k = #K, grad_v = #V} {
      plan.form chunked {
        rec.func @memory heads(H = 2) fixed features(K = 16, V = 16) {
          %q = rec.input "q" [B, T, H, K] bound #K
          %k = rec.input "k" [B, T, H, K] bound #K
          %v = rec.input "v" [B, T, H, V] bound #V
          %f = rec.input "f" [B, T, H] bound #T
          %zero = rec.constant 0.0
          %final, %out = rec.scan (%S : [K, V] = %zero) {
            %kept = arith.mulf %f, %S : f32
            %write = arith.mulf %k, %v : f32
            %next = arith.addf %kept, %write : f32
            %o = rec.contract %q, %next over K
            rec.yield %next, %o
          }
          rec.output "out" [B, T, H, V] = %out bound #V
        }
      }
    }
  }
}
