// Writing settings, and what a config says, as JSON.
#pragma once

#include <string>

#include "frequencies/config/reader.hpp"
#include "frequencies/settings.hpp"

namespace ropekit::frequencies {

inline constexpr int kSpecFormat = 1;

// Takes completed settings. settings_from_spec gives them back, bit for bit.
std::string spec_of(const Settings& settings);

// The whole model, for `ropekit inspect`. Python's describe_config documents the keys.
std::string describe(const ModelRope& model);

}  // namespace ropekit::frequencies
