#include "frequencies/config/layers.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "core/error.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

constexpr std::array<std::string_view, 6> kNotAttention{"linear_attention", "mamba", "conv",
                                                        "recurrent",        "mlp",   "moe"};

size_t count_of(const Field& field) { return static_cast<size_t>(field.integer(1, kMaxLayers)); }

bool is_set(const Field& flag) { return flag.is_boolean() ? flag.boolean() : flag.number() != 0; }

// Despite its name, no_rope_layers holds 1 for a layer that has a RoPE. Llama 4 saves it empty.
bool is_marked_no_rope(const Model& model, size_t layer) {
  const Field marks = model.given("no_rope_layers");
  if (marks.has_items()) return !is_set(marks.item(layer));
  const Field interval = model.given_or_default("no_rope_layer_interval");
  return interval && (layer + 1) % count_of(interval) == 0;
}

bool stands_out(const Model& model, const Field& pattern, size_t layer, size_t count) {
  if (!pattern["every"]) return false;
  const Field marks = pattern["marks_key"] ? model.given(pattern["marks_key"].text()) : Field();
  if (marks) return !is_set(marks.item(layer));
  const Field key = pattern["period_key"];
  if (key && key.text() == "no_rope_layer_interval") return is_marked_no_rope(model, layer);
  if ((pattern["and_first"] && layer == 0) || (pattern["and_last"] && layer + 1 == count)) {
    return true;
  }
  const size_t period =
      count_of(key && model.given(key.text()) ? model.given(key.text()) : pattern["period"]);
  const std::string anchor = pattern["anchor"].text();
  if (anchor == "first") return layer % period == 0;
  return (anchor == "last" ? count - 1 - layer : layer + 1) % period == 0;
}

// One per layer, or none where the config does not tell.
std::vector<std::string> layer_types(const Model& model) {
  const Field count = model.given("num_hidden_layers") | model.default_of("num_hidden_layers");
  std::vector<std::string> types = model.given("layer_types").texts(kMaxLayers);
  if (!types.empty()) {
    // Some lists go on to the layers that predict further tokens.
    if (model.given("num_hidden_layers")) types.resize(std::min(types.size(), count_of(count)));
    std::replace(types.begin(), types.end(), std::string("attention"),
                 std::string("full_attention"));
    return types;
  }
  if (!count || model.fact("irregular_layers")) return types;
  const Field pattern = model.fact("pattern");
  if (!pattern && is_by_layer_type(rope_dict(model))) return types;
  types.resize(count_of(count));
  for (size_t layer = 0; pattern && layer < types.size(); ++layer) {
    types[layer] =
        pattern[stands_out(model, pattern, layer, types.size()) ? "every" : "else"].text();
  }
  return types;
}

std::vector<std::string> possible_layer_types(const Model& model) {
  if (const Field labels = model.fact("labels")) return labels.keys();
  const Field dict = rope_dict(model) | model.fact("by_layer_type");
  std::vector<std::string> types;
  for (const std::string& key : is_by_layer_type(dict) ? dict.keys() : types) {
    if (!dict[key] || dict[key].is_object()) types.push_back(key);
  }
  if (types.empty() && model.fact("no_rope")) {
    return {"sliding_attention", model.fact("no_rope").text()};
  }
  if (types.empty()) types.emplace_back();
  return types;
}

// Cohere 2 MoE starts with dense layers that attend fully and yet rotate.
bool is_rotating_dense_layer(const Model& model, size_t layer) {
  if (!model.fact("dense_layers_rotate")) return false;
  const Field dense = model.given("first_k_dense_replace");
  const auto count = static_cast<size_t>(dense ? dense.integer(0, kMaxLayers) : 0);
  require(count == 0 || model.given("layer_types"), "layer_types is missing, and ", model.label(),
          " needs it beside first_k_dense_replace");
  const Field kinds = model.given("mlp_layer_types");
  const Field period = model.given("prefix_dense_sliding_window_pattern");
  return (kinds ? kinds.item(layer).text() == "dense" : layer < count) &&
         (!period || count_of(period) == 1);
}

bool type_rotates(const Model& model, const std::string& type) {
  const Field dict = rope_dict(model);
  const std::string label = rope_label(model, type);
  const bool null_means_default =
      model.fact("by_layer_type")[label]["keys"]["rope_theta"].has_items();
  if (is_by_layer_type(dict) && dict[label].is_null() && !null_means_default) return false;
  if (is_by_layer_type(dict) && dict[label].is_object()) return true;
  const Field condition = model.fact("no_rope_unless_null");
  if (condition && model.given(condition.text()).is_null()) return true;
  const Field without = model.fact("no_rope");
  return !without || (type != without.text() && type != "full_attention");
}

bool layer_rotates(const Model& model, const Layer& layer) {
  if (const Field thetas = model.given("layer_rope_theta")) {
    return thetas.item(layer.index) && is_set(thetas.item(layer.index));
  }
  if (is_marked_no_rope(model, layer.index)) return false;
  return is_rotating_dense_layer(model, layer.index) || type_rotates(model, layer.type);
}

// Molmo 2 scales only the layers that it lists. The two kinds get transformers' names for them.
void mark_unscaled_layers(const Model& model, std::vector<Layer>& layers) {
  const Field list = model.given("rope_scaling_layers");
  if (!list || !model.reads("rope_scaling_layers")) return;
  std::set<size_t> scaled;
  for (const Field& index : list.items(kMaxLayers)) {
    scaled.insert(static_cast<size_t>(index.integer(0, kMaxLayers)));
  }
  const auto is_listed = [&](const Layer& layer) { return scaled.contains(layer.index); };
  if (std::all_of(layers.begin(), layers.end(), is_listed)) return;
  for (Layer& layer : layers) {
    layer.is_scaled = is_listed(layer);
    layer.type = layer.is_scaled ? "scaled" : "unscaled";
  }
}

std::vector<Field> layer_files(const Model& model, size_t count) {
  const Field all = model.given("per_layer_config");
  std::vector<Field> files(count);
  for (const std::string& key : all.keys()) {
    size_t index = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), index);
    require(error == std::errc{} && end == key.data() + key.size(), all.path(),
            " must have layer numbers as keys, but has ", in_quotes(key));
    if (index < count) files[index] = all[key];
  }
  return files;
}

}  // namespace

Field rope_dict(const Model& model) {
  const Field old_style = model.given("rope_scaling");
  const Field new_style = model.given("rope_parameters") | model.default_of("rope_parameters");
  // A flat rope_scaling does not replace a dict per layer type. It scales some of the types.
  const bool replaces =
      old_style.has_members() && (is_by_layer_type(old_style) ||
                                  !(model.fact("by_layer_type") || is_by_layer_type(new_style)));
  return replaces ? old_style : new_style;
}

bool is_by_layer_type(const Field& dict) { return dict.holds_an_object(); }

std::string rope_label(const Model& model, const std::string& layer_type) {
  const Field label = model.fact("labels")[layer_type];
  return label ? label.text() : layer_type;
}

Layers find_layers(const Model& model) {
  const std::vector<std::string> types = layer_types(model);
  Layers layers{.known = !types.empty()};
  if (!layers.known) {
    for (const char* key : {"per_layer_config", "layer_rope_theta"}) {
      require(!model.given(key), key, " is set, but the config does not list its layers");
    }
    for (const std::string& type : possible_layer_types(model)) {
      layers.attention.push_back({.type = type, .rotates = type_rotates(model, type)});
    }
    return layers;
  }
  const std::vector<Field> files = layer_files(model, types.size());
  for (size_t index = 0; index < types.size(); ++index) {
    if (std::find(kNotAttention.begin(), kNotAttention.end(), types[index]) !=
        kNotAttention.end()) {
      continue;
    }
    Layer layer{.index = index, .type = types[index], .file = files[index]};
    layer.rotates = layer_rotates(model, layer);
    layers.attention.push_back(layer);
  }
  mark_unscaled_layers(model, layers.attention);
  return layers;
}

}  // namespace ropekit::frequencies
