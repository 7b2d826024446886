#include "lowering/pipeline/Limits.h"

#include "dialect/contract/Error.h"
#include "dialect/rec/RecOps.h"
#include "lowering/pipeline/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/ErrorHandling.h"

#include <csetjmp>
#include <mutex>
#include <pthread.h>

namespace recurc {
namespace {

struct Task {
  llvm::function_ref<void()> work;
  std::exception_ptr failure;
  std::jmp_buf escape;
};

thread_local Task *currentTask = nullptr;

/// Leaves the current task from inside one of LLVM's error handlers. LLVM ends the process if a
/// handler returns, and is built without exceptions, so `longjmp` is the only way out. No
/// destructors run, so the compilation's memory is leaked. On any other thread, this does nothing.
void abandon(std::exception_ptr failure) {
  if (currentTask == nullptr)
    return;
  currentTask->failure = std::move(failure);
  std::longjmp(currentTask->escape, 1);
}

void installHandlers() {
  llvm::install_fatal_error_handler([](void *, const char *reason, bool) {
    abandon(std::make_exception_ptr(
        Error(Error::Kind::Internal, std::string("LLVM gave up: ") + reason)));
    std::fprintf(stderr, "LLVM error: %s\n", reason);
  });
  llvm::install_bad_alloc_error_handler([](void *, const char *, bool) {
    abandon(std::make_exception_ptr(std::bad_alloc()));
    throw std::bad_alloc();
  });
}

void *runTask(void *task) {
  currentTask = static_cast<Task *>(task);
  if (setjmp(currentTask->escape) != 0)
    return nullptr;
  try {
    currentTask->work();
  } catch (...) {
    currentTask->failure = std::current_exception();
  }
  return nullptr;
}

} // namespace

void checkText(const Source &source) {
  constexpr size_t kMaxSpecBytes = 1 << 20, kMaxLoweredBytes = 64 << 20;
  constexpr size_t kMaxNesting = 64;
  llvm::StringRef text = source.text;
  auto refuse = [&](const std::string &place, const std::string &reason) {
    throw Error(Error::Kind::InvalidSpec, source.name + place + ": error: " + reason);
  };
  // MLIR's parser would take text that starts with this magic number as bytecode.
  if (text.starts_with("ML\xefR") || text.contains('\0'))
    refuse("", "this is not text in UTF-8; save the spec in that encoding");
  size_t limit = text.contains(kLevelAttribute) ? kMaxLoweredBytes : kMaxSpecBytes;
  if (text.size() > limit)
    refuse("", "it has more than " + std::to_string(limit) + " bytes; shorten it");

  // The parser recurses once for each open bracket, and once for each minus sign in a row, as in `-
  // - - x`. Brackets in comments and strings do not count, nor does the `>` of an arrow.
  constexpr llvm::StringLiteral kOpeners = "([{<", kClosers = ")]}>";
  std::string expectedClosers;
  size_t signs = 0, line = 1;
  for (size_t i = 0; i < text.size(); ++i) {
    char letter = text[i];
    if (text.substr(i).starts_with("//")) {
      i = std::min(text.find_first_of("\n\r", i), text.size()) - 1;
    } else if (letter == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i)
        if (text[i] == '\\')
          ++i;
    } else if (text.substr(i).starts_with("->")) {
      ++i;
    } else if (kOpeners.contains(letter)) {
      expectedClosers.push_back(kClosers[kOpeners.find(letter)]);
    } else if (expectedClosers.ends_with(letter)) {
      expectedClosers.pop_back();
    }
    if (letter == '\n')
      ++line;
    if (letter == '-')
      ++signs;
    else if (std::isalnum(static_cast<unsigned char>(letter)))
      signs = 0;
    if (expectedClosers.size() + signs > kMaxNesting)
      refuse(":" + std::to_string(line),
             "this nests more than " + std::to_string(kMaxNesting) + " deep; flatten it");
  }
}

mlir::LogicalResult checkOpCounts(mlir::ModuleOp module) {
  // Real steps have about a hundred ops. A stage of a backward pass has several for each of those.
  constexpr int kMaxOpsInSpec = 2048, kMaxOpsInStage = 16 * kMaxOpsInSpec;
  mlir::WalkResult result = module.walk<mlir::WalkOrder::PreOrder>([](rec::FuncOp func) {
    int limit = func.isStage() ? kMaxOpsInStage : kMaxOpsInSpec, count = 0;
    func.walk([&](mlir::Operation *op) {
      ++count;
      if (count == limit + 1) // report only the first op past the limit
        emitError(op->getLoc(), "a spec has at most ")
            << limit << " ops; compute some values outside it";
    });
    return count > limit ? mlir::WalkResult::interrupt() : mlir::WalkResult::skip();
  });
  return mlir::failure(result.wasInterrupted());
}

#define GEN_PASS_DEF_CHECKCODESIZE
#include "lowering/pipeline/Passes.h.inc"

namespace {

/// At this size, compiling takes about a minute and a gigabyte.
constexpr int64_t kMaxInstructions = 1'000'000;

int64_t estimateInstructions(mlir::Operation *op) {
  // A math function such as tanh is expanded into a polynomial. On the CPU, a vector op becomes one
  // instruction for each 8 lanes. Each of those takes about twice as long to compile as a GPU's
  // instruction, so it is counted as one for each 4 lanes.
  constexpr int64_t kInstructionsInFunction = 24, kLanesInInstruction = 4;
  int64_t count = isa<mlir::math::MathDialect>(op->getDialect()) ? kInstructionsInFunction : 1;
  if (op->getNumResults() == 1)
    if (auto vector = dyn_cast<mlir::VectorType>(op->getResult(0).getType()))
      count *= llvm::divideCeilSigned(vector.getNumElements(), kLanesInInstruction);
  return count;
}

struct CheckCodeSize : impl::CheckCodeSizeBase<CheckCodeSize> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    int64_t instructions = 0;
    getOperation().walk([&](mlir::Operation *op) { instructions += estimateInstructions(op); });
    if (instructions <= kMaxInstructions)
      return;
    emitError(getOperation().getBody()->front().getLoc(),
              "the kernels of this spec would have about ")
        << instructions << " instructions, and the limit is " << kMaxInstructions
        << "; compute some values outside it, or use smaller feature sizes";
    signalPassFailure();
  }
};

} // namespace

void runGuarded(llvm::function_ref<void()> work) {
  constexpr size_t kStackBytes = 64 << 20;
  static std::once_flag installed;
  std::call_once(installed, installHandlers);
  Task task{work};
  pthread_attr_t attributes;
  pthread_t thread{};
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  int status = pthread_create(&thread, &attributes, runTask, &task);
  pthread_attr_destroy(&attributes);
  if (status != 0)
    throw std::bad_alloc();
  pthread_join(thread, nullptr);
  if (task.failure)
    std::rethrow_exception(task.failure);
}

} // namespace recurc
