// The projection's kernels, which exist only in a build for Hopper with CUTLASS.
#pragma once

#include "cuda/device.hpp"
#include "cuda/projection/plan.hpp"

namespace ropekit::gpu {

// Such as "4.2.0"; empty in any other build.
const char* cutlass_version();

void launch_projection(const Launcher& launcher, const core::Job& job,
                       const core::Projection& projection, const ProjectionPlan& plan);

}  // namespace ropekit::gpu
