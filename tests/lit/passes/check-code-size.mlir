// RUN: recurc-opt %s --split-input-file --check-code-size --verify-diagnostics | FileCheck %s

// CHECK: math.tanh
func.func @small(%x: vector<16xf32>) -> vector<16xf32> {
  %y = math.tanh %x : vector<16xf32>
  return %y : vector<16xf32>
}

// -----

// One op, but a polynomial for each few lanes of it.
// expected-error @+1 {{the kernels of this spec would have about 6291459 instructions}}
func.func @large(%x: vector<1048576xf32>) -> vector<1048576xf32> {
  %y = math.tanh %x : vector<1048576xf32>
  return %y : vector<1048576xf32>
}
