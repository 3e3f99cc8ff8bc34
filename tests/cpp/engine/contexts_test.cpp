// A call leaves the caller's CUDA context as it found it, and after `preload` never waits.
#include <gtest/gtest.h>

#include "engine/backends.hpp"
#include "support/gpu.hpp"

#if ROPEKIT_HAS_CUDA
#include <cuda.h>
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace ropekit::test {
namespace {

// The tests also load where there is no driver to link to.
#define DRIVER(name) \
  reinterpret_cast<decltype(name)*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))

CUcontext current_context() {
  CUcontext context = nullptr;
  EXPECT_EQ(DRIVER(cuCtxGetCurrent)(&context), CUDA_SUCCESS);
  return context;
}

// Random calls, whose faults also try the current context's record.
void expect_right_calls_in(CUcontext context) {
  const auto gpu = gpu_backend();
  for (uint64_t seed = 0; seed < 100; ++seed) {
    EXPECT_EQ(complaint_about(random_case(seed, Size::small, gpu->device()), *gpu), "");
  }
  EXPECT_EQ(current_context(), context);
}

class GpuContexts : public testing::Test {
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "needs an NVIDIA GPU";
  }
};

// The second round and the last check come after the first context's memory is gone.
TEST_F(GpuContexts, OneFromTheDriverStaysCurrentAndMayBeDestroyed) {
  using Create = CUresult(CUcontext*, unsigned, CUdevice);
  const auto create =
      reinterpret_cast<Create*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxCreate_v2"));
  for (int round = 0; round < 2; ++round) {
    CUcontext context = nullptr;
    ASSERT_EQ(create(&context, 0, 0), CUDA_SUCCESS);
    expect_right_calls_in(context);
    ASSERT_EQ(DRIVER(cuCtxDestroy_v2)(context), CUDA_SUCCESS);
  }
  EXPECT_EQ(ropekit_check(-1), ROPEKIT_OK);
}

#if CUDA_VERSION >= 12040
TEST_F(GpuContexts, AGreenOneStaysCurrent) {
  succeed(cudaSetDevice(0));
  CUdevResource whole{};
  CUdevResource part{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  CUcontext context = nullptr;
  unsigned parts = 1;
  ASSERT_EQ(DRIVER(cuDeviceGetDevResource)(0, &whole, CU_DEV_RESOURCE_TYPE_SM), CUDA_SUCCESS);
  ASSERT_EQ(DRIVER(cuDevSmResourceSplitByCount)(&part, &parts, &whole, nullptr, 0, 8),
            CUDA_SUCCESS);
  ASSERT_EQ(DRIVER(cuDevResourceGenerateDesc)(&description, &part, 1), CUDA_SUCCESS);
  ASSERT_EQ(DRIVER(cuGreenCtxCreate)(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM),
            CUDA_SUCCESS);
  ASSERT_EQ(DRIVER(cuCtxFromGreenCtx)(&context, green), CUDA_SUCCESS);
  ASSERT_EQ(DRIVER(cuCtxSetCurrent)(context), CUDA_SUCCESS);
  expect_right_calls_in(context);
  succeed(cudaSetDevice(0));
  EXPECT_EQ(DRIVER(cuGreenCtxDestroy)(green), CUDA_SUCCESS);
}
#endif

TEST_F(GpuContexts, AThreadWithNoneIsLeftWithNone) {
  const GpuMemory data = gpu_memory(2 * sizeof(float));
  std::thread([&] {
    const Tensor q(data.get(), DType::float32, {1, 1, 2}, cuda_device());
    ropekit::apply(Rope({.head_dim = 2}), {.q = q});
    ropekit::synchronize();
    EXPECT_EQ(current_context(), nullptr);
  }).join();
}

// The stream is held until all calls have returned, or else until a deadline. Returns which. The
// calls are few, since CUDA also waits when a stream's queue of launches is full.
bool calls_return_while_the_stream_is_held() {
  using Clock = std::chrono::steady_clock;
  static std::atomic<bool> returned = false;
  static std::atomic<bool> gave_up = false;
  const GpuStream stream = gpu_stream();
  const GpuMemory memory = gpu_memory(size_t{64} << 20);
  ropekit::preload();
  const auto hold = [](void*) {
    const auto deadline = Clock::now() + std::chrono::seconds(20);
    while (!returned && !gave_up) gave_up = Clock::now() > deadline;
  };
  succeed(cudaLaunchHostFunc(stream.get(), hold, nullptr));
  constexpr int kCalls = 60;
  int accepted = 0;
  for (uint64_t seed = 0; seed < kCalls; ++seed) {
    Arguments arguments = random_case(seed, Size::small, cuda_device()).arguments;
    arguments.bind(memory.get(), stream.get());
    accepted += arguments.invoke() == ROPEKIT_OK ? 1 : 0;
  }
  returned = true;
  return !gave_up && accepted > kCalls / 2;
}

TEST_F(GpuContexts, NoCallWaitsAfterPreload) {
  // This style runs the statement in a new process, which has loaded no kernel yet.
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  EXPECT_EXIT(std::_Exit(calls_return_while_the_stream_is_held() ? 0 : 1),
              testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace ropekit::test

#endif
