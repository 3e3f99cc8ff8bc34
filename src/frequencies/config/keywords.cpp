#include "frequencies/config/keywords.hpp"

#include <algorithm>
#include <type_traits>

#include "core/error.hpp"
#include "core/rotation.hpp"
#include "frequencies/config/description.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

template <class T>
std::vector<T> read_list(const Field& list) {
  std::vector<T> values;
  for (const Field& item : list.items(kMaxHeadDim)) {
    if constexpr (std::is_integral_v<T>) {
      values.push_back(static_cast<T>(item.integer(INT32_MIN, INT32_MAX)));
    } else {
      values.push_back(item.number());
    }
  }
  if (list && values.empty()) list.refuse("not be empty");
  return values;
}

void read_value(const Field& field, std::string_view key, double& value) {
  // transformers takes a zero in these keys for "not given". In the others it would be a value.
  const bool may_be_zero = key.starts_with("mscale") || key.starts_with("beta_") || key == "alpha";
  value = may_be_zero ? field.number() : field.positive();
}
void read_value(const Field& field, std::string_view /*key*/, int64_t& length) {
  length = field.integer(1, kMaxLength);
}
void read_value(const Field& field, std::string_view /*key*/, int32_t& no_truncate) {
  no_truncate = field.boolean() ? 0 : 1;
}
void read_value(const Field& field, std::string_view /*key*/, std::vector<double>& list) {
  list = read_list<double>(field);
}

// A caller's dict is held to more than a config file is: a key that would do nothing is a mistake.
Scaling read_callers_scaling(const Field& dict) {
  if (dict.keys().empty()) return {};
  const Field type = dict["rope_type"] | dict["type"];
  Scaling scaling = read_scaling(dict, type.choice(kScalingNames));
  std::vector<std::string> known{"rope_type", "type", "rope_theta", "partial_rotary_factor"};
  for_each_key(scaling, [&](const char* key, const auto& /*field*/, bool used) {
    if (used) known.emplace_back(key);
  });
  for (const std::string& key : dict.keys()) {
    require(!dict[key] || std::find(known.begin(), known.end(), key) != known.end(),
            dict[key].path(), " has no meaning for rope_type ", type.shown(),
            key.starts_with("mrope") ? "; give axes instead" : "");
  }
  return scaling;
}

// transformers keeps theta and the rotary fraction in the scaling's dict too.
void apply_scaling(const Field& keywords, Settings& settings) {
  const Field dict = keywords["scaling"];
  settings.scaling = read_callers_scaling(dict);
  if (const Field theta = dict["rope_theta"]) {
    if (keywords["theta"] && theta.positive() != settings.theta) {
      theta.refuse("agree with theta, " + keywords["theta"].shown());
    }
    settings.theta = theta.positive();
  }
  const Field fraction = dict["partial_rotary_factor"];
  if (fraction && !settings.scaling.is(ROPEKIT_SCALING_PROPORTIONAL)) {
    const int64_t width = rotated_channels(fraction, settings.head_dim);
    if (keywords["rotary_dim"] && width != settings.window.rotary_dim) {
      fraction.refuse("agree with rotary_dim, " + keywords["rotary_dim"].shown());
    }
    settings.window.rotary_dim = width;
  }
}

}  // namespace

Scaling read_scaling(const Field& dict, int32_t type) {
  Scaling scaling{.values = {.rope_type = type}};
  for_each_key(scaling, [&](const char* key, auto& value, bool used) {
    if (used && dict[key]) read_value(dict[key], key, value);
  });
  return scaling;
}

bool is_scaling_key(std::string_view key) {
  bool found = false;
  const Scaling any;
  for_each_key(any, [&](const char* name, const auto&... /*rest*/) { found |= key == name; });
  return found;
}

int64_t rotated_channels(const Field& fraction, int64_t head_dim) {
  if (fraction.positive() > 1) fraction.refuse("be at most 1");
  const auto width = static_cast<int64_t>(static_cast<double>(head_dim) * fraction.number());
  if (width == 0 || width % 2 != 0) {
    fraction.refuse("rotate a positive, even number of the head's " + std::to_string(head_dim) +
                    " channels");
  }
  return width;
}

void check_keywords(const Field& keywords) {
  constexpr std::array<std::string_view, 9> kKeywords{"head_dim",   "theta",         "scaling",
                                                      "inv_freq",   "axes",          "pairing",
                                                      "rotary_dim", "rotary_offset", "blocks"};
  for (const std::string& key : keywords.keys()) {
    core::require_type(std::find(kKeywords.begin(), kKeywords.end(), key) != kKeywords.end(),
                       "an override must be one of ", listed(kKeywords), ", but got ",
                       in_quotes(key));
  }
}

void apply_keywords(const Field& keywords, Settings& settings) {
  // Null resets an optional setting, and is a mistake in any other.
  const auto given = [&](const char* key) { return keywords[key].is_present(); };
  const auto whole = [&](const char* key, int64_t least) {
    return keywords[key].integer(least, kMaxHeadDim);
  };
  ropekit_window& window = settings.window;
  if (given("head_dim")) settings.head_dim = whole("head_dim", 1);
  if (given("pairing")) window.pairing = keywords["pairing"].choice(kPairingNames);
  if (given("rotary_dim")) window.rotary_dim = keywords["rotary_dim"] ? whole("rotary_dim", 1) : 0;
  if (given("rotary_offset")) window.rotary_offset = whole("rotary_offset", -kMaxHeadDim);
  if (given("blocks")) window.blocks = static_cast<int32_t>(whole("blocks", 1));
  if (given("axes")) settings.axes = read_list<int32_t>(keywords["axes"]);
  if (given("inv_freq")) settings.inv_freq = read_list<double>(keywords["inv_freq"]);
  if (keywords["inv_freq"]) {
    settings.theta = 0;
    settings.scaling = {};
  }
  if (given("theta")) settings.theta = keywords["theta"].positive();
  if (given("scaling")) apply_scaling(keywords, settings);
}

Settings settings_from_spec(std::string_view spec) {
  const Field keywords = Field::parse(spec, "a Rope's settings");
  require(keywords["format"].integer(1, kMaxLength) == kSpecFormat,
          "this Rope was stored by a later ropekit, in format ", keywords["format"].shown(),
          "; ropekit " ROPEKIT_VERSION " reads format ", kSpecFormat);
  if (keywords["widths"].is_null()) keywords["widths"].refuse("be a list", ROPEKIT_INVALID_TYPE);
  Settings settings{.axial_widths = read_list<int64_t>(keywords["widths"])};
  apply_keywords(keywords, settings);
  return settings;
}

}  // namespace ropekit::frequencies
