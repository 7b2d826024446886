// A map over chunks as a GPU sees it. Its states are inputs, [row, key], and its other values have
// at most one of those axes. A block holds a chunk's tokens along all the keys, and makes one
// *sweep* along the rows, a panel at a time. A value's role follows from its axes:
//
//     role    warps   computes
//     gates   1       vectors along T that depend on no sum, such as the products of a decay
//     pairs   4       tiles along the rows, matrices between tokens, and their sums
//     keys    4       tiles along the keys, and their sums
//     sums    1       the other vectors along T
//
// The keys also take some sums along the rows, where the pairs would have more to do. A fifth role
// only loads. Roles pass values to one another through shared memory.
//
// A map with a `chunk.decay_adjoint` *divides its keys*. A block then holds only its own slice of
// them, and its tiles along the keys are transposed: each warp has 16 keys and all the tokens, so
// that products of decays stay within a warp. Both warpgroups work on those tiles, one after the
// other. The first takes what passes *across* blocks of 16 tokens, and the second, a head behind,
// what stays *within* each.
#pragma once

#include "dialect/chunk/ChunkOps.h"
#include "dialect/plan/PlanOps.h"
#include "dialect/rec/Axes.h"
#include "lowering/schedule/ChunkProblem.h"

namespace recurc::schedule {

enum class MapRole { Load, Gates, Pairs, Keys, Sums };

/// What a value is, by its axes.
enum class MapShape {
  Invariant, ///< the same for every chunk; whoever needs it reads it from device memory
  Vector,    ///< along T, or one number for the chunk or for each of its keys
  Matrix,    ///< between tokens
  ByRow,     ///< [T, row]
  ByKey,     ///< [T, key]
  ByAngle,   ///< [T, angle], with an angle for each pair of keys
  State,     ///< [row, key]
  Other,     ///< nothing that the kernel can hold
};

/// How often a block loads an input.
enum class MapPeriod { Strip, Head, Panel };

/// A product of tokens with a state.
struct StateProduct {
  mlir::Value tokens, state;
};

class MapProblem {
public:
  /// For a map that has its precision.
  MapProblem(rec::FuncOp func, const Target &target);

  [[nodiscard]] bool dividesKeys() const { return static_cast<bool>(decayAdjoint); }
  /// For a map that divides its keys: its readers and writers, and its matrices that are not zero.
  [[nodiscard]] int decayedTiles() const;
  [[nodiscard]] int decayedMatrices() const;
  MapShape shapeOf(mlir::Value value) const;
  MapPeriod periodOf(mlir::Value input) const;
  /// The role that computes a vector.
  MapRole roleOfVector(mlir::Value vector) const;
  /// Whether the vector is a sum of tiles, and not computed from other vectors.
  bool isTileSum(mlir::Value vector) const;
  /// Whether the op of this value sums along the rows, so that the sweep accumulates it.
  bool sumsRows(mlir::Value value) const;
  /// Whether it is known only after the sweep.
  bool isLate(mlir::Value value) const;
  std::optional<StateProduct> stateProductOf(mlir::Value value) const;
  /// For Σ S ⊙ S′ over both axes, the inner of its two sums. Where the map divides its keys, that
  /// sum is along the rows alone. Otherwise null.
  rec::ContractOp stateDotOf(mlir::Value value) const;
  /// Whether the tensor cores compute this tile from tokens.
  bool isProduct(mlir::Value value) const;
  /// How many products a tile along the rows takes for each panel, or a sum of such tiles.
  int productsIn(mlir::Value value) const;
  /// What the buffer of an input holds.
  [[nodiscard]] mlir::Type elementOf(mlir::Value input) const;
  /// Whether the value is an input that the tensor cores can take as it is stored.
  bool isStoredOperand(mlir::Value value) const;
  /// Whether the value is a dot product of two 16-bit tiles that lie in shared memory: inputs, or
  /// the two operands of a pair along the keys, whose diagonal it then equals.
  bool dotsOperands(mlir::Value sum) const;
  /// The pair of which this sum along the rows is the diagonal, or null. The sweep then need not
  /// compute the sum apart.
  chunk::PairOp pairWithDiagonal(mlir::Value sum) const;
  /// Whether a matrix is known to be zero above its diagonal. Elsewhere those entries are finite,
  /// but mean nothing.
  bool isZeroAbove(mlir::Value matrix) const;
  /// What the value holds past the end of an axis.
  Padding paddingOf(mlir::Value value, rec::Axis axis) const;
  /// Whether the output has an entry for each strip of heads, whose values are summed in an
  /// accumulator; and whether each head adds to that entry in memory instead.
  static bool sumsStrip(rec::OutputOp output);
  static bool addsHeads(rec::OutputOp output);
  /// Whether the output has an entry for each warp's keys, and takes their part of a sum.
  bool sumsWarpsKeys(rec::OutputOp output) const;

  mutable rec::FuncOp func;
  mutable chunk::LoopOp loop;
  /// Null unless the decay varies along the keys.
  mutable chunk::DecayAdjointOp decayAdjoint;
  mutable rec::AxisAnalysis axes;
  rec::Axis key = 0, row = 0;
  /// The role that accumulates products along the keys, and the one that writes outputs along them.
  /// If the map divides its keys, these take what passes across blocks and what stays within them.
  MapRole roleOfKeySums = MapRole::Keys, roleOfKeyOutputs = MapRole::Keys;
  /// The role that stores the operands along the keys. Where they turn, the keys have enough to do
  /// with turning the results back, so the pairs make them, a head ahead.
  MapRole roleOfKeyOperands = MapRole::Keys;
  /// The axes of the angles by which keys turn.
  rec::AxisSet angles;
  /// The sizes of the keys and the rows, and the tokens in a chunk.
  int keys = 0, rows = 0, chunk = 0;
  /// What the products multiply.
  mlir::Type operand;
  bool allowsTf32 = false, isCareful = false;
  /// Whether the roles have warps of their own. Otherwise `tile-merge-roles` joins them.
  bool hasRoles = true;

private:
  /// Chooses the sums along the rows that the keys take over from the pairs.
  void balanceRoles();
  /// Chooses `roleOfKeySums` and `roleOfKeyOutputs` for a map that divides its keys.
  void dealDecayAdjoint(const Target &target);
  /// Whether the value, or any that it is computed from, passes the test. `known` caches that.
  static bool dependsOn(mlir::Value value, llvm::DenseMap<mlir::Value, bool> &known,
                        llvm::function_ref<bool(mlir::Value)> test);

  llvm::DenseSet<mlir::Value> rowSumsOfKeys;
  mutable llvm::DenseMap<mlir::Value, bool> varying, late, summed;
  mutable llvm::DenseMap<std::pair<mlir::Value, rec::Axis>, Padding> paddings;
};

} // namespace recurc::schedule
