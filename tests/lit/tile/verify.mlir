// RUN: recurc-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: f32) {
  // expected-error @+1 {{must keep the element type}}
  %y = tile.splat %x : f32 to tensor<16xi32, #tile.axes<"T">>
  return
}

// -----

func.func @f(%x: f32) {
  // expected-error @+1 {{must be tile}}
  %y = tile.splat %x : f32 to tensor<16x16xf32, #tile.axes<"T">>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{gives a tile of i32}}
  %y = tile.index "T" : tensor<16xf32, #tile.axes<"T">>
  return
}

// -----

func.func @f(%x: tensor<16xf32, #tile.axes<"T">>) {
  // expected-error @+1 {{must keep the axis "T" and its size}}
  %y = tile.broadcast %x : tensor<16xf32, #tile.axes<"T">> to tensor<16xf32, #tile.axes<"V">>
  return
}

// -----

func.func @f(%x: tensor<16xf32, #tile.axes<"T">>) {
  // expected-error @+1 {{mixes tiles with and without layouts}}
  %y = tile.broadcast %x : tensor<16xf32, #tile.axes<"T">> to tensor<2xf32, #tile.layout<[], [K 2 by 1]>>
  return
}

// -----

func.func @f(%x: tensor<16xf32, #tile.axes<"T">>) {
  // expected-error @+1 {{must keep the shape}}
  %y = tile.rename %x : tensor<16xf32, #tile.axes<"T">> to tensor<16x16xf32, #tile.axes<"T", "V">>
  return
}

// -----

func.func @f(%x: tensor<16xf32, #tile.axes<"T">>) {
  // expected-error @+1 {{must change only the element type}}
  %y = tile.pack %x : tensor<16xf32, #tile.axes<"T">> to tensor<16x16xbf16, #tile.axes<"T", "V">>
  return
}

// -----

func.func @f(%x: tensor<16x16xbf16, #tile.axes<"T", "V">>) {
  // expected-error @+1 {{must change only the element type}}
  %y = tile.unpack %x : tensor<16x16xbf16, #tile.axes<"T", "V">> to tensor<16xf32, #tile.axes<"T">>
  return
}

// -----

func.func @f(%x: tensor<16xf32, #tile.axes<"T">>) {
  // expected-error @+1 {{must keep the axes and their sizes}}
  %y = tile.convert_layout %x : tensor<16xf32, #tile.axes<"T">> to tensor<16xf32, #tile.axes<"V">>
  return
}

// -----

func.func @f(%x: tensor<2xf32, #tile.layout<[], [K 2 by 1]>>) {
  // expected-error @+1 {{reaches past its parts}}
  %y = tile.splice %x along "K" from 1 : tensor<2xf32, #tile.layout<[], [K 2 by 1]>> to tensor<2xf32, #tile.layout<[], [K 2 by 1]>>
  return
}

// -----

func.func @f(%x: tensor<2xf32, #tile.layout<[], [K 2 by 1]>>) {
  // expected-error @+1 {{needs a positive distance}}
  %y = tile.exchange %x along "K" by 0 : tensor<2xf32, #tile.layout<[], [K 2 by 1]>>
  return
}

// -----

func.func @f(%x: tensor<16x16xf32, #tile.axes<"T", "V">>) {
  // expected-error @+1 {{must remove the axis "K" and keep the others}}
  %y = tile.reduce sum %x along "K" : tensor<16x16xf32, #tile.axes<"T", "V">> to tensor<16xf32, #tile.axes<"T">>
  return
}

// -----

func.func @f(%a: !tile.buffer<bf16, "T" 16, "K" 16>, %b: !tile.buffer<bf16, "V" 16, "K" 16>) {
  // expected-error @+1 {{needs two matrices with the same size along "N"}}
  %y = tile.product %a, %b over "N" : (!tile.buffer<bf16, "T" 16, "K" 16>, !tile.buffer<bf16, "V" 16, "K" 16>) -> tensor<16x16xf32, #tile.axes<"T", "V">>
  return
}

// -----

func.func @f(%a: !tile.buffer<bf16, "T" 16, "K" 16>) {
  // expected-error @+1 {{has the axis "T" in both operands; rename it in one with tile.alias}}
  %y = tile.product %a, %a over "K" : (!tile.buffer<bf16, "T" 16, "K" 16>, !tile.buffer<bf16, "T" 16, "K" 16>) -> tensor<16x16xf32, #tile.axes<"T", "V">>
  return
}

// -----

func.func @f(%a: !tile.buffer<bf16, "T" 16, "K" 16>) {
  // expected-error @+1 {{takes a buffer on the left only on a warpgroup}}
  %y = tile.mma warp %a, %a : (!tile.buffer<bf16, "T" 16, "K" 16>, !tile.buffer<bf16, "T" 16, "K" 16>) -> tensor<16x16xf32, #tile.layout<[K 2 by 1, T 2 by 8, K 2 by 8], [K 2 by 2, K 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4]>>
  return
}

// -----

func.func @f(%x: tensor<16x16xbf16, #tile.axes<"T", "V">>) {
  // expected-error @+1 {{gives their axis other than "T"}}
  %y = tile.dot %x, %x over "T" : tensor<16x16xbf16, #tile.axes<"T", "V">> to tensor<16xf32, #tile.axes<"T">>
  return
}

// -----

func.func @f(%x: tensor<2xf32, #tile.layout<[], [K 2 by 1]>>) {
  // expected-error @+1 {{takes the fragments of products}}
  %y = tile.fence %x : tensor<2xf32, #tile.layout<[], [K 2 by 1]>>
  return
}

// -----

func.func @f(%a: !tile.buffer<bf16, "T" 16, "K" 16>) {
  // expected-error @+1 {{needs a square buffer of f32}}
  tile.invert %a : !tile.buffer<bf16, "T" 16, "K" 16>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{makes a whole matrix; take some of its rows with tile.view}}
  %a = tile.alloc : !tile.buffer<bf16, "T" 16 of 32, "K" 128>
  return
}

// -----

// expected-error @+1 {{some rows only of a taller, swizzled matrix}}
!Shorter = !tile.buffer<bf16, "T" 32 of 16, "K" 128>

// -----

func.func @f() {
  %bytes = tile.alloc : !tile.buffer<f32, "" 1, "word" 1024>
  %zero = arith.constant 0 : i32
  // Its two panels take 4096 bytes, but the other 16 rows of the first lie between them.
  // expected-error @+1 {{reaches outside its base}}
  %rows = tile.view %bytes[%zero] : !tile.buffer<f32, "" 1, "word" 1024> to !tile.buffer<bf16, "T" 16 of 32, "K" 128>
  return
}

// -----

func.func @f(%x: tensor<32xi32, #tile.layout<[], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16]>>) {
  // expected-error @+1 {{needs one or more tiles of floats}}
  %any = tile.any_not_finite %x : tensor<32xi32, #tile.layout<[], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16]>>
  return
}

// -----

func.func @f(%x: tensor<32xi32, #tile.layout<[], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16]>>, %levels: !llvm.ptr) {
  // expected-error @+1 {{needs a tile of f32 or f16}}
  tile.watch %x, %levels tag 1 : tensor<32xi32, #tile.layout<[], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16]>>, !llvm.ptr
  return
}

// -----

func.func @f(%x: tensor<32xf32, #tile.layout<[], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16]>>,
             %window: !tile.window<f16>, %levels: !llvm.ptr) {
  // expected-error @+1 {{takes either the elements in a window or its first ones}}
  tile.watch %x in %window : !tile.window<f16>, %levels tag 1 {first = 8 : i32}
      : tensor<32xf32, #tile.layout<[], [T 2 by 1, T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16]>>, !llvm.ptr
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{has slots, so it needs the name of a ring}}
  %a = tile.alloc {slots = 2} : !tile.buffer<bf16, "T" 16, "K" 16>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{must be aligned to 256 bytes}}
  %a = tile.alloc {offset = 16} : !tile.buffer<bf16, "T" 16, "K" 16>
  return
}

// -----

func.func @f(%a: !tile.buffer<bf16, "T" 16, "K" 16>, %i: i32) {
  // expected-error @+1 {{needs the tile.alloc of a ring's buffer}}
  %b = tile.slot %a[%i] : !tile.buffer<bf16, "T" 16, "K" 16>
  return
}

// -----

func.func @f(%a: !tile.buffer<bf16, "T" 16, "K" 16>) {
  // expected-error @+1 {{must change only the names of the axes}}
  %b = tile.alias %a : !tile.buffer<bf16, "T" 16, "K" 16> to !tile.buffer<f16, "T" 16, "K" 16>
  return
}

// -----

func.func @f(%p: !llvm.ptr, %i: i32) {
  // expected-error @+1 {{in device memory needs a buffer with a pitch}}
  %a = tile.view %p[%i] : !llvm.ptr to !tile.buffer<bf16, "T" 16, "K" 16>
  return
}

// -----

!Words = !tile.buffer<f32, "" 1, "word" 256>
func.func @f(%words: !Words) {
  %offset = arith.constant 768 : i32
  // expected-error @+1 {{reaches outside its base, which has 1024 bytes}}
  %a = tile.view %words[%offset] : !Words to !tile.buffer<bf16, "T" 16, "K" 16>
  return
}

// -----

!Words = !tile.buffer<f32, "" 1, "word" 256>
func.func @f(%words: !Words) {
  %offset = arith.constant 128 : i32
  // expected-error @+1 {{must be aligned to 256 bytes}}
  %a = tile.view %words[%offset] : !Words to !tile.buffer<bf16, "T" 16, "K" 16>
  return
}

// -----

!Swizzled = !tile.buffer<f32, "T" 16, "K" 16>
func.func @f(%matrix: !Swizzled, %i: i32) {
  // expected-error @+1 {{cannot take a part of a swizzled buffer}}
  %a = tile.view %matrix[%i] : !Swizzled to !tile.buffer<f32, "" 1, "K" 16>
  return
}

// -----

#pairs = #tile.layout<[T 2 by 1], [T 2 by 2, T 2 by 4, T 2 by 8, T 2 by 16, T 2 by 32]>
!Short = !tile.buffer<f32, "" 1, "" 32>
func.func @f(%p: !llvm.ptr, %short: !Short, %i: i32, %n: i64) {
  %window = tile.window %p[%n] ["T"] origins(%i) sizes(%i) strides(%n)
      {vectorAxis = "T", width = 2 : i32} : !llvm.ptr to !tile.window<f32>
  // expected-error @+1 {{needs a buffer of one row, with 64 elements of the window's type}}
  tile.request #pairs of %window into %short : !tile.window<f32> to !Short
  return
}

// -----

func.func @f(%a: !tile.buffer<bf16, "T" 16, "K" 16>, %i: i32) {
  // expected-error @+1 {{has a tile with the axis "V", which the buffer lacks}}
  %y = tile.load %a[%i] : !tile.buffer<bf16, "T" 16, "K" 16> to tensor<16x16xf32, #tile.axes<"T", "V">>
  return
}

// -----

func.func @f(%x: tensor<16xf32, #tile.axes<"V">>, %a: !tile.buffer<bf16, "T" 16, "V" 16>, %i: i32) {
  // expected-error @+1 {{needs a tile with the buffer's rows}}
  tile.store %x, %a[%i] : tensor<16xf32, #tile.axes<"V">> to !tile.buffer<bf16, "T" 16, "V" 16>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{needs an id from 1 to 15}}
  tile.barrier ["a"] id 0 warps 4
  return
}

// -----

func.func @f(%w: !tile.window<f32>) {
  // expected-error @+1 {{needs a window that tile.window made}}
  %y = tile.read %w : !tile.window<f32> to tensor<16xf32, #tile.axes<"T">>
  return
}

// -----

func.func @f(%w: !tile.window<f32>, %a: !tile.buffer<bf16, "T" 16, "K" 16>) {
  // expected-error @+1 {{needs a buffer of f32, or of the window's type}}
  tile.fetch %w, %a : !tile.window<f32> to !tile.buffer<bf16, "T" 16, "K" 16>
  return
}

// -----

func.func @f(%p: !llvm.ptr, %a: !tile.buffer<bf16, "T" 512, "K" 16>, %i: i32) {
  // expected-error @+1 {{a box of up to 256 by 256}}
  tile.fetch_mapped %p[%i, %i], %a : !llvm.ptr to !tile.buffer<bf16, "T" 512, "K" 16>
  return
}

// -----

func.func @f(%p: !llvm.ptr, %a: !tile.buffer<bf16, "T" 16, "K" 16>, %i: i32) {
  // expected-error @+1 {{must give a multiple of 8 rows}}
  tile.send_mapped %a, %p[%i, %i] rows 4 : !tile.buffer<bf16, "T" 16, "K" 16> to !llvm.ptr
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{trades registers between whole warpgroups}}
  tile.roles ["a"] warps [1] attributes {registers = array<i32: 40>} { ^bb0(%warp: i32): }
  return
}

// -----

func.func @f(%i: i32) {
  // expected-error @+1 {{a ring has 1 to 1024 slots}}
  tile.arrive #tile.ring<name = "r", slots = 0, arrivals = 1>[%i]
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{a role has 1, 2, 4, 8, 16 or 32 warps}}
  tile.sync {tile.roles = [#tile.role<"a", warps = 3>]}
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{has two roles named "a"}}
  tile.sync {tile.roles = [#tile.role<"a", warps = 1>, #tile.role<"a", warps = 1>]}
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{each axis of a tile needs a name of its own}}
  %y = tile.index "T" : tensor<2x2xi32, #tile.axes<"T", "T">>
  return
}

// -----

func.func @f(%k: !tile.buffer<bf16, "T" 64, "K" 256>, %i: i32) {
  // expected-error @+1 {{must take whole panels of a swizzled matrix}}
  %y = tile.columns %k[%i] : !tile.buffer<bf16, "T" 64, "K" 256> to !tile.buffer<bf16, "T" 64, "K" 32>
  return
}
