// The numbers of a map's kernel, and the buffers that follow from them.
#pragma once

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
  /// The keys on which a role computes at once, beside its accumulators.
  [[nodiscard]] int piece() const { return std::gcd(slice, 64); }
  /// The buffer of an input or an operand.
  [[nodiscard]] tile::BufferType bufferOf(mlir::Value value, mlir::Type element,
                                          const MapProblem &problem) const;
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

/// The best schedule of a map on this target, or the reason why it has none.
std::variant<MapChoice, Obstacle> chooseMapSchedule(rec::FuncOp func, const Target &target);

/// Gives a stage with a map its variant, or says why no schedule fits the target. The stage's
/// function is left for the caller to erase.
std::optional<Obstacle> addMapVariant(plan::StageOp stage, const Target &target);

} // namespace recurc::schedule
