// ChatGLM's rope_ratio. ChatGLM2-32k divides positions by it, and its successors multiply theta by
// it. No key names the generation.
#pragma once

#include "frequencies/config/model.hpp"
#include "frequencies/settings.hpp"

namespace ropekit::frequencies {

// The ratio, if the model has one. Refuses a ratio that could be ChatGLM2's.
Field theta_multiplier(const Model& model);

// Takes settings with the caller's theta, which tells the meaning of such a ratio.
void settle_rope_ratio(const Model& model, Settings& settings);

}  // namespace ropekit::frequencies
