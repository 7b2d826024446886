// RUN: recurc-opt %s --rec-conv-to-scan | FileCheck %s

// The two states are the last two tokens, and each step moves them on by one.
// CHECK:      %[[X:.*]] = rec.input "x"
// CHECK:      rec.scan (%[[OLDER:.*]] : [] = %{{.*}}, %[[NEWER:.*]] : [] = %{{.*}}) {
// CHECK-NEXT:   arith.mulf %{{.*}}, %[[OLDER]]
// CHECK-NEXT:   arith.mulf %{{.*}}, %[[NEWER]]
// CHECK-NEXT:   arith.addf
// CHECK-NEXT:   arith.mulf %{{.*}}, %[[X]]
// CHECK-NEXT:   %[[Y:.*]] = arith.addf
// CHECK-NEXT:   rec.yield %[[NEWER]], %[[X]], %[[Y]]
rec.func @three_taps heads(D = 4) fixed features(W = 3, S = 2) {
  %x = rec.input "x" [B, T, D]
  %weight = rec.input "weight" [D, W]
  %zero = rec.constant 0.0
  %history, %out = rec.conv %x, %weight, %zero over W history S
  rec.output "out" [B, T, D] = %out
}
