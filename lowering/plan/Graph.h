// Several recurrences as one graph of values, which is then cut into stages: functions that each
// become a kernel, and pass tensors to one another through the workspace.
#pragma once

#include "lowering/plan/Stages.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/BoundTensor.h"

#include "mlir/IR/IRMapping.h"

#include <deque>
#include <map>

namespace recurc {

/// A state of some stage's loop. `current`, `final` and `edge` stand for it in the graph: as a
/// token finds it, after the last token, and before the first token of each span.
struct Carry {
  int stage = 0;
  mlir::Value init, next, current, final, edge;
};

/// Whether the outputs of tokens and some inputs of tokens have 16 bits. The results are then only
/// that accurate, so a token's vectors may pass between stages as bf16.
bool allowsBf16Intermediates(rec::FuncOp func);

enum class Access {
  /// It takes the ops that use its values, where it can.
  Open,
  /// It makes only what is pinned to it.
  Closed,
  /// Closed, parallel and forwards, so that any later stage of that kind can run its carries again.
  Feeder,
};

struct StagePlan {
  plan::Work rules;
  std::string purpose;
  Access access = Access::Open;
};

class Graph {
public:
  /// Takes over the normalized function of a `plan.form`, to hold the graph's ops.
  explicit Graph(rec::FuncOp func);
  ~Graph() { func.erase(); }

  /// Whether the results are due only 16 bits, so that a token's vectors pass between stages as
  /// bf16.
  [[nodiscard]] bool isNarrow() const { return tile.isBF16(); }
  int addStage(plan::Work rules, std::string purpose, Access access = Access::Open);
  int addParallelStage(std::string purpose, Access access = Access::Open, bool isReverse = false);
  Carry &addCarry(int stage, rec::AxisSet features);
  /// s ← factor ⊙ s + term in three stages: what each span does to s, a loop over the spans, and
  /// the spans in parallel. A factor may be null. With a period instead, s is wrapped after each
  /// token.
  rec::RunningOp addRunning(mlir::Value init, mlir::Value factor, mlir::Value term,
                            rec::AxisSet features, bool isReverse, mlir::FloatAttr period = {});
  /// A new input of the graph.
  mlir::Value read(const Port &port);

  /// An op runs in the last stage that makes any of its operands. If that stage cannot take it, it
  /// runs in `tail` or after it. One that needs no state is repeated in each stage that uses it.
  int stageOf(mlir::Value value);
  /// Gives the op that makes this value a stage.
  mlir::Value pin(mlir::Value value, int stage);
  /// The same, without drawing the ops that use it into that stage.
  mlir::Value pinAlone(mlir::Value value, int stage);
  /// The same, for a value that the stage makes of states at the edge of each span.
  mlir::Value pinAtEdges(mlir::Value value, int stage);
  /// Gives it the first feeder stage that can make it.
  mlir::Value pinToFeeder(mlir::Value value);
  /// Keeps all the value's bits on its way between stages.
  mlir::Value keepPrecise(mlir::Value value);
  /// Adds the value to a tensor. It is summed over the tokens, sequences and heads that the tensor
  /// lacks or groups.
  void contribute(mlir::Value value, const Port &port);
  /// Does so for each of the function's own outputs.
  void contributeOutputs();
  /// Copies a scan's step into the graph, with `copies` for its states. Returns its outputs.
  llvm::SmallVector<mlir::Value> copyStep(rec::ScanOp scan, mlir::IRMapping &copies);

  /// Makes the stages that the contributions need, in order, and their buffers. They stand in the
  /// form, before the function that the graph has taken over.
  llvm::SmallVector<StageFunction> cut();

  rec::FuncOp func;
  rec::AxisAnalysis axes;
  /// Appends to the graph.
  Algebra b;
  /// How many rows a chunked stage sums at a time, or 0 if it sums them all.
  int rowsInPart = 0;
  /// The tokens that a block of a parallel stage takes.
  int span = 256;
  /// A stage to be chunked, beside those that name their rows.
  int matrixStage = -1;
  /// The stage for what no other can take.
  int tail = 0;
  /// Unless it is negative, a parallel stage before the tail, which takes that where it can.
  int interlude = -1;

private:
  struct Result {
    mlir::Value value;
    Port port;
  };
  struct Contributions {
    Port port;
    llvm::SmallVector<mlir::Value> values;
  };
  class Extractor;

  rec::DimAttr dim(rec::Axis axis, int block = 0);
  mlir::Value placeholder(rec::AxisSet has, int stage);
  int infer(mlir::Operation *op);
  /// The first stage that can use the value, and the first that can use it at another token.
  int firstUse(mlir::Value value, bool isShifted = false);
  int firstUse(mlir::ValueRange values);
  /// `tail`, or a parallel stage after it, that is no earlier than `first`.
  int leftover(int first);
  /// The axis of which this value is a partial sum, if it is one.
  std::optional<rec::Axis> partialAxis(mlir::Value value);
  Port makeBuffer(llvm::ArrayRef<rec::DimAttr> dims, mlir::Type type);
  /// A temporary with an entry for each span, as a loop over spans sees it.
  Port alongSpans(Port port);
  /// The temporary that brings a value to later stages.
  const Port &transfer(mlir::Value value);
  /// The first of some stages that needs the value, or INT_MAX.
  int firstUser(mlir::Value value, llvm::function_ref<bool(int)> counts);
  /// A chunked stage cannot use a sum along its rows, so an earlier stage makes it.
  void keepFromScans(rec::ContractOp sum);
  /// Gives a product of two tensors to a chunked stage that runs anyway and has their axis as its
  /// rows, which saves the tail from reading them. Returns the copy that it makes there.
  mlir::Value joinScan(mlir::Value value);
  /// Returns the temporaries that still have to be added up.
  llvm::SmallVector<Port> route(const Contributions &contributions);
  rec::FuncOp startFunction(plan::Work rules);
  StageFunction makeTotal(const Port &port, llvm::ArrayRef<Port> parts);

  mlir::Type real, tile;
  int strip, nextBuffer;
  std::deque<StagePlan> stages;
  std::deque<Carry> carries;
  llvm::DenseMap<mlir::Value, int> owners;
  std::array<llvm::DenseMap<mlir::Value, int>, 2> firstUses;
  llvm::DenseSet<mlir::Value> precise, alone, atEdges;
  /// For the sum of each span's tokens: its terms.
  llvm::DenseMap<mlir::Value, mlir::Value> spanSums;
  std::vector<Contributions> tensors;
  std::map<int, std::vector<Result>> results;
  llvm::DenseMap<mlir::Value, Port> transfers;
};

} // namespace recurc
