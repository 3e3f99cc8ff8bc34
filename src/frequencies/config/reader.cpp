#include "frequencies/config/reader.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <system_error>
#include <utility>

#include "core/error.hpp"
#include "frequencies/config/description.hpp"
#include "frequencies/config/grid_models.hpp"
#include "frequencies/config/keywords.hpp"
#include "frequencies/config/unread_keys.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

// Stops just past the limit, so that a file of weights or an endless pipe costs little.
std::string read_file(const std::string& path) {
  const auto close = [](std::FILE* file) { (void)std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rb"), close);
  std::string text;
  std::array<char, 16384> chunk{};
  while (file && text.size() <= kMaxJsonBytes) {
    const size_t count = std::fread(chunk.data(), 1, chunk.size(), file.get());
    text.append(chunk.data(), count);
    if (count < chunk.size()) break;
  }
  if (!file || std::ferror(file.get()) != 0) {
    core::fail(ROPEKIT_FILE_ERROR, "can't read ", path, ": ",
               std::generic_category().message(errno));
  }
  return text;
}

std::string file_path(const std::filesystem::path& path) {
  std::error_code unused;  // opening the file reports it
  return std::filesystem::is_directory(path, unused) ? path / "config.json" : path;
}

// Calls read(file, overrides), and names the file in any refusal.
template <class Read>
auto with_config(const ropekit_config& config, const Read& read) {
  require((config.path == nullptr) != (config.text == nullptr),
          "give exactly one of the config's path and its text");
  const Field overrides =
      config.overrides != nullptr ? Field::parse(config.overrides, "overrides") : Field();
  check_keywords(overrides);

  const std::string name = config.path != nullptr ? file_path(config.path) : "the config";
  const std::string contents = config.path != nullptr ? read_file(name) : "";
  const std::string_view text =
      config.path != nullptr ? contents : std::string_view(config.text, config.text_size);
  try {
    require(!text.starts_with("GGUF"),
            "it is a GGUF file, which only Python reads; pass the model's config.json");
    return read(Field::parse(text, "the config"), overrides);
  } catch (const Error& refusal) {
    // A wrong JSON type makes a bad config. It is no wrong type of argument.
    core::fail(ROPEKIT_INVALID_VALUE, config.path != nullptr ? name + ": " : "", refusal.what());
  }
}

bool same(const std::optional<LayerRope>& a, const std::optional<LayerRope>& b) {
  return a && b && spec_of(a->settings) == spec_of(b->settings);
}

std::vector<std::string> types_of(const Layers& layers) {
  std::vector<std::string> types;
  for (const Layer& layer : layers.attention) {
    if (std::find(types.begin(), types.end(), layer.type) == types.end()) {
      types.push_back(layer.type);
    }
  }
  return types;
}

LayerGroup read_group(const Model& model, const Layers& layers, const std::string& type,
                      const Field& overrides) {
  LayerGroup group{.type = type};
  for (const Layer& layer : layers.attention) {
    if (layer.type != type) continue;
    (layer.rotates ? group.layers : group.layers_without_rope).push_back(layer.index);
    if (!layer.rotates) continue;
    const std::optional rope = read_layer_rope(model, layer, overrides);
    if (!group.rope) group.rope = rope;
    require(same(rope, group.rope), "layers ", group.layers.front(), " and ", layer.index,
            " are of one layer type, and yet differ in their RoPE: give overrides to choose");
  }
  return group;
}

ModelRope read_all(const Model& model, const Field& overrides) {
  const Layers layers = find_layers(model);
  ModelRope result{.type = model.type, .layers_known = layers.known};
  auto& groups = result.groups;
  for (const std::string& type : types_of(layers)) {
    groups.push_back(read_group(model, layers, type, overrides));
    const auto& first = groups.front().rope;
    const auto& last = groups.back().rope;
    // One theta for types that each have their own would be wrong for some of them.
    result.needs_layer_type |= !same(first, last) || first->replaced_theta != last->replaced_theta;
  }
  require(std::any_of(groups.begin(), groups.end(),
                      [](const auto& group) { return group.rope.has_value(); }),
          "the model has no RoPE: none of its layers is an attention layer that rotates");
  return result;
}

Settings read_shared(const Model& model, const Field& overrides) {
  const ModelRope all = read_all(model, overrides);
  std::string choices;
  for (const LayerGroup& group : all.groups) {
    choices +=
        (choices.empty() ? "" : ", ") + in_quotes(group.type) + (group.rope ? "" : " (no RoPE)");
  }
  const auto& shared = all.groups.front().rope;
  if (shared && !all.needs_layer_type) return shared->settings;
  core::fail(ROPEKIT_INVALID_VALUE, "layer_type is required, since the layers of ", model.label(),
             " differ in their RoPE: ", choices);
}

// A caller may name a type that the config implies without listing a layer of it.
bool is_implied(const Model& model, const Layers& layers, const std::string& type) {
  if (types_of(layers) == std::vector<std::string>{""}) {
    return type == "full_attention" ||
           (type == "sliding_attention" && model.given("sliding_window"));
  }
  return rope_dict(model)[type].is_object() || model.fact("by_layer_type")[type];
}

Settings read_one_type(const Model& model, const Field& overrides, const std::string& type) {
  const Layers layers = find_layers(model);
  const std::vector<std::string> types = types_of(layers);
  const bool untyped = types == std::vector<std::string>{""};
  if (std::find(types.begin(), types.end(), type) == types.end()) {
    require(is_implied(model, layers, type),
            "layer_type must be a type of attention layer that the ", "model has (",
            untyped ? "\"full_attention\"" : listed(types), "), but got ", in_quotes(type));
    if (untyped) return read_shared(model, overrides);
    return read_layer_rope(model, {.type = type}, overrides).settings;
  }
  const LayerGroup group = read_group(model, layers, type, overrides);
  if (group.rope) return group.rope->settings;
  core::fail(ROPEKIT_INVALID_VALUE, "layer_type ", in_quotes(type), " has no RoPE in ",
             model.label());
}

Settings only_settings(const ModelRope& model) {
  const std::optional<LayerRope>& rope = model.groups.front().rope;
  return rope ? rope->settings : Settings{};
}

// A tower that can't be read must not keep the language model from being described.
std::vector<ModelRope> readable_tower(const Field& file) {
  try {
    if (const std::optional tower = read_vision_tower(file, {})) return {*tower};
  } catch (const Error&) {
    return {};
  }
  return {};
}

}  // namespace

Settings read_settings(const ropekit_config& config) {
  return with_config(config, [&](const Field& file, const Field& overrides) {
    const bool wants_tower = config.layer_type != nullptr && config.layer_type == kVisionTower;
    if (const std::optional grid = read_grid_model(file, overrides)) {
      require(config.layer_type == nullptr || wants_tower, in_quotes(grid->type),
              " has one RoPE for all layers, so give no layer_type");
      return only_settings(*grid);
    }
    if (wants_tower) {
      if (const std::optional tower = read_vision_tower(file, overrides)) {
        return only_settings(*tower);
      }
      core::fail(ROPEKIT_INVALID_VALUE, "it has no vision tower with a RoPE that ropekit knows");
    }
    const Model model = find_language_model(file, overrides);
    check_unread_keys(model, overrides);
    if (config.layer_type == nullptr) return read_shared(model, overrides);
    return read_one_type(model, overrides, config.layer_type);
  });
}

ModelRope read_model_rope(const ropekit_config& config) {
  return with_config(config, [](const Field& file, const Field& overrides) {
    if (const std::optional grid = read_grid_model(file, overrides)) return *grid;
    const Model model = find_language_model(file, overrides);
    std::vector<std::string> ignored_keys = check_unread_keys(model, overrides);
    ModelRope result = read_all(model, overrides);
    result.ignored_keys = std::move(ignored_keys);
    result.vision = readable_tower(file);
    return result;
  });
}

}  // namespace ropekit::frequencies
