#include "frequencies/config/scaling_dict.hpp"

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "frequencies/config/key_name.hpp"
#include "frequencies/config/keywords.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

// Keys of the dict that are no part of a scaling's formula. llama_4_scaling_beta scales the queries
// after the rotation, and YaRN's first configs carry "finetuned".
constexpr std::array<std::string_view, 9> kOtherKeys{
    "rope_type",     "type",        "rope_theta",           "partial_rotary_factor", "finetuned",
    "mrope_section", "interleaved", "llama_4_scaling_beta", "mrope_interleaved"};

bool is_other_key(std::string_view key) {
  return std::find(kOtherKeys.begin(), kOtherKeys.end(), key) != kOtherKeys.end();
}

bool is_axis_key(std::string_view key) { return KeyName(key).setting() == "axes"; }

int32_t type_named(const Model& model, const Field& dict, const Field& name) {
  if (!name || name.text() == "mrope") return ROPEKIT_SCALING_DEFAULT;
  if (name.text() == "su" ||
      (name.text() == "yarn" && model.fact("yarn_means_longrope") && dict["long_factor"])) {
    return ROPEKIT_SCALING_LONGROPE;
  }
  return name.choice(kScalingNames);
}

int32_t type_of(const Model& model, const Field& dict) {
  const int32_t type = type_named(model, dict, dict["rope_type"] | dict["type"]);
  const int32_t older = type_named(model, dict, dict["type"]);
  if (older != type && older != ROPEKIT_SCALING_DEFAULT) {
    dict["type"].refuse("agree with rope_type, " + dict["rope_type"].shown());
  }
  return type;
}

// As vLLM reads it.
Scaling read_mistral_yarn(const Model& model, const Field& yarn) {
  Scaling scaling{.values = {.rope_type = ROPEKIT_SCALING_YARN}};
  ropekit_scaling& values = scaling.values;
  values.factor = yarn["factor"].positive();
  for (const std::string& key : yarn.keys()) {
    const Field value = yarn[key];
    if (!value || key == "factor") continue;
    if (key == "original_max_position_embeddings") {
      values.original_max_position_embeddings = value.integer(1, kMaxLength);
    } else if (key == "beta" || key == "alpha") {
      (key == "beta" ? values.beta_fast : values.beta_slow) = value.positive();
    } else {
      require(key == "apply_scale", value.path(), " is ", value.shown(),
              ", and ropekit does not know that key: give scaling to settle it");
    }
  }
  if (yarn["apply_scale"] && !yarn["apply_scale"].boolean()) {
    values.attention_factor = 1;
  } else if (model.is_latent()) {
    values.mscale = values.mscale_all_dim = 1;
  }
  return scaling;
}

}  // namespace

Scaling read_scaling_dict(const Model& model, const Field& dict, const Field& overrides) {
  const bool is_override = overrides["scaling"].is_present();
  const char* advice = is_override ? "" : ": give scaling to settle it";
  if (dict.holds_an_object()) dict.refuse("hold no further dicts");
  Scaling scaling = read_scaling(dict, type_of(model, dict));
  const bool scales = !scaling.is(ROPEKIT_SCALING_DEFAULT);
  require(!scales || is_override || !model.fact("no_scaling"), model.label(),
          " has no scaled RoPE, but ", dict.path(), " is ", dict.shown(), advice);

  for (const std::string& key : dict.keys()) {
    const Field value = dict[key];
    if (!value || uses_key(scaling, key) || is_other_key(key) || is_axis_key(key)) continue;
    // DeepSeek's attention scales its softmax by this key under any scaling.
    const bool scales_softmax = key == "mscale_all_dim" && scales && model.is_latent();
    if (holds_neutral_value(key, value) && !scales_softmax) continue;
    require(is_scaling_key(key), value.path(), " is ", value.shown(),
            ", and ropekit does not know that key", advice);
    core::fail(ROPEKIT_INVALID_VALUE, value.path(), " is ", value.shown(), ", but rope_type is ",
               dict["rope_type"] | dict["type"] ? in_quotes(scaling.name()) : "missing", advice);
  }
  return scaling;
}

void check_axis_keys(const Field& dict) {
  for (const std::string& key : dict.keys()) {
    require(!dict[key] || is_other_key(key) || !is_axis_key(key), dict[key].path(), " is ",
            dict[key].shown(), ", and ropekit does not know that key: give axes to settle it");
  }
}

std::optional<Scaling> read_scaling_outside_dict(const Model& model) {
  if (model.reads("yarn") && model.file["yarn"].has_members()) {
    return read_mistral_yarn(model, model.file["yarn"]);
  }
  const Field factor = model.given("dynamic_ntk_factor");
  if (!factor || !model.fact("keys")["dynamic_ntk_factor"]) return {};
  const Field length = model.given_or_default("max_trained_positions");
  return Scaling{.values = {.rope_type = ROPEKIT_SCALING_DYNAMIC,
                            .factor = factor.positive(),
                            .max_position_embeddings = length.integer(1, kMaxLength)}};
}

}  // namespace ropekit::frequencies
