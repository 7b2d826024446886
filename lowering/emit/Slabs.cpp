// A sequence that several launches take in turn, each a *slab* of its tokens. What the loop carries
// is saved in the workspace between them. Vulkan uses slabs to bound the time of one dispatch. CUDA
// uses them to stagger blocks, so that every wave is full; see Kernel::savedBytes.
#include "lowering/emit/TileEmitter.h"
#include "lowering/plan/Stages.h"

using namespace mlir;

namespace recurc::emit {
namespace {

/// The words that a thread saves in one access. Neighbouring threads save neighbouring runs, so the
/// accesses coalesce.
int runOf(Value tile) {
  return std::gcd(tile::layoutOf(tile).registerCount(), kWidestAccessBytes / kF32Bytes);
}

} // namespace

void KernelBuilder::stagger(int threads) {
  Value task = b.add(frame.size(kFirstTask), block), blocks = frame.size(kBlocksInSlab);
  block = wholeBlock = b.rem(task, blocks);
  slab = b.div(task, blocks);
  savingThreads = threads;
}

Value KernelBuilder::savedWindow(int firstWord, int run) {
  Value pointer =
      frame.argument({Argument::Kind::Pointer, slab ? kSaved : "~" + frame.kernel.name});
  Value offset = b.mul(b.add(b.mul(b.widen(wholeBlock), savedWords), firstWord), savingThreads);
  return wordWindow(pointer, b.add(offset, b.widen(b.mul(threadIndex(), run))),
                    b.i32(tile::kUnbounded));
}

void KernelBuilder::reserveSavedWords() {
  Kernel &made = frame.kernel;
  if (slab) {
    made.savedBytes = int64_t{kF32Bytes} * savingThreads * savedWords;
  } else if (savedWords != 0) {
    std::vector<Count> shape = made.grid;
    shape.push_back({kSlab, made.slabTokens});
    shape.push_back({"", made.gridMultiplier * savingThreads * savedWords});
    auto stage = cast<plan::StageOp>(variant->getParentOp());
    OpBuilder beforeStage(stage);
    Value saved = createBuffer(beforeStage, stage.getLoc(), "~" + made.name, b.getF32Type(),
                               std::vector<std::string>(shape.size()), shape);
    stage.getWritesMutable().append(saved);
  }
}

Code::Values TileEmitter::loopOverTokens(Value steps, int tokensInStep, ValueRange inits,
                                         function_ref<Code::Values(Value, ValueRange)> body) {
  Value first = b.i32(0), end = steps, isResumed, goesOn, isLast;
  if (kernel.slab) {
    Value next = b.add(kernel.slab, 1), slabs = kernel.frame.size(kSlabCount);
    isResumed = b.less(first, kernel.slab);
    goesOn = b.less(next, slabs);
    isLast = b.equal(next, slabs);
    // An earlier launch may still be writing the states that this one resumes from.
    b.when(b.less(b.i32(1), slabs), [&] { tile::FollowOp::create(b); });
  } else if (kernel.target.vulkan) {
    int tokens = kernel.target.vulkan->slab;
    kernel.frame.kernel.slabTokens = tokens;
    first = b.mul(kernel.frame.size(kSlab), tokens / tokensInStep);
    end = b.min(b.add(first, tokens / tokensInStep), steps);
    isResumed = b.bitAnd(b.less(b.i32(0), first), b.less(first, steps));
    goesOn = b.less(end, steps);
    // A short sequence ends before the last dispatch, and must not be finished again by later ones.
    isLast = b.bitAnd(b.bitOr(b.equal(first, 0), isResumed), b.equal(end, steps));
  } else {
    return scopedLoop(first, end, 1, inits, body);
  }

  SmallVector<int> starts;
  for (Value tile : inits) {
    starts.push_back(kernel.savedWords);
    kernel.savedWords += tile::layoutOf(tile).registerCount();
  }
  auto flatType = [&](Value tile) {
    StringAttr word = b.getStringAttr("word");
    int run = runOf(tile), runs = tile::layoutOf(tile).registerCount() / run;
    return LayoutAttr::of(b.getContext(),
                          {{word, run, 1}, {word, runs, run * kernel.savingThreads}}, {})
        .tileOf(b.getF32Type());
  };
  // If the block resumes, replace the initial tiles by the saved ones. This is a loop of one
  // iteration or none, because a select would need both tiles in registers at once.
  Value iterations = b.make<arith::ExtUIOp>(b.getI32Type(), isResumed);
  Code::Values carried = b.loop(b.i32(0), iterations, 1, inits, [&](Value, ValueRange) {
    Code::Values saved;
    for (auto [init, start] : llvm::zip(inits, starts)) {
      Value flat = b.make<tile::ReadOp>(flatType(init), kernel.savedWindow(start, runOf(init)));
      saved.push_back(b.make<tile::RenameOp>(init.getType(), flat));
    }
    return saved;
  });
  carried = scopedLoop(first, end, 1, carried, body);
  b.when(goesOn, [&] {
    for (auto [tile, start] : llvm::zip(carried, starts)) {
      Value flat = b.make<tile::RenameOp>(flatType(tile), tile);
      tile::WriteOp::create(b, flat, kernel.savedWindow(start, runOf(tile)));
    }
  });
  // Whatever the caller emits next, such as the final states, runs only in the last slab.
  b.setInsertionPointToStart(scf::IfOp::create(b, isLast, /*withElseRegion=*/false).thenBlock());
  return carried;
}

} // namespace recurc::emit
