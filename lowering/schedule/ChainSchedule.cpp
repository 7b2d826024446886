#include "lowering/schedule/ChainSchedule.h"

#include "dialect/tile/TileOps.h"
#include "lowering/schedule/Variants.h"
#include "lowering/support/Types.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {

/// The columns of a piece that fills so many registers of each thread.
static int depthFor(int registers, int rows) {
  // A piece of the state is whole panels, which have this many entries of bf16.
  constexpr int kLeastDepth = 64;
  int entries = registers * ChainProblem::kMostWarps * kWarpSize;
  return std::min(std::max(entries / rows, kLeastDepth), rows);
}

std::optional<ChainProblem> ChainProblem::of(FuncOp func, const Target &target) {
  // TMA copies a box of at most this many rows.
  constexpr int kMostRows = 256;
  constexpr int kRegistersOfPiece = 32, kRegistersOfWidePiece = 64;
  auto scan = dyn_cast<ScanOp>(findRecurrence(func));
  if (!scan || !plan::Work::of(func).overSegments || scan.getInits().size() != 1 ||
      !llvm::hasSingleElement(scan.getOps<ApplyOp>()) || func.stripHeads() > 1 ||
      target.instruction(tile::Atom::Tf32) == nullptr)
    return std::nullopt;
  AxisAnalysis axes(func);
  ApplyOp applied = *scan.getOps<ApplyOp>().begin();
  Axis row = axes.axis(applied.getAlong());
  AxisSet others = axes.of(scan.getStates()[0]).features() - AxisSet{row};
  if (others.size() != 1 || applied.getInput() != scan.getStates()[0] || axes.size(row) > kMostRows)
    return std::nullopt;
  int rows = std::max(static_cast<int>(llvm::PowerOf2Ceil(axes.size(row))), kRowsPerWarp);
  ChainProblem problem{scan,
                       applied,
                       row,
                       axes.axis(applied.getAxis()),
                       others.list().front(),
                       rows,
                       depthFor(kRegistersOfWidePiece, rows)};
  // With 16-bit operands, warps that can take the load warp's registers have room for a wide piece.
  // That is all of a matrix of 128 by 128, which they then split into its two parts before they
  // wait for one another's rows of the state. It needs a second slot to load into meanwhile.
  plan::PrecisionAttr precision = plan::precisionOf(func);
  if (!precision || !precision.getTwoParts() || !target.has(kRegisterTrading) ||
      problem.slots(kColumns, target) < 2)
    problem.depth = depthFor(kRegistersOfPiece, rows);
  if (problem.slots(kColumns, target) < 1)
    return std::nullopt;
  return problem;
}

int ChainProblem::slots(int columns, const Target &target) const {
  // One matrix of 128 by 128 can then load while another is multiplied.
  constexpr int kMostSlots = 4;
  int room = target.sharedBytes - rows * columns * kF32Bytes;
  return std::min(room / (rows * depth * kF32Bytes + 2 * tile::kMbarrierBytes), kMostSlots);
}

void addChainVariant(plan::StageOp stage) {
  addVariant(stage, stage.getFunction(),
             {.schedule = plan::ChainAttr::get(stage.getContext(), ChainProblem::kColumns),
              .notes = {"a block carries 16 columns of the state, and multiplies by mma.sync"}});
}

} // namespace recurc::schedule
