// RUN: recurc-opt %s --split-input-file --tile-merge-roles --verify-diagnostics | FileCheck %s
// RUN: sed '/^.. -----/,$d' %s | recurc-opt --tile-merge-roles --tile-assign-roles --tile-allocate \
// RUN:   --tile-insert-barriers --tile-split-roles | FileCheck %s --check-prefix BLOCK

#lanes = #tile.layout<[], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16]>
!small = !tile.buffer<f32, "" 1, "T" 32>
!large = !tile.buffer<f32, "T" 64, "K" 256>
// The four warps of the larger role take every op, and each has a copy of the vector.
// CHECK:       #[[REPEATED:.*]] = #tile.layout<[], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16, *, *]>
// CHECK-LABEL: gpu.func @merged
// CHECK-SAME:    tile.roles = [#tile.role<"multiply", warps = 4>]
// CHECK:       %[[LARGE:.*]] = tile.alloc : !tile.buffer<f32, "T" 64, "K" 256>
// CHECK:       scf.for %[[COLUMN:.*]] = %{{.*}} to %c256_i32 step %c128_i32
// CHECK:         %[[PIECE:.*]] = tile.read {{.*}} {tile.role = "multiply"} : !tile.window<bf16>
// CHECK:         tile.store %[[PIECE]], %[[LARGE]][%[[COLUMN]]] {tile.role = "multiply"}
// CHECK:       tile.load {{.*}} {tile.role = "multiply"} {{.*}} to tensor<32xf32, #[[REPEATED]]>

// The small buffer gets the shared memory, and the large one overflows.
// BLOCK:     gpu.func @merged{{.*}}known_block_size = array<i32: 128, 1, 1>
// BLOCK-SAME:  tile.overflow_bytes = 65536 : i64, tile.shared_bytes = 28672
// BLOCK:     tile.alloc {offset = 28672 : i64} : !tile.buffer<f32, "T" 64, "K" 256>
// BLOCK:     tile.alloc {offset = 0 : i64}
// BLOCK:     gpu.barrier
// BLOCK-NOT: tile.role
module attributes {recurc.target = "vulkan"} { gpu.module @kernels {
gpu.func @merged(%keys: !llvm.ptr, %overflow: !llvm.ptr, %offset: i64, %size: i32) kernel attributes {
    tile.roles = [#tile.role<"load", warps = 1>, #tile.role<"multiply", warps = 4>],
    tile.overflow_argument = 1} {
  %c0 = arith.constant 0 : i32
  %large = tile.alloc {ring = "chunk", slots = 2} : !large
  %window = tile.window %keys[%offset] ["T", "K"] origins(%c0, %c0) sizes(%size, %size)
      strides(%offset, %offset) {vectorAxis = "K", width = 8 : i32} : !llvm.ptr to !tile.window<bf16>
  tile.fetch %window, %large {tile.role = "load"} : !tile.window<bf16> to !large
  %small = tile.alloc : !small
  %vector = tile.load %large[%c0] {tile.role = "load"} : !large to tensor<32xf32, #lanes>
  tile.store %vector, %small[%c0] {tile.role = "load"} : tensor<32xf32, #lanes> to !small
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @careful(%map: !llvm.ptr, %i: i32) kernel attributes {
    tile.roles = [#tile.role<"load", warps = 1>], tile.careful} {
  %buffer = tile.alloc {ring = "chunk", slots = 2} : !tile.buffer<f32, "" 1, "T" 32>
  // expected-error @+1 {{needs TMA, which merged roles cannot use}}
  tile.fetch_mapped %map[%i], %buffer : !llvm.ptr to !tile.buffer<f32, "" 1, "T" 32>
  gpu.return
}}}
