#include "runtime/vulkan/VulkanProgram.h"

#include "llvm/Support/MathExtras.h"

namespace recurc::runtime::vulkan {
namespace {

/// The most workgroups along one axis of a dispatch that every device allows.
constexpr int64_t kMostBlocks = 65535;
/// A scan's blocks run long, so its dispatches get fewer, to stay within the driver's time limit.
constexpr int64_t kMostSlabBlocks = 4096;
/// In 64-bit arguments. No device aligns a uniform buffer's offset more strictly than to 256 bytes.
constexpr size_t kArgumentAlignment = 256 / sizeof(int64_t);
/// A driver's time limit applies to a whole submission, so a long call is divided among several.
constexpr size_t kCommandsInSubmission = 32;
/// The most terms that one thread of a reduction may sum on a software device. lavapipe ends a
/// kernel's loops after 65,535 iterations in total, and the two loops around the innermost count
/// too.
constexpr int64_t kMostSoftwareTerms = 20000;
/// The most heads of a map's block, within a driver's time limit, and within lavapipe's iterations.
/// The compiler keeps one head to less than half of those.
constexpr int64_t kLongestStrip = 16, kLongestSoftwareStrip = 2;

} // namespace

VulkanProgram::VulkanProgram(const Binary &binary, Context &context)
    : Program(binary.plan, 1), context(context) {
  longestStrip = context.adapter.isSoftware() ? kLongestSoftwareStrip : kLongestStrip;
  for (const Variant *variant : plan.variants()) {
    const Kernel &kernel = variant->kernel;
    // The address of Context::zeros comes before the kernel's own arguments.
    if ((kernel.arguments.size() + 1) * sizeof(int64_t) > Context::kArgumentRange)
      throw Error(
          Error::Kind::Unsupported,
          "a kernel of this spec has too many tensors for Vulkan; join some, or use the CPU");
    pipelines[kernel.name] = {
        context.createPipeline(binary.code.substr(kernel.codeStart, kernel.codeBytes), kernel.name),
        [&context](VkPipeline x) { context.destroyPipeline(x); }};
  }
}

void VulkanProgram::checkLimits(const Kernel &kernel, const Call &call) const {
  // For a reduction, terms / results is the length of each thread's loop. Doubles cannot overflow
  // here.
  double terms = 0, results = 1;
  for (const Argument &argument : kernel.arguments) {
    if (argument.kind != Argument::Kind::Pointer || call.indices.contains(argument.tensor) ||
        argument.tensor == kErrorFlags || argument.tensor == kSaved)
      continue;
    const Tensor &tensor = call.view(argument.tensor).tensor;
    // `reach` counts the elements from the tensor's lowest address to its highest.
    double elements = 1, reach = 1;
    for (size_t i = 0; i < tensor.shape.size(); ++i) {
      elements *= static_cast<double>(tensor.shape[i]);
      reach += static_cast<double>(tensor.shape[i] - 1) *
               std::abs(static_cast<double>(tensor.strides[i]));
    }
    if (elements > 0 &&
        reach * bytesOf(tensor.dtype) > static_cast<double>(context.adapter.largestBuffer))
      throw Error(Error::Kind::Unsupported,
                  "'" + tensor.name + "' is past the limit of " +
                      std::to_string(context.adapter.largestBuffer) +
                      " bytes for a buffer on this device; split the batch or the sequence");
    if (call.view(argument.tensor).isOutput)
      results = elements;
    else
      terms += elements;
  }
  if (kernel.isTotal && context.adapter.isSoftware() && terms > kMostSoftwareTerms * results)
    throw Error(Error::Kind::Unsupported,
                "a gradient is the sum of more parts than a software Vulkan device adds in one "
                "loop; split the batch, or use the CPU");
}

void VulkanProgram::run(const std::vector<Dispatch> &dispatches, std::span<void *const> addresses,
                        void *stream) const {
  std::vector<Bound> kernels;
  for (const auto &[kernel, blocks, tokens, operands, startsEarly, isStaggered] : dispatches) {
    Bound &bound = kernels.emplace_back(Bound{.kernel = kernel, .blocks = blocks});
    for (const Operand &operand : operands)
      bound.arguments.push_back(operand.valueAt(addresses));
    if (kernel->slabTokens != 0)
      bound.slabs = std::max<int64_t>(llvm::divideCeilSigned(tokens, kernel->slabTokens), 1);
  }
  dispatch(kernels, static_cast<VkCommandBuffer>(stream));
}

void VulkanProgram::dispatch(const std::vector<Bound> &kernels, VkCommandBuffer commands) const {
  context.requireOpen();
  const Instance &vk = context.vk;
  // The arguments are written by vkCmdUpdateBuffer, which stores them in the command buffer itself.
  // So that may be submitted at any later time, and more than once. Each entry here is the data of
  // one such update, with the arguments of as many kernels as fit.
  std::vector<std::vector<int64_t>> updates;
  // One vkCmdDispatch: a range of one kernel's blocks, for one slab. Its arguments lie `offset`
  // bytes into updates[update].
  struct Piece {
    size_t update;
    uint32_t offset, blocks;
    VkPipeline pipeline;
    PushConstants place;
    /// Each kernel and each slab waits for the one before. Further ranges of one grid need not,
    /// unless they take the same memory for their overflow.
    bool waits;
  };
  std::vector<Piece> pieces;
  for (const Bound &bound : kernels) {
    if (updates.empty() ||
        updates.back().size() * sizeof(int64_t) + Context::kArgumentRange > Context::kArgumentBytes)
      updates.emplace_back();
    std::vector<int64_t> &values = updates.back();
    auto offset = static_cast<uint32_t>(values.size() * sizeof(int64_t));
    values.push_back(static_cast<int64_t>(context.zeros.address));
    values.insert(values.end(), bound.arguments.begin(), bound.arguments.end());
    values.resize(llvm::alignTo(values.size(), kArgumentAlignment));
    int64_t most = bound.kernel->slabTokens != 0 ? kMostSlabBlocks : kMostBlocks;
    bool overflows = bound.kernel->overflowBytes != 0;
    if (overflows)
      most = kOverflowBlocks;
    for (uint32_t slab = 0; slab < bound.slabs; ++slab)
      for (int64_t first = 0; first < bound.blocks; first += most)
        pieces.push_back({updates.size() - 1,
                          offset,
                          static_cast<uint32_t>(std::min(most, bound.blocks - first)),
                          pipelines.at(bound.kernel->name).get(),
                          {static_cast<uint32_t>(first), slab},
                          first == 0 || overflows});
  }

  auto record = [&](VkCommandBuffer into, size_t from, size_t to) {
    for (size_t i = from; i < to; ++i) {
      const Piece &piece = pieces[i];
      if (i == from || piece.update != pieces[i - 1].update) {
        context.recordBarrier(into);
        vk.vkCmdUpdateBuffer(into, context.arguments.handle, 0,
                             updates[piece.update].size() * sizeof(int64_t),
                             updates[piece.update].data());
      }
      if (i == from || piece.waits)
        context.recordBarrier(into);
      vk.vkCmdBindPipeline(into, VK_PIPELINE_BIND_POINT_COMPUTE, piece.pipeline);
      vk.vkCmdBindDescriptorSets(into, VK_PIPELINE_BIND_POINT_COMPUTE, context.pipelineLayout, 0, 1,
                                 &context.argumentSet, 1, &piece.offset);
      vk.vkCmdPushConstants(into, context.pipelineLayout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                            sizeof piece.place, &piece.place);
      vk.vkCmdDispatch(into, piece.blocks, 1, 1);
    }
  };
  if (commands != nullptr) {
    record(commands, 0, pieces.size());
    context.recordBarrier(commands);
    return;
  }
  for (size_t first = 0; first < pieces.size(); first += kCommandsInSubmission)
    context.submit([&](VkCommandBuffer own) {
      record(own, first, std::min(pieces.size(), first + kCommandsInSubmission));
    });
}

} // namespace recurc::runtime::vulkan
