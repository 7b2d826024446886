#ifndef RECURC_TILE_OPS_TD
#define RECURC_TILE_OPS_TD

include "dialect/tile/TileTypes.td"
include "mlir/Dialect/LLVMIR/LLVMOpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

// In the examples, `!TK` is a tile with the axes T and K, and `!sharedTK` is such a buffer.

class Tile_Op<string mnemonic, string text, list<Trait> traits = []>
    : Op<Tile_Dialect, mnemonic, traits> {
  let summary = text;
  let hasVerifier = 1;
}

// An op without operands, which orders other ops. Its generated verifier is all that it needs.
class Tile_MarkerOp<string mnemonic, string text> : Op<Tile_Dialect, mnemonic> {
  let summary = text;
  let assemblyFormat = "attr-dict";
}

class Tile_Read<Type type> : Arg<type, "", [MemRead]>;
class Tile_Written<Type type> : Arg<type, "", [MemWrite]>;

//===--- Registers ---===//

def Tile_SplatOp : Tile_Op<"splat", "A scalar in every element", [Pure]> {
  let description = [{ `result[i, j] = scalar` }];
  let arguments = (ins AnyTypeOf<[F32, I32, I1]>:$scalar);
  let results = (outs Tile_Any:$result);
  let assemblyFormat = "$scalar attr-dict `:` type($scalar) `to` type($result)";
}

def Tile_ScalarOp : Tile_Op<"scalar", "The element of a tile without axes", [Pure]> {
  let description = [{ `result = tile[]`. Every thread of the tile gets it. }];
  let arguments = (ins Tile_F32:$tile);
  let results = (outs F32:$result);
  let assemblyFormat = "$tile attr-dict `:` type($tile)";
}

def Tile_AnyNotFiniteOp : Tile_Op<"any_not_finite", "Whether a warp holds an infinity or a NaN"> {
  let description = [{
    All of a warp's lanes get the same answer, for the elements that the warp holds. It multiplies
    them with one another to test several at once, so many elements beyond 1e4 may also make it true.

    ```mlir
    %careful = tile.any_not_finite %values, %alarm : !TV, !scalar
    ```
  }];
  let arguments = (ins Variadic<Tile_LaidOut>:$tiles);
  let results = (outs I1:$result);
  let assemblyFormat = "$tiles attr-dict `:` type($tiles)";
}

def Tile_IndexOp : Tile_Op<"index", "Each element's coordinate along an axis", [Pure]> {
  let description = [{
    Along the axis of i, `result[i, j] = i`, in i32. Along an axis that the tile lacks, it is zero.
  }];
  let arguments = (ins StrAttr:$axis);
  let results = (outs Tile_Any:$result);
  let assemblyFormat = "$axis attr-dict `:` type($result)";
}

class Tile_ChangeOp<string mnemonic, string text, Type from = Tile_Any, Type to = Tile_Any>
    : Tile_Op<mnemonic, text, [Pure]> {
  let arguments = (ins from:$input);
  let results = (outs to:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `to` type($result)";
}

def Tile_BroadcastOp : Tile_ChangeOp<"broadcast", "Repeats a tile along the axes that it lacks"> {
  let description = [{
    `result[i, j] = input[i]`. The input's layout is the result's without the new axes, so no data
    moves between threads.
  }];
}

def Tile_RenameOp : Tile_ChangeOp<"rename", "The same registers under other axes"> {
  let description = [{
    Before layouts, the result has the input's shape, and only the names of the axes change. With
    layouts, register r of a thread stays its register r, wherever the new layout puts that.

    ```mlir
    %by_token = tile.rename %by_source : tensor<64xf32, #tile.axes<"T'">> to tensor<64xf32, #tile.axes<"T">>
    ```
  }];
}

def Tile_PackOp : Tile_ChangeOp<"pack", "Rounds to 16 bits, two elements to a register",
                                Tile_F32, Tile_16Bit> {
  let description = [{
    `result[i, j] = round(input[i, j])`, to nearest with ties to even. Its layout is a fragment.
  }];
}

def Tile_UnpackOp : Tile_ChangeOp<"unpack", "Widens 16 bits to f32", Tile_16Bit, Tile_F32> {
  let description = [{ `result[i, j] = input[i, j]`, exactly. }];
}

def Tile_ConvertLayoutOp : Tile_ChangeOp<"convert_layout", "The same elements in another layout"> {
  let description = [{
    `result[i, j] = input[i, j]`. `tile-lower-conversions` sends the tile through shared memory. If
    one side has a layout and the other has none, the other side takes it where it can, so this is
    also how a kernel asks for a layout.
  }];
}

def Tile_SpliceOp : Tile_Op<"splice", "A slice of tiles that are joined end to end", [Pure]> {
  let description = [{
    `result[i] = concatenate(parts)[start + i]` along `axis`. Each thread holds the whole of that
    axis, so no data moves.
  }];
  let arguments = (ins Variadic<Tile_LaidOutF32>:$parts, StrAttr:$axis, I32Attr:$start);
  let results = (outs Tile_LaidOutF32:$result);
  let assemblyFormat = [{
    $parts `along` $axis `from` $start attr-dict `:` type($parts) `to` type($result)
  }];
}

def Tile_ExchangeOp : Tile_Op<"exchange", "Swaps elements with their partners along an axis",
                              [Pure, SameOperandsAndResultType]> {
  let description = [{
    `result[i] = input[i xor distance]`. The partner is in the same thread, or one shuffle away.
  }];
  let arguments = (ins Tile_LaidOutF32:$input, StrAttr:$axis, I32Attr:$distance);
  let results = (outs Tile_LaidOutF32:$result);
  let assemblyFormat = "$input `along` $axis `by` $distance attr-dict `:` type($result)";
}

def Tile_SpreadOp : Tile_Op<"spread", "Repeats each element twice along a new axis", [Pure]> {
  let description = [{
    `result[to = i] = input[from = i / 2]`. `from` lies in a thread's registers and then in the
    lowest bits of its lane, and the other axes keep their layout. Elements past the end of `from`
    are undefined.
  }];
  let arguments = (ins Tile_LaidOutF32:$input, StrAttr:$from, StrAttr:$to);
  let results = (outs Tile_LaidOutF32:$result);
  let assemblyFormat = "$input `from` $from `to` $to attr-dict `:` type($input) `to` type($result)";
}

def Tile_ReduceOp : Tile_Op<"reduce", "Combines the elements along an axis"> {
  let description = [{
    For `sum`, `result[i] = Σ input[i, j]` over j. `any` is for elements that are all equal.

    The result's layout is the input's without the axis, or else its scattered form, in which lanes
    share the totals out instead of each getting them all. Where a layout spreads the axis over
    warps, the whole block takes part, and each thread passes `words` values at a time through shared
    memory, between barriers of the op's own. `tile-allocate` writes that memory's offset, `scratch`.
  }];
  let arguments = (ins Tile_Combiner:$kind, Tile_F32:$input, StrAttr:$axis,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntNonNegative]>>:$scratch,
                       DefaultValuedAttr<ConfinedAttr<I32Attr, [IntPositive]>, "1">:$words);
  let results = (outs Tile_F32:$result);
  let assemblyFormat = "$kind $input `along` $axis attr-dict `:` type($input) `to` type($result)";
  let extraClassDeclaration = [{
    /// The shared memory that it needs: none, unless its layout spreads the axis over warps.
    int64_t scratchBytes();
  }];
}

//===--- Matrices ---===//

def Tile_ProductOp : Tile_Op<"product", "A matrix product, before its instruction is chosen",
                             [DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let description = [{
    `result[i, j] = addend[i, j] + Σ left[i, k] right[j, k]` over the axis k that it names, wherever
    that lies in each operand. The rows of the accumulator are along the other axis of `left`, which
    is a tile or a buffer. `tile-assign-layouts` turns it into a `tile.mma`.

    ```mlir
    %ks = tile.product %k, %s over "K" : (!sharedTK, !sharedVK) -> !TV
    ```
  }];
  let arguments = (ins AnyTypeOf<[Tile_Any, Tile_BufferType]>:$left, Tile_BufferType:$right,
                       Optional<Tile_F32>:$addend, StrAttr:$axis);
  let results = (outs Tile_F32:$result);
  let assemblyFormat = [{
    $left `,` $right `over` $axis (`plus` $addend^)? attr-dict `:` functional-type(operands, results)
  }];
}

def Tile_MmaOp : Tile_Op<"mma", "A matrix product by a given instruction",
                         [DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let description = [{
    `result = addend + left · rightᵀ`. The result is a fragment, and each operand is a fragment or a
    buffer. A buffer's columns are summed over, or its rows with `over_rows` (for `right`) and
    `left_over_rows`.

    `split_tf32` takes three tf32 products for the accuracy of f32; a target without tf32 takes both
    of those atoms as plain f32 arithmetic. With `warpgroup`, four warps issue it together, and it
    runs in the background from a `tile.fence` to a `tile.wait`. Only then may `left` be a buffer.
  }];
  let arguments = (ins Tile_Atom:$atom, AnyTypeOf<[Tile_LaidOut, Tile_BufferType]>:$left,
                       AnyTypeOf<[Tile_LaidOut, Tile_BufferType]>:$right,
                       Optional<Tile_LaidOutF32>:$addend, UnitAttr:$over_rows,
                       UnitAttr:$left_over_rows);
  let results = (outs Tile_LaidOutF32:$result);
  let assemblyFormat = [{
    $atom $left `,` $right (`plus` $addend^)? attr-dict `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    ::mlir::Type operandType() { return elementOf(getLeft().getType()); }
  }];
}

def Tile_DotOp : Tile_Op<"dot", "The dot product of each row of two 16-bit tiles",
                         [Pure, AllTypesMatch<["left", "right"]>]> {
  let description = [{
    `result[i] = Σ left[i, k] right[i, k]` over the axis k that it names, in f32. It is the diagonal
    of a product on the tensor cores, so the operands stay packed in half as many registers.
  }];
  let arguments = (ins Tile_16Bit:$left, Tile_16Bit:$right, StrAttr:$axis);
  let results = (outs Tile_F32:$result);
  let assemblyFormat = "$left `,` $right `over` $axis attr-dict `:` type($left) `to` type($result)";
}

class Tile_OrderOp<string mnemonic, string text>
    : Tile_Op<mnemonic, text, [RangedTypesMatchWith<"results are the operands", "tiles", "ready",
                                                    "$_self">]> {
  let results = (outs Variadic<Tile_LaidOut>:$ready);
  // Without the keyword, an op that has no tiles would take the next op's result as its own operand.
  let assemblyFormat = "(`nothing`) : ($tiles^ `:` type($tiles))? attr-dict";
}

def Tile_FenceOp : Tile_OrderOp<"fence", "Hands tiles to the warpgroup products that follow"> {
  let description = [{
    `wgmma.fence`. The products take its results, so that the arithmetic which makes their operands
    cannot sink below it.

    ```mlir
    %ready:2 = tile.fence %left, %sum : !TV_bf16, !TK
    %issued = tile.mma warpgroup %ready#0, %right plus %ready#1 : (!TV_bf16, !sharedKV, !TK) -> !TK
    tile.commit
    %next = tile.wait %issued : !TK
    ```
  }];
  let arguments = (ins Variadic<Tile_LaidOut>:$tiles);
}

def Tile_CommitOp : Tile_MarkerOp<"commit", "Ends a group of warpgroup products"> {
  let description = [{ `wgmma.commit_group`. See `tile.fence` for an example. }];
}

def Tile_WaitOp : Tile_OrderOp<"wait", "Waits for the results of committed products"> {
  let description = [{
    `wgmma.wait_group`: all groups have finished, or all but the last `pending`, and no longer read
    their buffers. Later ops take its results. See `tile.fence` for an example.
  }];
  let arguments = (ins Variadic<Tile_LaidOut>:$tiles,
                       OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$pending);
}

def Tile_InvertOp : Tile_Op<"invert", "One warp inverts a unit triangular matrix in place"> {
  let description = [{
    `buffer ← (I + strictly lower part of buffer)⁻¹`. With `upper`, it takes the strictly upper part.
  }];
  let arguments = (ins Arg<Tile_BufferType, "", [MemRead, MemWrite]>:$buffer, UnitAttr:$upper);
  let assemblyFormat = "$buffer attr-dict `:` qualified(type($buffer))";
}

//===--- Shared memory ---===//

def Tile_AllocOp : Tile_Op<"alloc", "A buffer in shared memory"> {
  let description = [{
    Its contents start undefined, and it lasts to the end of its block. `tile-allocate` writes its
    `offset`.

    The buffers that name one `ring` exist `slots` times, `slot_bytes` apart. In a kernel in program
    order, successive executions of the alloc take the slots in turn, so one role can fill a slot
    while others still use the last. With explicit roles the alloc stands before them, and
    `tile.slot` picks a slot.

    `disjoint_stores` promises that between any two stores to one element, the kernel loads that
    element. Stores to the buffer then need no barrier between them, whatever their layouts.

    ```mlir
    %k = tile.alloc {ring = "chunk", slots = 2} : !tile.buffer<bf16, "T" 64, "K" 128>
    ```
  }];
  let arguments = (ins OptionalAttr<StrAttr>:$ring,
                       DefaultValuedOptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>, "1">:$slots,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntNonNegative]>>:$offset,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$slot_bytes,
                       UnitAttr:$disjoint_stores);
  let results = (outs Res<Tile_BufferType, "", [MemAlloc]>:$result);
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<(ins "BufferType":$type, CArg<"::llvm::StringRef", "{}">:$ring,
                                 CArg<"int", "1">:$slots)>];
  let assemblyFormat = "attr-dict `:` qualified(type($result))";
}

def Tile_SlotOp : Tile_Op<"slot", "The copy of a ring's buffer that a step uses",
                          [Pure, AllTypesMatch<["buffer", "result"]>]> {
  let description = [{ It lies at `offset + (step mod slots) · slot_bytes`, and step ≥ 0. }];
  let arguments = (ins Tile_BufferType:$buffer, I32:$step);
  let results = (outs Tile_BufferType:$result);
  let assemblyFormat = "$buffer `[` $step `]` attr-dict `:` qualified(type($result))";
}

def Tile_AliasOp : Tile_Op<"alias", "The same buffer under other names for its axes", [Pure]> {
  let description = [{
    ```mlir
    %sources = tile.alias %k : !tile.buffer<bf16, "T" 64, "K" 128> to !tile.buffer<bf16, "T'" 64, "K" 128>
    ```
  }];
  let arguments = (ins Tile_BufferType:$buffer);
  let results = (outs Tile_BufferType:$result);
  let assemblyFormat = "$buffer attr-dict `:` qualified(type($buffer)) `to` qualified(type($result))";
}

def Tile_ColumnsOp : Tile_Op<"columns", "Some of a matrix's panels", [Pure]> {
  let description = [{
    `result[i, j] = buffer[i, column + j]`. The result's panels are as wide as the buffer's, and
    `column` is the first of one. Passes take an access to it as they take one to a `tile.view`.

    ```mlir
    %half = tile.columns %k[%c128] : !tile.buffer<bf16, "T" 64, "K" 256> to !tile.buffer<bf16, "T" 64, "K" 128>
    ```
  }];
  let arguments = (ins Tile_BufferType:$buffer, I32:$column);
  let results = (outs Tile_BufferType:$result);
  let assemblyFormat = [{
    $buffer `[` $column `]` attr-dict `:` qualified(type($buffer)) `to` qualified(type($result))
  }];
}

def Tile_ViewOp : Tile_Op<"view", "The buffer at a byte offset in another", [Pure]> {
  let description = [{
    The offset is a multiple of the size of the result's accesses, or of its alignment if it is
    swizzled. Passes take an access to a view as one by any thread to any part of `base`.

    If `base` is a pointer, the view lies in device memory and is not swizzled. No pass orders the
    accesses to that.

    ```mlir
    %row = tile.view %rows[%offset] : !tile.buffer<f32, "T" 32, "K" 64 pitch 64> to !tile.buffer<f32, "" 1, "K" 64>
    ```
  }];
  let arguments = (ins AnyTypeOf<[Tile_BufferType, LLVM_AnyPointer]>:$base, I32:$offset);
  let results = (outs Tile_BufferType:$result);
  let assemblyFormat = "$base `[` $offset `]` attr-dict `:` type($base) `to` qualified(type($result))";
}

def Tile_LoadOp : Tile_Op<"load", "Reads a tile from a buffer"> {
  let description = [{
    `result[i, j] = buffer[i, column + j]`, where `column` is a multiple of the tile's width. The
    result is f32, or the buffer's type.
  }];
  let arguments = (ins Tile_Read<Tile_BufferType>:$buffer, I32:$column);
  let results = (outs Tile_Any:$result);
  let assemblyFormat = [{
    $buffer `[` $column `]` attr-dict `:` qualified(type($buffer)) `to` type($result)
  }];
}

def Tile_GatherOp : Tile_Op<"gather", "Reads chosen columns of a buffer"> {
  let description = [{
    `result[i, j] = buffer[i, columns[i, j]]`. The buffer holds f32 and is not swizzled, and every
    column is inside it.
  }];
  let arguments = (ins Tile_Read<Tile_BufferType>:$buffer, Tile_LaidOut:$columns);
  let results = (outs Tile_LaidOutF32:$result);
  let assemblyFormat = [{
    $buffer `[` $columns `]` attr-dict `:` qualified(type($buffer)) `,` type($columns) `to` type($result)
  }];
}

def Tile_StoreOp : Tile_Op<"store", "Writes a tile to a buffer"> {
  let description = [{
    `buffer[i, column + j] = tile[i, j]`, where `column` is a multiple of the tile's width. The tile
    is f32, which is rounded to the buffer's type, or has that type.
  }];
  let arguments = (ins Tile_Any:$tile, Tile_Written<Tile_BufferType>:$buffer, I32:$column);
  let assemblyFormat = [{
    $tile `,` $buffer `[` $column `]` attr-dict `:` type($tile) `to` qualified(type($buffer))
  }];
}

def Tile_SyncOp : Tile_MarkerOp<"sync", "Orders the shared memory accesses of a warp's lanes"> {
  let description = [{ `__syncwarp()` }];
}

def Tile_ProxyFenceOp : Tile_MarkerOp<"proxy_fence", "Lets TMA and wgmma see a thread's stores"> {
  let description = [{
    `fence.proxy.async`. Those two reach shared memory through the async proxy, which a barrier alone
    does not order after ordinary stores. The fence goes between the stores and the barrier.
  }];
}

def Tile_BarrierOp : Tile_Op<"barrier", "The warps of some roles wait for one another"> {
  let description = [{
    `bar.sync id, 32 · warps`, where `warps` counts the warps of all the `roles`. The id is 1 to 15,
    since 0 is the whole block's.

    ```mlir
    tile.barrier ["queries", "keys"] id 1 warps 8
    ```
  }];
  let arguments = (ins StrArrayAttr:$roles, I32Attr:$id, I32Attr:$warps);
  let assemblyFormat = "$roles `id` $id `warps` $warps attr-dict";
}

//===--- Device memory ---===//

def Tile_WindowOp : Tile_Op<"window", "Places a tile in a tensor", [Pure, SameVariadicOperandSize]> {
  let description = [{
    Element c of a tile is at `pointer[offset + Σ (origin + c) · stride]`, summed over the axes. Where
    origin + c is outside [0, size), it reads as zero and is never written. A constant size of −1
    says that nothing is outside. Along `vectorAxis`, runs of `width` elements are contiguous and
    aligned; unless `ragged`, a run is wholly inside or outside.
  }];
  let arguments = (ins LLVM_AnyPointer:$pointer, I64:$offset, StrArrayAttr:$axes,
                       Variadic<I32>:$origins, Variadic<I32>:$sizes, Variadic<I64>:$strides,
                       StrAttr:$vectorAxis, ConfinedAttr<I32Attr, [IntPositive]>:$width,
                       UnitAttr:$ragged);
  let results = (outs Tile_WindowType:$result);
  let assemblyFormat = [{
    $pointer `[` $offset `]` $axes `origins` `(` $origins `)` `sizes` `(` $sizes `)`
    `strides` `(` $strides `)` attr-dict `:` type($pointer) `to` qualified(type($result))
  }];
}

def Tile_ReadOp : Tile_Op<"read", "Reads a tile from device memory"> {
  let description = [{ `result[i, j] = window[i, j]`, widened to f32. }];
  let arguments = (ins Tile_Read<Tile_WindowType>:$window);
  let results = (outs Tile_F32:$result);
  let assemblyFormat = "$window attr-dict `:` qualified(type($window)) `to` type($result)";
}

def Tile_WriteOp : Tile_Op<"write", "Writes a tile to device memory"> {
  let description = [{
    `window[i, j] = tile[i, j]`, rounded to the window's type. With `adds`, it is `+=` on a window of
    f32, by `red.global`, so the thread does not wait for the old value. If only one thread ever
    writes an element, its additions are in program order.
  }];
  let arguments = (ins Tile_F32:$tile, Tile_Written<Tile_WindowType>:$window, UnitAttr:$adds);
  let assemblyFormat = "$tile `,` $window attr-dict `:` type($tile) `to` qualified(type($window))";
}

def Tile_WatchOp : Tile_Op<"watch", "Records how large a tile's elements are"> {
  let description = [{
    Each thread rounds its elements to f16, and finds the *level* of the largest magnitude: the upper
    four bits of its exponent. It then stores `tag` to `pointer[level]`, an f32. Threads that meet at
    a word store the same number, so their order does not matter.

    | Level | Magnitude |
    |---|---|
    | 0 | below 2^−13, or zero |
    | n, from 1 to 14 | from 2^(2n − 15) to four times that |
    | 15 | from 2^15, or a NaN |

    Elements outside `window` count as zero. With `first`, a thread takes only so many of its own.
    With `wide`, for a tile that stays in f32, a finite magnitude has at most level 14.

    ```mlir
    tile.watch %gradient in %window : !tile.window<f16>, %levels tag 2 : !TV, !llvm.ptr
    ```
  }];
  let arguments = (ins Tile_Any:$tile, Optional<Tile_WindowType>:$window,
                       Tile_Written<LLVM_AnyPointer>:$pointer, I32Attr:$tag,
                       OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$first, UnitAttr:$wide);
  let assemblyFormat = [{
    $tile (`in` $window^ `:` qualified(type($window)))? `,` $pointer `tag` $tag attr-dict `:`
    type($tile) `,` type($pointer)
  }];
}

def Tile_PrefetchOp : Tile_Op<"prefetch", "Hints that a tile will soon be read"> {
  let description = [{ `prefetch.global.L2` of what each thread would read under `layout`. }];
  let arguments = (ins Tile_WindowType:$window, Tile_LayoutAttr:$layout);
  let assemblyFormat = "qualified($layout) `of` $window attr-dict `:` qualified(type($window))";
}

def Tile_RequestOp : Tile_Op<"request", "Each thread starts to copy its part of a tile"> {
  let description = [{
    It is a `tile.read` in three steps, by `cp.async`. Each run of elements has at least four bytes.
    The buffer has room for every thread's part, and no other op may access it. A thread receives
    only what it has requested itself, so no barrier is needed.

    ```mlir
    tile.request #layout of %window into %buffer : !tile.window<f32> to !words
    tile.collect
    %x = tile.receive %window from %buffer : !tile.window<f32>, !words to tensor<128xf32, #layout>
    ```
  }];
  let arguments = (ins Tile_WindowType:$window, Tile_LayoutAttr:$layout, Tile_BufferType:$buffer);
  let assemblyFormat = [{
    qualified($layout) `of` $window `into` $buffer attr-dict `:` qualified(type($window)) `to`
    qualified(type($buffer))
  }];
}

def Tile_CollectOp : Tile_MarkerOp<"collect", "Each thread waits for all that it has requested"> {
  let description = [{ `cp.async.wait_all`. See `tile.request` for an example. }];
}

def Tile_ReceiveOp : Tile_Op<"receive", "Reads a tile that was requested from such a window"> {
  let description = [{ See `tile.request` for an example. }];
  let arguments = (ins Tile_WindowType:$window, Tile_BufferType:$buffer);
  let results = (outs Tile_LaidOutF32:$result);
  let assemblyFormat = [{
    $window `from` $buffer attr-dict `:` qualified(type($window)) `,` qualified(type($buffer)) `to`
    type($result)
  }];
}

def Tile_FollowOp : Tile_MarkerOp<"follow", "Lets the next launch start, and waits for the last to end"> {
  let description = [{ `griddepcontrol.launch_dependents`, then `griddepcontrol.wait`. }];
}

def Tile_FetchOp : Tile_Op<"fetch", "One warp fills a buffer from device memory by cp.async"> {
  let description = [{
    `buffer[i, j] = window[i, j]`. With explicit roles it only starts the copy, and the step of the
    next `tile.arrive` with `fetches` waits for the data. Only where `tile-merge-roles` replaces it
    may the buffer be f32 and the window of 16 bits.
  }];
  let arguments = (ins Tile_Read<Tile_WindowType>:$window, Tile_Written<Tile_BufferType>:$buffer);
  let assemblyFormat = [{
    $window `,` $buffer attr-dict `:` qualified(type($window)) `to` qualified(type($buffer))
  }];
}

def Tile_FetchMappedOp : Tile_Op<"fetch_mapped", "One warp fills a buffer from device memory by TMA",
                                 [AttrSizedOperandSegments]> {
  let description = [{
    It copies from the tensor of a tensor map, starting at `coordinates`, of which the first is the
    column. What lies outside the tensor is zero. The map's box is one panel of a matrix, or a whole
    vector. With a ring it only starts the copy, and the ring's step waits for the data.

    ```mlir
    tile.fetch_mapped %map[%column, %token, %batch], %k : !llvm.ptr to !sharedTK
    ```
  }];
  let arguments = (ins Tile_Read<LLVM_AnyPointer>:$map, Variadic<I32>:$coordinates,
                       Tile_Written<Tile_BufferType>:$buffer, OptionalAttr<Tile_RingAttr>:$ring,
                       Optional<I32>:$step);
  let assemblyFormat = [{
    $map `[` $coordinates `]` `,` $buffer (`for` qualified($ring)^ `[` $step `]`)? attr-dict `:`
    type($map) `to` qualified(type($buffer))
  }];
}

def Tile_ShareOp : Tile_Op<"share", "Copies buffers to the other block of a cluster",
                           [MemoryEffects<[MemWrite]>]> {
  let description = [{
    One warp starts bulk copies to the same places in that block's shared memory. Buffers that lie end
    to end take one copy. The ring's step there waits for the data, whose size one of its arrivals
    `expects`. Until that step is complete, the buffers must not be written here.

    ```mlir
    tile.share %keys for #prepared[%chunk] : !sharedTK
    ```
  }];
  let arguments = (ins Arg<Variadic<Tile_BufferType>, "", [MemRead]>:$buffers, Tile_RingAttr:$ring,
                       I32:$step);
  let assemblyFormat = [{
    $buffers `for` qualified($ring) `[` $step `]` attr-dict `:` qualified(type($buffers))
  }];
  let extraClassDeclaration = [{
    /// What it copies of a buffer of this type. Bulk copies move multiples of 16 bytes.
    static int bytesOf(BufferType type) { return static_cast<int>(::llvm::alignTo(type.bytes(), 16)); }
  }];
}

def Tile_SendMappedOp : Tile_Op<"send_mapped", "Copies a buffer to device memory by TMA"> {
  let description = [{
    It copies to the tensor of a tensor map, starting at `coordinates`, of which the first is the
    column and the second the row. Each warp of the role sends `rows` rows, so a warp that has just
    stored them waits for no other, and the map's box is that many rows of one panel. The buffer is
    still being read until a `tile.drain`.

    What lies outside the tensor is not written, with one exception: TMA writes 16 bytes at a time,
    so it overruns a row whose length is not a multiple of that.

    ```mlir
    tile.send_mapped %dk, %map[%column, %token, %batch] rows 16 : !sharedTK to !llvm.ptr
    ```
  }];
  let arguments = (ins Tile_Read<Tile_BufferType>:$buffer, Tile_Written<LLVM_AnyPointer>:$map,
                       Variadic<I32>:$coordinates, ConfinedAttr<I32Attr, [IntPositive]>:$rows);
  let assemblyFormat = [{
    $buffer `,` $map `[` $coordinates `]` `rows` $rows attr-dict `:` qualified(type($buffer)) `to`
    type($map)
  }];
  let extraClassDeclaration = [{
    int warps() { return getBuffer().getType().getRows() / static_cast<int>(getRows()); }
  }];
}

def Tile_DrainOp : Tile_MarkerOp<"drain", "Each warp waits until TMA has read all that it has sent"> {
  let description = [{ `cp.async.bulk.wait_group.read 0` }];
}

//===--- Roles and rings ---===//

def Tile_RolesOp : Tile_Op<"roles", "Deals consecutive warps out to regions",
                           [RecursiveMemoryEffects, NoTerminator, SingleBlock]> {
  let description = [{
    Each region takes its warp's number within the role. Without `warp`, the block's warps are
    dealt. Warps that are left over do nothing. `registers`, if given, is what each thread of a role
    keeps, by `setmaxnreg`.

    ```mlir
    tile.roles ["multiply", "load"] warps [4, 1] {
    ^bb0(%warp: i32):
      tile.await #loaded[%step]
    }, {
    ^bb0(%warp: i32):
      tile.arrive #loaded[%step]
    }
    ```
  }];
  let arguments = (ins Optional<I32>:$warp, StrArrayAttr:$names, DenseI32ArrayAttr:$warps,
                       OptionalAttr<DenseI32ArrayAttr>:$registers);
  let regions = (region VariadicRegion<SizedRegion<1>>:$roles);
  let assemblyFormat = "(`of` $warp^)? $names `warps` $warps attr-dict-with-keyword $roles";
}

def Tile_InitOp : Tile_Op<"init", "The whole block sets up its rings"> {
  let description = [{
    `mbarrier.init` for each slot of each ring, then `__syncthreads()`. With `cluster`, blocks 2n and
    2n + 1 form a cluster, and wait for each other here.
  }];
  let arguments = (ins TypedArrayAttrBase<Tile_RingAttr, "rings">:$rings, UnitAttr:$cluster);
  let assemblyFormat = "$rings attr-dict";
}

def Tile_ArriveOp : Tile_Op<"arrive", "A warp has finished a step"> {
  let description = [{
    `mbarrier.arrive`. With `fetches`, the step also waits for the warp's `tile.fetch`es. With
    `publishes`, a proxy fence comes first, so that TMA and `wgmma` may read what the warp has stored.
    With `cluster`, the warp also arrives in the other block of its cluster. With `expects`, the step
    also waits for so many bytes, which that block sends by `tile.share`.

    `orders` makes no code. It tells later passes that the ring orders all earlier accesses to these
    buffers before all later ones.
  }];
  let arguments = (ins Tile_RingAttr:$ring, I32:$step, UnitAttr:$fetches, UnitAttr:$publishes,
                       UnitAttr:$cluster, OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$expects,
                       Variadic<Tile_BufferType>:$orders);
  let builders = [OpBuilder<(ins "RingAttr":$ring, "::mlir::Value":$step,
                                 CArg<"bool", "false">:$fetches, CArg<"bool", "false">:$publishes),
      [{ build($_builder, $_state, ring, step, fetches, publishes, /*cluster=*/false,
               /*expects=*/nullptr, ::mlir::ValueRange()); }]>];
  let assemblyFormat = [{
    qualified($ring) `[` $step `]` (`orders` $orders^ `:` qualified(type($orders)))? attr-dict
  }];
}

def Tile_AwaitOp : Tile_Op<"await", "Waits until a step is complete"> {
  let description = [{
    An mbarrier only tells odd phases from even ones, so the step that last used the same slot must
    be known to be complete. With `previous`, it waits for step − slots instead, and not at all if
    that is negative.

    With `reclaims`, a proxy fence follows, so that TMA may overwrite what the arriving warps have
    read or stored. `orders` is as for `tile.arrive`.
  }];
  let arguments = (ins Tile_RingAttr:$ring, I32:$step, UnitAttr:$reclaims, UnitAttr:$previous,
                       Variadic<Tile_BufferType>:$orders);
  let builders = [OpBuilder<(ins "RingAttr":$ring, "::mlir::Value":$step,
                                 CArg<"bool", "false">:$reclaims, CArg<"bool", "false">:$previous),
      [{ build($_builder, $_state, ring, step, reclaims, previous, ::mlir::ValueRange()); }]>];
  let assemblyFormat = [{
    qualified($ring) `[` $step `]` (`orders` $orders^ `:` qualified(type($orders)))? attr-dict
  }];
}

#endif
