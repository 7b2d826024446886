// The headers that nearly every file of lowering/ needs, precompiled once. Compiling our dialects'
// headers would otherwise add three seconds to each file. clang-tidy does not check precompiled
// code, so add a project header only if a source in dialect/ includes it, and so has it checked.
#pragma once

#include "dialect/Upstream.h"
#include "dialect/chunk/ChunkOps.h"
#include "dialect/plan/PlanOps.h"
#include "dialect/rec/RecOps.h"
#include "dialect/tile/TileOps.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"
