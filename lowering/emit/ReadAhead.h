// Double buffering for a serial kernel's inputs. While one group of tokens is computed, `cp.async`
// copies the next group's to shared memory. Each thread copies exactly the elements that it will
// read, so no barrier is needed, and the data takes no registers while it is in flight.
#pragma once

#include "lowering/emit/KernelBuilder.h"

#include "llvm/ADT/MapVector.h"

namespace recurc::emit {

class ReadAhead {
public:
  /// It takes shared memory from the end of what the kernel has, up to `mostBytes` in all.
  ReadAhead(KernelBuilder &kernel, int mostBytes) : kernel(kernel), mostBytes(mostBytes) {}

  /// An input's tile in this iteration of the loop. Null if a thread's contiguous elements are too
  /// few for `cp.async`, or if shared memory has no room.
  Value receive(Value input, LayoutAttr layout, const Origins &origins, Value iteration);
  /// Starts this iteration's copies of every tile that `receive` has returned.
  void request(const Origins &origins, Value iteration);
  [[nodiscard]] bool isUsed() const { return !copies.empty(); }
  [[nodiscard]] bool covers(Value input) const;

private:
  /// A double buffer: two halves of `bytes` each, for even and odd iterations.
  struct Halves {
    int offset, bytes;
  };
  Value offsetOf(Halves halves, Value iteration);

  KernelBuilder &kernel;
  int mostBytes;
  llvm::MapVector<std::pair<Value, LayoutAttr>, Halves> copies;
};

} // namespace recurc::emit
