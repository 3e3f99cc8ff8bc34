// Python attributes and methods by names that are interned once, since a decode step reads dozens.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <string>

namespace ropekit::python {

// A string literal as a template argument.
template <size_t kSize>
struct Name {
  char text[kSize]{};
  constexpr Name(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
};

template <Name kName>
nanobind::handle interned() {
  static const nanobind::handle name = PyUnicode_InternFromString(kName.text);
  return name;
}

// Takes the new reference that a function of Python's C API returned, or throws its error.
inline nanobind::object checked(PyObject* result) {
  if (result == nullptr) throw nanobind::python_error();
  return nanobind::steal(result);
}

template <Name kName>
nanobind::object attribute(nanobind::handle object) {
  return checked(PyObject_GetAttr(object.ptr(), interned<kName>().ptr()));
}

template <Name kName>
nanobind::object call_method(nanobind::handle object) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), interned<kName>().ptr()));
}

// A module's attribute, looked up at its first use and kept for good. An import releases the GIL,
// so a static's own initialiser, which holds a lock, could deadlock.
template <Name kModule, Name kName>
nanobind::handle imported() {
  static PyObject* value = nullptr;
  if (value == nullptr) {
    // PyImport_Import would need `__builtins__` among the globals of the caller, a model's method.
    const nanobind::tuple names = nanobind::make_tuple(interned<kName>());
    const nanobind::object module =
        checked(PyImport_ImportModuleLevel(kModule.text, nullptr, nullptr, names.ptr(), 0));
    value = attribute<kName>(module).release().ptr();
  }
  return value;
}

inline std::string text_of(nanobind::handle value) { return nanobind::str(value).c_str(); }

}  // namespace ropekit::python
