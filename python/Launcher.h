// What every repeated call still has to do: allocate its outputs and its workspace from PyTorch,
// gather the addresses, and launch on PyTorch's current stream.
//
// This is in C++ because a training step switches threads between its forward and backward passes,
// and each thread wakes with cold caches. A Python function call then costs microseconds.
#pragma once

#include "Expose.h"
#include "TensorReader.h"

#include <optional>

namespace recurc::python {

/// A CUDA device, and the functions of PyTorch that take its index.
class TorchGpu {
public:
  /// `parts` is the tuple (index, current stream, exchange device, restore device).
  explicit TorchGpu(PyObject *parts) {
    using Parts = std::tuple<PyObject *, PyObject *, PyObject *, PyObject *>;
    auto [number, stream, exchange, restore] = Convert<Parts>::from(parts);
    index = share(number);
    getStream = share(stream);
    exchangeDevice = share(exchange);
    restoreDevice = share(restore);
  }

  [[nodiscard]] void *currentStream() const {
    return Convert<void *>::from(call(getStream, index).get());
  }

  /// Runs `body` with this as the thread's current device, as `with torch.cuda.device(...)` does.
  void whileCurrent(const auto &body) const {
    Object previous = call(exchangeDevice, index);
    if (Convert<int>::from(previous.get()) == Convert<int>::from(index.get()))
      return body();
    try {
      body();
    } catch (...) {
      // Python cannot be called while an exception is set, so that is put aside meanwhile.
      PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
      PyErr_Fetch(&type, &value, &traceback);
      Py_XDECREF(PyObject_CallFunctionObjArgs(restoreDevice.get(), previous.get(), nullptr));
      PyErr_Restore(type, value, traceback);
      throw;
    }
    call(restoreDevice, previous);
  }

private:
  static Object call(const Object &function, const Object &argument) {
    return own(PyObject_CallFunctionObjArgs(function.get(), argument.get(), nullptr));
  }

  Object index, getStream, exchangeDevice, restoreDevice;
};

/// A running total of launches, which the launchers of one spec share. The GIL guards it.
class LaunchCount {
public:
  void increment() const { ++*total; }
  [[nodiscard]] int64_t value() const { return *total; }

private:
  std::shared_ptr<int64_t> total = std::make_shared<int64_t>(0);
};

class Launcher {
public:
  /// - `boundObject` is the Python object of a BoundLaunch, which several launchers may share.
  /// - `exchange` is the capsule of PyTorch's DLPack API.
  /// - `allocate` makes a tensor on the current device, from a tuple of arguments in `layouts`.
  /// - `layouts` has such a tuple for each output, and then one for the workspace if there is one.
  /// - `passed` lists the tensors that the launch takes, as indices into the tensors that a call
  ///   gives followed by the outputs.
  /// - `gpu` is None for the CPU, or else what TorchGpu takes.
  Launcher(PyObject *boundObject, LaunchCount count, PyObject *exchange, PyObject *allocate,
           PyObject *layouts, std::vector<size_t> passed, PyObject *gpu)
      : boundObject(share(boundObject)), bound(&Convert<BoundLaunch>::from(boundObject)),
        workspaceBytes(bound->workspaceBytes()), count(std::move(count)), reader(exchange),
        allocate(share(allocate)), layouts(own(PySequence_Tuple(layouts))),
        passed(std::move(passed)) {
    if (gpu != Py_None)
      this->gpu.emplace(gpu);
  }

  /// Takes a tuple of tensors that are laid out as those that the launch was bound to, and returns
  /// a tuple of the new outputs.
  Object operator()(PyObject *given) const {
    Py_ssize_t givenCount = PyTuple_Size(given);
    check(static_cast<int>(givenCount));
    Py_ssize_t outputCount = PyTuple_Size(layouts.get()) - (workspaceBytes != 0 ? 1 : 0);
    Object outputs = own(PyTuple_New(outputCount)), workspace;
    auto allocateAll = [&] {
      for (Py_ssize_t i = 0; i < outputCount; ++i)
        check(PyTuple_SetItem(outputs.get(), i, newTensor(i).release()));
      if (workspaceBytes != 0)
        workspace = newTensor(outputCount);
    };
    if (gpu)
      gpu->whileCurrent(allocateAll);
    else
      allocateAll();

    std::vector<void *> addresses;
    addresses.reserve(passed.size());
    for (size_t number : passed) {
      auto i = static_cast<Py_ssize_t>(number);
      addresses.push_back(addressOf(i < givenCount
                                        ? PyTuple_GetItem(given, i)
                                        : PyTuple_GetItem(outputs.get(), i - givenCount)));
    }
    void *scratch = workspace ? addressOf(workspace.get()) : nullptr;
    void *stream = gpu ? gpu->currentStream() : nullptr;
    count.increment();
    {
      // The CPU's kernels run within this call, and a GPU's queue may be full.
      ReleasedGil released(PyEval_SaveThread());
      (*bound)(addresses, stream, scratch, workspaceBytes);
    }
    // The workspace is freed while the kernels may still run. PyTorch's allocator gives it only to
    // later work on the same stream, so that is safe.
    return outputs;
  }

private:
  [[nodiscard]] Object newTensor(Py_ssize_t layout) const {
    return own(PyObject_CallObject(allocate.get(), PyTuple_GetItem(layouts.get(), layout)));
  }

  /// `tensor` is null if the look-up that found it has set an exception.
  [[nodiscard]] void *addressOf(PyObject *tensor) const {
    ExchangedTensor x{};
    if (tensor == nullptr || !reader.read(tensor, x))
      throw PythonError();
    return x.address();
  }

  Object boundObject;
  const BoundLaunch *bound;
  size_t workspaceBytes;
  LaunchCount count;
  TensorReader reader;
  Object allocate, layouts;
  std::vector<size_t> passed;
  std::optional<TorchGpu> gpu;
};

} // namespace recurc::python
