#include "bindings/routes.hpp"

#include "bindings/arrays.hpp"
#include "bindings/names.hpp"
#include "bindings/torch.hpp"

namespace nb = nanobind;

namespace ropekit::python {
namespace {

enum Route : int { kDirect, kAutograd, kOps };

// For messages. A Call has names for its fields, and a plain tuple has none.
const char* name_of(const nb::tuple& arguments, size_t index) {
  if (PyTuple_CheckExact(arguments.ptr())) return "an argument";
  const nb::handle names = imported<"ropekit._call", "FIELDS">();
  return PyUnicode_AsUTF8(PyTuple_GET_ITEM(names.ptr(), index));
}

int route_of(const nb::tuple& arguments) {
  bool has_tensor = false;
  bool has_other_array = false;
  bool records_gradients = false;
  bool needs_gradient = false;
  for (size_t index = 0, count = arguments.size(); index < count; ++index) {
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
    if (!torch::value_is_in_memory(value, name_of(arguments, index))) return kOps;
    needs_gradient = needs_gradient || (records_gradients && torch::requires_grad(value));
  }
  if (!needs_gradient) return kDirect;
  // Autograd can save only tensors, and the ops' route converts the other arrays.
  return has_other_array ? kOps : kAutograd;
}

}  // namespace

void bind_routes(nb::module_& module) {
  module.attr("DIRECT") = static_cast<int>(kDirect);
  module.attr("AUTOGRAD") = static_cast<int>(kAutograd);
  module.attr("OPS") = static_cast<int>(kOps);
  module.def("route_of", route_of);
}

}  // namespace ropekit::python
