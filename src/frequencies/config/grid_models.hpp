// The RoPE of image and video models: diffusers' classes and transformers' vision towers.
// scripts/derive_grid_models.py writes their table, and explains its fields.
#pragma once

#include <optional>
#include <string_view>

#include "frequencies/config/reader.hpp"

namespace ropekit::frequencies {

// The layer_type that asks for the vision tower of a multimodal model.
inline constexpr std::string_view kVisionTower = "vision";

// Has no value for a config that is neither a diffusers class's nor a vision tower's own.
std::optional<ModelRope> read_grid_model(const Field& config, const Field& overrides);

// The tower that a multimodal config holds. Has no value if the table lacks it.
std::optional<ModelRope> read_vision_tower(const Field& config, const Field& overrides);

}  // namespace ropekit::frequencies
