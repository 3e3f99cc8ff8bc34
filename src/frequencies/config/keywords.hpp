// Settings as a JSON object, spelled like the keywords of Python's Rope. Overrides, the Python
// constructor and the stored form of a rope all use this spelling.
#pragma once

#include <string>
#include <string_view>

#include "frequencies/config/json.hpp"
#include "frequencies/settings.hpp"

namespace ropekit::frequencies {

// The largest whole number that every JSON reader holds exactly.
inline constexpr int64_t kMaxLength = int64_t{1} << 53;

// Reads the keys that `type` uses from a dict in transformers' spelling, and leaves the others.
Scaling read_scaling(const Field& dict, int32_t type);
bool is_scaling_key(std::string_view key);
bool uses_key(const Scaling& scaling, std::string_view key);

// Whether a key of such a dict has the value that changes nothing, or its usual default.
bool holds_neutral_value(std::string_view key, const Field& value);

// Refuses a theta or a rotary fraction in the caller's dict that the other keywords contradict.
void check_scaling_agrees(const Field& dict, const Field& keywords, const Settings& settings);

// The channels that a fraction such as partial_rotary_factor rotates, rounded as transformers does.
int64_t rotated_channels(const Field& fraction, int64_t head_dim);

// Refuses any key that is no keyword.
void check_keywords(const Field& keywords);

// Replaces the settings that `keywords` names, except the scaling.
void apply_keywords(const Field& keywords, Settings& settings);

// The stored form: keywords and a format version. Every later release must read it.
Settings settings_from_spec(std::string_view spec);

}  // namespace ropekit::frequencies
