// The C++ API, as Python sees it. It does not link PyTorch: tensors come as addresses, or are read
// through DLPack.
// recurc/_native.pyi declares the same names for type checkers.
#include "Expose.h"
#include "Fingerprinter.h"
#include "Launcher.h"
#include "Unchanged.h"

namespace recurc::python {

template <>
struct Convert<recurc_device> {
  static recurc_device from(PyObject *place) {
    auto [backend, index] = Convert<std::tuple<recurc_backend, int32_t>>::from(place);
    return {backend, index};
  }
};

/// Python passes a tensor as the tuple (name, address, dtype, shape, strides, (backend, index)).
template <>
struct Convert<Tensor> {
  static Tensor from(PyObject *view) {
    using Axes = std::vector<int64_t>;
    using View = std::tuple<std::string, void *, std::string, Axes, Axes, recurc_device>;
    auto [name, address, dtype, shape, strides, device] = Convert<View>::from(view);
    return {name, address, dtypeNamed(dtype), shape, strides, device};
  }
};

namespace {

std::string version() { return recurc_version(); }

Config createConfig() { return {}; }

DeviceBuffer createBuffer(recurc_device device, size_t bytes) { return {device, bytes}; }

Fingerprinter createFingerprinter(PyObject *exchange, PyObject *tensor, PyObject *parameter) {
  return {exchange, tensor, parameter};
}

LaunchCount createLaunchCount() { return {}; }

Launcher createLauncher(PyObject *bound, const LaunchCount &count, PyObject *exchange,
                        PyObject *allocate, PyObject *layouts, const std::vector<size_t> &passed,
                        PyObject *gpu) {
  return {bound, count, exchange, allocate, layouts, passed, gpu};
}

Spec parse(const std::string &name, const std::string &contents) {
  return Spec::parse(name, contents);
}

/// Machine code is not text, so at that level only the plan is returned.
std::tuple<std::string, std::string> emit(const Spec &spec, recurc_level level,
                                          const Tensors &tensors, const Config &config) {
  auto [output, plan] = spec.emit(level, config, tensors);
  return {level == RECURC_LEVEL_CODE ? "" : output, plan};
}

void launch(const BoundLaunch &bound, const std::vector<void *> &addresses, void *workspace,
            void *stream) {
  bound(addresses, stream, workspace, bound.workspaceBytes());
}

PyMethodDef functions[] = {
    function<version>("version"),
    function<devicesJson, Gil::Released>("devices"),
    function<checkErrors, Gil::Released>("check_errors"),
    function<areUnchanged>("are_unchanged"),
    {},
};

PyMethodDef configMethods[] = {
    method<&Config::setNumber>("set_number"),
    method<&Config::setBool>("set_bool"),
    method<&Config::present>("present"),
    method<&Config::form>("form"),
    method<&Config::chunk>("chunk"),
    method<&Config::segments>("segments"),
    method<&Config::padSlot>("pad_slot"),
    method<&Config::checkpointEvery>("checkpoint_every"),
    method<&Config::tf32>("tf32"),
    method<&Config::narrow>("narrow"),
    method<&Config::backward>("backward"),
    method<&Config::target>("target"),
    {},
};

PyMethodDef specMethods[] = {
    function<&Spec::load, Gil::Released>("load", METH_STATIC),
    function<parse, Gil::Released>("parse", METH_STATIC),
    method<&Spec::interfaceJson>("interface"),
    method<&Spec::summaryJson, Gil::Released>("summary"),
    method<&Spec::outputsJson>("outputs"),
    method<&Spec::prepare, Gil::Released>("prepare"),
    method<emit, Gil::Released>("emit"),
    {},
};

PyMethodDef kernelMethods[] = {
    method<&PreparedKernel::planJson>("plan"),
    method<&PreparedKernel::bind>("bind"),
    {},
};

PyGetSetDef launchProperties[] = {property<&BoundLaunch::workspaceBytes>("workspace_bytes"),
                                  property<&BoundLaunch::residualCount>("residual_count"),
                                  {}};

PyMethodDef countMethods[] = {method<&LaunchCount::increment>("increment"), {}};

PyGetSetDef countProperties[] = {property<&LaunchCount::value>("value"), {}};

PyMethodDef bufferMethods[] = {
    method<&DeviceBuffer::upload, Gil::Released>("upload"),
    method<&DeviceBuffer::download, Gil::Released>("download"),
    {},
};

PyGetSetDef bufferProperties[] = {property<&DeviceBuffer::data>("address"), {}};

/// An m_size of -1 tells Python that the module keeps its state in globals, and so does not support
/// subinterpreters. That state is each class's `Instance::type`.
PyModuleDef definition{PyModuleDef_HEAD_INIT, "recurc._native", nullptr, -1, functions};

/// The binding has its own copy of the C++ unwinder, which fills its tables at the first `throw`.
/// Until then it would abort where the system's unwinder ends a thread; see `RestoreThread`.
void prepareUnwinder() {
  try {
    throw PythonError();
  } catch (const PythonError &) {
    return;
  }
}

Object createModule() {
  prepareUnwinder();
  Object module = own(PyModule_Create(&definition));
  addClass<Fingerprinter>(
      module, "recurc._native.Fingerprinter",
      {constructor<createFingerprinter>(), callOperator<&Fingerprinter::operator()>()});
  addClass<Config>(module, "recurc._native.Config",
                   {constructor<createConfig>(), {Py_tp_methods, configMethods}});
  addClass<Spec>(module, "recurc._native.Spec", {{Py_tp_methods, specMethods}});
  addClass<PreparedKernel>(module, "recurc._native.Kernel", {{Py_tp_methods, kernelMethods}});
  addClass<BoundLaunch>(module, "recurc._native.BoundLaunch",
                        {callOperator<launch, Gil::Released>(), {Py_tp_getset, launchProperties}});
  addClass<LaunchCount>(module, "recurc._native.LaunchCount",
                        {constructor<createLaunchCount>(),
                         {Py_tp_methods, countMethods},
                         {Py_tp_getset, countProperties}});
  addClass<Launcher>(module, "recurc._native.Launcher",
                     {constructor<createLauncher>(), callOperator<&Launcher::operator()>()});
  addClass<DeviceBuffer>(module, "recurc._native.Buffer",
                         {constructor<createBuffer>(),
                          {Py_tp_methods, bufferMethods},
                          {Py_tp_getset, bufferProperties}});
  return module;
}

} // namespace
} // namespace recurc::python

PyMODINIT_FUNC PyInit__native() {
  return recurc::python::detail::translateExceptions(recurc::python::createModule);
}
