// Owned references to Python objects, and conversions between them and C++ values.
#pragma once

#include <Python.h>

#include <chrono>
#include <concepts>
#include <memory>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

namespace recurc::python {

/// Thrown once a Python exception is set, to unwind to the interpreter.
struct PythonError {};

template <class... Arguments>
[[noreturn]] void fail(PyObject *exceptionType, const char *format, Arguments... arguments) {
  PyErr_Format(exceptionType, format, arguments...);
  throw PythonError();
}

/// For the functions of Python's C API that report an exception by a negative result.
inline void check(int result) {
  if (result < 0)
    throw PythonError();
}

struct Release {
  void operator()(PyObject *object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

/// Takes over the new reference that a function of the C API returned. Null means an exception.
inline Object own(PyObject *object) {
  if (object == nullptr)
    throw PythonError();
  return Object(object);
}

/// Takes a new reference to an object that is only borrowed.
inline Object share(PyObject *object) { return Object(Py_NewRef(object)); }

/// Made from `PyEval_SaveThread()`, this takes the GIL back when it goes out of scope.
struct RestoreThread {
  void operator()(PyThreadState *state) const {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      // Once the interpreter is exiting, it ends a daemon thread that asks for the GIL by unwinding
      // its stack. Unwinding out of a destructor would abort the process, so wait for its end here.
      while (true)
        std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }
};
using ReleasedGil = std::unique_ptr<PyThreadState, RestoreThread>;

/// The Python object that holds a C++ value. Only classes that `addClass` was given have these.
template <class Value>
struct Instance {
  static inline PyTypeObject *type = nullptr;

  PyObject header;
  Value value;
};

/// `from` gives the C++ value of a Python object, and `to` a Python object for a C++ value.
template <class Value>
struct Convert {
  static Value &from(PyObject *object) {
    if (!Py_IS_TYPE(object, Instance<Value>::type))
      fail(PyExc_TypeError, "expected %R, got %R", Instance<Value>::type, Py_TYPE(object));
    return reinterpret_cast<Instance<Value> *>(object)->value;
  }
  static Object to(Value value) {
    Object object = own(PyType_GenericAlloc(Instance<Value>::type, 0));
    std::construct_at(&from(object.get()), std::move(value));
    return object;
  }
};

template <class Value>
Object toPython(Value value) {
  return Convert<Value>::to(std::move(value));
}

/// A parameter that takes any object. The reference is borrowed from the caller.
template <>
struct Convert<PyObject *> {
  static PyObject *from(PyObject *object) { return object; }
};

template <>
struct Convert<Object> {
  static Object to(Object object) { return object; }
};

template <>
struct Convert<bool> {
  static bool from(PyObject *object) {
    if (!PyBool_Check(object))
      fail(PyExc_TypeError, "expected True or False, got %R", object);
    return object == Py_True;
  }
};

template <std::integral Integer>
struct Convert<Integer> {
  static Integer from(PyObject *object) {
    long long value = PyLong_AsLongLong(object);
    if (value == -1 && PyErr_Occurred() != nullptr)
      throw PythonError();
    if (!std::in_range<Integer>(value))
      fail(PyExc_OverflowError, "%R is out of range for this argument", object);
    return static_cast<Integer>(value);
  }
  static Object to(Integer value) { return own(PyLong_FromLongLong(value)); }
};

template <>
struct Convert<double> {
  static double from(PyObject *object) {
    double value = PyFloat_AsDouble(object);
    if (value == -1 && PyErr_Occurred() != nullptr)
      throw PythonError();
    return value;
  }
};

/// An address is a Python integer.
template <>
struct Convert<void *> {
  static void *from(PyObject *object) {
    void *address = PyLong_AsVoidPtr(object);
    if (address == nullptr && PyErr_Occurred() != nullptr)
      throw PythonError();
    return address;
  }
  static Object to(void *address) { return own(PyLong_FromVoidPtr(address)); }
};

template <>
struct Convert<const void *> : Convert<void *> {};

/// A file's name need not be valid UTF-8. With "surrogateescape", Python represents the invalid
/// bytes as lone surrogates, so they survive the conversion in both directions.
template <>
struct Convert<std::string> {
  static std::string from(PyObject *object) {
    if (!PyUnicode_Check(object) && !PyBytes_Check(object))
      fail(PyExc_TypeError, "expected a string or bytes, got %R", object);
    Object bytes = PyBytes_Check(object)
                       ? share(object)
                       : own(PyUnicode_AsEncodedString(object, "utf-8", "surrogateescape"));
    return {PyBytes_AsString(bytes.get()), static_cast<size_t>(PyBytes_Size(bytes.get()))};
  }
  static Object to(const std::string &text) {
    return own(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape"));
  }
};

template <class Item>
struct Convert<std::vector<Item>> {
  static std::vector<Item> from(PyObject *sequence) {
    Object tuple = own(PySequence_Tuple(sequence));
    Py_ssize_t size = PyTuple_Size(tuple.get());
    std::vector<Item> items;
    items.reserve(size);
    for (Py_ssize_t i = 0; i < size; ++i)
      items.push_back(Convert<Item>::from(PyTuple_GetItem(tuple.get(), i)));
    return items;
  }
};

template <class... Items>
struct Convert<std::tuple<Items...>> {
  /// An item that is an `Instance` is returned as a reference into its Python object, so the result
  /// must not outlive `tuple`.
  static auto from(PyObject *tuple) {
    if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != sizeof...(Items))
      fail(PyExc_TypeError, "expected a tuple of %zu items, got %R", sizeof...(Items), tuple);
    [[maybe_unused]] Py_ssize_t next = 0;
    // Unlike a call's arguments, a braced list is evaluated from left to right, which `next++`
    // needs.
    return std::tuple<decltype(Convert<Items>::from(tuple))...>{
        Convert<Items>::from(PyTuple_GetItem(tuple, next++))...};
  }
  static Object to(std::tuple<Items...> tuple) {
    auto pack = [](Items &...items) {
      return own(PyTuple_Pack(sizeof...(Items), toPython(std::move(items)).get()...));
    };
    return std::apply(pack, tuple);
  }
};

} // namespace recurc::python
