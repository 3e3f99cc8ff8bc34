// The extension ropekit._core.
#include <nanobind/nanobind.h>

#include "bindings/arrays.hpp"
#include "bindings/calls.hpp"
#include "bindings/compat.hpp"
#include "bindings/patch_steps.hpp"
#include "bindings/plan_cache.hpp"
#include "bindings/rope_object.hpp"
#include "bindings/routes.hpp"
#include "core/error.hpp"
#include "cpu/threads.hpp"
#include "ropekit/ropekit.hpp"

namespace nb = nanobind;

namespace {

// A bad position or slot is an IndexError, and a bad cu_seqlens a ValueError. This may be either.
PyObject* earlier_fault() {
  static PyObject* const type = PyErr_NewException(
      "ropekit._core.EarlierFault",
      nb::make_tuple(nb::handle(PyExc_IndexError), nb::handle(PyExc_ValueError)).ptr(), nullptr);
  return type;
}

PyObject* exception_for(ropekit_status status) {
  switch (status) {
    case ROPEKIT_INVALID_VALUE: return PyExc_ValueError;
    case ROPEKIT_INVALID_TYPE: return PyExc_TypeError;
    case ROPEKIT_OUT_OF_RANGE: return PyExc_IndexError;
    case ROPEKIT_FILE_ERROR: return PyExc_OSError;
    case ROPEKIT_OUT_OF_MEMORY: return PyExc_MemoryError;
    case ROPEKIT_EARLIER_FAULT: return earlier_fault();
    default: return PyExc_RuntimeError;
  }
}

// PyErr_Format replaces bytes that are not UTF-8, which a message may quote from a user's file.
void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ropekit::Error& error) {
    PyErr_Format(exception_for(error.status()), "%s", error.what());
  }
}

nb::dict info() {
  const ropekit_info facts = ropekit::info();
  nb::dict result;
  result["version"] = facts.version;
  result["cpu_isa"] = facts.cpu_isa;
  result["cpu_isas"] = nb::str(facts.cpu_isas).attr("split")();
  result["cuda_architectures"] = nb::str(facts.cuda_architectures).attr("split")();
  result["cuda_devices"] = facts.cuda_devices;
  result["cutlass"] =
      *facts.cutlass_version != '\0' ? nb::object(nb::str(facts.cutlass_version)) : nb::none();
  result["num_threads"] = facts.num_threads;
  return result;
}

void set_num_threads(nb::handle value) {
  const int64_t count = ropekit::python::integer_of(value, "n");
  ropekit::core::require(count > 0 && count <= ropekit::cpu::kMaxTasks, "n must lie in [1, ",
                         ropekit::cpu::kMaxTasks, "], but got ", count);
  ropekit::set_num_threads(static_cast<int32_t>(count));
}

}  // namespace

NB_MODULE(_core, module) {
  // Ropes that a program keeps until it exits are no leak worth a warning.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("version") = ROPEKIT_VERSION;
  module.attr("EarlierFault") = nb::handle(earlier_fault());
  module.def("info", info);
  module.def("set_num_threads", set_num_threads, nb::arg().none());
  module.def("check", ropekit::check);
  module.def("synchronize", ropekit::synchronize, nb::call_guard<nb::gil_scoped_release>());
  module.def("preload", ropekit::preload, nb::call_guard<nb::gil_scoped_release>());
  ropekit::python::bind_rope(module);
  ropekit::python::bind_routes(module);
  ropekit::python::bind_calls(module);
  ropekit::python::bind_compat(module);
  ropekit::python::bind_plan_cache(module);
  ropekit::python::bind_patch_steps(module);
}
