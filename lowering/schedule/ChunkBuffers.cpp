#include "lowering/schedule/ChunkBuffers.h"

#include "lowering/support/BoundTensor.h"
#include "lowering/support/Rotations.h"
#include "lowering/support/Types.h"

using namespace mlir;
using namespace recurc::rec;
using recurc::tile::BufferType;

namespace recurc::schedule {

BufferType wordsType(MLIRContext *context, int bytes) {
  Builder b(context);
  return BufferType::get(context, b.getF32Type(), b.getStringAttr(""), 1, b.getStringAttr("word"),
                         bytes / kF32Bytes, 0);
}

class ChunkBuffers::Finder {
public:
  Finder(ChunkBuffers &buffers, const ChunkProblem &problem, const ChunkSchedule &schedule)
      : buffers(buffers), problem(problem), schedule(schedule), axes(problem.func),
        context(problem.func.getContext()), f32(Float32Type::get(context)), key(problem.key),
        row(problem.row), hasRing(schedule.supply == Supply::Ring),
        scanArea(hasRing ? Area::Slot : Area::Block),
        prepareArea(hasRing ? Area::Slot : Area::Warp),
        vectorArea(hasRing ? Area::Vectors : Area::Slot) {}

  void run() {
    if (auto reads = schedule.isStacked ? problem.findTwoReads() : std::nullopt)
      placeStack(*reads);
    findScanNeeds();
    buffers.inputsOfScan.insert_range(llvm::make_first_range(buffers.inputs));
    SmallVector<Value> wanted(wantedVectors.getArrayRef());
    llvm::append_range(wanted, llvm::make_first_range(llvm::make_first_range(buffers.operands)));
    buffers.sweeps = Sweeps(problem, wanted);
    placePrepareInputs();
    placeMatrices();
    placeCorrections();
    placeVectors();
    placeInvariants();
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

  void placeStack(std::array<Value, 2> reads) {
    auto rowsOfStack = [&](int rows, int panelRows) {
      return BufferType::get(context, problem.operand, nameOf(kTime), rows, nameOf(key),
                             problem.paddedKeys(), /*pitch=*/0, panelRows);
    };
    BufferType whole = rowsOfStack(2 * problem.chunk, 0);
    buffers.stack = place(whole, Area::Slot);
    buffers.stack.storage = wordsType(context, whole.bytes());
    for (auto [position, read] : llvm::enumerate(reads)) {
      ChunkBuffer half = buffers.stack;
      half.type = rowsOfStack(problem.chunk, whole.getRows());
      half.offset = static_cast<int>(position) * problem.chunk * whole.panelRowBytes();
      Value reader = problem.productOf(read.getDefiningOp(), axes).value_or(Product()).right;
      if (problem.isStoredOperand(reader, key, axes))
        buffers.inputs[reader] = half;
      else
        buffers.operands[{reader, key}] = {half};
    }
  }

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
    SmallVector<OutputOp> tokenOutputs;
    for (auto [value, result] : llvm::zip(loop.getYieldedOutputs(), loop.getOutputs())) {
      if (problem.epilogue.values.contains(value)) {
        needInEpilogue(value);
        continue;
      }
      needInScan(value);
      auto output = cast<OutputOp>(*result.user_begin());
      if (AxisSet{kTime, row}.within(axes.of(output.getDims())))
        tokenOutputs.push_back(output);
    }
    for (OutputOp output : tokenOutputs) {
      if (isForStoreWarp(output))
        placeStored(output);
      else
        placeTransposed(output);
    }
    for (auto output : problem.func.getOps<OutputOp>())
      placeSentStates(output);
    if (problem.keyParts() > 1)
      buffers.partialReads =
          place(BufferType::get(context, f32, nameOf(row), schedule.rows, nameOf(kTime),
                                problem.keyParts() * problem.chunk, 0),
                Area::Block);
  }

  /// Straight from a fragment, a 16-bit state would be stored in halves of sectors.
  void placeSentStates(OutputOp output) {
    BoundTensor tensor(output);
    Type element = tensor.binding.getDtype();
    if (schedule.usesTma && problem.keyParts() == 1 && tensor.isPerSpan() &&
        AxisSet{key, row}.within(axes.of(tensor.dims)) && recurc::bytesOf(element) == 2 &&
        tensor.isMappableAlong(axes.name(key)))
      buffers.sent[output] = place(BufferType::get(context, element, nameOf(row), schedule.rows,
                                                   nameOf(key), problem.paddedKeys(), 0),
                                   Area::Block);
  }

  /// TMA writes 16 bytes at a time, so it would overrun a token that ends within those.
  bool isForStoreWarp(OutputOp output) {
    BoundTensor tensor(output);
    int tokenBytes = problem.rows * recurc::bytesOf(tensor.binding.getDtype());
    return schedule.hasStoreWarp && !problem.hasEpilogue() &&
           tensor.isMappableAlong(axes.name(row)) && tensor.dim(axes.name(row)).getBlock() == 0 &&
           tokenBytes % kWidestAccessBytes == 0;
  }

  /// A scan warp has read its rows of every input by then, so an output may take the place of one.
  void placeStored(OutputOp output) {
    BufferType type = matrixType(output.getBindingAttr().getDtype(), row, schedule.rows);
    auto isFree = [&](ChunkBuffer input) {
      return input.type == type && llvm::none_of(buffers.stored, [&](const auto &other) {
               return other.second.number == input.number;
             });
    };
    auto inputs = llvm::make_second_range(buffers.inputs);
    auto reused = llvm::find_if(inputs, isFree);
    buffers.stored[output] = reused != inputs.end() ? *reused : place(type, Area::Slot);
  }

  void placeTransposed(OutputOp output) {
    if (hasRing) {
      BufferType type = matrixType(output.getBindingAttr().getDtype(), row, kRowsPerWarp);
      buffers.transposed[output] = place(type, Area::Scan);
      return;
    }
    // Vulkan has no 16-bit stores to shared memory, so its outputs take turns in one f32 matrix.
    if (!transposedByAll.type)
      transposedByAll = place(matrixType(f32, row, schedule.rows), Area::Block);
    buffers.transposed[output] = transposedByAll;
  }

  /// Whether the block's heads share one copy of the input.
  bool isShared(Value input) {
    return schedule.heads > 1 && axes.of(input).has(key) &&
           !BoundTensor(input.getDefiningOp()).group.empty();
  }

  void needInput(Value input) {
    if (schedule.supply == Supply::Direct || buffers.inputs.contains(input))
      return;
    buffers.inputs[input] = place(inputType(input), isShared(input) ? Area::Group : scanArea);
    if (isShared(input))
      buffers.sharedGroups.insert(BoundTensor(input.getDefiningOp()).group);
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
    // placeMatrices gives a matrix its memory, once it is known which inputs it can overwrite.
    while (parts.size() < problem.partCount(isMatrix))
      parts.push_back(isMatrix ? ChunkBuffer{type} : place(type, Area::Slot));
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

  int lastSweep() {
    int last = 0;
    for (auto [value, depth] : buffers.sweeps.depths)
      if (axes.of(value).has(key))
        last = std::max(last, depth);
    return last;
  }

  /// The operands that the last sweep writes. Each panel of one is stored only after that panel of
  /// every input has been read, so until then it may hold an input. That leaves room for more
  /// slots.
  SmallVector<ChunkBuffer> findLateOperands() {
    SmallVector<ChunkBuffer> late;
    for (const auto &[operand, parts] : buffers.operands)
      if (operand.second != kSource && buffers.sweeps.depths.lookup(operand.first) == lastSweep())
        late.append(parts);
    return late;
  }

  /// For an input that only the prepare role reads.
  void placePrepareInput(Value input, SmallVector<ChunkBuffer> &late) {
    BufferType type = inputType(input);
    if (isShared(input))
      return needInput(input);
    auto *reused = llvm::find_if(
        late, [&](ChunkBuffer x) { return x.type.getElementType() == type.getElementType(); });
    if (reused != late.end()) {
      buffers.inputs[input] = *reused;
      late.erase(reused);
      return;
    }
    needInput(input);
    if (!spent.type) {
      buffers.inputs[input].storage = wordsType(context, type.bytes());
      spent = buffers.inputs[input];
    }
  }

  /// Without a ring, the kernel that prepares reads its inputs from device memory.
  void placePrepareInputs() {
    SmallVector<ChunkBuffer> late = findLateOperands();
    for (Value value : llvm::make_first_range(buffers.sweeps.depths)) {
      if (!hasRing || problem.isInvariant(value, axes))
        continue;
      if (auto rotation = value.getDefiningOp<RotateOp>())
        needInput(storedAngleOf(rotation));
      else if (value.getDefiningOp<InputOp>() && axes.of(value).has(key) &&
               !buffers.inputs.contains(value))
        placePrepareInput(value, late);
    }
  }

  /// A matrix that is computed after the last sweep may lie in the input that is spent by then.
  ChunkBuffer placeMatrix(Value matrix, BufferType type, Area area) {
    auto start = static_cast<int>(llvm::alignTo(spent.offset, type.alignment()));
    if (!spent.type || buffers.sweeps.depths.lookup(matrix) <= lastSweep() ||
        start + type.bytes() > spent.storage.bytes())
      return place(type, area);
    spent.offset = start + type.bytes();
    return {type, spent.area, spent.number, spent.start, spent.storage, start};
  }

  /// Nothing stays in a composition's scratch, so those between two sweeps take turns in one.
  void placeComposition(Value matrix) {
    bool isBf16 = hasRing && problem.operand.isBF16() && !problem.hasTwoParts;
    BufferType type = matrixType(isBf16 ? problem.operand : f32, kSource, problem.chunk);
    SmallVector<ChunkBuffer, 2> &parts = ofCompositions[buffers.sweeps.depths.lookup(matrix)];
    while (parts.size() < (isBf16 ? 2 : 1))
      parts.push_back(placeMatrix(matrix, type, prepareArea));
    buffers.scratch[matrix.getDefiningOp()] = parts.front();
    if (isBf16)
      buffers.lowScratch[matrix.getDefiningOp()] = parts.back();
  }

  void placeMatrices() {
    for (auto &[operand, parts] : buffers.operands)
      for (ChunkBuffer &part : parts)
        if (operand.second == kSource && !mayLieInScratch(operand.first))
          part = placeMatrix(operand.first, part.type, Area::Slot);
    BufferType panel = matrixType(problem.operand, key, kPanelKeys);
    for (Value value : llvm::make_first_range(buffers.sweeps.depths)) {
      if (problem.isInvariant(value, axes))
        continue;
      Operation *op = value.getDefiningOp();
      if (isa<chunk::InverseOp>(op))
        buffers.scratch[op] =
            placeMatrix(value, matrixType(f32, kSource, problem.chunk), prepareArea);
      else if (isa<chunk::ComposeOp>(op))
        placeComposition(value);
      else if (isa<chunk::MatmulOp>(op) && axes.of(value).has(key))
        buffers.scratch[op] = place(panel, prepareArea);
      else if (isa<chunk::PairOp>(op) && schedule.supply == Supply::Direct && !buffers.passage.type)
        buffers.passage = place(panel, prepareArea);
    }
    for (auto &[operand, parts] : buffers.operands)
      for (ChunkBuffer &part : parts)
        if (operand.second == kSource && mayLieInScratch(operand.first))
          part = placeInScratch(operand.first, part.type);
  }

  /// Where no input is spent, a matrix may lie in the scratch of an inverse that it is made from.
  /// The prepare warp has loaded all of that inverse by the time that it stores the matrix.
  bool mayLieInScratch(Value matrix) {
    return hasRing && !spent.type && findInverse(matrix) != nullptr &&
           buffers.sweeps.depths.lookup(matrix) > lastSweep();
  }

  ChunkBuffer placeInScratch(Value matrix, BufferType type) {
    ChunkBuffer &scratch = buffers.scratch[findInverse(matrix)];
    int &used = usedOfScratch[scratch.number];
    if (used + type.bytes() > scratch.type.bytes())
      return place(type, Area::Slot);
    scratch.storage = wordsType(context, scratch.type.bytes());
    ChunkBuffer buffer = scratch;
    buffer.type = type;
    buffer.offset = std::exchange(used, used + type.bytes());
    return buffer;
  }

  /// A `chunk.inverse` that the matrix is made from, or null.
  Operation *findInverse(Value matrix) {
    llvm::SetVector<Value> reached;
    reached.insert(matrix);
    for (size_t i = 0; i < reached.size(); ++i)
      for (Value operand : reached[i].getDefiningOp()->getOperands())
        if (axes.of(operand).has(kSource))
          reached.insert(operand);
    const auto *found =
        llvm::find_if(reached, [](Value x) { return x.getDefiningOp<chunk::InverseOp>(); });
    return found != reached.end() ? found->getDefiningOp() : nullptr;
  }

  void placeCorrections() {
    for (const auto &[operand, parts] : buffers.operands) {
      auto [matrix, summed] = operand;
      if (!problem.correctsRounding || summed != kSource || findInverse(matrix) == nullptr)
        continue;
      BufferType type = parts.front().type;
      buffers.remainders[matrix] = mayLieInScratch(matrix) ? placeInScratch(matrix, type)
                                                           : placeMatrix(matrix, type, Area::Slot);
    }
    if (buffers.remainders.empty())
      return;
    buffers.alarm = place(vectorType({}), vectorArea);
    buffers.firstLarge = place(vectorType({}), vectorArea);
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
      buffers.vectors[value] = place(vectorType(axes.of(value)), vectorArea);
    for (auto [operand, axis] : llvm::make_first_range(buffers.operands)) {
      if (problem.scalesOperands && axis == kSource) {
        ChunkBuffer narrow = place(alongTokens, vectorArea);
        buffers.matrixScales[operand] = {narrow, place(alongTokens, vectorArea)};
      }
    }
    for (int left = countSpareVectors(); left > 0; --left)
      place(alongTokens, buffers.spareArea);
  }

  void placeInvariants() {
    for (Value value : llvm::make_first_range(buffers.sweeps.depths))
      if (hasRing && problem.isInvariant(value, axes) && axes.of(value).has(key) &&
          value.getType().isF32())
        buffers.invariants[value] = place(vectorType({key}), Area::Warp);
  }

  ChunkBuffers &buffers;
  const ChunkProblem &problem;
  const ChunkSchedule &schedule;
  AxisAnalysis axes;
  MLIRContext *context;
  Type f32;
  Axis key, row;
  bool hasRing;
  /// Where the scan's inputs lie, the matrices that the prepare role keeps to itself, and the
  /// vectors that it leaves for the scan.
  Area scanArea, prepareArea, vectorArea;
  ChunkBuffer transposedByAll;
  /// An input that nothing reads after the last sweep. Its offset counts the bytes that are reused.
  ChunkBuffer spent;
  /// By the count of sweeps before them.
  DenseMap<int, SmallVector<ChunkBuffer, 2>> ofCompositions;
  /// The bytes of each scratch that are reused, by its number.
  DenseMap<int, int> usedOfScratch;
  llvm::SetVector<Value> wantedVectors;
  DenseSet<Value> seenByScan, seenByEpilogue;
};

SmallVector<ChunkBuffer> ChunkBuffers::prepared() const {
  SmallVector<ChunkBuffer> all;
  for (ArrayRef<ChunkBuffer> parts : llvm::make_second_range(operands))
    llvm::append_range(all, parts);
  llvm::append_range(all, llvm::make_second_range(vectors));
  for (auto [narrow, restore] : llvm::make_second_range(matrixScales))
    all.append({narrow, restore});
  llvm::append_range(all, llvm::make_second_range(remainders));
  if (alarm.type)
    all.append({alarm, firstLarge});
  return all;
}

ChunkBuffers::ChunkBuffers(const ChunkProblem &problem, const ChunkSchedule &schedule)
    : spareArea(schedule.supply == Supply::Ring ? Area::Vectors : Area::Warp),
      hasEpilogue(problem.hasEpilogue()) {
  Finder(*this, problem, schedule).run();
}

int ChunkBuffers::bytesOf(Area area) const {
  constexpr int kSwizzlePeriodBytes = 1024;
  return static_cast<int>(llvm::alignTo(usedBytes[static_cast<size_t>(area)], kSwizzlePeriodBytes));
}

int ChunkBuffers::slotBytes(const ChunkSchedule &schedule) const {
  int ofHead = bytesOf(Area::Slot) + usedBytes[static_cast<size_t>(Area::Vectors)];
  return bytesOf(Area::Group) + schedule.heads * ofHead;
}

int ChunkBuffers::ringKernelBytes(const ChunkSchedule &schedule) const {
  // Each slot has an mbarrier for "prepared" and "scanned", and with a later reader one for
  // "freed".
  int barriers =
      (hasEpilogue || schedule.hasStoreWarp ? 3 : 2) * schedule.slots + schedule.loadedBarriers();
  // These buffers have narrow rows, and so are placed after all that need more alignment.
  int ofScanWarps = schedule.scanWarps() * usedBytes[static_cast<size_t>(Area::Scan)];
  int ofPrepareWarps = schedule.prepareWarps * usedBytes[static_cast<size_t>(Area::Warp)];
  return ofScanWarps + ofPrepareWarps + schedule.heads * bytesOf(Area::Block) +
         schedule.slots * slotBytes(schedule) + barriers * tile::kMbarrierBytes;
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
