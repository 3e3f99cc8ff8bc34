// A user's own graph, compiled by nvcc. The GPU must give the bits of the CPU.
#include <random>

#include "elementwise/support.hpp"
#include "ropekit/elementwise.hpp"

namespace user {

using namespace ropekit::elementwise;
using namespace support;

struct Larger {
  ROPEKIT_OPERATION float operator()(float a, float b) const { return a > b ? a : b; }
};

using X = Cast<float, Input<0, int32_t>, Round::ties_away>;
using Y = Cast<float, Input<1, BFloat16>>;
using Shared = Add<Mul<X, Scalar<0>>, Bind<Larger, Y, Scalar<1>>>;
using Mixed =
    Graph<Cast<Float16, Shared>, Cast<Float16, Shared, Round::toward_zero>, Cast<BFloat16, Shared>,
          Cast<BFloat16, Shared, Round::ties_away>, Cast<int16_t, Shared, Round::ties_to_even>>;

// Rows of `length` elements, `pitch` apart. y is one row, which is broadcast.
std::vector<uint16_t> run_mixed(Stream stream, int64_t rows, int64_t length, int64_t pitch) {
  std::mt19937 random(5);
  const int64_t size = rows * pitch;
  std::vector<int32_t> x_values(size);
  std::vector<uint16_t> y_values(length);
  for (int32_t& value : x_values) value = static_cast<int32_t>(random()) >> random() % 31;
  for (uint16_t& value : y_values) value = static_cast<uint16_t>(random() % 0x4400);
  Buffer<int32_t> x(stream, x_values);
  Buffer<uint16_t> y(stream, y_values);
  Buffer<uint16_t> out(stream, std::vector<uint16_t>(5 * size, 1));
  const auto view = [&](void* memory, DType type) {
    return Tensor::strided(memory, type, {rows, length}, {pitch, 1}, stream.device);
  };
  const auto output = [&](int64_t k, DType type) { return view(out.data() + k * size, type); };
  run<Mixed>(stream,
             {output(0, DType::float16), output(1, DType::float16), output(2, DType::bfloat16),
              output(3, DType::bfloat16), output(4, DType::int16)},
             {view(x.data(), DType::int32), y.view(DType::bfloat16, {length})}, 1e-4F, 0.25F);
  return out.read();
}

class UserGraph : public OnEachDevice {};
INSTANTIATE_TEST_SUITE_P(On, UserGraph, testing::Values(ROPEKIT_CUDA));

TEST_P(UserGraph, TheGpuGivesTheBitsOfTheCpu) {
  EXPECT_EQ(run_mixed(stream, 1, 100003, 100008), run_mixed({}, 1, 100003, 100008));
  EXPECT_EQ(run_mixed(stream, 70000, 6, 8), run_mixed({}, 70000, 6, 8));
  EXPECT_EQ(run_mixed(stream, 301, 77, 79), run_mixed({}, 301, 77, 79));
}

TEST_P(UserGraph, ItIsOneLaunchOnTheCallersStream) {
  Buffer<float> x(stream, {1, 2});
  const Tensor view = x.view(DType::float32, {2});
  const auto negate = [&] { run<Graph<Neg<Input<0, float>>>>(stream, {view}, {view}); };
  EXPECT_EQ(launches(negate), 1U);
  negate();
  EXPECT_EQ(x.read(), (std::vector<float>{-1, -2}));
}

}  // namespace user
