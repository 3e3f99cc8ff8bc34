// Runs the projection's epilogue on the host, tile by tile as its plan says. Plain loops stand in
// for CUTLASS's main loop.
#pragma once

#include "cuda/fault_record.hpp"
#include "cuda/projection/plan.hpp"

namespace ropekit::test {

gpu::FaultRecord project_on_host(const core::Job& job, const core::Projection& projection,
                                 const gpu::ProjectionPlan& plan);

}  // namespace ropekit::test
