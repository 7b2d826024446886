// support/Magnitudes.h says why a backward pass in f16 is attempted, judged and perhaps repeated.
#include "dialect/chunk/ChunkOps.h"
#include "dialect/contract/Interface.h"
#include "dialect/rec/Extension.h"
#include "lowering/backward/Passes.h"
#include "lowering/plan/Stages.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Magnitudes.h"
#include "lowering/support/Types.h"
#include "lowering/target/Target.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;
using recurc::plan::BufferOp;
using recurc::plan::StageOp;

namespace recurc {

#define GEN_PASS_DEF_PLANKEEPF16PRECISION
#include "lowering/backward/Passes.h.inc"

namespace {

void forEachTensor(Operation *within, function_ref<void(Operation *, const BoundTensor &)> visit) {
  within->walk([&](Operation *op) {
    if (isa<InputOp, OutputOp>(op))
      visit(op, BoundTensor(op));
  });
}

/// Whether some of the caller's tensors with tokens are f16, and none is bf16.
bool hasF16Tensors(plan::FormOp form) {
  bool hasF16 = false, hasBf16 = false;
  forEachTensor(form, [&](Operation *, const BoundTensor &tensor) {
    if (plan::isBufferName(tensor.name) || !tensor.dim(kTimeAxis))
      return;
    hasF16 |= tensor.binding.getDtype().isF16();
    hasBf16 |= tensor.binding.getDtype().isBF16();
  });
  return hasF16 && !hasBf16;
}

bool holdsBf16(Value buffer) { return buffer.getDefiningOp<BufferOp>().getElementType().isBF16(); }

bool isTotal(StageOp stage) { return isa<TotalOp>(findRecurrence(stage.getFunction())); }

/// Whether the stage runs only for sequences that have a NaN; see Restart.h. Such a sequence is
/// always repeated, so the stage's repeat needs no other condition.
bool followsNan(StageOp stage) { return stage.getFunction()->hasAttr(plan::kRepeatedAttribute); }

/// Whether a later stage reads what this one writes.
bool feedsLaterStage(StageOp stage) {
  return llvm::any_of(stage.getWrites(), [](Value buffer) { return !buffer.hasOneUse(); });
}

/// Gives each bf16 buffer of these stages another type.
void replaceBf16(ArrayRef<StageOp> stages, Type type) {
  for (StageOp stage : stages) {
    for (Value buffer : llvm::make_filter_range(stage->getOperands(), holdsBf16))
      buffer.getDefiningOp<BufferOp>().setElementType(type);
    forEachTensor(stage, [&](Operation *op, const BoundTensor &tensor) {
      BindingAttr old = tensor.binding;
      if (!plan::isBufferName(tensor.name) || !old.getDtype().isBF16())
        return;
      int growth = bytesOf(type) / bytesOf(old.getDtype());
      op->setAttr("binding",
                  BindingAttr::get(op->getContext(), type, old.getUnitAxis(),
                                   std::min(old.getAlignment() * growth, kWidestAccessBytes),
                                   old.getMappable()));
    });
  }
}

/// Whether the op may give a finite result for an operand that is not finite, as tanh(∞) is 1.
bool mayHideOverflow(OpOperand &use) {
  Operation *op = use.getOwner();
  if (isa<arith::DivFOp>(op))
    return use.getOperandNumber() == 1;
  return isa<math::MathDialect>(op->getDialect()) ||
         isa<arith::CmpFOp, arith::MaximumFOp, arith::MinimumFOp, ReduceOp>(op);
}

/// Whether two outputs store the same values for each token, in the same way.
bool holdsSameTiles(OutputOp x, OutputOp y) {
  BindingAttr first = x.getBindingAttr(), second = y.getBindingAttr();
  return BoundTensor(x).dim(kTimeAxis) && x.getDims() == y.getDims() &&
         yieldedFor(x) == yieldedFor(y) && first.getDtype() == second.getDtype() &&
         first.getUnitAxis() == second.getUnitAxis();
}

void removeFrom(MutableOperandRange buffers, Value buffer) {
  OperandRange values = buffers;
  if (auto found = llvm::find(values, buffer); found != values.end())
    buffers.erase(found - values.begin());
}

/// Rewrites one chunked form.
class Attempt {
public:
  explicit Attempt(plan::FormOp form)
      : form(form), b(form.getContext()),
        nextBuffer(nextBufferNumber(form->getParentOfType<ModuleOp>())) {
    for (auto stage : form.getOps<StageOp>()) {
      bool readsRounded = llvm::any_of(stage.getReads(), [&](Value x) { return isWritten(x); });
      // The total that tells which sequences have a NaN stays where it is, and serves the repeat
      // too.
      if (isTotal(stage) && feedsLaterStage(stage))
        continue;
      if (readsRounded && isTotal(stage))
        totals.push_back(stage);
      else if (readsRounded || stage.getChunked() || llvm::any_of(stage.getWrites(), holdsBf16))
        stages.push_back(stage);
    }
  }

  LogicalResult run(const Target &target) {
    FuncOp like = stages.front().getFunction();
    b.setInsertionPoint(stages.front());
    std::string suffix = std::to_string(countMagnitudes());
    Value magnitudes = createBuffer(
        b, like.getLoc(), kMagnitudesPrefix + suffix, b.getF32Type(),
        {"sequence", "site", "copy", "level"},
        {{kSequenceCount}, {"", 0}, {"", magnitudes::kCopies}, {"", tile::kWatchLevels}});
    createBareStage(b, like, "clears the record of magnitudes", {}, magnitudes);

    b.setInsertionPointToEnd(form.getBody());
    Value repeats = createBuffer(b, like.getLoc(), kRepeatsPrefix + suffix, b.getF32Type(),
                                 {"sequence"}, {{kSequenceCount}});
    createBareStage(b, like, "which sequences have left the range of f16", magnitudes, repeats);
    for (StageOp stage : stages)
      repeat(stage, repeats);
    for (StageOp total : totals)
      total->moveBefore(form.getBody(), form.getBody()->end());

    // Vulkan lets a conversion round towards zero, which never gives an infinity.
    bool isSampled = !target.vulkan && overflowsReachResults();
    for (StageOp stage : stages)
      watch(stage, magnitudes, isSampled);
    replaceBf16(stages, b.getF16Type());
    for (StageOp stage : stages)
      if (failed(readResultsInPlace(stage)))
        return failure();
    return success();
  }

private:
  [[nodiscard]] bool isWritten(Value buffer) const {
    return llvm::any_of(stages,
                        [&](StageOp x) { return llvm::is_contained(x.getWrites(), buffer); });
  }

  /// Whether only the attempt's stages use the buffer. The others hold its results.
  [[nodiscard]] bool isIntermediate(Value buffer) const {
    return buffer.getDefiningOp()->getParentOp() == form && llvm::none_of(totals, [&](StageOp x) {
             return llvm::is_contained(x.getReads(), buffer);
           });
  }

  /// The buffer of one of a stage's tensors, or null if it is the caller's.
  static Value bufferOf(StageOp stage, StringRef tensor) {
    BufferOp buffer = plan::findBuffer(stage->getOperands(), tensor);
    return buffer ? buffer.getResult() : Value();
  }

  int countMagnitudes() {
    int count = 0;
    form->getParentOfType<ModuleOp>().walk(
        [&](BufferOp x) { count += x.getName().starts_with(kMagnitudesPrefix) ? 1 : 0; });
    return count;
  }

  /// Appends a copy of the stage. It has intermediate buffers of its own, which take the memory of
  /// the attempt's.
  void repeat(StageOp stage, Value repeats) {
    for (Value buffer : stage.getWrites()) {
      if (!isIntermediate(buffer))
        continue;
      auto twin = cast<BufferOp>(b.clone(*buffer.getDefiningOp(), twins));
      twin.setName("~" + std::to_string(nextBuffer++));
      twin.setResidual(false);
    }
    auto copy = cast<StageOp>(b.clone(*stage, twins));
    copy.setPurpose((stage.getPurpose() + ", again in bf16 for those sequences").str());
    if (!followsNan(stage)) {
      copy.getReadsMutable().append(repeats);
      copy.getFunction()->setAttr(plan::kRepeatedAttribute,
                                  repeats.getDefiningOp<BufferOp>().getNameAttr());
    }
    forEachTensor(copy, [&](Operation *op, const BoundTensor &tensor) {
      if (Value buffer = bufferOf(stage, tensor.name); buffer && twins.contains(buffer))
        op->setAttr("name", twins.lookup(buffer).getDefiningOp<BufferOp>().getNameAttr());
    });
  }

  /// Follows all that is computed from a rounded value. That is a state, a product between tokens,
  /// or what an earlier stage has written.
  bool overflowsReachResults() {
    llvm::SetVector<Value> reached;
    DenseSet<Value> written;
    for (StageOp stage : llvm::make_filter_range(stages, std::not_fn(followsNan))) {
      written.insert_range(stage.getWrites());
      stage.walk([&](Operation *op) {
        auto input = dyn_cast<InputOp>(op);
        if (isLoop(op))
          reached.insert_range(op->getRegion(0).getArguments());
        if (isLoop(op) || isa<chunk::PairOp, chunk::MatmulOp>(op) ||
            (input && written.contains(bufferOf(stage, input.getName()))))
          reached.insert_range(op->getResults());
      });
    }
    for (size_t i = 0; i < reached.size(); ++i) {
      for (OpOperand &use : reached[i].getUses()) {
        if (mayHideOverflow(use))
          return false;
        reached.insert_range(use.getOwner()->getResults());
      }
    }
    return true;
  }

  void watch(StageOp stage, Value magnitudes, bool isSampled) {
    FuncOp func = stage.getFunction();
    func->setAttr(plan::kWatchedAttribute, b.getUnitAttr());
    if (isSampled)
      func->setAttr(plan::kSampledAttribute, b.getUnitAttr());
    for (auto output : func.getOps<OutputOp>()) {
      Value buffer = bufferOf(stage, output.getName());
      // The gradient of an unused input is a constant zero, which must not count as small.
      if ((!buffer || !isIntermediate(buffer)) && !yieldedFor(output).getDefiningOp<ConstantOp>())
        output->setAttr(plan::kResultAttribute, b.getUnitAttr());
    }
    stage.getWritesMutable().append(magnitudes);
  }

  /// A scan may write one value both to a gradient and to a buffer, as with dR and the gradient of
  /// v. Now that the two have one type, the later stages read the gradient, as they do in bf16.
  LogicalResult readResultsInPlace(StageOp stage) {
    auto outputs = llvm::to_vector(stage.getFunction().getOps<OutputOp>());
    for (OutputOp result : outputs) {
      const auto *twin = llvm::find_if(outputs, [&](OutputOp x) {
        return plan::isBufferName(x.getName()) && holdsSameTiles(x, result);
      });
      if (twin == outputs.end() || plan::isBufferName(result.getName()))
        continue;
      std::string name = BoundTensor(*twin).name;
      Value buffer = bufferOf(stage, name);
      (*twin)->erase();
      for (StageOp user : stages) {
        forEachTensor(user, [&](Operation *op, const BoundTensor &tensor) {
          if (tensor.name != name)
            return;
          op->setAttr("name", result.getNameAttr());
          op->setAttr("binding", result.getBindingAttr());
        });
        removeFrom(user.getReadsMutable(), buffer);
        removeFrom(user.getWritesMutable(), buffer);
      }
      buffer.getDefiningOp()->erase();
      return normalize(stage.getFunction());
    }
    return success();
  }

  plan::FormOp form;
  OpBuilder b;
  int nextBuffer;
  /// The stages that round to 16 bits or read what such a stage writes, and the totals of their
  /// parts. All others run once, before the judge.
  SmallVector<StageOp> stages, totals;
  /// The repeated stages' buffer for each intermediate one.
  IRMapping twins;
};

LogicalResult keepPrecision(plan::FormOp form) {
  auto stages = llvm::to_vector(form.getOps<StageOp>());
  auto takes16Bits = [](StageOp stage) {
    return stage.getChunked() && stage.getFunction()->hasAttr(plan::kNarrowAttribute);
  };
  Type f16 = Float16Type::get(form.getContext());
  if (!isForCpu(form) && llvm::any_of(stages, takes16Bits)) {
    FailureOr<Target> target = Target::of(form);
    if (failed(target))
      return failure();
    if (target->multiplies(f16))
      return Attempt(form).run(*target);
  }
  replaceBf16(stages, Float32Type::get(form.getContext()));
  for (StageOp stage : stages)
    stage.getFunction()->removeAttr(plan::kNarrowAttribute);
  return success();
}

struct PlanKeepF16Precision : impl::PlanKeepF16PrecisionBase<PlanKeepF16Precision> {
  void runOnOperation() override {
    SmallVector<plan::FormOp> forms;
    getOperation().walk([&](plan::FormOp form) {
      auto recurrence = cast<plan::RecurrenceOp>(form->getParentOp());
      if (recurrence.getGradientsAttr() && hasF16Tensors(form))
        forms.push_back(form);
    });
    for (plan::FormOp form : forms)
      if (failed(keepPrecision(form)))
        return signalPassFailure();
  }
};

} // namespace
} // namespace recurc
