// RUN: recurc-opt %s --tile-from-stages | FileCheck %s

// Three roles pass each chunk through a ring of four slots. The scan has the three products with the
// axis V, the prepare role has the pairs, and the load role has the inputs.
// CHECK:      plan.kernel @recurc_chunked_64 grid ["H", "#sequences"] [{{.*}}#plan.tensor_map<"q"
// CHECK:      gpu.func @recurc_chunked_64
// CHECK:      tile.roles ["scan", "supply"] warps [4, 4]
// CHECK:          tile.await #prepared
// CHECK-COUNT-3:  tile.mma warpgroup
// CHECK:          tile.arrive #scanned
// CHECK:          tile.write
// CHECK:      tile.roles of %{{.*}} ["prepare", "load"] warps [3, 1]
// CHECK:          tile.await #loaded
// CHECK:          tile.mma warp %
// CHECK:          tile.arrive #prepared
// CHECK:          tile.await #scanned
// CHECK-COUNT-3:  tile.fetch_mapped
// CHECK:          tile.arrive #loaded
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole is chunked {
    plan.stage "the outputs" chunked {
      plan.variant as #plan.chunked<rows = 64, slots = 4, prepareWarps = 3, tma = true> {
        rec.func @linear heads(H = 2) fixed features(K = 64, V = 64)
            attributes {plan.chunking = #plan.chunking<tokens = 32, rows = "V">,
                        plan.precision = #plan.precision<operand = bf16>} {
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
