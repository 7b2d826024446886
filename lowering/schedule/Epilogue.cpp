#include "lowering/schedule/Epilogue.h"

#include "lowering/plan/Stateless.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/BoundTensor.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

SmallVector<InputOp> readersOf(StringRef tensor, FuncOp func) {
  return llvm::filter_to_vector(func.getOps<InputOp>(),
                                [&](InputOp x) { return x.getName() == tensor; });
}

/// Whether the tensor is a buffer that only this stage writes, and only the next one reads.
bool isOnlyForNextStage(StringRef tensor, plan::StageOp stage) {
  return llvm::any_of(stage.getWrites(), [&](Value buffer) {
    return buffer.getDefiningOp<plan::BufferOp>().getName() == tensor &&
           llvm::all_of(buffer.getUsers(), [&](Operation *user) {
             return user == stage || user == stage.getNextStage();
           });
  });
}

} // namespace

std::optional<Epilogue> Epilogue::find(FuncOp func, Axis row) {
  AxisAnalysis axes(func);
  Epilogue found;
  DenseSet<Value> fromInputs;
  bool fits = true;
  func.getBody()->walk([&](Operation *op) {
    if (isa<chunk::LoopOp, YieldOp, OutputOp>(op))
      return;
    Value result = op->getResult(0);
    auto isIn = [](const DenseSet<Value> &set) { return [&](Value x) { return set.contains(x); }; };
    bool isAlongRows = axes.of(result).features().within({row});
    bool isSum = axes.summedBy(op).has(row);
    bool isLocal = isElementwise(op) || isa<InputOp, ConstantOp, IndexOp, HasTokenOp>(op);
    if (!isSum && llvm::none_of(op->getOperands(), isIn(found.values))) {
      if (isLocal && isAlongRows && llvm::all_of(op->getOperands(), isIn(fromInputs)))
        fromInputs.insert(result);
      return;
    }
    found.values.insert(result);
    fits &= isAlongRows && (isSum || isLocal);
    for (Value operand : op->getOperands()) {
      if (found.values.contains(operand) || fromInputs.contains(operand))
        continue;
      fits &= operand.getType().isF32();
      found.passed.insert(operand);
    }
  });
  return fits && !found.values.empty() ? std::optional(found) : std::nullopt;
}

OwningOpRef<FuncOp> joinNextStage(plan::StageOp stage, FuncOp chunked) {
  // The next stage may write only the caller's tensors. Buffers share the workspace by their
  // lifetimes, so one that was written a launch early could overwrite another that is still live.
  auto isFinalByToken = [](OutputOp x) {
    return !x.getName().starts_with("~") && BoundTensor(x).dim(kTimeAxis);
  };
  FuncOp next = stage.getNextStage() ? stage.getNextStage().getFunction() : FuncOp();
  if (!next || plan::Work::of(chunked).rows || !isStateless(next) ||
      !llvm::all_of(next.getOps<OutputOp>(), isFinalByToken))
    return {};

  OwningOpRef<FuncOp> joined(chunked.clone());
  IRMapping copies;
  for (auto known : joined->getOps<InputOp>())
    for (InputOp reader : readersOf(known.getName(), next))
      if (reader.getDims() == known.getDims())
        copies.map(Value(reader), known);
  for (auto output : llvm::to_vector(joined->getOps<OutputOp>())) {
    SmallVector<InputOp> readers = readersOf(output.getName(), next);
    for (InputOp reader : readers) {
      if (reader.getDims() != output.getDims() || !BoundTensor(reader).dim(kTimeAxis))
        return {};
      copies.map(Value(reader), output.getValue());
    }
    if (!readers.empty() && isOnlyForNextStage(output.getName(), stage))
      output.erase();
  }

  // The next stage's ops are appended after the loop, and `normalize` then moves them into it.
  OpBuilder b = OpBuilder::atBlockEnd(joined->getBody());
  next.getBody()->walk([&](Operation *op) {
    if (auto scan = dyn_cast<ScanOp>(op))
      for (auto [result, value] : llvm::zip(scan.getOutputs(), scan.getYieldedOutputs()))
        copies.map(result, copies.lookup(value));
    else if (!isa<YieldOp>(op) && !(isa<InputOp>(op) && copies.contains(op->getResult(0))))
      b.clone(*op, copies);
  });
  return succeeded(normalize(*joined)) ? std::move(joined) : OwningOpRef<FuncOp>();
}

} // namespace recurc::schedule
