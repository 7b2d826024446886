// RUN: recurc-opt %s --plan-separate-preparation | FileCheck %s

// CHECK:      %[[IMAGES:.*]] = plan.buffer "{{.*}}" f32 ["span", "head", "word"] of ["#spans" / 16, "H",
// CHECK-NEXT: plan.stage "the chunks of the next kernel" chunked writes(%[[IMAGES]]) {
// CHECK-NEXT:   plan.variant as #plan.chunked<rows = 64, supply = direct, prepares = true>
// CHECK:      plan.stage "the outputs" chunked reads(%[[IMAGES]]) {
// CHECK-NEXT:   plan.variant as #plan.chunked<rows = 64, supply = direct>
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "vulkan"} {
  plan.program whole is chunked {
    plan.stage "the outputs" chunked {
      plan.variant as #plan.chunked<rows = 64, supply = direct> {
        rec.func @linear heads(H = 2) fixed features(K = 64, V = 64)
            attributes {plan.chunking = #plan.chunking<tokens = 16, rows = "V">,
                        plan.precision = #plan.precision<operand = f32>} {
          %q = rec.input "q" [B, T, H, K] bound #K
          %k = rec.input "k" [B, T, H, K] bound #K
          %v = rec.input "v" [B, T, H, V] bound #V
          %zero = rec.constant 0.0
          %final, %out = chunk.loop (%S : [K, V] = %zero) {
            %writes = rec.contract %k, %v over T
            %next = arith.addf %S, %writes : f32
            %old = rec.contract %q, %S over K
            %pairs = chunk.pair lower %q, %k over K
            %new = chunk.matmul %pairs, %v
            %o = arith.addf %old, %new : f32
            rec.yield %next, %o
          }
          rec.output "out" [B, T, H, V] = %out bound #V
        }
      }
    }
  }
}
