#include "lowering/distribute/Thread.h"

using namespace mlir;

namespace recurc::distribute {

SmallVector<Run> runsOf(LayoutAttr layout, StringAttr axis, int widest) {
  int width = 1, step = 1;
  const auto *unit = llvm::find_if(layout.getRegisters(), [&](const tile::Digit &digit) {
    return digit.axis == axis && digit.stride == 1;
  });
  if (unit != layout.getRegisters().end()) {
    width = std::gcd(widest, unit->count);
    for (const tile::Digit &lower : llvm::make_range(layout.getRegisters().begin(), unit))
      step *= lower.count;
  }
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

std::string operandList(int first, int count) {
  auto names = llvm::map_to_vector(llvm::seq(first, first + count),
                                   [](int index) { return "$" + std::to_string(index); });
  return "{" + llvm::join(names, ", ") + "}";
}

Thread::Thread(gpu::GPUFuncOp kernel, const Target &target)
    : b(kernel.getLoc(), &kernel.getBody()), target(target), kernel(kernel) {
  thread = b.make<arith::IndexCastOp>(b.getI32Type(), b.make<gpu::ThreadIdOp>(gpu::Dimension::x));
}

Registers Thread::ptx(const Twine &text, TypeRange results, ValueRange inputs, Effect effect,
                      ValueRange updated) {
  auto letter = [](Type type) -> std::string {
    if (auto pointer = dyn_cast<LLVM::LLVMPointerType>(type))
      return pointer.getAddressSpace() == 0 ? "l" : "r";
    return type.isF32() ? "f" : type.isInteger(64) ? "l" : type.isInteger(1) ? "b" : "r";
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

Registers Thread::toWords(ArrayRef<Value> values, Type type) {
  Registers words;
  for (size_t i = 0; i < values.size(); i += type.isF32() ? 1 : 2) {
    if (type.isF32()) {
      words.push_back(b.bitcast(values[i], b.getI32Type()));
      continue;
    }
    Value high = values[std::min(i + 1, values.size() - 1)];
    words.push_back(ptx(Twine("cvt.rn.") + (type.isBF16() ? "bf16" : "f16") + "x2.f32 $0, $1, $2;",
                        b.getI32Type(), {high, values[i]}, Effect::None)[0]);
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
      Value bits = b.make<arith::TruncIOp>(b.getI16Type(), b.shiftRight(words[i / 2], i % 2 * 16));
      values.push_back(b.make<arith::ExtFOp>(b.getF32Type(), b.bitcast(bits, type)));
    }
  }
  return values;
}

} // namespace recurc::distribute
