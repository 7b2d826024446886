// Any step, one token at a time, with its states in registers. One layout covers every feature
// axis, and each value takes its projection. Blocks split an axis that nothing sums over.
#include "dialect/contract/Interface.h"
#include "lowering/Backends.h"
#include "lowering/schedule/TileEmitter.h"

#include <set>

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

constexpr int kLaneBits = 5, kUsualBits = 7, kMostBits = 10;
constexpr int64_t kUsualRegisters = 32, kMostRegisters = 1024;

/// How many bits of a thread's number go to each feature axis.
struct Spread {
  std::map<Axis, int> bits;
  std::optional<Axis> split;
  /// The most elements of one value that a thread holds.
  int64_t registers = 0;

  [[nodiscard]] int total() const {
    int sum = 0;
    for (auto [axis, count] : bits)
      sum += count;
    return sum;
  }
  [[nodiscard]] int perThread(Axis axis, const AxisAnalysis &axes) const {
    return axis == split ? 1
                         : static_cast<int>(llvm::divideCeil(axes.size(axis), 1 << bits.at(axis)));
  }
};

Spread chooseSpread(FuncOp func, ScanOp scan) {
  AxisAnalysis axes(func);
  Spread spread;
  std::set<AxisSet> shapes;
  AxisSet free = axes.allFeatures();
  for (Value state : scan.getStates()) {
    shapes.insert(axes.of(state).features());
    free = free & axes.of(state);
  }
  func.walk([&](Operation *op) {
    AxisSet summed;
    if (auto name = op->getAttrOfType<StringAttr>("axis"))
      summed = {axes.axis(name)};
    free = free - summed;
    for (Value result : op->getResults())
      shapes.insert((axes.of(result) | summed).features());
    if (auto output = dyn_cast<OutputOp>(op))
      shapes.insert(axes.of(output.getDims()).features());
  });
  for (Axis axis : axes.allFeatures().list())
    spread.bits[axis] = 0;
  if (!free.empty())
    spread.split = free.list().back();

  // Halves the longest axis of the largest value, until values are small enough.
  auto shrinkTo = [&](int64_t registers, int mostBits) {
    auto count = [&](AxisSet shape) {
      uint64_t product = 1;
      for (Axis axis : shape.list())
        product = llvm::SaturatingMultiply<uint64_t>(product, spread.perThread(axis, axes));
      return static_cast<int64_t>(std::min<uint64_t>(product, INT32_MAX));
    };
    while (true) {
      AxisSet largest = std::ranges::max(shapes, {}, count);
      spread.registers = count(largest);
      if (spread.registers <= registers || spread.total() >= mostBits)
        return;
      ++spread.bits[std::ranges::max(largest.list(), {},
                                     [&](Axis axis) { return spread.perThread(axis, axes); })];
    }
  };
  shrinkTo(kUsualRegisters, kMostBits);
  while (spread.split && spread.total() < kUsualBits &&
         1 << spread.bits[*spread.split] < axes.size(*spread.split))
    ++spread.bits[*spread.split];
  shrinkTo(1, kLaneBits);
  return spread;
}

class SerialEmitter : public TileEmitter {
public:
  SerialEmitter(KernelBuilder &kernel, ScanOp scan, const Spread &spread)
      : TileEmitter(kernel), scan(scan), spread(spread) {
    // Summed axes take the low bits, so that their sums stay within a warp where they can.
    SmallVector<tile::Digit> registers, threads;
    SmallVector<Axis> order = axes.allFeatures().list();
    std::ranges::sort(order, {}, [&](Axis axis) { return std::pair(axis == spread.split, axis); });
    for (Axis axis : order) {
      registers.push_back({kernel.nameOf(axis), spread.perThread(axis, axes), 1});
      for (int bit = 0; bit < spread.bits.at(axis); ++bit)
        threads.push_back({kernel.nameOf(axis), 2, registers.back().count << bit});
    }
    whole = LayoutAttr::of(b.getContext(), registers, threads);
  }

  void run() {
    Frame &frame = kernel.frame;
    if (spread.split) {
      int extent = 1 << spread.bits.at(*spread.split);
      frame.kernel.gridMultiplier = llvm::divideCeil(kernel.sizeOf(*spread.split), extent);
      origins()[*spread.split] =
          b.mul(kernel.takeBlockIndex(b.i32(frame.kernel.gridMultiplier)), extent);
    }
    // Heads too small to fill a warp share one.
    int heads = frame.kernel.threads >> spread.total();
    Value first = b.mul(kernel.takeBlockIndex(b.ceilDiv(frame.headCount(), heads)), heads);
    origins()[kHead] =
        heads == 1 ? first : b.add(first, b.shiftRight(kernel.threadIndex(), spread.total()));
    kernel.sequence = frame.sequence(kernel.lastBlockIndex());
    frame.kernel.grid = {{frame.func.getHeadAxis().str(), heads}, {kSequenceCount}};
    frame.kernel.sharedBytes = int64_t{4} * frame.kernel.threads;

    Code::Values states;
    for (auto [init, state] : llvm::zip(scan.getInits(), scan.getStates()))
      states.push_back(emit(init, layoutFor(axes.of(state))));
    states = scopedLoop(b.i32(0), kernel.sequence.length, 1, states,
                        [&](Value token, ValueRange current) { return step(token, current); });
    for (auto [result, tile] : llvm::zip(scan.getFinalStates(), states))
      remember(result, tile);
    // A final state may overwrite the initial one, which other threads may still have to read.
    gpu::BarrierOp::create(b);
    for (auto output : frame.func.getOps<OutputOp>())
      if (AxisSet has = axes.of(output.getDims()); !has.has(kTime))
        write(output, emit(output.getValue(), layoutFor(has)));
  }

private:
  Code::Values step(Value token, ValueRange current) {
    origins()[kTime] = token;
    for (auto [state, tile] : llvm::zip(scan.getStates(), current))
      remember(state, tile);
    Code::Values next;
    for (auto [value, tile] : llvm::zip(scan.getNextStates(), current))
      next.push_back(emit(value, tile::layoutOf(tile)));
    for (auto [value, result] : llvm::zip(scan.getYieldedOutputs(), scan.getOutputs()))
      for (Operation *user : result.getUsers())
        write(cast<OutputOp>(user),
              emit(value, layoutFor(axes.of(cast<OutputOp>(user).getDims()))));
    return next;
  }

  LayoutAttr layoutFor(AxisSet has) override { return project(whole, has); }
  size_t scopeFor(Value value) override { return axes.of(value).has(kTime) ? 1 : 0; }
  bool isPadded(Axis axis) override {
    return whole.extent(kernel.nameOf(axis)) != kernel.sizeOf(axis);
  }

  ScanOp scan;
  const Spread &spread;
  LayoutAttr whole;
};

} // namespace
} // namespace recurc::schedule

LogicalResult recurc::scheduleSerial(FuncOp func, const Target &target, Plan &plan) {
  using namespace schedule;
  auto scan = cast<ScanOp>(findRecurrence(func));
  Spread spread = chooseSpread(func, scan);
  if (spread.registers > kMostRegisters)
    return emitError(scan.getLoc(), "one head's values are too large for a block's registers; use "
                                    "smaller feature sizes, or the CPU");
  int threads = 1 << std::max(spread.total(), kLaneBits);
  KernelBuilder kernel(func, createKernelModule(func), "recurc_serial", threads);
  SerialEmitter(kernel, scan, spread).run();
  plan.variants = {{.kernels = {kernel.finish()},
                    .notes = {"one token at a time, with the state in the registers of " +
                              std::to_string(threads) + " threads"}}};
  func.erase();
  return success();
}
