// Which attention layers a model has, and which of them rotate.
#pragma once

#include <string>
#include <vector>

#include "frequencies/config/model.hpp"

namespace ropekit::frequencies {

inline constexpr size_t kMaxLayers = 1024;

struct Layer {
  size_t index = 0;
  std::string type;  // empty where the model has no layer types
  bool rotates = true;
  bool is_scaled = true;  // if the model has a scaling
  Field file;             // its entry of per_layer_config
};

struct Layers {
  // Linear attention, state-space and convolution layers are left out.
  std::vector<Layer> attention;
  // If not, the config does not tell the indices, and each layer here stands for a whole type.
  bool known = true;
};

Layers find_layers(const Model& model);

// The dict of RoPE parameters, and whether it holds one such dict per layer type.
Field rope_dict(const Model& model);
bool is_by_layer_type(const Field& dict);

// The key of a layer type in such a dict, and in the table. It is nearly always the type itself.
std::string rope_label(const Model& model, const std::string& layer_type);

}  // namespace ropekit::frequencies
