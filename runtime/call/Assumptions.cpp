#include "runtime/call/Assumptions.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"

#include <numeric>

namespace recurc::runtime {
namespace {

/// The widest vector access in bytes, and the alignment that TMA needs. More would gain nothing.
constexpr int kFullAlignment = 16;
/// The bytes of a 32-bit register.
constexpr int kWordBytes = 4;
/// A TMA descriptor's strides must be below this many bytes.
constexpr int64_t kLargestMappedStride = int64_t{1} << 40;

bool isConvolution(const Interface &interface) {
  return llvm::any_of(interface.features, [](auto &x) { return !x.historyOf.empty(); });
}

/// The axis that the kernel may treat as contiguous: the innermost one with stride 1, or else the
/// innermost of length 1, whose stride does not matter.
///
/// Convolutions and scans over strips of heads can vectorize along H and T. Other kernels take one
/// head in a block and vectorize only along features. For them, recording that H or T is contiguous
/// would only compile a second kernel with the same code.
std::string chooseUnitAxis(const View &view, const Interface &interface) {
  bool usesAnyAxis = isConvolution(interface) || interface.takesStrips;
  std::string axisOfLengthOne;
  for (const Dim &dim : llvm::reverse(*view.dims)) {
    auto found = view.axes.find(dim.axis);
    bool isFeature = dim.axis != kTimeAxis && dim.axis != interface.heads.name;
    if (found == view.axes.end() || dim.axis == kBatchAxis || !(isFeature || usesAnyAxis))
      continue;
    if (found->second.stride == 1)
      return dim.axis;
    if (found->second.size <= 1 && axisOfLengthOne.empty())
      axisOfLengthOne = dim.axis;
  }
  return axisOfLengthOne;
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
  // The alignment is the lowest bit that is set in the address or in any of the other byte strides.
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
  bool isBackward = call.settings.isBackward,
       specializesOnGroups = isBackward || interface.takesStrips;
  Signature signature{.options = call.settings.options};
  if (interface.takesStrips || (isBackward && isConvolution(interface)))
    signature.strip = kWidestStrip;
  for (const SizeDecl &feature : interface.features)
    signature.features[feature.name] = call.size(feature.name);
  for (const auto &[name, view] : call.views) {
    TensorBinding &binding = signature.tensors[name] =
        bindingOf(view, chooseUnitAxis(view, interface));
    // Kernels use TMA only for tensors with tokens, and it needs 16-byte alignment.
    binding.mappable &=
        isForGpu && hasAxis(*view.dims, kTimeAxis) && binding.alignment == kFullAlignment;
    // A scan over strips of heads has a use for it only if the contiguous axis is a feature.
    if (interface.takesStrips && !signature.features.contains(binding.unitAxis))
      binding.mappable = false;

    if (!isForGpu) {
      binding.alignment = bytesOf(binding.dtype);
    } else if (interface.takesStrips && binding.unitAxis == interface.heads.name) {
      // The heads of a strip lie across the lanes of a warp, so a lane loads at most one word.
      binding.alignment = std::min(binding.alignment, kWordBytes);
      binding.mappable = false;
    }

    // How heads are grouped matters to the backward pass, which sums the gradients of a group, and
    // to strips, which must not cross from one group to the next.
    int64_t headsInGroup = call.groupSize(view);
    if (headsInGroup != 0 && specializesOnGroups) {
      binding.isUngrouped = headsInGroup == 1;
      if (!binding.isUngrouped)
        signature.strip = static_cast<int>(std::gcd(signature.strip, headsInGroup));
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
    int64_t headsInGroup = call.groupSize(view);
    bool groupsFit = assumed.isUngrouped ? headsInGroup == 1 : headsInGroup % signature.strip == 0;
    if (!view.tensor.isEmpty() && !groupsFit)
      throw needsAnotherKernel("'" + name + "' groups its heads otherwise than the kernel takes");
  }
}

} // namespace recurc::runtime
