#include "runtime/call/Assumptions.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"

#include <numeric>

namespace recurc::runtime {
namespace {

constexpr int kFullAlignment = 16;
constexpr int64_t kLargestMappedStride = int64_t{1} << 40;

bool isConvolution(const Interface &interface) {
  return llvm::any_of(interface.features, [](auto &x) { return !x.historyOf.empty(); });
}

/// Where a kernel takes one head, the strides of heads and tokens would only multiply the kernels
/// to compile.
std::string chooseUnitAxis(const View &view, const Interface &interface) {
  bool isStreamed = isConvolution(interface) || interface.takesStrips;
  std::string single;
  for (const Dim &dim : llvm::reverse(*view.dims)) {
    auto found = view.axes.find(dim.axis);
    bool isFeature = dim.axis != kTimeAxis && dim.axis != interface.heads.name;
    if (found == view.axes.end() || dim.axis == kBatchAxis || !(isFeature || isStreamed))
      continue;
    if (found->second.stride == 1)
      return dim.axis;
    if (found->second.size <= 1 && single.empty())
      single = dim.axis;
  }
  return single;
}

TensorBinding bindingOf(const View &view, const std::string &unitAxis) {
  int bytes = bytesOf(view.tensor.dtype);
  TensorBinding binding{.dtype = view.tensor.dtype, .unitAxis = unitAxis, .alignment = bytes};
  for (const Dim &dim : *view.dims)
    if (dim.optional && !view.axes.contains(dim.axis))
      binding.droppedAxes.push_back(dim.axis);
  if (unitAxis.empty())
    return binding;

  std::vector<Extent> others = view.leading;
  for (const auto &[name, extent] : view.axes)
    if (name != unitAxis)
      others.push_back(extent);
  uint64_t bits = reinterpret_cast<uintptr_t>(view.tensor.data) | kFullAlignment;
  binding.mappable = true;
  for (const Extent &extent : others) {
    bits |= static_cast<uint64_t>(extent.stride) * bytes;
    binding.mappable &=
        extent.size <= 1 || (extent.stride > 0 && extent.stride < kLargestMappedStride / bytes);
  }
  binding.alignment = 1 << std::countr_zero(bits);
  return binding;
}

std::map<std::string, DType> indexTypes(const Call &call) {
  std::map<std::string, DType> types;
  for (const auto &[name, tensor] : call.indices)
    types[name] = tensor.dtype;
  return types;
}

Error needsAnotherKernel(const std::string &difference) {
  return invalid(difference + "; prepare a kernel for these tensors");
}

void checkTensor(const View &view, const TensorBinding &assumed) {
  const std::string name = "'" + view.tensor.name + "'";
  TensorBinding actual = bindingOf(view, assumed.unitAxis);
  if (actual.dtype != assumed.dtype)
    throw needsAnotherKernel(name + " is " + std::string(nameOf(actual.dtype)) +
                             ", but the kernel takes " + std::string(nameOf(assumed.dtype)));
  if (actual.droppedAxes != assumed.droppedAxes)
    throw needsAnotherKernel(name + " has other optional axes than the kernel takes");
  if (view.tensor.isEmpty())
    return;

  if (auto unit = view.axes.find(assumed.unitAxis);
      unit != view.axes.end() && unit->second.size > 1 && unit->second.stride != 1)
    throw needsAnotherKernel(name + " is not contiguous along " + assumed.unitAxis);
  if (actual.alignment < assumed.alignment || (assumed.mappable && !actual.mappable))
    throw needsAnotherKernel(name +
                             " needs positive strides, and those and its address aligned to " +
                             std::to_string(assumed.alignment) + " bytes, as the kernel's had");
}

} // namespace

Signature signatureOf(const Call &call, bool isForGpu) {
  const Interface &interface = call.settings.interface;
  bool isBackward = call.settings.isBackward, minds = isBackward || interface.takesStrips;
  Signature signature{.options = call.settings.options};
  if (interface.takesStrips || (isBackward && isConvolution(interface)))
    signature.strip = kWidestStrip;
  for (const SizeDecl &feature : interface.features)
    signature.features[feature.name] = call.size(feature.name);
  for (const auto &[name, view] : call.views) {
    TensorBinding &binding = signature.tensors[name] =
        bindingOf(view, chooseUnitAxis(view, interface));
    binding.mappable &=
        isForGpu && hasAxis(*view.dims, kTimeAxis) && binding.alignment == kFullAlignment;
    // Heads that lie along lanes are read a word at a time.
    if (interface.takesStrips && !signature.features.contains(binding.unitAxis))
      binding.mappable = false;
    if (!isForGpu || (interface.takesStrips && binding.unitAxis == interface.heads.name)) {
      binding.alignment = isForGpu ? std::min(binding.alignment, 4) : bytesOf(binding.dtype);
      binding.mappable = false;
    }
    if (int64_t heads = call.groupSize(view); heads != 0 && minds) {
      binding.isUngrouped = heads == 1;
      signature.strip =
          heads == 1 ? signature.strip : static_cast<int>(std::gcd(signature.strip, heads));
    }
  }
  if (llvm::none_of(call.views, [](const auto &entry) { return entry.second.isOutput; }))
    throw invalid("no output is wanted; give at least '" + interface.outputs[0].name + "'");
  signature.indices = indexTypes(call);
  return signature;
}

void checkAssumptions(const Signature &signature, const Call &call) {
  for (const auto &[name, size] : signature.features)
    if (call.size(name) != size)
      throw needsAnotherKernel(name + " is " + std::to_string(call.size(name)) +
                               ", but the kernel takes " + std::to_string(size));
  if (!llvm::equal(llvm::make_first_range(signature.tensors), llvm::make_first_range(call.views)))
    throw needsAnotherKernel("the kernel takes exactly the tensors " +
                             llvm::join(llvm::make_first_range(signature.tensors), ", "));
  std::map<std::string, DType> given = indexTypes(call);
  for (const auto &index :
       llvm::concat<const std::pair<const std::string, DType>>(signature.indices, given))
    if (!llvm::is_contained(signature.indices, index) || !llvm::is_contained(given, index))
      throw needsAnotherKernel("the kernel differs in whether it takes '" + index.first +
                               "', or in its type");
  for (const auto &[name, view] : call.views) {
    const TensorBinding &assumed = signature.tensors.at(name);
    checkTensor(view, assumed);
    if (int64_t heads = call.groupSize(view);
        !view.tensor.isEmpty() && (assumed.isUngrouped ? heads != 1 : heads % signature.strip != 0))
      throw needsAnotherKernel("'" + name + "' groups its heads otherwise than the kernel takes");
  }
}

} // namespace recurc::runtime
