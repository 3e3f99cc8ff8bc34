// A token's bits after a norm depend neither on the batch nor on how its row is aligned. The two go
// together: a batch of one has no token stride, so it may be aligned where a larger one is not.
#include <gtest/gtest.h>

#include <tuple>

#include "engine/backends.hpp"

namespace ropekit::test {
namespace {

struct Layer {
  int32_t dtype;
  int64_t heads;
  int64_t head_size;
  int64_t rotary_dim;
  int32_t over;
  bool has_tables_per_head = false;
};

// In float16, about one element in 10,000 shows that a sum has lost its last bit.
constexpr int64_t kTokens = 24;

// q's results in row-major order, from calls of `batch` tokens whose rows have `padding` elements.
std::vector<double> results_of(const Layer& layer, Backend& backend, int64_t batch, int64_t padding,
                               uint64_t seed) {
  Case test;
  Random random(0);
  const auto draw = [&](const ropekit_tensor& tensor) {
    test.memory.fill(tensor, [&] { return random.real(-1, 1); });
    return tensor;
  };
  const auto dense = [&](const Shape& shape) {
    return test.add_dense(layer.dtype, shape, backend.device());
  };
  const int64_t row = layer.heads * layer.head_size;
  ropekit_tensor q = dense({kTokens, 1, row + padding});
  q.shape[1] = layer.heads;
  q.shape[2] = q.strides[1] = layer.head_size;
  draw(q);
  const int64_t pairs = layer.rotary_dim / 2;
  const ropekit_tensor table = draw(dense(
      layer.has_tables_per_head ? Shape{1, kTokens, layer.heads, pairs} : Shape{kTokens, pairs}));

  Arguments& arguments = test.arguments;
  arguments.norm.q_weight = draw(dense({layer.heads, layer.head_size}));
  arguments.norm.over = layer.over;
  arguments.norm.eps = 1e-6;
  arguments.tables.window.rotary_dim = layer.rotary_dim;
  for (int64_t first = 0; first < kTokens; first += batch) {
    arguments.call.q = slice(q, 0, first, batch);
    arguments.tables.cos = arguments.tables.sin =
        slice(table, layer.has_tables_per_head ? 1 : 0, first, batch);
    EXPECT_EQ(backend.run(arguments, test.memory, seed).message, "");
  }
  std::vector<double> results;
  for_each_index(q, [&](const Index& index) { results.push_back(test.memory.get(q, index)); });
  return results;
}

void expect_repeating_bits(Backend& backend) {
  for (const Layer& layer : {Layer{ROPEKIT_FLOAT32, 12, 128, 128, ROPEKIT_OVER_HEADS},
                             {ROPEKIT_FLOAT32, 3, 256, 128, ROPEKIT_OVER_HEAD},
                             {ROPEKIT_FLOAT32, 1, 512, 512, ROPEKIT_OVER_HEAD},
                             {ROPEKIT_FLOAT16, 40, 128, 128, ROPEKIT_OVER_HEADS},
                             {ROPEKIT_FLOAT16, 32, 128, 128, ROPEKIT_OVER_HEADS, true},
                             {ROPEKIT_FLOAT16, 32, 120, 120, ROPEKIT_OVER_HEADS, true}}) {
    // These seeds plan a call as a decode step, and as one that fills the GPU.
    constexpr uint64_t kAsSmall = 12;
    constexpr uint64_t kAsLarge = 1;
    const std::vector<double> aligned = results_of(layer, backend, kTokens, 0, kAsSmall);
    for (const auto& [batch, padding, seed] : {std::tuple{kTokens, 0, kAsLarge},
                                               {kTokens, 1, kAsLarge},
                                               {kTokens, 4, kAsLarge},
                                               {1, 1, kAsSmall}}) {
      EXPECT_TRUE(results_of(layer, backend, batch, padding, seed) == aligned)
          << layer.heads << " heads of " << layer.head_size << ", batch " << batch << ", padding "
          << padding;
    }
  }
}

TEST(RepeatingBits, OnTheCpu) { expect_repeating_bits(*cpu_backend()); }

TEST(RepeatingBits, OnTheHostRunner) { expect_repeating_bits(*host_runner_backend()); }

TEST(RepeatingBits, OnTheGpu) {
  const auto gpu = gpu_backend();
  if (!gpu) GTEST_SKIP() << "needs an NVIDIA GPU";
  expect_repeating_bits(*gpu);
}

}  // namespace
}  // namespace ropekit::test
