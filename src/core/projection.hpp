// The matrix product in front of a Job. That Job's operands have outputs, and no inputs.
#pragma once

#include "core/view.hpp"

namespace ropekit::core {

// With fewer tokens the weight's bytes set the time, and a BLAS has better kernels for that.
inline constexpr uint32_t kMinFusedTokens = 128;

struct Projection {
  View x;       // by token; `inner` leads to the next one even where sequences have just one
  View weight;  // an output channel along `outer`
  SharedValues bias;
  int64_t hidden;
};

}  // namespace ropekit::core
