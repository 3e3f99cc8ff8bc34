// Writing settings, and what a config says, as JSON.
#pragma once

#include <string>

#include "frequencies/config/reader.hpp"
#include "frequencies/settings.hpp"

namespace ropekit::frequencies {

// Format 2 adds a rotary_dim of 0, and attention_factor, which a reader of format 1 would drop
// without a word. Settings are written in the lowest format that holds them.
inline constexpr int kSpecFormat = 2;

// Takes completed settings. settings_from_spec gives them back, bit for bit.
std::string spec_of(const Settings& settings);

// The whole model, for `ropekit inspect`. Python's describe_config documents the keys.
std::string describe(const ModelRope& model);

}  // namespace ropekit::frequencies
