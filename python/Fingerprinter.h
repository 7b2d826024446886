// The fast path for repeated calls. Checking an operator's arguments in Python can take longer than
// a decode kernel runs. So this reduces them to a key of bytes, under which the package caches the
// bound launch. It reads tensors through DLPack's C API, which needs no PyTorch headers.
#pragma once

#include "Object.h"

#include <string>

namespace recurc::python {

/// These mirror DLPack's DLTensor and the leading fields of its DLPackExchangeAPI, in major
/// version 1.
struct ExchangedTensor {
  char *data;
  int32_t deviceType, deviceIndex, rank;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t byteOffset;
};
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi *previous;
  void *allocate, *exportManaged, *importManaged;
  int (*view)(void *object, ExchangedTensor *tensor);
};

class Fingerprinter {
public:
  /// `exchange` is the capsule of PyTorch's DLPack API. `tensor` and `parameter` are the classes
  /// torch.Tensor and torch.nn.Parameter.
  Fingerprinter(PyObject *exchange, PyObject *tensor, PyObject *parameter)
      : api(static_cast<const ExchangeApi *>(
            PyCapsule_GetPointer(exchange, PyCapsule_GetName(exchange)))),
        tensor(share(tensor)), parameter(share(parameter)) {
    while (api != nullptr && api->major != 1)
      api = api->previous;
    if (api == nullptr || api->view == nullptr)
      fail(PyExc_ImportError, "%s",
           "this PyTorch lacks version 1 of DLPack's C API; update recurc");
  }

  /// Returns (key, tensors, addresses). Calls have equal keys if they differ only in their tensors'
  /// data and addresses, at equal alignment.
  ///
  /// Returns None unless every argument is *plain*: None, a bool, int, float or str, a tensor, or a
  /// tuple of those. A tensor must have exactly one of the two classes, since a subclass may
  /// override any operation. With `hasGradients`, it must not require a gradient.
  Object operator()(PyObject *args, PyObject *kwargs, bool hasGradients) const {
    Fingerprint fingerprint{hasGradients};
    bool isPlain = add(args, fingerprint);
    PyObject *name = nullptr, *value = nullptr;
    Py_ssize_t position = 0;
    while (isPlain && PyDict_Next(kwargs, &position, &name, &value) != 0)
      isPlain = add(name, fingerprint) && add(value, fingerprint);
    if (!isPlain)
      return share(Py_None);
    Object key =
        own(PyBytes_FromStringAndSize(fingerprint.key.data(), std::ssize(fingerprint.key)));
    return own(PyTuple_Pack(3, key.get(), fingerprint.tensors.get(), fingerprint.addresses.get()));
  }

private:
  /// Kernels are specialized on their tensors' alignment, up to that of the widest vector load.
  static constexpr uintptr_t kVectorBytes = 16;

  struct Fingerprint {
    /// Appends the bytes of each value to the key.
    void append(const auto &...values) {
      (key.append(reinterpret_cast<const char *>(&values), sizeof values), ...);
    }

    bool hasGradients;
    std::string key;
    Object tensors = own(PyList_New(0)), addresses = own(PyList_New(0));
  };

  /// Adds one argument to the fingerprint, and returns whether it is plain.
  bool add(PyObject *object, Fingerprint &fingerprint) const {
    auto *type = reinterpret_cast<PyObject *>(Py_TYPE(object));
    fingerprint.append(reinterpret_cast<uintptr_t>(type));
    if (type == tensor.get() || type == parameter.get())
      return addTensor(object, fingerprint);
    if (PyTuple_Check(object)) {
      Py_ssize_t size = PyTuple_Size(object);
      fingerprint.append(size);
      for (Py_ssize_t i = 0; i < size; ++i)
        if (!add(PyTuple_GetItem(object, i), fingerprint))
          return false;
    } else if (PyUnicode_CheckExact(object)) {
      Py_ssize_t size = 0;
      const char *text = PyUnicode_AsUTF8AndSize(object, &size);
      fingerprint.append(size);
      if (text != nullptr)
        fingerprint.key.append(text, size);
    } else if (PyFloat_CheckExact(object)) {
      fingerprint.append(PyFloat_AsDouble(object));
    } else if (PyLong_CheckExact(object) || PyBool_Check(object)) {
      fingerprint.append(PyLong_AsLongLong(object));
    } else if (object != Py_None) {
      return false;
    }
    return !forgetError();
  }

  bool addTensor(PyObject *object, Fingerprint &fingerprint) const {
    if (fingerprint.hasGradients &&
        own(PyObject_GetAttr(object, requiresGrad.get())).get() == Py_True)
      return false;
    // PyTorch may negate a tensor lazily, by a flag that DLPack does not show.
    if (own(PyObject_CallMethodObjArgs(object, isNegated.get(), nullptr)).get() == Py_True)
      return false;
    ExchangedTensor x{};
    if (api->view(object, &x) != 0) {
      forgetError();
      return false;
    }
    auto address = reinterpret_cast<uintptr_t>(x.data) + x.byteOffset;
    fingerprint.append(x.deviceType, x.deviceIndex, x.rank, x.dtype, address % kVectorBytes);
    for (int axis = 0; axis < x.rank; ++axis)
      fingerprint.append(x.shape[axis], x.strides[axis]);
    check(PyList_Append(fingerprint.tensors.get(), object));
    check(PyList_Append(fingerprint.addresses.get(), toPython(address).get()));
    return true;
  }

  /// Clears Python's exception, and returns whether there was one. The call then takes the ordinary
  /// path, which reports what is wrong with the argument.
  static bool forgetError() {
    if (PyErr_Occurred() == nullptr)
      return false;
    PyErr_Clear();
    return true;
  }

  const ExchangeApi *api;
  Object tensor, parameter;
  Object requiresGrad = own(PyUnicode_InternFromString("requires_grad"));
  Object isNegated = own(PyUnicode_InternFromString("is_neg"));
};

} // namespace recurc::python
