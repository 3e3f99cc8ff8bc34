// Calls from several threads at once, and calls on the caller's own pool.
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "engine/backends.hpp"
#include "ropekit/ropekit.hpp"

namespace ropekit::test {
namespace {

// A device has one fault record, so threads that share a GPU run only calls that succeed.
void run_on_four_threads(std::unique_ptr<Backend> (*make_backend)(), uint64_t calls) {
  std::vector<std::jthread> threads;
  for (uint64_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([=] {
      const auto backend = make_backend();
      for (uint64_t seed = thread * calls; seed < (thread + 1) * calls; ++seed) {
        const Case test = random_case(seed, Size::small, backend->device());
        if (backend->device().type == ROPEKIT_CUDA && !expect(test).is_success()) continue;
        ASSERT_EQ(complaint_about(test, *backend, seed), "") << "seed " << seed << ": " << test;
      }
    });
  }
}

TEST(Threads, SeveralCallAtOnceOnTheCpu) { run_on_four_threads(cpu_backend, 50); }

TEST(Threads, SeveralCallAtOnceOnTheirOwnGpuStreams) {
  if (!gpu_backend()) GTEST_SKIP() << "needs an NVIDIA GPU";
  run_on_four_threads(gpu_backend, 400);
}

struct Pool {
  int64_t tasks = 0;

  static void run(void* pool, int64_t count, void (*task)(void*, int64_t), void* work) {
    static_cast<Pool*>(pool)->tasks += count;
    std::atomic<int64_t> left = count;
    const auto drain = [&] {
      for (int64_t index = 0; (index = --left) >= 0;) task(work, index);
    };
    const std::jthread first(drain);
    const std::jthread second(drain);
  }
};

std::vector<float> rotated(int64_t tokens, ropekit_parallel_for pool) {
  std::vector<float> data(tokens * 8 * 128);
  Random random(1);
  for (float& value : data) value = static_cast<float>(random.real(-1, 1));
  ropekit::apply(
      Rope({.head_dim = 128}),
      {.q = Tensor(data.data(), DType::float32, {tokens, 8, 128}), .parallel_for = pool});
  return data;
}

TEST(Threads, ALargeCallIsSharedOutOnTheCallersPool) {
  Pool pool;
  set_num_threads(1);
  EXPECT_TRUE(rotated(1001, {Pool::run, &pool}) == rotated(1001, {}));
  set_num_threads(0);
  EXPECT_GT(pool.tasks, 1);
}

TEST(Threads, ASmallCallStaysOnTheCallingThread) {
  Pool pool;
  EXPECT_EQ(rotated(2, {Pool::run, &pool}), rotated(2, {}));
  EXPECT_EQ(pool.tasks, 0);
}

}  // namespace
}  // namespace ropekit::test
