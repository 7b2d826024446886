// The rules of the language. They need the axes of every value, so the function checks them all.
// A stage, which the compiler has made, follows the same rules about axes. It may also use the
// compiler's own ops and names, and name a tensor several times to pick entries of it.
#include "dialect/contract/Interface.h"
#include "dialect/contract/Signature.h"
#include "dialect/rec/Extension.h"

#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace recurc::rec {
namespace {

constexpr int64_t kMaxFeatureSize = 4096;

/// Whether the text has only the characters of an MLIR keyword. The compiler's own names have
/// others.
bool isName(StringRef text) {
  return llvm::all_of(text,
                      [](char c) { return llvm::isAlnum(c) || StringRef("_.$").contains(c); });
}

class Verifier : public AxisChecks {
public:
  using AxisChecks::AxisChecks;

  LogicalResult run() {
    if (failed(verifyHeader()) || failed(verifyBlock(*func.getBody())))
      return failure();
    if (recurrence == nullptr)
      return emitError(func.getLoc(), "this operator has no recurrence; add a rec.scan, a "
                                      "chunk.loop or a rec.conv");
    if (!isStage && func.getOps<OutputOp>().empty())
      return emitError(func.getLoc(), "this operator writes nothing; add a rec.output");
    return success(llvm::all_of(*func.getBody(),
                                [&](Operation &op) { return succeeded(verifyReferences(&op)); }));
  }

private:
  LogicalResult verifyHeader() {
    if (func.getFeatureAxes().size() > kMaxFeatures ||
        func.getFeatureAxes().size() != func.getFeatureSizes().size())
      return error(func) << "an operator has at most " << kMaxFeatures
                         << " feature axes, each with one size";
    if (int strip = func.stripHeads();
        strip != 1 && !(isStage && strip <= kWidestStrip && llvm::isPowerOf2_32(strip)))
      return error(func) << "only a stage has a strip, of a power of two heads up to "
                         << kWidestStrip;
    settings = {kBatchAxis, kTimeAxis};
    if (failed(declare(func, settings, func.getHeadAxis())))
      return failure();
    if (func.getHeadSizeAttr().getInt() < 1)
      return error(func) << "the size of " << func.getHeadAxis() << " must be at least 1";
    StringRef history;
    for (ConvOp conv : func.getOps<ConvOp>())
      history = conv.getHistoryAxis();
    for (Axis axis : axes.allFeatures().list()) {
      if (failed(declare(func, settings, axes.name(axis))))
        return failure();
      // A convolution of one tap has no history, and its stages may have lost the `rec.conv`.
      bool mayBeEmpty = isStage || axes.name(axis) == history;
      if (axes.size(axis) < (mayBeEmpty ? 0 : 1) || axes.size(axis) > kMaxFeatureSize)
        return error(func) << "the size of " << axes.name(axis) << " must be from 1 to "
                           << kMaxFeatureSize << ", not " << axes.size(axis);
    }
    return success();
  }

  LogicalResult declare(Operation *op, llvm::StringSet<> &names, StringRef name) const {
    auto isAllowed = [&](char c) {
      return llvm::isAlnum(c) || c == '_' || c == '.' || (isStage && c == ' ');
    };
    if (name.empty() || !llvm::all_of(name, isAllowed))
      return error(op) << "the name '" << name << "' must be letters, digits, '_' and '.'";
    if (!names.insert(name).second)
      return error(op) << "the name '" << name << "' is taken; choose another";
    return success();
  }

  LogicalResult verifyBlock(Block &block) {
    defined.insert_range(block.getArguments());
    for (Operation &op : block) {
      for (Value operand : op.getOperands())
        if (!defined.contains(operand))
          return error(&op) << "an operand is used before it is defined; move its op above";
      if (failed(verifyOp(&op)))
        return failure();
      for (Value result : op.getResults()) {
        defined.insert(result);
        AxisSet has = axes.of(result);
        if (has.has(kSource) && !has.features().empty())
          return error(&op) << "a matrix between tokens cannot have feature axes, but this has "
                            << axes.describe(has);
      }
    }
    return success();
  }

  LogicalResult verifyPick(Operation *op, DimAttr dim) {
    if (!isStage)
      return error(op) << "only the compiler may use 'at'; pass that part of the tensor instead";
    Axis axis = axes.axis(dim.getAxis());
    Pick pick = dim.getPick();
    bool isFeatureEntry = axis >= kFirstFeature && pick.anchor == Anchor::First &&
                          pick.distance >= 0 && pick.distance < axes.size(axis);
    bool isShift = axis >= kFirstFeature && pick.anchor == Anchor::Current && isa<InputOp>(op);
    bool isSpanEntry = axis == kBatch && dim.getBlock() != 0;
    if (pick.anchor == Anchor::Span ? !isSpanEntry : axis != kTime && !isFeatureEntry && !isShift)
      return error(op) << "this picks an entry that " << dim.getAxis() << " does not have";
    return success();
  }

  LogicalResult verifyDims(Operation *op, ArrayAttr dims) {
    AxisSet seen;
    for (DimAttr dim : dims.getAsRange<DimAttr>()) {
      std::optional<Axis> axis = axes.find(dim.getAxis());
      if (!axis || *axis == kSource)
        return error(op) << "unknown axis '" << dim.getAxis() << "'; this operator has "
                         << axes.describe(tokenAxes());
      if (seen.has(*axis))
        return error(op) << "the axis " << dim.getAxis() << " is listed twice";
      seen = seen | AxisSet{*axis};
      if (dim.getPick() != Pick() && failed(verifyPick(op, dim)))
        return failure();
      if (isStage ? dim.getBlock() < 0 : dim.getBlock() != 0 || !isName(dim.getGroup()))
        return error(op) << "a group's count is a name, as in " << func.getHeadAxis() << "/G";
      bool isGrouped = !dim.getGroup().empty();
      if (isGrouped && (*axis != kHead || axes.find(dim.getGroup())))
        return error(op) << "only the head axis can be grouped, and by a new name, as in "
                         << func.getHeadAxis() << "/G";
      if (dim.getOptional() && *axis < kFirstFeature)
        return error(op) << "only a feature axis can be optional";
      if (dim.getVariadic() && (*axis != kBatch || seen.size() != 1))
        return error(op) << "only B, as the first axis, can stand for several axes";
      if (!isStage && isa<OutputOp>(op) && (isGrouped || dim.getOptional()))
        return error(op) << "an output cannot have grouped or optional axes";
    }
    if (isStage) // It may write the gradient of a parameter, or count spans along T.
      return success();
    if (seen.has(kTime) && !seen.has(kBatch))
      return error(op) << "a tensor with T needs the batch axis B too";
    if (isa<OutputOp>(op) && !AxisSet{kBatch, kHead}.within(seen))
      return error(op) << "an output needs the axes B and " << func.getHeadAxis();
    return success();
  }

  template <class TensorOp>
  LogicalResult verifyTensor(TensorOp op) {
    if (isStage)
      return verifyDims(op, op.getDims());
    if (op.getName().starts_with(kGradientPrefix))
      return error(op) << "names that start with '" << kGradientPrefix
                       << "' are for gradients; choose another";
    if (failed(declare(op, tensors, op.getName())) || failed(verifyDims(op, op.getDims())))
      return failure();
    if (ArrayAttr alternate = op.getAlternateDimsAttr()) {
      if (failed(verifyDims(op, alternate)))
        return failure();
      if (axes.of(alternate) != axes.of(op.getDims()))
        return error(op) << "both shapes of a tensor must list the same axes";
    }
    return success();
  }

  LogicalResult verifyInput(InputOp input) {
    Type type = input.getStorage().value_or(Float32Type::get(func.getContext()));
    if (!type.isF32() && !type.isBF16() && !type.isF16())
      return error(input) << "an input is stored as f32, bf16 or f16, not " << type;
    return verifyTensor(input);
  }

  /// The names of options and inputs, which may be declared after they are mentioned.
  LogicalResult verifyReferences(Operation *op) {
    if (isStage) // Specialization has resolved them.
      return success();
    for (StringRef key : {"alternateOption", "enabledBy"})
      if (auto name = op->getAttrOfType<StringAttr>(key);
          name &&
          llvm::none_of(func.getOps<FlagOp>(), [&](FlagOp flag) { return flag.getName() == name; }))
        return error(op) << "there is no flag " << name << "; declare it with rec.flag";
    if (auto name = op->getAttrOfType<StringAttr>("like");
        name && llvm::none_of(func.getOps<InputOp>(),
                              [&](InputOp input) { return input.getName() == name; }))
      return error(op) << "there is no input " << name << " to take the type from";
    return success();
  }

  LogicalResult claimRecurrence(Operation *op) {
    if (recurrence != nullptr)
      return error(op) << "an operator has one recurrence; carry several states in one loop, or "
                          "write two specs";
    recurrence = op;
    return success();
  }

  LogicalResult verifyLoop(Operation *loop) {
    if (failed(claimRecurrence(loop)))
      return failure();
    for (auto state : loop->getAttrOfType<ArrayAttr>("stateAxes").getAsRange<ArrayAttr>())
      for (StringRef name : state.getAsValueRange<StringAttr>())
        if (failed(feature(loop, name)))
          return failure();
    Block &body = loop->getRegion(0).front();
    if (failed(verifyBlock(body)))
      return failure();
    // The yield lists the next states first, so the zip ends before its outputs.
    Operation *yield = &body.back();
    for (auto [init, state, next] :
         llvm::zip(loop->getOperands(), body.getArguments(), yield->getOperands()))
      if (failed(within(loop, init, axes.of(state) - AxisSet{kTime}, "the initial state")) ||
          failed(within(yield, next, axes.of(state), "the next state")))
        return failure();
    return verifyTokenOperands(yield);
  }

  LogicalResult verifyConv(ConvOp conv) {
    if (failed(claimRecurrence(conv)) || failed(feature(conv, conv.getTapAxis())) ||
        failed(feature(conv, conv.getHistoryAxis())))
      return failure();
    Axis taps = axes.axis(conv.getTapAxis()), history = axes.axis(conv.getHistoryAxis());
    if (int64_t spare = axes.size(taps) - axes.size(history);
        taps == history || spare < 0 || spare > 1)
      return error(conv) << "the history needs an axis of its own, with as many columns as there "
                            "are taps, or one fewer";
    return success(succeeded(within(conv, conv.getInput(), {kBatch, kTime, kHead}, "the input")) &&
                   succeeded(within(conv, conv.getWeight(), {kBatch, kHead, taps}, "the weight")) &&
                   succeeded(within(conv, conv.getState(), {kBatch, kHead, history}, "the state")));
  }

  LogicalResult verifyPairs(Operation *op, StringRef name) {
    if (failed(feature(op, name)))
      return failure();
    if (int64_t size = axes.size(axes.axis(name)); size % 2 != 0)
      return error(op) << "pairs need an axis of even size, but " << name << " is " << size;
    return success();
  }

  LogicalResult verifyRotation(RotateOp op) {
    if (failed(verifyPairs(op, op.getAlong())) || failed(feature(op, op.getAngleAxis())))
      return failure();
    Axis entries = axes.axis(op.getAlong()), angles = axes.axis(op.getAngleAxis());
    if (2 * axes.size(angles) > axes.size(entries))
      return error(op) << op.getAngleAxis() << " counts pairs, so it must be at most half of "
                       << op.getAlong();
    return success(
        succeeded(within(op, op.getInput(), tokenAxes() - AxisSet{angles}, "the operand")) &&
        succeeded(within(op, op.getAngle(), tokenAxes() - AxisSet{entries}, "the angle")));
  }

  LogicalResult verifyUpstream(Operation *op) {
    if (!isElementwise(op))
      return refuse(op);
    for (Type type : llvm::concat<Type>(op->getOperandTypes(), op->getResultTypes()))
      if (!type.isF32() && !type.isInteger(1))
        return error(op) << "values in a spec are f32 or i1, not " << type
                         << "; storage types are chosen for each tensor when it runs";
    return success();
  }

  LogicalResult verifyOutput(OutputOp output) {
    if (failed(verifyTensor(output)))
      return failure();
    AxisSet allowed = axes.of(output.getDims());
    if (isStage) // It sums over tokens, and has an entry for each strip of heads.
      allowed = allowed | AxisSet{kBatch, kTime, kHead};
    return within(output, output.getValue(), allowed, "the value");
  }

  /// An op that only a stage may have.
  LogicalResult verifyStageOp(Operation *op) {
    return TypeSwitch<Operation *, LogicalResult>(op)
        .Case([&](TwistOp twist) {
          return success(succeeded(verifyPairs(op, twist.getAlong())) &&
                         succeeded(feature(op, twist.getAngleAxis())));
        })
        .Case([&](GatherOp gather) -> LogicalResult {
          if (failed(feature(op, gather.getAlong())))
            return failure();
          AxisSet from{axes.axis(gather.getAlong())}, to = axes.of(gather.getPosition());
          if (axes.of(gather.getInput()).features() != from || to.size() != 1 ||
              to.features() != to || to == from)
            return error(op) << "rec.gather takes a vector, and positions along another axis";
          return success();
        })
        .Case([&](ApplyOp apply) -> LogicalResult {
          if (failed(feature(op, apply.getAlong())) || failed(feature(op, apply.getAxis())))
            return failure();
          if (!apply.getMatrix().getDefiningOp<InputOp>() ||
              axes.size(axes.axis(apply.getAlong())) != axes.size(axes.axis(apply.getAxis())))
            return error(op) << "rec.apply takes a square matrix that is an input";
          return success();
        })
        .Case([&](TotalOp total) -> LogicalResult {
          if (!llvm::all_of(total.getParts(), [](Value x) { return x.getDefiningOp<InputOp>(); }))
            return error(op) << "rec.total adds up inputs";
          return claimRecurrence(op);
        })
        .Case([&](ConvAdjointOp adjoint) -> LogicalResult {
          if (!adjoint.getOutput().getDefiningOp<ConvOp>())
            return error(op) << "rec.conv_adjoint takes the output of a rec.conv";
          return success();
        })
        .Default(success());
  }

  LogicalResult verifyOp(Operation *op) {
    if (isLoop(op))
      return verifyLoop(op);
    if (const LanguageExtension *extension = LanguageExtension::of(op))
      return extension->verify(op, *this);
    if (isStage && isa<TwistOp, GatherOp, ApplyOp, TotalOp, ConvAdjointOp, HasTokenOp>(op))
      return verifyStageOp(op);
    return TypeSwitch<Operation *, LogicalResult>(op)
        .Case([&](InputOp input) { return verifyInput(input); })
        .Case([&](OutputOp output) { return verifyOutput(output); })
        .Case([&](FlagOp flag) { return declare(op, settings, flag.getName()); })
        .Case([&](OptionOp option) -> LogicalResult {
          if (static_cast<bool>(option.getComputed()) == option.getFallback().has_value())
            return error(op) << "an option needs one default: a number or a value";
          if (option.getComputed() && failed(within(op, option.getComputed(), {}, "the default")))
            return failure();
          return declare(op, settings, option.getName());
        })
        .Case([&](GivenOp given) -> LogicalResult {
          if (!given.getInput().getDefiningOp<InputOp>())
            return error(op) << "rec.given takes the result of a rec.input";
          return success();
        })
        .Case([&](SizeOp size) { return feature(op, size.getAxis()); })
        .Case<ContractOp, ReduceOp>(
            [&](auto sum) { return verifySum(op, sum.getAxis(), op->getOperands()); })
        .Case([&](OuterOp outer) -> LogicalResult {
          AxisSet shared = (axes.of(outer.getLhs()) & axes.of(outer.getRhs())).features();
          if (shared.empty())
            return success();
          return error(op) << "both operands have " << axes.describe(shared)
                           << "; use arith.mulf for an elementwise product";
        })
        .Case([&](ConvOp conv) { return verifyConv(conv); })
        .Case([&](IndexOp index) { return feature(op, index.getAlong()); })
        .Case([&](PartnerOp partner) { return verifyPairs(op, partner.getAlong()); })
        .Case([&](RotateOp rotate) { return verifyRotation(rotate); })
        .Case([&](WrapOp wrap) -> LogicalResult {
          if (wrap.getPeriod().isNormal() && !wrap.getPeriod().isNegative())
            return success();
          return error(op) << "the period must be positive and finite";
        })
        .Case<ConstantOp, DetachOp, SigmoidOp, SiluOp, SoftplusOp, TangentOp>(
            [](auto) { return success(); })
        .Case([&](YieldOp) -> LogicalResult {
          if (op->getParentOp() == func)
            return error(op) << "rec.yield ends a loop; use rec.output here";
          return success();
        })
        .Default([&](Operation *) { return verifyUpstream(op); });
  }

  Operation *recurrence = nullptr;
  llvm::StringSet<> settings, tensors{kSequenceOffsets};
  DenseSet<Value> defined;
};

} // namespace

LogicalResult verifyLoopShape(Operation *loop) {
  Block &body = loop->getRegion(0).front();
  if (!isa_and_present<FuncOp>(loop->getParentOp()))
    return emitError(loop->getLoc(), "a loop belongs directly in a rec.func");
  if (body.empty() || !isa<YieldOp>(body.back()))
    return emitError(loop->getLoc(), "a loop must end with rec.yield");
  size_t states = loop->getNumOperands();
  auto stateAxes = loop->getAttrOfType<ArrayAttr>("stateAxes");
  if (body.getNumArguments() != states || stateAxes.size() != states ||
      !llvm::all_of(stateAxes, isListOfNames))
    return emitError(loop->getLoc(), "each state needs a name, its axes and an initial value");
  Operation &yield = body.back();
  if (yield.getNumOperands() < states || yield.getNumOperands() != loop->getNumResults())
    return emitError(yield.getLoc(), "yield the next value of each state, then the outputs");
  return success();
}

bool isElementwise(Operation *op) {
  return isa<arith::ConstantOp, arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::DivFOp,
             arith::NegFOp, arith::MaximumFOp, arith::MinimumFOp, arith::MaxNumFOp,
             arith::MinNumFOp, arith::CmpFOp, arith::SelectOp, arith::AndIOp, arith::OrIOp,
             arith::XOrIOp, arith::UIToFPOp, math::ExpOp, math::Exp2Op, math::ExpM1Op, math::LogOp,
             math::Log2Op, math::Log1pOp, math::TanhOp, math::SqrtOp, math::RsqrtOp, math::AbsFOp,
             math::SinOp, math::CosOp, math::ErfOp, math::FloorOp, math::CeilOp, math::PowFOp,
             math::FmaOp, math::CopySignOp>(op);
}

bool isListOfNames(Attribute list) {
  return isa<ArrayAttr>(list) && llvm::all_of(cast<ArrayAttr>(list), llvm::IsaPred<StringAttr>);
}

bool isPerSpan(ArrayAttr dims) {
  return llvm::any_of(dims.getAsRange<DimAttr>(), [](DimAttr dim) {
    return dim.getAxis() == kBatchAxis && dim.getBlock() != 0;
  });
}

Operation *findRecurrence(FuncOp func) {
  return &*llvm::find_if(*func.getBody(),
                         [](Operation &op) { return isLoop(&op) || isa<ConvOp, TotalOp>(op); });
}

LogicalResult BindingAttr::verify(function_ref<InFlightDiagnostic()> error, Type dtype, StringRef,
                                  int alignment, bool) {
  constexpr int kWidestAccess = 16;
  if (!isa<BFloat16Type, Float16Type, Float32Type, Float64Type>(dtype) ||
      std::cmp_less(alignment, dtype.getIntOrFloatBitWidth() / 8) || kWidestAccess % alignment != 0)
    return error() << "a tensor holds bf16, f16, f32 or f64, and is aligned to a power of two from "
                      "that size up to "
                   << kWidestAccess;
  return success();
}

LogicalResult FuncOp::verifyRegions() { return Verifier(*this).run(); }
LogicalResult ScanOp::verifyRegions() { return verifyLoopShape(*this); }

} // namespace recurc::rec
