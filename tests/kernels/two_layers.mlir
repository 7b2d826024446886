// Two layers of a network, as a pipeline of three roles. For each 32 rows of X:
//
//   H = max(X A, 0)      Y = H B + X C
//
// Each block also leaves the sums of the columns of its rows of Y.
//
// It has nothing in common with the gradient kernel but the passes. Its roles have one, two and two
// warps, so it multiplies by mma.sync. It copies by cp.async, so it also runs on sm_80. One of its
// rings is filled by ordinary stores, and the two terms of Y come in transposed layouts.
//
// The tensors are contiguous:
//   x   f16 [rows, 32]      a   f16 [32, 48]      b   f16 [48, 32]      c   f16 [32, 32]
//   y   f32 [rows, 32]      sums f32 [blocks, 32]

!N = tensor<32xf32, #tile.axes<"N">>
!RN = tensor<32x32xf32, #tile.axes<"R", "N">>
!RH = tensor<32x48xf32, #tile.axes<"R", "H">>
!bRM = !tile.buffer<f16, "R" 32, "M" 32>
!bMN = !tile.buffer<f16, "M" 32, "N" 32>
!bRH = !tile.buffer<f16, "R" 32, "H" 48>
!bMH = !tile.buffer<f16, "M" 32, "H" 48>
!bHN = !tile.buffer<f16, "H" 48, "N" 32>

gpu.module @kernels {
gpu.func @two_layers(%x_pointer: !llvm.ptr, %a_pointer: !llvm.ptr, %b_pointer: !llvm.ptr,
                     %c_pointer: !llvm.ptr, %y_pointer: !llvm.ptr, %sums_pointer: !llvm.ptr,
                     %rows: i32) kernel
    attributes {tile.roles = [#tile.role<"load", warps = 1>, #tile.role<"first", warps = 2>,
                              #tile.role<"second", warps = 2>]} {
  %c0 = arith.constant 0 : i32
  %c32 = arith.constant 32 : i32
  %c48 = arith.constant 48 : i32
  %start = arith.constant 0 : i64
  %by_1 = arith.constant 1 : i64
  %by_32 = arith.constant 32 : i64
  %by_48 = arith.constant 48 : i64
  %zero = arith.constant 0.0 : f32
  %zero_RH = tile.splat %zero : f32 to !RH
  %zero_N = tile.splat %zero : f32 to !N
  %block_id = gpu.block_id x
  %grid_size = gpu.grid_dim x
  %block = arith.index_cast %block_id : index to i32
  %blocks = arith.index_cast %grid_size : index to i32
  %first_row = arith.muli %block, %c32 : i32
  %step = arith.muli %blocks, %c32 : i32

  %a = tile.alloc {ring = "weights"} : !bMH
  %b = tile.alloc {ring = "weights"} : !bHN
  %c = tile.alloc {ring = "weights"} : !bMN
  %a_window = tile.window %a_pointer[%start] ["M", "H"] origins(%c0, %c0) sizes(%c32, %c48)
      strides(%by_48, %by_1) {vectorAxis = "H", width = 8 : i32} : !llvm.ptr to !tile.window<f16>
  %b_window = tile.window %b_pointer[%start] ["H", "N"] origins(%c0, %c0) sizes(%c48, %c32)
      strides(%by_32, %by_1) {vectorAxis = "N", width = 8 : i32} : !llvm.ptr to !tile.window<f16>
  %c_window = tile.window %c_pointer[%start] ["M", "N"] origins(%c0, %c0) sizes(%c32, %c32)
      strides(%by_32, %by_1) {vectorAxis = "N", width = 8 : i32} : !llvm.ptr to !tile.window<f16>
  tile.fetch %a_window, %a {tile.role = "load"} : !tile.window<f16> to !bMH
  tile.fetch %b_window, %b {tile.role = "load"} : !tile.window<f16> to !bHN
  tile.fetch %c_window, %c {tile.role = "load"} : !tile.window<f16> to !bMN

  %sums = scf.for %row = %first_row to %rows step %step iter_args(%sums_in = %zero_N) -> (!N) : i32 {
    %x = tile.alloc {ring = "inputs", slots = 3} : !bRM
    %x_window = tile.window %x_pointer[%start] ["R", "M"] origins(%row, %c0) sizes(%rows, %c32)
        strides(%by_32, %by_1) {vectorAxis = "M", width = 8 : i32} : !llvm.ptr to !tile.window<f16>
    tile.fetch %x_window, %x {tile.role = "load"} : !tile.window<f16> to !bRM

    %h = tile.alloc {ring = "hidden", slots = 2} : !bRH
    %XA = tile.product %x, %a over "M" {tile.role = "first"} : (!bRM, !bMH) -> !RH
    %H = arith.maximumf %XA, %zero_RH : !RH
    tile.store %H, %h[%c0] : !RH to !bRH

    // With C on the left, the rows of its accumulator are along N.
    %HB = tile.product %h, %b over "H" {tile.role = "second"} : (!bRH, !bHN) -> !RN
    %XC = tile.product %c, %x over "M" {tile.role = "second"} : (!bMN, !bRM) -> !RN
    %Y = arith.addf %HB, %XC : !RN
    %y_window = tile.window %y_pointer[%start] ["R", "N"] origins(%row, %c0) sizes(%rows, %c32)
        strides(%by_32, %by_1) {vectorAxis = "N", width = 4 : i32} : !llvm.ptr to !tile.window<f32>
    tile.write %Y, %y_window : !RN to !tile.window<f32>
    %columns = tile.reduce sum %Y along "R" : !RN to !N
    %sums_out = arith.addf %sums_in, %columns : !N
    scf.yield %sums_out : !N
  }

  %first_sum = arith.extui %first_row : i32 to i64
  %sums_window = tile.window %sums_pointer[%first_sum] ["N"] origins(%c0) sizes(%c32) strides(%by_1)
      {vectorAxis = "N", width = 4 : i32} : !llvm.ptr to !tile.window<f32>
  tile.write %sums, %sums_window : !N to !tile.window<f32>
  gpu.return
}
}
