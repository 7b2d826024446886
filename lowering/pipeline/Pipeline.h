#pragma once

#include "dialect/contract/Error.h"
#include "lowering/pipeline/Compiler.h"

#include "mlir/Pass/PassManager.h"

namespace recurc {

/// Adds the passes that take a module down to the level `to`. The module is at the level `from`, or
/// without one it holds a spec, its `plan.signature` and its `plan.options`. For Level::Code, what
/// is left is the translation to PTX, SPIR-V or an object file.
void buildPipeline(mlir::OpPassManager &passes, std::optional<Level> from, Level to, bool isCpu);

/// Whose fault it is if the pass with this name fails.
Error::Kind kindOfFailure(llvm::StringRef pass);

/// Makes every pass known by its name, for `recurc-opt`.
void registerPasses();

} // namespace recurc
