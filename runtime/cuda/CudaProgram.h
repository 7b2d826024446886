#pragma once

#include "runtime/cuda/LoadedKernel.h"
#include "runtime/device/Program.h"

namespace recurc::runtime::cuda {

class CudaProgram : public Program {
public:
  CudaProgram(const Binary &binary, CUcontext context, int processors);

  void report(const Kernel &kernel, nlohmann::json &entry) const override;

private:
  void run(const std::vector<Dispatch> &dispatches, std::span<void *const> addresses,
           void *stream) const override;
  void zeroRows(void *start, int64_t bytes, Extent rows, void *stream) const override;

  CUcontext context;
  std::map<const Kernel *, std::unique_ptr<LoadedKernel>> loaded;
};

} // namespace recurc::runtime::cuda
