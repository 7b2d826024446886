// Device memory. Accesses are predicated instructions, not branches, so that a tile's loads are
// all in flight before the first is used.
#include "lowering/Types.h"
#include "lowering/distribute/Thread.h"

using namespace mlir;

namespace recurc::distribute {
namespace {

tile::WindowOp windowOf(Value value) { return value.getDefiningOp<tile::WindowOp>(); }

std::string accessType(int bytes) {
  return bytes == 2 ? "u16" : bytes == 4 ? "b32" : "v" + std::to_string(bytes / 4) + ".b32";
}

std::string wordOperands(int first, int bytes) {
  return bytes <= 4 ? "$" + std::to_string(first) : operandList(first, bytes / 4);
}

} // namespace

void Thread::forEachRun(tile::WindowOp window, LayoutAttr layout, int width,
                        function_ref<void(const Run &, Value, Value)> access) {
  Type element = window.getType().getElementType();
  auto axes = llvm::to_vector(window.getAxes().getAsRange<StringAttr>());
  Registers firsts;
  Value offset = window.getOffset();
  for (auto [axis, origin, stride] : llvm::zip(axes, window.getOrigins(), window.getStrides())) {
    firsts.push_back(b.add(origin, threadCoordinate(layout, axis)));
    offset = b.add(offset, b.mul(b.widen(firsts.back()), stride));
  }
  Value corner = b.element(window.getPointer(), element, offset);
  for (const Run &run : runsOf(layout, window.getVectorAxisAttr(), width)) {
    Value distance = b.i64(0), isInside = b.integer(1, b.getI1Type());
    for (auto [axis, first, size, stride] :
         llvm::zip(axes, firsts, window.getSizes(), window.getStrides())) {
      int step = layout.coordinate(run.members[0], axis);
      distance = b.add(distance, b.mul(stride, step));
      isInside = b.bitAnd(isInside, b.inRange(b.add(first, step), size));
    }
    access(run, b.element(corner, element, distance), isInside);
  }
}

Value Thread::isWhollyInside(tile::WindowOp window, LayoutAttr layout) {
  StringAttr axis = window.getVectorAxisAttr();
  size_t index = llvm::find(window.getAxes(), axis) - window.getAxes().begin();
  Value first = b.add(window.getOrigins()[index], threadCoordinate(layout, axis));
  int last = layout.coordinate(layout.registerCount() - 1, axis);
  return b.less(b.add(first, last), window.getSizes()[index]);
}

Registers Thread::loadGlobal(Value address, Value isInside, int bytes) {
  int words = std::max(bytes / 4, 1);
  return ptx("@$" + Twine(words + 1) + " ld.global." + accessType(bytes) + " " +
                 wordOperands(0, bytes) + ", [$" + Twine(words) + "];",
             {}, {address, isInside}, Effect::Ordered, Registers(words, b.i32(0)));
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
      Registers operands{address, b.bitAnd(isInside, isWriter)};
      operands.append(
          toWords(llvm::map_to_vector(run.members, [&](int i) { return values[i]; }), element));
      int bytes = static_cast<int>(run.members.size()) * bytesOf(element);
      ptx("@$1 st.global." + accessType(bytes) + " [$0], " + wordOperands(2, bytes) + ";", {},
          operands, Effect::Ordered);
    });
  };
  auto width = static_cast<int>(
      runsOf(layout, window.getVectorAxisAttr(), window.getWidth())[0].members.size());
  if (window.getRagged() && width > 1)
    b.when(isWhollyInside(window, layout), [&] { write(width); }, [&] { write(1); });
  else
    write(width);
}

void Thread::lower(tile::PrefetchOp op) {
  tile::WindowOp window = windowOf(op.getWindow());
  forEachRun(window, op.getLayout(), kWarpSize / bytesOf(window.getType().getElementType()),
             [&](const Run &, Value address, Value isInside) {
               ptx("@$1 prefetch.global.L2 [$0];", {}, {address, isInside}, Effect::Ordered);
             });
}

void Thread::lower(tile::FetchOp op) {
  tile::WindowOp window = windowOf(op.getWindow());
  BufferType type = op.getBuffer().getType();
  bool isVector = window.getVectorAxisAttr() == type.getColumnAxis() && !window.getRagged();
  int width = isVector ? static_cast<int>(window.getWidth()) : 1;
  int bytes = width * type.elementBytes(), runsInRow = type.getColumns() / width;
  auto copyRun = [&](Value run) {
    Value row = b.div(run, runsInRow), column = b.mul(b.rem(run, runsInRow), width);
    Value offset = window.getOffset(), isInside = b.integer(1, b.getI1Type());
    for (auto [axis, origin, size, stride] :
         llvm::zip(window.getAxes(), window.getOrigins(), window.getSizes(), window.getStrides())) {
      Value position = axis == type.getRowAxis()      ? b.add(origin, row)
                       : axis == type.getColumnAxis() ? b.add(origin, column)
                                                      : origin;
      offset = b.add(offset, b.mul(b.widen(position), stride));
      isInside = b.bitAnd(isInside, b.inRange(position, size));
    }
    Value from = b.element(window.getPointer(), type.getElementType(), offset);
    Value to = sharedPointer(addressIn(op.getBuffer(), row, column));
    if (bytes == 2) {
      Value word = loadGlobal(from, isInside, bytes)[0];
      LLVM::StoreOp::create(b, b.make<arith::TruncIOp>(b.getI16Type(), word), to, bytes);
      return;
    }
    Value present = b.select(isInside, b.i32(bytes), b.i32(0));
    ptx(Twine("cp.async.") + (bytes == 16 ? "cg" : "ca") + ".shared.global [$0], [$1], " +
            Twine(bytes) + ", $2;",
        {}, {to, from, present}, Effect::Memory);
  };
  b.loop(lane(), type.getRows() * runsInRow, kWarpSize, copyRun);
}

void Thread::lower(tile::FetchMappedOp op) {
  BufferType type = op.getBuffer().getType();
  auto rank = static_cast<int>(op.getCoordinates().size());
  Value barrier = barrierAddress(op.getRing(), op.getStep());
  b.when(elect(), [&] {
    ptx("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$0], " + Twine(type.bytes()) + ";", {},
        barrier, Effect::Memory);
    for (int panel = 0; panel < type.getColumns() / type.panelColumns(); ++panel) {
      Registers operands{b.add(registers[op.getBuffer()][0], panel * type.panelBytes()),
                         op.getMap(), barrier,
                         b.add(op.getCoordinates()[0], panel * type.panelColumns())};
      llvm::append_range(operands, op.getCoordinates().drop_front());
      ptx("cp.async.bulk.tensor." + Twine(rank) +
              "d.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1, " +
              operandList(3, rank) + "], [$2];",
          {}, operands, Effect::Memory);
    }
  });
}

} // namespace recurc::distribute
