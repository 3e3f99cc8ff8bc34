// A scaling as configs spell it. An override is read in the same way.
#pragma once

#include <optional>

#include "frequencies/config/model.hpp"
#include "frequencies/scaling.hpp"

namespace ropekit::frequencies {

// Reads rope_scaling or its like, and refuses a key that would be left without effect.
Scaling read_scaling_dict(const Model& model, const Field& dict, const Field& overrides);

// Refuses a key about position axes that the reader does not know.
void check_axis_keys(const Field& dict);

// The scaling of a config that keeps it in keys of its own, as Mistral's params.json does.
std::optional<Scaling> read_scaling_outside_dict(const Model& model);

}  // namespace ropekit::frequencies
