// A ropekit._call.Call, which is a named tuple, with its fields by name.
#pragma once

#include <nanobind/nanobind.h>

#include <span>

#include "bindings/names.hpp"
#include "core/error.hpp"

namespace ropekit::python {

class Record {
 public:
  explicit Record(nanobind::handle call) : call_(nanobind::borrow(call)) {
    core::require_type(call.type().is(type()), "expected a Call");
  }

  // Call(*leading), in a fraction of its time.
  explicit Record(std::span<PyObject* const> leading) {
    PyObject* defaults = imported<"ropekit._call", "DEFAULTS">().ptr();
    const Py_ssize_t count = PyTuple_GET_SIZE(defaults);
    core::require_type(std::ssize(leading) <= count, "too many fields for a Call");
    call_ = checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type().ptr()), count));
    for (Py_ssize_t i = 0; i < count; ++i) {
      PyObject* value = i < std::ssize(leading) ? leading[i] : PyTuple_GET_ITEM(defaults, i);
      PyTuple_SET_ITEM(call_.ptr(), i, Py_NewRef(value));
    }
  }

  [[nodiscard]] nanobind::handle tuple() const { return call_; }

  template <Name kName>
  [[nodiscard]] nanobind::handle get() const {
    static Py_ssize_t index = -1;
    if (index < 0) index = index_of(interned<kName>());
    return PyTuple_GET_ITEM(call_.ptr(), index);
  }

  template <Name kName>
  [[nodiscard]] bool has() const {
    return !get<kName>().is_none();
  }

  // Only for a new record, which no Python code has seen.
  void set(nanobind::handle name, nanobind::handle value) {
    const Py_ssize_t index = index_of(name);
    const nanobind::object old = nanobind::steal(PyTuple_GET_ITEM(call_.ptr(), index));
    PyTuple_SET_ITEM(call_.ptr(), index, value.inc_ref().ptr());
  }

 private:
  static nanobind::handle type() { return imported<"ropekit._call", "Call">(); }

  static Py_ssize_t index_of(nanobind::handle name) {
    const nanobind::handle indices = imported<"ropekit._call", "INDEX">();
    return PyLong_AsSsize_t(checked(PyObject_GetItem(indices.ptr(), name.ptr())).ptr());
  }

  nanobind::object call_;
};

}  // namespace ropekit::python
