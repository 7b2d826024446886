// DEFINE: %{check} = recurc-opt --plan-differentiate --plan-assign-precision --plan-check-maps

// RUN: %{check} %s | FileCheck %s --check-prefix FITS
// RUN: sed s/sm_90a/sm_80/ %s | %{check} | FileCheck %s --check-prefix FITS
// FITS:      plan.form chunked {
// FITS:        plan.stage "the gradients within each chunk"

// RUN: sed s/bf16/f32/ %s | %{check} | FileCheck %s --check-prefix SPILLS
// RUN: sed s/sm_90a/vulkan/ %s | %{check} | FileCheck %s --check-prefix SPILLS
// SPILLS:    plan.form chunked attributes {spills} {

// RUN: sed 's/sm_90a/vulkan/; s/V = 16/V = 4096/; s/K = 16/K = 256/' %s | %{check} | FileCheck %s --check-prefix VULKAN
// VULKAN:     plan.form chunked blocked "a map over chunks would run too long for one Vulkan workgroup"
// VULKAN-NOT: plan.stage

// RUN: sed 's/K = 16/K = 1024/' %s | %{check} | FileCheck %s --check-prefix WIDE
// WIDE:      plan.form chunked {{.*}}without tensor cores: a map over chunks needs {{[0-9]+}} bytes of shared memory{{.*}}spills
// WIDE:        careful = true

// With a decay for each key, a block holds only 64 of them, however many there are.
// RUN: sed '/"f"/s/H] bound #T/H, K] bound #K/; s/grad_f = #T/grad_f = #K/; s/K = 16/K = 1024/' %s \
// RUN:   | %{check} | FileCheck %s --check-prefix FITS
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
