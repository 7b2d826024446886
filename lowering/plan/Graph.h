// Cuts a computation that no single kernel can run into stages. Each stage is a function that
// becomes one kernel, and values pass from stage to stage through buffers in the workspace.
//
// The computation is first written as one flat list of ops, the graph, with no loops: a state
// appears as placeholder values (a `Carry`). The caller adds the stages in the order in which they
// run, and *pins* the ops that must be in a particular one. `stageOf` places the other ops. `cut`
// then copies each stage's ops into a scan of its own, with a buffer for each value that a later
// stage needs. A stage whose results nothing needs is dropped.
//
// For example, take a feeder c, a matrix state S, and a norm of what is read:
//
//     S ← S + (c k) vᵀ,   c ← c + θ,   y = Sᵀq,   out = y / ‖y‖.
//
// A chunked kernel can carry only S, and sums only along K. With four tokens, θ = (1, 2, 3, 4), c
// starting from 0, and spans of two tokens, the stages are:
//
//     stage   runs                  computes                        writes
//     0       spans in parallel     the sum of θ in each span       a buffer: 3, 7
//     1       a loop over spans     c at the start of each span     a buffer: 0, 3
//     2       spans in parallel     c before each token             a buffer: 0, 1, 3, 6
//     3       a loop over chunks    c k, S and y                    a buffer: y
//     4       spans in parallel     ‖y‖ and the division            the caller's `out`
//
// `addRunning` makes stages 0 to 2. The ops on S are pinned to stage 3, and the sum in ‖y‖ to stage
// 4. The division follows its last operand into stage 4. The product c k has no stage of its own,
// so it is computed by the stage that uses it.
#pragma once

#include "lowering/plan/Stages.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/BoundTensor.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/SetVector.h"

#include <deque>
#include <map>

namespace recurc {

/// A stage's position in the order in which the stages run.
using StageId = int;
/// The stage of a value that has none of its own. It compares less than every stage.
inline constexpr StageId kNoStage = -1;

/// A state of some stage's loop.
struct Carry {
  StageId stage = 0;
  /// The initial state, and the state after a token. Whoever adds the carry sets these.
  mlir::Value init, next;
  /// Placeholders that the graph's ops use for the state: before the current token, after the last
  /// token, and at the edge of each span that comes before the span's first token.
  mlir::Value current, final, edge;
  /// Whether `edge` may pass to a later stage as bf16, where a token's vectors do.
  bool mayRoundEdge = false;
};

/// One field of each carry.
inline llvm::SmallVector<mlir::Value> each(llvm::ArrayRef<Carry *> carries,
                                           mlir::Value Carry::*field) {
  return llvm::map_to_vector(carries, [&](const Carry *carry) { return carry->*field; });
}

/// Whether all outputs with the axis T, and at least one such input, are stored in 16 bits. The
/// results are then only that accurate, so a token's vectors may pass between stages as bf16. Where
/// there is no such output, the attribute `kNarrowAttribute` decides in their place.
bool allowsBf16Intermediates(rec::FuncOp func);

/// Which ops a stage takes, beside those that are pinned to it.
enum class Access {
  /// The ops that use its values, where its kernel can run them.
  Open,
  /// None. Only later stages can use its values.
  Closed,
  /// None, and the stage runs spans forwards and in parallel. Any later stage that runs them in the
  /// same way recomputes this one's running states, instead of reading them from a buffer.
  Feeder,
};

struct StagePlan {
  plan::Work work;
  std::string purpose;
  Access access = Access::Open;
  /// Whether its ops are those of a chunk, and so go into a `chunk.loop`.
  bool takesChunks = false;
  /// Whether it is diagonal, so that its `rows` are divided among blocks and not among warps.
  bool isDiagonal = false;
};

class Graph {
public:
  /// Takes over the normalized function of a `plan.form`, to hold the graph's ops.
  explicit Graph(rec::FuncOp func);
  ~Graph() { func.erase(); }

  /// Whether a token's vectors pass between stages as bf16.
  [[nodiscard]] bool hasBf16Buffers() const { return vectorType.isBF16(); }
  /// Whether the results go into a sum that cancels, so that no token's vector may be rounded.
  [[nodiscard]] bool cancels() const { return func->hasAttr(plan::kCancelsAttribute); }
  StageId addStage(plan::Work work, std::string purpose, Access access = Access::Open);
  /// A stage in which each block takes one span of `span` tokens.
  StageId addParallelStage(std::string purpose, Access access = Access::Open,
                           bool isReverse = false);
  /// A diagonal or serial stage whose blocks divide this axis, and each write their part of a sum
  /// along it. A later stage adds the parts up.
  StageId addDividedStage(plan::Work work, rec::Axis divided, std::string purpose);
  Carry &addCarry(StageId stage, rec::AxisSet features);
  /// Computes the running state s ← factor ⊙ s + term in parallel over time, in three new stages:
  /// 1. For all spans in parallel, the M and N such that the span takes s to M ⊙ s + N.
  /// 2. A short loop over the spans, which applies those to find s at each span's edge.
  /// 3. For all spans in parallel, s at each token, starting from that edge.
  ///
  /// A null factor is 1. Only then may there be a period, modulo which s is taken after each token.
  rec::RunningOp addRunning(mlir::Value init, mlir::Value factor, mlir::Value term,
                            rec::AxisSet features, bool isReverse, mlir::FloatAttr period = {});
  /// The same for a reverse sum, s ← s + term, whose value at each span's end is known. That takes
  /// only the last of the three stages, and `tail` serves as that if it can. Returns the sum before
  /// each token.
  mlir::Value addRestartedSum(mlir::Value atSpanEnd, mlir::Value term, rec::AxisSet features);

  /// Has these stages skip each sequence in which a value is finite for all spans and heads. The
  /// value is one number for each of those, from a parallel stage before them. Returns the
  /// condition that they have run. A graph can have only one such set of stages.
  mlir::Value runOnlyIfNotFinite(mlir::Value ofSpan, llvm::ArrayRef<StageId> rareStages);

  /// A graph may also hold the ops of a chunk. They all belong to the *map*, a stage that takes its
  /// chunks in parallel. MapStage.cpp has the rules. Each chunk stage before it repeats those ops
  /// that its own carry and results need.
  StageId addChunkStage(plan::Work work, std::string purpose);
  void addMapStage(rec::Axis key, rec::Axis row, std::string purpose);
  /// A state that passes from chunk to chunk, so its `current` lacks T. The map takes `edge` for
  /// it.
  Carry &addChunkCarry(StageId stage);
  /// Like `pin`, but the ops that use the value follow it into the map.
  void pinForMap(mlir::Value value, StageId stage);

  /// A name for a buffer, which no other has.
  std::string freshName(llvm::StringRef prefix = "~") {
    return (prefix + llvm::Twine(nextBuffer++)).str();
  }
  /// A new input of the graph.
  mlir::Value read(const Port &port);

  /// The stage that computes a value. Unless it is pinned, an op runs in the last open stage that
  /// computes one of its operands, or in `fallbackStage` if that stage cannot take it. An op with
  /// no such operand has kNoStage, and is recomputed by every stage that uses it.
  ///
  /// The first call for a value fixes its stage, and may add a stage, so the order of calls
  /// matters.
  StageId stageOf(mlir::Value value);
  bool hasStage(mlir::Value value) { return stageOf(value) != kNoStage; }
  /// Puts the value's op in a stage, and returns the value.
  mlir::Value pin(mlir::Value value, StageId stage);
  /// Like `pin`, but the ops that use the value do not follow it into that stage.
  mlir::Value pinAlone(mlir::Value value, StageId stage);
  /// Like `pinAlone`, for a value that is computed from carries' `edge` values, once for each span.
  mlir::Value pinAtEdges(mlir::Value value, StageId stage);
  /// Pins the value to the first feeder stage that has its operands, or else to a new one.
  mlir::Value pinToFeeder(mlir::Value value);
  /// Keeps the value from being rounded to bf16 if it passes through a buffer.
  mlir::Value keepPrecise(mlir::Value value);
  /// Makes the value a term of one of the caller's output tensors. It is summed over the tokens,
  /// sequences and heads that the tensor lacks or groups.
  void contribute(mlir::Value value, const Port &port);
  /// Does so for each of the function's own outputs.
  void contributeOutputs();
  /// Copies a scan's step into the graph, with `copies` for its states. Returns its outputs.
  llvm::SmallVector<mlir::Value> copyStep(rec::ScanOp scan, mlir::IRMapping &copies);
  /// The same, with a new carry in this stage for each state, whose `init` is left to the caller.
  llvm::SmallVector<mlir::Value> copyStep(rec::ScanOp scan, StageId stage,
                                          llvm::SmallVectorImpl<Carry *> &added);

  /// Returns the functions of the stages that the contributions need, in order. They and their
  /// buffers are inserted into the form, before the function that holds the graph.
  llvm::SmallVector<StageFunction> cut();

  rec::FuncOp func;
  rec::AxisAnalysis axes;
  /// Appends to the graph.
  Algebra b;
  /// A chunked stage leaves a sum along the state's rows as partial sums of this many rows each,
  /// since each warp holds only that many. With 0, it computes the whole sum.
  int rowsInPart = 0;
  /// The tokens that a block of a parallel stage takes. Shorter spans give more blocks, but a
  /// longer loop over the spans, and more states to store at their edges.
  int span = 256;
  /// Whether chunked stages rotate their keys themselves, instead of reading them rotated from a
  /// buffer. It is false if some stage's warps divide the key axis, as in two of the four scans.
  bool turnsKeysInChunks = true;
  /// Whether the map's warps divide the key axis, as they do where the decay varies along it.
  bool mapDividesKeys = false;
  /// The chunked stage of a forward pass. Those of a backward pass are marked by `Work::rows`.
  std::optional<StageId> matrixStage;
  /// The angles by which a chunked stage turns its keys, where a feeder stage computes them.
  llvm::SetVector<mlir::Value> storedAngles;
  /// The first of the stages that take the ops that no other stage can.
  StageId tail = 0;
  /// A parallel stage for per-token ops whose results the reverse scans need. While it is set, it
  /// takes the ops that would otherwise go to `tail`, if their operands are ready by then.
  std::optional<StageId> preScanStage;
  /// A stage before the tail with one block for each head, for the ops on a matrix that has no
  /// tokens, such as the initial state's gradient. The tail would repeat those for every span.
  std::optional<StageId> matrixTail;

private:
  struct Result {
    mlir::Value value;
    Port port;
  };
  struct Contributions {
    Port port;
    llvm::SmallVector<mlir::Value> values;
  };
  /// What `runOnlyIfNotFinite` was given, and the buffer of that value's sum for each sequence.
  struct Rare {
    mlir::Value ofSpan;
    llvm::SmallVector<StageId> stages;
    Port sums;
  };
  class Extractor;

  rec::DimAttr dim(rec::Axis axis, int block = 0);
  mlir::Value placeholder(rec::AxisSet has, StageId stage);
  /// Chooses the stage of an op that is not pinned.
  StageId inferStage(mlir::Operation *op);
  /// Whether an op for which `inferStage` has chosen this stage belongs in `matrixTail` instead.
  bool suitsMatrixTail(mlir::Operation *op, StageId inferred);
  /// The first stage that can use the value. With `isShifted`, it is to be used at another token,
  /// which is possible only once the value is in memory.
  StageId firstUse(mlir::Value value, bool isShifted = false);
  StageId firstUse(mlir::ValueRange values);
  /// A stage, no earlier than `first`, for an op that its operands' stage cannot take:
  /// `preScanStage`, or else the first open stage from `tail` on, or else a new one.
  StageId fallbackStage(StageId first);
  /// If the value is a sum along an axis that the warps of its own chunked stage divide, that axis.
  /// Such a sum is complete only in a later stage.
  std::optional<rec::Axis> partialAxis(mlir::Value value);
  Port makeBuffer(llvm::ArrayRef<rec::DimAttr> dims, mlir::Type type);
  /// A buffer with an entry for each span, as a loop over spans sees it: its spans lie along T.
  Port alongSpans(Port port);
  /// The buffer that brings a value to later stages. The first call creates it, and adds it to the
  /// results of the value's stage.
  const Port &transfer(mlir::Value value);
  /// An angle x that is used only as rotate(…, wrap(x)) matters only modulo the wrap's period p.
  /// This returns wrap(x + p/2) − p/2, which is small enough to be stored in f16. It is null for
  /// any other value, and unless the call's 16-bit tensors are bf16.
  mlir::Value centeredAngle(mlir::Value value);
  /// Marks the buffer of the angles as a residual, if both passes of the call are sure to agree.
  void keepAngles();
  /// The first stage for which `counts` holds and that needs the value, however indirectly. INT_MAX
  /// if there is none.
  StageId firstUser(mlir::Value value, llvm::function_ref<bool(StageId)> counts);
  /// A chunked stage cannot both compute and use a sum along its rows, and computes no gather. If
  /// one needs this op's result, pins it to an earlier parallel stage.
  void pinBeforeScans(mlir::Operation *op);
  /// Moves a product of two per-token vectors into a chunked stage that runs anyway and has their
  /// axis as its rows, which saves the tail from reading both. Returns the copy in that stage, or
  /// the value itself if no stage fits.
  mlir::Value joinScan(mlir::Value value);
  /// Chooses the stage that writes each term of a tensor. A single term that needs no sum across
  /// blocks goes straight to the tensor. Others go to buffers, which are returned for `makeTotal`.
  llvm::SmallVector<Port> route(const Contributions &contributions);
  rec::FuncOp startFunction(plan::Work work);

  /// Whether only a kernel that takes chunks can run the op.
  bool needsChunk(mlir::Operation *op);
  /// Whether the map can run the op, with whatever it would have to recompute for that.
  bool fitsMap(mlir::Operation *op);
  /// Whether the op is a twist along the keys, or a sum of those that the map computes.
  bool isTwistInMap(mlir::Operation *op);
  /// Whether the map knows the value only after it has summed along all the rows.
  bool followsRowSum(mlir::Value value);
  /// Whether the map can write the value to a tensor with these axes.
  bool mapWrites(mlir::Value value, rec::AxisSet wanted);
  /// Whether every product in a gradient is one of its terms, and so can add to the last head's
  /// accumulator. Otherwise a sum over heads would take a second one, for which there is no room,
  /// so each head is added to the sum in memory.
  bool sumsInPlace(mlir::Value value);
  /// Has the map sum a gradient over the heads of each strip. Returns the buffer for `makeTotal`.
  Port sumStrips(mlir::Value value, const Contributions &contributions);
  /// Whether later stages can read the value from this tensor as well as from a buffer.
  bool servesAsBuffer(const Port &port, mlir::Value value);
  /// The stage that adds up the buffers `parts` into the caller's tensor.
  StageFunction makeTotal(const Port &port, llvm::ArrayRef<Port> parts);

  /// The element types of buffers: f32, or f64 in the reference. A token's vectors have
  /// `vectorType`, which is bf16 instead where that is allowed.
  mlir::Type preciseType, vectorType;
  int strip, nextBuffer;
  std::deque<StagePlan> stages;
  std::deque<Carry> carries;
  /// What `stageOf` has decided or `pin` has said.
  llvm::DenseMap<mlir::Value, StageId> owners;
  /// The cache of `firstUse`, indexed by `isShifted`.
  std::array<llvm::DenseMap<mlir::Value, StageId>, 2> firstUses;
  /// The values that were given to `keepPrecise`, `pinAlone` and `pinAtEdges`.
  llvm::DenseSet<mlir::Value> precise, alone, atEdges;
  std::optional<Rare> rare;
  std::optional<StageId> mapStage;
  /// The axes of the map's states.
  rec::Axis mapKey = 0, mapRow = 0;
  /// The values that were given to `pinForMap`, and the caches of `fitsMap` and `followsRowSum`.
  llvm::DenseSet<mlir::Value> forMap;
  llvm::DenseMap<mlir::Operation *, bool> fitting;
  llvm::DenseMap<mlir::Value, bool> followers;
  /// Maps a value that is a plain sum over each span's tokens to the term that is summed.
  llvm::DenseMap<mlir::Value, mlir::Value> spanSums;
  std::vector<Contributions> tensors;
  /// What each stage has to write.
  std::map<StageId, std::vector<Result>> results;
  llvm::DenseMap<mlir::Value, Port> transfers;
};

} // namespace recurc
