// Random calls, valid and invalid. Each is either right in every byte, or refused with memory
// unchanged. Calls with cos and sin are held to exact bits, so all back ends agree on those.
//
//   ROPEKIT_TEST_SEED     the first case; each later one adds 1
//   ROPEKIT_TEST_CALLS    how many small cases a test runs; large ones are a 500th of that
//   ROPEKIT_TEST_SECONDS  in place of a count: how long each test runs
#include <gtest/gtest.h>

#include <chrono>

#include "engine/backends.hpp"
#include "engine/running.hpp"

namespace ropekit::test {
namespace {

// Returns how many cases ran.
int64_t run_cases(Backend& backend, Size size, int64_t usual_calls) {
  using Clock = std::chrono::steady_clock;
  const int64_t first_seed = setting("ROPEKIT_TEST_SEED", 0);
  const int64_t calls = setting("ROPEKIT_TEST_CALLS", usual_calls);
  const int64_t count = size == Size::large ? (calls + 499) / 500 : calls;
  const std::chrono::seconds duration(setting("ROPEKIT_TEST_SECONDS", 0));
  const Clock::time_point end = Clock::now() + duration;

  int64_t done = 0;
  for (int failures = 0; failures < 5 && (duration.count() > 0 ? Clock::now() < end : done < count);
       ++done) {
    const auto seed = static_cast<uint64_t>(first_seed + done);
    const Case test = random_case(seed, size, backend.device());
    if (count == 1) std::cout << test;
    const std::string complaint = complaint_about(test, backend, seed);
    if (complaint.empty()) continue;
    ++failures;
    ADD_FAILURE() << "ROPEKIT_TEST_SEED=" << seed << " ROPEKIT_TEST_CALLS=1: " << complaint << '\n'
                  << test;
  }
  std::cout << "ran " << done << " cases\n";
  return done;
}

TEST(RandomCalls, SmallOnesAreRightOrRefusedOnTheCpu) {
  run_cases(*cpu_backend(), Size::small, 3000);
}

TEST(RandomCalls, LargeOnesAreRightOrRefusedOnTheCpu) {
  run_cases(*cpu_backend(), Size::large, 3000);
}

TEST(RandomCalls, SmallOnesAreRightOrRefusedOnTheHostRunner) {
  PlanCounts counts;
  const int64_t done = run_cases(*host_runner_backend(&counts), Size::small, 8000);
  if (done < 8000) return;
  for (const char* plan : {"PlainDecode",
                           "StoreDecode",
                           "NormDecode",
                           "SequenceDecode",
                           "Float32WeightDecode",
                           "TablesDecode",
                           "AxesDecode",
                           "SegmentDecode",
                           "LayerNormDecode",
                           "WeightPerHeadDecode",
                           "NormAfterDecode",
                           "LatentDecode",
                           "QuantizedDecode",
                           "CombinedDecode with segments",
                           "CombinedDecode with row sums",
                           "ExtendedDecode with segments",
                           "ExtendedDecode with row sums",
                           "TablesPerHeadDecode",
                           "TablesPerHead",
                           "Plain",
                           "Shift",
                           "Fused",
                           "Fused with row sums",
                           "LayerNorm",
                           "NormAfter",
                           "Segment",
                           "Latent",
                           "Quantized",
                           "Extended with segments",
                           "Extended with row sums",
                           "GeneralPlain with segments",
                           "GeneralPlain with own rotations",
                           "General with steps",
                           "General with own rotations",
                           "FusedBackward",
                           "GeneralBackward with segments",
                           "GeneralBackward with steps",
                           "GeneralBackward with own rotations"}) {
    EXPECT_GE(counts[plan], 20) << "too few cases reach the plan: " << plan;
  }
}

TEST(RandomCalls, SmallOnesAreRightOrRefusedOnTheGpu) {
  const auto gpu = gpu_backend();
  if (!gpu) GTEST_SKIP() << "needs an NVIDIA GPU";
  run_cases(*gpu, Size::small, 8000);
}

TEST(RandomCalls, LargeOnesAreRightOrRefusedOnTheGpu) {
  const auto gpu = gpu_backend();
  if (!gpu) GTEST_SKIP() << "needs an NVIDIA GPU";
  run_cases(*gpu, Size::large, 30000);
}

}  // namespace
}  // namespace ropekit::test
