// RUN: recurc-opt %s --split-input-file --tile-allocate --tile-insert-barriers --verify-diagnostics \
// RUN:   | FileCheck %s
// The pass finds nothing to add to its own output.
// RUN: recurc-opt %s --split-input-file --tile-allocate --tile-insert-barriers --tile-insert-barriers \
// RUN:   --verify-diagnostics | FileCheck %s

!Rows = tensor<64x16xf32, #tile.layout<[V 2 by 1, T 2 by 8, V 2 by 8],
    [V 2 by 2, V 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 16, T 2 by 32]>>
!B = !tile.buffer<bf16, "T" 64, "V" 16>
!Right = !tile.buffer<bf16, "V" 16, "K" 16>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {

// One barrier orders the load after the store, and the product too, so a proxy fence precedes it.
// The next iteration's store needs another. Role c takes part in neither.
// CHECK-LABEL: gpu.func @between_roles
// CHECK:       scf.for
// CHECK-NEXT:    tile.barrier ["a", "b"] id 1 warps 8
// CHECK-NEXT:    tile.store
// CHECK-NEXT:    tile.proxy_fence {tile.role = "a"}
// CHECK-NEXT:    tile.barrier ["a", "b"] id 1 warps 8
// CHECK-NEXT:    tile.load
// CHECK-NEXT:    tile.fence
// CHECK-NEXT:    tile.mma
gpu.func @between_roles(%x: f32, %i: i32) kernel attributes {tile.roles = [
    #tile.role<"a", warps = 4>, #tile.role<"b", warps = 4>, #tile.role<"c", warps = 1>]} {
  %buffer = tile.alloc : !B
  %right = tile.alloc : !Right
  %tile = tile.splat %x : f32 to !Rows
  scf.for %j = %i to %i step %i : i32 {
    tile.store %tile, %buffer[%i] {tile.role = "a"} : !Rows to !B
    %y = tile.load %buffer[%i] {tile.role = "b"} : !B to !Rows
    tile.fence nothing {tile.role = "b"}
    %z = tile.mma warpgroup %buffer, %right {tile.role = "b"} : (!B, !Right) -> !Rows
    tile.commit {tile.role = "b"}
    %done = tile.wait %z : !Rows {tile.role = "b"}
  }
  gpu.return
}

// Each warp sends the rows that it has stored, so it meets no other warp. It waits for TMA only when
// it needs the buffer again, and before the kernel ends.
// CHECK-LABEL: gpu.func @send
// CHECK:       scf.for
// CHECK-NEXT:    tile.drain
// CHECK-NEXT:    tile.sync
// CHECK-NEXT:    tile.store
// CHECK-NEXT:    tile.proxy_fence
// CHECK-NEXT:    tile.sync
// CHECK-NEXT:    tile.send_mapped
// CHECK-NEXT:  {{^ *[}]}}
// CHECK-NEXT:  tile.drain
// CHECK-NEXT:  gpu.return
gpu.func @send(%map: !llvm.ptr, %x: f32, %i: i32) kernel
    attributes {tile.roles = [#tile.role<"a", warps = 4>]} {
  %buffer = tile.alloc : !B
  %tile = tile.splat %x : f32 to !Rows
  scf.for %j = %i to %i step %i : i32 {
    tile.store %tile, %buffer[%i] {tile.role = "a"} : !Rows to !B
    tile.send_mapped %buffer, %map[%i, %j] rows 16 {tile.role = "a"} : !B to !llvm.ptr
  }
  gpu.return
}

// A barrier in a branch does not count after it.
// CHECK-LABEL: gpu.func @branch
// CHECK:       scf.if
// CHECK-NEXT:    tile.barrier
// CHECK-NEXT:    tile.load
// CHECK-NEXT:  {{^ *[}]}}
// CHECK-NEXT:  tile.barrier
// CHECK-NEXT:  tile.load
gpu.func @branch(%x: f32, %i: i32, %c: i1) kernel
    attributes {tile.roles = [#tile.role<"a", warps = 4>, #tile.role<"b", warps = 4>]} {
  %buffer = tile.alloc : !B
  %tile = tile.splat %x : f32 to !Rows
  tile.store %tile, %buffer[%i] {tile.role = "a"} : !Rows to !B
  scf.if %c {
    %y = tile.load %buffer[%i] {tile.role = "b"} : !B to !Rows
  }
  %z = tile.load %buffer[%i] {tile.role = "b"} : !B to !Rows
  gpu.return
}

}}

// -----

!T = tensor<64xf32, #tile.layout<[], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16, T 2 by 32]>>
!B = !tile.buffer<f32, "" 1, "T" 64>
// A thread reads back its own element with nothing between. The second buffer shares the memory of
// the first, and that needs a barrier.
// CHECK-LABEL: gpu.func @shared_memory
// CHECK:       tile.store
// CHECK-NEXT:  tile.load
// CHECK-NEXT:  tile.barrier ["a"] id 1 warps 2
// CHECK-NEXT:  tile.store
module attributes {recurc.target = "sm_80", recurc.shared_memory_limit = 256} { gpu.module @kernels {
gpu.func @shared_memory(%x: f32, %i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 2>]} {
  %first = tile.alloc : !B
  %second = tile.alloc : !B
  %tile = tile.splat %x : f32 to !T
  tile.store %tile, %first[%i] {tile.role = "a"} : !T to !B
  %y = tile.load %first[%i] {tile.role = "a"} : !B to !T
  tile.store %y, %second[%i] {tile.role = "a"} : !T to !B
  gpu.return
}}}

// -----

#rows = #tile.layout<[K 2 by 1, T 2 by 8, K 2 by 8], [K 2 by 2, K 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4]>
!Sum = tensor<16x16xf32, #rows>
!Left = tensor<16x16xbf16, #rows>
!B = !tile.buffer<bf16, "T" 16, "K" 16>
#loaded = #tile.ring<name = "loaded", slots = 2, arrivals = 1>
#prepared = #tile.ring<name = "prepared", slots = 2, arrivals = 1>
#scanned = #tile.ring<name = "scanned", slots = 2, arrivals = 4>
// Explicit rings order the roles. The pass adds the fences that they need, and a sync within a warp.
// CHECK-LABEL: gpu.func @explicit
// CHECK-NOT:   tile.barrier
// CHECK:       tile.arrive #scanned[%{{[a-z0-9]*}}]{{$}}
// CHECK:       tile.await #loaded[%{{[a-z0-9]*}}]{{$}}
// CHECK:       tile.load
// CHECK-NEXT:  tile.sync
// CHECK-NEXT:  tile.store
// CHECK-NEXT:  tile.arrive #prepared[%{{.*}}] {publishes}
// CHECK:       tile.await #scanned[%{{.*}}] {previous, reclaims}
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @explicit(%map: !llvm.ptr, %x: f32, %i: i32, %step: i32) kernel {
  %keys = tile.alloc {ring = "chunk", slots = 2} : !B
  %slot = tile.slot %keys[%step] : !B
  tile.init [#loaded, #prepared, #scanned]
  tile.roles ["scan", "prepare", "load"] warps [4, 1, 1] {
  ^bb0(%warp: i32):
    %state = tile.splat %x : f32 to !Sum
    %left = tile.pack %state : !Sum to !Left
    tile.await #prepared[%step]
    %ready = tile.fence %left : !Left
    %sum = tile.mma warpgroup %ready, %slot : (!Left, !B) -> !Sum
    tile.commit
    %done = tile.wait %sum : !Sum
    tile.arrive #scanned[%step]
  }, {
  ^bb0(%warp: i32):
    tile.await #loaded[%step]
    %k = tile.load %slot[%i] : !B to !Sum
    tile.store %k, %slot[%i] : !Sum to !B
    tile.arrive #prepared[%step]
  }, {
  ^bb0(%warp: i32):
    tile.await #scanned[%step] {previous}
    tile.fetch_mapped %map[%i, %i], %slot for #loaded[%step] : !llvm.ptr to !B
    tile.arrive #loaded[%step]
  }
  gpu.return
}}}

// -----

!Up = tensor<64xf32, #tile.layout<[], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16, T 2 by 32]>>
!Down = tensor<64xf32, #tile.layout<[], [T 2 by 32, T 2 by 16, T 2 by 8, T 2 by 4, T 2 by 2, T 2 by 1]>>
!B = !tile.buffer<f32, "" 1, "T" 64>
// Without roles, the whole block meets. That also works on Vulkan.
// CHECK-LABEL: gpu.func @whole_block
// CHECK:       tile.store
// CHECK-NEXT:  gpu.barrier
// CHECK-NEXT:  tile.load
module attributes {recurc.target = "vulkan"} { gpu.module @kernels {
gpu.func @whole_block(%x: f32, %i: i32) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
  %buffer = tile.alloc : !B
  %tile = tile.splat %x : f32 to !Up
  tile.store %tile, %buffer[%i] : !Up to !B
  %y = tile.load %buffer[%i] : !B to !Down
  gpu.return
}}}

// -----

#rows = #tile.layout<[K 2 by 1, T 2 by 8, K 2 by 8], [K 2 by 2, K 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4]>
!Sum = tensor<16x16xf32, #rows>
!Left = tensor<16x16xbf16, #rows>
!B = !tile.buffer<bf16, "T" 16, "K" 16>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @no_wait(%x: f32, %i: i32) kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
  %buffer = tile.alloc : !B
  %state = tile.splat %x : f32 to !Sum
  %left = tile.pack %state : !Sum to !Left
  %sum = tile.mma warpgroup %left, %buffer : (!Left, !B) -> !Sum
  // expected-error @+1 {{writes a buffer that a product is still reading; wait for it first}}
  tile.store %state, %buffer[%i] : !Sum to !B
  gpu.return
}}}

// -----

!B = !tile.buffer<bf16, "T" 64, "V" 16>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @other_warps(%map: !llvm.ptr, %i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 4>]} {
  %buffer = tile.alloc : !B
  // expected-error @+1 {{takes 2 warps, and its role has 4}}
  tile.send_mapped %buffer, %map[%i, %i] rows 32 {tile.role = "a"} : !B to !llvm.ptr
  gpu.return
}}}

// -----

!B = !tile.buffer<f32, "T" 16, "T'" 16>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @outside() kernel {
  %buffer = tile.alloc : !B
  // expected-error @+1 {{accesses a buffer outside the kernel's roles}}
  tile.invert %buffer : !B
  tile.roles ["a"] warps [1] {
  ^bb0(%warp: i32):
  }
  gpu.return
}}}

// -----

// cp.async ends after its own warp has gone on, so the role that awaits it fences it for wgmma.
// CHECK-LABEL: gpu.func @fetched
// CHECK:       tile.arrive #loaded[%{{.*}}] {fetches}
// CHECK:       tile.await #loaded
// CHECK-NEXT:  tile.arrive #passed[%{{.*}}] {publishes}
// CHECK:       tile.await #passed
// CHECK-NOT:   tile.proxy_fence
// CHECK:       tile.mma
#rows = #tile.layout<[K 2 by 1, T 2 by 8, K 2 by 8], [K 2 by 2, K 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4]>
#loaded = #tile.ring<name = "loaded", slots = 1, arrivals = 1>
#passed = #tile.ring<name = "passed", slots = 1, arrivals = 1>
!Sum = tensor<16x16xf32, #rows>
!Left = tensor<16x16xbf16, #rows>
!B = !tile.buffer<bf16, "T" 16, "K" 16>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @fetched(%p: !llvm.ptr, %x: f32, %i: i32, %n: i64) kernel {
  %buffer = tile.alloc : !B
  tile.init [#loaded, #passed]
  tile.roles ["load", "pass", "multiply"] warps [1, 3, 4] {
  ^bb0(%warp: i32):
    %window = tile.window %p[%n] ["T", "K"] origins(%i, %i) sizes(%i, %i) strides(%n, %n)
        {vectorAxis = "K", width = 8 : i32} : !llvm.ptr to !tile.window<bf16>
    tile.fetch %window, %buffer : !tile.window<bf16> to !B
    tile.arrive #loaded[%i] {fetches}
  }, {
  ^bb0(%warp: i32):
    tile.await #loaded[%i]
    tile.arrive #passed[%i]
  }, {
  ^bb0(%warp: i32):
    %state = tile.splat %x : f32 to !Sum
    %left = tile.pack %state : !Sum to !Left
    tile.await #passed[%i]
    %sum = tile.mma warpgroup %left, %buffer : (!Left, !B) -> !Sum
  }
  gpu.return
}}}

// -----

!Rows = !tile.buffer<f32, "T" 2, "K" 32 pitch 32>
!Row = !tile.buffer<f32, "" 1, "K" 32>
!Group = tensor<32x2xf32, #tile.layout<[], [K 2 by 1, K 2 by 2, K 2 by 4, K 2 by 8, K 2 by 16, T 2 by 1]>>
!Step = tensor<32xf32, #tile.layout<[], [K 2 by 1, K 2 by 2, K 2 by 4, K 2 by 8, K 2 by 16, *]>>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {

// The three phases of a serial kernel. The steps conflict with the other phases but not with one
// another, so their barrier goes before their loop. The same two barriers also order each group
// after the last.
// CHECK-LABEL: gpu.func @phases
// CHECK:       scf.for
// CHECK-NEXT:    tile.store
// CHECK-NEXT:    gpu.barrier
// CHECK-NEXT:    scf.for
// CHECK-NOT:       gpu.barrier
// CHECK:           tile.store
// CHECK-NEXT:    {{^ *[}]}}
// CHECK-NEXT:    gpu.barrier
// CHECK-NEXT:    tile.load
// CHECK-NOT:   gpu.barrier
gpu.func @phases(%x: f32, %i: i32) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
  %in = tile.alloc : !Rows
  %out = tile.alloc {disjoint_stores} : !Rows
  %tile = tile.splat %x : f32 to !Group
  scf.for %group = %i to %i step %i : i32 {
    tile.store %tile, %in[%i] : !Group to !Rows
    scf.for %offset = %i to %i step %i : i32 {
      %from = tile.view %in[%offset] : !Rows to !Row
      %to = tile.view %out[%offset] : !Rows to !Row
      %step = tile.load %from[%i] : !Row to !Step
      tile.store %step, %to[%i] : !Step to !Row
    }
    %results = tile.load %out[%i] : !Rows to !Group
  }
  gpu.return
}

// Without `disjoint_stores`, two views may overlap in any way.
// CHECK-LABEL: gpu.func @overlapping_views
// CHECK:       scf.for
// CHECK-NEXT:    tile.view
// CHECK-NEXT:    gpu.barrier
// CHECK-NEXT:    tile.store
gpu.func @overlapping_views(%x: f32, %i: i32) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
  %out = tile.alloc : !Rows
  %step = tile.splat %x : f32 to !Step
  scf.for %offset = %i to %i step %i : i32 {
    %to = tile.view %out[%offset] : !Rows to !Row
    tile.store %step, %to[%i] : !Step to !Row
  }
  gpu.return
}
}}

// -----

!Row = !tile.buffer<f32, "" 1, "K" 32>
!Step = tensor<32xf32, #tile.layout<[], [K 2 by 1, K 2 by 2, K 2 by 4, K 2 by 8, K 2 by 16, *]>>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @divergent(%x: f32, %i: i32) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
  %row = tile.alloc : !Row
  %step = tile.splat %x : f32 to !Step
  %id = gpu.thread_id x
  %thread = arith.index_cast %id : index to i32
  scf.for %j = %i to %thread step %i : i32 {
    tile.store %step, %row[%i] : !Step to !Row
    // expected-error @+1 {{needs a barrier in a branch or loop that depends on the thread}}
    %back = tile.load %row[%i] : !Row to !Step
  }
  gpu.return
}}}

// -----

// Each warp loads all of a right operand, and so waits for the others' stores.
// CHECK-LABEL: gpu.func @right_operand
// CHECK:       tile.store
// CHECK-NEXT:  tile.barrier ["a"] id 1 warps 4
// CHECK-NEXT:  tile.load
!Rows = tensor<64x16xf32, #tile.layout<[V 2 by 1, T 2 by 8, V 2 by 8],
    [V 2 by 2, V 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 16, T 2 by 32]>>
!Block = tensor<16x16xf32, #tile.layout<[V 2 by 1, T 2 by 8, V 2 by 8],
    [V 2 by 2, V 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4]>>
!B = !tile.buffer<f32, "V" 16, "T" 64>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @right_operand(%x: f32, %i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 4>]} {
  %buffer = tile.alloc : !B
  %tile = tile.splat %x : f32 to !Rows
  tile.store %tile, %buffer[%i] {tile.role = "a"} : !Rows to !B
  %right = tile.load %buffer[%i] {tile.role = "a"} : !B to !Block
  %product = tile.mma tf32 %tile, %right {tile.role = "a"} : (!Rows, !Block) -> !Rows
  gpu.return
}}}
