// Tiles in device memory.
#include "lowering/support/Types.h"
#include "lowering/target/thread/Thread.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace recurc::distribute {
namespace {

tile::WindowOp windowOf(Value value) { return value.getDefiningOp<tile::WindowOp>(); }

} // namespace

void Thread::forEachRun(tile::WindowOp window, LayoutAttr layout, int width,
                        function_ref<void(const Run &, Value, Value)> access) {
  Type element = window.getType().getElementType();
  auto axes = llvm::to_vector(window.getAxes().getAsRange<StringAttr>());
  Registers firsts;
  Value offset = window.getOffset();
  for (auto [axis, origin, stride] : llvm::zip(axes, window.getOrigins(), window.getStrides())) {
    firsts.push_back(b.add(origin, pinned(threadCoordinate(layout, axis))));
    offset = b.add(offset, b.mul(b.widen(firsts.back()), stride));
  }
  Value corner = b.element(window.getPointer(), element, offset);
  bool stepsAddresses = kernel->hasAttr(tile::kStepAddressesAttribute) && !target.vulkan;
  // The register whose element `corner` is the address of.
  int atCorner = 0;
  for (const Run &run : runsOf(layout, window.getVectorAxisAttr(), width)) {
    Value distance = b.i64(0), isInside = b.integer(1, b.getI1Type());
    for (auto [axis, first, size, stride] :
         llvm::zip(axes, firsts, window.getSizes(), window.getStrides())) {
      int step = layout.coordinate(run.members[0], axis);
      distance = b.add(distance, b.mul(stride, step - layout.coordinate(atCorner, axis)));
      if (getConstantIntValue(size) != tile::kUnbounded)
        isInside = b.bitAnd(isInside, b.inRange(b.add(first, step), size));
    }
    Value address = b.element(corner, element, distance);
    if (stepsAddresses) {
      corner = address = opaque(address);
      atCorner = run.members[0];
    }
    access(run, address, isInside);
  }
}

Value Thread::remaining(tile::WindowOp window, LayoutAttr layout) {
  StringAttr axis = window.getVectorAxisAttr();
  size_t index = llvm::find(window.getAxes(), axis) - window.getAxes().begin();
  return b.sub(window.getSizes()[index],
               b.add(window.getOrigins()[index], threadCoordinate(layout, axis)));
}

Value Thread::isWhollyInside(tile::WindowOp window, LayoutAttr layout) {
  int last = layout.coordinate(layout.registerCount() - 1, window.getVectorAxisAttr());
  return b.less(b.i32(last), remaining(window, layout));
}

Registers Thread::lower(tile::ReadOp op) {
  tile::WindowOp window = windowOf(op.getWindow());
  LayoutAttr layout = tile::layoutOf(op.getType());
  Type element = window.getType().getElementType();
  SmallVector<Run> runs = runsOf(layout, window.getVectorAxisAttr(), window.getWidth());
  auto width = static_cast<int>(runs[0].members.size());

  auto readRuns = [&] {
    Registers words;
    forEachRun(window, layout, width, [&](const Run &, Value address, Value isInside) {
      words.append(loadGlobal(address, isInside, width * bytesOf(element)));
    });
    return words;
  };
  auto readElements = [&] {
    Registers single, words;
    forEachRun(window, layout, 1, [&](const Run &, Value address, Value isInside) {
      single.append(loadGlobal(address, isInside, bytesOf(element)));
    });
    for (const Run &run : runs)
      for (auto [i, member] : llvm::enumerate(run.members))
        if (element.isF32() || i % 2 == 0)
          words.push_back(single[member]);
        else
          words.back() = b.bitOr(words.back(), b.shiftLeft(single[member], 16));
    return words;
  };
  size_t wordsPerRun = std::max(width * bytesOf(element) / 4, 1);
  Registers words = window.getRagged() && width > 1
                        ? b.choose(isWhollyInside(window, layout),
                                   SmallVector<Type>(runs.size() * wordsPerRun, b.getI32Type()),
                                   readRuns, readElements)
                        : readRuns();

  Registers values(layout.registerCount());
  for (auto [index, run] : llvm::enumerate(runs))
    for (auto [member, value] :
         llvm::zip(run.members,
                   fromWords(ArrayRef(words).drop_front(index * wordsPerRun), element, width)))
      values[member] = value;
  return values;
}

void Thread::lower(tile::WriteOp op) {
  tile::WindowOp window = windowOf(op.getWindow());
  LayoutAttr layout = tile::layoutOf(op.getTile());
  Type element = window.getType().getElementType();
  Registers values = registers[op.getTile()];
  Value isWriter = isFirstCopy(layout);
  auto write = [&](int widest) {
    forEachRun(window, layout, widest, [&](const Run &run, Value address, Value isInside) {
      Registers words =
          toWords(llvm::map_to_vector(run.members, [&](int i) { return values[i]; }), element);
      if (op.getAdds())
        addGlobal(op, address, b.bitAnd(isInside, isWriter), words);
      else
        storeGlobal(address, b.bitAnd(isInside, isWriter), words,
                    static_cast<int>(run.members.size()) * bytesOf(element));
    });
  };
  auto width = static_cast<int>(
      runsOf(layout, window.getVectorAxisAttr(), window.getWidth())[0].members.size());
  if (window.getRagged() && width > 1)
    b.when(isWhollyInside(window, layout), [&] { write(width); }, [&] { write(1); });
  else
    write(width);
}

/// Without their signs, the bits of f16 numbers are in the order of their magnitudes.
Value Thread::largerMagnitudes(Value x, Value y) {
  auto largerWithin = [&](int32_t mask) { return b.max(b.bitAnd(x, mask), b.bitAnd(y, mask)); };
  Value low = largerWithin(0x7fff);
  return b.bitOr(low, largerWithin(0x7fff0000));
}

/// Unless it is wide, the tile is usually being rounded to f16 anyway, and the conversions here are
/// then the same ones.
void Thread::lower(tile::WatchOp op) {
  // A *size* is an f32 if the tile is wide, and otherwise a word of two f16 numbers.
  bool isWide = op.getWide();
  auto sizesOf = [&](ArrayRef<Value> values) {
    if (!isWide)
      return toWords(values, b.getF16Type());
    return llvm::map_to_vector(values, [&](Value x) { return b.make<math::AbsFOp>(x); });
  };
  auto largestOf = [&](ArrayRef<Value> sizes) {
    Value largest = sizes.front();
    for (Value size : sizes.drop_front())
      largest = isWide ? b.make<arith::MaximumFOp>(largest, size) : largerMagnitudes(largest, size);
    return largest;
  };

  Registers values = valuesOf(op.getTile()), sizes;
  if (op.getWindow()) {
    tile::WindowOp window = windowOf(op.getWindow());
    int width = window.getRagged() ? 1 : static_cast<int>(window.getWidth());
    auto addRun = [&](const Run &run, Value, Value isInside) {
      auto members = llvm::map_to_vector(run.members, [&](int i) { return values[i]; });
      Value largest = largestOf(sizesOf(members));
      sizes.push_back(b.select(isInside, largest, isWide ? b.f32(0) : b.i32(0)));
    };
    forEachRun(window, tile::layoutOf(op.getTile()), width, addRun);
  } else {
    sizes = sizesOf(ArrayRef(values).take_front(op.getFirst().value_or(values.size())));
  }

  // The level is in the upper half of this word, right after a sign of zero.
  Value largest = largestOf(sizes), word;
  if (isWide) {
    Value isFinite = b.make<arith::CmpFOp>(arith::CmpFPredicate::OLT, largest, b.f32(INFINITY));
    Value limited = b.make<arith::MinimumFOp>(largest, b.f32(0x1p14));
    word = toWords({b.select(isFinite, limited, b.f32(INFINITY))}, b.getF16Type()).front();
  } else {
    word = largerMagnitudes(largest, b.shiftLeft(largest, 16));
  }
  constexpr int kBitsBelowLevel = 27;
  Value level = b.widen(b.shiftRight(word, kBitsBelowLevel));
  storeGlobal(b.element(op.getPointer(), b.getF32Type(), level), b.integer(1, b.getI1Type()),
              toWords({b.f32(op.getTag())}, b.getF32Type()), kF32Bytes);
}

} // namespace recurc::distribute
