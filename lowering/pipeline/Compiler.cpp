// The driver: it parses a source, runs the pipeline on it, and turns diagnostics into exceptions.
#include "lowering/pipeline/Compiler.h"

#include "lowering/pipeline/Limits.h"
#include "lowering/pipeline/Pipeline.h"
#include "lowering/pipeline/Registration.h"
#include "lowering/pipeline/Request.h"
#include "lowering/plan/Launches.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/split/StateParts.h"
#include "lowering/target/cpu/Host.h"
#include "lowering/target/llvm/CodeGen.h"
#include "lowering/target/nvidia/EmitPtx.h"
#include "lowering/target/spirv/EmitSpirv.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassInstrumentation.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;

namespace recurc {
namespace {

/// By Level. Code is not IR.
constexpr std::array<StringLiteral, 5> kLevelNames{"rec", "chunk", "plan", "tile", "gpu"};

DialectRegistry makeRegistry() {
  DialectRegistry registry;
  registerDialects(registry);
  return registry;
}

/// Notes the name of a pass that fails.
struct FailureWatcher : PassInstrumentation {
  explicit FailureWatcher(std::string &name) : name(name) {}

  void runAfterPassFailed(Pass *pass, Operation *) override { name = pass->getArgument(); }

  std::string &name;
};

/// The function of a plan that is one stage as a spec could have it, or null.
rec::FuncOp findPlainStage(ModuleOp module) {
  auto program = *module.getOps<plan::ProgramOp>().begin();
  if (program.getKind() != plan::ProgramKind::Whole || !llvm::hasSingleElement(*program.getBody()))
    return {};
  rec::FuncOp func = cast<plan::StageOp>(program.getBody()->front()).getFunction();
  return func->hasAttr(plan::kWorkAttribute) ? rec::FuncOp() : func;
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
    classify();
    check(checkOpCounts(*module), Error::Kind::InvalidSpec);
    check(verify(*module), Error::Kind::InvalidSpec);
  }

  [[nodiscard]] std::optional<Interface> interface() const {
    return spec ? std::optional(interfaceOf(spec)) : std::nullopt;
  }

  std::vector<PartSummary> summarize() {
    if (!spec)
      throw Error(Error::Kind::Unsupported, name + " is below the chunk level; use its spec");
    context.loadAllAvailableDialects();
    check(normalize(spec), Error::Kind::InvalidSpec);
    auto found = findAffineParts(spec);
    if (auto *obstacle = std::get_if<Obstacle>(&found))
      throw Error(Error::Kind::Unsupported,
                  at(obstacle->location, "error: time cannot be split: " + obstacle->reason));
    std::vector<PartSummary> summaries;
    for (StatePart &part : std::get<0>(found)) {
      PartSummary &summary = summaries.emplace_back(
          PartSummary{part.input ? part.input.getName().str() : "",
                      part.output ? part.output.getName().str() : "", part.mixed.str(),
                      part.period ? part.period.getValueAsDouble() : 0});
      OwningOpRef<rec::FuncOp> transition(spec.clone());
      makeTransition(*transition, part, "transition");
      llvm::raw_string_ostream stream(summary.transition);
      transition.get()->print(stream, OpPrintingFlags().useLocalScope());
    }
    return summaries;
  }

  Compiled run(const Signature &signature, const CompileOptions &options, Level level) {
    context.loadAllAvailableDialects();
    std::optional<Target> target = findTarget(options, level);
    if (spec)
      recordRequest(*module, signature, optionsFor(options, level));
    else
      checkResumption(options, level);
    Location location = module->getBody()->front().getLoc();
    bool isDouble = plan::optionsOf(*module).getF64();
    runPasses(level, /*isCpu=*/!target);
    if (level != Level::Code)
      return print(level);

    Plan plan = planFromJson(attribute(kExportedPlanAttribute).str());
    std::string code;
    if (!target) {
      code = take(emitHostObject(*module, {options.isPortable, isDouble}));
    } else if (target->vulkan) {
      code = take(emitSpirv(*module, plan, options.isForLoading));
    } else {
      check(checkParameters(location, plan), Error::Kind::Unsupported);
      code = take(emitPtx(*module, *target, plan));
    }
    return {plan, code};
  }

private:
  [[nodiscard]] std::string at(Location location, const std::string &text) const {
    return located(location, name, text);
  }

  void check(LogicalResult result, Error::Kind kind = Error::Kind::Internal) const {
    if (failed(result))
      throw Error(kind, llvm::join(errors, "\n"));
  }

  template <class Result>
  [[nodiscard]] Result take(FailureOr<Result> result) const {
    check(result);
    return std::move(*result);
  }

  StringAttr attribute(StringRef key) { return (*module)->getAttrOfType<StringAttr>(key); }

  /// Sets either `spec` or `printedLevel`.
  void classify() {
    Block &body = *module->getBody();
    if (llvm::hasSingleElement(body))
      spec = dyn_cast<rec::FuncOp>(body.front());
    auto isOfPlan = [](NamedAttribute x) { return x.getName().strref().starts_with("plan."); };
    auto isMarked = [&](Operation *op) {
      return llvm::any_of(op->getDiscardableAttrs(), isOfPlan) ? WalkResult::interrupt()
                                                               : WalkResult::advance();
    };
    if (spec && spec.walk(isMarked).wasInterrupted())
      throw Error(Error::Kind::InvalidSpec,
                  at(spec.getLoc(),
                     "error: a stage is not a spec; start again from the spec that it came from"));
    if (spec)
      return;
    StringAttr written = attribute(kLevelAttribute);
    const auto *found = llvm::find(kLevelNames, written ? written.getValue() : "");
    if (found == kLevelNames.end() || module->getOps<plan::ProgramOp>().empty())
      throw Error(Error::Kind::InvalidSpec,
                  at(body.empty() ? module->getLoc() : body.back().getLoc(),
                     "error: a spec is one rec.func, or the output of `recurc compile --emit`"));
    printedLevel = static_cast<Level>(found - kLevelNames.begin());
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

  /// The `rec` level shows the serial form, and neither it nor the chunk level shows optional
  /// segments.
  static CompileOptions optionsFor(CompileOptions options, Level level) {
    bool isSerial = options.form == Form::Serial || options.form == Form::Decode;
    if (isSerial && options.chunk != 0)
      throw Error(Error::Kind::InvalidArgument, "the serial form has no chunks; drop one setting");
    if (level == Level::Rec && !isSerial) {
      options.form = Form::Serial;
      options.chunk = 0;
    }
    if (level <= Level::Chunk && options.split == Split::Optional)
      options.split = Split::Never;
    return options;
  }

  /// Whether IR that an earlier compilation printed can be taken on to this level.
  void checkResumption(const CompileOptions &options, Level level) {
    StringAttr chip = attribute(kTargetAttribute);
    if (!chip || chip != options.target)
      throw Error(Error::Kind::InvalidArgument,
                  name + " was lowered for " + (chip ? chip.str() : "no target") + ", not " +
                      options.target + "; name that target, or start again from the spec");
    if (level < printedLevel)
      throw Error(Error::Kind::InvalidArgument,
                  name + " is already below that level; start again from the spec");
  }

  void runPasses(Level level, bool isCpu) {
    PassManager passes(&context);
    std::string failedPass;
    passes.addInstrumentation(std::make_unique<FailureWatcher>(failedPass));
    buildPipeline(passes, printedLevel, level, isCpu);
    LogicalResult result = passes.run(*module);
    check(result, kindOfFailure(failedPass));
  }

  Compiled print(Level level) {
    Compiled compiled{take(exportPlan(*module))};
    llvm::raw_string_ostream stream(compiled.output);
    if (rec::FuncOp func = spec && level <= Level::Chunk ? findPlainStage(*module) : nullptr) {
      unbind(func);
      func->print(stream, OpPrintingFlags().useLocalScope());
      stream << "\n";
      return compiled;
    }
    StringRef levelName = kLevelNames[static_cast<size_t>(level)];
    (*module)->setAttr(kLevelAttribute, StringAttr::get(&context, levelName));
    module->print(stream);
    return compiled;
  }

  std::string name;
  MLIRContext context;
  std::vector<std::string> errors;
  OwningOpRef<ModuleOp> module;
  /// The source's function, if it is a spec. The passes replace it.
  rec::FuncOp spec;
  /// Otherwise, the level that the source was printed at.
  std::optional<Level> printedLevel;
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

std::string hostDescription() { return hostMachine().processor + " " + hostMachine().features; }

} // namespace recurc
