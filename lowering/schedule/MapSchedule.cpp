// The cost model of a map over chunks. The kernel is limited by memory, so the schedule spends its
// shared memory on loads that are in flight.
#include "lowering/schedule/MapSchedule.h"

#include "dialect/contract/Interface.h"
#include "lowering/schedule/Variants.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Types.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace recurc::rec;
using recurc::tile::BufferType;

namespace recurc::schedule {
namespace {

/// A thread holds half an accumulator's columns, and the keys' accumulators may take 128 of its
/// registers. The rest are for the operands of their products.
constexpr int kMostAccumulatorColumns = 256;
/// A slice of several is whole panels of 128 bytes.
constexpr int kNarrowSlice = 64, kWideSlice = 128;
constexpr int kWidestPanel = 64, kNarrowestPanel = 16;
/// More slots than these hide no more latency.
constexpr int kMostPanelSlots = 4, kMostKeySlots = 2;

BufferType matrixBuffer(const MapProblem &problem, Type element, Axis rowAxis, int rows,
                        Axis columnAxis, int columns) {
  Builder b(problem.func);
  return BufferType::get(b.getContext(), element, b.getStringAttr(problem.axes.name(rowAxis)), rows,
                         b.getStringAttr(problem.axes.name(columnAxis)), columns, 0);
}

/// The keys that one block takes, or 0 if its accumulators do not fit in the registers.
int chooseSlice(const MapProblem &problem, const MapSteps &steps) {
  if (problem.dividesKeys())
    return kDividedSlice;
  auto accumulators = std::max(static_cast<int>(steps.keySums.size()), 1);
  int widest = std::min(kMostAccumulatorColumns / accumulators, kWideSlice);
  // Merged roles hold the matrices between tokens in the same registers.
  if (!problem.hasRoles)
    widest = std::min(widest, kNarrowSlice);
  auto allKeys = static_cast<int>(llvm::alignTo(problem.keys, problem.keys <= 16 ? 16 : 32));
  if (allKeys <= widest)
    return allKeys;
  return widest / kNarrowSlice * kNarrowSlice;
}

/// Whether the map will spill so many registers that four scans take less time. Its two warpgroups
/// have enough only if they can take some from the three single warps, and if their products are
/// `wgmma`, which reads both operands from shared memory. Even then there is room for only a few
/// matrices between tokens: each one that the sweep accumulates takes 32 registers of every thread.
/// Elsewhere a delta rule's two matrices spill, and the map is then as fast as four scans. Merged
/// roles hold both warpgroups' accumulators.
///
/// A map that divides its keys has accumulators of half the width, one for each reader and writer.
/// With as many as a delta rule has, it spills some 400 bytes on other targets, and still takes
/// less time than the two scans and the tail that it replaces.
bool spills(const MapProblem &problem, const MapSteps &steps, const Target &target) {
  if (problem.operand.isF32())
    return true;
  bool hasRoom = target.has(kRegisterTrading) &&
                 target.instructionFor(problem.operand)->atom == tile::Atom::Warpgroup;
  constexpr int kMostDecayedTiles = 4, kMostDecayedTilesElsewhere = 3;
  if (problem.dividesKeys())
    return problem.decayedTiles() > (hasRoom ? kMostDecayedTiles : kMostDecayedTilesElsewhere);
  if (!problem.hasRoles)
    return true;
  constexpr int kMostSweptMatrices = 4, kMostSweptMatricesElsewhere = 2;
  auto isSweptMatrix = [&](const MapStep &step) {
    return step.kind == MapStep::Kind::Accumulate &&
           problem.shapeOf(step.value) == MapShape::Matrix;
  };
  return llvm::count_if(steps.sweep, isSweptMatrix) >
         (hasRoom ? kMostSweptMatrices : kMostSweptMatricesElsewhere);
}

int widestPanel(const MapProblem &problem) {
  return std::clamp(static_cast<int>(llvm::PowerOf2Ceil(problem.rows)), kNarrowestPanel,
                    kWidestPanel);
}

/// Merged roles have no rings, and what does not fit in shared memory overflows. A panel's buffers
/// are slow there, since each panel writes them again, so they are narrow enough for 48 KB.
MapSchedule scheduleWithoutRoles(const MapProblem &problem, int slice) {
  constexpr int kWidestPanelWithoutRoles = 32;
  return {std::min(widestPanel(problem), kWidestPanelWithoutRoles), slice, /*panelSlots=*/1,
          /*keySlots=*/1};
}

/// Whether a Vulkan device might cut the kernel short. In f32, a product is a loop along one of its
/// axes. lavapipe, which multiplies only f32, ends a kernel's loops after 65,535 iterations in all,
/// and its blocks take two heads.
bool loopsTooLong(const MapProblem &problem, const MapSchedule &schedule, const Target &target) {
  constexpr int kMostIterationsOfHead = 30000;
  if (!target.vulkan || target.multiplies(BFloat16Type::get(problem.func.getContext())))
    return false;
  int64_t panels = llvm::divideCeilSigned(problem.rows, schedule.panel), iterations = 0;
  int64_t longestAxis = std::max(schedule.paddedKeys(problem), problem.chunk);
  for (Operation &op : problem.loop.getBody()->without_terminator()) {
    Value value = op.getResult(0);
    if (!isa<chunk::PairOp, chunk::ComposeOp>(op) && !problem.isProduct(value))
      continue;
    if (problem.sumsRows(value))
      iterations += panels * schedule.panel;
    else
      iterations += (problem.shapeOf(value) == MapShape::ByRow ? panels : 1) * longestAxis;
  }
  return iterations > kMostIterationsOfHead;
}

/// The schedules to try, best first. Two slots of panels let a load overlap the products, which
/// matters most. Next, wide panels share the fixed costs of a step. The last has one slot, which is
/// all that 512 keys leave room for.
SmallVector<MapSchedule> listSchedules(const MapProblem &problem, int slice, const Target &target) {
  SmallVector<MapSchedule> schedules;
  for (int panel = widestPanel(problem); panel >= kNarrowestPanel; panel /= 2)
    for (int keySlots = kMostKeySlots; keySlots >= 1; --keySlots)
      for (int panelSlots = kMostPanelSlots; panelSlots >= 2; --panelSlots)
        schedules.push_back({panel, slice, panelSlots, keySlots, target.has(kTma)});
  schedules.push_back({kNarrowestPanel, slice, /*panelSlots=*/1, /*keySlots=*/1, target.has(kTma)});
  return schedules;
}

SmallVector<std::string> describe(const MapProblem &problem, const MapSchedule &schedule,
                                  const Target &target) {
  StringRef instruction = problem.isCareful
                              ? "multiply-adds, in which 0 · NaN is 0"
                              : target.instructionFor(problem.operand, problem.allowsTf32)->name;
  if (!problem.hasRoles)
    return {llvm::formatv("4 warps take a chunk of {0} tokens and {1} keys, in panels of {2} rows",
                          problem.chunk, schedule.slice, schedule.panel),
            llvm::formatv("they multiply {0} by {1}", problem.operand, instruction)};
  return {
      llvm::formatv("each SM takes chunks of {0} tokens in turn, and multiplies {1} by {2}",
                    problem.chunk, problem.operand, instruction),
      llvm::formatv(problem.dividesKeys()
                        ? "4 warps take {0} keys across blocks of 16 tokens, and 4 within them"
                        : "4 warps take the pairs of tokens, 4 take {0} keys, and 2 take the gates",
                    schedule.slice),
      llvm::formatv("one load warp fills {0} slots of {1} rows by {2}", schedule.panelSlots,
                    schedule.panel,
                    schedule.usesTma ? "TMA, where tensors are aligned" : "cp.async")};
}

} // namespace

MapSchedule MapSchedule::of(plan::MapAttr x) {
  return {x.getPanel(), x.getSlice(), x.getPanelSlots(), x.getKeySlots(), x.getTma()};
}

plan::MapAttr MapSchedule::toAttribute(MLIRContext *context) const {
  return plan::MapAttr::get(context, panel, slice, panelSlots, keySlots, usesTma);
}

BufferType MapSchedule::bufferOf(Value value, Type element, const MapProblem &problem) const {
  auto matrix = [&](Axis rowAxis, int rows, Axis columnAxis, int columns) {
    return matrixBuffer(problem, element, rowAxis, rows, columnAxis, columns);
  };
  switch (problem.shapeOf(value)) {
  case MapShape::State:
    return matrix(problem.row, panel, problem.key, heldKeys(problem));
  case MapShape::ByKey:
    if (problem.dividesKeys())
      return matrix(kTime, kBlockTokens, problem.key, kBlocksInChunk * slice);
    return matrix(kTime, problem.chunk, problem.key, paddedKeys(problem));
  case MapShape::ByAngle: {
    // It has whole tiles of a piece's angles.
    Axis angles = problem.axes.of(value).features().list().front();
    auto padded = llvm::alignTo(problem.axes.size(angles), std::max(piece() / 2, kNarrowestPanel));
    return matrix(kTime, problem.chunk, angles, static_cast<int>(padded));
  }
  case MapShape::ByRow:
    return matrix(kTime, problem.chunk, problem.row, panel);
  default:
    return matrix(kTime, problem.chunk, kSource, problem.chunk);
  }
}

BufferType MapSchedule::bandBuffer(const MapProblem &problem) {
  return matrixBuffer(problem, problem.operand, kSource, kBlockTokens, kTime, problem.chunk);
}

BufferType MapSchedule::adjointBuffer(const MapProblem &problem) {
  return matrixBuffer(problem, problem.operand, problem.key, kDividedSlice, kTime, problem.chunk);
}

BufferType MapSchedule::totalsBuffer(const MapProblem &problem) {
  return matrixBuffer(problem, Float32Type::get(problem.func.getContext()), problem.key,
                      kDividedSlice, kTime, kBlocksInChunk * kLanesInRow);
}

int MapSchedule::slotsOf(MapPeriod period, const MapProblem &problem, const MapSteps &steps) const {
  if (period == MapPeriod::Panel)
    return panelSlots;
  // A second slot is worth more to the inputs that change with every head.
  bool yieldsToHeads = period == MapPeriod::Strip && llvm::any_of(steps.inputs, [&](Value x) {
                         return problem.periodOf(x) == MapPeriod::Head;
                       });
  return yieldsToHeads ? 1 : keySlots;
}

int MapSchedule::slotsOfOperand(Value value, const MapProblem &problem) {
  MapShape shape = problem.shapeOf(value);
  bool isMadeAhead = shape == MapShape::ByKey && problem.roleOfKeyOperands == MapRole::Pairs;
  return shape == MapShape::ByRow || isMadeAhead ? kHandOverSlots : 1;
}

BufferType MapSchedule::stagingOf(OutputOp output, const MapProblem &problem) const {
  BoundTensor tensor(output);
  AxisSet has = problem.axes.of(tensor.dims);
  // In f32, the four lanes that share a row of a fragment already fill a sector of 32 bytes. Merged
  // roles have no shared memory to spare.
  if (!has.has(kTime) || !(has.has(problem.key) || has.has(problem.row)) ||
      bytesOf(tensor.binding.getDtype()) != 2 || !problem.hasRoles)
    return {};
  Type element = tensor.binding.getDtype();
  if (has.has(problem.row))
    return matrixBuffer(problem, element, kTime, problem.chunk, problem.row, panel);
  return matrixBuffer(problem, element, kTime, problem.dividesKeys() ? kBlockTokens : problem.chunk,
                      problem.key, piece());
}

int MapSchedule::sharedBytes(const MapProblem &problem, const MapSteps &steps) const {
  // A ring has two mbarriers for each slot.
  constexpr int kBytesForSlot = 2 * tile::kMbarrierBytes;
  // Four warps' partial sums of up to 64 columns, in rows that are padded by 8.
  constexpr int kBytesForSumAcrossWarps = kWarpsInWarpgroup * (64 + 8) * kF32Bytes;
  // One for the bands across blocks, one for those within them, and one for the adjoints.
  constexpr int kRingsOfDecayAdjoint = 3;
  // Buffers are placed from the largest alignment down, which wastes nothing.
  int bytes = kGateSlots * kBytesForSlot + steps.sumsAcrossWarps * kBytesForSumAcrossWarps;
  for (Value input : steps.inputs) {
    int slots = slotsOf(problem.periodOf(input), problem, steps);
    bytes += slots * (bufferOf(input, problem.elementOf(input), problem).bytes() + kBytesForSlot);
  }
  if (problem.dividesKeys())
    bytes += problem.decayedMatrices() * kBandsOfMatrix * bandBuffer(problem).bytes() +
             problem.decayedTiles() * adjointBuffer(problem).bytes() +
             totalsBuffer(problem).bytes() + kRingsOfDecayAdjoint * kBytesForSlot;
  for (auto [value, operand] : steps.operands) {
    int slots = operand.isShared ? slotsOfOperand(value, problem) : 1;
    bytes += slots * (bufferOf(value, problem.operand, problem).bytes() + kBytesForSlot);
  }
  int vectorBytes = problem.chunk * kF32Bytes;
  bytes += static_cast<int>(steps.decays.size()) * kVectorsOfDecay * kGateSlots * vectorBytes;
  for (Value invariant : steps.invariants)
    bytes += entriesOfInvariant(invariant, problem) * kGateSlots * kF32Bytes;
  for (Value vector : steps.vectors)
    bytes += problem.roleOfVector(vector) == MapRole::Gates
                 ? kGateSlots * vectorBytes
                 : kHandOverSlots * (vectorBytes + kBytesForSlot);
  DenseSet<Type> staging;
  for (auto output : problem.func.getOps<OutputOp>())
    if (BufferType type = stagingOf(output, problem); type && staging.insert(type).second)
      bytes += type.bytes();
  return bytes;
}

void makeCareful(FuncOp func) {
  Builder b(func);
  func->setAttr(plan::kPrecisionAttribute,
                plan::PrecisionAttr::get(b.getContext(), b.getF32Type(), /*twoParts=*/false,
                                         /*tf32=*/false, /*careful=*/true));
}

std::variant<MapChoice, Obstacle> chooseMapSchedule(FuncOp func, const Target &target) {
  Location location = findRecurrence(func)->getLoc();
  if (!plan::precisionOf(func) || !target.multiplies(plan::precisionOf(func).getOperand()))
    return Obstacle{location, "this map has no precision that the target multiplies"};
  MapProblem problem(func, target);
  MapSteps steps(problem);
  if (steps.obstacle)
    return *steps.obstacle;
  int slice = chooseSlice(problem, steps);
  if (slice == 0)
    return Obstacle{location, "a map over chunks has too many results along its keys"};
  if (!problem.hasRoles) {
    MapSchedule schedule = scheduleWithoutRoles(problem, slice);
    if (loopsTooLong(problem, schedule, target))
      return Obstacle{location, "a map over chunks would run too long for one Vulkan workgroup"};
    return MapChoice{schedule, spills(problem, steps, target)};
  }

  int bytes = 0;
  for (const MapSchedule &schedule : listSchedules(problem, slice, target)) {
    bytes = schedule.sharedBytes(problem, steps);
    // A map that waits for every load is ranked with those that spill.
    if (bytes <= target.sharedBytes)
      return MapChoice{schedule, spills(problem, steps, target) || schedule.panelSlots == 1};
  }
  return Obstacle{location,
                  llvm::formatv("a map over chunks needs {0} bytes of shared memory, and a block "
                                "has {1}",
                                bytes, target.sharedBytes)};
}

std::optional<Obstacle> addMapVariant(plan::StageOp stage, const Target &target) {
  FuncOp func = stage.getFunction();
  std::variant<MapChoice, Obstacle> choice = chooseMapSchedule(func, target);
  if (const auto *obstacle = std::get_if<Obstacle>(&choice))
    return *obstacle;
  const MapSchedule &schedule = std::get<MapChoice>(choice).schedule;
  addVariant(stage, func,
             {.schedule = schedule.toAttribute(func.getContext()),
              .notes = describe(MapProblem(func, target), schedule, target)});
  return std::nullopt;
}

} // namespace recurc::schedule
