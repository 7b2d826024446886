#include "runtime/cuda/CudaDevice.h"

#include "runtime/cuda/CudaProgram.h"
#include "runtime/jit/Jit.h"

#include "llvm/ADT/ScopeExit.h"

#include <mutex>

namespace recurc::runtime {
namespace cuda {
namespace {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, CUresult (*)(Handle)>;

CUdeviceptr addressOf(const void *pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

class CudaDevice : public Device {
public:
  explicit CudaDevice(int index) {
    RECURC_CUDA(cuDeviceGet, &device, index);
    std::array<char, 256> text{};
    RECURC_CUDA(cuDeviceGetName, text.data(), text.size() - 1, device);
    place = {RECURC_CUDA, index};
    name = text.data();
    target = targetOfChip(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                          attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
    if (target.empty())
      problem = name + " is older than sm_80; use Vulkan or the CPU";
    processors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    sharedBytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    size_t total = 0;
    RECURC_CUDA(cuDeviceTotalMem, &total, device);
    memoryBytes = static_cast<int64_t>(total);
  }

  std::shared_ptr<Program> makeProgram(const Binary &binary) override {
    return std::make_shared<CudaProgram>(binary, context(), processors);
  }

  MappedMemory mapHostMemory(size_t bytes) override {
    ContextGuard guard(context());
    // The first call may come while a CUDA graph is being captured. Outside the relaxed mode, an
    // allocation would invalidate that capture.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    RECURC_CUDA(cuThreadExchangeStreamCaptureMode, &mode);
    llvm::scope_exit restore(
        [&] { RECURC_CUDA_FUNCTION(cuThreadExchangeStreamCaptureMode)(&mode); });
    void *onHost = nullptr;
    RECURC_CUDA(cuMemHostAlloc, &onHost, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
    CUdeviceptr onDevice = 0;
    RECURC_CUDA(cuMemHostGetDevicePointer, &onDevice, onHost, 0);
    return {onHost, onDevice};
  }

  void *allocate(size_t bytes) override {
    ContextGuard guard(context());
    CUdeviceptr address = 0;
    RECURC_CUDA(cuMemAlloc, &address, std::max<size_t>(bytes, 1));
    return reinterpret_cast<void *>(address);
  }

  void deallocate(void *data) override {
    ContextGuard guard(context());
    RECURC_CUDA(cuMemFree, addressOf(data));
  }

  void upload(void *to, const void *from, size_t bytes) override {
    ContextGuard guard(context());
    RECURC_CUDA(cuMemcpy, addressOf(to), addressOf(from), bytes);
    RECURC_CUDA(cuStreamSynchronize, nullptr);
  }

  void copyWithin(void *to, const void *from, size_t bytes, void *stream) override {
    ContextGuard guard(context());
    RECURC_CUDA(cuMemcpyDtoDAsync, addressOf(to), addressOf(from), bytes,
                static_cast<CUstream>(stream));
  }

  void synchronize() override {
    ContextGuard guard(context());
    RECURC_CUDA(cuCtxSynchronize);
  }

  double time(const std::function<void(void *)> &work, bool asGraph) override {
    ContextGuard guard(context());
    synchronize();
    CUstream created = nullptr;
    RECURC_CUDA(cuStreamCreate, &created, CU_STREAM_NON_BLOCKING);
    Owned<CUstream> stream(created, RECURC_CUDA_FUNCTION(cuStreamDestroy));
    Owned<CUgraphExec> graph =
        asGraph ? capture(work, stream.get()) : Owned<CUgraphExec>(nullptr, nullptr);
    auto enqueue = [&] {
      if (asGraph)
        RECURC_CUDA(cuGraphLaunch, graph.get(), stream.get());
      else
        work(stream.get());
    };
    Owned<CUevent> start = createEvent(), end = createEvent();
    std::vector<double> timings;
    for (int replay = 0; replay < kTimings; ++replay) {
      // An untimed run keeps the GPU busy while the host enqueues the timed one, so that the time
      // between the events includes no wait for the host.
      enqueue();
      RECURC_CUDA(cuEventRecord, start.get(), stream.get());
      enqueue();
      RECURC_CUDA(cuEventRecord, end.get(), stream.get());
      RECURC_CUDA(cuEventSynchronize, end.get());
      float milliseconds = 0;
      // cuda.h maps this name to cuEventElapsedTime_v2, which drivers before 12.8 lack. So look up
      // the original symbol.
      using Elapsed = CUresult (*)(float *, CUevent, CUevent);
      check(reinterpret_cast<Elapsed>(findFunction("cuEventElapsedTime"))(&milliseconds,
                                                                          start.get(), end.get()),
            "cuEventElapsedTime");
      timings.push_back(milliseconds / 1e3 / (asGraph ? kCallsInGraph : 1));
    }
    return median(timings);
  }

private:
  [[nodiscard]] int attribute(CUdevice_attribute which) const {
    int value = 0;
    RECURC_CUDA(cuDeviceGetAttribute, &value, which, device);
    return value;
  }

  /// The primary context, which PyTorch and the CUDA runtime use too. It is retained on first use,
  /// so that listing the devices creates no context on them.
  CUcontext context() {
    std::lock_guard lock(mutex);
    if (primary == nullptr)
      RECURC_CUDA(cuDevicePrimaryCtxRetain, &primary, device);
    return primary;
  }

  static Owned<CUevent> createEvent() {
    CUevent event = nullptr;
    RECURC_CUDA(cuEventCreate, &event, CU_EVENT_DEFAULT);
    return {event, RECURC_CUDA_FUNCTION(cuEventDestroy)};
  }

  static Owned<CUgraphExec> capture(const std::function<void(void *)> &work, CUstream stream) {
    // Run once before the capture, since an exception during it would leave the stream capturing.
    work(stream);
    RECURC_CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    for (int call = 0; call < kCallsInGraph; ++call)
      work(stream);
    CUgraph captured = nullptr;
    RECURC_CUDA(cuStreamEndCapture, stream, &captured);
    Owned<CUgraph> graph(captured, RECURC_CUDA_FUNCTION(cuGraphDestroy));
    CUgraphExec executable = nullptr;
    RECURC_CUDA(cuGraphInstantiateWithFlags, &executable, graph.get(), 0);
    return {executable, RECURC_CUDA_FUNCTION(cuGraphExecDestroy)};
  }

  CUdevice device = 0;
  std::mutex mutex;
  CUcontext primary = nullptr;
};

} // namespace
} // namespace cuda

int cudaDeviceCount() {
  RECURC_CUDA(cuInit, 0);
  int count = 0;
  RECURC_CUDA(cuDeviceGetCount, &count);
  return count;
}

Device &cudaDevice(int index) {
  static std::mutex mutex;
  // Never destroyed: at exit, the driver may already be unloaded.
  static auto &devices = *new std::map<int, cuda::CudaDevice>();
  std::lock_guard lock(mutex);
  if (!devices.contains(index) && (index < 0 || index >= cudaDeviceCount()))
    throw Error(Error::Kind::Device, "there is no CUDA device " + std::to_string(index) +
                                         "; the driver shows " + std::to_string(cudaDeviceCount()));
  return devices.try_emplace(index, index).first->second;
}

} // namespace recurc::runtime
