// Describes the arguments of a Python call in one step, with tensors read through DLPack's C API.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

namespace recurc::python {

namespace nb = nanobind;

/// DLTensor, and the start of DLPackExchangeAPI, in major version 1.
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
  /// Only tensors of exactly these two types are plain.
  Fingerprinter(const nb::capsule &exchange, nb::handle tensor, nb::handle parameter)
      : api(static_cast<const ExchangeApi *>(exchange.data())), tensor(tensor),
        parameter(parameter) {
    while (api != nullptr && api->major != 1)
      api = api->previous;
    if (api == nullptr || api->view == nullptr)
      throw nb::import_error("this PyTorch lacks version 1 of DLPack's C API; update recurc");
  }

  /// Bytes that are equal where calls differ only in their data, the tensors, and their addresses.
  /// None if an argument is not plain, or needs a gradient.
  nb::object operator()(const nb::tuple &args, const nb::dict &kwargs, bool hasGradients) const {
    Print print{hasGradients};
    bool isPlain = add(args, print);
    for (auto [name, value] : kwargs)
      isPlain = isPlain && add(name, print) && add(value, print);
    if (!isPlain)
      return nb::none();
    return nb::make_tuple(nb::bytes(print.key.data(), print.key.size()), print.tensors,
                          print.addresses);
  }

private:
  struct Print {
    void append(const auto &...values) {
      (key.append(reinterpret_cast<const char *>(&values), sizeof values), ...);
    }

    bool hasGradients;
    std::string key;
    nb::list tensors, addresses;
  };

  bool add(nb::handle value, Print &print) const {
    PyObject *object = value.ptr();
    print.append(reinterpret_cast<uintptr_t>(Py_TYPE(object)));
    if (value.type().is(tensor) || value.type().is(parameter))
      return addTensor(value, print);
    if (PyTuple_Check(object)) {
      print.append(PyTuple_Size(object));
      for (nb::handle item : nb::borrow<nb::tuple>(value))
        if (!add(item, print))
          return false;
    } else if (PyUnicode_CheckExact(object)) {
      Py_ssize_t size = 0;
      const char *text = PyUnicode_AsUTF8AndSize(object, &size);
      print.append(size);
      print.key.append(text != nullptr ? text : "", text != nullptr ? size : 0);
    } else if (PyFloat_CheckExact(object)) {
      print.append(PyFloat_AsDouble(object));
    } else if (PyLong_CheckExact(object) || PyBool_Check(object)) {
      print.append(PyLong_AsLongLong(object));
    } else if (!value.is_none()) {
      return false;
    }
    return !forgetError();
  }

  bool addTensor(nb::handle value, Print &print) const {
    ExchangedTensor x{};
    if ((print.hasGradients && value.attr(requiresGrad).is(Py_True)) ||
        value.attr(isNegated)().is(Py_True))
      return false;
    if (api->view(value.ptr(), &x) != 0)
      return !forgetError();
    auto address = reinterpret_cast<uintptr_t>(x.data) + x.byteOffset;
    print.append(x.deviceType, x.deviceIndex, x.rank, x.dtype, address % 16);
    for (int axis = 0; axis < x.rank; ++axis)
      print.append(x.shape[axis], x.strides[axis]);
    print.tensors.append(value);
    print.addresses.append(address);
    return true;
  }

  /// The ordinary path reports what is wrong with such an argument.
  static bool forgetError() {
    bool hasError = PyErr_Occurred() != nullptr;
    PyErr_Clear();
    return hasError;
  }

  const ExchangeApi *api;
  nb::handle tensor, parameter;
  nb::object requiresGrad = nb::steal(PyUnicode_InternFromString("requires_grad"));
  nb::object isNegated = nb::steal(PyUnicode_InternFromString("is_neg"));
};

} // namespace recurc::python
