// The C++ API, as Python sees it. Tensors come as addresses, so nothing here knows of PyTorch.
#include "Fingerprinter.h"

#include <recurc/recurc.hpp>

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

namespace nb = nanobind;
using namespace recurc;

namespace {

using Place = std::tuple<recurc_backend, int32_t>;
using View = std::tuple<std::string, uintptr_t, std::string, std::vector<int64_t>,
                        std::vector<int64_t>, Place>;

void *pointer(uintptr_t address) { return reinterpret_cast<void *>(address); }
recurc_device deviceAt(Place place) { return {std::get<0>(place), std::get<1>(place)}; }

Tensors tensorsOf(const std::vector<View> &views) {
  Tensors tensors;
  for (const auto &[name, address, dtype, shape, strides, place] : views)
    tensors.push_back({name, pointer(address), dtypeNamed(dtype), shape, strides, deviceAt(place)});
  return tensors;
}

void translate(const std::exception_ptr &thrown, void *) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Failure &failure) {
    bool isInvalid =
        failure.status == RECURC_INVALID_SPEC || failure.status == RECURC_INVALID_ARGUMENT;
    PyErr_Format(isInvalid                                ? PyExc_ValueError
                 : failure.status == RECURC_UNSUPPORTED   ? PyExc_NotImplementedError
                 : failure.status == RECURC_IO_ERROR      ? PyExc_OSError
                 : failure.status == RECURC_OUT_OF_MEMORY ? PyExc_MemoryError
                                                          : PyExc_RuntimeError,
                 "%s", failure.what());
  }
}

} // namespace

NB_MODULE(_native, module) {
  // PyTorch keeps its custom ops, and so their specs, until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  const auto itself = nb::rv_policy::reference;
  module.def("version", recurc_version).def("devices", devicesJson, unlocked);

  nb::class_<python::Fingerprinter>(module, "Fingerprinter")
      .def(nb::init<const nb::capsule &, nb::handle, nb::handle>())
      .def("__call__", &python::Fingerprinter::operator());

  nb::class_<Config>(module, "Config")
      .def(nb::init<>())
      .def("set_number", &Config::setNumber, itself)
      .def("set_bool", &Config::setBool, itself)
      .def("present", &Config::present, itself)
      .def("form", &Config::form, itself)
      .def("chunk", &Config::chunk, itself)
      .def("segments", &Config::segments, itself)
      .def("pad_slot", &Config::padSlot, itself)
      .def("checkpoint_every", &Config::checkpointEvery, itself)
      .def("tf32", &Config::tf32, itself)
      .def("narrow", &Config::narrow, itself)
      .def("backward", &Config::backward, itself)
      .def("target", &Config::target, itself);

  nb::class_<BoundLaunch>(module, "BoundLaunch")
      .def_prop_ro("workspace_bytes", &BoundLaunch::workspaceBytes)
      .def(
          "__call__",
          [](const BoundLaunch &launch, const std::vector<uintptr_t> &addresses,
             uintptr_t workspace, uintptr_t stream) {
            std::vector<void *> data(addresses.size());
            std::ranges::transform(addresses, data.begin(), pointer);
            launch(data, pointer(stream), pointer(workspace), launch.workspaceBytes());
          },
          unlocked);

  nb::class_<PreparedKernel>(module, "Kernel")
      .def("plan", &PreparedKernel::planJson)
      .def("bind", [](const PreparedKernel &kernel, const std::vector<View> &views) {
        return kernel.bind(tensorsOf(views));
      });

  nb::class_<Spec>(module, "Spec")
      .def_static("load", &Spec::load, unlocked)
      .def_static(
          "parse",
          [](const std::string &name, const std::string &text) { return Spec::parse(name, text); },
          unlocked)
      .def("interface", &Spec::interfaceJson)
      .def("summary", &Spec::summaryJson, unlocked)
      .def("outputs",
           [](const Spec &spec, const std::vector<View> &views, const Config &config) {
             return spec.outputsJson(tensorsOf(views), config);
           })
      .def(
          "prepare",
          [](const Spec &spec, const std::vector<View> &views, const Config &config) {
            return spec.prepare(tensorsOf(views), config);
          },
          unlocked)
      .def(
          "emit",
          [](const Spec &spec, recurc_level level, const std::vector<View> &views,
             const Config &config) {
            auto [output, plan] = spec.emit(level, config, tensorsOf(views));
            return std::tuple(level == RECURC_LEVEL_CODE ? "" : output, plan);
          },
          unlocked);

  nb::class_<DeviceBuffer>(module, "Buffer")
      .def("__init__", [](DeviceBuffer *buffer, Place place,
                          size_t bytes) { new (buffer) DeviceBuffer(deviceAt(place), bytes); })
      .def_prop_ro(
          "address",
          [](const DeviceBuffer &buffer) { return reinterpret_cast<uintptr_t>(buffer.data()); })
      .def(
          "upload",
          [](const DeviceBuffer &buffer, uintptr_t from) { buffer.upload(pointer(from)); },
          unlocked)
      .def(
          "download",
          [](const DeviceBuffer &buffer, uintptr_t to) { buffer.download(pointer(to)); }, unlocked);
}
