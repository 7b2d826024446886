// RUN: recurc-opt %s --split-input-file --tile-assign-roles --tile-assign-layouts \
// RUN:   --verify-diagnostics --mlir-print-local-scope | FileCheck %s

!T = tensor<64xf32, #tile.axes<"T">>
!TV = tensor<64x16xf32, #tile.axes<"T", "V">>
!bT = !tile.buffer<f32, "" 1, "T" 64>
!bKT = !tile.buffer<bf16, "K" 32, "T" 64>
!bVK = !tile.buffer<bf16, "V" 16, "K" 32>
// Four warps with 64 rows take wgmma, with both operands in shared memory. The accumulator's layout
// reaches the vector that scales its rows, and the sum of its rows.
// CHECK-LABEL: gpu.func @from_a_product
// CHECK:       tile.mma warpgroup {{.*}} {left_over_rows, tile.role = "a"}
// CHECK-SAME:    -> tensor<64x16xf32, #tile.layout<[V 2 by 1, T 2 by 8, V 2 by 8], [V 2 by 2, V 2 by 4, [[ROWS:T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 16, T 2 by 32]]]>>
// CHECK:       tile.load {{.*}} to tensor<64xf32, #tile.layout<[T 2 by 8], [*, *, [[ROWS]]]>>
// CHECK:       tile.reduce {{.*}} to tensor<64xf32, #tile.layout<[T 2 by 8], [*, *, [[ROWS]]]>>
// CHECK-NOT:   tile.convert_layout
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @from_a_product(%i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 4>]} {
  %k = tile.alloc : !bKT
  %s = tile.alloc : !bVK
  %gate = tile.alloc : !bT
  %ks = tile.product %k, %s over "K" : (!bKT, !bVK) -> !TV
  %e = tile.load %gate[%i] : !bT to !T
  %rows = tile.broadcast %e : !T to !TV
  %scaled = arith.mulf %ks, %rows : !TV
  %sums = tile.reduce sum %scaled along "V" : !TV to !T
  tile.store %sums, %gate[%i] : !T to !bT
  gpu.return
}}}

// -----

!TV = tensor<16x16xf32, #tile.axes<"T", "V">>
!bTK = !tile.buffer<bf16, "T" 16, "K" 16>
!bVK = !tile.buffer<bf16, "V" 16, "K" 16>
// One warp takes mma.sync, for which it loads the left operand. The two accumulators are each
// other's transposes, so their sum needs a conversion. The splat is made again in each layout.
// CHECK-LABEL: gpu.func @conflict
// CHECK:       %[[ZERO:.*]] = tile.splat {{.*}} #tile.layout<[V 2 by 1, T 2 by 8,
// CHECK:       %[[K:.*]] = tile.load
// CHECK:       %[[KS:.*]] = tile.mma warp %[[K]], %{{.*}} plus %[[ZERO]]
// CHECK:       tile.splat {{.*}} #tile.layout<[T 2 by 1, V 2 by 8,
// CHECK:       %[[SK:.*]] = tile.mma warp
// CHECK:       %[[TURNED:.*]] = tile.convert_layout %[[SK]]
// CHECK:       arith.addf %[[KS]], %[[TURNED]]
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @conflict(%x: f32) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %k = tile.alloc : !bTK
  %s = tile.alloc : !bVK
  %start = tile.splat %x : f32 to !TV
  %ks = tile.product %k, %s over "K" plus %start : (!bTK, !bVK, !TV) -> !TV
  %sk = tile.product %s, %k over "K" plus %start : (!bVK, !bTK, !TV) -> !TV
  %sum = arith.addf %ks, %sk : !TV
  gpu.return
}}}

// -----

!TV = tensor<32x16xf32, #tile.axes<"T", "V">>
!V = tensor<16xf32, #tile.axes<"V">>
!bTV = !tile.buffer<bf16, "T" 32, "V" 16>
// A matrix that no product reaches is a fragment too. Its rows span two warps, so each sums its own
// rows, and then every thread adds up the two warps' sums.
// CHECK-LABEL: gpu.func @across_warps
// CHECK:       tile.rename {{.*}} to tensor<{{.*}}, T.warp 2 by 1]>>
// CHECK:       tile.reduce sum %{{.*}} along "T"
// CHECK:       tile.convert_layout {{.*}} to tensor<2x16xf32, #tile.layout<[T.warp 2 by 1], [V 2 by 1, V 2 by 2, V 2 by 4, V 2 by 8, *, *]>>
// CHECK:       tile.reduce sum %{{.*}} along "T.warp"
module attributes {recurc.target = "sm_80"} { gpu.module @kernels {
gpu.func @across_warps(%i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 2>]} {
  %buffer = tile.alloc : !bTV
  %x = tile.load %buffer[%i] : !bTV to !TV
  %sums = tile.reduce sum %x along "T" : !TV to !V
  gpu.return
}}}

// -----

#pairs = #tile.layout<[T 2 by 1], [T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16, T 2 by 32]>
!T = tensor<64xf32, #tile.axes<"T">>
!bT = !tile.buffer<f32, "" 1, "T" 64>
// A layout that the kernel asks for is kept, and spreads back to the load.
// CHECK-LABEL: gpu.func @asked_for
// CHECK:       tile.load {{.*}} #tile.layout<[T 2 by 1], [T 2 by 2,
// CHECK-NOT:   tile.convert_layout
module attributes {recurc.target = "sm_80"} { gpu.module @kernels {
gpu.func @asked_for(%i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %buffer = tile.alloc : !bT
  %x = tile.load %buffer[%i] : !bT to !T
  %y = math.exp2 %x : !T
  %z = tile.convert_layout %y : !T to tensor<64xf32, #pairs>
  tile.store %z, %buffer[%i] : tensor<64xf32, #pairs> to !bT
  gpu.return
}}}

// -----

!bTK = !tile.buffer<bf16, "T" 32, "K" 16>
!bVK = !tile.buffer<bf16, "V" 16, "K" 16>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @too_few_rows() kernel attributes {tile.roles = [#tile.role<"a", warps = 4>]} {
  %k = tile.alloc : !bTK
  %s = tile.alloc : !bVK
  // expected-error @+1 {{needs a multiple of 64 rows, 16 for each warp of its role}}
  %ks = tile.product %k, %s over "K" : (!bTK, !bVK) -> tensor<32x16xf32, #tile.axes<"T", "V">>
  gpu.return
}}}

// -----

#one_warp = #tile.layout<[], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16]>
!bT = !tile.buffer<f32, "" 1, "T" 32>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @other_warps(%i: i32) kernel attributes {tile.roles = [#tile.role<"a", warps = 4>]} {
  %buffer = tile.alloc : !bT
  // expected-error @+1 {{has a layout that is not for the 4 warps of its role}}
  %x = tile.load %buffer[%i] : !bT to tensor<32xf32, #one_warp>
  gpu.return
}}}

// -----

!T = tensor<32xf32, #tile.axes<"T">>
!bT = !tile.buffer<f32, "" 1, "T" 32>
module attributes {recurc.target = "sm_90a"} { gpu.module @kernels {
gpu.func @branch(%i: i32, %c: i1) kernel attributes {tile.roles = [#tile.role<"a", warps = 1>]} {
  %buffer = tile.alloc : !bT
  %x = tile.load %buffer[%i] : !bT to !T
  // expected-error @+1 {{cannot give a tile that has no layout}}
  %y = scf.if %c -> !T { scf.yield %x : !T } else { scf.yield %x : !T }
  gpu.return
}}}
