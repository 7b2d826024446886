#include "runtime/jit/Tuning.h"

#include "runtime/call/Assumptions.h"
#include "runtime/jit/DiskCache.h"
#include "runtime/spec/Embedded.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/MathExtras.h"

#include <nlohmann/json.hpp>

using nlohmann::json;

namespace recurc::runtime {
namespace {

/// The properties by which calls share an autotuning result. Batch and length are rounded up to
/// powers of two. Strides and optional inputs hardly change which settings are best, so they are
/// left out.
json shapeOf(const Call &call) {
  Signature signature = signatureOf(call, /*isForGpu=*/false);
  json shape = signature.features;
  const std::string &heads = call.settings.interface.heads.name;
  int bytes = bytesOf(DType::F64);
  for (const auto &[name, tensor] : signature.tensors)
    bytes = std::min(bytes, bytesOf(tensor.dtype));
  for (const auto &[name, tensor] : call.indices)
    shape[name] = true;
  shape.update({{heads, call.size(heads)},
                {kBatchAxis, llvm::PowerOf2Ceil(call.size(kSequenceCount))},
                {kTimeAxis, llvm::PowerOf2Ceil(call.size(kTimeAxis))},
                {"narrowest bytes", bytes},
                {"is backward", call.settings.isBackward}});
  return shape;
}

std::string keyOf(const Spec &spec, const Call &call, const Device &device) {
  return disk::keyFrom({kCompilerDigest, spec.text, device.name, device.target, shapeOf(call)});
}

} // namespace

Tuning findTuning(const Spec &spec, const Call &call, const Device &device) {
  json about = disk::findAbout(keyOf(spec, call, device));
  if (!llvm::is_contained(kChunkChoices, about["chunk"]) || !about["segments"].is_number() ||
      about["segments"] < 0 || about["segments"] > kMostSegments)
    return {};
  return {about["chunk"], about["segments"]};
}

void storeTuning(const Spec &spec, const Call &call, const Device &device, Tuning tuning) {
  std::string problem = disk::store(keyOf(spec, call, device), nullptr,
                                    {{"spec", spec.name},
                                     {"target", device.target},
                                     {"form", "tuning"},
                                     {"chunk", tuning.chunk},
                                     {"segments", tuning.segments},
                                     {"description", shapeOf(call).dump()}});
  if (!problem.empty())
    throw Error(Error::Kind::Io, "cannot write to the cache (" + problem +
                                     "); set RECURC_CACHE_DIR to a writable folder");
}

} // namespace recurc::runtime
