// What a config.json leaves unsaid about each model_type. scripts/derive_model_types.py writes the
// table, and explains its fields.
#pragma once

#include <string_view>

#include "frequencies/config/json.hpp"

namespace ropekit::frequencies {

// The type's row, which has no value for a type that the table lacks.
Field model_type_row(std::string_view model_type);

bool is_model_type_without_rope(std::string_view model_type);

}  // namespace ropekit::frequencies
