// RUN: recurc-opt %s --split-input-file --gpu-expand-math --verify-diagnostics \
// RUN:   | FileCheck %s --implicit-check-not math.

// A sigmoid's divisor needs only a reciprocal. Any other division keeps its full range.
// CHECK: llvm.nvvm.ex2.approx.ftz.f32
// CHECK: llvm.nvvm.rcp.approx.ftz.f
// CHECK: llvm.nvvm.div.full
module attributes {recurc.target = "sm_90a"} {
func.func @divisions(%x: f32, %y: f32) -> f32 {
  %one = arith.constant 1.0 : f32
  %power = math.exp %x : f32
  %divisor = arith.addf %one, %power : f32
  %gated = arith.divf %y, %divisor : f32
  %ratio = arith.divf %gated, %y : f32
  return %ratio : f32
}
}

// -----

// The logarithm of a softplus has an operand between 0 and 1, where a polynomial is enough.
// CHECK-LABEL: @softplus
// CHECK:       llvm.nvvm.ex2.approx.ftz.f32
// CHECK-NOT:   approx
// CHECK-LABEL: @any_logarithm
// CHECK:       llvm.nvvm.lg2.approx.f
module attributes {recurc.target = "sm_90a"} {
func.func @softplus(%x: f32) -> f32 {
  %size = math.absf %x : f32
  %negated = arith.negf %size : f32
  %small = math.exp %negated : f32
  %y = math.log1p %small : f32
  return %y : f32
}
func.func @any_logarithm(%x: f32) -> f32 {
  %power = math.exp %x : f32
  %y = math.log1p %power : f32
  return %y : f32
}
}

// -----

module attributes {recurc.target = "sm_90a"} {
func.func @unknown(%x: f32) -> f32 {
  // expected-error @+1 {{has no GPU implementation}}
  %y = math.atan %x : f32
  return %y : f32
}
}
