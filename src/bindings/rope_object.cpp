#include "bindings/rope_object.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "api/boundary.hpp"
#include "frequencies/config/description.hpp"
#include "frequencies/config/keywords.hpp"
#include "frequencies/rope.hpp"

namespace ropekit::python {
namespace {

namespace nb = nanobind;

Rope from_spec(std::string_view spec) {
  ropekit_rope* rope = nullptr;
  detail::throw_if_failed(
      api::guarded([&] { rope = new ropekit_rope(frequencies::settings_from_spec(spec)); }));
  return Rope::adopt(rope);
}

}  // namespace

void bind_rope(nb::module_& module) {
  nb::class_<Rope>(module, "Rope")
      .def_static("from_spec", from_spec)
      .def("spec", [](const Rope& rope) { return spec_of(rope.handle()->settings); })
      .def("axes", [](const Rope& rope) { return rope.handle()->axes; })
      .def("needs_seq_len", &Rope::needs_seq_len)
      .def("attention_factor", &Rope::attention_factor)
      .def("softmax_factor", &Rope::softmax_factor)
      .def("frequencies", &Rope::frequencies);
}

}  // namespace ropekit::python
