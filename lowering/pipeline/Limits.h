// What keeps a spec from taking the host's stack, memory or time.
#pragma once

#include "lowering/pipeline/Compiler.h"

#include "mlir/IR/Operation.h"
#include "llvm/ADT/STLFunctionalExtras.h"

namespace recurc {

/// Real steps have about a hundred.
inline constexpr int kMostOps = 2048;

/// Throws on text that is too long or too deeply nested for the parser.
void checkText(const Source &source);

/// Fails with a diagnostic at `spec` if the kernels would take LLVM minutes or gigabytes. Few ops
/// can do that, since each is repeated for every register of its value and in every pass.
mlir::LogicalResult checkCodeSize(mlir::Operation *kernels, mlir::Location spec);

/// Runs `work` on a thread with a stack that the passes cannot overflow, whatever the caller's is.
/// LLVM's fatal errors become exceptions.
void runGuarded(llvm::function_ref<void()> work);

} // namespace recurc
