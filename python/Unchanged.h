// The check that a compiled step makes before each call: that nothing which the step can read has
// been replaced. `recurc/trace/watch.py` lists what to look at. The loop is in C++ since a step
// that is a module has dozens of references, and following them in Python takes microseconds.
#pragma once

#include "Object.h"

namespace recurc::python {

/// Takes tuples of (container, key, item), of (object, name, attribute) and of (container, length).
/// Returns whether each item and attribute is still the very same object, and each length the same.
inline Object areUnchanged(PyObject *items, PyObject *attributes, PyObject *lengths) {
  auto allHold = [](PyObject *facts, const auto &holds) {
    Py_ssize_t count = PyTuple_Size(facts);
    check(static_cast<int>(count));
    for (Py_ssize_t i = 0; i < count; ++i)
      if (!holds(PyTuple_GetItem(facts, i)))
        return false;
    return true;
  };
  auto leadsToSame = [](binaryfunc follow) {
    return [follow](PyObject *fact) {
      using Reference = std::tuple<PyObject *, PyObject *, PyObject *>;
      auto [source, name, expected] = Convert<Reference>::from(fact);
      return Object(follow(source, name)).get() == expected;
    };
  };
  auto hasSameLength = [](PyObject *fact) {
    auto [container, length] = Convert<std::tuple<PyObject *, Py_ssize_t>>::from(fact);
    return PyObject_Size(container) == length;
  };
  if (allHold(lengths, hasSameLength) && allHold(items, leadsToSame(PyObject_GetItem)) &&
      allHold(attributes, leadsToSame(PyObject_GetAttr)))
    return share(Py_True);
  // Following a reference raises if its item, attribute or variable has been deleted.
  if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0)
    throw PythonError();
  PyErr_Clear();
  return share(Py_False);
}

} // namespace recurc::python
