#include "lowering/kernel/Frame.h"

#include "dialect/contract/Indices.h"

using namespace mlir;

namespace recurc {
namespace {

/// The sequence's entry along the tensor's axis B.
Value batchEntry(const BoundTensor &tensor, const Sequence &sequence) {
  if (tensor.dim(kTimeAxis))
    return sequence.batch;
  if (tensor.isPerSpan())
    return sequence.span;
  bool isPooled = static_cast<bool>(sequence.readSlot);
  if (isPooled && isInitialState(tensor.name))
    return sequence.readSlot;
  if (isPooled && isFinalState(tensor.name))
    return sequence.writeSlot;
  return sequence.index;
}

} // namespace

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
  // The buffer itself has no axis of subtokens, but an entry along T for each.
  if (tensor.dim(kSubtokenAxis) && (axis == rec::kTime || axes.name(axis) == kSubtokenAxis)) {
    Value ofSubtoken = argument({Argument::Kind::Stride, tensor.name, kTimeAxis});
    return b.mul(ofSubtoken, axis == rec::kTime ? axes.size(axes.axis(kSubtokenAxis)) : 1);
  }
  return argument({Argument::Kind::Stride, tensor.name, storedAxis(tensor, axis)});
}

std::string Frame::storedAxis(const BoundTensor &tensor, rec::Axis axis) const {
  StringRef name = axes.name(axis);
  if (tensor.isTransposed) {
    ArrayRef<Attribute> sides = tensor.dims.getValue().take_back(2);
    for (int side : {0, 1})
      if (cast<rec::DimAttr>(sides[side]).getAxis() == name)
        return cast<rec::DimAttr>(sides[1 - side]).getAxis().str();
  }
  // A loop over spans or segments calls them T, but the stages that wrote them had them along B.
  rec::DimAttr time = tensor.dim(kTimeAxis);
  if (axis == rec::kTime && (work.overSegments || (time && time.getBlock() != 0)))
    return kBatchAxis;
  if (axis == rec::kBatch && work.overSegments && time)
    return kWholeCount;
  name.consume_back(kPartsSuffix);
  return name.str();
}

std::string Frame::nameOfSize(StringRef name) const {
  if (work.overSegments && name == kTimeAxis)
    return kSegmentCount;
  if (work.overSegments && name == kSequenceCount)
    return kWholeCount;
  return name.str();
}

Value Frame::size(StringRef name) {
  return b.narrow(argument({Argument::Kind::Size, "", nameOfSize(name)}));
}

Value Frame::loadOffset(Value index) {
  Type type = indexType(kSequenceOffsets);
  Value offsets = argument({Argument::Kind::Pointer, kSequenceOffsets});
  return b.widen(b.make<LLVM::LoadOp>(type, b.element(offsets, type, b.widen(index))));
}

Value Frame::sequenceStart(Value index) {
  Value start = b.mul(loadOffset(index), plan::subtokensOf(func));
  return b.narrow(b.min(b.max(start, 0), b.widen(size(kTimeAxis))));
}

Value Frame::segmentLength(Value wholeLength) {
  int alignment = kSegmentAlignment * plan::subtokensOf(func);
  Value blocks = b.ceilDiv(wholeLength, alignment), count = size(kSegmentCount);
  return b.mul(b.div(b.add(blocks, b.sub(count, 1)), count), alignment);
}

Value Frame::rowOf(Value index) {
  return isSegmented() ? b.div(index, size(kSegmentCount)) : index;
}

Sequence Frame::tokensOf(Value index) {
  Value whole = rowOf(index);
  Value batch = whole, start = b.i32(0), length = size(kTimeAxis);
  if (func.getPacked()) {
    Value next = isSegmented() ? b.min(b.add(whole, 1), size(kWholeCount)) : b.add(whole, 1);
    batch = b.i32(0);
    start = sequenceStart(whole);
    length = b.max(b.sub(sequenceStart(next), start), 0);
  }
  if (!isSegmented())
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
    narrowToCheckpoints(found, rowOf(index));
  if (func->hasAttr(plan::kRepeatedAttribute))
    found.isLive = found.isLive ? b.bitAnd(found.isLive, isRepeated(index)) : isRepeated(index);
  return found;
}

bool Frame::isRepeatedAsWhole() {
  auto name = func->getAttrOfType<StringAttr>(plan::kRepeatedAttribute);
  return name && plan::findBuffer(func->getParentOfType<plan::StageOp>().getReads(), name)
                     .getShape()
                     .empty();
}

Value Frame::isRepeated(Value index) {
  if (isRepeatedAsWhole())
    index = b.i32(0);
  Value flags = argument(
      {Argument::Kind::Pointer, func->getAttrOfType<StringAttr>(plan::kRepeatedAttribute).str()});
  // The reference's buffers hold f64, and any other's f32.
  Type type = plan::optionsOf(func).getF64() ? b.getF64Type() : b.getF32Type();
  Value flag = b.make<LLVM::LoadOp>(type, b.element(flags, type, b.widen(index)));
  Value infinity = b.make<arith::ConstantOp>(b.getFloatAttr(type, INFINITY));
  return b.make<arith::CmpFOp>(arith::CmpFPredicate::UGE, b.make<math::AbsFOp>(flag), infinity);
}

Value Frame::firstSpan(Value index, int tokens) {
  if (func.getPacked())
    return b.add(index,
                 b.div(isSegmented() ? tokensOf(index).start : sequenceStart(index), tokens));
  Value longest = isSegmented() ? segmentLength(size(kTimeAxis)) : size(kTimeAxis);
  return b.mul(index, b.ceilDiv(b.max(longest, 1), tokens));
}

Sequence Frame::sequenceOfSpan(Value span, int tokens) {
  if (!func.getPacked())
    return sequence(b.div(span, firstSpan(b.i32(1), tokens)));
  // A binary search for the last sequence whose first span is at most `span`. It tries one bit of
  // the index at a time, from the highest that `count` has.
  Value count = size(kSequenceCount);
  Value skipped =
      b.make<LLVM::CountLeadingZerosOp>(b.getI32Type(), count, /*is_zero_poison=*/false);
  return sequence(b.loop(skipped, 32, 1, b.i32(0), [&](Value bit, ValueRange found) {
    Value tried =
        b.min(b.add(found[0], b.shiftLeft(b.i32(1), b.sub(b.i32(31), bit))), b.sub(count, 1));
    return Code::Values{b.select(b.atLeast(span, firstSpan(tried, tokens)), tried, found[0])};
  })[0]);
}

Count Frame::workItems() const {
  return work.parallel ? Count{kSpanCount, work.span} : Count{nameOfSize(kSequenceCount)};
}

Value Frame::listedSequence(Value place) {
  Value list = argument({Argument::Kind::Pointer, kWorkList});
  Value isNull = b.equal(b.make<LLVM::PtrToIntOp>(b.getI64Type(), list), 0);
  Type i32 = b.getI32Type();
  return b.choose(
      isNull, i32, [&] { return Code::Values{place}; },
      [&] {
        return Code::Values{b.make<LLVM::LoadOp>(i32, b.element(list, i32, b.widen(place)))};
      })[0];
}

Value Frame::takesPlace(Value place) {
  Value waiting = size(kFirstWaiting), count = size(kSequenceCount);
  auto decide = [&] {
    Value leader = tokensOf(listedSequence(b.i32(0))).length;
    Value other = tokensOf(listedSequence(b.min(waiting, b.sub(count, 1)))).length;
    other = b.select(b.less(waiting, count), b.sub(other, b.div(other, 4)), b.i32(0));
    Value leads = b.less(size(kLeastLead), b.sub(leader, other));
    return Code::Values{b.equal(leads, b.equal(size(kTakesLeader), 1))};
  };
  return b.choose(b.bitAnd(b.equal(place, 0), b.less(b.i32(0), waiting)), b.getI1Type(), decide,
                  [&] { return Code::Values{b.integer(1, b.getI1Type())}; })[0];
}

Sequence Frame::workItem(Value index) {
  if (func->hasAttr(plan::kListedAttribute))
    index = listedSequence(index);
  Sequence found = work.parallel ? sequenceOfSpan(index, work.span) : sequence(index);
  if (work.span != 0)
    found.span = firstSpan(found.index, work.span);
  if (work.overSpans != 0) {
    found.start = found.span = firstSpan(index, work.overSpans);
    found.length = b.max(b.sub(firstSpan(b.add(index, 1), work.overSpans), found.start), 0);
  }
  if (!work.parallel)
    return found;
  // The count of packed spans is an upper bound, so a span may lie outside its sequence. It is then
  // empty.
  Value skipped = b.mul(b.sub(index, found.span), work.span);
  Value length = b.min(b.sub(found.length, skipped), work.span);
  found.start = b.add(found.start, skipped);
  found.length = b.select(b.inRange(skipped, found.length), length, b.i32(0));
  found.span = index;
  return found;
}

Value Frame::pickToken(rec::Pick pick, const Sequence &sequence, Value current) {
  Value anchor;
  if (pick.anchor == rec::Anchor::First)
    anchor = b.i32(0);
  else if (pick.anchor == rec::Anchor::Last)
    anchor = b.sub(sequence.wholeLength, 1);
  else
    anchor = b.sub(sequence.start, sequence.wholeStart);
  if (current && !pick.isFixed())
    anchor = b.add(anchor, current);
  return b.add(anchor, pick.distance);
}

/// Every sequence has an entry, so a token that it lacks reads one of its own.
Value Frame::pickSpan(rec::DimAttr spans, const Sequence &sequence) {
  Value token = pickToken(spans.getPick(), sequence, {});
  token = b.max(b.min(token, b.sub(sequence.wholeLength, 1)), 0);
  return b.add(firstSpan(sequence.index, spans.getBlock()), b.div(token, spans.getBlock()));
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
  rec::DimAttr spans = tensor.dim(kBatchAxis);
  advance(rec::kBatch, spans && spans.getPick().isFixed() ? pickSpan(spans, sequence)
                                                          : batchEntry(tensor, sequence));
  advance(rec::kTime, tensor.token() == rec::Pick() ? sequence.start : sequence.wholeStart);
  for (auto dim : tensor.dims.getAsRange<rec::DimAttr>())
    if (dim.getPick().isFixed() && dim.getAxis() != kTimeAxis && dim != spans)
      advance(axes.axis(dim.getAxis()), b.i32(dim.getPick().distance));
  if (head)
    advance(rec::kHead, headEntry(tensor, head));
  return total;
}

} // namespace recurc
