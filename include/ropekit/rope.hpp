// One model's RoPE, in C++. This is part of ropekit/ropekit.hpp.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "ropekit/error.hpp"
#include "ropekit/ropekit.h"

namespace ropekit {
namespace detail {
struct Adopt {};
}  // namespace detail

// The optional fields of ropekit_config.
struct ConfigOptions {
  const char* layer_type = nullptr;
  const char* overrides = nullptr;
};

// It is immutable, so copies share one object, and any thread may use it. Structs that are passed
// to it need no struct_size:
//
//   ropekit::Rope rope({.head_dim = 128, .theta = 1e6});
class Rope {
 public:
  explicit Rope(ropekit_rope_settings settings) {
    settings.struct_size = sizeof settings;
    ropekit_scaling scaling{};
    if (settings.scaling != nullptr) {
      scaling = *settings.scaling;
      scaling.struct_size = sizeof scaling;
      settings.scaling = &scaling;
    }
    ropekit_rope* rope = nullptr;
    detail::throw_if_failed(ropekit_rope_create(&settings, &rope));
    own(rope);
  }

  Rope(detail::Adopt /*tag*/, ropekit_rope* rope) { own(rope); }

  // Each axis takes a run of widths[axis] channels, and the frequencies restart in every run.
  static Rope axial(const std::vector<int64_t>& widths, double theta = 10000,
                    ropekit_pairing pairing = ROPEKIT_INTERLEAVED, int32_t blocks = 1) {
    ropekit_rope_settings settings{};
    settings.window = {pairing, blocks, 0, 0};
    settings.theta = theta;
    settings.axial_widths = widths.data();
    settings.axial_widths_count = widths.size();
    return Rope(settings);
  }

  // Takes a config.json, or the folder that holds one.
  static Rope from_config(const std::filesystem::path& path, ConfigOptions options = {}) {
    return read(path.c_str(), {}, options);
  }

  static Rope from_config_text(std::string_view json, ConfigOptions options = {}) {
    return read(nullptr, json, options);
  }

  // For the C functions. It is valid as long as some copy of this Rope.
  [[nodiscard]] const ropekit_rope* handle() const { return rope_.get(); }

  [[nodiscard]] int64_t head_dim() const { return description_.head_dim; }
  [[nodiscard]] int64_t rotary_dim() const { return description_.window.rotary_dim; }
  [[nodiscard]] int64_t rotary_offset() const { return description_.window.rotary_offset; }
  [[nodiscard]] int32_t blocks() const { return description_.window.blocks; }
  [[nodiscard]] ropekit_pairing pairing() const {
    return static_cast<ropekit_pairing>(description_.window.pairing);
  }
  // The position axis of each pair; empty for a RoPE with no axes.
  [[nodiscard]] std::span<const int32_t> axes() const {
    return {description_.axes, description_.axes != nullptr ? pairs() : 0};
  }
  [[nodiscard]] bool needs_seq_len() const { return description_.needs_seq_len != 0; }
  [[nodiscard]] double attention_factor() const { return description_.attention_factor; }
  [[nodiscard]] double softmax_factor() const { return description_.softmax_factor; }

  // Radians per position, one per pair. The default is short context.
  [[nodiscard]] std::vector<double> frequencies(int64_t seq_len = 0) const {
    std::vector<double> result(pairs());
    detail::throw_if_failed(ropekit_rope_frequencies(handle(), seq_len, result.data(), pairs()));
    return result;
  }

 private:
  static Rope read(const char* path, std::string_view text, ConfigOptions options) {
    const ropekit_config config{
        sizeof config, path, text.data(), text.size(), options.layer_type, options.overrides,
    };
    ropekit_rope* rope = nullptr;
    detail::throw_if_failed(ropekit_rope_from_config(&config, &rope));
    return {detail::Adopt{}, rope};
  }

  void own(ropekit_rope* rope) {
    rope_.reset(rope, ropekit_rope_destroy);
    description_.struct_size = sizeof description_;
    detail::throw_if_failed(ropekit_rope_describe(rope, &description_));
  }

  [[nodiscard]] size_t pairs() const { return static_cast<size_t>(rotary_dim() / 2); }

  std::shared_ptr<const ropekit_rope> rope_;
  ropekit_rope_description description_{};
};

}  // namespace ropekit
