// Declares a new element-wise operation, and runs it as one pass over memory.
// Compile this file with nvcc, and the same graph also runs on tensors in GPU memory.
#include <array>
#include <cstdio>

#include "ropekit/elementwise.hpp"

using namespace ropekit::elementwise;

struct Relu {
  ROPEKIT_OPERATION float operator()(float x) const { return x > 0 ? x : 0; }
};

// Both outputs use Hidden, which is computed once.
using Hidden = Bind<Relu, Add<Input<0, float>, Input<1, float>>>;
using Quantized = Cast<int16_t, Mul<Hidden, Scalar<0>>, Round::ties_away>;
using BiasReluQuantize = Graph<Hidden, Quantized>;

int main() try {
  using ropekit::DType, ropekit::Tensor;
  const std::array<float, 6> x{-2, -1, 0, 1, 2, 3};
  const std::array<float, 3> bias{0.25F, 0.5F, 0.75F};  // broadcast over the rows
  std::array<float, 6> hidden{};
  std::array<int16_t, 6> quantized{};

  run<BiasReluQuantize>(
      ropekit::Stream{},
      {Tensor(hidden.data(), DType::float32, {2, 3}),
       Tensor(quantized.data(), DType::int16, {2, 3})},
      {Tensor(x.data(), DType::float32, {2, 3}), Tensor(bias.data(), DType::float32, {3})}, 10.0F);

  for (size_t i = 0; i < x.size(); ++i) std::printf("%5.2f -> %d\n", hidden[i], quantized[i]);
  return quantized == std::array<int16_t, 6>{0, 0, 8, 13, 25, 38} ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
