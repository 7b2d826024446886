// How a GPU reports bad indices without a synchronization. The kernel of Plan::indexCheck sets
// flags in mapped host memory. The host reads them before each later launch, and in
// recurc_check_errors.
#pragma once

#include <cstdint>
#include <string>

namespace recurc::runtime {

/// Memory that both a GPU's kernels and the host can address.
struct MappedMemory {
  void *onHost = nullptr;
  uint64_t onDevice = 0;
};

/// One device's kErrorFlags.
class ErrorFlags {
public:
  ErrorFlags(MappedMemory memory, std::string deviceName);
  ErrorFlags(const ErrorFlags &) = delete;
  /// The memory must outlive this object, since checkAll may read it until then.
  ~ErrorFlags();

  [[nodiscard]] uint64_t deviceAddress() const { return memory.onDevice; }
  /// Throws if finished kernels have set any flag, and clears those.
  void check() const;
  /// The same for every device.
  static void checkAll();

private:
  MappedMemory memory;
  std::string deviceName;
};

} // namespace recurc::runtime
