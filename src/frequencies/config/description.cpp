#include "frequencies/config/description.hpp"

#include <nlohmann/json.hpp>
#include <type_traits>

namespace ropekit::frequencies {
namespace {

using Json = nlohmann::ordered_json;

Json scaling_dict(const Scaling& scaling) {
  Json dict{{"rope_type", scaling.name()}};
  for_each_key(scaling, [&]<class T>(const char* key, const T& field, bool /*used*/) {
    if (field == T{}) return;
    // The only flag is no_truncate, whose key has the opposite sense.
    dict[key] = std::is_same_v<T, int32_t> ? Json(false) : Json(field);
  });
  return dict;
}

Json keywords_of(const Settings& settings) {
  Json keywords{{"head_dim", settings.head_dim}};
  if (!settings.axial_widths.empty()) keywords["widths"] = settings.axial_widths;
  if (settings.inv_freq.empty()) {
    keywords["theta"] = settings.theta;
  } else {
    keywords["inv_freq"] = settings.inv_freq;
    if (settings.attention_factor != 0) keywords["attention_factor"] = settings.attention_factor;
  }
  if (!settings.scaling.is(ROPEKIT_SCALING_DEFAULT)) {
    keywords["scaling"] = scaling_dict(settings.scaling);
  }
  if (!settings.axes.empty()) keywords["axes"] = settings.axes;
  keywords["pairing"] = kPairingNames.at(static_cast<size_t>(settings.window.pairing));
  keywords["rotary_dim"] = settings.rotary_dim();
  keywords["rotary_offset"] = settings.window.rotary_offset;
  keywords["blocks"] = settings.window.blocks;
  return keywords;
}

// Rope's constructor takes no widths, so they become the axes and frequencies that they stand for.
Settings without_widths(Settings settings) {
  if (settings.axial_widths.empty()) return settings;
  settings.inv_freq = frequencies_of(settings, 0);
  settings.axes = axes_of(settings);
  settings.axial_widths.clear();
  return settings;
}

Json layers_or_null(const ModelRope& model, const std::vector<size_t>& layers) {
  return model.layers_known ? Json(layers) : Json();
}

Json describe_group(const ModelRope& model, const LayerGroup& group) {
  Json entry{{"layer_type", group.type.empty() ? Json() : Json(group.type)},
             {"layers", layers_or_null(model, group.layers)},
             {"layers_without_rope", layers_or_null(model, group.layers_without_rope)},
             {"settings", nullptr}};
  if (!group.rope) return entry;
  const Settings& settings = group.rope->settings;
  entry["settings"] = keywords_of(without_widths(settings));
  entry["spec"] = spec_of(settings);
  entry["frequencies"] = frequencies_of(settings, 0);
  entry["attention_factor"] = amplitude_of(settings, 0);
  entry["softmax_factor"] = softmax_factor(settings.scaling);
  entry["needs_seq_len"] = short_context_length(settings.scaling) != 0;
  entry["from_defaults"] = group.rope->from_defaults;
  return entry;
}

Json describe_model(const ModelRope& model) {
  Json groups = Json::array();
  for (const LayerGroup& group : model.groups) groups.push_back(describe_group(model, group));
  Json description{{"model_type", model.type.empty() ? Json() : Json(model.type)},
                   {"needs_layer_type", model.needs_layer_type},
                   {"layer_types", groups},
                   {"ignored_keys", model.ignored_keys}};
  if (!model.positions.empty()) description["positions"] = model.positions;
  return description;
}

}  // namespace

std::string spec_of(const Settings& settings) {
  const bool fits_first_format = settings.attention_factor == 0 && settings.rotates();
  Json spec{{"format", fits_first_format ? 1 : 2}};
  spec.update(keywords_of(settings));
  return spec.dump();
}

std::string describe(const ModelRope& model) {
  Json description = describe_model(model);
  for (const ModelRope& tower : model.vision) description["vision"] = describe_model(tower);
  return description.dump();
}

}  // namespace ropekit::frequencies
