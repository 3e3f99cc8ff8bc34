// The dicts of RoPE parameters that apply to one type of layer.
#pragma once

#include <string>

#include "frequencies/config/model.hpp"

namespace ropekit::frequencies {

struct LayerDicts {
  Field own;                // from rope_parameters, or from a rope_scaling that replaces it
  Field laid_over;          // a flat rope_scaling or the caller's, whose scaling replaces own's
  Field callers;            // the override for this layer type
  bool is_default = false;  // `own` is from the table of model types

  [[nodiscard]] const Field& of_scaling() const { return laid_over.is_present() ? laid_over : own; }
};

// `label` is the layer type's rope_label, and `scaling` is the override of that name.
LayerDicts find_layer_dicts(const Model& model, const std::string& label, const Field& scaling);

}  // namespace ropekit::frequencies
