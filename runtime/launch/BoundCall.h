// A call whose kernel launches are all worked out from its shapes and strides. Only the tensors'
// addresses are left open, so that launching it again costs the host little.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/launch/Aliasing.h"

namespace recurc::runtime {

/// Whether the plan for calls like this one should have stages that take segments. `processors` is
/// the GPU's count of SMs. With 0, segments are used only if the settings ask for them.
Split chooseSplit(const Call &call, const Signature &signature, int processors);

class BoundCall {
public:
  /// Throws unless the tensors fit the signature. The program must outlive this.
  BoundCall(const Device &device, const Program &program, const Signature &signature, Call call);

  [[nodiscard]] size_t workspaceBytes() const { return fastest.workspace; }
  [[nodiscard]] int segmentCount() const { return segments; }
  [[nodiscard]] size_t residualCount() const { return residuals; }
  /// The index of the variant that runs the first stage.
  [[nodiscard]] size_t firstVariant() const { return fastest.variant; }
  /// `data` has an address for each tensor, in the order in which they were given. `memory` and
  /// `bytes` are the workspace.
  void launch(std::span<void *const> data, void *memory, size_t bytes, void *stream) const;

private:
  /// A non-empty tensor, with what each launch needs to check its address.
  struct CheckedTensor {
    Tensor tensor;
    Footprint footprint;
    int alignment;
    bool isOutput = false;
    /// Whether it may be updated in place.
    bool isState = false;
  };

  /// All the dispatches of the call, the bytes of workspace that they need, and the first stage's
  /// variant.
  struct Launches {
    std::vector<Dispatch> dispatches;
    size_t workspace = 0, variant = 0;
  };

  /// Binds the plan's stages from `first` to before `end`, and then the index check. With
  /// `mayBalance`, it may stagger them, or give them a work list.
  Launches bindStages(int first, int end, size_t temporaryBytes, bool mayBalance);
  void bindResiduals(const Tensor &tensor);
  void checkAddresses(std::span<void *const> data) const;
  /// Throws if an output shares memory with another tensor, unless it is a state that is updated in
  /// place. Returns the value of kInPlace.
  [[nodiscard]] bool checkAliasing(std::span<void *const> data) const;
  [[nodiscard]] const Launches &chooseLaunches(std::span<void *const> data, void *memory,
                                               size_t bytes) const;

  const Device &device;
  const Program &program;
  Call call;
  std::vector<CheckedTensor> checkedTensors;
  /// The index check works on whole sequences, so it is bound before they are cut into segments.
  std::vector<Dispatch> indexCheck;
  Launches fastest;
  /// Staggering and the work list need extra workspace. If `fastest` uses one, this is the fallback
  /// for a caller who lends only enough for the temporaries.
  std::optional<Launches> unbalanced;
  int segments = 1;
  size_t residuals = 0;
};

} // namespace recurc::runtime
