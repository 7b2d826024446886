#include "lowering/schedule/PanelSchedule.h"

#include "lowering/rec/Rewrites.h"
#include "lowering/schedule/Variants.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Types.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

/// A value with several users is stored if it has at most this many elements. A larger one costs
/// less to compute again than to pass through memory.
constexpr int64_t kMostSharedElements = 4096;
/// The offsets within a block's scratch memory are 32-bit.
constexpr int64_t kMostScratchBytes = INT32_MAX;

/// Whether the op is Σ_s x[a, s] y[b, s], where all three axes fill a tensor core's tile.
bool multipliesMatrices(Operation *op, AxisAnalysis &axes) {
  auto sum = dyn_cast_if_present<ContractOp>(op);
  if (!sum)
    return false;
  AxisSet left = axes.of(sum.getLhs()).features(), right = axes.of(sum.getRhs()).features();
  return left.size() == 2 && right.size() == 2 && (left & right) == axes.summedBy(op) &&
         llvm::all_of((left | right).list(),
                      [&](Axis x) { return axes.size(x) > kRowsPerWarp / 2; });
}

} // namespace

bool hasProducts(FuncOp func, const Target &target) {
  auto scan = dyn_cast<ScanOp>(findRecurrence(func));
  // Vulkan's cooperative matrices take no right operand from registers.
  if (!scan || target.vulkan || func.stripHeads() > 1)
    return false;
  AxisAnalysis axes(func);
  return llvm::any_of(*scan.getBody(),
                      [&](Operation &op) { return multipliesMatrices(&op, axes); });
}

PanelSchedule::PanelSchedule(FuncOp func, int sharedBytes, const Target &target)
    : axes(func), scan(cast<ScanOp>(findRecurrence(func))),
      threads(std::min<int>(kPanelThreads, llvm::bit_floor<unsigned>(target.mostThreads))) {
  if (plan::PrecisionAttr precision = plan::precisionOf(func); precision && !target.vulkan) {
    operand = precision.getOperand();
    allowsTf32 = precision.getTf32();
  }
  Type f32 = Float32Type::get(func.getContext());
  for (Value state : scan.getStates())
    stored[state] = storageFor(axes.of(state), f32);
  for (Value result : scan.getOutputs())
    if (AxisSet has = axes.of(cast<OutputOp>(*result.user_begin()).getDims()); !has.has(kTime))
      stored[result] = storageFor(has, f32);
  // Whether a product is stored depends on whether its users are, so they come first.
  SmallVector<Value> values;
  func.getBody()->walk([&](Operation *op) {
    if (op->getNumResults() == 1 && op != scan)
      values.push_back(op->getResult(0));
  });
  for (Value value : llvm::reverse(values))
    if (needsStorage(value))
      stored[value] = storageFor(axes.of(value), f32);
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

SmallVector<Value> PanelSchedule::treeOf(Value value) const {
  llvm::SetVector<Value> tree;
  tree.insert(value);
  for (size_t i = 0; i < tree.size(); ++i)
    if (Operation *op = tree[i].getDefiningOp();
        op != nullptr && op != scan && (i == 0 || !stored.contains(tree[i])))
      tree.insert_range(op->getOperands());
  return SmallVector<Value>(tree.getArrayRef());
}

SmallVector<Value> PanelSchedule::sourcesOf(Value value) const {
  return llvm::filter_to_vector(treeOf(value), [&](Value x) {
    return x.getDefiningOp<InputOp>() || (x != value && stored.contains(x));
  });
}

bool PanelSchedule::takesProduct(Value value) const {
  return llvm::any_of(treeOf(value),
                      [&](Value x) { return isProduct(x) && (x == value || !stored.contains(x)); });
}

/// Whether the product goes only into one stored value with the same axes, by elementwise ops. That
/// value is then computed in the layout of the tensor cores, and the product needs no storage.
bool PanelSchedule::joinsItsUser(Value product) const {
  for (Value value = product; value.hasOneUse();) {
    Operation *user = *value.user_begin();
    if (!isElementwise(user) || axes.of(user->getResult(0)) != axes.of(product))
      return false;
    value = user->getResult(0);
    if (stored.contains(value))
      return true;
  }
  return false;
}

bool PanelSchedule::needsStorage(Value value) {
  Operation *op = value.getDefiningOp();
  if (isProduct(value))
    return !joinsItsUser(value);
  if (llvm::any_of(value.getUsers(), [&](Operation *user) {
        return isa<GatherOp>(user) && user->getOperand(0) == value;
      }))
    return true;
  if (isa<InputOp>(op))
    return false;
  if (isa<ContractOp, ReduceOp, PartnerOp>(op) || llvm::is_contained(scan.getNextStates(), value))
    return true;
  // What has neither a token nor a head is a constant, an index or a mask.
  if (!value.getType().isF32() || axes.of(value).features() == axes.of(value) ||
      elementsOf(axes.of(value)) > kMostSharedElements)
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

/// The longest axis is the contiguous one. Rows are padded by one vector, so that a warp can read a
/// column without bank conflicts.
Storage PanelSchedule::storageFor(AxisSet has, Type element) const {
  Storage storage{has.features().list(), element};
  std::ranges::sort(storage.order, {}, [&](Axis axis) { return std::pair(padded(axis), axis); });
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
/// tensors wherever they are used.
void PanelSchedule::place(FuncOp func, int sharedBytes, const Target &target) {
  auto values = llvm::to_vector(llvm::make_first_range(stored));
  // A next state may never use its own storage, so the states come before all others of their size.
  std::ranges::sort(values, {}, [&](Value x) {
    return std::pair(stored[x].bytes, stored.find(x) - stored.begin());
  });
  int64_t free = sharedBytes;
  auto takeShared = [&](Storage &storage) {
    storage.isShared = storage.bytes <= free;
    free -= storage.isShared ? storage.bytes : 0;
    return storage.isShared;
  };
  for (Value value : values) {
    // Vulkan takes a sequence in several dispatches, between which shared memory is lost.
    bool outlivesSlab =
        target.vulkan && (isa<BlockArgument>(value) || value.getDefiningOp() == scan);
    if (outlivesSlab || !takeShared(stored[value]))
      stored[value].offset = std::exchange(scratchBytes, scratchBytes + stored[value].bytes);
  }
  auto inputs = llvm::to_vector(func.getOps<InputOp>());
  auto isInLoop = [&](Operation *user) { return scan->isProperAncestor(user); };
  for (bool hasTokens : {false, true}) {
    for (InputOp input : inputs) {
      AxisSet has = axes.of(input);
      bool isCopied = hasTokens
                          ? elementsOf(has) <= kMostSharedElements
                          : has.features().size() > 1 && !func->hasAttr(plan::kDecodeAttribute);
      if (has.has(kTime) != hasTokens || !isCopied || stored.contains(input) ||
          llvm::none_of(input->getUsers(), isInLoop))
        continue;
      if (Storage storage = storageFor(has, input.getBindingAttr().getDtype()); takeShared(storage))
        stored[input] = storage;
    }
  }

  plan::Work work = plan::Work::of(func);
  for (Value state : scan.getStates().take_front(work.replayed)) {
    Storage &past = history.emplace_back(stored[state]);
    past.isShared = false;
    past.offset = std::exchange(historyStride, historyStride + past.bytes);
  }
  historyStart = std::exchange(scratchBytes, scratchBytes + historyStride * work.span);
}

std::optional<Obstacle> addPanelVariant(plan::StageOp stage, const Target &target) {
  FuncOp func = stage.getFunction();
  // This cannot fail, since no output changes.
  std::ignore = expandToSums(func, /*keepsGathers=*/true);
  // A state that takes another's value does so through a stored copy, as if it were computed.
  auto scan = cast<ScanOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  Algebra b(&scan.getBody()->back(), axes);
  for (auto [state, next] : llvm::zip(scan.getStates(), scan.getBody()->back().getOpOperands()))
    if (isa<BlockArgument>(next.get()) && next.get() != state)
      next.set(b.mul(next.get(), b.number(1)));
  int sharedBytes = target.sharedBytes - kPanelScratchWords * kPanelThreads * kF32Bytes;
  PanelSchedule schedule(func, std::max(sharedBytes, 0), target);
  if (func.stripHeads() > 1 || sharedBytes < 0)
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
  if (schedule.scratchBytes != 0)
    fields.notes.push_back(llvm::formatv("each block keeps {0} KiB in device memory",
                                         llvm::divideCeil(schedule.scratchBytes, 1024)));
  addVariant(stage, func, fields);
  return std::nullopt;
}

} // namespace recurc::schedule
