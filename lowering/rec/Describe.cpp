#include "lowering/rec/Rewrites.h"

using namespace mlir;

namespace recurc {
namespace {

std::vector<Dim> dimsOf(ArrayAttr list) {
  std::vector<Dim> dims;
  if (list)
    for (auto dim : list.getAsRange<rec::DimAttr>())
      dims.push_back(
          {dim.getAxis().str(), dim.getGroup().str(), dim.getOptional(), dim.getVariadic()});
  return dims;
}

DType dtypeOfStorage(Type type) {
  if (type.isBF16())
    return DType::BF16;
  return type.isF16() ? DType::F16 : DType::F32;
}

template <class TensorOp>
TensorDecl declarationOf(TensorOp op) {
  return {.name = op.getName().str(),
          .dims = dimsOf(op.getDims()),
          .alternateOption = op.getAlternateOption().value_or("").str(),
          .alternateDims = dimsOf(op.getAlternateDimsAttr())};
}

std::string findPhaseAxis(rec::ScanOp scan) {
  DenseSet<Value> ofStates(llvm::from_range, scan.getStates());
  for (Operation &op : *scan.getBody()) {
    if (auto rotation = dyn_cast<rec::RotateOp>(op);
        rotation && ofStates.contains(rotation.getAngle()))
      return rotation.getAngleAxis().str();
    if (llvm::any_of(op.getOperands(), [&](Value x) { return ofStates.contains(x); }))
      ofStates.insert_range(op.getResults());
  }
  return "";
}

} // namespace

Interface interfaceOf(rec::FuncOp func) {
  Interface result{.name = func.getName().str(),
                   .heads = {func.getHeadAxis().str(), func.getHeadSizeAttr().getInt()},
                   .fixedFeatures = func.getFixed()};
  auto conv = dyn_cast<rec::ConvOp>(rec::findRecurrence(func));
  if (auto scan = dyn_cast<rec::ScanOp>(rec::findRecurrence(func))) {
    result.takesStrips = llvm::all_of(scan.getStateAxes().getAsRange<ArrayAttr>(),
                                      [](ArrayAttr axes) { return axes.size() <= 1; });
    result.phaseAxis = findPhaseAxis(scan);
  }
  for (auto [name, size] :
       llvm::zip(func.getFeatureAxes().getAsValueRange<StringAttr>(), func.getFeatureSizes()))
    result.features.push_back(
        {name.str(), size, conv && conv.getHistoryAxis() == name ? conv.getTapAxis().str() : ""});

  for (Operation &op : *func.getBody()) {
    if (auto flag = dyn_cast<rec::FlagOp>(op)) {
      result.options.push_back({flag.getName().str(), true, flag.getFallback()});
    } else if (auto option = dyn_cast<rec::OptionOp>(op)) {
      result.options.push_back({option.getName().str(), false, std::nullopt});
      if (FloatAttr fallback = option.getFallbackAttr())
        result.options.back().defaultValue = fallback.getValueAsDouble();
    } else if (auto input = dyn_cast<rec::InputOp>(op)) {
      TensorDecl &tensor = result.inputs.emplace_back(declarationOf(input));
      tensor.optional = input.getFallback().has_value();
      tensor.distribution =
          static_cast<Distribution>(input.getSample().value_or(rec::Sample::Normal));
      if (std::optional<Type> type = input.getStorage())
        tensor.dtype = dtypeOfStorage(*type);
    } else if (auto output = dyn_cast<rec::OutputOp>(op)) {
      TensorDecl &tensor = result.outputs.emplace_back(declarationOf(output));
      tensor.optional = true;
      tensor.like = output.getLike().value_or("").str();
      tensor.enabledBy = output.getEnabledBy().value_or("").str();
    }
  }
  return result;
}

} // namespace recurc
