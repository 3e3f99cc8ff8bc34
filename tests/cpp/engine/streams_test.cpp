// What only a real GPU can show: graph capture, and the order of launches that start early.
#include <gtest/gtest.h>

#include "engine/backends.hpp"
#include "support/gpu.hpp"

#if ROPEKIT_HAS_CUDA

namespace ropekit::test {
namespace {

// Returns what went wrong, if anything.
std::string capture_then_replay() {
  std::array<float, 2> pair{1, 0};
  const int64_t position = -1;
  const GpuStream stream = gpu_stream();
  const GpuMemory data = gpu_memory(sizeof pair);
  const GpuMemory positions = gpu_memory(sizeof position);

  cudaGraph_t graph = nullptr;
  succeed(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
  // The rope is gone before the graph runs.
  ropekit::apply(Rope({.head_dim = 2}),
                 {.q = Tensor(data.get(), DType::float32, {1, 1, 2}, cuda_device()),
                  .positions = Tensor(positions.get(), DType::int64, {1}, cuda_device()),
                  .stream = stream.get()});
  succeed(cudaStreamEndCapture(stream.get(), &graph));
  size_t nodes = 0;
  succeed(cudaGraphGetNodes(graph, nullptr, &nodes));
  if (nodes != 1) return "a call must be one launch, but the graph has " + std::to_string(nodes);

  cudaGraphExec_t executable = nullptr;
  succeed(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  copy_bytes(data.get(), pair.data(), sizeof pair, stream);
  copy_bytes(positions.get(), &position, sizeof position, stream);
  succeed(cudaGraphLaunch(executable, stream.get()));
  copy_bytes(pair.data(), data.get(), sizeof pair, stream);
  succeed(cudaGraphExecDestroy(executable));
  succeed(cudaGraphDestroy(graph));
  const bool right = std::abs(pair[0] - 0.540302) < 2e-6 && std::abs(pair[1] + 0.841471) < 2e-6;
  return right ? "" : "got " + std::to_string(pair[0]) + ", " + std::to_string(pair[1]);
}

TEST(GpuStreams, TheFirstCallOfAProcessCanBeCaptured) {
  if (!has_gpu()) GTEST_SKIP() << "needs an NVIDIA GPU";
  // This style runs the statement in a new process, and not in a fork of this one.
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  const auto in_a_new_process = [] {
    const std::string complaint = capture_then_replay();
    std::cerr << complaint;
    std::_Exit(complaint.empty() ? 0 : 1);
  };
  EXPECT_EXIT(in_a_new_process(), testing::ExitedWithCode(0), "");
}

// Each call reads what the one before wrote, with the tokens in the opposite order, so a kernel
// that loads before the earlier one has finished gets stale values. The CPU has the same bits.
TEST(GpuStreams, EachCallSeesTheWritesOfTheOneBefore) {
  if (!has_gpu()) GTEST_SKIP() << "needs an NVIDIA GPU";
  for (const int64_t tokens : {3, 2048}) {
    Case test;
    Random random(tokens);
    Arguments& arguments = test.arguments;
    arguments.call.q = test.add_dense(ROPEKIT_FLOAT32, {tokens, 8, 128}, cpu_device);
    arguments.tables.cos = test.add_dense(ROPEKIT_FLOAT32, {tokens, 128}, cpu_device);
    arguments.tables.sin = test.add_dense(ROPEKIT_FLOAT32, {tokens, 128}, cpu_device);
    test.memory.fill(arguments.call.q, [&] { return random.real(-1, 1); });
    test.memory.fill(arguments.tables.cos, [&] { return random.real(0.6, 0.8); });
    test.memory.fill(arguments.tables.sin, [&] { return random.real(0.6, 0.8); });

    const auto run_chain = [&](void* base, Device device, void* stream) {
      for (int round = 0; round < 200; ++round) {
        Arguments bound = arguments;
        if (round % 2 == 1) {
          bound.call.q = slice(bound.call.q, 0, tokens - 1, tokens);
          bound.call.q.strides[0] *= -1;
        }
        for (const auto& [name, tensor] : bound.tensors()) tensor->device = device;
        bound.bind(base, stream);
        detail::throw_if_failed(bound.invoke());
      }
    };
    const auto bytes = static_cast<size_t>(test.memory.size());
    const GpuStream stream = gpu_stream();
    const GpuMemory buffer = gpu_memory(bytes);
    Memory from_gpu = test.memory;
    copy_bytes(buffer.get(), from_gpu.at(0), bytes, stream);
    run_chain(buffer.get(), cuda_device(), stream.get());
    copy_bytes(from_gpu.at(0), buffer.get(), bytes, stream);
    run_chain(test.memory.at(0), cpu_device, nullptr);
    EXPECT_EQ(std::memcmp(from_gpu.at(0), test.memory.at(0), bytes), 0) << tokens << " tokens";
  }
}

}  // namespace
}  // namespace ropekit::test

#endif
