#include "bindings/routes.hpp"

#include "bindings/arrays.hpp"
#include "bindings/calls.hpp"
#include "bindings/names.hpp"
#include "bindings/record.hpp"
#include "bindings/torch.hpp"

namespace nb = nanobind;

namespace ropekit::python {
namespace {

enum Route : int { kDirect, kAutograd, kOps };

// For messages. A Call has names for its fields, and a plain tuple has none.
const char* name_of(nb::handle arguments, Py_ssize_t index) {
  if (PyTuple_CheckExact(arguments.ptr())) return "an argument";
  const nb::handle names = imported<"ropekit._call", "FIELDS">();
  return PyUnicode_AsUTF8(PyTuple_GET_ITEM(names.ptr(), index));
}

Route route_of(nb::handle arguments, CheckedViews& views) {
  bool has_tensor = false;
  bool has_other_array = false;
  bool records_gradients = false;
  bool needs_gradient = false;
  for (Py_ssize_t index = 0, count = PyTuple_GET_SIZE(arguments.ptr()); index < count; ++index) {
    const nb::handle value = PyTuple_GET_ITEM(arguments.ptr(), index);
    if (value.is_none()) continue;
    const Kind kind = kind_of(value);
    if (kind == Kind::torch_subclass) return kOps;
    if (kind != Kind::torch) {
      has_other_array |= kind != Kind::not_an_array;
      continue;
    }
    if (!has_tensor) {
      if (torch::intercepts_calls()) return kOps;
      has_tensor = true;
      records_gradients = torch::is_grad_enabled();
    }
    const char* name = name_of(arguments, index);
    ropekit_tensor& view = views.add(value);
    if (!try_view(value, name, view) || !torch::value_is_in_memory(value, view, name)) return kOps;
    needs_gradient = needs_gradient || (records_gradients && torch::requires_grad(value));
  }
  if (!needs_gradient) return kDirect;
  // Autograd can save only tensors, and the ops' route converts the other arrays.
  return has_other_array ? kOps : kAutograd;
}

nb::object dispatch(const Record& record) {
  CheckedViews views;
  switch (route_of(record.tuple(), views)) {
    case kDirect: return rotate(record, views);
    case kAutograd: return imported<"ropekit._torch.autograd", "rotate">()(record.tuple());
    default: return imported<"ropekit._torch.routes", "rotate_by_ops">()(record.tuple());
  }
}

bool is_array(nb::handle value) { return kind_of(value) != Kind::not_an_array; }

// A Norm's or a Store's attributes have the names of the record's fields.
void copy_attributes(Record& record, nb::handle stage) {
  const auto attributes = nb::borrow<nb::dict>(attribute<"__dict__">(stage));
  for (const auto [name, value] : attributes) record.set(name, value);
}

// Adds `out`, `norm` and `store` in their usual forms. For any other form, and for every mistake,
// it returns false and ropekit._routes.complete has the last word.
bool complete_quickly(Record& record, nb::handle out, nb::handle norm, nb::handle store) {
  if (!store.is_none()) {
    if (!store.type().is(imported<"ropekit._stages", "Store">())) return false;
    copy_attributes(record, store);
    if (!record.has<"k_cache">()) return false;
  } else if (!record.has<"layout">() && !record.has<"positions">() && !record.has<"cu_seqlens">()) {
    return false;
  }
  if (!norm.is_none()) {
    if (!norm.type().is(imported<"ropekit._stages", "Norm">())) return false;
    copy_attributes(record, norm);
    if (!is_array(record.get<"q_weight">()) ||
        (record.has<"k_weight">() && !is_array(record.get<"k_weight">())) ||
        (record.has<"over">() &&
         record.get<"over">().equal(imported<"ropekit._stages", "BY_SHAPE">()))) {
      return false;
    }
  }
  if (out.is_none()) return true;
  if (!record.get<"inplace">().is(Py_False)) return false;
  if (!record.has<"k">()) {
    record.set(interned<"q_out">(), out);
    return is_array(out);
  }
  if (!PyTuple_CheckExact(out.ptr()) || PyTuple_GET_SIZE(out.ptr()) != 2) return false;
  record.set(interned<"q_out">(), PyTuple_GET_ITEM(out.ptr(), 0));
  record.set(interned<"k_out">(), PyTuple_GET_ITEM(out.ptr(), 1));
  return record.has<"q_out">() && record.has<"k_out">();
}

// `apply` and a Rope's call. It takes out, norm, store, and the leading fields of a Call.
nb::object call(std::span<PyObject* const> arguments) {
  core::require_type(arguments.size() > 3, "expected out, norm, store and q");
  const nb::handle out = arguments[0];
  const nb::handle norm = arguments[1];
  const nb::handle store = arguments[2];
  Record record(arguments.subspan(3));
  if (!complete_quickly(record, out, norm, store)) {
    record = Record(imported<"ropekit._routes", "complete">()(record.tuple(), out, norm, store));
  }
  const nb::object results = dispatch(record);
  return record.has<"k">() ? results : nb::object(results[0]);
}

// In CPython's own calling convention, since nanobind is slow with this many arguments.
PyObject* fast_call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return call({arguments, static_cast<size_t>(count)}).release().ptr();
  } catch (...) {
    // A bound function that throws it again gets nanobind's translation to a Python error.
    const std::exception_ptr thrown = std::current_exception();
    return PyObject_CallNoArgs(nb::cpp_function([&] { std::rethrow_exception(thrown); }).ptr());
  }
}

}  // namespace

void bind_routes(nb::module_& module) {
  module.attr("DIRECT") = static_cast<int>(kDirect);
  module.attr("OPS") = static_cast<int>(kOps);
  module.def("route_of", [](const nb::tuple& values) -> int {
    CheckedViews views;
    return route_of(values, views);
  });
  module.def("dispatch", [](nb::handle fields) { return dispatch(Record(fields)); });
  static PyMethodDef definition{
      "call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(fast_call)), METH_FASTCALL,
      nullptr};
  module.attr("call") = checked(PyCFunction_New(&definition, nullptr));
}

}  // namespace ropekit::python
