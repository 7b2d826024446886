// RUN: recurc-opt %s --split-input-file --tile-allocate --verify-diagnostics | FileCheck %s

!Vector = !tile.buffer<f32, "" 1, "T" 16>
!Matrix = !tile.buffer<bf16, "T" 16, "K" 64>
#loaded = #tile.ring<name = "loaded", slots = 3, arrivals = 1>
// With explicit roles. A slot has the matrices first, and is padded to their alignment of 1,024
// bytes. The other buffers come after the ring, and the mbarriers last.
// CHECK:       #loaded = #tile.ring<name = "loaded", offset = 15424, slots = 3, arrivals = 1>
// CHECK-LABEL: gpu.func @slots
// CHECK-SAME:    tile.shared_bytes = 15448 : i64
// CHECK-NEXT:  tile.alloc {offset = 15360 : i64}
// CHECK-NEXT:  tile.alloc {offset = 4096 : i64, ring = "chunk", slot_bytes = 5120 : i64
// CHECK-NEXT:  tile.alloc {offset = 0 : i64, ring = "chunk", slot_bytes = 5120 : i64
// CHECK-NEXT:  tile.alloc {offset = 2048 : i64, ring = "chunk", slot_bytes = 5120 : i64
// CHECK:       tile.arrive #loaded[
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @slots(%step: i32) kernel {
  %common = tile.alloc : !Vector
  %decay = tile.alloc {ring = "chunk", slots = 3} : !Vector
  %q = tile.alloc {ring = "chunk", slots = 3} : !Matrix
  %k = tile.alloc {ring = "chunk", slots = 3} : !Matrix
  tile.init [#loaded]
  tile.roles ["load"] warps [1] {
  ^bb0(%warp: i32):
    %slot = tile.slot %k[%step] : !Matrix
    tile.arrive #loaded[%step]
  }
  gpu.return
}}}

// -----

!T = tensor<256xf32, #tile.axes<"T">>
!B = !tile.buffer<f32, "" 1, "T" 256>
// Four buffers of 1,024 bytes must fit in 3,072. The loop uses the first two in turn, so they cannot
// share. The third takes the place of the first, and then the fourth can have its own.
// CHECK-LABEL: gpu.func @reuse
// CHECK-SAME:    tile.shared_bytes = 3072 : i64
// CHECK-NEXT:  tile.alloc {offset = 0 : i64}
// CHECK-NEXT:  tile.alloc {offset = 1024 : i64}
// CHECK-NEXT:  tile.alloc {offset = 0 : i64}
// CHECK-NEXT:  tile.alloc {offset = 2048 : i64}
module attributes {recurc.target = "sm_90a", recurc.shared_memory_limit = 3072} { gpu.module @kernels {
gpu.func @reuse(%i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %first = tile.alloc : !B
  %second = tile.alloc : !B
  %third = tile.alloc : !B
  %fourth = tile.alloc : !B
  scf.for %j = %i to %i step %i : i32 {
    %a = tile.load %first[%i] : !B to !T
    %b = tile.load %second[%i] : !B to !T
  }
  %c = tile.load %third[%i] : !B to !T
  %d = tile.load %fourth[%i] : !B to !T
  gpu.return
}}}

// -----

// Buffers go after the offsets that a kernel has chosen itself.
// CHECK-LABEL: gpu.func @after_own_offsets
// CHECK-SAME:    tile.shared_bytes = 176 : i64
// CHECK:       tile.alloc {offset = 112 : i64}
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @after_own_offsets() kernel attributes {tile.shared_bytes = 100} {
  %own = tile.alloc {offset = 32} : !tile.buffer<f32, "" 1, "T" 16>
  %buffer = tile.alloc : !tile.buffer<f32, "" 1, "T" 16>
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @unknown_end() kernel {
  // expected-error @+1 {{the kernel must say in tile.shared_bytes where such offsets end}}
  %own = tile.alloc {offset = 32} : !tile.buffer<f32, "" 1, "T" 16>
  %buffer = tile.alloc : !tile.buffer<f32, "" 1, "T" 16>
  gpu.return
}}}

// -----

// The words hold a swizzled matrix, so they take its alignment and go first. Both sums across two
// warps then share 64 threads × 2 words of scratch memory. The sum within a warp needs none.
// CHECK-LABEL: gpu.func @views_and_sums
// CHECK-SAME:    tile.shared_bytes = 3072 : i64
// CHECK-NEXT:  tile.alloc {offset = 512 : i64}
// CHECK-NEXT:  tile.alloc {offset = 0 : i64}
// CHECK:       tile.reduce sum %{{.*}} along "T" {scratch = 2560 : i64}
// CHECK-NEXT:  tile.reduce max %{{.*}} along "T" {scratch = 2560 : i64, words = 2 : i32}
// CHECK-NEXT:  tile.reduce sum %{{.*}} along "K" :
!Words = !tile.buffer<f32, "" 1, "word" 128>
!TK = tensor<2x32xf32, #tile.layout<[], [K 2 by 1, T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16]>>
!K = tensor<2xf32, #tile.layout<[], [K 2 by 1, *, *, *, *, *]>>
!T = tensor<32xf32, #tile.layout<[], [*, T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16]>>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @views_and_sums(%x: f32, %i: i32) kernel {
  %larger = tile.alloc : !tile.buffer<f32, "" 1, "T" 512>
  %words = tile.alloc : !Words
  %matrix = tile.view %words[%i] : !Words to !tile.buffer<bf16, "T" 16, "K" 16>
  %tile = tile.splat %x : f32 to !TK
  %sum = tile.reduce sum %tile along "T" : !TK to !K
  %max = tile.reduce max %tile along "T" {words = 2 : i32} : !TK to !K
  %own = tile.reduce sum %tile along "K" : !TK to !T
  gpu.return
}}}

// -----

!T = tensor<2xf32, #tile.layout<[], [*, *, *, *, *, T 2 by 1]>>
!One = tensor<f32, #tile.layout<[], [*, *, *, *, *, *]>>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @sum_in_a_role(%x: f32) kernel {
  tile.roles ["a", "b"] warps [2, 2] {
  ^bb0(%warp: i32):
    %tile = tile.splat %x : f32 to !T
    // expected-error @+1 {{reduces across warps, which takes the whole block and not one role}}
    %sum = tile.reduce sum %tile along "T" : !T to !One
  }, {
  ^bb0(%warp: i32):
  }
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_86"} { gpu.module @kernels {
// expected-error @+1 {{needs 131072 bytes of shared memory, and sm_86 allows 101376; take smaller tiles or fewer slots}}
gpu.func @too_large() kernel {
  // expected-note @+1 {{the largest buffer or ring takes 131072 bytes}}
  %buffer = tile.alloc {ring = "chunk", slots = 8} : !tile.buffer<bf16, "T" 64, "K" 128>
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @inside_a_role() kernel {
  tile.roles ["a"] warps [1] {
  ^bb0(%warp: i32):
    // expected-error @+1 {{must stand before the roles}}
    %buffer = tile.alloc : !tile.buffer<f32, "" 1, "T" 16>
  }
  gpu.return
}}}

// -----

!B = !tile.buffer<f32, "" 1, "T" 16>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @no_slot(%i: i32) kernel {
  %buffer = tile.alloc {ring = "chunk", slots = 2} : !B
  // expected-error @+1 {{takes a ring's buffer; pick a slot of it with tile.slot}}
  %x = tile.load %buffer[%i] : !B to tensor<16xf32, #tile.axes<"T">>
  gpu.return
}}}

// -----

!B = !tile.buffer<f32, "" 1, "T" 16>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @escapes(%c: i1) kernel {
  %buffer = tile.alloc : !B
  // expected-error @+1 {{cannot take a buffer}}
  %either = arith.select %c, %buffer, %buffer : !B
  gpu.return
}}}

// -----

module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @no_init(%i: i32) kernel {
  // expected-error @+1 {{uses a ring that no tile.init has set up}}
  tile.arrive #tile.ring<name = "loaded", slots = 3, arrivals = 1>[%i]
  gpu.return
}}}
