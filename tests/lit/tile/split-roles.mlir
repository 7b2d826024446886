// RUN: recurc-opt %s --split-input-file --tile-split-roles --verify-diagnostics | FileCheck %s

!T = tensor<2xf32, #tile.layout<[], [T 2 by 1, *, *, *, *, *]>>
!U = tensor<2xf32, #tile.layout<[], [T 2 by 1, *, *, *, *]>>
!B = !tile.buffer<f32, "" 1, "T" 2>
// Each role gets the loop, the barrier, and only the scalars and carried values that it uses. The
// larger role comes first, so that its warps start at a multiple of its size.
// CHECK-LABEL: gpu.func @slices
// CHECK-SAME:    attributes {known_block_size = array<i32: 96, 1, 1>}
// CHECK-NEXT:  %[[BUFFER:.*]] = tile.alloc
// CHECK-NEXT:  tile.roles ["two", "one"] warps [2, 1] {
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:    tile.splat
// CHECK-NEXT:    scf.for {{.*}} iter_args
// CHECK-NEXT:      tile.barrier
// CHECK-NEXT:      tile.load %[[BUFFER]]
// CHECK-NEXT:      arith.addf
// CHECK-NEXT:      scf.yield
// CHECK-NEXT:    }
// CHECK-NEXT:  }, {
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:    tile.splat
// CHECK-NEXT:    scf.for %{{[^(]*$}}
// CHECK-NEXT:      arith.addi
// CHECK-NEXT:      scf.if
// CHECK-NEXT:        tile.store {{.*}}, %[[BUFFER]]
// CHECK:           tile.barrier
// CHECK-NEXT:    }
// CHECK-NEXT:  }
// CHECK-NEXT:  gpu.return
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @slices(%x: f32, %i: i32, %c: i1) kernel
    attributes {tile.roles = [#tile.role<"one", warps = 1>, #tile.role<"two", warps = 2>]} {
  %start = tile.splat %x : f32 to !T
  %stored = tile.splat %x : f32 to !U
  %end = scf.for %j = %i to %i step %i iter_args(%sum = %start) -> !T : i32 {
    %buffer = tile.alloc {offset = 0} : !B
    %column = arith.addi %i, %j : i32
    scf.if %c {
      tile.store %stored, %buffer[%column] {tile.role = "one"} : !U to !B
    }
    tile.barrier ["one", "two"] id 1 warps 3
    %term = tile.load %buffer[%i] {tile.role = "two"} : !B to !T
    %next = arith.addf %sum, %term {tile.role = "two"} : !T
    scf.yield %next : !T
  }
  gpu.return
}}}

// -----

!T = tensor<2xf32, #tile.layout<[], [T 2 by 1, *, *, *, *, *, *]>>
// Twelve warps start with 168 registers a thread. The warpgroup without tiles keeps only 24.
// CHECK-LABEL: gpu.func @registers
// CHECK-SAME:    attributes {known_block_size = array<i32: 384, 1, 1>, tile.save_registers}
// CHECK-NEXT:  tile.roles ["tiles", "copies"] warps [8, 4] attributes {registers = array<i32: 240, 24>}
// CHECK:         tile.roles of %{{.*}} ["a", "b"] warps [4, 4]
// CHECK:         tile.roles of %{{.*}} ["load"] warps [1]
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @registers(%x: f32) kernel attributes {tile.roles = [
    #tile.role<"load", warps = 1>, #tile.role<"a", warps = 4>, #tile.role<"b", warps = 4>]} {
  %tile = tile.splat %x : f32 to !T
  %a = math.exp2 %tile {tile.role = "a"} : !T
  %b = math.exp2 %tile {tile.role = "b"} : !T
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @no_role() kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  // expected-error @+1 {{has no role; run tile-assign-roles first}}
  tile.sync
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @no_offset() kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  // expected-error @+1 {{has no offset; run tile-allocate first}}
  %buffer = tile.alloc : !tile.buffer<f32, "" 1, "T" 2>
  gpu.return
}}}

// -----

// Of two warpgroups with tiles, the one that runs `wgmma` takes registers from the other.
// CHECK-LABEL: gpu.func @accumulators
// CHECK:       tile.roles ["tiles", "accumulators", "copies"] warps [4, 4, 4]
// CHECK-SAME:    registers = array<i32: 232, 248, 24>
!Rows = tensor<64x16xf32, #tile.layout<[V 2 by 1, T 2 by 8, V 2 by 8],
    [V 2 by 2, V 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 16, T 2 by 32]>>
!Left = !tile.buffer<bf16, "T" 64, "V" 16>
!Right = !tile.buffer<bf16, "V" 16, "K" 16>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @accumulators(%i: i32) kernel attributes {tile.roles = [
    #tile.role<"a", warps = 4>, #tile.role<"b", warps = 4>, #tile.role<"load", warps = 1>]} {
  %left = tile.alloc {offset = 0} : !Left
  %right = tile.alloc {offset = 2048} : !Right
  %loaded = tile.load %left[%i] {tile.role = "a"} : !Left to !Rows
  %product = tile.mma warpgroup %left, %right {tile.role = "b"} : (!Left, !Right) -> !Rows
  tile.store %loaded, %left[%i] {tile.role = "a"} : !Rows to !Left
  tile.store %product, %left[%i] {tile.role = "b"} : !Rows to !Left
  gpu.return
}}}
