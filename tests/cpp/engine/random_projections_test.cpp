// Random projections, also at sizes that the plan would leave to two steps. Each is
// right in every byte, and reports its faults.
//
//   ROPEKIT_TEST_SEED         the first case; each later one adds 1
//   ROPEKIT_TEST_PROJECTIONS  how many cases a test runs
#include <gtest/gtest.h>

#include "api/boundary.hpp"
#include "cuda/projection/gemm.hpp"
#include "engine/host_projection.hpp"
#include "engine/projection_case.hpp"
#include "engine/running.hpp"
#include "support/gpu.hpp"

namespace ropekit::test {
namespace {

// A case at an address, validated and planned.
struct Planned {
  Planned(const ProjectionCase& test, std::byte* base, uint64_t seed) {
    Arguments arguments = test.on_product.arguments;
    arguments.call.q = arguments.call.k = arguments.store.v = {};
    if (given(arguments.store.k_cache)) arguments.call.k_out = {};
    arguments.call.layout = ROPEKIT_NO_LAYOUT;
    arguments.bind(base, nullptr);
    ropekit_projection bound = test.projection;
    for (ropekit_tensor* tensor : {&bound.x, &bound.weight, &bound.bias, &bound.v_out}) {
      if (given(*tensor)) tensor->data = base + offset_of(*tensor);
    }
    projection = core::validate_projection(source_of(arguments), bound, arguments.call, job);
    if (const char* reason = gpu::unfused_form(job.problem, projection)) {
      throw std::logic_error(reason);
    }
    // On a small GPU, each block takes many tiles.
    plan = gpu::plan_projection(job.problem, {.multiprocessors = std::array{2, 6, 132}[seed % 3]});
  }

  core::Job job;
  core::Projection projection;
  gpu::ProjectionPlan plan;
};

template <class Run>
void run_projections(Size size, int64_t usual_calls, const Run& run) {
  const int64_t first_seed = setting("ROPEKIT_TEST_SEED", 0);
  const int64_t count = setting("ROPEKIT_TEST_PROJECTIONS", usual_calls);
  for (int64_t seed = first_seed; seed < first_seed + count; ++seed) {
    const ProjectionCase test = random_projection(seed, size);
    Memory memory = test.on_product.memory;
    const Outcome outcome = run(test, memory, seed);
    ASSERT_EQ(test.expectation().complaint(outcome, std::move(memory)), "")
        << "ROPEKIT_TEST_SEED=" << seed << " ROPEKIT_TEST_PROJECTIONS=1\n"
        << test.on_product;
  }
}

TEST(RandomProjections, AreRightOnTheHostRunner) {
  run_projections(Size::small, 200, [](const ProjectionCase& test, Memory& memory, uint64_t seed) {
    const Fence fence(memory);
    gpu::FaultRecord faults{};
    const ropekit_status status = api::guarded([&] {
      const Planned call(test, memory.at(0), seed);
      faults = project_on_host(call.job, call.projection, call.plan);
    });
    if (faults.ready == 0) return outcome_of(status);
    return outcome_of(api::guarded([&] { core::raise(faults.fault); }), true);
  });
}

#if ROPEKIT_HAS_CUDA
class GpuProjections : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_gpu() || *info().cutlass_version == '\0' ||
        !gpu::Launcher(0, nullptr).traits().is_hopper)
      GTEST_SKIP() << "needs a Hopper GPU, and a build with CUTLASS";
  }

  static Outcome run(const ProjectionCase& test, Memory& memory, uint64_t seed) {
    const GpuStream stream = gpu_stream();
    const GpuMemory buffer = gpu_memory(memory.size());
    copy_bytes(buffer.get(), memory.at(0), memory.size(), stream);
    const Outcome on_the_host = outcome_of(api::guarded([&] {
      const Planned call(test, static_cast<std::byte*>(buffer.get()), seed);
      gpu::launch_projection(gpu::Launcher(0, stream.get()), call.job, call.projection, call.plan);
    }));
    copy_bytes(memory.at(0), buffer.get(), memory.size(), stream);
    return on_the_host.status != ROPEKIT_OK ? on_the_host : outcome_of(ropekit_check(0), true);
  }
};

TEST_F(GpuProjections, SmallOnesAreRight) { run_projections(Size::small, 400, run); }

TEST_F(GpuProjections, LargeOnesAreRight) { run_projections(Size::large, 30, run); }
#endif

}  // namespace
}  // namespace ropekit::test
