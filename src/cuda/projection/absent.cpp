// A build without the projection's kernels.
#include "core/error.hpp"
#include "cuda/projection/gemm.hpp"

namespace ropekit::gpu {

const char* cutlass_version() { return ""; }

void launch_projection(const Launcher&, const core::Job&, const core::Projection&,
                       const ProjectionPlan&) {
  core::fail(ROPEKIT_INTERNAL_ERROR, "this build has no projection kernel");
}

}  // namespace ropekit::gpu
