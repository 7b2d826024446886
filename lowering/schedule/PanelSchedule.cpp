#include "lowering/schedule/PanelSchedule.h"

#include "lowering/analysis/StateAnalysis.h"
#include "lowering/schedule/Variants.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Types.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

/// The registers in which each thread holds the next token's inputs while it takes this one.
constexpr int64_t kInputRegisters = 64;
/// The offsets within a block's scratch memory are 32-bit.
constexpr int64_t kMostScratchBytes = INT32_MAX;

} // namespace

bool multipliesMatrices(Operation *op, AxisAnalysis &axes) {
  auto sum = dyn_cast_if_present<ContractOp>(op);
  if (!sum)
    return false;
  AxisSet left = axes.of(sum.getLhs()).features(), right = axes.of(sum.getRhs()).features();
  return left.size() == 2 && right.size() == 2 && (left & right) == axes.summedBy(op) &&
         llvm::all_of((left | right).list(),
                      [&](Axis x) { return axes.size(x) > kRowsPerWarp / 2; });
}

bool hasProducts(FuncOp func, const Target &target) {
  auto scan = dyn_cast<ScanOp>(findRecurrence(func));
  // Vulkan's cooperative matrices take no right operand from registers.
  if (!scan || target.vulkan || func.stripHeads() > 1)
    return false;
  AxisAnalysis axes(func);
  return llvm::any_of(*scan.getBody(),
                      [&](Operation &op) { return multipliesMatrices(&op, axes); });
}

/// A serial kernel has one layout, so it moves a state's entries to another axis by a sum over a
/// mask. For a long vector that costs as much as a product with a weight, and a barrier more.
bool suitsPanels(FuncOp func, const Target &target) {
  auto scan = cast<ScanOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  StateAnalysis ofStates(scan, allStates(scan));
  auto isMatrix = [&](Value state) { return axes.isMatrix(state); };
  auto movesLongVector = [&](GatherOp gather) {
    return ofStates.reaches(gather.getInput()) &&
           axes.size(axes.axis(gather.getAlong())) > kWarpSize;
  };
  return hasProducts(func, target) ||
         (func.stripHeads() == 1 && llvm::none_of(scan.getStates(), isMatrix) &&
          llvm::any_of(scan.getOps<GatherOp>(), movesLongVector));
}

PanelSchedule::PanelSchedule(FuncOp func, int sharedBytes, const Target &target)
    : axes(func), scan(cast<ScanOp>(findRecurrence(func))),
      threads(std::min<int>(kPanelThreads, llvm::bit_floor<unsigned>(target.mostThreads))) {
  if (plan::PrecisionAttr precision = plan::precisionOf(func); precision && !target.vulkan) {
    operand = precision.getOperand();
    allowsTf32 = precision.getTf32();
  }
  Type f32 = Float32Type::get(func.getContext());
  chooseCarried(func);
  findHomes();
  for (Value result : scan.getOutputs())
    if (AxisSet has = axes.of(cast<OutputOp>(*result.user_begin()).getDims()); !has.has(kTime))
      stored[result] = storageFor(byLength(has), f32);
  // Whether a value is stored depends on whether its users are, so they come first.
  SmallVector<Value> values;
  func.getBody()->walk([&](Operation *op) {
    if (op->getNumResults() == 1 && op != scan)
      values.push_back(op->getResult(0));
  });
  for (Value value : llvm::reverse(values)) {
    if (needsStorage(value))
      stored[value] = storageFor(byLength(axes.of(value)), elementOf(value));
    else if (homeOf(value) && hasForeignUse(value))
      repeated.insert(value);
  }
  for (auto [state, final] : llvm::zip(scan.getStates(), scan.getFinalStates())) {
    if (state != carried.state || hasForeignUse(state))
      stored[state] = storageFor(byLength(axes.of(state)), f32);
    if (state == carried.state && !final.use_empty())
      stored[final] = storageFor(byLength(axes.of(state)), f32);
  }
  place(func, sharedBytes, target);
}

int PanelSchedule::padded(Axis axis) const {
  int64_t size = axes.size(axis);
  return static_cast<int>(size > kLongestPanel ? llvm::alignTo(size, kLongestPanel)
                                               : llvm::PowerOf2Ceil(size));
}

int64_t PanelSchedule::elementsOf(AxisSet has) const {
  uint64_t product = 1;
  for (Axis axis : has.features().list())
    product = llvm::SaturatingMultiply<uint64_t>(product, padded(axis));
  return static_cast<int64_t>(std::min<uint64_t>(product, kMostScratchBytes));
}

bool PanelSchedule::isProduct(Value value) const {
  return operand && multipliesMatrices(value.getDefiningOp(), axes);
}

SmallVector<Axis> PanelSchedule::byLength(AxisSet has) const {
  SmallVector<Axis> order = has.features().list();
  std::ranges::sort(order, {}, [&](Axis axis) { return std::pair(padded(axis), axis); });
  return order;
}

//===--- What is stored ---===//

SmallVector<Value> PanelSchedule::treeOf(Value value, Home home) const {
  llvm::SetVector<Value> tree;
  tree.insert(value);
  for (size_t i = 0; i < tree.size(); ++i)
    if (Operation *op = tree[i].getDefiningOp();
        op != nullptr && op != scan &&
        (i == 0 || !stored.contains(tree[i]) || isHeld(tree[i], home)))
      tree.insert_range(op->getOperands());
  return SmallVector<Value>(tree.getArrayRef());
}

SmallVector<Value> PanelSchedule::sourcesOf(Value value, Home home) const {
  SmallVector<Value> tree = treeOf(value, home);
  // A gather reads other threads' entries, so it loads even a value that is held.
  auto isGathered = [&](Value x) {
    return llvm::any_of(x.getUsers(), [&](Operation *user) {
      return isa<GatherOp>(user) && llvm::is_contained(tree, user->getResult(0));
    });
  };
  return llvm::filter_to_vector(tree, [&](Value x) {
    return x.getDefiningOp<InputOp>() ||
           (x != value && stored.contains(x) && (!isHeld(x, home) || isGathered(x)));
  });
}

bool PanelSchedule::takesProduct(Value value) const {
  return llvm::any_of(treeOf(value, std::nullopt),
                      [&](Value x) { return isProduct(x) && (x == value || !stored.contains(x)); });
}

/// Whether the product goes only into one stored value with the same axes, by elementwise ops. That
/// value is then computed in the layout of the tensor cores, and the product needs no storage.
bool PanelSchedule::joinsItsUser(Value product) const {
  for (Value value = product; value.hasOneUse();) {
    Operation *user = *value.user_begin();
    if (!isElementwise(user) || axes.of(user->getResult(0)) != axes.of(product) ||
        homeOf(user->getResult(0)) || heldOperandOf(product))
      return false;
    value = user->getResult(0);
    if (stored.contains(value))
      return true;
  }
  return false;
}

bool PanelSchedule::needsStorage(Value value) {
  Operation *op = value.getDefiningOp();
  if (homeOf(value) && !hasForeignUse(value))
    return false;
  if (isProduct(value))
    return !joinsItsUser(value);
  if (llvm::any_of(value.getUsers(), [&](Operation *user) {
        return isa<GatherOp>(user) && user->getOperand(0) == value;
      }))
    return true;
  if (isa<InputOp>(op))
    return false;
  if (isa<ContractOp, ReduceOp, PartnerOp>(op) || llvm::is_contained(scan.getNextStates(), value) ||
      (bound.contains(value) && value.getType().isF32()))
    return true;
  // What has neither a token nor a head is a constant, an index or a mask.
  if (!value.getType().isF32() || axes.of(value).features() == axes.of(value) ||
      elementsOf(axes.of(value)) > kMostSmallElements)
    return false;
  auto repeatsIt = [&](Operation *user) {
    AxisSet touched = axes.touchedBy(user);
    bool isBroadcast = !isa<YieldOp>(user) && touched.features().size() > 1 &&
                       !touched.features().within(axes.of(value));
    return isBroadcast || user->getBlock() != op->getBlock();
  };
  // One op on a scalar is cheaper than a barrier.
  bool isCheap = axes.of(value).features().empty() &&
                 isa<arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::NegFOp>(op);
  return !isCheap && (!value.hasOneUse() || llvm::any_of(value.getUsers(), repeatsIt));
}

/// What only the tensor cores load is stored as they take it.
Type PanelSchedule::elementOf(Value value) const {
  auto isMultiplied = [&](Operation *user) {
    return isa<ContractOp>(user) && isProduct(user->getResult(0));
  };
  bool isOperand = homeOf(value) && llvm::all_of(value.getUsers(), isMultiplied);
  return isOperand ? operand : Float32Type::get(value.getContext());
}

//===--- Where it lies ---===//

/// Rows are padded by one vector, so that a warp can read a column without bank conflicts.
Storage PanelSchedule::storageFor(ArrayRef<Axis> order, Type element) const {
  Storage storage{SmallVector<Axis>(order), element};
  AxisSet has;
  for (Axis axis : order)
    has = has | AxisSet{axis};
  int vector = kWidestAccessBytes / bytesOf(element);
  int columns = storage.order.empty() ? 1 : padded(storage.order.back());
  storage.pitch = static_cast<int>(llvm::alignTo(columns, vector));
  if (storage.order.size() > 1)
    storage.pitch += vector;
  storage.bytes = elementsOf(has) / columns * storage.pitch * bytesOf(element);
  return storage;
}

/// Small values get the shared memory first, since a step waits for each of their few loads. Then
/// come copies of the weights and of the token's inputs, which are otherwise read from the caller's
/// tensors wherever they are used. The next value of a large state is last, since it usually
/// overwrites the state and leaves its own storage unused. So is the carried state's final value.
void PanelSchedule::place(FuncOp func, int sharedBytes, const Target &target) {
  auto values = llvm::to_vector(llvm::make_first_range(stored));
  std::ranges::sort(values, {}, [&](Value x) {
    // Of equal sizes, the states come first.
    return std::tuple(stored[x].bytes, !isa<BlockArgument>(x), stored.find(x) - stored.begin());
  });
  int64_t free = sharedBytes;
  auto takeShared = [&](Storage &storage) {
    storage.isShared = storage.bytes <= free;
    free -= storage.isShared ? storage.bytes : 0;
    return storage.isShared;
  };
  auto placeValue = [&](Value value) {
    // Vulkan takes a sequence in several dispatches, between which shared memory is lost.
    bool outlivesSlab =
        target.vulkan && (isa<BlockArgument>(value) || value.getDefiningOp() == scan);
    if (outlivesSlab || !takeShared(stored[value]))
      stored[value].offset = std::exchange(scratchBytes, scratchBytes + stored[value].bytes);
  };
  auto isLast = [&](Value x) {
    return elementsOf(axes.of(x)) > kMostSmallElements && !isa<BlockArgument>(x) &&
           (llvm::is_contained(scan.getNextStates(), x) ||
            llvm::is_contained(scan.getFinalStates(), x));
  };
  llvm::for_each(llvm::make_filter_range(values, std::not_fn(isLast)), placeValue);
  copyInputs(func, takeShared);
  llvm::for_each(llvm::make_filter_range(values, isLast), placeValue);

  plan::Work work = plan::Work::of(func);
  for (Value state : scan.getStates().take_front(work.replayed)) {
    Storage &past = history.emplace_back(stored[state]);
    past.isShared = false;
    past.offset = std::exchange(historyStride, historyStride + past.bytes);
  }
  historyStart = std::exchange(scratchBytes, scratchBytes + historyStride * work.span);
}

/// Lanes lie along a weight's contiguous axis, and a sum along them needs no barrier. So a large
/// matrix that is only summed along its shorter axis, as in a backward pass, is copied transposed.
SmallVector<Axis> PanelSchedule::orderOfWeight(Value weight) const {
  SmallVector<Axis> order = byLength(axes.of(weight));
  auto sumsFirstAxis = [&](Operation *user) { return axes.summedBy(user).has(order.front()); };
  if (order.size() == 2 && padded(order.front()) >= kWarpSize &&
      elementsOf(axes.of(weight)) > kMostSmallElements &&
      llvm::all_of(weight.getUsers(), sumsFirstAxis))
    std::swap(order[0], order[1]);
  return order;
}

void PanelSchedule::copyInputs(FuncOp func, function_ref<bool(Storage &)> takeShared) {
  auto isInLoop = [&](Operation *user) { return scan->isProperAncestor(user); };
  auto inputs = llvm::filter_to_vector(func.getOps<InputOp>(), [&](InputOp input) {
    return llvm::any_of(input->getUsers(), isInLoop);
  });
  for (InputOp input : inputs) {
    AxisSet has = axes.of(input);
    if (has.has(kTime) || stored.contains(input) || func->hasAttr(plan::kDecodeAttribute))
      continue;
    if (Storage storage = storageFor(orderOfWeight(input), input.getBindingAttr().getDtype());
        takeShared(storage))
      stored[input] = storage;
  }
  int64_t free = kInputRegisters;
  for (InputOp input : inputs) {
    AxisSet has = axes.of(input);
    // An input that is gathered from has its storage already.
    bool isPlaced = stored.contains(input);
    Storage storage =
        isPlaced ? stored[input] : storageFor(byLength(has), input.getBindingAttr().getDtype());
    // A thread loads whole vectors.
    int64_t registers = llvm::divideCeilSigned(elementsOf(has) * bytesOf(storage.element),
                                               int64_t{threads} * kWidestAccessBytes) *
                        (kWidestAccessBytes / kF32Bytes);
    if (has.has(kTime) && has.features().size() <= 2 && elementsOf(has) <= kMostSmallElements &&
        registers <= free && (isPlaced || takeShared(storage))) {
      stored[input] = storage;
      loadedAhead.push_back(input);
      free -= registers;
    }
  }
}

std::optional<Obstacle> addPanelVariant(plan::StageOp stage, const Target &target) {
  FuncOp func = stage.getFunction();
  rewriteForPanels(func, target);
  int sharedBytes = target.sharedBytes - kPanelScratchWords * kPanelThreads * kF32Bytes;
  PanelSchedule schedule(func, std::max(sharedBytes, 0), target);
  if (func.stripHeads() > 1 || plan::Work::of(func).rows || sharedBytes < 0)
    return Obstacle{schedule.scan.getLoc(),
                    llvm::formatv("one head's values need more than the {0} bytes of shared memory "
                                  "that a block has; use smaller feature sizes, or the CPU",
                                  target.sharedBytes)};
  if (schedule.scratchBytes >= kMostScratchBytes)
    return Obstacle{schedule.scan.getLoc(),
                    "one head's values need more than 2 GB; use smaller feature sizes"};
  VariantFields fields{.schedule = plan::PanelsAttr::get(func.getContext(), sharedBytes),
                       .notes = {"one token at a time, with each value in memory"}};
  if (schedule.operand)
    fields.notes.push_back(
        llvm::formatv("matrices are multiplied in {0} by mma.sync", schedule.operand));
  if (schedule.carried.state)
    fields.notes.emplace_back("the large state stays in registers");
  if (schedule.scratchBytes != 0)
    fields.notes.push_back(llvm::formatv("each block keeps {0} KiB in device memory",
                                         llvm::divideCeil(schedule.scratchBytes, 1024)));
  addVariant(stage, func, fields);
  return std::nullopt;
}

} // namespace recurc::schedule
