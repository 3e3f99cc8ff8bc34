// Any bytes give a rope or a refusal, and a rope survives its stored form. The input is a config,
// then optionally a zero byte and overrides, then another and a layer type.
#include <cstdlib>
#include <string>

#include "api/boundary.hpp"
#include "frequencies/config/description.hpp"
#include "frequencies/config/keywords.hpp"
#include "frequencies/rope.hpp"

namespace {

namespace frequencies = ropekit::frequencies;

void expect(bool holds) {
  if (!holds) std::abort();
}

bool accepted(ropekit_status status) {
  expect(status == ROPEKIT_OK || status == ROPEKIT_INVALID_VALUE || status == ROPEKIT_INVALID_TYPE);
  // A message goes to terminals and to Python, so it holds none of the input's raw bytes.
  for (const char byte : std::string_view(ropekit_last_error())) expect(byte >= ' ' && byte <= '~');
  return status == ROPEKIT_OK;
}

const char* after_zero(const std::string& input, const char* part) {
  if (part == nullptr) return nullptr;
  const char* end = part + std::string_view(part).size();
  return end == input.data() + input.size() ? nullptr : end + 1;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string input(data, size);
  ropekit_config config{.struct_size = sizeof config, .text = data};
  config.text_size = std::string_view(input.c_str()).size();
  config.overrides = after_zero(input, input.c_str());
  config.layer_type = after_zero(input, config.overrides);

  ropekit_rope* rope = nullptr;
  if (!accepted(ropekit_rope_from_config(&config, &rope))) return 0;
  const std::string spec = spec_of(rope->settings);
  const ropekit_rope copy(frequencies::settings_from_spec(spec));
  expect(spec_of(copy.settings) == spec);
  expect(copy.short_context.inv_freq == rope->short_context.inv_freq);
  expect(copy.short_context.amplitude == rope->short_context.amplitude);
  std::optional<ropekit::core::Spectrum> scratch;
  accepted(ropekit::api::guarded([&] { rope->spectrum_for_call(INT64_MAX, scratch); }));
  accepted(ropekit::api::guarded([&] { describe(frequencies::read_model_rope(config)); }));
  ropekit_rope_destroy(rope);
  return 0;
}
