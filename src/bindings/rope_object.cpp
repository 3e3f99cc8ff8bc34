#include "bindings/rope_object.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "frequencies/config/description.hpp"
#include "frequencies/config/keywords.hpp"
#include "frequencies/rope.hpp"

namespace ropekit::python {
namespace {

namespace nb = nanobind;

Rope from_spec(std::string_view spec) {
  return {detail::Adopt{}, new ropekit_rope(frequencies::settings_from_spec(spec))};
}

// `source` is a path or JSON text, as bytes.
ropekit_config config_of(const nb::bytes& source, bool is_path, const std::string& overrides) {
  return {.struct_size = sizeof(ropekit_config),
          .path = is_path ? source.c_str() : nullptr,
          .text = is_path ? nullptr : source.c_str(),
          .text_size = is_path ? 0 : source.size(),
          .overrides = overrides.c_str()};
}

Rope from_config(const nb::bytes& source, bool is_path, const std::string& overrides,
                 const std::optional<std::string>& layer_type) {
  ropekit_config config = config_of(source, is_path, overrides);
  config.layer_type = layer_type ? layer_type->c_str() : nullptr;
  ropekit_rope* rope = nullptr;
  detail::throw_if_failed(ropekit_rope_from_config(&config, &rope));
  return {detail::Adopt{}, rope};
}

std::string describe_config(const nb::bytes& source, bool is_path, const std::string& overrides) {
  return describe(frequencies::read_model_rope(config_of(source, is_path, overrides)));
}

nb::bytes device_frequencies(const Rope& rope, int64_t seq_len) {
  ropekit_device_frequencies result;
  detail::throw_if_failed(ropekit_rope_device_frequencies(rope.handle(), seq_len, &result));
  return nb::bytes(&result, sizeof result);
}

}  // namespace

void bind_rope(nb::module_& module) {
  nb::class_<Rope>(module, "Rope")
      .def_static("from_spec", from_spec)
      .def_static("from_config", from_config, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_static("describe_config", describe_config)
      .def("spec", [](const Rope& rope) { return spec_of(rope.handle()->settings); })
      .def("axes", [](const Rope& rope) { return rope.handle()->axes; })
      .def("attention_factor", &Rope::attention_factor)
      .def("softmax_factor", &Rope::softmax_factor)
      .def("device_frequencies", device_frequencies)
      .def("max_length",
           [](const Rope& rope, int64_t seq_len) {
             return rope.handle()->max_length_for_call(seq_len);
           })
      .def("frequencies", &Rope::frequencies);
}

}  // namespace ropekit::python
