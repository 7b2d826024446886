#include "lowering/pipeline/Compiler.h"

#include "dialect/contract/Error.h"
#include "dialect/contract/Indices.h"
#include "lowering/kernel/Frame.h"
#include "lowering/pipeline/Backends.h"
#include "lowering/pipeline/Limits.h"
#include "lowering/pipeline/Planner.h"
#include "lowering/pipeline/Registration.h"
#include "lowering/plan/Stateless.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/split/Segments.h"
#include "lowering/split/StateParts.h"
#include "lowering/target/Target.h"
#include "lowering/target/gpu/Passes.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;

namespace recurc {
namespace {

constexpr StringLiteral kPlanAttribute = "recurc.plan";

DialectRegistry makeRegistry() {
  DialectRegistry registry;
  registerDialects(registry);
  return registry;
}

/// What a specialized function writes for its caller: its outputs, or the wanted gradients.
SmallVector<BoundTensor> resultsOf(rec::FuncOp func, const Signature &signature, bool isBackward) {
  SmallVector<BoundTensor> results;
  if (!isBackward) {
    for (auto output : func.getOps<rec::OutputOp>())
      results.emplace_back(output);
    return results;
  }
  for (auto input : func.getOps<rec::InputOp>()) {
    BoundTensor gradient(input);
    gradient.name.insert(0, kGradientPrefix);
    if (auto wanted = signature.tensors.find(gradient.name); wanted != signature.tensors.end()) {
      gradient.binding = bindingAttribute(wanted->second, func.getContext());
      results.push_back(gradient);
    }
  }
  return results;
}

/// One source, parsed in a context of its own.
class Compilation {
public:
  explicit Compilation(const Source &source)
      : name(source.name), context(makeRegistry(), MLIRContext::Threading::DISABLED) {
    checkText(source);
    context.printOpOnDiagnostic(false);
    context.getDiagEngine().registerHandler([this](Diagnostic &diagnostic) {
      if (diagnostic.getSeverity() != DiagnosticSeverity::Error)
        return;
      errors.push_back(at(diagnostic.getLocation(), "error: " + diagnostic.str()));
      for (Diagnostic &note : diagnostic.getNotes())
        errors.push_back(at(note.getLocation(), "note: " + note.str()));
    });
    llvm::SourceMgr sources;
    sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBufferCopy(source.text, name), SMLoc());
    module = parseSourceFile<ModuleOp>(sources, ParserConfig(&context, /*verifyAfterParse=*/false));
    check(success(static_cast<bool>(module)), Error::Kind::InvalidSpec);
    Block &body = *module->getBody();
    if (!llvm::hasSingleElement(body) ||
        !(isa<rec::FuncOp>(body.front()) ||
          (isa<gpu::GPUModuleOp>(body.front()) && attribute(kPlanAttribute))))
      throw Error(Error::Kind::InvalidSpec,
                  at(body.empty() ? module->getLoc() : body.back().getLoc(),
                     "error: a spec is one rec.func, or the output of `recurc compile --emit`"));
    func = dyn_cast<rec::FuncOp>(body.front());
    int count = 0;
    if (func)
      func.walk([&](Operation *op) {
        if (++count == kMostOps + 1)
          emitError(op->getLoc(), "a spec has at most ")
              << kMostOps << " ops; compute some values outside it";
      });
    check(success(count <= kMostOps && succeeded(verify(*module))), Error::Kind::InvalidSpec);
    auto isInternal = [](NamedAttribute x) { return x.getName().strref().starts_with("rec."); };
    if (func && (func.getStage() || llvm::any_of(func->getAttrs(), isInternal)))
      throw Error(Error::Kind::InvalidSpec,
                  at(func.getLoc(),
                     "error: a stage is not a spec; start again from the spec that it came from"));
  }

  [[nodiscard]] std::optional<Interface> interface() const {
    return func ? std::optional(interfaceOf(func)) : std::nullopt;
  }

  std::vector<PartSummary> summarize() {
    if (!func)
      throw Error(Error::Kind::Unsupported, name + " is below the chunk level; use its spec");
    context.loadAllAvailableDialects();
    check(normalize(func), Error::Kind::InvalidSpec);
    auto found = findAffineParts(func);
    if (auto *obstacle = std::get_if<Obstacle>(&found))
      throw cannotSplit(*obstacle);
    std::vector<PartSummary> summaries;
    for (StatePart &part : std::get<0>(found)) {
      PartSummary &summary = summaries.emplace_back(
          PartSummary{part.input ? part.input.getName().str() : "",
                      part.output ? part.output.getName().str() : "", part.mixed.str(),
                      part.period ? part.period.getValueAsDouble() : 0});
      OwningOpRef<rec::FuncOp> transition(func.clone());
      makeTransition(*transition, part, "transition");
      llvm::raw_string_ostream stream(summary.transition);
      transition.get()->print(stream, OpPrintingFlags().useLocalScope());
    }
    return summaries;
  }

  Compiled run(const Signature &signature, const CompileOptions &options, Level level) {
    context.loadAllAvailableDialects();
    std::optional<Target> found = findTarget(options, level);
    const Target *target = found ? &*found : nullptr;
    Location location = func ? func.getLoc() : module->getLoc();
    if (!func) {
      resume(options, level);
    } else {
      specialize(func, signature, options);
      check(verify(*module), Error::Kind::InvalidArgument);
      SmallVector<BoundTensor> results = resultsOf(func, signature, options.backward);
      check(normalize(func), Error::Kind::InvalidSpec);
      // The module is left with what the function is lowered to.
      func->remove();
      OwningOpRef<rec::FuncOp> specialized(func);
      makePlan({func, signature, options}, target, level);
      if (level <= Level::Chunk)
        return printStages();
      if (target != nullptr && !signature.indices.empty()) {
        module->push_back(func);
        scheduleIndexCheck(func, results, *target, plan);
        func->remove();
      }
      check(verify(*module));
      if (target == nullptr) {
        check(checkCodeSize(*module, location), Error::Kind::Unsupported);
        return {plan, take(emitHostObject(*module, options))};
      }
    }
    (*module)->setAttr(kTargetAttribute, StringAttr::get(&context, target->chip));
    auto runPass = [&](std::unique_ptr<Pass> pass) {
      PassManager passes(&context);
      passes.addPass(std::move(pass));
      check(passes.run(*module));
    };
    if (level > Level::Tile)
      runPass(createTileDistribute());
    if (level == Level::Code) {
      check(checkCodeSize(*module, location), Error::Kind::Unsupported);
      runPass(createGpuExpandMath());
      if (!target->vulkan)
        check(checkParameters(location, plan), Error::Kind::Unsupported);
      std::string code = take(target->vulkan ? emitSpirv(*module, plan, options.isForLoading)
                                             : emitPtx(*module, *target, plan));
      return {plan, code};
    }
    (*module)->setAttr(kPlanAttribute, StringAttr::get(&context, toJson(plan)));
    return printModule();
  }

private:
  [[nodiscard]] std::string at(Location location, const std::string &text) const {
    return located(location, name, text);
  }

  void check(LogicalResult result, Error::Kind kind = Error::Kind::Internal) const {
    if (failed(result))
      throw Error(kind, llvm::join(errors, "\n"));
  }

  [[nodiscard]] std::string take(FailureOr<std::string> code) const {
    check(code);
    return std::move(*code);
  }

  StringAttr attribute(StringRef key) { return (*module)->getAttrOfType<StringAttr>(key); }

  Compiled printModule() {
    Compiled compiled{plan};
    llvm::raw_string_ostream stream(compiled.output);
    module->print(stream);
    return compiled;
  }

  Compiled printStages() {
    Compiled compiled{plan};
    llvm::raw_string_ostream stream(compiled.output);
    for (auto stage : module->getOps<rec::FuncOp>()) {
      unbind(stage);
      check(verify(stage));
      stage->print(stream, OpPrintingFlags().useLocalScope());
      stream << "\n";
    }
    return compiled;
  }

  /// Empty for the CPU.
  static std::optional<Target> findTarget(const CompileOptions &options, Level level) {
    if (options.target == "cpu") {
      if (level == Level::Tile || level == Level::Gpu)
        throw Error(Error::Kind::InvalidArgument,
                    "the CPU has no tile or gpu level; choose a target such as sm_90a");
      return std::nullopt;
    }
    std::optional<Target> target = Target::find(options.target);
    if (!target) {
      auto chips = llvm::map_to_vector(Target::all(), [](const Target &x) { return x.chip; });
      throw Error(Error::Kind::Unsupported, "unknown target '" + options.target +
                                                "'; expected cpu, vulkan, " +
                                                llvm::join(chips, ", "));
    }
    if (options.doublePrecision)
      throw Error(Error::Kind::Unsupported, "f64 arithmetic runs on the CPU only");
    return target;
  }

  /// Takes up IR that an earlier compilation printed.
  void resume(const CompileOptions &options, Level level) {
    StringAttr chip = attribute(kTargetAttribute);
    if (!chip || chip != options.target || options.target == "cpu")
      throw Error(Error::Kind::InvalidArgument,
                  name + " was lowered for " + (chip ? chip.str() : "no target") + ", not " +
                      options.target + "; name that target, or start again from the spec");
    if (level < Level::Tile)
      throw Error(Error::Kind::InvalidArgument,
                  name + " is already below that level; start again from the spec");
    plan = planFromJson(attribute(kPlanAttribute).str());
  }

  void fallBack(const Obstacle &obstacle, const CompileOptions &options) {
    if (options.form == Form::Chunked || options.chunk != 0)
      throw Error(Error::Kind::Unsupported,
                  at(obstacle.location, "error: there is no chunked form: " + obstacle.reason +
                                            "; ask for the serial form, or leave the choice open"));
    std::string remark = at(obstacle.location, "remark: runs serially: " + obstacle.reason);
    if (!llvm::is_contained(plan.remarks, remark))
      plan.remarks.push_back(remark);
  }

  [[nodiscard]] Error cannotSplit(const Obstacle &obstacle) const {
    return {Error::Kind::Unsupported,
            at(obstacle.location, "error: time cannot be split: " + obstacle.reason)};
  }

  /// On a copy of the module, which replaces it if all goes well.
  std::optional<Obstacle> attempt(bool isChunked, Problem problem, const Target *chip,
                                  Level level) {
    OwningOpRef<ModuleOp> copy = module->clone();
    rec::FuncOp own = problem.func.clone();
    copy->push_back(own);
    Plan made = plan;
    Planner planner(own, problem.signature, problem.options, made);
    Target target = chip != nullptr ? *chip : Target{};
    if (int64_t limit = problem.options.sharedMemoryLimit - target.reservedBytes;
        problem.options.sharedMemoryLimit > 0 && limit < target.sharedBytes)
      target.sharedBytes = static_cast<int>(limit);
    bool isDone =
        succeeded(planner.makeStages(isChunked)) &&
        (level <= Level::Chunk || succeeded(planner.lower(chip != nullptr ? &target : nullptr)));
    if (planner.obstacle)
      return planner.obstacle;
    check(success(isDone), Error::Kind::Unsupported);
    module = std::move(copy);
    plan = made;
    return std::nullopt;
  }

  void chooseForm(const Problem &problem, const Target *target, Level level) {
    const CompileOptions &options = problem.options;
    Operation *recurrence = rec::findRecurrence(problem.func);
    bool isSerial = options.form == Form::Serial || options.form == Form::Decode;
    if (isSerial && options.chunk != 0)
      throw Error(Error::Kind::InvalidArgument, "the serial form has no chunks; drop one setting");
    if (isa<rec::ConvOp>(recurrence)) {
      if (options.form == Form::Chunked || options.chunk != 0)
        fallBack({recurrence->getLoc(), "a convolution streams its tokens"}, options);
    } else if (isStateless(problem.func) && (options.form == Form::Chunked || options.chunk != 0)) {
      fallBack({recurrence->getLoc(), "a step without states streams its tokens"}, options);
    } else if (!isSerial && level != Level::Rec) {
      std::optional<Obstacle> obstacle = attempt(true, problem, target, level);
      if (!obstacle)
        return;
      fallBack(*obstacle, options);
    }
    attempt(false, problem, target, level);
  }

  void makePlan(const Problem &problem, const Target *target, Level level) {
    if (problem.signature.indices.contains(kCheckpointSlots))
      if (std::optional<Obstacle> obstacle = findUnpooledState(func))
        throw Error(Error::Kind::Unsupported,
                    at(obstacle->location, "error: there are no checkpoints: " + obstacle->reason));
    Split split = problem.options.split;
    if (split != Split::Always)
      chooseForm(problem, target, level);
    if (split == Split::Never ||
        (split == Split::Optional && (level <= Level::Chunk || isStateless(problem.func))))
      return;
    std::optional<Obstacle> obstacle =
        planSegments(problem, plan, [&](const Problem &part) { chooseForm(part, target, level); });
    if (obstacle && split == Split::Always)
      throw cannotSplit(*obstacle);
  }

  std::string name;
  MLIRContext context;
  std::vector<std::string> errors;
  OwningOpRef<ModuleOp> module;
  /// As it was parsed. Null below the chunk level.
  rec::FuncOp func;
  Plan plan;
};

template <class Work>
auto withCompilation(const Source &source, Work work) {
  std::invoke_result_t<Work, Compilation &> result;
  runGuarded([&] {
    Compilation compilation(source);
    result = work(compilation);
  });
  return result;
}

} // namespace

Compiled compileMatrixProbe(const std::string &target) {
  MLIRContext context(makeRegistry(), MLIRContext::Threading::DISABLED);
  context.loadAllAvailableDialects();
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(&context));
  Compiled compiled;
  std::optional<Target> found = Target::find(target);
  FailureOr<std::string> code = failure();
  if (found)
    code = emitMatrixProbe(*module, *found, compiled.plan);
  if (failed(code))
    throw Error(Error::Kind::Internal, "cannot compile the probe for " + target);
  compiled.output = *code;
  return compiled;
}

std::optional<Interface> describe(const Source &source) {
  return withCompilation(source, [](Compilation &x) { return x.interface(); });
}

std::vector<PartSummary> summarize(const Source &source) {
  return withCompilation(source, [](Compilation &x) { return x.summarize(); });
}

Compiled compile(const Source &source, const Signature &signature, const CompileOptions &options,
                 Level level) {
  return withCompilation(source, [&](Compilation &x) { return x.run(signature, options, level); });
}

} // namespace recurc
