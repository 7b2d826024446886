// The kernel of schedule/ChainSchedule.h, in program order. One warp loads each step's matrix, a
// piece at a time. The others divide the state's rows. Each takes those rows of the matrix as its
// left operand, and the whole state from shared memory as its right one.
#include "lowering/emit/Kernels.h"
#include "lowering/emit/TileEmitter.h"
#include "lowering/schedule/ChainSchedule.h"
#include "lowering/support/Algebra.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

constexpr llvm::StringLiteral kLoadRole = "load", kMultiplyRole = "multiply";

int warpsFor(int rows) { return std::min(rows / kRowsPerWarp, schedule::ChainProblem::kMostWarps); }

class ChainEmitter : public TileEmitter, OpBuilder::Listener {
public:
  ChainEmitter(KernelBuilder &kernel, const schedule::ChainProblem &problem, int columns)
      : TileEmitter(kernel), problem(problem),
        operand(plan::precisionOf(kernel.frame.func).getOperand()), rows(problem.rows),
        columns(columns), depth(problem.depth), byState(fragment(problem.column, columns)),
        byPiece(fragment(problem.summed, depth)) {
    b.setListener(this);
  }
  ~ChainEmitter() override { b.setListener(nullptr); }

  void run() {
    auto roleOf = [&](StringRef name, int warps) -> Attribute {
      return tile::RoleAttr::get(b.getContext(), b.getStringAttr(name), warps);
    };
    kernel.function->setAttr(
        tile::kRolesAttribute,
        b.getArrayAttr({roleOf(kMultiplyRole, warpsFor(rows)), roleOf(kLoadRole, 1)}));
    Frame &frame = kernel.frame;
    frame.kernel.gridMultiplier = llvm::divideCeil(kernel.sizeOf(problem.column), columns);
    frame.kernel.grid = {{frame.func.getHeadAxis().str()}, frame.workItems()};
    origins()[problem.column] =
        b.mul(kernel.takeBlockIndex(b.i32(frame.kernel.gridMultiplier)), columns);
    origins()[kHead] = kernel.takeBlockIndex(frame.headCount());
    kernel.sequence = frame.workItem(kernel.lastBlockIndex());
    if (!kernel.sequence.isLive)
      return emitSequence();
    // A ring cannot be in a branch, so padding is skipped by a loop of up to one step.
    Value steps = b.select(kernel.sequence.isLive, b.i32(1), b.i32(0));
    scopedLoop(b.i32(0), steps, 1, {}, [&](Value, ValueRange) {
      emitSequence();
      return Code::Values();
    });
    kernel.sequence.isLive = {};
  }

private:
  void emitSequence() {
    Code::Values finals =
        scopedLoop(b.i32(0), kernel.sequence.length, 1, emit(problem.scan.getInits()[0], byState),
                   [&](Value index, ValueRange state) { return step(index, state[0]); });
    remember(problem.scan.getFinalStates()[0], finals[0]);
    for (auto output : kernel.frame.func.getOps<OutputOp>())
      if (!axes.of(output.getValue()).has(kTime))
        write(output, emit(output.getValue(), byState));
  }

  LayoutAttr fragment(Axis columnAxis, int width) {
    return LayoutAttr::fragment(kernel.nameOf(problem.row), rows, kernel.nameOf(columnAxis), width,
                                warpsFor(rows));
  }

  void notifyOperationInserted(Operation *op, OpBuilder::InsertPoint) override {
    if (isa<tile::TileDialect>(op->getDialect()) &&
        !isa<tile::AllocOp, tile::ColumnsOp, tile::WindowOp>(op))
      op->setAttr(
          tile::kRoleAttribute,
          b.getStringAttr(isa<tile::FetchOp, tile::FetchMappedOp>(op) ? kLoadRole : kMultiplyRole));
  }

  BufferType bufferType(Type element, Axis rowAxis, int height, Axis columnAxis, int width) {
    return BufferType::get(b.getContext(), element, kernel.nameOf(rowAxis), height,
                           kernel.nameOf(columnAxis), width, 0);
  }

  /// The piece of the matrix at the current origins, in a buffer whose rows are the tensor's.
  Value fetchPiece() {
    BoundTensor matrix(problem.applied.getMatrix().getDefiningOp());
    BufferType type = matrix.binding.getUnitAxis() == axes.name(problem.row)
                          ? bufferType(b.getF32Type(), problem.summed, depth, problem.row, rows)
                          : bufferType(b.getF32Type(), problem.row, rows, problem.summed, depth);
    Value buffer = b.make<tile::AllocOp>(type, "piece", problem.slots(columns, kernel.target));
    if (kernel.target.has(kTma) && matrix.isMappableAlong(type.getColumnAxis())) {
      auto [map, coordinates] = kernel.box(matrix, type, origins(), type.getRows());
      tile::FetchMappedOp::create(b, map, coordinates, buffer, nullptr, Value());
    } else {
      Value window = kernel.window(matrix, origins());
      tile::FetchOp::create(b, window, buffer);
    }
    return b.make<tile::LoadOp>(byPiece.tileOf(b.getF32Type()), buffer, b.i32(0));
  }

  /// The tile itself in f32, and otherwise its rounding and what that leaves out.
  Code::Values partsOf(Value tile) {
    if (operand.isF32())
      return {tile};
    Type packed = tile::layoutOf(tile).tileOf(operand);
    Value high = b.make<tile::PackOp>(packed, tile);
    Value remainder = b.subf(tile, b.make<tile::UnpackOp>(tile.getType(), high));
    return {high, b.make<tile::PackOp>(packed, remainder)};
  }

  /// All of the matrix's, or none: the first step needs no product with a state of zeros, and the
  /// last needs none if nothing takes the final state.
  Value columnsToMultiply(Value index) {
    Value count = b.i32(rows);
    if (Algebra::isZero(problem.scan.getInits()[0]))
      count = b.select(b.less(b.i32(0), index), count, b.i32(0));
    if (problem.scan.getFinalStates()[0].use_empty())
      count = b.select(b.less(index, b.sub(kernel.sequence.length, 1)), count, b.i32(0));
    return count;
  }

  Code::Values step(Value index, Value state) {
    ScanOp scan = problem.scan;
    origins()[kTime] =
        kernel.frame.work.reverse ? b.sub(b.sub(kernel.sequence.length, 1), index) : index;
    remember(scan.getStates()[0], state);
    // These loads are then in flight during the product.
    for (auto input : kernel.frame.func.getOps<InputOp>())
      if (axes.of(input).has(kTime) && Value(input) != problem.applied.getMatrix())
        emit(input, byState);
    auto partOfState = [&](int keys) {
      return bufferType(operand, problem.column, columns, problem.row, keys);
    };
    Code::Values buffers;
    for (Value part : partsOf(fillPadding(state, problem.row, 0))) {
      buffers.push_back(b.make<tile::AllocOp>(partOfState(rows)));
      tile::StoreOp::create(b, part, buffers.back(), b.i32(0));
    }
    // In two parts there are three products: high · high, high · remainder and remainder · high.
    // Each has an accumulator of its own, so that none waits for another.
    size_t products = operand.isF32() ? 1 : 3;
    auto addPiece = [&](Value first, ValueRange sofar) {
      origins()[problem.summed] = first;
      Code::Values lefts = partsOf(fetchPiece()), sums(sofar);
      Value *sum = sums.begin();
      // The product of two remainders is too small to matter.
      for (auto [number, left] : llvm::enumerate(lefts)) {
        for (Value buffer : ArrayRef(buffers).take_front(2 - number)) {
          Value right = b.make<tile::ColumnsOp>(partOfState(depth), buffer, first);
          *sum = b.make<tile::MmaOp>(state.getType(),
                                     operand.isF32() ? tile::Atom::SplitTf32 : tile::Atom::Warp,
                                     left, right, *sum, /*over_rows=*/false);
          ++sum;
        }
      }
      return sums;
    };
    Code::Values sums = scopedLoop(b.i32(0), columnsToMultiply(index), depth,
                                   Code::Values(products, splat(0, byState)), addPiece);
    Value total = sums.pop_back_val();
    for (Value sum : llvm::reverse(sums))
      total = b.addf(total, sum);
    remember(problem.applied, total);
    for (auto [value, result] : llvm::zip(scan.getYieldedOutputs(), scan.getOutputs()))
      write(cast<OutputOp>(*result.user_begin()), emit(value, byState));
    return {emit(scan.getNextStates()[0], byState)};
  }

  LayoutAttr layoutFor(AxisSet has) override { return project(byState, has); }
  bool isPadded(Axis axis) override { return axis != problem.row || rows != kernel.sizeOf(axis); }

  const schedule::ChainProblem &problem;
  const Type operand;
  /// The block's part of the state, and the columns of the matrix in one piece.
  const int rows, columns, depth;
  const LayoutAttr byState, byPiece;
};

} // namespace

LogicalResult emitChain(plan::VariantOp variant, plan::ChainAttr attribute, const Target &target) {
  FuncOp func = variant.getFunction();
  std::optional<schedule::ChainProblem> problem = schedule::ChainProblem::of(func, target);
  plan::PrecisionAttr precision = plan::precisionOf(func);
  if (!problem || problem->slots(attribute.getColumns(), target) < 1 || !precision ||
      !(precision.getOperand().isF32() || precision.getTwoParts()))
    return variant.emitOpError("has a schedule that does not suit its step and the target");
  // `tile-split-roles` sets the size of the block.
  KernelBuilder kernel(variant, kernelName(variant, "chain"), kWarpSize, target);
  ChainEmitter(kernel, *problem, attribute.getColumns()).run();
  return kernel.finish();
}

} // namespace recurc::emit
