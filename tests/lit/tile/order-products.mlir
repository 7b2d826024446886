// RUN: recurc-opt %s --tile-order-products | FileCheck %s
// The pass leaves its own output as it is.
// RUN: recurc-opt %s --tile-order-products --tile-order-products | FileCheck %s

#rows = #tile.layout<[V 2 by 1, T 2 by 8, V 2 by 8], [V 2 by 2, V 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4]>
!Sum = tensor<16x16xf32, #rows>
!Left = tensor<16x16xbf16, #rows>
!B = !tile.buffer<bf16, "V" 16, "T" 16>
#done = #tile.ring<name = "done", slots = 1, arrivals = 4>

module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {

// A kernel's own wait stays where it is, and no second one follows.
// CHECK-LABEL: gpu.func @early
// CHECK:       tile.fence
// CHECK-NEXT:  tile.mma
// CHECK-NEXT:  tile.commit
// CHECK-NEXT:  tile.wait
// CHECK-NOT:   tile.wait
gpu.func @early(%x: f32) kernel {
  %right = tile.alloc : !B
  %start = tile.splat %x : f32 to !Sum
  %left = tile.pack %start : !Sum to !Left
  %a = tile.mma warpgroup %left, %right : (!Left, !B) -> !Sum
  %done = tile.wait %a : !Sum
  %size = math.absf %start : !Sum
  %sum = arith.addf %size, %done : !Sum
  gpu.return
}

// Products that follow one another share a fence. The first result is used while the other products
// still run, so it ends a group of its own.
// CHECK-LABEL: gpu.func @overlap
// CHECK:       %[[READY:.*]]:2 = tile.fence %{{.*}}, %{{.*}} :
// CHECK-NEXT:  %[[A:.*]] = tile.mma warpgroup %[[READY]]#0
// CHECK-NEXT:  tile.commit
// CHECK-NEXT:  %[[B:.*]] = tile.mma warpgroup %[[READY]]#0, %{{.*}} plus %[[READY]]#1
// CHECK-NEXT:  %[[C:.*]] = tile.mma warpgroup %[[READY]]#0, %{{.*}} plus %[[B]]
// CHECK-NEXT:  tile.commit
// CHECK-NEXT:  math.absf
// CHECK-NEXT:  %[[A_DONE:.*]] = tile.wait %[[A]] : {{.*}} {pending = 1 : i32}
// CHECK-NEXT:  math.exp2 %[[A_DONE]]
// CHECK-NEXT:  %[[C_DONE:.*]] = tile.wait %[[C]] : {{[^{]*$}}
// CHECK-NEXT:  arith.addf %{{.*}}, %[[C_DONE]]
gpu.func @overlap(%x: f32) kernel {
  %right = tile.alloc : !B
  %start = tile.splat %x : f32 to !Sum
  %left = tile.pack %start : !Sum to !Left
  %a = tile.mma warpgroup %left, %right : (!Left, !B) -> !Sum
  %b = tile.mma warpgroup %left, %right plus %start : (!Left, !B, !Sum) -> !Sum
  %c = tile.mma warpgroup %left, %right plus %b : (!Left, !B, !Sum) -> !Sum
  %other = math.absf %start : !Sum
  %power = math.exp2 %a : !Sum
  %sum = arith.addf %power, %c : !Sum
  gpu.return
}

// Products whose results are needed together stay in one group. Splitting a later group leaves an
// earlier wait waiting for the same products.
// CHECK-LABEL: gpu.func @groups
// CHECK:       tile.mma
// CHECK-NEXT:  tile.mma
// CHECK-NEXT:  tile.commit
// CHECK-NEXT:  tile.mma
// CHECK-NEXT:  tile.commit
// CHECK-NEXT:  tile.mma
// CHECK-NEXT:  tile.commit
// CHECK-NEXT:  tile.wait %{{.*}}, %{{.*}} : {{.*}} {pending = 2 : i32}
// CHECK-NEXT:  arith.addf
// CHECK-NEXT:  tile.wait {{.*}} {pending = 1 : i32}
gpu.func @groups(%x: f32) kernel {
  %right = tile.alloc : !B
  %start = tile.splat %x : f32 to !Sum
  %left = tile.pack %start : !Sum to !Left
  %a = tile.mma warpgroup %left, %right : (!Left, !B) -> !Sum
  %b = tile.mma warpgroup %left, %right : (!Left, !B) -> !Sum
  %c = tile.mma warpgroup %left, %right : (!Left, !B) -> !Sum
  %d = tile.mma warpgroup %left, %right : (!Left, !B) -> !Sum
  %sum = arith.addf %a, %b : !Sum
  %power = math.exp2 %c : !Sum
  gpu.return
}

// An accumulator that is needed elsewhere is waited for before the next product adds to it.
// CHECK-LABEL: gpu.func @shared_addend
// CHECK:       %[[A:.*]] = tile.mma
// CHECK-NEXT:  tile.commit
// CHECK-NEXT:  %[[DONE:.*]] = tile.wait %[[A]]
// CHECK-NEXT:  tile.fence %{{.*}}, %[[DONE]]
gpu.func @shared_addend(%x: f32) kernel {
  %right = tile.alloc : !B
  %start = tile.splat %x : f32 to !Sum
  %left = tile.pack %start : !Sum to !Left
  %a = tile.mma warpgroup %left, %right : (!Left, !B) -> !Sum
  %b = tile.mma warpgroup %left, %right plus %a : (!Left, !B, !Sum) -> !Sum
  %sum = arith.addf %a, %b : !Sum
  gpu.return
}

// With explicit roles too, a product ends before its buffer is written, before its role signals,
// and before its block ends.
// CHECK-LABEL: gpu.func @effects
// CHECK:       tile.commit
// CHECK-NEXT:  tile.store
// CHECK-NEXT:  tile.wait
// CHECK-NEXT:  tile.store
// CHECK:       tile.commit
// CHECK-NEXT:  tile.wait
// CHECK-NEXT:  tile.arrive
// CHECK:       tile.commit
// CHECK-NEXT:  tile.wait
// CHECK-NEXT:  }
gpu.func @effects(%x: f32, %i: i32) kernel {
  %right = tile.alloc : !B
  %other = tile.alloc : !B
  tile.roles ["multiply"] warps [4] {
  ^bb0(%warp: i32):
    %start = tile.splat %x : f32 to !Sum
    %left = tile.pack %start : !Sum to !Left
    %a = tile.mma warpgroup %left, %right : (!Left, !B) -> !Sum
    tile.store %start, %other[%i] : !Sum to !B
    tile.store %start, %right[%i] : !Sum to !B
    %b = tile.mma warpgroup %left, %right : (!Left, !B) -> !Sum
    tile.arrive #done[%i]
    %c = tile.mma warpgroup %left, %right : (!Left, !B) -> !Sum
  }
  gpu.return
}

}}
