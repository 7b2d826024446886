#include "runtime/cuda/CudaProgram.h"

#include <nlohmann/json.hpp>

#include <future>

namespace recurc::runtime::cuda {
namespace {

union Parameter {
  CUtensorMap map;
  int64_t number;
};

CUtensorMapSwizzle swizzleOf(int bytes) {
  switch (bytes) {
  case 128:
    return CU_TENSOR_MAP_SWIZZLE_128B;
  case 64:
    return CU_TENSOR_MAP_SWIZZLE_64B;
  default:
    return CU_TENSOR_MAP_SWIZZLE_32B;
  }
}

/// The TMA descriptor of a tensor at this address. TMA only moves bits, so the descriptor's type is
/// an integer of the element's size. An empty tensor is never read, and gets a blank descriptor.
CUtensorMap encodeMap(const Argument &argument, const Operand &operand, int64_t address) {
  CUtensorMap map{};
  if (operand.extents.empty())
    return map;
  // TMA's limits: the rank of a tensor, and what every byte stride must be a multiple of.
  constexpr size_t kMostAxes = 5;
  constexpr int64_t kStrideAlignment = 16;
  std::array<cuuint64_t, kMostAxes> sizes{}, strides{};
  std::array<cuuint32_t, kMostAxes> box{}, steps{1, 1, 1, 1, 1};
  int bytes = operand.elementBytes;
  for (size_t i = 0; i < argument.mapAxes.size(); ++i) {
    Extent extent = operand.extents[i];
    sizes.at(i) = extent.size;
    // The stride of an axis of length 1 is never used, but the driver still validates it.
    strides[i] = extent.size > 1 ? extent.stride * bytes : kStrideAlignment;
    box[i] = argument.box[i];
  }
  // The driver takes no stride for the innermost axis, which must be contiguous.
  RECURC_CUDA(cuTensorMapEncodeTiled, &map,
              bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32,
              argument.mapAxes.size(), reinterpret_cast<void *>(address), sizes.data(), &strides[1],
              box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
              swizzleOf(argument.swizzleBytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

/// Whether to use programmatic dependent launch. Any launch may be captured, and CUDA graphs
/// support it only from CUDA 12.3.
bool supportsEarlyStarts() {
  constexpr int kCuda12Point3 = 12030;
  return driverVersion() >= kCuda12Point3;
}

} // namespace

CudaProgram::CudaProgram(const Binary &binary, CUcontext context, int processors)
    : Program(binary.plan, processors), context(context) {
  // The driver's compilation of PTX takes much of a first call's time, so the kernels load in
  // parallel, each on its own thread.
  auto load = [&](const Kernel *kernel) {
    return std::make_unique<LoadedKernel>(binary.code, *kernel, context);
  };
  std::map<const Kernel *, std::future<std::unique_ptr<LoadedKernel>>> loading;
  for (const Variant *variant : plan.variants())
    loading[&variant->kernel] = std::async(std::launch::async, load, &variant->kernel);
  for (auto &[kernel, result] : loading)
    loaded[kernel] = result.get();
}

void CudaProgram::report(const Kernel &kernel, nlohmann::json &entry) const {
  ContextGuard guard(context);
  for (auto [key, attribute] : {std::pair("registers", CU_FUNC_ATTRIBUTE_NUM_REGS),
                                {"local_bytes", CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES}}) {
    int value = 0;
    RECURC_CUDA(cuFuncGetAttribute, &value, attribute, loaded.at(&kernel)->function());
    entry[key] = value;
  }
}

void CudaProgram::zeroRows(void *start, int64_t bytes, Extent rows, void *stream) const {
  ContextGuard guard(context);
  RECURC_CUDA(cuMemsetD2D8Async, reinterpret_cast<CUdeviceptr>(start), rows.stride, 0, bytes,
              rows.size, static_cast<CUstream>(stream));
}

void CudaProgram::run(const std::vector<Dispatch> &dispatches, std::span<void *const> addresses,
                      void *stream) const {
  ContextGuard guard(context);
  for (const auto &[kernel, blocks, tokens, operands, startsEarly, isStaggered] : dispatches) {
    std::vector<Parameter> parameters(operands.size());
    std::vector<void *> pointers(operands.size());
    for (size_t i = 0; i < operands.size(); ++i) {
      int64_t value = operands[i].valueAt(addresses);
      if (kernel->arguments[i].kind == Argument::Kind::TensorMap)
        parameters[i].map = encodeMap(kernel->arguments[i], operands[i], value);
      else
        parameters[i].number = value;
      pointers[i] = &parameters[i];
    }
    CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    early.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig config{.gridDimX = static_cast<unsigned>(blocks),
                          .gridDimY = 1,
                          .gridDimZ = 1,
                          .blockDimX = static_cast<unsigned>(kernel->threads),
                          .blockDimY = 1,
                          .blockDimZ = 1,
                          .sharedMemBytes = static_cast<unsigned>(kernel->sharedBytes),
                          .hStream = static_cast<CUstream>(stream),
                          .attrs = &early,
                          .numAttrs = startsEarly && supportsEarlyStarts() ? 1U : 0U};
    RECURC_CUDA(cuLaunchKernelEx, &config, loaded.at(kernel)->function(), pointers.data(), nullptr);
  }
}

} // namespace recurc::runtime::cuda
