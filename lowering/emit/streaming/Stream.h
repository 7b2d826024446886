// The streaming kernel: a causal convolution of W taps,
//
//     y[t] = Σ_j weight[j] x[t − (W − 1) + j].
//
// Each thread takes a few channels over consecutive tokens. It reads and writes vectors along
// whichever axis is contiguous, and carries the last W − 1 inputs in registers. Threads share
// nothing, so there is no shared memory and no barrier, and the tiles' layouts have no thread bits.
#pragma once

#include "lowering/emit/TileEmitter.h"
#include "lowering/schedule/StreamSchedule.h"

namespace recurc::emit {

using schedule::kStreamThreads;
using schedule::StreamSchedule;

/// Emits the forward kernel. The backward kernel derives from it, since it recomputes the output.
class StreamEmitter : public TileEmitter {
public:
  StreamEmitter(KernelBuilder &kernel, rec::ConvOp conv, StreamSchedule schedule);
  void run();

protected:
  /// The `count` inputs before token `end`. Those before the sequence's start come from the state.
  Value inputsBefore(Value end, int count);
  /// The tokens from `start` on, of tiles that are joined end to end along T.
  Value slice(mlir::ValueRange parts, int start, LayoutAttr layout);
  /// result[t] = Σ_j weight[j] · joined[t + j], where the parts are joined along T. `isFlipped`
  /// reverses the order of the weights.
  Value weighted(mlir::ValueRange parts, LayoutAttr layout, bool isFlipped);
  /// Computes the convolution at `count` tokens from `token` on, given the W − 1 inputs before
  /// them. Returns those inputs, followed by the tile of new ones.
  Code::Values convolve(Value token, int count, mlir::ValueRange earlier);
  /// Writes the outputs that have T, or else those whose value lacks T. Neither includes sums over
  /// tokens.
  void writeOutputs(bool ofTokens);

  Value produce(Value value, LayoutAttr layout) override;
  LayoutAttr layoutFor(AxisSet has) override;
  size_t scopeFor(Value value) override;
  bool isPadded(Axis axis) override;

  rec::ConvOp conv;
  StreamSchedule schedule;
  StringAttr time;
  /// The weights' axis, and the state's.
  Axis taps, history;
  /// W − 1, and the size of the state, which is W − 1 or W.
  int past, columns;
  /// The extent along T of the tiles now being emitted.
  int tokens = 1;
  /// Whether those tiles may start at any token, so that they cannot be read as aligned vectors.
  /// A tile along the state's axis then has `tokens` entries too, and stands for one along T.
  bool isShifted = false;

private:
  /// Finds the block's sequence, and returns which span of `blockTokens` in it the block takes.
  Value locateSequence();
  /// One iteration of a thread's loop. It carries the last W − 1 inputs, if there are any.
  Code::Values step(Value token, mlir::ValueRange earlier);
  void writeFinalOutputs();
};

/// In StreamBackward.cpp.
void emitStreamBackward(KernelBuilder &kernel, rec::ConvOp conv, StreamSchedule schedule);

} // namespace recurc::emit
