// What keeps a spec from taking the host's stack, memory or time.
#pragma once

#include "lowering/pipeline/Compiler.h"

#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/STLFunctionalExtras.h"

namespace recurc {

/// The attribute that says at which level a module was printed. A spec has none.
inline constexpr llvm::StringLiteral kLevelAttribute = "recurc.level";

/// Throws on text that is too long or too deeply nested for the parser.
void checkText(const Source &source);

/// Fails, with a diagnostic, at a function with so many ops that the passes might overflow the
/// stack.
mlir::LogicalResult checkOpCounts(mlir::ModuleOp module);

/// Runs `work` on a thread with a stack that the passes cannot overflow, whatever the caller's is.
/// LLVM's fatal errors become exceptions.
void runGuarded(llvm::function_ref<void()> work);

} // namespace recurc
