// A launch with everything worked out but its addresses.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/launch/Aliasing.h"

namespace recurc::runtime {

/// Whether a kernel for calls like this one should have steps for segments. With no processors,
/// only if the settings ask for them.
Split chooseSplit(const Call &call, const Signature &signature, int processors);

class BoundCall {
public:
  /// Throws unless the tensors are like the signature's. The program must outlive this.
  BoundCall(const Device &device, const Program &program, const Signature &signature, Call call);

  [[nodiscard]] size_t workspaceBytes() const { return fastest.workspace; }
  [[nodiscard]] int segmentCount() const { return segments; }
  [[nodiscard]] size_t firstVariant() const { return fastest.variant; }
  /// `data` has an address for each tensor, in the order in which they were given.
  void launch(std::span<void *const> data, void *memory, size_t bytes, void *stream) const;

private:
  /// A tensor that has elements.
  struct Place {
    Tensor tensor;
    Footprint footprint;
    int alignment;
    bool isOutput = false;
    /// Whether it may be updated in place.
    bool isState = false;
  };

  struct Launches {
    std::vector<Dispatch> dispatches;
    size_t workspace = 0, variant = 0;
  };

  Launches bindSteps(int first, int end, size_t temporaryBytes, bool mayStagger);
  void checkAddresses(std::span<void *const> data) const;
  /// Throws if an output shares memory with another tensor, unless it is a state that is updated in
  /// place. Returns the value of kInPlace.
  [[nodiscard]] bool checkAliasing(std::span<void *const> data) const;
  [[nodiscard]] const Launches &chooseLaunches(std::span<void *const> data, void *memory,
                                               size_t bytes) const;

  const Device &device;
  const Program &program;
  Call call;
  std::vector<Place> places;
  /// It takes whole sequences, even where the steps take segments.
  std::vector<Dispatch> indexCheck;
  Launches fastest;
  /// Where that staggers a step: what a caller gets who lends only enough for the temporaries.
  std::optional<Launches> leanest;
  int segments = 1;
};

} // namespace recurc::runtime
