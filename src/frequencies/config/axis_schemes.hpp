// How multimodal and diffusion models share their pairs among the axes (time, height, width).
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "frequencies/config/model.hpp"

namespace ropekit::frequencies {

struct Axes {
  std::vector<int32_t> of_pair;  // empty for a model with one axis
  bool is_default = false;
};

// `dicts` are the layer's dicts of RoPE parameters, of which the first goes before the others.
Axes read_axes(const Model& model, std::span<const Field> dicts, int64_t pairs);

// The channels per axis of a diffusion model, or none.
std::vector<int64_t> read_axial_widths(const Model& model, int64_t rotary_dim);

}  // namespace ropekit::frequencies
