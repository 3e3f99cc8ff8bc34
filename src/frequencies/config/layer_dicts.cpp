#include "frequencies/config/layer_dicts.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "frequencies/config/layers.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

// Whether a scaling that names no layer type is for this one, as it is for Gemma 3's full layers.
bool takes_flat_scaling(const Model& model, const std::string& label) {
  const auto scaled = model.fact("rope_scaling_applies_to").texts(kMaxLayers);
  return scaled.empty() || std::find(scaled.begin(), scaled.end(), label) != scaled.end();
}

// The caller's dict stands where the file's rope_scaling would. One that has a theta is a layer
// type's whole entry of rope_parameters, and serves whichever type was asked for.
Field callers_dict(const Model& model, const std::string& label, const Field& scaling) {
  if (is_by_layer_type(scaling)) {
    require(scaling[label].is_present(), "scaling holds one dict per layer type, but none for ",
            label.empty() ? "a model without layer types" : in_quotes(label));
    return scaling[label];
  }
  return !scaling || scaling["rope_theta"] || takes_flat_scaling(model, label) ? scaling : Field();
}

}  // namespace

LayerDicts find_layer_dicts(const Model& model, const std::string& label, const Field& scaling) {
  const Field by_type = model.fact("by_layer_type");
  const Field all = rope_dict(model);
  const Field old_style = model.given("rope_scaling");
  const bool replaced = all.path() == old_style.path();
  const Field callers = callers_dict(model, label, scaling);
  LayerDicts dicts{.own = all,
                   .laid_over = callers,
                   .callers = callers,
                   .is_default = !replaced && !model.given("rope_parameters")};
  if (!by_type && !is_by_layer_type(all)) return dicts;

  if (!all.has_members() || is_by_layer_type(all)) {
    dicts.own = all[label];
  } else if (by_type.keys() != std::vector{label}) {  // else no other type rotates
    all.refuse("hold one dict per layer type");
  }
  const bool has_old_spelling = by_type[label]["keys"]["rope_theta"].has_items();
  require(dicts.own || has_old_spelling || (!all && by_type[label]), dicts.own.path(),
          " is missing");
  if (replaced || !old_style.has_members() || scaling.is_present()) return dicts;
  require(model.fact("rope_scaling_applies_to").has_items(), old_style.path(),
          " does not say which layer types it scales: move its keys into their dicts in ",
          "rope_parameters");
  if (takes_flat_scaling(model, label)) dicts.laid_over = old_style;
  return dicts;
}

}  // namespace ropekit::frequencies
