#include "cuda/projection/project.hpp"

#include "cuda/projection/gemm.hpp"

namespace ropekit::gpu {

const char* project(const core::Job& job, const core::Projection& projection, bool runs) {
  if (job.device.type != ROPEKIT_CUDA) return "x is not on a GPU";
  if (*cutlass_version() == '\0') return "this ropekit was built without CUTLASS, or not for sm_90";
  if (const char* reason = unfused_form(job.problem, projection)) return reason;

  const Launcher launcher(job.device.index, job.stream);
  const DeviceTraits& device = launcher.traits();
  if (!device.is_hopper) return "the GPU is not a Hopper one";
  const ProjectionPlan plan = plan_projection(job.problem, device);
  if (!beats_two_steps(plan, job.problem, projection, device))
    return "at these sizes, a matrix product and the usual pass are faster";
  if (runs) {
    launcher.raise_earlier_fault();
    launch_projection(launcher, job, projection, plan);
  }
  return nullptr;
}

}  // namespace ropekit::gpu
