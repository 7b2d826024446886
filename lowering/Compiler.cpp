#include "lowering/Compiler.h"

#include "dialect/chunk/ChunkOps.h"
#include "dialect/contract/Error.h"
#include "lowering/Backends.h"
#include "lowering/Registration.h"
#include "lowering/chunk/Passes.h"
#include "lowering/gpu/Target.h"
#include "lowering/rec/Passes.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;

namespace recurc {
namespace {

constexpr StringLiteral kPlanAttribute = "recurc.plan", kTargetAttribute = "recurc.target";

DialectRegistry makeRegistry() {
  DialectRegistry registry;
  registerDialects(registry);
  return registry;
}

/// One source, parsed in a context of its own.
class Compilation {
public:
  explicit Compilation(const Source &source)
      : name(source.name), context(makeRegistry(), MLIRContext::Threading::DISABLED) {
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
    module = parseSourceFile<ModuleOp>(sources, &context);
    check(success(static_cast<bool>(module)), Error::Kind::InvalidSpec);
    Block &body = *module->getBody();
    if (!llvm::hasSingleElement(body) ||
        !(isa<rec::FuncOp>(body.front()) ||
          (isa<gpu::GPUModuleOp>(body.front()) && attribute(kPlanAttribute))))
      throw Error(Error::Kind::InvalidSpec,
                  at(body.empty() ? module->getLoc() : body.back().getLoc(),
                     "error: a spec is one rec.func, or the output of `recurc compile --emit`"));
    func = dyn_cast<rec::FuncOp>(body.front());
  }

  [[nodiscard]] std::optional<Interface> interface() const {
    return func ? std::optional(interfaceOf(func)) : std::nullopt;
  }

  Compiled run(const Signature &signature, const CompileOptions &options, Level level) {
    context.loadAllAvailableDialects();
    const Target *target = findTarget(options, level);
    if (!func) {
      resume(options, level);
    } else {
      specialize(func, signature);
      check(verify(*module), Error::Kind::InvalidArgument);
      check(normalize(func), Error::Kind::InvalidSpec);
      chooseForm(options, level);
      if (level <= Level::Chunk) {
        unbind(func);
        return print(func);
      }
      if (target == nullptr) {
        check(lowerToCpu(func, options, plan), Error::Kind::Unsupported);
        check(verify(*module));
        return {plan, take(emitHostObject(*module, options))};
      }
      schedule(*target, options);
      check(verify(*module));
    }
    if (level > Level::Tile) {
      check(distributeTiles(*module, *target));
      check(verify(*module));
    }
    if (level == Level::Code)
      return {plan, take(emitPtx(*module, *target, plan))};
    (*module)->setAttr(kTargetAttribute, StringAttr::get(&context, target->chip));
    (*module)->setAttr(kPlanAttribute, StringAttr::get(&context, toJson(plan)));
    return print(*module);
  }

private:
  [[nodiscard]] std::string at(Location location, const std::string &text) const {
    auto place = location->findInstanceOf<FileLineColLoc>();
    if (!place || place.getLine() == 0)
      return name + ":1:1: " + text;
    return place.getFilename().str() + ":" + std::to_string(place.getLine()) + ":" +
           std::to_string(place.getColumn()) + ": " + text;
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

  Compiled print(Operation *op) const {
    Compiled compiled{plan};
    llvm::raw_string_ostream stream(compiled.output);
    op->print(stream, func ? OpPrintingFlags().useLocalScope() : OpPrintingFlags());
    stream << "\n";
    return compiled;
  }

  /// Null for the CPU.
  static const Target *findTarget(const CompileOptions &options, Level level) {
    if (options.target == "cpu") {
      if (level == Level::Tile || level == Level::Gpu)
        throw Error(Error::Kind::InvalidArgument,
                    "the CPU has no tile or gpu level; choose a target such as sm_90a");
      return nullptr;
    }
    const Target *target = Target::find(options.target);
    if (target == nullptr) {
      auto chips = llvm::map_to_vector(Target::all(), [](const Target &x) { return x.chip; });
      throw Error(Error::Kind::Unsupported, "unknown target '" + options.target +
                                                "'; expected cpu, " + llvm::join(chips, ", "));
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
    plan.remarks.push_back(at(obstacle.location, "remark: runs serially: " + obstacle.reason));
  }

  void serialize() {
    plan.form = "serial";
    if (isa<chunk::LoopOp>(rec::findRecurrence(func))) {
      serializeChunks(func);
      check(normalize(func));
    }
  }

  void chooseForm(const CompileOptions &options, Level level) {
    Operation *recurrence = rec::findRecurrence(func);
    if (options.form == Form::Serial && options.chunk != 0)
      throw Error(Error::Kind::InvalidArgument, "the serial form has no chunks; drop one setting");
    if (isa<rec::ConvOp>(recurrence)) {
      if (options.form == Form::Chunked || options.chunk != 0)
        fallBack({recurrence->getLoc(), "a convolution streams its tokens"}, options);
      plan.form = "streaming";
      return;
    }
    if (options.form == Form::Serial || level == Level::Rec)
      return serialize();
    if (isa<rec::ScanOp>(recurrence)) {
      if (std::optional<Obstacle> obstacle = deriveChunks(func)) {
        fallBack(*obstacle, options);
        return serialize();
      }
      check(normalize(func));
    }
    hoistScales(func);
    check(normalize(func));
    check(verify(*module));
    plan.form = "chunked";
  }

  void schedule(const Target &chip, const CompileOptions &options) {
    Target target = chip;
    if (options.sharedMemoryLimit > 0 && options.sharedMemoryLimit < target.sharedBytes)
      target.sharedBytes = static_cast<int>(options.sharedMemoryLimit);
    if (plan.form == "chunked") {
      if (std::optional<Obstacle> obstacle = scheduleChunks(func, target, options, plan)) {
        fallBack(*obstacle, options);
        serialize();
      }
    }
    if (plan.form == "serial")
      check(scheduleSerial(func, target, plan), Error::Kind::Unsupported);
    else if (plan.form == "streaming")
      check(scheduleStream(func, target, plan), Error::Kind::Unsupported);
    func = {};
  }

  std::string name;
  MLIRContext context;
  std::vector<std::string> errors;
  OwningOpRef<ModuleOp> module;
  /// Null below the chunk level.
  rec::FuncOp func;
  Plan plan;
};

} // namespace

std::optional<Interface> describe(const Source &source) { return Compilation(source).interface(); }

Compiled compile(const Source &source, const Signature &signature, const CompileOptions &options,
                 Level level) {
  return Compilation(source).run(signature, options, level);
}

} // namespace recurc
