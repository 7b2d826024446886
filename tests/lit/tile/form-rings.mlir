// RUN: recurc-opt %s --split-input-file --tile-form-rings --verify-diagnostics | FileCheck %s

!T = tensor<64xf32, #tile.axes<"T">>
!B = !tile.buffer<f32, "" 1, "T" 64>
// One role fills the ring and two use it. The count of steps runs on through both loops.
// CHECK-DAG:   #in_full = #tile.ring<name = "in_full", slots = 3, arrivals = 1>
// CHECK-DAG:   #in_empty = #tile.ring<name = "in_empty", slots = 3, arrivals = 6>
// CHECK-LABEL: gpu.func @ring
// CHECK:       tile.init [#in_full, #in_empty]
// CHECK:       scf.for {{.*}} iter_args(%[[OUTER:[a-z0-9]*]] = %c0_i32)
// CHECK:         %[[STEPS:.*]] = scf.for {{.*}} iter_args(%[[STEP:[a-z0-9]*]] = %[[OUTER]])
// CHECK:           %[[SLOT:.*]] = tile.slot %{{.*}}[%[[STEP]]]
// CHECK-NEXT:      tile.await #in_empty[%[[STEP]]] orders %[[SLOT]] {{.*}} {previous, tile.role = "load"}
// CHECK-NEXT:      tile.fetch_mapped {{.*}}, %[[SLOT]] for #in_full[%[[STEP]]]
// CHECK-NEXT:      tile.arrive #in_full[%[[STEP]]] orders %[[SLOT]] {{.*}} {tile.role = "load"}
// CHECK-NEXT:      tile.await #in_full[%[[STEP]]] {tile.role = "a"}
// CHECK-NEXT:      tile.load %[[SLOT]]
// CHECK-NEXT:      tile.await #in_full[%[[STEP]]] {tile.role = "b"}
// CHECK-NEXT:      tile.load %[[SLOT]]
// CHECK-NEXT:      tile.arrive #in_empty[%[[STEP]]] {tile.role = "b"}
// CHECK-NEXT:      tile.load %[[SLOT]]
// CHECK-NEXT:      tile.arrive #in_empty[%[[STEP]]] {tile.role = "a"}
// CHECK:           %[[NEXT:.*]] = arith.addi %[[STEP]], %c1_i32
// CHECK:           scf.yield %[[NEXT]]
// CHECK:         scf.yield %[[STEPS]]
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @ring(%map: !llvm.ptr, %i: i32) kernel attributes {tile.roles = [
    #tile.role<"load", warps = 1>, #tile.role<"a", warps = 4>, #tile.role<"b", warps = 2>]} {
  scf.for %j = %i to %i step %i : i32 {
    scf.for %k = %i to %j step %i : i32 {
      %buffer = tile.alloc {ring = "in", slots = 3} : !B
      tile.fetch_mapped %map[%k], %buffer {tile.role = "load"} : !llvm.ptr to !B
      %x = tile.load %buffer[%i] {tile.role = "a"} : !B to !T
      %y = tile.load %buffer[%i] {tile.role = "b"} : !B to !T
      %z = tile.load %buffer[%i] {tile.role = "a"} : !B to !T
    }
  }
  gpu.return
}}}

// -----

!B = !tile.buffer<f32, "" 1, "T" 64>
// Either side of a branch may fill the slot. The arrival follows them both.
// CHECK-LABEL: gpu.func @either
// CHECK:       tile.await #in_empty
// CHECK:       scf.if
// CHECK-NEXT:    tile.fetch_mapped {{.*}}#in_full
// CHECK-NEXT:  } else {
// CHECK-NEXT:    tile.fetch_mapped {{.*}}#in_full
// CHECK-NEXT:  {{^ *}}}
// CHECK-NEXT:  tile.arrive #in_full
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @either(%map: !llvm.ptr, %other: !llvm.ptr, %c: i1, %i: i32) kernel attributes {
    tile.roles = [#tile.role<"load", warps = 1>, #tile.role<"a", warps = 4>]} {
  %buffer = tile.alloc {ring = "in"} : !B
  scf.if %c {
    tile.fetch_mapped %map[%i], %buffer {tile.role = "load"} : !llvm.ptr to !B
  } else {
    tile.fetch_mapped %other[%i], %buffer {tile.role = "load"} : !llvm.ptr to !B
  }
  %x = tile.load %buffer[%i] {tile.role = "a"} : !B to tensor<64xf32, #tile.axes<"T">>
  gpu.return
}}}

// -----

!B = !tile.buffer<f32, "" 1, "T" 64>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @no_ring(%map: !llvm.ptr, %i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %buffer = tile.alloc : !B
  // expected-error @+1 {{completes on an mbarrier, so its buffer needs a ring}}
  tile.fetch_mapped %map[%i], %buffer {tile.role = "a"} : !llvm.ptr to !B
  gpu.return
}}}

// -----

!B = !tile.buffer<f32, "" 1, "T" 64>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @many_warps(%map: !llvm.ptr, %i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 4>]} {
  %buffer = tile.alloc {ring = "in"} : !B
  // expected-error @+1 {{needs a role of one warp}}
  tile.fetch_mapped %map[%i], %buffer {tile.role = "a"} : !llvm.ptr to !B
  gpu.return
}}}

// -----

!B = !tile.buffer<f32, "" 1, "T" 64>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @late_fetch(%map: !llvm.ptr, %i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %buffer = tile.alloc {ring = "in"} : !B
  tile.fetch_mapped %map[%i], %buffer {tile.role = "a"} : !llvm.ptr to !B
  %x = tile.load %buffer[%i] {tile.role = "a"} : !B to tensor<64xf32, #tile.axes<"T">>
  // expected-error @+1 {{must stand in the block of its ring, or in a branch there, before the ring's buffers are used}}
  tile.fetch_mapped %map[%i], %buffer {tile.role = "a"} : !llvm.ptr to !B
  gpu.return
}}}

// -----

!B = !tile.buffer<f32, "" 1, "T" 64>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @twice(%map: !llvm.ptr, %i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %buffer = tile.alloc {ring = "in"} : !B
  tile.fetch_mapped %map[%i], %buffer {tile.role = "a"} : !llvm.ptr to !B
  // expected-error @+1 {{fills a buffer twice, once by a copy}}
  tile.fetch_mapped %map[%i], %buffer {tile.role = "a"} : !llvm.ptr to !B
  gpu.return
}}}

// -----

// Copies may fill different columns of one buffer, but not the same ones.
!B = !tile.buffer<bf16, "T" 16, "K" 128>
!Half = !tile.buffer<bf16, "T" 16, "K" 64>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @columns(%map: !llvm.ptr, %i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %buffer = tile.alloc {ring = "in"} : !B
  %left = tile.columns %buffer[%c0] : !B to !Half
  %right = tile.columns %buffer[%c64] : !B to !Half
  tile.fetch_mapped %map[%i], %left {tile.role = "a"} : !llvm.ptr to !Half
  tile.fetch_mapped %map[%i], %right {tile.role = "a"} : !llvm.ptr to !Half
  // expected-error @+1 {{fills a buffer twice, once by a copy}}
  tile.fetch_mapped %map[%i], %left {tile.role = "a"} : !llvm.ptr to !Half
  gpu.return
}}}

// -----

!B = !tile.buffer<f32, "" 1, "T" 64>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @unfilled(%i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %buffer = tile.alloc {ring = "in"} : !B
  // expected-error @+1 {{uses a ring's buffer before one role has filled it}}
  %x = tile.load %buffer[%i] {tile.role = "a"} : !B to tensor<64xf32, #tile.axes<"T">>
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @in_a_branch(%c: i1) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  scf.if %c {
    // expected-error @+1 {{is in a ring, so it cannot be inside a branch}}
    %buffer = tile.alloc {ring = "in"} : !tile.buffer<f32, "" 1, "T" 64>
  }
  gpu.return
}}}
