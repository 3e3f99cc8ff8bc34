// How multimodal language models share their pairs among the axes (time, height, width).
#pragma once

#include <string_view>

#include "frequencies/config/json.hpp"
#include "frequencies/settings.hpp"

namespace ropekit::frequencies {

// Sets the axes of completed settings. `sections` is mrope_section.
void assign_axes(std::string_view scheme, const Field& sections, Settings& settings);

// Replaces theta and the scaling by the frequencies that they give, so that those can be edited.
void spell_out_frequencies(Settings& settings);

}  // namespace ropekit::frequencies
