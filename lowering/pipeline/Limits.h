// Limits that keep a huge or malformed spec from exhausting the stack, memory or time of the
// process that compiles it.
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

/// Runs `work` on a new thread and waits for it. The passes recurse along chains of ops, and the
/// caller's stack may be small, so that thread has one that is sized for the limits above. LLVM's
/// fatal errors become exceptions, instead of ending the process.
void runGuarded(llvm::function_ref<void()> work);

} // namespace recurc
