#include "lowering/rec/Passes.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Forms.h"

using namespace mlir;

namespace recurc {

#define GEN_PASS_DEF_RECSPECIALIZE
#include "lowering/rec/Passes.h.inc"

namespace {

/// An entry of one of the signature's dictionaries, any of which may be left out.
template <class Kind = Attribute>
Kind lookUp(DictionaryAttr dictionary, StringRef name) {
  return dictionary ? dyn_cast_if_present<Kind>(dictionary.get(name)) : Kind();
}

class Specializer {
public:
  Specializer(rec::FuncOp func, plan::SignatureAttr signature)
      : func(func), signature(signature), options(plan::optionsOf(func)) {}

  LogicalResult run() {
    specializeHeader();
    for (auto flag : func.getOps<rec::FlagOp>()) {
      auto given = lookUp<BoolAttr>(signature.getOptions(), flag.getName());
      flags[flag.getName()] = given ? given.getValue() : flag.getFallback();
    }
    for (auto input : func.getOps<rec::InputOp>())
      if (!bindingOf(input.getName()) && !input.getFallback())
        return emitError(input.getLoc(), "the signature lacks the input ") << input.getNameAttr();

    // Go from the last op to the first, so that a `rec.given` is decided before its input, if that
    // is absent, is replaced by a constant.
    SmallVector<Operation *> ops;
    func.getBody()->walk([&](Operation *op) { ops.push_back(op); });
    rec::AxisAnalysis axes(func);
    for (Operation *op : llvm::reverse(ops)) {
      Algebra b(op, axes);
      if (auto output = dyn_cast<rec::OutputOp>(op)) {
        specializeOutput(output);
      } else if (Value replacement = specializeValue(op, b)) {
        op->getResult(0).replaceAllUsesWith(replacement);
        op->erase();
      }
    }
    return success();
  }

private:
  /// Null for a tensor that is absent.
  rec::BindingAttr bindingOf(StringRef tensor) {
    return lookUp<rec::BindingAttr>(signature.getTensors(), tensor);
  }

  void specializeHeader() {
    SmallVector<int64_t> sizes(func.getFeatureSizes());
    for (auto [name, size] : llvm::zip(func.getFeatureAxes().getAsValueRange<StringAttr>(), sizes))
      if (auto given = lookUp<IntegerAttr>(signature.getFeatures(), name))
        size = given.getValue().getSExtValue();
    func.setFeatureSizes(sizes);
    func.setFixed(true);

    func.removePackedAttr();
    if (auto offsets = lookUp<TypeAttr>(signature.getIndices(), kSequenceOffsets))
      func.setPackedAttr(offsets);
    if (signature.getIndices() && !signature.getIndices().empty())
      func->setAttr(plan::kIndicesAttribute, signature.getIndices());
    UnitAttr unit = UnitAttr::get(func.getContext());
    if (options.getNarrow())
      func->setAttr(plan::kNarrowAttribute, unit);
    if (options.getForm() == plan::FormRequest::Decode && !options.getBackward())
      func->setAttr(plan::kDecodeAttribute, unit);
  }

  /// Gives a tensor the shape and the binding that the signature has under `name`.
  template <class TensorOp>
  void bind(TensorOp op, StringRef name) {
    MLIRContext *context = op.getContext();
    auto dropped = lookUp<ArrayAttr>(signature.getDropped(), name);
    bool isUngrouped = static_cast<bool>(lookUp(signature.getUngrouped(), name));
    bool isAlternate = op.getAlternateOption() && flags.lookup(*op.getAlternateOption());
    ArrayAttr dims = isAlternate ? op.getAlternateDimsAttr() : op.getDims();
    SmallVector<Attribute> kept;
    for (auto dim : dims.getAsRange<rec::DimAttr>()) {
      if (dropped && llvm::is_contained(dropped, StringAttr::get(context, dim.getAxis())))
        continue;
      kept.push_back(rec::DimAttr::get(context, dim.getAxis(), isUngrouped ? "" : dim.getGroup(),
                                       /*optional=*/false, dim.getVariadic(), /*block=*/0, {}));
    }
    op.setDimsAttr(ArrayAttr::get(context, kept));
    op.removeAlternateDimsAttr();
    op.removeAlternateOptionAttr();
    op.setBindingAttr(bindingOf(name));
  }

  void specializeOutput(rec::OutputOp output) {
    // In a backward pass, an output stands for the gradient that the caller gives of it.
    std::string name =
        options.getBackward() ? gradientName(output.getName()) : output.getName().str();
    if (!bindingOf(name)) {
      bool isEnabled = !output.getEnabledBy() || flags.lookup(*output.getEnabledBy());
      if (isEnabled && rec::AxisAnalysis(func).of(output.getDims()).has(rec::kTime))
        func->setAttr(plan::kPartialAttribute, UnitAttr::get(func.getContext()));
      output.erase();
      return;
    }
    bind(output, name);
    output.removeEnabledByAttr();
    if (output.getLike() && !bindingOf(*output.getLike()))
      output.removeLikeAttr();
  }

  /// What replaces the op, or null if it stays.
  Value specializeValue(Operation *op, Algebra &b) {
    auto truth = [&](bool value) { return arith::ConstantOp::create(b, b.getBoolAttr(value)); };
    return TypeSwitch<Operation *, Value>(op)
        .Case([&](rec::FlagOp flag) { return truth(flags[flag.getName()]); })
        .Case([&](rec::GivenOp given) {
          StringRef name = given.getInput().getDefiningOp<rec::InputOp>().getName();
          return truth(static_cast<bool>(bindingOf(name)));
        })
        .Case([&](rec::DetachOp detach) {
          return options.getBackward() ? Value() : Value(detach.getInput());
        })
        .Case([&](rec::SizeOp size) {
          return b.number(static_cast<double>(b.axes.size(b.axes.axis(size.getAxis()))));
        })
        .Case([&](rec::OptionOp option) -> Value {
          if (auto given = lookUp<FloatAttr>(signature.getOptions(), option.getName()))
            return b.number(given.getValueAsDouble());
          if (option.getComputed())
            return option.getComputed();
          return b.number(option.getFallbackAttr().getValueAsDouble());
        })
        .Case([&](rec::InputOp input) -> Value {
          if (!bindingOf(input.getName()))
            return b.number(input.getFallbackAttr().getValueAsDouble());
          bind(input, input.getName());
          return {};
        })
        .Default(Value());
  }

  rec::FuncOp func;
  plan::SignatureAttr signature;
  plan::OptionsAttr options;
  llvm::StringMap<bool> flags;
};

struct RecSpecialize : impl::RecSpecializeBase<RecSpecialize> {
  void runOnOperation() override {
    auto signature = getOperation()->getAttrOfType<plan::SignatureAttr>(plan::kSignatureAttribute);
    if (!signature) {
      emitError(getOperation().getLoc(), "the module has no ") << plan::kSignatureAttribute;
      return signalPassFailure();
    }
    for (auto func : getOperation().getOps<rec::FuncOp>())
      if (failed(Specializer(func, signature).run()))
        return signalPassFailure();
  }
};

} // namespace

void unbind(rec::FuncOp func) {
  func.removePackedAttr();
  func.removeStripAttr();
  func->setDiscardableAttrs(ArrayRef<NamedAttribute>());
  for (Operation &op : *func.getBody())
    op.removeAttr("binding");
}

} // namespace recurc
