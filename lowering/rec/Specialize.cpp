#include "lowering/kernel/Frame.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/Types.h"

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
      kept.push_back(rec::DimAttr::get(context, dim.getAxis(),
                                       binding.isUngrouped ? "" : dim.getGroup(), false,
                                       dim.getVariadic(), 0, {}));
  op.setDimsAttr(ArrayAttr::get(context, kept));
  op.removeAlternateDimsAttr();
  op.removeAlternateOptionAttr();
  op.setBindingAttr(bindingAttribute(binding, context));
}

} // namespace

void specialize(rec::FuncOp func, const Signature &signature, const CompileOptions &options) {
  bool isBackward = options.backward;
  SmallVector<int64_t> sizes;
  for (StringRef name : func.getFeatureAxes().getAsValueRange<StringAttr>())
    sizes.push_back(signature.features.at(name.str()));
  func.setFeatureSizes(sizes);
  func.setFixed(true);
  func.removePackedAttr();
  NamedAttrList indices;
  for (const auto &[name, dtype] : signature.indices) {
    Type type = typeOf(dtype, func.getContext());
    indices.append(name, TypeAttr::get(type));
    if (name == kSequenceOffsets)
      func.setPacked(type);
  }
  func->setAttr(kIndicesAttribute, indices.getDictionary(func.getContext()));
  if (options.allowNarrow)
    func->setAttr(kNarrowAttribute, UnitAttr::get(func.getContext()));
  if (options.form == Form::Decode && !isBackward)
    func->setAttr(kDecodeAttribute, UnitAttr::get(func.getContext()));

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
    } else if (isa<rec::DetachOp>(op) && !isBackward) {
      replacement = op->getOperand(0);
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
      // For the backward pass, an output stands for the gradient that the caller gives of it.
      std::string name = std::string(isBackward ? kGradientPrefix : "") + output.getName().str();
      if (!isPresent(name)) {
        output.erase();
        continue;
      }
      bind(output, signature.tensors.at(name), flags);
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

rec::BindingAttr bindingAttribute(const TensorBinding &binding, MLIRContext *context) {
  return rec::BindingAttr::get(context, typeOf(binding.dtype, context), binding.unitAxis,
                               binding.alignment, binding.mappable);
}

void takeStrips(rec::FuncOp func, int widest) {
  // A block holds a value of all its heads.
  constexpr int64_t kMostElements = 2048;
  rec::AxisAnalysis axes(func);
  rec::Stage stage{.strip = widest};
  func.getBody()->walk([&](Operation *op) {
    for (Value value : op->getOperands()) {
      double elements = 1;
      for (rec::Axis axis : axes.of(value).features().list())
        elements *= static_cast<double>(axes.size(axis));
      while (stage.strip > 1 && stage.strip * elements > kMostElements)
        stage.strip /= 2;
    }
  });
  if (stage.strip > 1)
    stage.applyTo(func);
}

void unbind(rec::FuncOp func) {
  func.removePackedAttr();
  if (func->hasAttr(kSegmentedAttribute) && !func.getStage())
    rec::Stage().applyTo(func);
  for (Operation &op : *func.getBody())
    op.removeAttr("binding");
}

} // namespace recurc
