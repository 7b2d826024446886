// RUN: recurc-opt %s --split-input-file --rec-normalize --rec-find-gathers | FileCheck %s

// y[N] = Σ_K (K = N + 4 ? tanh(x[K]) : 0) is the second half of tanh(x).
// CHECK-LABEL: @half
// CHECK:       %[[X:.*]] = math.tanh
// CHECK:       rec.gather %[[X]]
// CHECK-NOT:   rec.contract
rec.func @half heads(H = 2) fixed features(K = 8, N = 4) {
  %x = rec.input "x" [B, T, H, K]
  %zero = rec.constant 0.0
  %four = rec.constant 4.0
  %k = rec.index K
  %n = rec.index N
  %wanted = arith.addf %n, %four : f32
  %mask = arith.cmpf oeq, %k, %wanted : f32
  %out = rec.scan () {
    %squashed = math.tanh %x : f32
    %term = arith.select %mask, %squashed, %zero : f32
    %y = rec.reduce sum %term over K
    rec.yield %y
  }
  rec.output "out" [B, T, H, N] = %out
}

// -----

// With K ≥ N + 4, several terms reach one result.
// CHECK-LABEL: @tails
// CHECK-NOT:   rec.gather
// CHECK:       rec.contract {{.*}} over K
rec.func @tails heads(H = 2) fixed features(K = 8, N = 4) {
  %x = rec.input "x" [B, T, H, K]
  %zero = rec.constant 0.0
  %four = rec.constant 4.0
  %k = rec.index K
  %n = rec.index N
  %wanted = arith.addf %n, %four : f32
  %mask = arith.cmpf oge, %k, %wanted : f32
  %out = rec.scan () {
    %squashed = math.tanh %x : f32
    %term = arith.select %mask, %squashed, %zero : f32
    %y = rec.reduce sum %term over K
    rec.yield %y
  }
  rec.output "out" [B, T, H, N] = %out
}
