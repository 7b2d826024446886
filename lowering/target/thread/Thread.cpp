#include "lowering/target/thread/Thread.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace recurc::distribute {

SmallVector<Run> runsOf(LayoutAttr layout, StringAttr axis, int widest) {
  int width = layout.runLength(axis, widest);
  int step = layout.find([&](StringAttr x) { return x == axis ? 1 : 0; });
  SmallVector<Run> runs;
  for (int first = 0; first < layout.registerCount(); ++first) {
    if (layout.coordinate(first, axis) % width != 0)
      continue;
    Run &run = runs.emplace_back();
    for (int i = 0; i < width; ++i)
      run.members.push_back(first + i * step);
  }
  return runs;
}

void Thread::declare(StringRef symbol, unsigned addressSpace) {
  auto module = kernel->getParentOfType<gpu::GPUModuleOp>();
  if (SymbolTable::lookupSymbolIn(module, symbol) != nullptr)
    return;
  OpBuilder top = OpBuilder::atBlockBegin(module.getBody());
  LLVM::GlobalOp::create(top, module.getLoc(), LLVM::LLVMArrayType::get(b.getI8Type(), 0), false,
                         LLVM::Linkage::External, symbol, Attribute(), /*alignment=*/1024,
                         addressSpace);
}

Thread::Thread(gpu::GPUFuncOp kernel, const Target &target)
    : b(kernel.getLoc(), &kernel.getBody()), target(target), kernel(kernel) {
  declare(kSharedMemorySymbol, kSharedSpace);
  thread = b.make<arith::IndexCastOp>(b.getI32Type(), b.make<gpu::ThreadIdOp>(gpu::Dimension::x));
}

Value Thread::threadCoordinate(LayoutAttr layout, StringAttr axis) {
  ArrayRef<tile::Digit> bits = layout.getThreads();
  Value position = b.i32(0);
  for (size_t first = 0, end = 0; first < bits.size(); first = end) {
    // Bits whose strides double are one field of the thread's number.
    for (end = first + 1; end < bits.size() && bits[end].axis == bits[first].axis &&
                          bits[end].stride == 2 * bits[end - 1].stride;)
      ++end;
    if (bits[first].axis == axis) {
      Value field = b.bitAnd(b.shiftRight(thread, first), (1 << (end - first)) - 1);
      position = b.add(position, b.mul(field, bits[first].stride));
    }
  }
  return position;
}

Value Thread::isFirstCopy(LayoutAttr layout) {
  int repeated = 0;
  for (auto [index, bit] : llvm::enumerate(layout.getThreads()))
    repeated |= bit.axis ? 0 : 1 << index;
  return b.equal(b.bitAnd(thread, repeated), 0);
}

void Thread::withoutHoisting(Block *block, function_ref<void()> lower) {
  // The address of shared memory is emitted beside the thread's number, and serves the whole
  // kernel.
  sharedAddress(b.i32(0));
  b.setInsertionPointToStart(block);
  llvm::SaveAndRestore hidden(thread, opaque(thread));
  lower();
}

Value Thread::pinned(Value x) {
  return kernel->hasAttr(tile::kSaveRegistersAttribute) ? opaque(x) : x;
}

Registers Thread::valuesOf(Value tile) {
  Type element = getElementTypeOrSelf(tile);
  Registers held = registers[tile];
  return element.isF32() ? held : fromOperand(held, element);
}

Value Thread::wordOf(Value low, Value high, Type type) {
  auto unwidened = [&](Value x, Value y) {
    auto [word, source] = widened.lookup({x, y});
    return source == type ? word : Value();
  };
  if (Value word = unwidened(low, high))
    return word;
  // The product of two bf16 numbers is exact in f32, so it rounds the same if they stay packed.
  auto first = low.getDefiningOp<arith::MulFOp>(), second = high.getDefiningOp<arith::MulFOp>();
  if (first && second && type.isBF16()) {
    Value x = unwidened(first.getLhs(), second.getLhs()),
          y = unwidened(first.getRhs(), second.getRhs());
    if (Value word = x && y ? multiplyPairs(x, y) : Value())
      return word;
  }
  return packPair(low, high, type);
}

Registers Thread::toWords(ArrayRef<Value> values, Type type) {
  Registers words;
  for (size_t i = 0; i < values.size(); i += type.isF32() ? 1 : 2) {
    if (type.isF32()) {
      words.push_back(b.bitcast(values[i], b.getI32Type()));
      continue;
    }
    words.push_back(wordOf(values[i], values[std::min(i + 1, values.size() - 1)], type));
  }
  return words;
}

Registers Thread::fromWords(ArrayRef<Value> words, Type type, size_t count) {
  Registers values;
  for (size_t i = 0; i < count; ++i) {
    if (type.isF32()) {
      values.push_back(b.bitcast(words[i], type));
    } else if (type.isBF16()) {
      Value word = words[i / 2];
      Value bits = i % 2 == 0 ? b.shiftLeft(word, 16) : b.bitAnd(word, -0x10000);
      values.push_back(b.bitcast(bits, b.getF32Type()));
    } else {
      values.push_back(widenF16(words[i / 2], static_cast<int>(i % 2)));
    }
    if (!type.isF32() && i % 2 == 1)
      widened[{values[i - 1], values[i]}] = {words[i / 2], type};
  }
  return values;
}

} // namespace recurc::distribute
