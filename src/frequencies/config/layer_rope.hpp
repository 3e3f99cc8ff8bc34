// One layer's settings, from the config, the model type's defaults and the caller's overrides.
#pragma once

#include <set>
#include <string>

#include "frequencies/config/layers.hpp"
#include "frequencies/settings.hpp"

namespace ropekit::frequencies {

struct LayerRope {
  Settings settings;                    // completed
  std::set<std::string> from_defaults;  // the settings that the table supplied, wholly or in part
  double replaced_theta = 0;  // the layer type's own, where an override for all types replaced it
};

LayerRope read_layer_rope(const Model& model, const Layer& layer, const Field& overrides);

}  // namespace ropekit::frequencies
