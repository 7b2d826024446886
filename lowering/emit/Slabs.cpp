// A sequence that several launches take in turn, each a *slab* of its tokens. What the loop carries
// is saved in the workspace between them. Vulkan uses slabs to bound the time of one dispatch. CUDA
// uses them to stagger blocks, so that every wave is full; see Kernel::savedBytes.
#include "lowering/emit/TileEmitter.h"

using namespace mlir;

namespace recurc::emit {

std::pair<LayoutAttr, int> TileEmitter::wordLayout(Value tile, int threads) {
  StringAttr word = b.getStringAttr("word");
  int count = tile::layoutOf(tile).registerCount();
  int run = std::gcd(count, kWidestAccessBytes / kF32Bytes);
  return {LayoutAttr::of(b.getContext(), {{word, run, 1}, {word, count / run, run * threads}}, {}),
          run};
}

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
    reserveForBlocks("~" + made.name,
                     {{kSlab, made.slabTokens}, {"", int64_t{savingThreads} * savedWords}});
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
    // A kernel whose tokens each take long may have asked for shorter slabs.
    int &tokens = kernel.frame.kernel.slabTokens;
    if (tokens == 0)
      tokens = kernel.target.vulkan->slab;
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
  // If the block resumes, replace the initial tiles by the saved ones. This is a loop of one
  // iteration or none, because a select would need both tiles in registers at once.
  Value iterations = b.make<arith::ExtUIOp>(b.getI32Type(), isResumed);
  Code::Values carried = b.loop(b.i32(0), iterations, 1, inits, [&](Value, ValueRange) {
    Code::Values saved;
    for (auto [init, start] : llvm::zip(inits, starts)) {
      auto [words, run] = wordLayout(init, kernel.savingThreads);
      Value flat =
          b.make<tile::ReadOp>(words.tileOf(b.getF32Type()), kernel.savedWindow(start, run));
      saved.push_back(b.make<tile::RenameOp>(init.getType(), flat));
    }
    return saved;
  });
  carried = scopedLoop(first, end, 1, carried, body);
  b.when(goesOn, [&] {
    for (auto [tile, start] : llvm::zip(carried, starts)) {
      auto [words, run] = wordLayout(tile, kernel.savingThreads);
      Value flat = renamed(tile, words.getRegisters(), {});
      tile::WriteOp::create(b, flat, kernel.savedWindow(start, run));
    }
  });
  // Whatever the caller emits next, such as the final states, runs only in the last slab.
  b.setInsertionPointToStart(scf::IfOp::create(b, isLast, /*withElseRegion=*/false).thenBlock());
  return carried;
}

} // namespace recurc::emit
