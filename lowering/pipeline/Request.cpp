#include "lowering/pipeline/Request.h"

#include "dialect/plan/PlanOps.h"
#include "lowering/support/Types.h"
#include "lowering/target/Target.h"

using namespace mlir;

namespace recurc {
namespace {

plan::SignatureAttr toAttribute(const Signature &signature, MLIRContext *context) {
  Builder b(context);
  NamedAttrList features, options, tensors, dropped, ungrouped, indices;
  for (const auto &[name, size] : signature.features)
    features.append(name, b.getI64IntegerAttr(size));
  for (const auto &[name, value] : signature.options) {
    if (const bool *flag = std::get_if<bool>(&value))
      options.append(name, b.getBoolAttr(*flag));
    else
      options.append(name, b.getF64FloatAttr(std::get<double>(value)));
  }
  for (const auto &[name, tensor] : signature.tensors) {
    tensors.append(name, rec::BindingAttr::get(context, typeOf(tensor.dtype, context),
                                               tensor.unitAxis, tensor.alignment, tensor.mappable));
    if (!tensor.droppedAxes.empty())
      dropped.append(name, b.getStrArrayAttr(llvm::to_vector_of<StringRef>(tensor.droppedAxes)));
    if (tensor.isUngrouped)
      ungrouped.append(name, b.getUnitAttr());
  }
  for (const auto &[name, dtype] : signature.indices)
    indices.append(name, TypeAttr::get(typeOf(dtype, context)));
  return plan::SignatureAttr::get(context, features.getDictionary(context),
                                  options.getDictionary(context), tensors.getDictionary(context),
                                  dropped.getDictionary(context), ungrouped.getDictionary(context),
                                  indices.getDictionary(context));
}

plan::OptionsAttr toAttribute(const CompileOptions &options, int strip, MLIRContext *context) {
  // The dialect's enums list their cases in the contract's order.
  static_assert(static_cast<int>(Form::Decode) == static_cast<int>(plan::FormRequest::Decode) &&
                static_cast<int>(Split::Always) == static_cast<int>(plan::SplitRequest::Always));
  return plan::OptionsAttr::get(context, options.backward,
                                static_cast<plan::FormRequest>(options.form), options.chunk,
                                static_cast<plan::SplitRequest>(options.split), options.allowTf32,
                                options.allowNarrow, options.doublePrecision, strip);
}

} // namespace

void recordRequest(ModuleOp module, const Signature &signature, const CompileOptions &options) {
  MLIRContext *context = module.getContext();
  Builder b(context);
  NamedAttrList attributes;
  attributes.append(kTargetAttribute, b.getStringAttr(options.target));
  if (options.sharedMemoryLimit > 0)
    attributes.append(kSharedMemoryLimitAttribute, b.getI64IntegerAttr(options.sharedMemoryLimit));
  attributes.append(plan::kSignatureAttribute, toAttribute(signature, context));
  attributes.append(plan::kOptionsAttribute, toAttribute(options, signature.strip, context));
  module->setDiscardableAttrs(attributes.getDictionary(context));
}

} // namespace recurc
