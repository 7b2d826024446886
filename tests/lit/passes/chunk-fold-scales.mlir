// RUN: recurc-opt %s --chunk-fold-scales | FileCheck %s
// RUN: sed 's/operand = bf16/operand = f16/' %s | recurc-opt --chunk-fold-scales | FileCheck %s --check-prefix F16

// Both terms of the tokens have β, so it scales the matrix's columns instead. Only one has `gate`.
// CHECK-DAG:  %[[V:.*]] = rec.input "v"
// CHECK-DAG:  %[[BETA:.*]] = rec.input "beta"
// CHECK-DAG:  %[[GATE:.*]] = rec.input "gate"
// CHECK:      %[[COLUMNS:.*]] = chunk.source %[[BETA]]
// CHECK:      %[[MATRIX:.*]] = arith.mulf {{.*}}%[[COLUMNS]]
// CHECK:      %[[TOKENS:.*]] = arith.subf %[[V]], %{{.*}}
// CHECK:      chunk.matmul %[[MATRIX]], %[[TOKENS]]

// The two scales of the output become one, before they meet the tile.
// CHECK:      %[[BOTH:.*]] = arith.mulf %[[BETA]], %[[GATE]]
// CHECK:      arith.mulf {{.*}}%[[BOTH]]

// In f16 a scale might take the matrix out of range.
// F16-NOT: chunk.source
rec.func @scaled heads(H = 2) features(K = 16, V = 16)
    attributes {plan.chunking = #plan.chunking<tokens = 16, rows = "V">,
                plan.precision = #plan.precision<operand = bf16>} {
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %beta = rec.input "beta" [B, T, H]
  %gate = rec.input "gate" [B, T, H]
  %zero = rec.constant 0.0
  %final, %out = chunk.loop (%S : [K, V] = %zero) {
    %read = rec.contract %k, %S over K
    %gated = arith.mulf %gate, %read : f32
    %wanted = arith.mulf %beta, %v : f32
    %held = arith.mulf %beta, %gated : f32
    %error = arith.subf %wanted, %held : f32
    %pairs = chunk.pair lower %k, %k over K
    %update = chunk.matmul %pairs, %error
    %writes = rec.contract %k, %update over T
    %next = arith.addf %S, %writes : f32
    %once = arith.mulf %gate, %update : f32
    %twice = arith.mulf %beta, %once : f32
    rec.yield %next, %twice
  }
  rec.output "out" [B, T, H, V] = %out
}

// A constant moves too, where that leaves an input which needs no rounding.
// CHECK-LABEL: rec.func @constant
// CHECK:         %[[STORED:.*]] = rec.input "v"
// CHECK:         chunk.matmul %{{.*}}, %[[STORED]]
rec.func @constant heads(H = 2) features(K = 16, V = 16)
    attributes {plan.chunking = #plan.chunking<tokens = 16, rows = "V">,
                plan.precision = #plan.precision<operand = bf16>} {
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %zero = rec.constant 0.0
  %scale = rec.constant 0.1
  %final, %out = chunk.loop (%S : [K, V] = %zero) {
    %scaled = arith.mulf %scale, %v : f32
    %pairs = chunk.pair lower %k, %k over K
    %update = chunk.matmul %pairs, %scaled
    %writes = rec.contract %k, %update over T
    %next = arith.addf %S, %writes : f32
    rec.yield %next, %update
  }
  rec.output "out" [B, T, H, V] = %out
}
