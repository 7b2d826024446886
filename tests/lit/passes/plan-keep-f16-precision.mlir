// DEFINE: %{keep} = recurc-opt --plan-differentiate --plan-keep-f16-precision

// The attempt has buffers of f16. Its outputs are results, except for what the map goes on to read.
// RUN: %{keep} %s | FileCheck %s
// CHECK:      %[[ENDS:.*]] = plan.buffer "~0" f16
// CHECK:      %[[STARTS:.*]] = plan.buffer "~1" f16
// CHECK:      %[[LEVELS:.*]] = plan.buffer "~magnitudes0" f32 ["sequence", "site", "copy", "level"]
// CHECK:      plan.stage "clears the record of magnitudes" writes(%[[LEVELS]])
// CHECK:      plan.stage "the state at each chunk's start" chunked writes(%[[STARTS]], %[[LEVELS]])
// CHECK-NEXT:   plan.sampled, plan.watched
// CHECK:        rec.output "~1" {{[^{]*$}}
// CHECK:      plan.stage "the gradients within each chunk" chunked reads(%[[STARTS]], %[[ENDS]]) writes(%[[LEVELS]])
// CHECK:        rec.output "grad_k" {{.*}} {plan.result}

// The same stages follow the judge, with buffers of their own in bf16.
// CHECK:      %[[REPEATS:.*]] = plan.buffer "~repeats0"
// CHECK:      plan.stage "which sequences have left the range of f16" reads(%[[LEVELS]]) writes(%[[REPEATS]])
// CHECK:      %[[OWN:.*]] = plan.buffer "~2" bf16
// CHECK:      plan.stage "the state at each chunk's start, again in bf16 for those sequences" chunked reads(%[[REPEATS]]) writes(%[[OWN]])
// CHECK-NEXT:   {plan.narrow, plan.repeated = "~repeats0", plan.work
// CHECK:      plan.stage "the gradients within each chunk, again in bf16 for those sequences"
// CHECK:        rec.output "grad_k" {{[^{]*$}}

// tanh could hide an overflow in the read, so every entry of each operand is watched.
// RUN: sed 's/rec.yield %%next, %%o/%%t = math.tanh %%o : f32 rec.yield %%next, %%t/' %s | %{keep} \
// RUN:   | FileCheck %s --check-prefix WHOLE --implicit-check-not plan.sampled
// WHOLE: plan.watched

// Without products of f16, or in another form, the buffers are f32 and nothing is repeated.
// DEFINE: %{wide} = FileCheck %s --check-prefix WIDE --implicit-check-not bf16 --implicit-check-not magnitudes
// RUN: sed s/sm_90a/vulkan/ %s | %{keep} | %{wide}
// RUN: sed 's/plan.form chunked/plan.form serial/' %s | %{keep} | %{wide}
// WIDE: plan.buffer "~0" f32

// Tensors of bf16 stay as they are.
// RUN: sed 's/dtype = f16/dtype = bf16/' %s | %{keep} \
// RUN:   | FileCheck %s --check-prefix BF16 --implicit-check-not magnitudes
// BF16: plan.buffer "~0" bf16
#K = #rec.binding<dtype = f16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = f16, unitAxis = "V", alignment = 16, mappable = true>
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
