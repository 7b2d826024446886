#include "lowering/Frame.h"

#include "dialect/contract/Interface.h"

using namespace mlir;

namespace recurc {

BoundTensor::BoundTensor(Operation *op)
    : name(op->getAttrOfType<StringAttr>("name").str()), dims(op->getAttrOfType<ArrayAttr>("dims")),
      binding(op->getAttrOfType<rec::BindingAttr>("binding")) {
  for (auto dim : dims.getAsRange<rec::DimAttr>())
    group += dim.getGroup();
}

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
  if (!axes.of(tensor.dims).has(axis))
    return b.i64(0);
  if (tensor.binding.getUnitAxis() == axes.name(axis))
    return b.i64(1);
  return argument({Argument::Kind::Stride, tensor.name, axes.name(axis).str()});
}

Value Frame::size(StringRef name) {
  return b.narrow(argument({Argument::Kind::Size, "", name.str()}));
}

Value Frame::sequenceStart(Value index) {
  Type type = *func.getPacked();
  Value offsets = argument({Argument::Kind::Pointer, kSequenceOffsets});
  Value start = b.widen(b.make<LLVM::LoadOp>(type, b.element(offsets, type, b.widen(index))));
  return b.narrow(b.min(b.max(start, 0), b.widen(size(kTimeAxis))));
}

Sequence Frame::sequence(Value index) {
  if (!func.getPacked())
    return {index, index, b.i32(0), size(kTimeAxis)};
  Value start = sequenceStart(index);
  return {index, b.i32(0), start, b.max(b.sub(sequenceStart(b.add(index, 1)), start), 0)};
}

Value Frame::headEntry(const BoundTensor &tensor, Value head) {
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
  advance(rec::kBatch, axes.of(tensor.dims).has(rec::kTime) ? sequence.batch : sequence.index);
  advance(rec::kTime, sequence.start);
  if (head)
    advance(rec::kHead, headEntry(tensor, head));
  return total;
}

} // namespace recurc
