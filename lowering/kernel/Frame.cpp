#include "lowering/kernel/Frame.h"

#include "dialect/contract/Indices.h"

using namespace mlir;

namespace recurc {

BoundTensor::BoundTensor(Operation *op)
    : name(op->getAttrOfType<StringAttr>("name").str()), dims(op->getAttrOfType<ArrayAttr>("dims")),
      binding(op->getAttrOfType<rec::BindingAttr>("binding")) {
  for (auto dim : dims.getAsRange<rec::DimAttr>())
    group += dim.getGroup();
}

rec::DimAttr BoundTensor::dim(StringRef axis) const {
  for (auto entry : dims.getAsRange<rec::DimAttr>())
    if (entry.getAxis() == axis)
      return entry;
  return {};
}

rec::Pick BoundTensor::token() const {
  return dim(kTimeAxis) ? dim(kTimeAxis).getPick() : rec::Pick();
}

bool BoundTensor::isPerSpan() const { return dim(kBatchAxis) && dim(kBatchAxis).getBlock() != 0; }

Value Frame::argument(const Argument &argument) {
  auto position =
      static_cast<unsigned>(llvm::find(kernel.arguments, argument) - kernel.arguments.begin());
  if (position == values.size()) {
    kernel.arguments.push_back(argument);
    values.push_back(declare(argument, position));
  }
  return values[position];
}

Value Frame::pointer(const BoundTensor &tensor) {
  return argument({Argument::Kind::Pointer, tensor.name});
}

Value Frame::stride(const BoundTensor &tensor, rec::Axis axis) {
  if (!tensor.dim(axes.name(axis)))
    return b.i64(0);
  if (tensor.binding.getUnitAxis() == axes.name(axis))
    return b.i64(1);
  // What a loop over spans steps along, other stages know as the batch.
  bool isOfSpans = axis == rec::kTime && tensor.dim(kTimeAxis).getBlock() != 0;
  StringRef name = axes.name(isOfSpans ? rec::kBatch : axis);
  name.consume_back(kPartsSuffix);
  return argument({Argument::Kind::Stride, tensor.name, name.str()});
}

Value Frame::size(StringRef name) {
  return b.narrow(argument({Argument::Kind::Size, "", name.str()}));
}

Value Frame::loadOffset(Value index) {
  Type type = indexType(kSequenceOffsets);
  Value offsets = argument({Argument::Kind::Pointer, kSequenceOffsets});
  return b.widen(b.make<LLVM::LoadOp>(type, b.element(offsets, type, b.widen(index))));
}

Value Frame::sequenceStart(Value index) {
  Value start = loadOffset(index);
  return b.narrow(b.min(b.max(start, 0), b.widen(size(kTimeAxis))));
}

Value Frame::segmentLength(Value wholeLength) {
  Value blocks = b.ceilDiv(wholeLength, kSegmentAlignment), count = size(kSegmentCount);
  return b.mul(b.div(b.add(blocks, b.sub(count, 1)), count), kSegmentAlignment);
}

Value Frame::rowOf(Value index) {
  return func->hasAttr(kSegmentedAttribute) ? b.div(index, size(kSegmentCount)) : index;
}

Sequence Frame::tokensOf(Value index) {
  bool isSegmented = func->hasAttr(kSegmentedAttribute);
  Value whole = rowOf(index);
  Value batch = whole, start = b.i32(0), length = size(kTimeAxis);
  if (func.getPacked()) {
    Value next = isSegmented ? b.min(b.add(whole, 1), size(kWholeCount)) : b.add(whole, 1);
    batch = b.i32(0), start = sequenceStart(whole);
    length = b.max(b.sub(sequenceStart(next), start), 0);
  }
  if (!isSegmented)
    return {index, batch, start, length};
  Value each = segmentLength(length);
  Value skipped = b.min(b.mul(b.rem(index, size(kSegmentCount)), each), length);
  return {index, batch, b.add(start, skipped), b.min(b.sub(length, skipped), each)};
}

Sequence Frame::wholeSequence(Value index) {
  Sequence found = tokensOf(index);
  if (indexType(kReadSlots))
    findSlots(found, rowOf(index));
  return found;
}

Sequence Frame::sequence(Value index) {
  Sequence found = wholeSequence(index);
  if (indexType(kCheckpointSlots))
    takeLeg(found, rowOf(index));
  return found;
}

Value Frame::firstSpan(Value index, int tokens) {
  bool isSegmented = func->hasAttr(kSegmentedAttribute);
  if (func.getPacked())
    return b.add(index, b.div(isSegmented ? tokensOf(index).start : sequenceStart(index), tokens));
  Value longest = isSegmented ? segmentLength(size(kTimeAxis)) : size(kTimeAxis);
  return b.mul(index, b.ceilDiv(b.max(longest, 1), tokens));
}

Sequence Frame::sequenceOfSpan(Value span, int tokens) {
  if (!func.getPacked())
    return sequence(b.div(span, firstSpan(b.i32(1), tokens)));
  // A binary search, from the highest bit that an index can have.
  Value count = size(kSequenceCount);
  Value skipped = b.make<LLVM::CountLeadingZerosOp>(b.getI32Type(), count, false);
  return sequence(b.loop(skipped, 32, 1, b.i32(0), [&](Value bit, ValueRange found) {
    Value tried =
        b.min(b.add(found[0], b.shiftLeft(b.i32(1), b.sub(b.i32(31), bit))), b.sub(count, 1));
    return Code::Values{b.select(b.atLeast(span, firstSpan(tried, tokens)), tried, found[0])};
  })[0]);
}

Count Frame::pieces() const {
  return stage.parallel ? Count{kSpanCount, stage.span} : Count{kSequenceCount};
}

Sequence Frame::piece(Value index) {
  Sequence found = stage.parallel ? sequenceOfSpan(index, stage.span) : sequence(index);
  if (stage.span != 0)
    found.span = firstSpan(found.index, stage.span);
  if (stage.overSpans != 0) {
    found.start = found.span = firstSpan(index, stage.overSpans);
    found.length = b.max(b.sub(firstSpan(b.add(index, 1), stage.overSpans), found.start), 0);
  }
  if (!stage.parallel)
    return found;
  Value skipped = b.mul(b.sub(index, found.span), stage.span);
  Value length = b.min(b.sub(found.length, skipped), stage.span);
  found.start = b.add(found.start, skipped);
  found.length = b.select(b.inRange(skipped, found.length), length, b.i32(0));
  found.span = index;
  return found;
}

Value Frame::pickToken(rec::Pick pick, const Sequence &sequence, Value current) {
  Value anchor =
      pick.anchor == rec::Anchor::First ? b.i32(0)
      : pick.anchor == rec::Anchor::Last
          ? b.sub(sequence.wholeLength, 1)
          : b.add(b.sub(sequence.start, sequence.wholeStart), current ? current : b.i32(0));
  return b.add(anchor, pick.distance);
}

Value Frame::headEntry(const BoundTensor &tensor, Value head) {
  if (rec::DimAttr heads = tensor.dim(func.getHeadAxis()); heads && heads.getBlock() != 0)
    return b.div(head, heads.getBlock());
  if (tensor.group.empty())
    return head;
  Value heads = headCount();
  return b.div(head, b.div(heads, size(tensor.group)));
}

Value Frame::offset(const BoundTensor &tensor, const Sequence &sequence, Value head) {
  Value total = b.i64(0);
  auto advance = [&](rec::Axis axis, Value index) {
    Value step = stride(tensor, axis);
    total = b.add(total, b.mul(b.widen(index), step));
  };
  bool isPooled = static_cast<bool>(sequence.isLive);
  advance(rec::kBatch, tensor.dim(kTimeAxis)                     ? sequence.batch
                       : tensor.isPerSpan()                      ? sequence.span
                       : isPooled && isInitialState(tensor.name) ? sequence.readSlot
                       : isPooled && isFinalState(tensor.name)   ? sequence.writeSlot
                                                                 : sequence.index);
  advance(rec::kTime, tensor.token() == rec::Pick() ? sequence.start : sequence.wholeStart);
  for (auto dim : tensor.dims.getAsRange<rec::DimAttr>())
    if (dim.getPick().isFixed() && dim.getAxis() != kTimeAxis)
      advance(axes.axis(dim.getAxis()), b.i32(dim.getPick().distance));
  if (head)
    advance(rec::kHead, headEntry(tensor, head));
  return total;
}

} // namespace recurc
