#include "lowering/schedule/ChunkBuffers.h"

#include "lowering/support/BoundTensor.h"
#include "lowering/support/Rotations.h"
#include "lowering/support/Types.h"

using namespace mlir;
using namespace recurc::rec;
using recurc::tile::BufferType;

namespace recurc::schedule {

class ChunkBuffers::Finder {
public:
  Finder(ChunkBuffers &buffers, const ChunkProblem &problem, const ChunkSchedule &schedule)
      : buffers(buffers), problem(problem), schedule(schedule), axes(problem.func),
        context(problem.func.getContext()), f32(Float32Type::get(context)), key(problem.key),
        row(problem.row), hasRing(schedule.supply == Supply::Ring),
        scanArea(hasRing ? Area::Slot : Area::Block), prepareArea(buffers.prepareArea) {}

  void run() {
    findScanNeeds();
    SmallVector<Value> wanted(wantedVectors.getArrayRef());
    llvm::append_range(wanted, llvm::make_first_range(llvm::make_first_range(buffers.operands)));
    buffers.sweeps = Sweeps(problem, wanted);
    placePrepareMatrices();
    placeVectors();
  }

private:
  ChunkBuffer place(BufferType type, Area area) {
    int &used = buffers.usedBytes[static_cast<size_t>(area)];
    int start = used;
    used += static_cast<int>(llvm::alignTo(type.bytes(), type.alignment()));
    return {type, area, buffers.count++, start};
  }

  StringAttr nameOf(Axis axis) { return StringAttr::get(context, axes.name(axis)); }

  /// A matrix with a row for each token.
  BufferType matrixType(Type element, Axis columnAxis, int columns) {
    // Only a ring's matrices are swizzled. Otherwise a pad starts each row in another bank.
    constexpr int kPadBytes = 16;
    int pitch = hasRing ? 0 : columns + kPadBytes / recurc::bytesOf(element);
    return BufferType::get(context, element, nameOf(kTime), problem.chunk, nameOf(columnAxis),
                           columns, pitch);
  }

  BufferType inputType(Value input) {
    Type element = BoundTensor(input.getDefiningOp()).binding.getDtype();
    if (AxisSet angles = axes.of(input).features() - AxisSet{key, row}; !angles.empty()) {
      Axis axis = angles.list().front();
      return matrixType(element, axis,
                        static_cast<int>(llvm::alignTo(axes.size(axis), kPanelKeys)));
    }
    return axes.of(input).has(key) ? matrixType(element, key, problem.paddedKeys())
                                   : matrixType(element, row, schedule.rows);
  }

  BufferType vectorType(AxisSet has) {
    StringAttr none = StringAttr::get(context, "");
    if (has.has(key))
      return BufferType::get(context, f32, none, 1, nameOf(key), problem.paddedKeys(), 0);
    if (has.has(kTime))
      return BufferType::get(context, f32, none, 1, nameOf(kTime), problem.chunk, 0);
    return BufferType::get(context, f32, none, 1, none, 1, 0);
  }

  //===--- The scan ---===//

  void findScanNeeds() {
    chunk::LoopOp loop = problem.loop;
    // In the order of the products, which is that in which the scan needs their operands.
    for (Operation &op : loop.getBody()->without_terminator())
      if (problem.productOf(&op, axes))
        needInScan(op.getResult(0));
    for (Value next : loop.getNextStates())
      needInScan(next);
    for (Value value : problem.epilogue.passed) {
      needInScan(value);
      // It has as many bits as it would have in a buffer between two kernels.
      Type element = problem.operand.isF32() ? f32 : BFloat16Type::get(context);
      buffers.passed[value] = place(matrixType(element, row, schedule.rows), Area::Slot);
    }
    for (auto [value, result] : llvm::zip(loop.getYieldedOutputs(), loop.getOutputs())) {
      if (problem.epilogue.values.contains(value)) {
        needInEpilogue(value);
        continue;
      }
      needInScan(value);
      auto output = cast<OutputOp>(*result.user_begin());
      if (AxisSet{kTime, row}.within(axes.of(output.getDims())))
        placeTransposed(output);
    }
    for (auto output : problem.func.getOps<OutputOp>())
      placeSentStates(output);
  }

  /// Straight from a fragment, a 16-bit state would be stored in halves of sectors.
  void placeSentStates(OutputOp output) {
    BoundTensor tensor(output);
    Type element = tensor.binding.getDtype();
    if (schedule.usesTma && tensor.isPerSpan() && AxisSet{key, row}.within(axes.of(tensor.dims)) &&
        recurc::bytesOf(element) == 2 && tensor.isMappableAlong(axes.name(key)))
      buffers.sent[output] = place(BufferType::get(context, element, nameOf(row), schedule.rows,
                                                   nameOf(key), problem.paddedKeys(), 0),
                                   Area::Block);
  }

  void placeTransposed(OutputOp output) {
    if (hasRing) {
      BufferType type = matrixType(output.getBindingAttr().getDtype(), row, schedule.rows);
      buffers.transposed[output] = place(type, Area::Block);
      return;
    }
    // Vulkan has no 16-bit stores to shared memory, so its outputs take turns in one f32 matrix.
    if (!transposedByAll.type)
      transposedByAll = place(matrixType(f32, row, schedule.rows), Area::Block);
    buffers.transposed[output] = transposedByAll;
  }

  void needInput(Value input) {
    if (schedule.supply != Supply::Direct && !buffers.inputs.contains(input))
      buffers.inputs[input] = place(inputType(input), scanArea);
  }

  void needInScan(Value value) {
    Operation *op = value.getDefiningOp();
    if (op == nullptr || problem.isInvariant(value, axes) || !seenByScan.insert(value).second)
      return;
    if (std::optional<Product> product = problem.productOf(op, axes)) {
      needInScan(product->left);
      needRightOperand(*product);
      return;
    }
    // A sum along the rows and a twist have lost that axis, but only the scan can compute them.
    bool needsRows = axes.of(value).has(row) || axes.summedBy(op).has(row) || isa<TwistOp>(op);
    if (!needsRows && value.getType().isF32())
      wantedVectors.insert(value);
    else if (isa<InputOp>(op))
      needInput(value);
    else
      for (Value operand : op->getOperands())
        needInScan(operand);
  }

  void needRightOperand(const Product &product) {
    bool isMatrix = product.axis == kSource;
    if (!isMatrix && schedule.supply != Supply::Direct &&
        problem.isStoredOperand(product.right, key, axes))
      return needInput(product.right);
    BufferType type = isMatrix ? matrixType(problem.operand, kSource, problem.chunk)
                               : matrixType(problem.operand, key, problem.paddedKeys());
    SmallVector<ChunkBuffer, 2> &parts = buffers.operands[{product.right, product.axis}];
    while (parts.size() < problem.partCount())
      parts.push_back(place(type, Area::Slot));
  }

  void needInEpilogue(Value value) {
    if (problem.epilogue.passed.contains(value) || !seenByEpilogue.insert(value).second)
      return;
    Operation *op = value.getDefiningOp();
    if (isa<InputOp>(op) && AxisSet{kTime, row}.within(axes.of(value)))
      needInput(value);
    for (Value operand : op->getOperands())
      needInEpilogue(operand);
  }

  //===--- The prepare role ---===//

  /// The operands that the last sweep writes. Each panel of one is stored only after that panel of
  /// every input has been read, so until then it may hold an input. That leaves room for more
  /// slots.
  SmallVector<ChunkBuffer> findLateOperands() {
    const auto &depths = buffers.sweeps.depths;
    int lastSweep = 0;
    for (auto [value, depth] : depths)
      if (axes.of(value).has(key))
        lastSweep = std::max(lastSweep, depth);
    SmallVector<ChunkBuffer> late;
    for (const auto &[operand, parts] : buffers.operands)
      if (operand.second != kSource && depths.lookup(operand.first) == lastSweep)
        late.append(parts);
    return late;
  }

  void placePrepareInput(Value input, SmallVector<ChunkBuffer> &late) {
    BufferType type = inputType(input);
    auto *reused = std::ranges::find(late, type, &ChunkBuffer::type);
    if (reused == late.end())
      return needInput(input);
    buffers.inputs[input] = *reused;
    late.erase(reused);
  }

  void placePrepareMatrices() {
    SmallVector<ChunkBuffer> late = findLateOperands();
    BufferType panel = matrixType(problem.operand, key, kPanelKeys);
    for (Value value : llvm::make_first_range(buffers.sweeps.depths)) {
      if (problem.isInvariant(value, axes))
        continue;
      Operation *op = value.getDefiningOp();
      bool hasKeys = axes.of(value).has(key);
      // Without a ring, the kernel that prepares reads its inputs from device memory.
      if (isa<InputOp>(op) && hasKeys && hasRing && !buffers.inputs.contains(value))
        placePrepareInput(value, late);
      else if (isa<RotateOp>(op) && hasRing)
        needInput(storedAngleOf(cast<RotateOp>(op)));
      else if (isa<chunk::InverseOp, chunk::ComposeOp>(op))
        buffers.scratch[op] = place(matrixType(f32, kSource, problem.chunk), prepareArea);
      else if (isa<chunk::MatmulOp>(op) && hasKeys)
        buffers.scratch[op] = place(panel, prepareArea);
      else if (isa<chunk::PairOp>(op) && schedule.supply == Supply::Direct && !buffers.passage.type)
        buffers.passage = place(panel, prepareArea);
    }
  }

  /// Whether the prepare role computes it with a token in each lane.
  bool isTokenVector(Value value) {
    AxisSet has = axes.of(value);
    return value.getType().isF32() && !has.has(key) && !has.has(kSource) &&
           !problem.isInvariant(value, axes);
  }

  /// Whether such a vector has to pass through shared memory, to or from a tile of another layout.
  bool changesLayout(Value vector) {
    auto sumsKeys = [&](Operation *op) { return llvm::is_contained(buffers.sweeps.sums, op); };
    return sumsKeys(vector.getDefiningOp()) || llvm::any_of(vector.getUses(), [&](OpOperand &use) {
             Operation *user = use.getOwner();
             if (user->getNumResults() != 1 || !buffers.sweeps.depths.contains(user->getResult(0)))
               return false;
             if (auto pair = dyn_cast<chunk::PairOp>(user))
               return pair.getReader() == vector || pair.getWriter() == vector;
             if (isa<chunk::BetweenOp>(user))
               return false;
             return sumsKeys(user) || !isTokenVector(user->getResult(0));
           });
  }

  int countSpareVectors() {
    // A single decay between tokens comes from its exponents, its mantissas and their reciprocals.
    // A pair that reads before the token's own decay needs the earlier exponents too.
    constexpr int kForDecay = 3, kForEarlyDecay = 4;
    // A matmul of a vector transposes its operand, and then its result.
    constexpr int kForMatmul = 2;
    DenseSet<std::pair<Value, int>> decays;
    int count = 0;
    for (Value value : llvm::make_first_range(buffers.sweeps.depths)) {
      if (auto pair = value.getDefiningOp<chunk::PairOp>();
          pair && pair.getFactor() && !axes.of(pair.getFactor()).has(key)) {
        int needed = pair.getTriangle() == chunk::Triangle::Early ? kForEarlyDecay : kForDecay;
        count += decays.insert({pair.getFactor(), needed}).second ? needed : 0;
      }
      if (auto decay = value.getDefiningOp<chunk::BetweenOp>()) {
        int needed = decay.getEarly() ? kForEarlyDecay : kForDecay;
        count += decays.insert({decay.getFactor(), needed}).second ? needed : 0;
      }
      if (!isTokenVector(value))
        continue;
      count += value.getDefiningOp<chunk::MatmulOp>() ? kForMatmul : 0;
      // In a ring, the role reads back the scan's copy. It cannot read back an image.
      bool needsOwnCopy = wantedVectors.contains(value) ? !hasRing : changesLayout(value);
      count += needsOwnCopy ? 1 : 0;
    }
    return count;
  }

  void placeVectors() {
    BufferType alongTokens = vectorType({kTime});
    for (Value value : wantedVectors)
      buffers.vectors[value] = place(vectorType(axes.of(value)), Area::Slot);
    for (auto [operand, axis] : llvm::make_first_range(buffers.operands)) {
      if (problem.operand.isF16() && axis == kSource) {
        ChunkBuffer narrow = place(alongTokens, Area::Slot);
        buffers.matrixScales[operand] = {narrow, place(alongTokens, Area::Slot)};
      }
    }
    for (int left = countSpareVectors(); left > 0; --left)
      place(alongTokens, prepareArea);
  }

  ChunkBuffers &buffers;
  const ChunkProblem &problem;
  const ChunkSchedule &schedule;
  AxisAnalysis axes;
  MLIRContext *context;
  Type f32;
  Axis key, row;
  bool hasRing;
  /// Where the scan's inputs lie, and what the prepare role keeps to itself.
  Area scanArea, prepareArea;
  ChunkBuffer transposedByAll;
  llvm::SetVector<Value> wantedVectors;
  DenseSet<Value> seenByScan, seenByEpilogue;
};

ChunkBuffers::ChunkBuffers(const ChunkProblem &problem, const ChunkSchedule &schedule)
    : prepareArea(schedule.supply == Supply::Ring ? Area::Slot : Area::Warp),
      hasEpilogue(problem.hasEpilogue()) {
  Finder(*this, problem, schedule).run();
}

int ChunkBuffers::bytesOf(Area area) const {
  constexpr int kSwizzlePeriodBytes = 1024;
  return static_cast<int>(llvm::alignTo(usedBytes[static_cast<size_t>(area)], kSwizzlePeriodBytes));
}

int ChunkBuffers::ringKernelBytes(const ChunkSchedule &schedule) const {
  // Each slot has an mbarrier for "prepared" and "scanned", and after an epilogue one for "freed".
  int barriers = (hasEpilogue ? 3 : 2) * schedule.slots + schedule.loadedBarriers();
  return bytesOf(Area::Block) + schedule.slots * bytesOf(Area::Slot) +
         barriers * tile::kMbarrierBytes;
}

int ChunkBuffers::copiedImageBytes(const ChunkSchedule &schedule) const {
  if (schedule.supply != Supply::Copied)
    return 0;
  return static_cast<int>(llvm::alignTo(bytesOf(Area::Slot), schedule.copyBytes()));
}

int ChunkBuffers::scanKernelBytes(const ChunkSchedule &schedule) const {
  return copiedImageBytes(schedule) + bytesOf(Area::Block);
}

} // namespace recurc::schedule
