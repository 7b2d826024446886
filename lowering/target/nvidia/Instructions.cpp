// Conversions and memory. Accesses to device memory are predicated instructions, not branches, so
// that a tile's loads are all in flight before the first is used.
#include "lowering/support/Types.h"
#include "lowering/target/nvidia/PtxThread.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace recurc::distribute {
namespace {

std::string accessType(int bytes) {
  if (bytes <= 4)
    return bytes == 2 ? "u16" : "b32";
  return "v" + std::to_string(bytes / 4) + ".b32";
}

std::string wordOperands(int first, int bytes) {
  return bytes <= 4 ? "$" + std::to_string(first) : operandList(first, bytes / 4);
}

/// The first register of a fragment's block, counted in f32 elements.
int blockStart(LayoutAttr layout, int row, int column) {
  return layout.find([&](StringAttr axis) { return axis == layout.rowAxis() ? row : column; });
}

/// Visits the blocks of the first warp. Another warp's lie `firstRowOfWarp` further down.
void forEachBlock(LayoutAttr layout, function_ref<void(int row, int column)> visit) {
  for (int row = 0; row < layout.extent(layout.rowAxis()); row += kRowsPerWarp * layout.warps())
    for (int column = 0; column < layout.extent(layout.columnAxis()); column += 16)
      visit(row, column);
}

/// `ldmatrix` and `stmatrix` move a block as four quarters of 8 by 8.
NVVM::LdStMatrixShapeAttr quarterShape(Builder &b) {
  return b.getAttr<NVVM::LdStMatrixShapeAttr>(8, 8);
}

NVVM::MMALayout quarterLayout(bool isTransposed) {
  return isTransposed ? NVVM::MMALayout::col : NVVM::MMALayout::row;
}

bool movesAsMatrices(BufferType buffer, LayoutAttr layout) {
  return buffer.elementBytes() == 2 && buffer.isSwizzled() && layout.isFragment();
}

} // namespace

std::string operandList(int first, int count) {
  auto names = llvm::map_to_vector(llvm::seq(first, first + count),
                                   [](int index) { return "$" + std::to_string(index); });
  return "{" + llvm::join(names, ", ") + "}";
}

Registers PtxThread::ptx(const Twine &text, TypeRange results, ValueRange inputs, Effect effect,
                         ValueRange updated) {
  auto letter = [](Type type) -> std::string {
    if (auto pointer = dyn_cast<LLVM::LLVMPointerType>(type))
      return pointer.getAddressSpace() == 0 ? "l" : "r";
    if (type.isF32())
      return "f";
    if (type.isInteger(1))
      return "b";
    return type.isInteger(64) ? "l" : "r";
  };
  SmallVector<Type> types(updated.empty() ? results : TypeRange(updated));
  SmallVector<std::string> constraints;
  for (Type type : types)
    constraints.push_back("=" + letter(type));
  for (Value input : inputs)
    constraints.push_back(letter(input.getType()));
  for (size_t i = 0; i < updated.size(); ++i)
    constraints.push_back(std::to_string(i));
  if (effect == Effect::Memory)
    constraints.push_back("~{memory}");

  Registers operands(inputs);
  llvm::append_range(operands, updated);
  SmallVector<Type> returned = types;
  if (types.size() > 1)
    returned = {LLVM::LLVMStructType::getLiteral(b.getContext(), types)};
  auto call = LLVM::InlineAsmOp::create(b, returned, operands, text.str(),
                                        llvm::join(constraints, ","), effect != Effect::None, false,
                                        LLVM::TailCallKind::None, nullptr, nullptr);
  if (types.size() <= 1)
    return call->getResults();
  return llvm::map_to_vector(
      llvm::seq<int64_t>(static_cast<int64_t>(types.size())),
      [&](int64_t i) { return b.make<LLVM::ExtractValueOp>(call.getRes(), ArrayRef(i)); });
}

bool PtxThread::require(bool isOffered, Operation *op, StringRef what) {
  if (!isOffered && !std::exchange(isBroken, true))
    op->emitOpError("needs ") << what << ", which " << target.chip << " lacks";
  return isOffered;
}

FailureOr<Operation *> PtxThread::lowerOwn(Operation *op) {
  using namespace tile;
  return TypeSwitch<Operation *, FailureOr<Operation *>>(op)
      .Case<AnyNotFiniteOp, FetchOp, FetchMappedOp, FenceOp, CommitOp, WaitOp, InitOp, ArriveOp,
            AwaitOp, RequestOp, CollectOp, ReceiveOp, FollowOp, SendMappedOp, DrainOp, DotOp,
            BarrierOp, ProxyFenceOp, ShareOp>([&](auto own) -> Operation * {
        lower(own);
        return nullptr;
      })
      .Case([&](RolesOp roles) { return branchToRoles(roles); })
      .Default([](Operation *) { return failure(); });
}

Value PtxThread::packPair(Value low, Value high, Type type) {
  return ptx(Twine("cvt.rn.") + (type.isBF16() ? "bf16" : "f16") + "x2.f32 $0, $1, $2;",
             b.getI32Type(), {high, low}, Effect::None)[0];
}

Value PtxThread::fusePairs(Value x, Value y, Value addend) {
  return ptx("fma.rn.bf16x2 $0, $1, $2, $3;", b.getI32Type(), {x, y, addend}, Effect::None)[0];
}

/// Only from sm_90 is there a `mul` for bf16. Adding −0 changes no product.
Value PtxThread::multiplyPairs(Value x, Value y) {
  constexpr uint32_t kTwoNegativeZeros = 0x80008000;
  return fusePairs(x, y, b.i32(static_cast<int32_t>(kTwoNegativeZeros)));
}

/// PTX for sm_80 has no `max` of magnitudes, so they are taken first.
Value PtxThread::largerMagnitudes(Value x, Value y) {
  Registers magnitudes;
  for (Value word : {x, y})
    magnitudes.append(ptx("abs.f16x2 $0, $1;", b.getI32Type(), word, Effect::None));
  return ptx("max.NaN.f16x2 $0, $1, $2;", b.getI32Type(), magnitudes, Effect::None)[0];
}

/// x y + z is finite only if all three are, so each instruction takes two numbers off the list, or
/// two words of bf16.
void PtxThread::lower(tile::AnyNotFiniteOp op) {
  auto fold = [](Registers list, function_ref<Value(Value, Value, Value)> fuse) {
    for (size_t next = 0; next + 1 < list.size(); next += 3)
      list.push_back(fuse(list[next], list[next + 1], list[std::min(next + 2, list.size() - 1)]));
    return list.back();
  };
  Registers values, words;
  for (Value tile : op.getTiles()) {
    if (getElementTypeOrSelf(tile).isBF16())
      words.append(registers[tile]);
    else
      values.append(valuesOf(tile));
  }
  if (!words.empty()) {
    Value word = fold(words, [&](Value x, Value y, Value z) { return fusePairs(x, y, z); });
    values.append(fromWords(word, b.getBF16Type(), 2));
  }
  Value all = fold(values, [&](Value x, Value y, Value z) { return b.make<math::FmaOp>(x, y, z); });
  // LLVM would turn a comparison with infinity into two integer instructions.
  constexpr double kNearlyInfinite = 0x1p127;
  Value isNotFinite = b.make<arith::CmpFOp>(arith::CmpFPredicate::UGT, b.make<math::AbsFOp>(all),
                                            b.f32(kNearlyInfinite));
  op.replaceAllUsesWith(
      b.make<NVVM::VoteSyncOp>(b.getI1Type(), b.i32(-1), isNotFinite, NVVM::VoteSyncKind::any));
}

Value PtxThread::widenF16(Value word, int half) {
  Value bits = b.make<arith::TruncIOp>(b.getI16Type(), b.shiftRight(word, half * 16));
  return b.make<arith::ExtFOp>(b.getF32Type(), b.bitcast(bits, b.getF16Type()));
}

Registers PtxThread::loadGlobal(Value address, Value isInside, int bytes) {
  int words = std::max(bytes / 4, 1);
  return ptx("@$" + Twine(words + 1) + " ld.global." + accessType(bytes) + " " +
                 wordOperands(0, bytes) + ", [$" + Twine(words) + "];",
             {}, {address, isInside}, Effect::Ordered, Registers(words, b.i32(0)));
}

void PtxThread::storeGlobal(Value address, Value isInside, ArrayRef<Value> words, int bytes) {
  Registers operands{address, isInside};
  llvm::append_range(operands, words);
  ptx("@$1 st.global." + accessType(bytes) + " [$0], " + wordOperands(2, bytes) + ";", {}, operands,
      Effect::Ordered);
}

void PtxThread::addGlobal(tile::WriteOp, Value address, Value isInside, ArrayRef<Value> words) {
  constexpr int kPtxWithVectorAdds = 81;
  size_t width = target.has(kVectorAdds) ? words.size() : 1;
  if (width > 1)
    kernel->setAttr(kLeastPtxAttribute, b.getI32IntegerAttr(kPtxWithVectorAdds));
  std::string type = width > 1 ? "v" + std::to_string(width) + ".f32" : "f32";
  for (size_t first = 0; first < words.size(); first += width) {
    Registers operands{b.element(address, b.getF32Type(), b.i64(static_cast<int64_t>(first))),
                       isInside};
    for (Value word : words.slice(first, width))
      operands.push_back(b.bitcast(word, b.getF32Type()));
    ptx("@$1 red.global.add." + type + " [$0], " +
            wordOperands(2, static_cast<int>(width) * kF32Bytes) + ";",
        {}, operands, Effect::Ordered);
  }
}

void PtxThread::lower(tile::PrefetchOp op) {
  auto window = op.getWindow().getDefiningOp<tile::WindowOp>();
  forEachRun(window, op.getLayout(), kWarpSize / bytesOf(window.getType().getElementType()),
             [&](const Run &, Value address, Value isInside) {
               ptx("@$1 prefetch.global.L2 [$0];", {}, {address, isInside}, Effect::Ordered);
             });
}

/// For `ldmatrix` and `stmatrix`, lane l points at row l % 8 of the block's quarter l / 8.
/// `mma.sync` takes two quarters of a right operand that lie side by side, from adjacent registers.
/// So for such an operand the second and third quarters change places, which saves moving them.
Value PtxThread::fragmentAddress(Value buffer, Value column, bool isTransposed, Value warpRow,
                                 bool isRightOperand) {
  Value down = b.bitAnd(thread, 8), across = b.shiftRight(b.bitAnd(thread, 16), 1);
  if (isRightOperand)
    std::swap(down, across);
  down = b.add(down, warpRow);
  if (isTransposed)
    std::swap(down, across);
  return addressIn(buffer, b.add(down, b.bitAnd(thread, 7)), b.add(column, across));
}

Value PtxThread::firstRowOfWarp(LayoutAttr fragment) {
  if (fragment.warps() == 1)
    return b.i32(0);
  return b.mul(b.rem(b.div(thread, kWarpSize), fragment.warps()), kRowsPerWarp);
}

Value PtxThread::elementAddress(Value buffer, Value column, bool isTransposed, Value warpRow) {
  Value down = b.add(b.shiftRight(lane(), 2), warpRow);
  Value across = b.mul(b.bitAnd(thread, 3), 2);
  if (isTransposed)
    std::swap(down, across);
  return addressIn(buffer, down, b.add(column, across));
}

Registers PtxThread::loadBlock(Value buffer, Value firstColumn, bool isTransposed, Value warpRow,
                               int row, int column, bool isRightOperand) {
  auto type = cast<BufferType>(buffer.getType());
  auto at = [&](Value address, int down, int across) {
    return isTransposed ? displaced(buffer, address, across, down)
                        : displaced(buffer, address, down, across);
  };
  if (type.elementBytes() == 2) {
    Value address = fragmentAddress(buffer, firstColumn, isTransposed, warpRow, isRightOperand);
    Registers words =
        ptx(Twine("ldmatrix.sync.aligned.m8n8.x4") + (isTransposed ? ".trans" : "") +
                ".shared.b16 {$0, $1, $2, $3}, [$4];",
            SmallVector<Type>(4, b.getI32Type()), at(address, row, column), Effect::Memory);
    if (isRightOperand)
      std::swap(words[1], words[2]);
    return words;
  }

  Value address = elementAddress(buffer, firstColumn, isTransposed, warpRow);
  int width = isTransposed ? 1 : 2;
  Registers values;
  for (int i = 0; i < 8; i += width)
    values.append(loadRun(at(address, row + i / 2 % 2 * 8, column + i / 4 * 8 + i % 2), width,
                          type.getElementType()));
  return values;
}

void PtxThread::storeBlock(Value buffer, int row, int column, ArrayRef<Value> values) {
  Value address = elementAddress(buffer, b.i32(0), /*isTransposed=*/false, b.i32(0));
  for (int i = 0; i < 8; i += 2)
    storeRun(displaced(buffer, address, row + i / 2 % 2 * 8, column + i / 4 * 8),
             values.slice(i, 2), b.getF32Type());
}

Registers PtxThread::lower(tile::LoadOp op) {
  BufferType type = op.getBuffer().getType();
  LayoutAttr layout = tile::layoutOf(op.getType());
  // `ldmatrix` also takes a view of plain rows in shared memory, if each is aligned to 16 bytes.
  auto view = op.getBuffer().getDefiningOp<tile::ViewOp>();
  bool hasPlainRows = view && isa<BufferType>(view.getBase().getType()) && layout.isFragment() &&
                      type.elementBytes() == 2 && type.getRows() >= kRowsPerWarp &&
                      type.getColumns() >= kRowsPerWarp && type.getPitch() % 8 == 0;
  if (!swizzles() || !(movesAsMatrices(type, layout) || hasPlainRows))
    return Thread::lower(op);
  bool isRightOperand = llvm::all_of(op->getUses(), [](OpOperand &use) {
    auto product = dyn_cast<tile::MmaOp>(use.getOwner());
    return product && &use == &product.getRightMutable();
  });
  Registers words;
  forEachBlock(layout, [&](int row, int column) {
    words.append(loadBlock(op.getBuffer(), op.getColumn(), layout.rowAxis() != type.getRowAxis(),
                           firstRowOfWarp(layout), row, column, isRightOperand));
  });
  return op.getType().getElementType().isF32()
             ? fromWords(words, type.getElementType(), 2 * words.size())
             : words;
}

void PtxThread::lower(tile::StoreOp op) {
  BufferType type = op.getBuffer().getType();
  LayoutAttr layout = tile::layoutOf(op.getTile());
  if (!swizzles() || !movesAsMatrices(type, layout) || !target.has(kMatrixStore))
    return Thread::lower(op);
  Registers values = valuesOf(op.getTile());
  bool isTransposed = layout.rowAxis() != type.getRowAxis();
  Value first =
      fragmentAddress(op.getBuffer(), op.getColumn(), isTransposed, firstRowOfWarp(layout));
  forEachBlock(layout, [&](int row, int column) {
    Value address = isTransposed ? displaced(op.getBuffer(), first, column, row)
                                 : displaced(op.getBuffer(), first, row, column);
    Registers words =
        toWords(ArrayRef(values).slice(blockStart(layout, row, column), 8), type.getElementType());
    NVVM::StMatrixOp::create(b, address, words, quarterLayout(isTransposed), quarterShape(b),
                             NVVM::LdStMatrixEltType::B16);
  });
}

} // namespace recurc::distribute
