// A ropekit._call.Call, which is a named tuple, with its fields by name.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <span>

#include "bindings/names.hpp"
#include "core/error.hpp"

namespace ropekit::python {

inline std::span<PyObject* const> items_of(nanobind::handle tuple) {
  return {&PyTuple_GET_ITEM(tuple.ptr(), 0), static_cast<size_t>(PyTuple_GET_SIZE(tuple.ptr()))};
}

// A direct call never needs the tuple itself, so the values are borrowed, from a Call or from the
// caller's arguments, and a tuple is made only for Python code.
class Record {
 public:
  explicit Record(nanobind::handle call) : call_(nanobind::borrow(call)) {
    core::require_type(call.type().is(type()), "expected a Call");
    given_ = fill_from(call);
  }

  // Call(*leading)
  explicit Record(std::span<PyObject* const> leading) : given_(leading.size()) {
    core::require_type(given_ <= fill_from(defaults()), "too many fields for a Call");
    std::ranges::copy(leading, values_);
  }

  [[nodiscard]] nanobind::object tuple() const {
    if (call_.is_valid()) return call_;
    const Py_ssize_t count = PyTuple_GET_SIZE(defaults().ptr());
    nanobind::object call =
        checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type().ptr()), count));
    for (Py_ssize_t i = 0; i < count; ++i) PyTuple_SET_ITEM(call.ptr(), i, Py_NewRef(values_[i]));
    return call;
  }

  // The leading fields. All that follow have their defaults.
  [[nodiscard]] std::span<PyObject* const> given() const { return {values_, given_}; }

  template <Name kName>
  [[nodiscard]] nanobind::handle get() const {
    return values_[index_of<kName>()];
  }

  template <Name kName>
  [[nodiscard]] bool has() const {
    return !get<kName>().is_none();
  }

  // Only for a record that was not made from a Call.
  template <Name kName>
  void set(nanobind::handle value) {
    set(index_of<kName>(), value);
  }
  void set(nanobind::handle name, nanobind::handle value) { set(index_of(name), value); }

 private:
  static constexpr size_t kMaxFields = 48;

  static nanobind::handle type() { return imported<"ropekit._call", "Call">(); }
  static nanobind::handle defaults() { return imported<"ropekit._call", "DEFAULTS">(); }

  static size_t index_of(nanobind::handle name) {
    const nanobind::handle indices = imported<"ropekit._call", "INDEX">();
    return PyLong_AsSize_t(checked(PyObject_GetItem(indices.ptr(), name.ptr())).ptr());
  }

  template <Name kName>
  static size_t index_of() {
    static size_t index = kMaxFields;
    if (index == kMaxFields) index = index_of(interned<kName>());
    return index;
  }

  size_t fill_from(nanobind::handle tuple) {
    const std::span<PyObject* const> items = items_of(tuple);
    core::require(items.size() <= kMaxFields, "a Call has more fields than Record::kMaxFields");
    std::ranges::copy(items, values_);
    return items.size();
  }

  void set(size_t index, nanobind::handle value) {
    values_[index] = value.ptr();
    given_ = std::max(given_, index + 1);
  }

  nanobind::object call_;
  size_t given_;
  PyObject* values_[kMaxFields];
};

}  // namespace ropekit::python
