// Memory on either device, and 16-bit floats by their definition. Nothing here uses ropekit's
// casts.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <memory>
#include <string>
#include <vector>

#if ROPEKIT_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

#include "ropekit/error.hpp"
#include "ropekit/tensor.hpp"

namespace support {

using ropekit::Device, ropekit::DType, ropekit::Stream, ropekit::Tensor;

// Runs each test on the CPU, and on a GPU with a stream of its own.
class OnEachDevice : public testing::TestWithParam<int32_t> {
 protected:
  void SetUp() override {
    if (GetParam() == ROPEKIT_CPU) return;
#if ROPEKIT_HAS_CUDA
    cudaStream_t handle = nullptr;
    if (cudaStreamCreate(&handle) == cudaSuccess) {
      stream = {ropekit::cuda_device(), handle};
      return;
    }
#endif
    GTEST_SKIP() << "no GPU";
  }

  void TearDown() override {
#if ROPEKIT_HAS_CUDA
    if (stream.handle == nullptr) return;
    EXPECT_EQ(ropekit_synchronize(0), ROPEKIT_OK) << ropekit_last_error();
    cudaStreamDestroy(static_cast<cudaStream_t>(stream.handle));
#endif
  }

  [[nodiscard]] bool on_gpu() const { return stream.device.type == ROPEKIT_CUDA; }

  // The kernels that `calls` launches, counted by capturing them in a CUDA graph. It runs none.
  template <class Calls>
  size_t launches([[maybe_unused]] const Calls& calls) {
    size_t count = 0;
#if ROPEKIT_HAS_CUDA
    auto* handle = static_cast<cudaStream_t>(stream.handle);
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamBeginCapture(handle, cudaStreamCaptureModeGlobal), cudaSuccess);
    EXPECT_NO_THROW(calls());
    EXPECT_EQ(cudaStreamEndCapture(handle, &graph), cudaSuccess);
    EXPECT_EQ(cudaGraphGetNodes(graph, nullptr, &count), cudaSuccess);
    cudaGraphDestroy(graph);
#endif
    return count;
  }

  Stream stream;
};

// NOLINTBEGIN(bugprone-macro-parentheses): a class name takes none
#define ROPEKIT_TEST_ON_EACH_DEVICE(Suite)                                        \
  class Suite : public support::OnEachDevice {};                                  \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values(ROPEKIT_CPU, ROPEKIT_CUDA), \
                           [](const auto& test) { return test.param != 0 ? "gpu" : "cpu"; })
// NOLINTEND(bugprone-macro-parentheses)

// A copy of some values, in the memory of a stream's device.
template <class T>
class Buffer {
 public:
  Buffer(Stream stream, std::vector<T> values) : device_(stream.device), host_(std::move(values)) {
#if ROPEKIT_HAS_CUDA
    if (device_.type == ROPEKIT_CPU) return;
    void* memory = nullptr;
    EXPECT_EQ(cudaMalloc(&memory, bytes()), cudaSuccess);
    gpu_.reset(memory, cudaFree);
    EXPECT_EQ(cudaMemcpy(memory, host_.data(), bytes(), cudaMemcpyHostToDevice), cudaSuccess);
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
#endif
  }

  T* data() { return gpu_ ? static_cast<T*>(gpu_.get()) : host_.data(); }
  Tensor view(DType type, Tensor::Sizes sizes) { return {data(), type, sizes, device_}; }

  const std::vector<T>& read() {
#if ROPEKIT_HAS_CUDA
    if (gpu_) {
      EXPECT_EQ(cudaMemcpy(host_.data(), data(), bytes(), cudaMemcpyDeviceToHost), cudaSuccess);
    }
#endif
    return host_;
  }

 private:
  [[nodiscard]] size_t bytes() const { return host_.size() * sizeof(T); }

  Device device_;
  std::vector<T> host_;
  std::shared_ptr<void> gpu_;
};

// The message of the Error that `call` throws.
template <class Call>
std::string refusal(const Call& call) {
  try {
    call();
  } catch (const ropekit::Error& error) {
    return error.what();
  }
  return "(not refused)";
}

inline testing::AssertionResult mentions(const std::string& message, const std::string& part) {
  return testing::AssertionResult(message.find(part) != std::string::npos) << message;
}

// The value of a 16-bit float with this many fraction bits: 10 for float16, and 7 for bfloat16.
inline double decode(uint16_t bits, int fraction_bits) {
  const int top = 0x7fff >> fraction_bits;
  const int exponent = (bits & 0x7fff) >> fraction_bits;
  const int fraction = bits % (1 << fraction_bits);
  const double sign = bits >= 0x8000 ? -1 : 1;
  if (exponent == top) return fraction == 0 ? sign * INFINITY : NAN;
  const int significand = exponent == 0 ? fraction : fraction + (1 << fraction_bits);
  return sign * std::ldexp(significand, std::max(exponent, 1) - top / 2 - fraction_bits);
}

}  // namespace support
