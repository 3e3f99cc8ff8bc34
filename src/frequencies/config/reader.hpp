// From a config.json to a model's RoPE.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "frequencies/config/layer_rope.hpp"

namespace ropekit::frequencies {

// The attention layers of one type.
struct LayerGroup {
  std::string type;            // empty where the model has no layer types
  std::vector<size_t> layers;  // those that rotate
  std::vector<size_t> layers_without_rope;
  std::optional<LayerRope> rope;
};

struct ModelRope {
  std::string type;
  std::vector<LayerGroup> groups;
  bool layers_known = true;
  bool needs_layer_type = false;
  std::vector<std::string> ignored_keys;
  std::string positions;          // how an image or video model makes them
  std::vector<ModelRope> vision;  // its vision tower, if it has one that can be read
};

Settings read_settings(const ropekit_config& config);

// Every layer type, whatever config.layer_type says.
ModelRope read_model_rope(const ropekit_config& config);

}  // namespace ropekit::frequencies
