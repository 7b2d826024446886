#include "runtime/call/Call.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/MathExtras.h"

namespace recurc::runtime {
namespace {

constexpr int kMostAxes = 32;
/// With elements of up to 8 bytes, a contiguous tensor's byte offsets then fit in an int64_t.
constexpr int64_t kMostElements = int64_t{1} << 59;
/// The index check gets one block for each sequence, plus one for this many tokens, since it may
/// have to write zeros over all of them.
constexpr int64_t kTokensInCheckBlock = 32;
/// Every block of the index check reads all of `cu_seqlens`, so more blocks than a large GPU holds
/// at once would only repeat that work.
constexpr int64_t kMostCheckBlocks = 1024;

std::string describe(const View &view) {
  return "'" + view.tensor.name + "' " + runtime::describe(*view.dims) + " of shape " +
         runtime::describe(view.tensor.shape);
}

std::string describe(recurc_device device) {
  if (device.backend == RECURC_CPU)
    return "the CPU";
  return (device.backend == RECURC_CUDA ? "CUDA device " : "Vulkan device ") +
         std::to_string(device.index);
}

int64_t product(const Shape &shape) {
  int64_t count = 1;
  for (int64_t size : shape)
    if (llvm::MulOverflow(count, size, count) || count > kMostElements)
      throw invalid("the shape " + runtime::describe(shape) + " has too many elements");
  return count;
}

Shape sizesOf(const std::vector<Extent> &extents) {
  Shape shape;
  for (const Extent &extent : extents)
    shape.push_back(extent.size);
  return shape;
}

/// The stride of the axes once they are flattened into one, or nothing if that would need a copy.
std::optional<int64_t> commonStride(const std::vector<Extent> &axes) {
  int64_t stride = 0, count = 1;
  for (const Extent &axis : llvm::reverse(axes)) {
    if (axis.size <= 1)
      continue;
    if (count == 1)
      stride = axis.stride;
    if (axis.stride != stride * count)
      return std::nullopt;
    count *= axis.size;
  }
  return stride;
}

/// Whether a tensor of this rank can have the declared axes. `B...` stands for any number of axes,
/// even none. Without it, only an optional last axis may be missing.
bool fitsRank(const std::vector<Dim> &dims, size_t rank) {
  if (!dims.empty() && dims[0].variadic)
    return rank + 1 >= dims.size();
  return rank == dims.size() || (rank + 1 == dims.size() && dims.back().optional);
}

} // namespace

std::string describe(const Shape &shape) {
  return "[" +
         llvm::join(llvm::map_range(shape, [](int64_t x) { return std::to_string(x); }), ", ") +
         "]";
}

Shape contiguousStrides(const Shape &shape) {
  Shape strides(shape.size()), inner;
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = product(inner);
    inner.push_back(std::max<int64_t>(shape[i], 1));
  }
  product(inner); // Throws if the whole tensor is too large.
  return strides;
}

Tensor Tensor::from(const recurc_tensor &tensor) {
  if (tensor.struct_size != sizeof(recurc_tensor) || tensor.name == nullptr)
    throw invalid("each tensor needs a name, and a struct_size of sizeof(recurc_tensor)");
  std::string name = tensor.name;
  if (tensor.dtype < 0 || tensor.dtype >= static_cast<int>(kDTypeNames.size()))
    throw invalid("'" + name + "' has no known dtype; use one of RECURC_F32 to RECURC_I64");
  if (tensor.device.backend < RECURC_CPU || tensor.device.backend > RECURC_VULKAN)
    throw invalid("'" + name +
                  "' has no known backend; use RECURC_CPU, RECURC_CUDA or RECURC_VULKAN");
  if (tensor.rank < 0 || tensor.rank > kMostAxes || (tensor.rank > 0 && tensor.shape == nullptr))
    throw invalid("'" + name + "' needs a shape of at most " + std::to_string(kMostAxes) + " axes");
  Shape shape(tensor.shape, tensor.shape + tensor.rank);
  if (llvm::any_of(shape, [](int64_t size) { return size < 0 || size > kLargestSize; }))
    throw invalid("'" + name + "' has the shape " + describe(shape) +
                  ", but each size must be from 0 to " + std::to_string(kLargestSize));
  auto dtype = static_cast<DType>(tensor.dtype);
  if (reinterpret_cast<uintptr_t>(tensor.data) % bytesOf(dtype) != 0)
    throw invalid("the address of '" + name + "' is not a multiple of its element's size");
  Shape strides = contiguousStrides(shape);
  if (tensor.strides != nullptr)
    strides.assign(tensor.strides, tensor.strides + tensor.rank);
  return {name, static_cast<char *>(tensor.data), tensor.device, dtype, shape, strides};
}

bool Tensor::isEmpty() const { return llvm::is_contained(shape, 0); }

Call::Call(const Settings &settings, std::span<const Tensor> tensors)
    : settings(settings), tensorCount(static_cast<int>(tensors.size())) {
  for (int position = 0; Tensor tensor : tensors) {
    tensor.position = position++;
    device = tensors[0].device;
    if (describe(tensor.device) != describe(device))
      throw invalid("'" + tensor.name + "' is on " + describe(tensor.device) + ", but '" +
                    tensors[0].name + "' is on " + describe(device) + "; move them to one device");
    add(tensor);
  }
  for (const TensorDecl &input : settings.interface.inputs)
    if (!input.optional && !views.contains(input.name))
      throw invalid("missing the input '" + input.name + "', of shape " +
                    describe(settings.dimsOf(input)));
  for (const auto &[name, size] : settings.sizes)
    unify(name, size, "the settings");
  if (settings.isBackward)
    checkGradients();
  bindSlots();
  bindBatch();
  bindFeatures();
  bindGroups();
  foldLeadingAxes();
  sizes[kRowCount] = isPacked() ? 1 : size(kSequenceCount);
  int64_t tokens = size(kRowCount) * size(kTimeAxis);
  sizes[kCheckBlocks] =
      std::clamp<int64_t>(tokens / kTokensInCheckBlock + size(kSequenceCount), 1, kMostCheckBlocks);
}

void Call::splitIntoSegments(int64_t count) {
  sizes[kSegmentCount] = count;
  sizes[kWholeCount] = size(kSequenceCount);
  sizes[kSequenceCount] *= count;
}

void Call::checkGradients() const {
  bool hasOutputGradient = false;
  for (const auto &[name, gradient] : views) {
    hasOutputGradient |= !gradient.isOutput && name.starts_with(kGradientPrefix);
    if (!gradient.isOutput)
      continue;
    auto input = views.find(name.substr(kGradientPrefix.size()));
    if (input == views.end())
      throw invalid("'" + name + "' is wanted, but its input is not given");
    if (gradient.tensor.shape != input->second.tensor.shape)
      throw invalid("'" + name + "' has the shape " + describe(gradient.tensor.shape) +
                    "; expected that of " + describe(input->second));
  }
  if (!hasOutputGradient)
    throw invalid("the backward pass needs the gradient of an output, such as '" +
                  llvm::find_if(settings.interface.inputs,
                                [](auto &x) { return x.name.starts_with(kGradientPrefix); })
                      ->name +
                  "'");
}

int64_t Call::tokens(int subtokens) const {
  int64_t length = size(kTimeAxis) * subtokens;
  if (length > kLargestSize)
    throw Error(Error::Kind::Unsupported, "this step takes at most " +
                                              std::to_string(kLargestSize / subtokens) +
                                              " tokens along T; split the sequence");
  return length;
}

int64_t Call::count(const Count &count, int subtokens) const {
  if (count.size.empty())
    return count.divisor;
  int64_t length = tokens(subtokens);
  if (count.size == kSlab)
    return length > count.divisor ? 1 : 0;
  if (count.size != kSpanCount)
    return llvm::divideCeilSigned(count.size == kTimeAxis ? length : size(count.size),
                                  count.divisor);
  // The rest is the formula that Plan.h gives for kSpanCount.
  int64_t sequences = size(kSequenceCount);
  if (isPacked())
    return sequences > 0 ? llvm::divideCeilSigned(length, count.divisor) + sequences : 0;
  // Segments count as sequences, so the length that matters is that of one segment.
  if (sizes.contains(kSegmentCount)) {
    int64_t alignment = int64_t{kSegmentAlignment} * subtokens;
    length = llvm::divideCeilSigned(length, alignment * size(kSegmentCount)) * alignment;
  }
  return std::max<int64_t>(llvm::divideCeilSigned(length, count.divisor), 1) * sequences;
}

int64_t Call::groupSize(const View &view) const {
  for (const Dim &dim : *view.dims)
    if (!dim.group.empty())
      return size(dim.axis) == 0 ? 1 : size(dim.axis) / size(dim.group);
  return 0;
}

void Call::add(const Tensor &tensor) {
  const std::string &name = tensor.name;
  bool isInteger = tensor.dtype == DType::I32 || tensor.dtype == DType::I64;
  if (views.contains(name) || indices.contains(name) || (name == kResiduals && residuals))
    throw invalid("the tensor '" + name + "' is given twice");
  if (name == kResiduals) {
    residuals = tensor;
    return;
  }
  if (settings.isIndex(name))
    return addIndex(tensor);
  const TensorDecl &decl = settings.tensor(name);
  if (!settings.isEnabled(decl))
    throw invalid("the output '" + name + "' exists only with " + decl.enabledBy + "=true");
  if (isInteger)
    throw invalid("'" + name + "' is " + std::string(nameOf(tensor.dtype)) +
                  "; expected f32, bf16 or f16");

  const std::vector<Dim> &dims = settings.dimsOf(decl);
  View &view = views[name] = {tensor, &dims, settings.isOutput(decl)};
  size_t rank = tensor.shape.size();
  if (!fitsRank(dims, rank))
    throw invalid("'" + name + "' has the shape " + describe(tensor.shape) + "; expected " +
                  describe(dims));
  size_t position = 0;
  for (const Dim &dim : dims) {
    // `B...` takes all the axes that the other declared ones leave over.
    size_t axisCount = dim.variadic ? rank + 1 - dims.size() : 1;
    for (size_t i = 0; i < axisCount && position < rank; ++i) {
      Extent extent{tensor.shape[position],
                    tensor.shape[position] > 1 ? tensor.strides[position] : 0};
      ++position;
      if (view.isOutput && extent.size > 1 && extent.stride == 0 && !tensor.isEmpty())
        throw invalid("the output '" + name + "' has a stride of zero; give it memory of its own");
      if (dim.axis == kBatchAxis)
        view.leading.push_back(extent);
      else if (!dim.optional || extent.size != 1)
        view.axes[dim.axis] = extent;
    }
  }
}

void Call::unify(const std::string &name, int64_t size, const std::string &source) {
  auto [known, isNew] = sizes.try_emplace(name, size);
  if (isNew)
    sources[name] = source;
  if (known->second != size)
    throw invalid(name + " is " + std::to_string(size) + " in " + source + ", but " +
                  std::to_string(known->second) + " in " + sources[name]);
}

void Call::bindBatch() {
  for (const auto &[name, tensor] : indices)
    unify(kBatchAxis, tensor.shape[0] - (name == kSequenceOffsets ? 1 : 0),
          "the count of sequences in '" + name + "'");
  // The last tensor seen with `B...`, whose leading axes the next such tensor must match.
  const View *previous = nullptr;
  for (const auto &[name, view] : views) {
    if (!hasAxis(*view.dims, kBatchAxis))
      continue;
    Shape shape = sizesOf(view.leading);
    if (isInPool(name)) {
      unify(kSlotCount, product(shape), describe(view));
      continue;
    }
    // Packed tokens lie in a batch of 1, while states still have an entry for each sequence.
    bool hasPackedTokens = isPacked() && hasAxis(*view.dims, kTimeAxis);
    if (hasPackedTokens && product(shape) != 1)
      throw invalid("with 'cu_seqlens' the batch must be 1, but it is not in " + describe(view));
    if (!hasPackedTokens)
      unify(kBatchAxis, product(shape), describe(view));
    if (!(*view.dims)[0].variadic || (isPacked() && !hasPackedTokens))
      continue;
    if (previous != nullptr && shape != batchShape)
      throw invalid("the leading axes differ between " + describe(view) + " and " +
                    describe(*previous));
    previous = &view;
    batchShape = shape;
  }
  sizes.try_emplace(kBatchAxis, 1);
  if (size(kBatchAxis) > kLargestSize)
    throw invalid("there are more than " + std::to_string(kLargestSize) +
                  " sequences; split the call");
  if (previous == nullptr)
    batchShape = {isPacked() ? 1 : size(kBatchAxis)};
  sizes.try_emplace(kSlotCount, size(kBatchAxis));
  sizes[kSequenceCount] = size(kBatchAxis);
}

void Call::bindFeatures() {
  const Interface &interface = settings.interface;
  for (const SizeDecl &feature : interface.features)
    if (interface.fixedFeatures)
      unify(feature.name, feature.example, "the spec, whose sizes are fixed");
  // Tensors are visited in the spec's order, so that a mismatch is blamed on the later of the two.
  for (const TensorDecl &decl :
       llvm::concat<const TensorDecl>(interface.inputs, interface.outputs)) {
    if (!views.contains(decl.name))
      continue;
    const View &view = views.at(decl.name);
    for (const Dim &dim : *view.dims)
      if (view.axes.contains(dim.axis))
        unify(dim.group.empty() ? dim.axis : dim.group, view.axes.at(dim.axis).size,
              describe(view));
  }

  for (const std::string &name : {std::string(kTimeAxis), interface.heads.name})
    if (!sizes.contains(name))
      throw invalid("no tensor gives the size " + name + "; set it");
  for (const SizeDecl &feature : interface.features)
    if (feature.historyOf.empty())
      sizes.try_emplace(feature.name, feature.example);
  for (const SizeDecl &feature : interface.features) {
    const std::string &name = feature.name;
    if (feature.historyOf.empty()) {
      if (size(name) == 0)
        throw invalid(name + " is 0 in " + sources[name] + "; it must be at least 1");
      continue;
    }
    // A convolution with W taps needs the last W − 1 tokens, and some callers keep W.
    int64_t taps = size(feature.historyOf);
    int64_t columns = sizes.try_emplace(name, std::max<int64_t>(taps - 1, 0)).first->second;
    if (columns != taps && columns != taps - 1)
      throw invalid(name + " is " + std::to_string(columns) + " in " + sources[name] + "; with " +
                    feature.historyOf + " = " + std::to_string(taps) + " it must be " +
                    std::to_string(taps - 1) + " or " + std::to_string(taps));
  }
}

void Call::bindGroups() {
  const std::string &axis = settings.interface.heads.name;
  for (const auto &[name, view] : views)
    for (const Dim &dim : *view.dims)
      if (!dim.group.empty() && size(axis) != 0 &&
          (size(dim.group) == 0 || size(axis) % size(dim.group) != 0))
        throw invalid(describe(view) + " has " + std::to_string(size(dim.group)) +
                      " heads; expected a divisor of " + axis + " = " + std::to_string(size(axis)));
}

void Call::foldLeadingAxes() {
  bool folds = size(kBatchAxis) == 0 || llvm::all_of(views, [](const auto &entry) {
                 return commonStride(entry.second.leading).has_value();
               });
  if (!folds && settings.isBackward)
    throw Error(Error::Kind::Unsupported, "the backward pass needs leading axes that one stride "
                                          "steps through; make those axes contiguous");
  if (!folds && !indices.empty())
    throw invalid("with '" + indices.begin()->first + "', each tensor needs one leading axis");
  if (!folds) {
    sliceCount = size(kBatchAxis) / batchShape.back();
    sizes[kSequenceCount] = batchShape.back();
  }
  for (auto &[name, view] : views) {
    if (!hasAxis(*view.dims, kBatchAxis))
      continue;
    if (folds)
      view.axes[kBatchAxis] = {product(sizesOf(view.leading)),
                               commonStride(view.leading).value_or(0)};
    else
      view.axes[kBatchAxis] = {batchShape.back(), view.leading.back().stride};
  }
}

int64_t Call::offsetOfSlice(const View &view, int64_t slice) const {
  // Unravel the flat index of the slice's first sequence over the leading axes.
  int64_t index = slice * size(kSequenceCount), offset = 0;
  for (const Extent &axis : llvm::reverse(view.leading)) {
    offset += index % std::max<int64_t>(axis.size, 1) * axis.stride;
    index /= std::max<int64_t>(axis.size, 1);
  }
  return offset * bytesOf(view.tensor.dtype);
}

Shape Call::shapeOf(const TensorDecl &output) const {
  const std::vector<Dim> &dims = settings.dimsOf(output);
  Shape shape;
  bool hasTokens = hasAxis(dims, kTimeAxis);
  for (const Dim &dim : dims)
    if (dim.axis == kBatchAxis && isInPool(output.name))
      shape.push_back(size(kSlotCount));
    else if (dim.variadic && (hasTokens || !isPacked()))
      llvm::append_range(shape, batchShape);
    else if (dim.axis == kBatchAxis && hasTokens && isPacked())
      shape.push_back(1);
    else
      shape.push_back(size(dim.axis));
  return shape;
}

bool Call::hasF64() const {
  return llvm::any_of(views,
                      [](const auto &entry) { return entry.second.tensor.dtype == DType::F64; });
}

} // namespace recurc::runtime
