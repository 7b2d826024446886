// RUN: recurc-opt %s --split-input-file --tile-distribute --verify-diagnostics | FileCheck %s

#row = #tile.layout<[K 2 by 1], [K 2 by 2, *, K 2 by 4, *, *]>
#one = #tile.layout<[], [*, *, *, *, *]>
// A sum takes the registers first, then one shuffle for each lane bit along the axis.
// CHECK-LABEL: gpu.func @sum
// CHECK:       llvm.load {{.*}} -> vector<2xi32>
// CHECK:       arith.addf
// CHECK:       gpu.shuffle xor %{{.*}}, %c1_i32
// CHECK:       gpu.shuffle xor %{{.*}}, %c4_i32
// CHECK-NOT:   gpu.shuffle
// CHECK:       scf.if
// CHECK:       llvm.store
module attributes {recurc.target = "sm_90a"} {
gpu.module @kernels {
  gpu.func @sum(%at: i32) kernel {
    %buffer = tile.alloc {offset = 0} : !tile.buffer<f32, "" 1, "K" 8>
    %x = tile.load %buffer[%at] : !tile.buffer<f32, "" 1, "K" 8> to tensor<8xf32, #row>
    %total = tile.reduce sum %x along "K" : tensor<8xf32, #row> to tensor<f32, #one>
    tile.store %total, %buffer[%at] : tensor<f32, #one> to !tile.buffer<f32, "" 1, "K" 8>
    gpu.return
  }
}
}

// -----

#ring = #tile.ring<name = "full", offset = 64, slots = 4, arrivals = 2>
// CHECK-LABEL: gpu.func @roles
// CHECK:       nvvm.mbarrier.init %{{.*}}, %c64_i32
// CHECK:       gpu.barrier
// CHECK:       nvvm.setmaxregister increase 200
// CHECK:       mbarrier.try_wait.parity
// CHECK:       } else {
// CHECK:       nvvm.setmaxregister decrease 56
// CHECK:       nvvm.fence.proxy {kind = #nvvm.proxy_kind<async.shared>
// CHECK:       nvvm.mbarrier.arrive
module attributes {recurc.target = "sm_90a"} {
gpu.module @kernels {
  gpu.func @roles(%step: i32) kernel {
    tile.init [#ring]
    tile.roles ["take", "give"] warps [4, 4] attributes {registers = array<i32: 200, 56>} {
    ^bb0(%warp: i32):
      tile.await #ring[%step]
    }, {
    ^bb0(%warp: i32):
      tile.arrive #ring[%step] {publishes}
    }
    gpu.return
  }
}
}

// -----

#lanes = #tile.layout<[], [K 2 by 1]>
#registers = #tile.layout<[K 2 by 1], [*]>
module attributes {recurc.target = "sm_90a"} {
func.func @move(%x: tensor<2xf32, #lanes>) {
  // expected-error @+1 {{would move data between threads}}
  %y = tile.broadcast %x : tensor<2xf32, #lanes> to tensor<2xf32, #registers>
  return
}
}

// -----

#lanes = #tile.layout<[], [K 2 by 1]>
module attributes {recurc.target = "sm_90a"} {
func.func @multiply(%x: tensor<2xf32, #lanes>) {
  // expected-error @+1 {{needs the layout of fragments}}
  %y = tile.mma tf32 %x, %x : (tensor<2xf32, #lanes>, tensor<2xf32, #lanes>) -> tensor<2xf32, #lanes>
  return
}
}

// -----

#row = #tile.layout<[K 2 by 1], []>
module attributes {recurc.target = "sm_90a"} {
gpu.module @kernels {
  gpu.func @scalar(%x: f32) kernel {
    %tile = tile.splat %x : f32 to tensor<2xf32, #row>
    // expected-error @+1 {{needs a tile without axes}}
    %y = tile.scalar %tile : tensor<2xf32, #row>
    gpu.return
  }
}
}

// -----

// Two views that differ by constants have one address, and the constants are displacements from it.
// CHECK-LABEL: gpu.func @folded
// CHECK:       %[[BASE:.*]] = llvm.inttoptr
// CHECK:       llvm.getelementptr inbounds %[[BASE]][%c1040_i32]
// CHECK:       llvm.getelementptr inbounds %[[BASE]][%c1168_i32]
#row = #tile.layout<[], [K 2 by 1, K 2 by 2, K 2 by 4, K 2 by 8, K 2 by 16]>
!rows = !tile.buffer<f32, "T" 8, "K" 32 pitch 32>
!row = !tile.buffer<f32, "" 1, "K" 32>
module attributes {recurc.target = "sm_90a"} {
gpu.module @kernels {
  gpu.func @folded(%at: i32) kernel attributes {tile.fold_offsets} {
    %buffer = tile.alloc {offset = 1040} : !rows
    %zero = arith.constant 0 : i32
    %pitch = arith.constant 128 : i32
    %below = arith.addi %at, %pitch : i32
    %from = tile.view %buffer[%at] : !rows to !row
    %to = tile.view %buffer[%below] : !rows to !row
    %x = tile.load %from[%zero] : !row to tensor<32xf32, #row>
    tile.store %x, %to[%zero] : tensor<32xf32, #row> to !row
    gpu.return
  }
}
}
