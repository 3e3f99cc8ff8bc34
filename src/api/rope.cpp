// The C functions that make and describe a rope.
#include "frequencies/rope.hpp"

#include <algorithm>

#include "api/boundary.hpp"

namespace ropekit::api {
namespace {

template <class T>
std::vector<T> copied(const T* values, size_t count, const char* name) {
  core::require((values == nullptr) == (count == 0), name,
                " and its count must be given together, but the count is ", count);
  core::require(count <= core::kMaxPairs, name, " must have at most ", core::kMaxPairs,
                " values, but has ", count);
  return std::vector<T>(values, values + count);
}

frequencies::Scaling owned(const ropekit_scaling& scaling) {
  return {.values = scaling,
          .short_factor = copied(scaling.short_factor, scaling.factor_count, "short_factor"),
          .long_factor = copied(scaling.long_factor, scaling.factor_count, "long_factor")};
}

frequencies::Settings owned(const ropekit_rope_settings& given) {
  frequencies::Settings settings{
      .head_dim = given.head_dim, .window = given.window, .theta = given.theta};
  if (given.scaling != nullptr) settings.scaling = owned(read_struct(given.scaling, "scaling"));
  settings.inv_freq = copied(given.inv_freq, given.inv_freq_count, "inv_freq");
  settings.attention_factor = given.attention_factor;
  settings.axes = copied(given.axes, given.axes_count, "axes");
  settings.axial_widths = copied(given.axial_widths, given.axial_widths_count, "axial_widths");
  return settings;
}

}  // namespace
}  // namespace ropekit::api

using ropekit::api::guarded;
using ropekit::api::pointee;
using ropekit::api::read_struct;
using ropekit::api::write_struct;

ropekit_status ropekit_rope_create(const ropekit_rope_settings* settings, ropekit_rope** rope) {
  return guarded([&] {
    ropekit_rope*& result = pointee(rope, "rope");
    result = new ropekit_rope(ropekit::api::owned(read_struct(settings, "settings")));
  });
}

void ropekit_rope_destroy(ropekit_rope* rope) { delete rope; }

ropekit_status ropekit_rope_describe(const ropekit_rope* rope,
                                     ropekit_rope_description* description) {
  return guarded([&] {
    const ropekit_rope& self = pointee(rope, "rope");
    write_struct(description, "description",
                 {.head_dim = self.geometry.head_dim,
                  .window = self.settings.window,
                  .axes = self.axes.empty() ? nullptr : self.axes.data(),
                  .axis_count = self.geometry.axis_count,
                  .needs_seq_len = self.short_context_length != 0 ? 1 : 0,
                  .attention_factor = self.short_context.amplitude,
                  .softmax_factor = softmax_factor(self.settings.scaling)});
  });
}

ropekit_status ropekit_rope_frequencies(const ropekit_rope* rope, int64_t seq_len,
                                        double* frequencies, size_t count) {
  return guarded([&] {
    const ropekit_rope& self = pointee(rope, "rope");
    const auto pairs = static_cast<size_t>(self.geometry.window.rotary_dim / 2);
    ropekit::core::require(count == pairs, "count must be the number of pairs, ", pairs,
                           ", but got ", count);
    std::optional<ropekit::core::Frequencies> scratch;
    const auto& chosen =
        seq_len == 0 ? self.short_context : self.frequencies_for_call(seq_len, scratch);
    if (pairs > 0)
      std::copy_n(chosen.inv_freq.begin(), pairs, &pointee(frequencies, "frequencies"));
  });
}
