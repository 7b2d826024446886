// A serial kernel's inputs, copied one group of tokens ahead into shared memory that is each
// thread's own. That takes no registers and no barriers.
#pragma once

#include "lowering/emit/KernelBuilder.h"

#include "llvm/ADT/MapVector.h"

namespace recurc::emit {

class ReadAhead {
public:
  /// It takes shared memory from the end of what the kernel has, up to `mostBytes` in all.
  ReadAhead(KernelBuilder &kernel, int mostBytes) : kernel(kernel), mostBytes(mostBytes) {}

  /// An input's tile in the loop's current turn. Null if it cannot be copied, or has no room.
  Value receive(Value input, LayoutAttr layout, const Origins &origins, Value turn);
  /// Starts the copies for a turn, of every tile that was received.
  void request(const Origins &origins, Value turn);
  [[nodiscard]] bool isUsed() const { return !copies.empty(); }
  [[nodiscard]] bool covers(Value input) const;

private:
  /// Two halves of `bytes`, which turns take alternately.
  struct Halves {
    int offset, bytes;
  };
  Value offsetOf(Halves halves, Value turn);

  KernelBuilder &kernel;
  int mostBytes;
  llvm::MapVector<std::pair<Value, LayoutAttr>, Halves> copies;
};

} // namespace recurc::emit
