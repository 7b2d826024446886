// Exposes C++ functions and classes to Python through the stable ABI of Python 3.11.
//
// With that ABI one wheel serves every later Python. No binding library gives it without a second
// package: nanobind's own stable ABI starts at 3.12, and its shared backend loads libstdc++.
#pragma once

#include "Object.h"

#include <recurc/recurc.hpp>

#include <functional>
#include <type_traits>

namespace recurc::python {

/// Whether other Python threads wait while a function runs. One that releases the GIL must not
/// touch Python objects.
enum class Gil { Held, Released };

namespace detail {

inline PyObject *exceptionTypeOf(recurc_status status) {
  switch (status) {
  case RECURC_INVALID_SPEC:
  case RECURC_INVALID_ARGUMENT:
    return PyExc_ValueError;
  case RECURC_UNSUPPORTED:
    return PyExc_NotImplementedError;
  case RECURC_IO_ERROR:
    return PyExc_OSError;
  case RECURC_OUT_OF_MEMORY:
    return PyExc_MemoryError;
  default:
    return PyExc_RuntimeError;
  }
}

/// Runs `body`, and returns what Python expects of a C function: a new reference to the result, or
/// null with a Python exception set. No C++ exception escapes.
PyObject *translateExceptions(const auto &body) {
  try {
    return body().release();
  } catch (const PythonError &) {
    return nullptr;
  } catch (const Failure &failure) {
    return PyErr_Format(exceptionTypeOf(failure.status), "%s", failure.what());
  } catch (const std::bad_alloc &) {
    return PyErr_NoMemory();
  } catch (const std::exception &error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

/// Calls the function with a tuple of arguments. The GIL is taken back even when it throws.
template <Gil gil>
decltype(auto) run(const auto &function, auto &arguments) {
  ReleasedGil released(gil == Gil::Released ? PyEval_SaveThread() : nullptr);
  return std::apply(function, arguments);
}

/// The parameter types of a function, lambda or member function, without references or const. `All`
/// is a tuple of them, with a member function's object first. `Self` is the first, and `ForMethod`
/// a tuple of the rest.
template <class Function>
struct Parameters : Parameters<decltype(std::function(std::declval<Function>()))> {};
template <class Result>
struct Parameters<std::function<Result()>> {
  using All = std::tuple<>;
};
template <class Result, class First, class... Rest>
struct Parameters<std::function<Result(First, Rest...)>> {
  using Self = std::decay_t<First>;
  using ForMethod = std::tuple<std::decay_t<Rest>...>;
  using All = std::tuple<Self, std::decay_t<Rest>...>;
};
template <class Result, class Class, class... Rest>
struct Parameters<Result (Class::*)(Rest...)> : Parameters<Result (*)(Class, Rest...)> {};
template <class Result, class Class, class... Rest>
struct Parameters<Result (Class::*)(Rest...) const> : Parameters<Result (*)(Class, Rest...)> {};

/// Calls the function, and converts its result for Python. `void` becomes None. A reference is
/// assumed to be `*this`, as Config's chained setters return, and becomes `self`.
template <auto function, Gil gil>
Object invoke(PyObject *self, auto arguments) {
  using Result = decltype(run<gil>(function, arguments));
  if constexpr (std::is_void_v<Result> || std::is_reference_v<Result>) {
    run<gil>(function, arguments);
    return share(std::is_void_v<Result> ? Py_None : self);
  } else {
    return toPython(run<gil>(function, arguments));
  }
}

template <auto function, Gil gil>
PyObject *callFunction(PyObject *self, PyObject *arguments) {
  using All = typename Parameters<decltype(function)>::All;
  return translateExceptions(
      [&] { return invoke<function, gil>(self, Convert<All>::from(arguments)); });
}

template <auto function, Gil gil>
PyObject *callMethod(PyObject *self, PyObject *arguments) {
  using Types = Parameters<decltype(function)>;
  return translateExceptions([&] {
    auto object = std::tie(Convert<typename Types::Self>::from(self));
    auto rest = Convert<typename Types::ForMethod>::from(arguments);
    return invoke<function, gil>(self, std::tuple_cat(object, std::move(rest)));
  });
}

template <PyCFunction call>
PyObject *refuseKeywords(PyObject *self, PyObject *arguments, PyObject *keywords) {
  if (keywords != nullptr && PyDict_Size(keywords) != 0)
    return PyErr_Format(PyExc_TypeError, "%R takes no keyword arguments", self);
  return call(self, arguments);
}

template <class Value>
void deallocate(PyObject *object) {
  std::destroy_at(&Convert<Value>::from(object));
  PyObject_Free(object);
  // Each instance holds a reference to its type.
  Py_DECREF(reinterpret_cast<PyObject *>(Instance<Value>::type));
}

} // namespace detail

/// An entry of a module's PyMethodDef table, or with METH_STATIC a static method in a class's
/// table. A table ends with `{}`.
template <auto callee, Gil gil = Gil::Held>
PyMethodDef function(const char *name, int flags = 0) {
  return {name, detail::callFunction<callee, gil>, METH_VARARGS | flags};
}

/// An entry of a class's table: a member function, or a function whose first parameter is `self`.
template <auto callee, Gil gil = Gil::Held>
PyMethodDef method(const char *name) {
  return {name, detail::callMethod<callee, gil>, METH_VARARGS};
}

/// A read-only attribute, which a member function without parameters computes.
template <auto getter>
PyGetSetDef property(const char *name) {
  auto get = [](PyObject *self, void *) {
    return detail::callMethod<getter, Gil::Held>(self, Object(PyTuple_New(0)).get());
  };
  return {name, get};
}

/// `__new__`, from a function that returns the class's value.
template <auto create>
PyType_Slot constructor() {
  auto *entry = detail::refuseKeywords<detail::callFunction<create, Gil::Held>>;
  return {Py_tp_new, reinterpret_cast<void *>(entry)};
}

/// `__call__`, from a member function, or a function whose first parameter is `self`.
template <auto callee, Gil gil = Gil::Held>
PyType_Slot callOperator() {
  auto *entry = detail::refuseKeywords<detail::callMethod<callee, gil>>;
  return {Py_tp_call, reinterpret_cast<void *>(entry)};
}

/// Adds a Python class whose instances each hold a `Value`. Python keeps pointers to the name and
/// to the tables that the slots refer to, so those must be static.
template <class Value>
void addClass(const Object &module, const char *qualifiedName, std::vector<PyType_Slot> slots) {
  // Without this flag a class inherits `object.__new__`, which would leave the value unconstructed.
  unsigned flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION;
  for (const PyType_Slot &slot : slots)
    if (slot.slot == Py_tp_new)
      flags = Py_TPFLAGS_DEFAULT;
  slots.push_back({Py_tp_dealloc, reinterpret_cast<void *>(detail::deallocate<Value>)});
  slots.push_back({});
  PyType_Spec spec{qualifiedName, sizeof(Instance<Value>), 0, flags, slots.data()};
  Instance<Value>::type = reinterpret_cast<PyTypeObject *>(own(PyType_FromSpec(&spec)).release());
  check(PyModule_AddType(module.get(), Instance<Value>::type));
}

} // namespace recurc::python
