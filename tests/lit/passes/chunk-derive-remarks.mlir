// RUN: recurc-opt %s --split-input-file --chunk-derive --verify-diagnostics | FileCheck %s
// CHECK-NOT: chunk.loop
// CHECK: rec.scan
// CHECK-NOT: chunk.loop

rec.func @nonlinear heads(H = 2) features(K = 4, V = 4) {
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %f = rec.input "f" [B, T, H]
  %zero = rec.constant 0.0
  %final, %out = rec.scan (%S : [K, V] = %zero) {
    // expected-remark @+1 {{'math.tanh' is not linear in the state}}
    %next = math.tanh %S : f32
    %o = rec.contract %k, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, K, V] = %out
}

// -----

rec.func @quadratic heads(H = 2) features(K = 4, V = 4) {
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %f = rec.input "f" [B, T, H]
  %zero = rec.constant 0.0
  %final, %out = rec.scan (%S : [K, V] = %zero) {
    // expected-remark @+1 {{multiplies the state by itself}}
    %next = arith.mulf %S, %S : f32
    %o = rec.contract %k, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, K, V] = %out
}

// -----

rec.func @quotient heads(H = 2) features(K = 4, V = 4) {
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %f = rec.input "f" [B, T, H]
  %zero = rec.constant 0.0
  %final, %out = rec.scan (%S : [K, V] = %zero) {
    // expected-remark @+1 {{divides by the state}}
    %next = arith.divf %f, %S : f32
    %o = rec.contract %k, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, K, V] = %out
}

// -----

rec.func @full_decay heads(H = 2) features(K = 4, V = 4) {
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %f = rec.input "f" [B, T, H]
  %zero = rec.constant 0.0
  %final, %out = rec.scan (%S : [K, V] = %zero) {
    %kv = rec.outer %k, %v
    // expected-remark @+1 {{the decay varies along both axes}}
    %next = arith.mulf %kv, %S : f32
    %o = rec.contract %k, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, K, V] = %out
}

// -----

rec.func @full_write heads(H = 2) features(K = 4, V = 4) {
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %f = rec.input "f" [B, T, H]
  %zero = rec.constant 0.0
  %final, %out = rec.scan (%S : [K, V] = %zero) {
    %kv = rec.outer %k, %v
    // expected-remark @+1 {{not an outer product}}
    %e = math.exp %kv : f32
    %next = arith.addf %S, %e : f32
    %o = rec.contract %k, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, K, V] = %out
}

// -----

rec.func @square_of_a_difference heads(H = 2) features(K = 4, V = 4) {
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %center = rec.input "center" [H, K, V]
  %zero = rec.constant 0.0
  %final, %out = rec.scan (%S : [K, V] = %zero) {
    %kv = rec.outer %k, %v
    %gap = arith.subf %kv, %center : f32
    // expected-remark @+1 {{multiplies two sums}}
    %square = arith.mulf %gap, %gap : f32
    %next = arith.addf %S, %square : f32
    %o = rec.contract %k, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, V] = %out
}

// -----

rec.func @whole_state heads(H = 2) features(K = 4, V = 4) {
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %f = rec.input "f" [B, T, H]
  %zero = rec.constant 0.0
  %final, %out = rec.scan (%S : [K, V] = %zero) {
    // expected-remark @+1 {{needs the whole state}}
    %o = arith.mulf %f, %S : f32
    rec.yield %S, %o
  }
  rec.output "out" [B, T, H, K, V] = %out
}

// -----

rec.func @vector heads(H = 2) features(K = 4, V = 4) {
  %k = rec.input "k" [B, T, H, K]
  %v = rec.input "v" [B, T, H, V]
  %f = rec.input "f" [B, T, H]
  %zero = rec.constant 0.0
  // expected-remark @+1 {{the state is not a matrix}}
  %final, %out = rec.scan (%S : [K] = %zero) {
    %next = arith.addf %S, %k : f32
    %o = rec.contract %k, %next over K
    rec.yield %next, %o
  }
  rec.output "out" [B, T, H, K, V] = %out
}
