// RUN: recurc-opt %s --split-input-file --tile-lower-conversions --verify-diagnostics | FileCheck %s

!ByLane = tensor<64xf32, #tile.layout<[T 2 by 32], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16]>>
!ByPair = tensor<64xf32, #tile.layout<[T 2 by 1], [T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16, T 2 by 32]>>
!B = !tile.buffer<f32, "" 1, "T" 64>
// A loaded tile is loaded again, before the store changes its buffer. A computed one gets a buffer.
// CHECK-LABEL: gpu.func @convert
// CHECK:       %[[BUFFER:.*]] = tile.alloc
// CHECK-NEXT:  %[[AGAIN:.*]] = tile.load %[[BUFFER]]
// CHECK-NEXT:  %[[X:.*]] = tile.load %[[BUFFER]]
// CHECK-NEXT:  %[[Y:.*]] = math.exp2 %[[X]]
// CHECK-NEXT:  tile.store %[[Y]], %[[BUFFER]]
// CHECK-NEXT:  %[[SCRATCH:.*]] = tile.alloc : !tile.buffer<f32, "" 1, "T" 64>
// CHECK:       tile.store %[[Y]], %[[SCRATCH]]{{.*}} {tile.role = "a"}
// CHECK-NEXT:  %[[MOVED:.*]] = tile.load %[[SCRATCH]]{{.*}} {tile.role = "a"}
// CHECK-NEXT:  arith.addf %[[AGAIN]], %[[MOVED]]
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @convert(%i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %buffer = tile.alloc : !B
  %x = tile.load %buffer[%i] {tile.role = "a"} : !B to !ByLane
  %y = math.exp2 %x {tile.role = "a"} : !ByLane
  tile.store %y, %buffer[%i] {tile.role = "a"} : !ByLane to !B
  %x_pairs = tile.convert_layout %x {tile.role = "a"} : !ByLane to !ByPair
  %y_pairs = tile.convert_layout %y {tile.role = "a"} : !ByLane to !ByPair
  %sum = arith.addf %x_pairs, %y_pairs {tile.role = "a"} : !ByPair
  gpu.return
}}}

// -----

#lanes = #tile.layout<[], [T 2 by 1, *, *, *, *]>
#registers = #tile.layout<[T 2 by 1], [*, *, *, *, *]>
// A mask passes as zeros and ones.
// CHECK-LABEL: gpu.func @mask
// CHECK:       arith.uitofp
// CHECK:       tile.store
// CHECK-NEXT:  tile.load
// CHECK-NEXT:  arith.fptoui
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @mask(%c: i1) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %x = tile.splat %c : i1 to tensor<2xi1, #lanes>
  %y = tile.convert_layout %x {tile.role = "a"} : tensor<2xi1, #lanes> to tensor<2xi1, #registers>
  gpu.return
}}}

// -----

!Cube = tensor<2x2x2xf32, #tile.layout<[], [K 2 by 1, T 2 by 1, V 2 by 1, *, *]>>
!Other = tensor<2x2x2xf32, #tile.layout<[], [V 2 by 1, T 2 by 1, K 2 by 1, *, *]>>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @three_axes(%one: f32) kernel {
  %x = tile.splat %one : f32 to !Cube
  // expected-error @+1 {{along two axes at most}}
  %y = tile.convert_layout %x : !Cube to !Other
  gpu.return
}}}

// -----

#lanes = #tile.layout<[], [T 2 by 1, *, *, *, *]>
#registers = #tile.layout<[T 2 by 1], [*, *, *, *, *]>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @no_roles(%one: f32) kernel {
  %x = tile.splat %one : f32 to tensor<2xf32, #lanes>
  // expected-error @+1 {{needs a role in a kernel in program order}}
  %y = tile.convert_layout %x : tensor<2xf32, #lanes> to tensor<2xf32, #registers>
  gpu.return
}}}
