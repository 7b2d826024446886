// RUN: recurc-opt %s --split-input-file --tile-assign-roles --verify-diagnostics | FileCheck %s

!T = tensor<64xf32, #tile.axes<"T">>
!B = !tile.buffer<f32, "" 1, "T" 64>
// Roles follow the data, also around a loop. The splat keeps none, so both roles can use it.
// CHECK-LABEL: gpu.func @follows_data
// CHECK:       tile.splat %{{[a-z0-9]*}} : f32
// CHECK:       scf.for
// CHECK:         math.exp2 {{.*}} {tile.role = "a"}
// CHECK:         arith.addf {{.*}} {tile.role = "a"}
// CHECK:       tile.store {{.*}} {tile.role = "a"}
// CHECK:       arith.mulf {{.*}} {tile.role = "b"}
// CHECK:       tile.store {{.*}} {tile.role = "b"}
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @follows_data(%x: f32, %i: i32) kernel
    attributes {tile.roles = [#tile.role<"a", warps = 1>, #tile.role<"b", warps = 2>]} {
  %buffer = tile.alloc : !B
  %start = tile.splat %x : f32 to !T
  %end = scf.for %j = %i to %i step %i iter_args(%sum = %start) -> !T : i32 {
    %power = math.exp2 %sum : !T
    %term = tile.load %buffer[%i] {tile.role = "a"} : !B to !T
    %next = arith.addf %power, %term : !T
    scf.yield %next : !T
  }
  tile.store %end, %buffer[%i] : !T to !B
  %again = tile.load %buffer[%i] {tile.role = "b"} : !B to !T
  %scaled = arith.mulf %again, %start : !T
  tile.store %scaled, %buffer[%i] : !T to !B
  gpu.return
}}}

// -----

!T = tensor<64xf32, #tile.axes<"T">>
!B = !tile.buffer<f32, "" 1, "T" 64>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @crosses_roles(%i: i32) kernel
    attributes {tile.roles = [#tile.role<"a", warps = 1>, #tile.role<"b", warps = 1>]} {
  %buffer = tile.alloc : !B
  %x = tile.load %buffer[%i] {tile.role = "a"} : !B to !T
  // expected-error @+1 {{runs in "b" but takes a value of "a"; pass it through a buffer}}
  tile.store %x, %buffer[%i] {tile.role = "b"} : !T to !B
  gpu.return
}}}

// -----

!B = !tile.buffer<f32, "" 1, "T" 64>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @no_role(%i: i32) kernel
    attributes {tile.roles = [#tile.role<"a", warps = 1>, #tile.role<"b", warps = 1>]} {
  %buffer = tile.alloc : !B
  // expected-error @+1 {{needs a role}}
  %x = tile.load %buffer[%i] : !B to tensor<64xf32, #tile.axes<"T">>
  gpu.return
}}}

// -----

!B = !tile.buffer<f32, "" 1, "T" 64>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @unknown_role(%i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %buffer = tile.alloc : !B
  // expected-error @+1 {{has the role "c", which the kernel does not list}}
  %x = tile.load %buffer[%i] {tile.role = "c"} : !B to tensor<64xf32, #tile.axes<"T">>
  gpu.return
}}}

// -----

!One = tensor<f32, #tile.axes<>>
!B = !tile.buffer<f32, "" 1, "T" 64>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @branches_on_a_role(%i: i32, %limit: f32) kernel
    attributes {tile.roles = [#tile.role<"a", warps = 1>, #tile.role<"b", warps = 1>]} {
  %buffer = tile.alloc : !B
  %one = tile.load %buffer[%i] {tile.role = "a"} : !B to !One
  %x = tile.scalar %one : !One
  %is_large = arith.cmpf ogt, %x, %limit : f32
  // expected-error @+1 {{is shared by all roles, but depends on a value of "a"}}
  scf.if %is_large {}
  gpu.return
}}}

// -----

!T = tensor<64xf32, #tile.axes<"T">>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @reads_what_it_writes(%p: !llvm.ptr, %i: i32, %l: i64) kernel
    attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %window = tile.window %p[%l] ["T"] origins(%i) sizes(%i) strides(%l)
      {vectorAxis = "", width = 1 : i32} : !llvm.ptr to !tile.window<f32>
  %x = tile.read %window : !tile.window<f32> to !T
  // expected-error @+1 {{program order does not cover device memory}}
  tile.write %x, %window : !T to !tile.window<f32>
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @has_a_view(%i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %whole = tile.alloc : !tile.buffer<f32, "" 1, "T" 64>
  // expected-error @+1 {{whose offsets and barriers come from passes}}
  %part = tile.view %whole[%i] : !tile.buffer<f32, "" 1, "T" 64> to !tile.buffer<f32, "" 1, "T" 16>
  gpu.return
}}}
