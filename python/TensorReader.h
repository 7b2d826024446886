// Reads the address and layout of a PyTorch tensor through DLPack's C API, which needs no PyTorch
// headers, and so ties the binding to no version of PyTorch.
#pragma once

#include "Object.h"

namespace recurc::python {

/// This mirrors DLPack's DLTensor, in major version 1.
struct ExchangedTensor {
  char *data;
  int32_t deviceType, deviceIndex, rank;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t byteOffset;

  [[nodiscard]] void *address() const {
    return reinterpret_cast<void *>(reinterpret_cast<uintptr_t>(data) + byteOffset);
  }
};

class TensorReader {
public:
  /// `exchange` is the capsule of PyTorch's DLPack API.
  explicit TensorReader(PyObject *exchange)
      : api(static_cast<const ExchangeApi *>(
            PyCapsule_GetPointer(exchange, PyCapsule_GetName(exchange)))) {
    while (api != nullptr && api->major != 1)
      api = api->previous;
    if (api == nullptr || api->view == nullptr)
      fail(PyExc_ImportError, "%s",
           "this PyTorch lacks version 1 of DLPack's C API; update recurc");
  }

  /// Returns false, with a Python exception set, for a tensor that is not strided memory. The shape
  /// and strides are borrowed from the tensor.
  [[nodiscard]] bool read(PyObject *tensor, ExchangedTensor &result) const {
    return api->view(tensor, &result) == 0;
  }

private:
  /// This mirrors the leading fields of DLPack's DLPackExchangeAPI, in major version 1.
  struct ExchangeApi {
    uint32_t major, minor;
    const ExchangeApi *previous;
    void *allocate, *exportManaged, *importManaged;
    int (*view)(void *object, ExchangedTensor *tensor);
  };

  const ExchangeApi *api;
};

} // namespace recurc::python
