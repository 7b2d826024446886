// The fast path for repeated calls. Checking an operator's arguments in Python can take longer than
// a short kernel runs. So this reduces them to a key of bytes, under which the package caches the
// bound launch.
#pragma once

#include "TensorReader.h"

#include <algorithm>
#include <string>

namespace recurc::python {

class Fingerprinter {
public:
  /// `exchange` is the capsule of PyTorch's DLPack API. `tensor` and `parameter` are the classes
  /// torch.Tensor and torch.nn.Parameter.
  Fingerprinter(PyObject *exchange, PyObject *tensor, PyObject *parameter)
      : reader(exchange), tensor(share(tensor)), parameter(share(parameter)) {}

  /// Returns (key, tensors, isDifferentiated). Calls have equal keys if they differ only in their
  /// tensors' data and addresses, at equal alignment. With `hasGradients`, the key also says which
  /// tensors require a gradient, and the call is differentiated if any does.
  ///
  /// Returns None unless every argument is *plain*: None, a bool, int, float or str, a tensor, or a
  /// tuple of those. A tensor must have exactly one of the two classes, since a subclass may
  /// override any operation, and its elements must be in its memory as they are.
  Object operator()(PyObject *args, PyObject *kwargs, bool hasGradients) const {
    Fingerprint fingerprint{hasGradients};
    fingerprint.key.reserve(kUsualKeyBytes);
    bool isPlain = add(args, fingerprint);
    PyObject *name = nullptr, *value = nullptr;
    Py_ssize_t position = 0;
    while (isPlain && PyDict_Next(kwargs, &position, &name, &value) != 0)
      isPlain = add(name, fingerprint) && add(value, fingerprint);
    if (!isPlain)
      return share(Py_None);
    Object key =
        own(PyBytes_FromStringAndSize(fingerprint.key.data(), std::ssize(fingerprint.key)));
    Object tensors = own(PyList_AsTuple(fingerprint.tensors.get()));
    PyObject *isDifferentiated = fingerprint.isDifferentiated ? Py_True : Py_False;
    return own(PyTuple_Pack(3, key.get(), tensors.get(), isDifferentiated));
  }

private:
  /// Kernels are specialized on their tensors' alignment, up to that of the widest vector load.
  static constexpr uintptr_t kVectorBytes = 16;
  /// Enough for about eight tensors, so that most keys are never reallocated as they grow.
  static constexpr size_t kUsualKeyBytes = 1000;

  struct Fingerprint {
    /// Appends the bytes of each value to the key.
    void append(const auto &...values) {
      (key.append(reinterpret_cast<const char *>(&values), sizeof values), ...);
    }

    bool hasGradients, isDifferentiated = false;
    std::string key;
    Object tensors = own(PyList_New(0));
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
    bool needsGradient = fingerprint.hasGradients &&
                         own(PyObject_GetAttr(object, requiresGrad.get())).get() == Py_True;
    fingerprint.isDifferentiated |= needsGradient;
    fingerprint.append(needsGradient);
    // PyTorch may negate a tensor lazily, by a flag that DLPack does not show.
    if (own(PyObject_CallMethodObjArgs(object, isNegated.get(), nullptr)).get() == Py_True)
      return false;
    ExchangedTensor x{};
    if (!reader.read(object, x)) {
      forgetError();
      return false;
    }
    // A tensor may have elements but no memory, such as the lazy zeros that autograd makes. The
    // dispatcher knows how to give it some.
    if (x.data == nullptr && std::find(x.shape, x.shape + x.rank, 0) == x.shape + x.rank)
      return false;
    uintptr_t misalignment = reinterpret_cast<uintptr_t>(x.address()) % kVectorBytes;
    fingerprint.append(x.deviceType, x.deviceIndex, x.rank, x.dtype, misalignment);
    for (int axis = 0; axis < x.rank; ++axis)
      fingerprint.append(x.shape[axis], x.strides[axis]);
    check(PyList_Append(fingerprint.tensors.get(), object));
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

  TensorReader reader;
  Object tensor, parameter;
  Object requiresGrad = own(PyUnicode_InternFromString("requires_grad"));
  Object isNegated = own(PyUnicode_InternFromString("is_neg"));
};

} // namespace recurc::python
