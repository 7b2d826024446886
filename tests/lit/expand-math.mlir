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

module attributes {recurc.target = "sm_90a"} {
func.func @unknown(%x: f32) -> f32 {
  // expected-error @+1 {{has no GPU implementation}}
  %y = math.atan %x : f32
  return %y : f32
}
}
