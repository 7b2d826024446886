#pragma once

#include "runtime/Program.h"
#include "runtime/cuda/Driver.h"

namespace recurc::runtime::cuda {

class CudaProgram : public Program {
public:
  CudaProgram(const Binary &binary, CUcontext context, int processors);

  void report(const Kernel &kernel, nlohmann::json &entry) const override;

private:
  void run(const std::vector<Dispatch> &dispatches, const Call &call, void *stream) const override;
  void runKernel(const Kernel &kernel, int64_t blocks, const Call &call, int64_t row,
                 void *stream) const;

  CUcontext context;
  std::shared_ptr<CUmod_st> module;
  std::map<std::string, CUfunction> functions;
};

} // namespace recurc::runtime::cuda
