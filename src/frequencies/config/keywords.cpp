#include "frequencies/config/keywords.hpp"

#include <algorithm>
#include <type_traits>

#include "core/error.hpp"
#include "core/frequencies.hpp"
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

int64_t read_rotary_dim(const Field& field) {
  if (!field) return 0;
  const int64_t width = field.integer(0, kMaxHeadDim);
  return width == 0 ? int64_t{ROPEKIT_NO_ROTATION} : width;
}

// With no model behind it, a key that would do nothing is a mistake.
Scaling read_callers_scaling(const Field& dict) {
  if (dict.keys().empty()) return {};
  const Field type = dict["rope_type"] | dict["type"];
  Scaling scaling = read_scaling(dict, type.choice(kScalingNames));
  for (const std::string& key : dict.keys()) {
    const Field value = dict[key];
    if (key == "type" && value && !value.equals(type) && value.text() != "default") {
      value.refuse("agree with rope_type, " + type.shown());
    }
    require(!value || uses_key(scaling, key) || holds_neutral_value(key, value) ||
                key == "rope_type" || key == "type" || key == "rope_theta" ||
                key == "partial_rotary_factor",
            value.path(), " has no meaning for rope_type ", type.shown(),
            key.starts_with("mrope") ? "; give axes instead" : "");
  }
  return scaling;
}

// transformers keeps theta and the rotary fraction in the scaling's dict too.
void apply_scaling(const Field& keywords, Settings& settings) {
  const Field dict = keywords["scaling"];
  settings.scaling = read_callers_scaling(dict);
  check_scaling_agrees(dict, keywords, settings);
  if (dict["rope_theta"]) settings.theta = dict["rope_theta"].positive();
  const Field fraction = dict["partial_rotary_factor"];
  if (fraction && !settings.scaling.is(ROPEKIT_SCALING_PROPORTIONAL)) {
    settings.window.rotary_dim = rotated_channels(fraction, settings.head_dim);
  }
}

}  // namespace

Scaling read_scaling(const Field& dict, int32_t type) {
  Scaling scaling{.values = {.rope_type = type}};
  for_each_key(scaling, [&](const char* key, auto& value, bool used) {
    if (used && dict[key]) read_value(dict[key], key, value);
  });
  require(
      scaling.values.attention_factor == 0 || scaling.attn_factor == 0 || scaling.attn_factor == 1,
      dict["attn_factor"].path(), " multiplies YaRN's amplitude, and attention_factor ",
      "replaces it: give only one of them");
  return scaling;
}

bool is_scaling_key(std::string_view key) {
  bool found = false;
  const Scaling any;
  for_each_key(any, [&](const char* name, const auto&... /*rest*/) { found |= key == name; });
  return found;
}

bool uses_key(const Scaling& scaling, std::string_view key) {
  bool found = false;
  for_each_key(scaling, [&](const char* name, const auto& /*field*/, bool used) {
    found |= used && key == name;
  });
  return found;
}

bool holds_neutral_value(std::string_view key, const Field& value) {
  if (value.is_boolean()) {
    return value.boolean() ? key == "truncate" || key == "apply_yarn_scaling" : key == "dynamic";
  }
  if (!value.is_number()) return false;
  if (key == "beta_fast") return value.number() == 32;
  if (key == "high_freq_factor") return value.number() == 4;
  if (value.number() == 0) return key == "mscale" || key == "mscale_all_dim" || key == "alpha";
  return value.number() == 1 &&
         (is_scaling_key(key) || key == "extrapolation_factor" || key == "ext_factor");
}

void check_scaling_agrees(const Field& dict, const Field& keywords, const Settings& settings) {
  const Field theta = dict["rope_theta"];
  if (theta && keywords["theta"] && theta.positive() != settings.theta) {
    theta.refuse("agree with theta, " + keywords["theta"].shown());
  }
  const Field fraction = dict["partial_rotary_factor"];
  if (fraction && keywords["rotary_dim"] && !settings.scaling.is(ROPEKIT_SCALING_PROPORTIONAL) &&
      rotated_channels(fraction, settings.head_dim) != settings.window.rotary_dim) {
    fraction.refuse("agree with rotary_dim, " + keywords["rotary_dim"].shown());
  }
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
  constexpr auto kKeywords = std::to_array<std::string_view>(
      {"head_dim", "theta", "scaling", "inv_freq", "attention_factor", "axes", "pairing",
       "rotary_dim", "rotary_offset", "blocks"});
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
  if (given("rotary_dim")) window.rotary_dim = read_rotary_dim(keywords["rotary_dim"]);
  if (given("rotary_offset")) window.rotary_offset = whole("rotary_offset", -kMaxHeadDim);
  if (given("blocks")) window.blocks = static_cast<int32_t>(whole("blocks", 1));
  if (given("axes")) settings.axes = read_list<int32_t>(keywords["axes"]);
  if (given("inv_freq")) settings.inv_freq = read_list<double>(keywords["inv_freq"]);
  if (given("attention_factor")) {
    settings.attention_factor = keywords["attention_factor"].positive();
  }
  if (given("theta")) settings.theta = keywords["theta"].positive();
}

Settings settings_from_spec(std::string_view spec) {
  const Field keywords = Field::parse(spec, "a Rope's settings");
  require(keywords["format"].integer(1, kMaxLength) <= kSpecFormat,
          "this Rope was stored by a later ropekit, in format ", keywords["format"].shown(),
          "; ropekit " ROPEKIT_VERSION " reads formats up to ", kSpecFormat);
  if (keywords["widths"].is_null()) keywords["widths"].refuse("be a list", ROPEKIT_INVALID_TYPE);
  Settings settings{.axial_widths = read_list<int64_t>(keywords["widths"])};
  apply_keywords(keywords, settings);
  apply_scaling(keywords, settings);
  return settings;
}

}  // namespace ropekit::frequencies
