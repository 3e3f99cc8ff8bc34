// Runs a projection as one kernel, or says why not.
#pragma once

#include "core/problem.hpp"
#include "core/projection.hpp"

namespace ropekit::gpu {

// Returns null if the call is fused, and otherwise the reason. It is launched only if `runs`.
const char* project(const core::Job& job, const core::Projection& projection, bool runs);

}  // namespace ropekit::gpu
