// A caller's tensors, matched to a spec's axes.
#pragma once

#include "dialect/contract/Indices.h"
#include "dialect/contract/Plan.h"
#include "recurc/recurc.h"
#include "runtime/call/Config.h"

#include <optional>
#include <span>

namespace recurc::runtime {

using Shape = std::vector<int64_t>;

struct Tensor {
  std::string name;
  char *data = nullptr;
  recurc_device device{};
  DType dtype = DType::F32;
  /// Strides count elements.
  Shape shape, strides;
  /// A bound call is launched many times, each with a new list of addresses. The tensor starts at
  /// addresses[position] + offset, in bytes. Only temporaries in the workspace have an offset.
  int position = 0;
  int64_t offset = 0;

  /// Checks and copies what the C API was given.
  static Tensor from(const recurc_tensor &tensor);
  [[nodiscard]] bool isEmpty() const;
};

Shape contiguousStrides(const Shape &shape);
std::string describe(const Shape &shape);

/// One axis of a tensor. The stride counts elements unless stated otherwise.
struct Extent {
  int64_t size = 1, stride = 0;
};

/// A tensor whose axes have been matched with the names that the spec declares for them.
struct View {
  Tensor tensor;
  const std::vector<Dim> *dims = nullptr;
  bool isOutput = false;
  /// By name. An optional axis that the tensor lacks, or that has length 1, is not listed. Any
  /// other axis of length 1 has stride 0 here, whatever the caller gave.
  std::map<std::string, Extent> axes;
  /// The tensor's batch axes: one for `B`, and any number for `B...`. axes["B"] is their
  /// flattening.
  std::vector<Extent> leading;
};

/// All the tensors of one call, and the sizes that follow from their shapes.
class Call {
public:
  /// Throws unless the tensors fit the spec and each other.
  Call(const Settings &settings, std::span<const Tensor> tensors);

  [[nodiscard]] int64_t size(const std::string &name) const { return sizes.at(name); }
  /// For a size that the runtime supplies.
  void setSize(const std::string &name, int64_t value) { sizes[name] = value; }
  /// Evaluates one of a plan's formulas for this call, with so many subtokens for each token.
  [[nodiscard]] int64_t count(const Count &count, int subtokens = 1) const;
  /// The length of T, counted in subtokens. Throws if kernels could not number them all.
  [[nodiscard]] int64_t tokens(int subtokens) const;
  /// For a tensor with the axis `H/G`: H / G, the heads that share each entry. Otherwise 0.
  [[nodiscard]] int64_t groupSize(const View &view) const;
  [[nodiscard]] const View &view(const std::string &name) const { return views.at(name); }
  /// The shape that an output must have.
  [[nodiscard]] Shape shapeOf(const TensorDecl &output) const;
  [[nodiscard]] bool hasF64() const;
  [[nodiscard]] bool isPacked() const { return indices.contains(kSequenceOffsets); }
  [[nodiscard]] bool isPooled() const { return indices.contains(kReadSlots); }
  [[nodiscard]] bool isInPool(const std::string &tensor) const;
  /// Cuts each sequence into `count` segments. From here on, kSequenceCount counts the segments.
  void splitIntoSegments(int64_t count);
  /// Sets which of the plan's runs between checkpoints is bound next. See kLeg.
  void setCheckpointRun(int64_t run) { sizes[kLeg] = run; }

  /// A kernel has one batch stride for each tensor. If some tensor's leading axes cannot be
  /// flattened without a copy, as by `view(-1, ...)`, the kernel's batch is only the innermost of
  /// them, and it is launched once for each slice along the others. This counts those slices, and
  /// is otherwise 1.
  [[nodiscard]] int64_t batchSlices() const { return sliceCount; }
  /// The bytes from the start of a view to the start of one of those slices.
  [[nodiscard]] int64_t offsetOfSlice(const View &view, int64_t slice) const;

  const Settings &settings;
  recurc_device device{};
  /// The inputs and outputs, and after Workspace::addViews the plan's temporaries too.
  std::map<std::string, View> views;
  /// The index tensors: `cu_seqlens`, the state slots and the accepted counts.
  std::map<std::string, Tensor> indices;
  /// kResiduals, if the caller gave it.
  std::optional<Tensor> residuals;
  /// How many tensors the caller gave. A launch's list of addresses starts with theirs. The
  /// workspace's address follows, and then the value of kInPlace, which depends on the addresses
  /// and so is not known before the launch either.
  int tensorCount;
  [[nodiscard]] int workspacePosition() const { return tensorCount; }
  [[nodiscard]] int inPlacePosition() const { return tensorCount + 1; }

private:
  void add(const Tensor &tensor);
  /// Records a size, or throws if an earlier source gave it another value.
  void unify(const std::string &name, int64_t size, const std::string &source);
  void addIndex(const Tensor &tensor);
  void bindSlots();
  void bindBatch();
  void bindFeatures();
  void bindGroups();
  void foldLeadingAxes();
  void checkGradients() const;

  std::map<std::string, int64_t> sizes;
  /// Where each size came from, for messages.
  std::map<std::string, std::string> sources;
  /// The shape of the leading axes that `B...` stands for.
  Shape batchShape;
  int64_t sliceCount = 1;
};

} // namespace recurc::runtime
