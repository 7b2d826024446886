// RUN: recurc-opt %s --split-input-file --rec-normalize --verify-diagnostics | FileCheck %s

// Work on tokens moves in, work on parameters moves out, and no float is folded.
// CHECK-LABEL: @placement
// CHECK:       %[[A:.*]] = rec.input "a"
// CHECK:       math.sqrt %[[A]]
// CHECK:       math.rsqrt
// CHECK:       rec.scan
// CHECK-NEXT:    arith.mulf
// CHECK-NEXT:    math.sin
// CHECK-NEXT:    arith.addf
// CHECK-NEXT:    rec.contract %{{.*}} over K
// CHECK-NEXT:    arith.mulf
// CHECK-NEXT:    rec.yield
// CHECK-NOT:   arith
rec.func @placement heads(H = 2) features(K = 4) {
  %x = rec.input "x" [B, T, H, K]
  %a = rec.input "a" [H]
  %three = arith.constant 3.0 : f32
  %wave = math.sin %x : f32
  %final, %y = rec.scan (%S : [K] = %a) {
    %root = math.sqrt %a : f32
    %kept = arith.mulf %root, %S : f32
    %next = arith.addf %kept, %wave : f32
    %product = arith.mulf %next, %x : f32
    %sum = rec.reduce sum %product over K
    rec.yield %next, %sum
  }
  %scale = math.rsqrt %three : f32
  %out = arith.mulf %scale, %y : f32
  rec.output "out" [B, T, H] = %out
}

// -----

rec.func @from_the_future heads(H = 2) features() {
  %x = rec.input "x" [B, T, H]
  %zero = rec.constant 0.0
  %final = rec.scan (%S : [] = %zero) {
    rec.yield %x
  }
  %out = arith.subf %x, %final : f32
  // expected-error @+1 {{cannot depend on a final state}}
  rec.output "out" [B, T, H] = %out
}
