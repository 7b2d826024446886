#pragma once

#include "dialect/rec/RecOps.h"

#include "mlir/IR/OpImplementation.h"

#include "dialect/plan/PlanDialect.h.inc"
#include "dialect/plan/PlanEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialect/plan/PlanAttrs.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/plan/PlanTypes.h.inc"
#define GET_OP_CLASSES
#include "dialect/plan/PlanOps.h.inc"

namespace recurc::plan {

/// The dialect's description in PlanAttrs.td says what each of these means.
inline constexpr llvm::StringLiteral kSignatureAttribute = "plan.signature",
                                     kOptionsAttribute = "plan.options",
                                     kRemarksAttribute = "plan.remarks";
inline constexpr llvm::StringLiteral kIndicesAttribute = "plan.indices",
                                     kDecodeAttribute = "plan.decode",
                                     kNarrowAttribute = "plan.narrow",
                                     kPartialAttribute = "plan.partial",
                                     kCancelsAttribute = "plan.cancels",
                                     kSegmentsAttribute = "plan.segments",
                                     kSubtokensAttribute = "plan.subtokens",
                                     kListedAttribute = "plan.listed",
                                     kWorkAttribute = rec::kWorkAttribute,
                                     kTransposedAttribute = "plan.transposed",
                                     kPassedAttribute = "plan.passed",
                                     kAddedAttribute = "plan.added",
                                     kWatchedAttribute = "plan.watched",
                                     kSampledAttribute = "plan.sampled",
                                     kResultAttribute = "plan.result",
                                     kRepeatedAttribute = "plan.repeated",
                                     kPrecisionAttribute = "plan.precision",
                                     kChunkingAttribute = "plan.chunking";

/// Whether a tensor lies in the workspace. Otherwise it is the caller's.
inline bool isBufferName(llvm::StringRef tensor) { return tensor.contains('~'); }
/// Whether a `rec.output` within the op is one of the caller's tensors.
bool writesCallersTensor(mlir::Operation *op);

/// Null if none of the buffers has this name, as for a tensor of the caller's.
BufferOp findBuffer(mlir::ValueRange buffers, llvm::StringRef name);
/// The buffers whose names start with `prefix`, of the stage that contains `op`.
llvm::SmallVector<BufferOp> findBuffers(mlir::Operation *op, llvm::StringRef prefix);

/// Those of the module that is or contains `op`, or the defaults.
OptionsAttr optionsOf(mlir::Operation *op);

/// Each is null until its pass has run.
inline PrecisionAttr precisionOf(rec::FuncOp func) {
  return func->getAttrOfType<PrecisionAttr>(kPrecisionAttribute);
}
inline ChunkingAttr chunkingOf(rec::FuncOp func) {
  return func->getAttrOfType<ChunkingAttr>(kChunkingAttribute);
}

/// How many of the function's tokens stand for one of the caller's.
inline int subtokensOf(rec::FuncOp func) {
  auto count = func->getAttrOfType<mlir::IntegerAttr>(kSubtokensAttribute);
  return count ? static_cast<int>(count.getInt()) : 1;
}

/// Whether the function's products take f16 operands that are first scaled into that type's range.
bool scalesOperands(rec::FuncOp func);

/// The fields of a `#plan.work`. A function without one has these defaults.
struct Work {
  static Work of(rec::FuncOp func);
  void applyTo(rec::FuncOp func) const;

  bool reverse = false;
  int span = 0;
  bool parallel = false;
  int overSpans = 0;
  bool overSegments = false;
  int replayed = 0;
  mlir::StringAttr rows;
  bool twoParts = false;
  bool mirrored = false;
};

/// Whether the function is a map over chunks: a `chunk.loop` that takes its spans in parallel.
bool isChunkMap(rec::FuncOp func);

} // namespace recurc::plan
