// One call of a CPU kernel takes one sequence through one head, or through a strip of a
// convolution's channels. The serial form is the chunked one without the axis T.
#include "lowering/Backends.h"
#include "lowering/Frame.h"
#include "lowering/Types.h"
#include "lowering/cpu/Evaluator.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::cpu {
namespace {

constexpr int kDefaultChunk = 16;
constexpr int64_t kChannelStrip = 256;
constexpr int64_t kMaxScratchBytes = int64_t{1} << 30;

/// bf16 moves as an integer: not every system library has the routines that LLVM would call.
Type memoryType(Type stored) {
  return stored.isBF16() ? IntegerType::get(stored.getContext(), 16) : stored;
}

Value convertFloat(Code &b, Value x, Type to) {
  if (x.getType() == to)
    return x;
  return bytesOf(x.getType()) < bytesOf(to) ? b.make<arith::ExtFOp>(to, x)
                                            : b.make<arith::TruncFOp>(to, x);
}

Value fromMemory(Code &b, Value x, Type real) {
  if (x.getType().isInteger())
    x = b.bitcast(b.shiftLeft(b.make<arith::ExtUIOp>(b.getI32Type(), x), 16), b.getF32Type());
  return convertFloat(b, x, real);
}

Value toMemory(Code &b, Value x, Type stored) {
  if (bytesOf(stored) == 2)
    x = convertFloat(b, x, b.getF32Type());
  if (!stored.isBF16())
    return convertFloat(b, x, stored);
  Value bits = b.bitcast(x, b.getI32Type());
  Value toNearestEven = b.add(b.add(bits, 0x7fff), b.bitAnd(b.shiftRight(bits, 16), 1));
  Value isNaN = b.make<arith::CmpFOp>(arith::CmpFPredicate::UNO, x, x);
  Value rounded = b.select(isNaN, b.i32(0x7fc00000), toNearestEven);
  return b.make<arith::TruncIOp>(b.getI16Type(), b.shiftRight(rounded, 16));
}

class KernelEmitter {
public:
  KernelEmitter(FuncOp func, func::FuncOp kernel, Type real, int chunkTokens)
      : func(func), recurrence(findRecurrence(func)), conv(dyn_cast<ConvOp>(recurrence)),
        entry(*kernel.addEntryBlock()), b(func.getLoc(), &entry, entry.end()),
        frame(func, b, [this](auto &argument, unsigned at) { return loadArgument(argument, at); }),
        axes(frame.axes), real(real), chunkTokens(chunkTokens),
        arrays(b, entry.getArgument(2), real), values(b, arrays, axes, real) {}

  Kernel emit() {
    orderAxes();
    Value block = entry.getArgument(1);
    int64_t strip = conv ? kChannelStrip : 1;
    Value strips = b.ceilDiv(b.widen(frame.headCount()), strip);
    sequence = frame.sequence(b.narrow(b.div(block, strips)));
    head = b.narrow(b.mul(b.rem(block, strips), strip));
    if (conv)
      arrays.setCount(kHead, b.widen(b.min(b.sub(frame.headCount(), head), strip)));

    SmallVector<Operation *> before, during, after;
    sortOps(before, during, after);
    run(before);
    SmallVector<Array> states = startStates();
    Value length = b.widen(sequence.length);
    b.loop(b.i64(0), length, std::max(chunkTokens, 1), [&](Value first) {
      token = first;
      for (Axis axis : {kTime, kSource})
        arrays.setCount(axis, b.min(b.sub(length, first), chunkTokens));
      run(during);
      advance(states);
    });
    token = {};
    run(after);
    func::ReturnOp::create(b);

    frame.kernel.grid = {{kSequenceCount}, {func.getHeadAxis().str(), strip}};
    frame.kernel.sharedBytes = arrays.bytes();
    return frame.kernel;
  }

private:
  Value loadArgument(const Argument &argument, unsigned position) {
    Code top(func.getLoc(), &entry, entry.begin());
    Value arguments = entry.getArgument(0);
    Type type = argument.kind == Argument::Kind::Pointer ? arguments.getType() : top.getI64Type();
    return top.make<LLVM::LoadOp>(type,
                                  top.element(arguments, top.getI64Type(), top.i64(position)));
  }

  /// Axes that nothing sums over come last, so that vectors run along them.
  void orderAxes() {
    if (chunkTokens != 0)
      for (Axis axis : {kTime, kSource})
        arrays.addAxis(axis, chunkTokens);
    AxisSet summed;
    func.walk([&](Operation *op) {
      if (auto name = op->getAttrOfType<StringAttr>("axis"))
        summed = (summed | AxisSet{axes.axis(name)}).features();
    });
    for (AxisSet group : {summed, axes.allFeatures() - summed})
      for (Axis axis : group.list())
        arrays.addAxis(axis, axes.size(axis));
    if (conv)
      arrays.addAxis(kHead, kChannelStrip);
  }

  void sortOps(SmallVector<Operation *> &before, SmallVector<Operation *> &during,
               SmallVector<Operation *> &after) {
    DenseSet<Operation *> late{recurrence};
    for (Operation &op : *func.getBody()) {
      auto output = dyn_cast<OutputOp>(op);
      if (&op == recurrence && !conv) {
        for (Operation &inner : op.getRegion(0).front().without_terminator())
          during.push_back(&inner);
      } else if ((output ? axes.of(output.getDims()) : axes.of(op.getResults().back()))
                     .has(kTime)) {
        during.push_back(&op);
      } else if (output || llvm::any_of(op.getOperands(), [&](Value x) {
                   return late.contains(x.getDefiningOp());
                 })) {
        late.insert(&op);
        after.push_back(&op);
      } else {
        before.push_back(&op);
      }
    }
  }

  SmallVector<Array> startStates() {
    SmallVector<Array> states;
    for (auto [index, init] : llvm::enumerate(conv ? recurrence->getOperands().take_back()
                                                   : recurrence->getOperands())) {
      states.push_back(values.define(recurrence->getResult(index)));
      values.copy(init, states.back());
      if (!conv)
        values.stored[recurrence->getRegion(0).getArgument(index)] = states.back();
    }
    return states;
  }

  void advance(ArrayRef<Array> states) {
    if (conv)
      return;
    Operation *yield = &recurrence->getRegion(0).front().back();
    if (states.size() == 1)
      return values.copy(yield->getOperand(0), states[0]);
    // One state's next value may be another state, so none changes until all are read.
    SmallVector<Array> next;
    for (auto [state, value] : llvm::zip(states, yield->getOperands()))
      values.copy(value, next.emplace_back(arrays.allocate(state.axes)));
    for (auto [from, to] : llvm::zip(next, states))
      values.copy(from, to);
  }

  void run(ArrayRef<Operation *> ops) {
    for (Operation *op : ops) {
      if (auto input = dyn_cast<InputOp>(op)) {
        Array array = values.define(input);
        forEachElement(BoundTensor(op), [&](const Point &point, Value address, Type stored) {
          Value x = fromMemory(b, b.make<LLVM::LoadOp>(memoryType(stored), address), real);
          arrays.store(arrays.broadcast(x, point), array, point);
        });
      } else if (auto output = dyn_cast<OutputOp>(op)) {
        Value value = output.getValue();
        if (token && !conv)
          value = recurrence->getRegion(0).front().back().getOperand(
              cast<OpResult>(value).getResultNumber());
        forEachElement(BoundTensor(op), [&](const Point &point, Value address, Type stored) {
          Value x = b.make<vector::ExtractOp>(values.at(value, point), int64_t{0});
          LLVM::StoreOp::create(b, toMemory(b, x, stored), address);
        });
      } else {
        values.evaluate(op);
      }
    }
  }

  /// Scalar loops, which LLVM vectorizes where the tensor's stride is one.
  void forEachElement(const BoundTensor &tensor,
                      function_ref<void(const Point &, Value address, Type stored)> body) {
    AxisSet looped = arrays.active(axes.of(tensor.dims));
    Value base = frame.offset(tensor, sequence, looped.has(kHead) ? Value() : head);
    if (token)
      base = b.add(base, b.mul(token, frame.stride(tensor, kTime)));
    arrays.forEach(looped, kNoAxis, [&](const Point &point) {
      Value offset = base;
      for (Axis axis : looped.list()) {
        Value index = point.index[axis];
        if (axis == kHead)
          index = b.widen(frame.headEntry(tensor, b.add(head, b.narrow(index))));
        offset = b.add(offset, b.mul(index, frame.stride(tensor, axis)));
      }
      Type stored = tensor.binding.getDtype();
      body(point, b.element(frame.pointer(tensor), memoryType(stored), offset), stored);
    });
  }

  FuncOp func;
  Operation *recurrence;
  ConvOp conv;
  Block &entry;
  Code b;
  Frame frame;
  AxisAnalysis &axes;
  Type real;
  int chunkTokens;
  Arrays arrays;
  Evaluator values;
  Sequence sequence;
  Value head, token;
};

} // namespace
} // namespace recurc::cpu

LogicalResult recurc::lowerToCpu(FuncOp func, const CompileOptions &options, Plan &plan) {
  OpBuilder b(func);
  if (isa<chunk::LoopOp>(findRecurrence(func)))
    plan.chunk = options.chunk != 0 ? options.chunk : cpu::kDefaultChunk;
  Type pointer = LLVM::LLVMPointerType::get(b.getContext());
  auto function = func::FuncOp::create(b, func.getLoc(), "recurc_" + plan.form,
                                       b.getFunctionType({pointer, b.getI64Type(), pointer}, {}));
  for (unsigned position : {0, 2})
    function.setArgAttr(position, "llvm.noalias", b.getUnitAttr());
  Type real = options.doublePrecision ? b.getF64Type() : b.getF32Type();
  Kernel kernel = cpu::KernelEmitter(func, function, real, plan.chunk).emit();
  if (kernel.sharedBytes > cpu::kMaxScratchBytes)
    return emitError(func.getLoc(), "one head's values take more than 1 GiB; use smaller feature "
                                    "sizes, or fewer feature axes in one value");
  kernel.name = function.getName();
  plan.variants = {{.kernels = {kernel},
                    .notes = {std::string("vector loops in ") + (real.isF64() ? "f64" : "f32") +
                              ", with threads over sequences and " + func.getHeadAxis().str()}}};
  func.erase();
  return success();
}
