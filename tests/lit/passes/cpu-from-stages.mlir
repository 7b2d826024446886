// RUN: recurc-opt %s --cpu-from-stages | FileCheck %s

// A task takes one head of one sequence. It clears its state, then adds each token to it.
// CHECK:      plan.variant {
// CHECK-NEXT:   plan.kernel @recurc_serial grid ["#sequences", "H"] [{{.*}}#plan.pointer<"x">, {{.*}}#plan.pointer<"out">]
// CHECK-NOT:  rec.func
// CHECK:      func.func @recurc_serial(
// CHECK:        vector.broadcast
// CHECK:        llvm.store
// CHECK:        scf.for
// CHECK:          arith.addf %{{.*}} : vector<16xf32>
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {recurc.target = "cpu"} {
  plan.program whole is serial {
    plan.stage "the outputs" {
      plan.variant {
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
