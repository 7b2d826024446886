// How a kernel finds a sequence's state slots in the caller's pool. dialect/contract/Indices.h
// describes the index tensors.
#include "dialect/contract/Indices.h"
#include "lowering/kernel/Frame.h"

using namespace mlir;

namespace recurc {

Type Frame::indexType(StringRef tensor) {
  auto types = func->getAttrOfType<DictionaryAttr>(plan::kIndicesAttribute);
  auto type = types ? types.getAs<TypeAttr>(tensor) : nullptr;
  return type ? type.getValue() : Type();
}

bool Frame::isRagged() { return func.getPacked() || indexType(kCheckpointSlots); }

Value Frame::loadIndex(StringRef tensor, Value row, Value column) {
  Value offset = b.i64(0);
  for (auto [index, axis] : llvm::zip(std::array{row, column}, kIndexAxes))
    if (index) {
      Value stride = argument({Argument::Kind::Stride, tensor.str(), axis});
      offset = b.add(offset, b.mul(b.widen(index), stride));
    }
  Type type = indexType(tensor);
  Value data = argument({Argument::Kind::Pointer, tensor.str()});
  return b.widen(b.make<LLVM::LoadOp>(type, b.element(data, type, offset)));
}

Value Frame::loadSlot(StringRef tensor, Value row, Value column) {
  Value slot = loadIndex(tensor, row, column), none = b.i32(-1);
  Value isInside = b.inRange(slot, argument({Argument::Kind::Size, "", kSlotCount}));
  Value isPadding = b.equal(slot, argument({Argument::Kind::Size, "", kPadSlot}));
  Value inside = b.select(isInside, b.narrow(slot), none);
  return b.select(isPadding, none, inside);
}

Value Frame::isInPlace() { return b.equal(size(kInPlace), 1); }

bool Frame::hasFinalSlot() {
  return indexType(kWriteSlots) || !indexType(kAccepted) || !indexType(kCheckpointSlots);
}

void Frame::findSlots(Sequence &sequence, Value row) {
  if (indexType(kAccepted)) {
    Value column = b.sub(loadIndex(kAccepted, row), 1), none = b.i32(-1);
    Value exists = b.inRange(column, argument({Argument::Kind::Size, "", kCandidateCount}));
    Value slot = loadSlot(kReadSlots, row, b.select(exists, column, b.i64(0)));
    sequence.readSlot = b.select(exists, slot, none);
  } else {
    sequence.readSlot = loadSlot(kReadSlots, row);
  }
  sequence.writeSlot = indexType(kWriteSlots) ? loadSlot(kWriteSlots, row) : sequence.readSlot;
  Value lowest = b.min(sequence.readSlot, sequence.writeSlot);
  if (indexType(kSequenceOffsets)) {
    // Engines pad a batch with empty sequences, whose slot may be another sequence's. Writing the
    // same state back there would race with that sequence.
    Value start = loadOffset(row), end = loadOffset(b.add(row, 1));
    Value isEmpty = b.equal(start, end), keepsSlot = b.equal(sequence.readSlot, sequence.writeSlot);
    Value isIdle = b.bitAnd(isEmpty, keepsSlot);
    lowest = b.select(b.bitAnd(isIdle, isInPlace()), b.i32(-1), lowest);
  }
  sequence.isLive = b.atLeast(lowest, 0);
}

Value Frame::reachedCheckpoints(const Sequence &sequence) {
  Value reached = b.div(sequence.length, size(kCheckpointTokens));
  return b.min(reached, size(kCheckpointCount));
}

Frame::Checkpoint Frame::lastCheckpoint(const Sequence &sequence, Value row, Value columns) {
  Value every = size(kCheckpointTokens);
  Code::Values last = b.loop(
      b.i32(0), columns, 1, {b.i32(0), sequence.readSlot}, [&](Value column, ValueRange before) {
        Value slot = loadSlot(kCheckpointSlots, row, column);
        Value isKept = b.atLeast(slot, 0);
        Value tokens = b.mul(b.add(column, 1), every);
        return Code::Values{b.select(isKept, tokens, before[0]), b.select(isKept, slot, before[1])};
      });
  return {last[0], last[1]};
}

void Frame::narrowToCheckpoints(Sequence &sequence, Value row) {
  Value every = size(kCheckpointTokens), run = size(kLeg), count = size(kCheckpointCount);
  Value reached = reachedCheckpoints(sequence);
  // Run c of the plan goes from the last checkpoint that was written to checkpoint c, and the last
  // run goes on to the end of the sequence.
  Checkpoint last = lastCheckpoint(sequence, row, b.min(run, reached));
  Value isLast = b.equal(run, count);
  Value own = loadSlot(kCheckpointSlots, row, b.min(run, b.sub(count, 1)));
  Value end = b.select(isLast, sequence.length, b.mul(b.add(run, 1), every));
  sequence.readSlot = last.slot;
  sequence.writeSlot = b.select(isLast, hasFinalSlot() ? sequence.writeSlot : last.slot, own);
  sequence.start = b.add(sequence.start, last.tokens);
  sequence.length = b.sub(end, last.tokens);
  sequence.wholeStart = sequence.start;
  sequence.wholeLength = sequence.length;

  // The last run has work if tokens remain, or if the state must move to another slot. Any other
  // has work if its checkpoint is not padding, and the sequence is long enough to reach it.
  Value moves = b.less(b.i32(0), b.bitXor(sequence.readSlot, sequence.writeSlot));
  Value changes = b.bitOr(moves, b.less(last.tokens, end));
  Value isWanted = b.atLeast(own, 0), isReached = b.bitAnd(isWanted, b.less(run, reached));
  sequence.isLive = b.bitAnd(sequence.isLive, b.select(isLast, changes, isReached));
}

void Frame::skipUnlessLive(const Sequence &sequence) {
  if (!sequence.isLive)
    return;
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointAfterValue(sequence.isLive);
  auto branch = scf::IfOp::create(b, sequence.isLive, /*withElseRegion=*/false);
  Block *outer = branch->getBlock(), *inner = branch.thenBlock();
  inner->getOperations().splice(inner->begin(), outer->getOperations(),
                                std::next(branch->getIterator()), outer->end());
}

} // namespace recurc
