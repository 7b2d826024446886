// RUN: recurc-opt %s --split-input-file --tile-distribute --verify-diagnostics | FileCheck %s

!Sum = tensor<64x16xf32, #tile.layout<[V 2 by 1, T 2 by 8, V 2 by 8],
    [V 2 by 2, V 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 16, T 2 by 32]>>
!Left = !tile.buffer<bf16, "K" 16, "T" 64>
!Right = !tile.buffer<bf16, "V" 16, "K" 16>
!Out = !tile.buffer<bf16, "T" 64, "V" 16>
// What the tile passes leave: slots, a product of two buffers, a named barrier and a TMA store.
// CHECK-LABEL: gpu.func @from_the_passes
// CHECK:       %[[SLOT:.*]] = arith.remui %{{.*}}, %c3_i32
// CHECK:       arith.muli %[[SLOT]], %c2048_i32
// CHECK:       wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {{.*}}, $8, $9, 0, 1, 1, 1, 0;
// CHECK:       nvvm.barrier id = %c2_i32 number_of_threads = %c128_i32
// CHECK:       nvvm.cp.async.bulk.tensor.global.shared.cta
// CHECK-NEXT:  nvvm.cp.async.bulk.commit.group
// CHECK:       nvvm.cp.async.bulk.wait_group 0 {read}
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @from_the_passes(%map: !llvm.ptr, %i: i32) kernel {
  %ring = tile.alloc {ring = "chunk", slots = 3, offset = 0, slot_bytes = 2048} : !Left
  %right = tile.alloc {offset = 6144} : !Right
  %out = tile.alloc {offset = 7168} : !Out
  %left = tile.slot %ring[%i] : !Left
  %sum = tile.mma warpgroup %left, %right {left_over_rows} : (!Left, !Right) -> !Sum
  tile.barrier ["a"] id 2 warps 4
  tile.send_mapped %out, %map[%i, %i] rows 16 : !Out to !llvm.ptr
  tile.drain
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @f(%i: i32) kernel {
  // expected-error @+1 {{has no layout; run tile-assign-layouts first}}
  %x = tile.splat %i : i32 to tensor<16xi32, #tile.axes<"T">>
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @f(%i: i32) kernel {
  // expected-error @+1 {{has no offset; run tile-allocate first}}
  %buffer = tile.alloc : !tile.buffer<f32, "" 1, "T" 16>
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @f(%i: i32) kernel {
  // expected-error @+1 {{the ring 'full' has no offset; run tile-allocate first}}
  tile.arrive #tile.ring<name = "full", slots = 1, arrivals = 1>[%i]
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_80"} { gpu.module @kernels {
gpu.func @f(%i: i32) kernel {
  // expected-error @+1 {{needs TMA, which sm_80 lacks}}
  tile.drain
  gpu.return
}}}

// -----

module attributes {recurc.target = "vulkan"} { gpu.module @kernels {
gpu.func @f(%i: i32) kernel {
  // expected-error @+1 {{does not exist on this target}}
  tile.barrier ["a"] id 1 warps 1
  gpu.return
}}}

// -----

!Tile = tensor<64xf32, #tile.layout<[T 2 by 32], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16]>>
// A branch yields each of a tile's registers, and the warp votes on its condition.
// CHECK-LABEL: gpu.func @branch
// CHECK:       vote.sync
// CHECK:       scf.if %{{.*}} -> (f32, f32)
module attributes {recurc.target = "sm_80"} { gpu.module @kernels {
gpu.func @branch(%x: f32) kernel {
  %out = tile.alloc {offset = 0} : !tile.buffer<f32, "" 1, "T" 64>
  %zero = arith.constant 0 : i32
  %tile = tile.splat %x : f32 to !Tile
  %any = tile.any_not_finite %tile : !Tile
  %chosen = scf.if %any -> !Tile {
    %negated = arith.negf %tile : !Tile
    scf.yield %negated : !Tile
  } else {
    scf.yield %tile : !Tile
  }
  tile.store %chosen, %out[%zero] : !Tile to !tile.buffer<f32, "" 1, "T" 64>
  gpu.return
}}}
