// The CPU's kernels. One call takes one work item, a sequence or a span, through one head or a
// strip of heads. Serial and chunked loops share this code: in a serial one, arrays simply lack the
// axis T.
//
// A kernel's parameters are a pointer to its 64-bit arguments, its block's number, and a pointer to
// the calling thread's scratch memory.
#include "dialect/contract/Interface.h"
#include "lowering/emit/cpu/Evaluator.h"
#include "lowering/emit/cpu/Passes.h"
#include "lowering/emit/cpu/Storage.h"
#include "lowering/plan/Launches.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Forms.h"
#include "lowering/support/Types.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::cpu {
namespace {

/// A convolution's channels are its heads, and its vectors run along them, so a block takes many.
constexpr int kChannelStrip = 256;
/// The pieces of a `rec.total` that one call sums.
constexpr int kPiecesInBlock = 1024;
constexpr int64_t kMaxScratchBytes = int64_t{1} << 30;

/// Each argument is read from the array at the kernel's start.
Frame::Declare argumentsOf(Block &entry) {
  return [&entry](const Argument &argument, unsigned position) {
    Code top(entry.getParentOp()->getLoc(), &entry, entry.begin());
    Value arguments = entry.getArgument(0);
    Type type = argument.kind == Argument::Kind::Pointer ? arguments.getType() : top.getI64Type();
    return top.make<LLVM::LoadOp>(type,
                                  top.element(arguments, top.getI64Type(), top.i64(position)));
  };
}

class KernelEmitter {
public:
  KernelEmitter(Frame &frame, Code &b, Block &entry, Type real, int chunkTokens)
      : frame(frame), work(frame.work), axes(frame.axes), b(b), entry(entry),
        recurrence(findRecurrence(frame.func)), conv(dyn_cast<ConvOp>(recurrence)), real(real),
        chunkTokens(chunkTokens), strip(conv ? kChannelStrip : frame.func.stripHeads()),
        arrays(b, entry.getArgument(2), real), values(b, arrays, axes, real) {
    for (auto op : frame.func.getOps<ConvAdjointOp>())
      adjoint = op;
  }

  void emit() {
    orderAxes();
    Value block = entry.getArgument(1), strips = b.ceilDiv(b.widen(frame.headCount()), strip);
    sequence = frame.workItem(b.narrow(b.div(block, strips)));
    head = b.narrow(b.mul(b.rem(block, strips), strip));
    if (strip > 1)
      arrays.setCount(kHead, b.widen(b.min(b.sub(frame.headCount(), head), strip)));

    sortOps();
    run(before);
    startStates();
    Value length = b.widen(sequence.length);
    if (conv && work.parallel)
      runConvolutionSpan(length);
    else if (work.span == 0 || work.parallel)
      runTokens(b.i64(0), length);
    else
      walk(b.ceilDiv(length, work.span), work.reverse, [&](Value span) { runSpan(span, length); });
    for (auto [output, sum] : sums)
      store(output, [&](const Point &point) { return arrays.load(sum, point); });
    if (conv && work.parallel)
      b.when(b.equal(sequence.start, sequence.wholeStart), [&] { finishConvolution(); });
    else
      run(after);
    frame.skipUnlessLive(sequence);
    frame.kernel.grid = {frame.workItems(), {frame.func.getHeadAxis().str(), strip}};
    frame.kernel.sharedBytes = arrays.bytes();
  }

private:
  /// Axes that nothing sums over come last, so that vectors run along them.
  void orderAxes() {
    if (chunkTokens != 0)
      arrays.addAxis(kTime, chunkTokens);
    // A serial loop has no matrices between tokens. It uses T' for the tokens of a span whose
    // states or gradients it keeps.
    if (chunkTokens != 0 || work.replayed != 0)
      arrays.addAxis(kSource, chunkTokens != 0 ? chunkTokens : work.span);
    if (adjoint)
      arrays.addAxis(kSource, work.span + pastTaps());
    AxisSet summed;
    frame.func.walk([&](Operation *op) {
      if (auto name = op->getAttrOfType<StringAttr>("axis"); name && name != work.rows)
        summed = (summed | AxisSet{axes.axis(name)}).features();
    });
    for (AxisSet group : {summed, axes.allFeatures() - summed})
      for (Axis axis : group.list())
        arrays.addAxis(axis, axes.size(axis));
    if (strip > 1)
      arrays.addAxis(kHead, strip);
  }

  /// Sorts the ops by when they run: before the loop, for each token or chunk, at the edges of
  /// spans, or after the loop.
  void sortOps() {
    DenseSet<Operation *> late{recurrence};
    for (Operation &op : *frame.func.getBody()) {
      auto output = dyn_cast<OutputOp>(op);
      AxisSet has;
      if (output)
        has = axes.of(output.getDims()) | axes.of(output.getValue());
      else if (op.getNumResults() != 0)
        has = axes.of(op.getResults().back());
      if (&op == recurrence && !conv) {
        llvm::append_range(during, llvm::make_pointer_range(body().without_terminator()));
      } else if (&op == adjoint) {
        // The state's gradient is known only at the end, and the others at each token.
        during.push_back(&op);
        late.insert(&op);
      } else if (has.has(kTime)) {
        during.push_back(&op);
      } else if (isa<InputOp, OutputOp>(op) && !work.parallel && BoundTensor(&op).isPerSpan()) {
        atEdges.push_back(&op);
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

  Block &body() { return recurrence->getRegion(0).front(); }

  void startStates() {
    ValueRange inits = conv ? recurrence->getOperands().take_back() : recurrence->getOperands();
    for (auto [index, init] : llvm::enumerate(inits)) {
      states.push_back(values.define(recurrence->getResult(index)));
      if (index >= static_cast<size_t>(work.replayed))
        values.copy(init, states.back());
      if (!conv)
        values.stored[body().getArgument(index)] = states.back();
    }
    for (auto output : frame.func.getOps<OutputOp>()) {
      if (!axes.of(output.getValue()).has(kTime) || axes.of(output.getDims()).has(kTime))
        continue;
      Array sum = sums[output] = arrays.allocate(axes.of(output.getDims()));
      arrays.forEach(sum.axes, arrays.last(sum.axes),
                     [&](const Point &point) { arrays.store(arrays.splat(0, point), sum, point); });
    }
  }

  void walk(Value count, bool isReverse, function_ref<void(Value)> visit) {
    b.loop(b.i64(0), count, 1,
           [&](Value index) { visit(isReverse ? b.sub(b.sub(count, 1), index) : index); });
  }

  void runSpan(Value span, Value length) {
    Value firstSpan = std::exchange(sequence.span, b.add(sequence.span, b.narrow(span)));
    Value first = b.mul(span, work.span), end = b.min(b.add(first, work.span), length);
    // A span's edge lies before its first token, so a reverse scan reaches it last. Two reverse
    // loops differ. A replay loads its states as it enters the span. And the scan of a chunk form's
    // adjoint, which is not mirrored, saves the adjoint that it enters with.
    bool isEdgeLast =
        work.mirrored || (work.reverse && work.replayed == 0 && isa<ScanOp>(recurrence));
    if (!isEdgeLast)
      run(atEdges);
    if (work.replayed != 0)
      replay(first, end);
    else
      runTokens(first, end);
    if (isEdgeLast)
      run(atEdges);
    sequence.span = firstSpan;
  }

  void runTokens(Value first, Value end) {
    int step = std::max(chunkTokens, 1);
    walk(b.ceilDiv(b.sub(end, first), step), work.reverse, [&](Value index) {
      token = b.add(first, b.mul(index, step));
      for (Axis axis : {kTime, kSource})
        arrays.setCount(axis, b.min(b.sub(end, token), chunkTokens));
      run(during);
      advance(0, conv ? 0 : states.size());
    });
    token = {};
  }

  /// Those of a token's ops that these values need, in order.
  SmallVector<Operation *> opsFor(ValueRange wanted) {
    DenseSet<Operation *> needed;
    for (Value value : wanted)
      needed.insert(value.getDefiningOp());
    for (Operation *op : llvm::reverse(during))
      for (Value operand : needed.contains(op) ? op->getOperands() : ValueRange())
        needed.insert(operand.getDefiningOp());
    return llvm::filter_to_vector(during, [&](Operation *op) { return needed.contains(op); });
  }

  int64_t pastTaps() { return axes.size(axes.axis(conv.getTapAxis())) - 1; }

  /// One span of a convolution's backward pass. An input's gradient needs the output's at later
  /// tokens, so a first pass finds those, and a second does the rest.
  void runConvolutionSpan(Value length) {
    Value skipped = b.widen(b.sub(sequence.start, sequence.wholeStart));
    Value zero = b.i64(0), isEmpty = b.equal(length, 0);
    // The window is filled from the tokens before the span, or else from the state.
    Value lead =
        b.select(isEmpty, zero, b.min(skipped, axes.size(axes.axis(conv.getHistoryAxis()))));
    auto pass = [&](Value end, function_ref<void()> atToken) {
      values.copy(conv.getState(), states[0]);
      b.loop(b.sub(zero, lead), zero, 1, [&](Value index) {
        token = index;
        run(opsFor(conv.getOutput()));
      });
      b.loop(zero, end, 1, [&](Value index) {
        token = index;
        atToken();
      });
      token = {};
    };
    if (adjoint) {
      around = {arrays.allocate({kSource, kHead}), b.sub(b.widen(sequence.wholeLength), skipped)};
      auto keep = [&](Value index, function_ref<Value(const Point &)> gradient) {
        arrays.forEach({kHead}, kHead, [&](const Point &point) {
          arrays.store(gradient(point), around.ofOutputs, point.with(kSource, index));
        });
      };
      Value needed = b.add(length, pastTaps());
      Value present = b.select(isEmpty, zero, b.min(needed, around.remaining));
      pass(present, [&] {
        run(opsFor(adjoint.getOfOutput()));
        keep(token, [&](const Point &point) { return values.at(adjoint.getOfOutput(), point); });
      });
      b.loop(present, needed, 1, [&](Value index) {
        keep(index, [&](const Point &point) { return arrays.splat(0, point); });
      });
    }
    pass(length, [&] { run(during); });
  }

  /// What a convolution's backward pass does once for each sequence.
  void finishConvolution() {
    if (adjoint)
      values.defineStateGradient(adjoint, around);
    run(after);
  }

  /// Runs a span forwards and keeps each token's states, then runs the whole step backwards.
  void replay(Value first, Value end) {
    SmallVector<Operation *> forward =
        opsFor(body().back().getOperands().take_front(work.replayed));
    SmallVector<Array> history;
    for (int i = 0; i < work.replayed; ++i) {
      values.copy(recurrence->getOperand(i), states[i]);
      history.push_back(arrays.allocate(states[i].axes | AxisSet{kSource}));
    }
    walk(b.sub(end, first), /*isReverse=*/false, [&](Value index) {
      token = b.add(first, index);
      for (auto [state, kept] : llvm::zip(states, history))
        values.copy(state, kept, Point().with(kSource, index));
      run(forward);
      advance(0, history.size());
    });
    walk(b.sub(end, first), /*isReverse=*/true, [&](Value index) {
      token = b.add(first, index);
      for (auto [state, kept] : llvm::zip(states, history))
        values.copy(kept, state, Point().with(kSource, index));
      run(during);
      advance(history.size(), states.size());
    });
    token = {};
  }

  /// Gives the states from `first` up to `end` their next values.
  void advance(size_t first, size_t end) {
    if (end == first + 1)
      return values.copy(body().back().getOperand(first), states[first]);
    // One state's next value may be another state, so none changes until all are read.
    SmallVector<Array> next;
    for (size_t i = first; i < end; ++i)
      values.copy(body().back().getOperand(i), next.emplace_back(arrays.allocate(states[i].axes)));
    for (size_t i = first; i < end; ++i)
      values.copy(next[i - first], states[i], {});
  }

  void run(ArrayRef<Operation *> ops) {
    while (!ops.empty()) {
      size_t count = values.evaluateTogether(ops);
      if (count == 0)
        runAlone(ops.front());
      ops = ops.drop_front(std::max<size_t>(count, 1));
    }
  }

  void runAlone(Operation *op) {
    if (auto input = dyn_cast<InputOp>(op)) {
      Array array = values.define(input);
      forEachElement(BoundTensor(op), [&](const Point &point, Value address, Type stored) {
        Value x = fromMemory(b, b.make<LLVM::LoadOp>(memoryType(stored), address), real);
        arrays.store(arrays.broadcast(x, point), array, point);
      });
    } else if (auto query = dyn_cast<HasTokenOp>(op)) {
      Array array = values.define(query);
      arrays.forEach(array.axes, kNoAxis, [&](const Point &point) {
        Value exists = b.inRange(pickToken(query.getPick(), point), sequence.wholeLength);
        arrays.store(arrays.broadcast(b.make<arith::UIToFPOp>(real, exists), point), array, point);
      });
    } else if (auto output = dyn_cast<OutputOp>(op)) {
      emitOutput(output);
    } else if (op == adjoint) {
      values.convolveBack(adjoint, around, token);
    } else {
      values.evaluate(op);
    }
  }

  void emitOutput(OutputOp output) {
    Value value = output.getValue();
    if (token && !conv)
      value = body().back().getOperand(cast<OpResult>(value).getResultNumber());
    if (!sums.contains(output))
      return store(output, [&](const Point &point) { return values.at(value, point); });
    Array sum = sums[output];
    arrays.forEach(
        arrays.active(sum.axes | AxisSet{kTime}), arrays.last(sum.axes), [&](const Point &point) {
          arrays.store(b.addf(arrays.load(sum, point), values.at(value, point)), sum, point);
        });
  }

  void store(OutputOp output, function_ref<Value(const Point &)> at) {
    forEachElement(BoundTensor(output), [&](const Point &point, Value address, Type stored) {
      LLVM::StoreOp::create(
          b, toMemory(b, b.make<vector::ExtractOp>(at(point), int64_t{0}), stored), address);
    });
  }

  /// The point's token within the work item. A mirrored loop stores each chunk's tokens last first.
  Value tokenAt(const Point &point) {
    Value index = point.index[kTime];
    if (!index)
      return token;
    return b.add(token, work.mirrored ? b.sub(b.sub(arrays.count(kTime), 1), index) : index);
  }

  Value pickToken(Pick pick, const Point &point) {
    return frame.pickToken(pick, sequence, pick.isFixed() ? Value() : b.narrow(tokenAt(point)));
  }

  /// Scalar loops, which LLVM vectorizes where the tensor's stride is one. They skip a token that
  /// the sequence does not have.
  void forEachElement(const BoundTensor &tensor,
                      function_ref<void(const Point &, Value address, Type stored)> visit) {
    AxisSet looped = arrays.active(axes.of(tensor.dims));
    Value base = frame.offset(tensor, sequence, looped.has(kHead) ? Value() : head);
    arrays.forEach(looped, kNoAxis, [&](const Point &point) {
      Value offset = base;
      for (Axis axis : (looped - AxisSet{kTime}).list()) {
        Value index = point.index[axis];
        if (axis == kHead)
          index = b.widen(frame.headEntry(tensor, b.add(head, b.narrow(index))));
        offset = b.add(offset, b.mul(index, frame.stride(tensor, axis)));
      }
      auto visitAt = [&](Value position) {
        Type stored = tensor.binding.getDtype();
        Value element =
            position ? b.add(offset, b.mul(position, frame.stride(tensor, kTime))) : offset;
        visit(point, b.element(frame.pointer(tensor), memoryType(stored), element), stored);
      };
      if (tensor.token() == Pick())
        return visitAt(tensor.dim(kTimeAxis) ? tokenAt(point) : Value());
      Value picked = pickToken(tensor.token(), point);
      b.when(b.inRange(picked, sequence.wholeLength), [&] { visitAt(b.widen(picked)); });
    });
  }

  Frame &frame;
  const plan::Work &work;
  AxisAnalysis &axes;
  Code &b;
  Block &entry;
  Operation *recurrence;
  ConvOp conv;
  /// In a convolution's backward pass, unless no gradient passes through the convolution itself.
  ConvAdjointOp adjoint;
  Evaluator::Surroundings around;
  Type real;
  int chunkTokens, strip;
  Arrays arrays;
  Evaluator values;
  Sequence sequence;
  Value head, token;
  SmallVector<Operation *> before, during, atEdges, after;
  SmallVector<Array> states;
  /// The outputs that are summed over tokens.
  llvm::MapVector<OutputOp, Array> sums;
};

StringRef kindOf(Operation *recurrence) {
  return TypeSwitch<Operation *, StringRef>(recurrence)
      .Case([](chunk::LoopOp) { return "chunked"; })
      .Case([](TotalOp) { return "total"; })
      .Case([](ConvOp) { return "streaming"; })
      .Default(StringRef("serial"));
}

LogicalResult emitKernel(FuncOp func) {
  auto variant = dyn_cast<plan::VariantOp>(func->getParentOp());
  plan::ChunkingAttr chunking = plan::chunkingOf(func);
  if (!variant || isa<chunk::LoopOp>(findRecurrence(func)) != static_cast<bool>(chunking))
    return emitError(func.getLoc(), "this function has no schedule; start again from the spec");
  if (failed(expandToSums(func)))
    return failure();
  Operation *recurrence = findRecurrence(func);
  int chunk = chunking ? chunking.getTokens() : 0;
  Code b(func.getLoc(), func.getContext());
  b.setInsertionPointToEnd(func->getParentOfType<ModuleOp>().getBody());
  Type pointer = LLVM::LLVMPointerType::get(b.getContext());
  auto function = func::FuncOp::create(b, kernelName(variant, kindOf(recurrence)),
                                       b.getFunctionType({pointer, b.getI64Type(), pointer}, {}));
  // The arguments and the scratch memory alias no tensor.
  for (unsigned position : {0, 2})
    function.setArgAttr(position, "llvm.noalias", b.getUnitAttr());
  Block &entry = *function.addEntryBlock();
  b.setInsertionPointToEnd(&entry);
  Frame frame(func, b, argumentsOf(entry));
  frame.kernel.name = function.getName();
  Type real = plan::optionsOf(func).getF64() ? b.getF64Type() : b.getF32Type();
  if (isa<TotalOp>(recurrence)) {
    VectorPieces pieces(b, real);
    Value first = b.mul(entry.getArgument(1), kPiecesInBlock);
    b.loop(first, b.add(first, kPiecesInBlock), 1,
           [&](Value index) { emitSumOfPiece(frame, b, index, kPiecesInBlock, pieces); });
  } else {
    KernelEmitter(frame, b, entry, real, chunk).emit();
  }
  func::ReturnOp::create(b);
  if (frame.kernel.sharedBytes > kMaxScratchBytes)
    return emitError(func.getLoc(), "one head's values take more than 1 GiB; use smaller feature "
                                    "sizes, or fewer feature axes in one value");
  replaceByKernel(variant, frame.kernel);
  return success();
}

} // namespace
} // namespace recurc::cpu

namespace recurc {

#define GEN_PASS_DEF_CPUFROMSTAGES
#include "lowering/emit/cpu/Passes.h.inc"

namespace {

struct CpuFromStages : impl::CpuFromStagesBase<CpuFromStages> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), cpu::emitKernel)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
