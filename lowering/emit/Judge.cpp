// The two kernels around an attempt in f16, which clear its magnitudes and judge them. Each block
// takes one sequence. support/Magnitudes.h has the rules.
#include "lowering/emit/KernelBuilder.h"
#include "lowering/emit/Kernels.h"
#include "lowering/support/Magnitudes.h"

using namespace mlir;
using namespace recurc::magnitudes;

namespace recurc::emit {
namespace {

constexpr int kWordsInAccess = kWidestAccessBytes / kF32Bytes;
/// A site is judged by one thread for every two of its copies.
constexpr int kThreadsOfSite = kCopies / 2;

/// With this many, the sites of a usual plan take two round trips to memory.
int threadsOn(const Target &target) { return std::min(256, target.mostThreads); }

/// A block's part of the buffer of magnitudes.
struct Record {
  explicit Record(KernelBuilder &kernel) {
    plan::BufferOp magnitudes = kernel.findBuffers(kMagnitudesPrefix).front();
    Code &b = kernel.b;
    kernel.frame.kernel.grid = {{kSequenceCount}};
    kernel.frame.kernel.waitsAtStart = true;
    pointer = kernel.addressOf(magnitudes);
    Value stride =
        kernel.frame.argument({Argument::Kind::Stride, magnitudes.getName().str(), "sequence"});
    first = b.mul(b.widen(kernel.lastBlockIndex()), stride);
    words = b.narrow(stride);
  }

  Value pointer, first, words;
};

class Judge {
public:
  explicit Judge(KernelBuilder &kernel)
      : kernel(kernel), b(kernel.b), record(kernel), site(b.getStringAttr("site")),
        copy(b.getStringAttr("copy")), level(b.getStringAttr("level")),
        sitesInStep(threadsOn(kernel.target) / kThreadsOfSite) {
    SmallVector<tile::Digit> threads;
    for (int stride = 1; stride < kThreadsOfSite; stride *= 2)
      threads.push_back({copy, 2, stride});
    for (int stride = 1; stride < sitesInStep; stride *= 2)
      threads.push_back({site, 2, stride});
    byWord = LayoutAttr::of(b.getContext(),
                            {{level, tile::kWatchLevels, 1}, {copy, 2, kThreadsOfSite}}, threads);
    bySite = byWord.without(copy).without(level);
  }

  /// All three rules become one comparison, since a site that breaks rule 1 or 2 counts as an
  /// operand that exceeds every result.
  void run() {
    Value sites = b.div(record.words, kWordsOfSite);
    Code::Values none{splat(kNoLevel, bySite), splat(kLastLevel, bySite)};
    Code::Values extremes =
        b.loop(b.i32(0), sites, sitesInStep, none, [&](Value firstSite, ValueRange sofar) {
          return addSites(read(firstSite, sites), sofar[0], sofar[1]);
        });
    Value highestOperand = reduce(tile::Combiner::Max, extremes[0], site);
    Value gap = b.subf(highestOperand, reduce(tile::Combiner::Min, extremes[1], site));
    LayoutAttr scalar = tile::layoutOf(gap);
    // An empty sequence has rounded nothing, and its gradients of zero are right.
    Value hasTokens = b.less(b.i32(0), kernel.frame.wholeSequence(kernel.lastBlockIndex()).length);
    Value raised =
        b.make<tile::SplatOp>(gap.getType(), b.select(hasTokens, b.f32(INFINITY), b.f32(0)));
    Value flag =
        b.select(compare(arith::CmpFPredicate::OGT, gap, kWidestGap), raised, splat(0, scalar));
    Value flags = kernel.addressOf(kernel.findBuffers(kRepeatsPrefix).front());
    tile::WriteOp::create(
        b, flag, kernel.wordWindow(flags, b.widen(kernel.lastBlockIndex()), b.i32(1), /*width=*/1));
  }

private:
  /// kNoLevel is that of a site that was never reached, as in a variant that was not launched.
  static constexpr int kNoLevel = -1, kLastLevel = tile::kWatchLevels - 1;

  Value read(Value firstSite, Value sites) {
    Code::Values origins{firstSite, b.i32(0), b.i32(0)};
    Code::Values sizes{sites, b.i32(tile::kUnbounded), b.i32(tile::kUnbounded)};
    Code::Values strides{b.i64(kWordsOfSite), b.i64(tile::kWatchLevels), b.i64(1)};
    Value window = b.make<tile::WindowOp>(
        tile::WindowType::get(b.getContext(), b.getF32Type()), record.pointer, record.first,
        b.getArrayAttr({site, copy, level}), origins, sizes, strides, level.getValue(),
        kWordsInAccess, /*ragged=*/false);
    return b.make<tile::ReadOp>(byWord.tileOf(b.getF32Type()), window);
  }

  /// Returns the highest level of an operand so far, and the lowest of a result.
  Code::Values addSites(Value tags, Value highestOperand, Value lowestResult) {
    auto largestOfSite = [&](Value x) {
      return reduce(tile::Combiner::Max, reduce(tile::Combiner::Max, x, level), copy);
    };
    Value index = b.make<tile::IndexOp>(byWord.tileOf(b.getI32Type()), level);
    Value levels =
        b.select(compare(arith::CmpFPredicate::OGT, tags, 0),
                 b.make<arith::SIToFPOp>(tags.getType(), index), splat(kNoLevel, byWord));
    Value top = largestOfSite(levels);
    Value isResult = compare(arith::CmpFPredicate::OEQ, largestOfSite(tags), kResultTag);

    Value isReached = compare(arith::CmpFPredicate::OGT, top, kNoLevel);
    Value isSmall = b.bitAnd(isReached, compare(arith::CmpFPredicate::OLE, top, kLastSmallLevel));
    Value isOutOfRange = b.bitOr(isSmall, compare(arith::CmpFPredicate::OEQ, top, kLastLevel));
    Value asOperand = b.select(isOutOfRange, splat(INFINITY, bySite),
                               b.select(isResult, splat(kNoLevel, bySite), top));
    Value asResult = b.select(isResult, top, splat(kLastLevel, bySite));
    return {b.make<arith::MaximumFOp>(highestOperand, asOperand),
            b.make<arith::MinimumFOp>(lowestResult, asResult)};
  }

  Value splat(double number, LayoutAttr layout) {
    return b.make<tile::SplatOp>(layout.tileOf(b.getF32Type()), b.f32(number));
  }
  Value compare(arith::CmpFPredicate how, Value tile, double number) {
    return b.make<arith::CmpFOp>(how, tile, splat(number, tile::layoutOf(tile)));
  }
  Value reduce(tile::Combiner kind, Value tile, StringAttr axis) {
    return b.make<tile::ReduceOp>(tile::layoutOf(tile).without(axis).tileOf(b.getF32Type()), kind,
                                  tile, axis.getValue(), /*scratch=*/nullptr);
  }

  KernelBuilder &kernel;
  Code &b;
  Record record;
  StringAttr site, copy, level;
  int sitesInStep;
  LayoutAttr byWord, bySite;
};

} // namespace

LogicalResult emitClear(plan::VariantOp variant, const Target &target) {
  KernelBuilder kernel(variant, kernelName(variant, "clear"), threadsOn(target), target);
  Code &b = kernel.b;
  Record record(kernel);
  StringAttr word = b.getStringAttr("word");
  SmallVector<tile::Digit> threads;
  for (int stride = 1; stride < threadsOn(target); stride *= 2)
    threads.push_back({word, 2, stride * kWordsInAccess});
  auto layout = LayoutAttr::of(b.getContext(), {{word, kWordsInAccess, 1}}, threads);
  Value zeros = b.make<tile::SplatOp>(layout.tileOf(b.getF32Type()), b.f32(0));
  b.loop(b.i32(0), record.words, threadsOn(target) * kWordsInAccess, [&](Value done) {
    Value first = b.add(record.first, b.widen(done));
    tile::WriteOp::create(b, zeros,
                          kernel.wordWindow(record.pointer, first, b.sub(record.words, done)));
  });
  return kernel.finish();
}

LogicalResult emitJudge(plan::VariantOp variant, const Target &target) {
  KernelBuilder kernel(variant, kernelName(variant, "judge"), threadsOn(target), target);
  Judge(kernel).run();
  return kernel.finish();
}

} // namespace recurc::emit
