#pragma once

#include "mlir/IR/BuiltinOps.h"

namespace recurc {

struct HostOptions {
  /// For any x86-64-v3 processor, instead of this one.
  bool isPortable = false;
  /// Whether the kernels compute in f64.
  bool isDouble = false;
};

/// Compiles a module of CPU kernels, whose plan has been exported, to an object file.
mlir::FailureOr<std::string> emitHostObject(mlir::ModuleOp module, HostOptions options);

} // namespace recurc
