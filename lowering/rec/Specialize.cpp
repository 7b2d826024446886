#include "lowering/Types.h"
#include "lowering/rec/Algebra.h"
#include "lowering/rec/Passes.h"

using namespace mlir;

namespace recurc {
namespace {

template <class TensorOp>
void bind(TensorOp op, const TensorBinding &binding, const llvm::StringMap<bool> &flags) {
  MLIRContext *context = op.getContext();
  bool isAlternate = op.getAlternateOption() && flags.lookup(*op.getAlternateOption());
  SmallVector<Attribute> kept;
  for (Attribute entry : isAlternate ? op.getAlternateDimsAttr() : op.getDims())
    if (auto dim = cast<rec::DimAttr>(entry);
        !llvm::is_contained(binding.droppedAxes, dim.getAxis()))
      kept.push_back(
          rec::DimAttr::get(context, dim.getAxis(), dim.getGroup(), false, dim.getVariadic()));
  op.setDimsAttr(ArrayAttr::get(context, kept));
  op.removeAlternateDimsAttr();
  op.removeAlternateOptionAttr();
  op.setBindingAttr(rec::BindingAttr::get(context, typeOf(binding.dtype, context), binding.unitAxis,
                                          binding.alignment, binding.mappable));
}

} // namespace

void specialize(rec::FuncOp func, const Signature &signature) {
  SmallVector<int64_t> sizes;
  for (StringRef name : func.getFeatureAxes().getAsValueRange<StringAttr>())
    sizes.push_back(signature.features.at(name.str()));
  func.setFeatureSizes(sizes);
  func.setFixed(true);
  func.removePackedAttr();
  if (signature.sequenceOffsets)
    func.setPacked(typeOf(*signature.sequenceOffsets, func.getContext()));

  auto isPresent = [&](StringRef name) { return signature.tensors.contains(name.str()); };
  llvm::StringMap<bool> flags;
  for (auto flag : func.getOps<rec::FlagOp>()) {
    auto set = signature.options.find(flag.getName().str());
    flags[flag.getName()] =
        set == signature.options.end() ? flag.getFallback() : std::get<bool>(set->second);
  }

  // Users go first, so that rec.given still sees its input.
  SmallVector<Operation *> ops;
  func.getBody()->walk([&](Operation *op) { ops.push_back(op); });
  rec::AxisAnalysis axes(func);
  for (Operation *op : llvm::reverse(ops)) {
    Algebra b(op, axes);
    Value replacement;
    if (auto flag = dyn_cast<rec::FlagOp>(op)) {
      replacement = arith::ConstantOp::create(b, b.getBoolAttr(flags[flag.getName()]));
    } else if (auto given = dyn_cast<rec::GivenOp>(op)) {
      StringRef name = given.getInput().getDefiningOp<rec::InputOp>().getName();
      replacement = arith::ConstantOp::create(b, b.getBoolAttr(isPresent(name)));
    } else if (auto size = dyn_cast<rec::SizeOp>(op)) {
      replacement = b.number(static_cast<double>(axes.size(axes.axis(size.getAxis()))));
    } else if (auto option = dyn_cast<rec::OptionOp>(op)) {
      auto set = signature.options.find(option.getName().str());
      replacement = set != signature.options.end() ? b.number(std::get<double>(set->second))
                    : option.getComputed() ? option.getComputed()
                                           : b.number(option.getFallbackAttr().getValueAsDouble());
    } else if (auto input = dyn_cast<rec::InputOp>(op)) {
      if (isPresent(input.getName()))
        bind(input, signature.tensors.at(input.getName().str()), flags);
      else
        replacement = b.number(input.getFallbackAttr().getValueAsDouble());
    } else if (auto output = dyn_cast<rec::OutputOp>(op)) {
      if (!isPresent(output.getName())) {
        output.erase();
        continue;
      }
      bind(output, signature.tensors.at(output.getName().str()), flags);
      output.removeEnabledByAttr();
      if (output.getLike() && !isPresent(*output.getLike()))
        output.removeLikeAttr();
    }
    if (replacement) {
      op->getResult(0).replaceAllUsesWith(replacement);
      op->erase();
    }
  }
}

void unbind(rec::FuncOp func) {
  func.removePackedAttr();
  for (Operation &op : *func.getBody())
    op.removeAttr("binding");
}

} // namespace recurc
