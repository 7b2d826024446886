// How the kernels of an attempt in f16 record magnitudes. support/Magnitudes.h has the plan.
#include "lowering/emit/TileEmitter.h"
#include "lowering/support/Magnitudes.h"

using namespace mlir;
using namespace recurc::magnitudes;

namespace recurc::emit {
namespace {

/// Returns the number of a new site.
int64_t addSite(plan::BufferOp magnitudes) {
  SmallVector<Attribute> shape(magnitudes.getShape().getValue());
  int64_t site = cast<plan::CountAttr>(shape[kSiteAxis]).getDivisor();
  shape[kSiteAxis] = plan::CountAttr::get(magnitudes.getContext(), "", site + 1);
  magnitudes.setShapeAttr(ArrayAttr::get(magnitudes.getContext(), shape));
  return site;
}

} // namespace

/// Later kernels add sites too, so only the runtime knows the distance between two sequences.
Value KernelBuilder::levelsOf(Value value, int tag, Value head) {
  plan::BufferOp magnitudes = findBuffers(kMagnitudesPrefix).front();
  auto [entry, isNew] = sites.try_emplace({value, tag});
  if (isNew)
    entry->second = addSite(magnitudes);
  Value stride = frame.argument({Argument::Kind::Stride, magnitudes.getName().str(), "sequence"});
  Value copy = b.widen(b.mul(b.rem(head, kCopies), tile::kWatchLevels));
  Value first = b.add(b.mul(b.widen(sequence.index), stride), copy);
  Value firstSite = b.element(addressOf(magnitudes), b.getF32Type(), first);
  return b.element(firstSite, b.getF32Type(), b.i64(entry->second * kWordsOfSite));
}

/// Where the stage samples, a tile with features along its columns is watched only in the first 16
/// of them. The largest entry of a sample is at most that of the tile, so an operand that is too
/// small is still found, and at worst a sequence is repeated without need. Tokens are never left
/// out, since the gradient of the output may be zero at all tokens but one.
void TileEmitter::watchOperand(Value value, Value tile) {
  if (!isWatched())
    return;
  constexpr int kElementsInBlock = 8; // a thread's share of 16 rows by 16 columns
  LayoutAttr layout = tile::layoutOf(tile);
  bool takesSample = isSampled() && layout.isFragment() &&
                     axes.axis(layout.columnAxis()) >= rec::kFirstFeature &&
                     layout.rowsPerWarp() == kRowsPerWarp;
  tile::WatchOp::create(b, tile, /*window=*/Value(),
                        kernel.levelsOf(value, kOperandTag, origins()[rec::kHead]), kOperandTag,
                        takesSample ? b.getI32IntegerAttr(kElementsInBlock) : nullptr);
}

void TileEmitter::watchOutput(rec::OutputOp output, Value tile, Value window) {
  if (!isWatched())
    return;
  bool isResult = output->hasAttr(plan::kResultAttribute);
  BoundTensor tensor(output);
  // A buffer of f32 has no range to leave. The states of spans are watched by ScanRole.
  bool isOperand =
      plan::isBufferName(tensor.name) && tensor.binding.getDtype().isF16() && !tensor.isPerSpan();
  if (!isResult && !isOperand)
    return;
  int tag = isResult ? kResultTag : kOperandTag;
  tile::WatchOp::create(b, tile, window,
                        kernel.levelsOf(output.getValue(), tag, origins()[rec::kHead]), tag,
                        /*first=*/nullptr, /*wide=*/!tensor.binding.getDtype().isF16());
}

} // namespace recurc::emit
