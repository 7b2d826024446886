// RUN: recurc-opt %s --split-input-file --plan-choose-schedule | FileCheck %s

// A block of 128 rows loads and prepares each chunk once, and two blocks of 64 fill more SMs. The
// launch takes whichever needs less time.
// CHECK:      plan.stage "the outputs" chunked {
// CHECK-NEXT:   plan.variant as #plan.chunked<rows = 128, {{.*}}tma = true
// CHECK-NEXT:     rec.func @linear
// CHECK:        plan.variant as #plan.chunked<rows = 64, {{.*}}tma = true
// CHECK-NEXT:     rec.func @linear
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole is chunked {
    plan.stage "the outputs" chunked {
      rec.func @linear heads(H = 2) fixed features(K = 64, V = 128)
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

// -----

// Nothing sums over K, so blocks may divide it.
// CHECK:      plan.variant as #plan.serial<threads = {{[0-9]+}}, axes = ["K"]
// CHECK-NEXT:   rec.func @sum
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole is serial {
    plan.stage "the outputs" {
      rec.func @sum heads(H = 2) fixed features(K = 256) {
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

// -----

// This step sums over both axes of its state, which one block therefore has to take. That does not
// fit in its registers.
// CHECK:      plan.variant as #plan.panels<
// CHECK-NEXT:   rec.func @huge
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole {
    plan.recurrence {
      plan.form serial {
        plan.stage "the outputs" {
          rec.func @huge heads(H = 2) fixed features(K = 4096, V = 4096) {
            %x = rec.input "x" [B, T, H, K] bound #K
            %zero = rec.constant 0.0
            %final, %out = rec.scan (%S : [K, V] = %zero) {
              %next = arith.addf %S, %x : f32
              %rows = rec.reduce max %next over K
              %all = rec.reduce max %rows over V
              %y = arith.mulf %all, %x : f32
              rec.yield %next, %y
            }
            rec.output "out" [B, T, H, K] = %out bound #K
          }
        }
      }
    }
  }
}

// -----

// A block takes 32 channels of a diagonal state, two for each of 16 lanes.
// CHECK:      plan.variant as #plan.diagonal<threads = 256, lanes = 16,
// CHECK-NEXT:   rec.func @diagonal
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole {
    plan.recurrence {
      plan.form streaming {
        plan.stage "the outputs" {
          rec.func @diagonal heads(H = 2) fixed features(K = 256) {
            %x = rec.input "x" [B, T, H, K] bound #K
            %zero = rec.constant 0.0
            %final, %out = rec.scan (%s : [K] = %zero) {
              %next = arith.maximumf %s, %x : f32
              rec.yield %next, %next
            }
            rec.output "out" [B, T, H, K] = %out bound #K
          }
        }
      }
    }
  }
}
