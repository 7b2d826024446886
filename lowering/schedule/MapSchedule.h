// The numbers of a map's kernel, and the buffers that follow from them.
#pragma once

#include "dialect/contract/Plan.h"
#include "lowering/schedule/MapSteps.h"
#include "lowering/target/Target.h"

#include <variant>

namespace recurc::schedule {

/// The slots of the ring of gates. The role "sums" is the last to read a slot, a head behind the
/// roles with tiles, while the gates are a head ahead of those.
inline constexpr int kGateSlots = 3;
/// The slots of the ring of any other vector, and of an operand that another role reads in the
/// sweep.
inline constexpr int kHandOverSlots = 2;

/// Where a map divides its keys: those of a slice, and the tokens that its warps take at a time.
inline constexpr int kDividedSlice = kWarpsInWarpgroup * kRowsPerWarp, kBlockTokens = 16;
inline constexpr int kBlocksInChunk = kMapTokens / kBlockTokens;
/// Such a map stores a matrix between tokens as *bands* of 16 columns. Each block of sources but
/// the last has one. The blocks on the diagonal share one, and have another for each bit of a
/// token's number within its block.
inline constexpr int kBandsOfMatrix = kBlocksInChunk + std::countr_zero<unsigned>(kBlockTokens);
/// The lanes that hold one row of a fragment. Each has a part of the adjoint of a block's total.
inline constexpr int kLanesInRow = 4;

/// The fields of a `#plan.map`, and what follows from them.
struct MapSchedule {
  static MapSchedule of(plan::MapAttr attribute);
  [[nodiscard]] plan::MapAttr toAttribute(mlir::MLIRContext *context) const;

  int panel = 64, slice = 128, panelSlots = 2, keySlots = 2;
  bool usesTma = false;

  [[nodiscard]] int slices(const MapProblem &problem) const {
    return llvm::divideCeilSigned(problem.keys, slice);
  }
  [[nodiscard]] int paddedKeys(const MapProblem &problem) const { return slices(problem) * slice; }
  /// The length of the buffer in which the gates leave an invariant. It is padded to whole panels
  /// of rows or slices of keys, and then to a multiple of the warp that stores it.
  [[nodiscard]] int entriesOfInvariant(mlir::Value value, const MapProblem &problem) const {
    rec::AxisSet has = problem.axes.of(value);
    uint64_t entries = has.has(problem.key) ? paddedKeys(problem) : 1;
    if (has.has(problem.row))
      entries = llvm::alignTo(problem.rows, panel);
    return static_cast<int>(llvm::alignTo(entries, kWarpSize));
  }
  /// The keys in a block's buffers.
  [[nodiscard]] int heldKeys(const MapProblem &problem) const {
    return problem.dividesKeys() ? slice : paddedKeys(problem);
  }
  /// The keys on which a role computes at once, beside its accumulators.
  [[nodiscard]] int piece() const { return std::gcd(slice, 64); }
  /// The slots of an operand that another role reads.
  static int slotsOfOperand(mlir::Value value, const MapProblem &problem);
  /// The buffer of an input or an operand. Where the map divides its keys, the blocks of 16 tokens
  /// of an input along them lie side by side, so that a column picks one.
  [[nodiscard]] tile::BufferType bufferOf(mlir::Value value, mlir::Type element,
                                          const MapProblem &problem) const;
  /// Where the map divides its keys, the buffers of one band of a matrix between tokens, which is
  /// transposed; of the adjoint of a reader or a writer; and of those of the blocks' totals.
  [[nodiscard]] static tile::BufferType bandBuffer(const MapProblem &problem);
  [[nodiscard]] static tile::BufferType adjointBuffer(const MapProblem &problem);
  [[nodiscard]] static tile::BufferType totalsBuffer(const MapProblem &problem);
  /// The slots of the ring of the inputs with this period.
  [[nodiscard]] int slotsOf(MapPeriod period, const MapProblem &problem,
                            const MapSteps &steps) const;
  /// The buffer through which a tile passes on its way to an output, so that each thread can store
  /// 16 contiguous bytes. Null if it goes straight from the registers.
  [[nodiscard]] tile::BufferType stagingOf(rec::OutputOp output, const MapProblem &problem) const;
  /// An upper bound on the kernel's shared memory.
  [[nodiscard]] int sharedBytes(const MapProblem &problem, const MapSteps &steps) const;
};

struct MapChoice {
  MapSchedule schedule;
  /// Whether the kernel will need more registers than its roles have.
  bool spills = false;
};

/// Has a map multiply in f32 with 0 · NaN = 0, in merged roles.
void makeCareful(rec::FuncOp func);

/// The best schedule of a map on this target, or the reason why it has none.
std::variant<MapChoice, Obstacle> chooseMapSchedule(rec::FuncOp func, const Target &target);

/// Gives a stage with a map its variant, or says why no schedule fits the target. The stage's
/// function is left for the caller to erase.
std::optional<Obstacle> addMapVariant(plan::StageOp stage, const Target &target);

} // namespace recurc::schedule
