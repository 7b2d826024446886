// A caller's tensors, matched to a spec's axes.
#pragma once

#include "dialect/contract/Indices.h"
#include "dialect/contract/Plan.h"
#include "recurc/recurc.h"
#include "runtime/call/Config.h"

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
  /// It starts `offset` bytes from the launch's address of this number.
  int position = 0;
  int64_t offset = 0;

  /// Checks and copies what the C API was given.
  static Tensor from(const recurc_tensor &tensor);
  [[nodiscard]] bool isEmpty() const;
};

Shape contiguousStrides(const Shape &shape);
std::string describe(const Shape &shape);

struct Extent {
  int64_t size = 1, stride = 0;
};

struct View {
  Tensor tensor;
  const std::vector<Dim> *dims = nullptr;
  bool isOutput = false;
  /// A dropped axis is not listed. The stride of an axis of one element is zero.
  std::map<std::string, Extent> axes;
  /// The axes that B stands for.
  std::vector<Extent> leading;
};

class Call {
public:
  /// Throws unless the tensors fit the spec and each other.
  Call(const Settings &settings, std::span<const Tensor> tensors);

  [[nodiscard]] int64_t size(const std::string &name) const { return sizes.at(name); }
  [[nodiscard]] int64_t count(const Count &count) const;
  /// How many heads read each entry of the tensor, or 0 if its heads cannot be grouped.
  [[nodiscard]] int64_t groupSize(const View &view) const;
  [[nodiscard]] const View &view(const std::string &name) const { return views.at(name); }
  /// The shape that an output must have.
  [[nodiscard]] Shape shapeOf(const TensorDecl &output) const;
  [[nodiscard]] bool hasF64() const;
  [[nodiscard]] bool isPacked() const { return indices.contains(kSequenceOffsets); }
  [[nodiscard]] bool isPooled() const { return indices.contains(kReadSlots); }
  [[nodiscard]] bool isInPool(const std::string &tensor) const;
  /// From here on, each segment counts as a sequence.
  void takeSegments(int64_t count);
  void takeLeg(int64_t leg) { sizes[kLeg] = leg; }

  /// Leading axes that no single stride describes are launched a row at a time.
  [[nodiscard]] int64_t launches() const { return launchCount; }
  /// The bytes from a view's start to that launch's row.
  [[nodiscard]] int64_t offsetOfRow(const View &view, int64_t launch) const;

  const Settings &settings;
  recurc_device device{};
  std::map<std::string, View> views;
  std::map<std::string, Tensor> indices;
  /// How many tensors the caller gave. A launch's list of addresses has theirs, then the
  /// workspace's, and then the value of kInPlace.
  int tensorCount;
  [[nodiscard]] int workspacePosition() const { return tensorCount; }
  [[nodiscard]] int inPlacePosition() const { return tensorCount + 1; }

private:
  void add(const Tensor &tensor);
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
  Shape batchShape;
  int64_t launchCount = 1;
};

} // namespace recurc::runtime
