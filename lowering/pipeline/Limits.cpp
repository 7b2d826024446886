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

/// LLVM ends the process if its handlers return, and it cannot unwind, so a jump is the only way
/// back. What the compilation has allocated is lost.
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
  constexpr size_t kMostSpecBytes = 1 << 20, kMostLoweredBytes = 64 << 20;
  constexpr size_t kDeepest = 64;
  llvm::StringRef text = source.text;
  auto refuse = [&](const std::string &place, const std::string &reason) {
    throw Error(Error::Kind::InvalidSpec, source.name + place + ": error: " + reason);
  };
  if (text.starts_with("ML\xefR") || text.contains('\0'))
    refuse("", "this is not text in UTF-8; save the spec in that encoding");
  size_t most = text.contains(kLevelAttribute) ? kMostLoweredBytes : kMostSpecBytes;
  if (text.size() > most)
    refuse("", "it has more than " + std::to_string(most) + " bytes; shorten it");

  // The parser recurses for each open bracket, and for each sign in a row.
  std::string open;
  size_t signs = 0, line = 1;
  for (size_t i = 0; i < text.size(); ++i) {
    char letter = text[i];
    if (text.substr(i).starts_with("//")) {
      i = std::min(text.find_first_of("\n\r", i), text.size()) - 1;
    } else if (letter == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i)
        i += text[i] == '\\' ? 1 : 0;
    } else if (text.substr(i).starts_with("->")) {
      ++i;
    } else if (size_t kind = llvm::StringRef("([{<").find(letter); kind != llvm::StringRef::npos) {
      open.push_back(")]}>"[kind]);
    } else if (open.ends_with(letter)) {
      open.pop_back();
    }
    line += letter == '\n' ? 1 : 0;
    signs = letter == '-'                                      ? signs + 1
            : std::isalnum(static_cast<unsigned char>(letter)) ? 0
                                                               : signs;
    if (open.size() + signs > kDeepest)
      refuse(":" + std::to_string(line),
             "this nests more than " + std::to_string(kDeepest) + " deep; flatten it");
  }
}

mlir::LogicalResult checkOpCounts(mlir::ModuleOp module) {
  // Real steps have about a hundred ops. A stage of a backward pass has several for each of those.
  constexpr int kMostInSpec = 2048, kMostInStage = 16 * kMostInSpec;
  mlir::WalkResult result = module.walk<mlir::WalkOrder::PreOrder>([](rec::FuncOp func) {
    int most = func.isStage() ? kMostInStage : kMostInSpec, count = 0;
    func.walk([&](mlir::Operation *op) {
      if (++count == most + 1)
        emitError(op->getLoc(), "a spec has at most ")
            << most << " ops; compute some values outside it";
    });
    return count > most ? mlir::WalkResult::interrupt() : mlir::WalkResult::skip();
  });
  return mlir::failure(result.wasInterrupted());
}

#define GEN_PASS_DEF_CHECKCODESIZE
#include "lowering/pipeline/Passes.h.inc"

namespace {

/// At this size, compiling takes about a minute and a gigabyte.
constexpr int64_t kMostInstructions = 1'000'000;

int64_t estimateInstructions(mlir::Operation *op) {
  // A function such as tanh becomes a polynomial. A CPU's vector is cut into registers of 8 lanes,
  // and each instruction on those takes about twice as long to compile as one of a GPU.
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
    if (instructions <= kMostInstructions)
      return;
    emitError(getOperation().getBody()->front().getLoc(),
              "the kernels of this spec would have about ")
        << instructions << " instructions, and the limit is " << kMostInstructions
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
