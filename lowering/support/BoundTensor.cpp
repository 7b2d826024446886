#include "lowering/support/BoundTensor.h"

#include "dialect/contract/Interface.h"
#include "dialect/plan/PlanOps.h"
#include "dialect/rec/Extension.h"
#include "lowering/support/Types.h"

using namespace mlir;

namespace recurc {

BoundTensor::BoundTensor(Operation *op)
    : name(op->getAttrOfType<StringAttr>("name").str()), dims(op->getAttrOfType<ArrayAttr>("dims")),
      binding(op->getAttrOfType<rec::BindingAttr>("binding")),
      isTransposed(op->hasAttr(plan::kTransposedAttribute)) {
  for (auto dim : dims.getAsRange<rec::DimAttr>())
    group += dim.getGroup();
}

rec::DimAttr BoundTensor::dim(StringRef axis) const {
  for (auto entry : dims.getAsRange<rec::DimAttr>())
    if (entry.getAxis() == axis)
      return entry;
  return {};
}

rec::Pick BoundTensor::token() const {
  return dim(kTimeAxis) ? dim(kTimeAxis).getPick() : rec::Pick();
}

bool BoundTensor::isPerSpan() const { return rec::isPerSpan(dims); }

bool BoundTensor::hasPaddedRows() const {
  return plan::isBufferName(name) && binding.getAlignment() == kWidestAccessBytes;
}

bool BoundTensor::isMappableAlong(StringRef axis) const {
  // TMA needs a tensor's address and strides to be multiples of this many bytes.
  constexpr int kTmaAlignment = 16;
  return binding.getMappable() && binding.getAlignment() == kTmaAlignment &&
         binding.getUnitAxis() == axis;
}

rec::InputOp Port::createInput(OpBuilder &b, Location location) const {
  return rec::InputOp::create(b, location, b.getF32Type(), name, dims, nullptr, nullptr, nullptr,
                              nullptr, nullptr, binding);
}

rec::OutputOp Port::createOutput(OpBuilder &b, Value value) const {
  auto output = rec::OutputOp::create(b, value.getLoc(), value, name, dims, nullptr, nullptr,
                                      nullptr, nullptr, binding);
  if (isAddedTo)
    output->setAttr(plan::kAddedAttribute, b.getUnitAttr());
  return output;
}

Value yieldedFor(rec::OutputOp output) {
  auto result = cast<OpResult>(output.getValue());
  if (!rec::isLoop(result.getOwner()))
    return result;
  return result.getOwner()->getRegion(0).front().back().getOperand(result.getResultNumber());
}

SmallVector<rec::InputOp> inputsOf(Value value) {
  llvm::SetVector<Value> reached;
  reached.insert(value);
  SmallVector<rec::InputOp> inputs;
  for (size_t i = 0; i < reached.size(); ++i) {
    if (auto input = reached[i].getDefiningOp<rec::InputOp>())
      inputs.push_back(input);
    reached.insert_range(reached[i].getDefiningOp()->getOperands());
  }
  return inputs;
}

bool isWholeSpec(rec::FuncOp func) {
  return llvm::none_of(*func.getBody(), [](Operation &op) {
    return isa<rec::InputOp, rec::OutputOp>(op) && plan::isBufferName(BoundTensor(&op).name);
  });
}

bool sharesVectors(rec::FuncOp func, rec::AxisAnalysis &axes) {
  return llvm::any_of(func.getOps<rec::InputOp>(), [&](rec::InputOp input) {
    rec::AxisSet has = axes.of(input);
    return has.has(rec::kTime) && !has.features().empty() &&
           (!has.has(rec::kHead) || !BoundTensor(input).group.empty());
  });
}

SmallVector<rec::DimAttr> bufferDimsOf(Value value, rec::AxisAnalysis &axes) {
  return bufferDimsOf(axes.of(value), axes, value.getContext());
}

SmallVector<rec::DimAttr> bufferDimsOf(rec::AxisSet has, rec::AxisAnalysis &axes,
                                       MLIRContext *context) {
  has = has | rec::AxisSet{rec::kBatch, rec::kHead};
  auto dims = llvm::map_to_vector(
      has.list(), [&](rec::Axis axis) { return rec::DimAttr::plain(context, axes.name(axis)); });
  if (has.has(rec::kTime) && has.features().empty())
    std::swap(dims[1], dims[2]);
  return dims;
}

std::string nameOfGradient(rec::InputOp input) {
  auto buffer = input->getAttrOfType<StringAttr>(plan::kPassedAttribute);
  return buffer ? buffer.str() : gradientName(input.getName());
}

std::string gradientName(StringRef tensor) { return std::string(kGradientPrefix) + tensor.str(); }

} // namespace recurc
