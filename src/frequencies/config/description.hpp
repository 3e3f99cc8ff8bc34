// Writing settings as JSON.
#pragma once

#include <string>

#include "frequencies/settings.hpp"

namespace ropekit::frequencies {

inline constexpr int kSpecFormat = 1;

// Takes completed settings. settings_from_spec gives them back, bit for bit.
std::string spec_of(const Settings& settings);

}  // namespace ropekit::frequencies
