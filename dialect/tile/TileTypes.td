#ifndef RECURC_TILE_TYPES_TD
#define RECURC_TILE_TYPES_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::recurc::tile";
  let summary = "Tiles spread over the registers of a GPU's threads";
  let description = [{
    A tile is a builtin tensor whose encoding names its axes. At first that is `#tile.axes`. Then
    `tile-assign-layouts` replaces it by a `#tile.layout`, which also says which thread holds each
    element. `arith` and `math` ops apply to tiles of one type, and `scf.for` carries tiles. These
    ops live in a `gpu.func`, and all the threads that a layout mentions run them together.

    A kernel is written in one of two forms:

    - **In program order.** The function lists its roles in the attribute `tile.roles`, and
      `tile.role` on an op says whose warps run it. The kernel means what it would if its ops ran one
      after another. It has no barriers, fences or offsets: passes derive them.
    - **With explicit roles.** The op `tile.roles` gives each role a region, the regions run at the
      same time, and `tile.arrive` and `tile.await` order them. A kernel with neither kind of roles
      is run by its whole block.

    This level may change between releases: store specs, not tiles.
  }];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
  let hasOperationAttrVerify = 1;
}

def Tile_AxesAttr : AttrDef<Tile_Dialect, "Axes"> {
  let mnemonic = "axes";
  let summary = "The names of the axes of a tile that has no layout yet";
  let description = [{
    There is one name for each dimension of the tensor. Ops match axes by name, never by position.

    ```mlir
    tensor<64x128xf32, #tile.axes<"T", "K">>
    ```
  }];
  let parameters = (ins OptionalArrayRefParameter<"::mlir::StringAttr">:$names);
  let assemblyFormat = "`<` (`>`) : ($names^ `>`)?";
  let genVerifyDecl = 1;
}

def Tile_LayoutAttr : AttrDef<Tile_Dialect, "Layout"> {
  let mnemonic = "layout";
  let summary = "Which thread and register hold each element";
  let description = [{
    A register's number and a thread's number are each split into digits, lowest first. The digit
    `K 4 by 8` takes 4 values, and each moves 8 further along `K`. A thread's digits are bits, and
    threads that differ in a bit marked `*` hold the same elements. The first five bits are the lane.
    Warps that differ only in later bits than those listed each hold a tile of their own.
    `Layout.cpp` works through an example.

    ```mlir
    #tile.layout<[K 2 by 1, T 2 by 8], [K 2 by 2, K 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4]>
    ```
  }];
  let parameters = (ins ArrayRefParameter<"Digit">:$registers, ArrayRefParameter<"Digit">:$threads);
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    /// Leaves out digits that take one value.
    static LayoutAttr of(::mlir::MLIRContext *context, ::llvm::ArrayRef<Digit> registers,
                         ::llvm::ArrayRef<Digit> threads);
    /// The layout of a tensor core's accumulator and left operand, in blocks of 16 by 16. Each 16
    /// rows go to the next of `warps` warps.
    static LayoutAttr fragment(::mlir::StringAttr rowAxis, int rows, ::mlir::StringAttr columnAxis,
                               int columns, int warps = 1);
    /// Neighbouring threads hold neighbouring elements, along the last axis first. What the threads
    /// cannot divide evenly goes in registers.
    static LayoutAttr cyclic(::mlir::MLIRContext *context, ::llvm::ArrayRef<Extent> shape, int warps);
    /// For copying a matrix. Each thread takes runs of `width` columns, neighbouring threads lie
    /// across a row, and the rest lie down the rows.
    static LayoutAttr coalesced(Extent rows, Extent columns, int width, int warps);

    /// In order of name.
    ::llvm::SmallVector<::mlir::StringAttr> axes() const;
    int extent(::mlir::StringAttr axis) const;
    int registerCount() const;
    /// How many warps hold one tile together.
    int warps() const { return 1 << warpBits().size(); }
    /// The digits of a thread's number that come after its lane's.
    ::llvm::ArrayRef<Digit> warpBits() const {
      return getThreads().drop_front(std::min<size_t>(kLaneBits, getThreads().size()));
    }
    /// Whether different warps hold different parts of an axis.
    bool spansWarps(::mlir::StringAttr axis) const {
      return ::llvm::any_of(warpBits(), [&](const Digit &bit) { return bit.axis == axis; });
    }
    /// Where a register lies along an axis, counted from the thread's first element.
    int coordinate(int number, ::mlir::StringAttr axis) const;
    /// How many of a thread's elements are neighbours along an axis. It divides `widest`.
    int runLength(::mlir::StringAttr axis, int widest) const;
    /// The register at these coordinates, or -1.
    int find(::llvm::function_ref<int(::mlir::StringAttr)> coordinates) const;
    /// The layout of a value that has only the axes that `keep` accepts.
    LayoutAttr project(::llvm::function_ref<bool(::mlir::StringAttr)> keep) const;
    LayoutAttr without(::mlir::StringAttr axis) const;
    /// Like `without`, but the lanes that lay along the axis share the remaining elements out
    /// instead of each holding them all: each such lane bit takes over half of a register digit.
    LayoutAttr scattered(::mlir::StringAttr axis) const;
    /// The same digits, with each axis in `from` given the name at its place in `to`.
    LayoutAttr renamed(::llvm::ArrayRef<::mlir::StringAttr> from,
                       ::llvm::ArrayRef<::mlir::StringAttr> to) const;
    bool isFragment() const;
    /// For a fragment.
    ::mlir::StringAttr rowAxis() const { return getRegisters()[1].axis; }
    ::mlir::StringAttr columnAxis() const { return getRegisters()[0].axis; }
    int rowsPerWarp() const { return extent(rowAxis()) / warps(); }
    ::mlir::RankedTensorType tileOf(::mlir::Type element) const;
  }];
}

def Tile_RoleAttr : AttrDef<Tile_Dialect, "Role"> {
  let mnemonic = "role";
  let summary = "Warps that run their own share of a kernel in program order";
  let description = [{
    The number of warps is a power of two, and they hold each of the role's tiles together.

    ```mlir
    attributes {tile.roles = [#tile.role<"multiply", warps = 4>, #tile.role<"load", warps = 1>]}
    ```
  }];
  let parameters = (ins "::mlir::StringAttr":$name, "int":$warps);
  let assemblyFormat = "`<` $name `,` `warps` `=` $warps `>`";
  let genVerifyDecl = 1;
}

def Tile_RingAttr : AttrDef<Tile_Dialect, "Ring"> {
  let mnemonic = "ring";
  let summary = "mbarriers in shared memory, which successive steps use in turn";
  let description = [{
    Step s uses mbarrier s mod `slots`, and is complete when `arrivals` warps have arrived at it.
    Without an `offset`, the ring gets one from `tile-allocate`.

    ```mlir
    #tile.ring<name = "loaded", slots = 3, arrivals = 1>
    ```
  }];
  let parameters = (ins StringRefParameter<>:$name,
                        DefaultValuedParameter<"int", "::recurc::tile::kNoOffset">:$offset,
                        "unsigned":$slots, "unsigned":$arrivals);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Tile_BufferType : TypeDef<Tile_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "A matrix or vector in shared memory";
  let description = [{
    A matrix is cut into panels whose rows take 32, 64 or 128 bytes, with the 16-byte pieces of each
    row swizzled as TMA and `wgmma` expect. With a `pitch`, rows simply start that many elements
    apart. Vulkan's matrix loads know no swizzle, so there a panel is 16 plain columns. A vector has
    one row, and an axis that it lacks is `""`.

    A `tile.view` may be some rows of a taller matrix. `of` then gives that matrix's rows, from
    which the distance between panels follows.
  }];
  let parameters = (ins "::mlir::Type":$elementType, "::mlir::StringAttr":$rowAxis, "int":$rows,
                        "::mlir::StringAttr":$columnAxis, "int":$columns,
                        DefaultValuedParameter<"int", "0">:$pitch,
                        DefaultValuedParameter<"int", "0">:$panelRows);
  let builders = [TypeBuilder<(ins "::mlir::Type":$elementType, "::mlir::StringAttr":$rowAxis,
                                   "int":$rows, "::mlir::StringAttr":$columnAxis, "int":$columns,
                                   "int":$pitch), [{
    return $_get($_ctxt, elementType, rowAxis, rows, columnAxis, columns, pitch, /*panelRows=*/0);
  }]>];
  let assemblyFormat = [{
    `<` $elementType `,` $rowAxis $rows (`of` $panelRows^)? `,` $columnAxis $columns
    (`pitch` $pitch^)? `>`
  }];
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    int elementBytes() const { return static_cast<int>(getElementType().getIntOrFloatBitWidth() / 8); }
    bool isSwizzled() const { return getRows() > 1 && getPitch() == 0; }
    int bytes() const { return getRows() * std::max(getPitch(), getColumns()) * elementBytes(); }
    int panelRowBytes() const { return std::gcd(128, getColumns() * elementBytes()); }
    int panelColumns() const { return panelRowBytes() / elementBytes(); }
    int panelBytes() const { return std::max(getRows(), getPanelRows()) * panelRowBytes(); }
    /// From its first byte to its last, with the other rows that lie between its panels.
    int reachBytes() const {
      int gap = panelBytes() - getRows() * panelRowBytes();
      return bytes() + (getColumns() / panelColumns() - 1) * gap;
    }
    /// The columns that TMA copies at once: a panel of a matrix, or the whole of a vector.
    int boxColumns() const { return isSwizzled() ? panelColumns() : getColumns(); }
    /// The swizzle repeats every eight rows.
    int alignment() const { return isSwizzled() ? 8 * panelRowBytes() : 16; }
  }];
}

def Tile_WindowType : TypeDef<Tile_Dialect, "Window"> {
  let mnemonic = "window";
  let summary = "A position in a tensor in device memory";
  let parameters = (ins "::mlir::Type":$elementType);
  let assemblyFormat = "`<` $elementType `>`";
  let genVerifyDecl = 1;
}

def Tile_Combiner : I32EnumAttr<"Combiner", "how to combine values", [
    I32EnumAttrCase<"Sum", 0, "sum">, I32EnumAttrCase<"Max", 1, "max">,
    I32EnumAttrCase<"Min", 2, "min">, I32EnumAttrCase<"Any", 3, "any">]> {
  let cppNamespace = "::recurc::tile";
}

def Tile_Atom : I32EnumAttr<"Atom", "the instruction that multiplies", [
    I32EnumAttrCase<"Warp", 0, "warp">, I32EnumAttrCase<"Warpgroup", 1, "warpgroup">,
    I32EnumAttrCase<"Tf32", 2, "tf32">, I32EnumAttrCase<"SplitTf32", 3, "split_tf32">]> {
  let cppNamespace = "::recurc::tile";
}

class Tile_Constraint<list<Pred> predicates, string text>
    : Type<And<predicates>, text, "::mlir::RankedTensorType">;

// Tiles with or without a layout.
def Tile_Any : Tile_Constraint<[CPred<"::recurc::tile::isTile($_self)">], "tile">;
def Tile_F32 : Tile_Constraint<[Tile_Any.predicate, RankedTensorOf<[F32]>.predicate], "tile of f32">;
def Tile_16Bit : Tile_Constraint<[Tile_Any.predicate, RankedTensorOf<[BF16, F16]>.predicate],
                                 "tile of bf16 or f16">;
// Tiles with a layout.
def Tile_LaidOut : Tile_Constraint<[CPred<"::recurc::tile::layoutOf($_self) != nullptr">],
                                   "tile with a layout">;
def Tile_LaidOutF32 : Tile_Constraint<[Tile_LaidOut.predicate, RankedTensorOf<[F32]>.predicate],
                                      "tile of f32 with a layout">;

#endif
