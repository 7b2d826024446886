// Double buffering for a kernel's inputs. While one group or tile of tokens is computed, `cp.async`
// copies the next one's to shared memory. Each thread copies exactly the elements that it will
// read, so no barrier is needed, and the data takes no registers while it is in flight.
#pragma once

#include "lowering/emit/KernelBuilder.h"

#include "llvm/ADT/MapVector.h"

namespace recurc::emit {

class ReadAhead {
public:
  /// Its buffers may take `freeBytes` of shared memory.
  ReadAhead(KernelBuilder &kernel, int freeBytes) : kernel(kernel), freeBytes(freeBytes) {}

  /// An input's tile in this iteration of the loop. Null if a thread's contiguous elements are too
  /// few for `cp.async`, or if shared memory has no room.
  Value receive(Value input, LayoutAttr layout, const Origins &origins, Value iteration);
  /// A window for every tile that `receive` has returned.
  Code::Values windowsAt(const Origins &origins);
  /// Starts this iteration's copies from those windows.
  void request(mlir::ValueRange windows, Value iteration);
  /// Emitting the loop's body has shown which tiles it receives. This goes back and has
  /// `requestFor` insert their copies: for the first iteration before the loop, and for each next
  /// one at the top of the body.
  void insertRequests(Value iteration, llvm::function_ref<void(Value)> requestFor);
  [[nodiscard]] bool covers(Value input) const;

private:
  tile::WindowOp windowOf(Value input, const Origins &origins);
  Value slotOf(Value buffer, Value iteration);

  KernelBuilder &kernel;
  int freeBytes;
  /// For each input and layout, its buffer in a ring of two slots.
  llvm::MapVector<std::pair<Value, LayoutAttr>, Value> copies;
};

} // namespace recurc::emit
