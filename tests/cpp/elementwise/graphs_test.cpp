// Graphs on every instruction set, and through the GPU's real launch plan on the host.
#include <numeric>
#include <random>

#include "compat/graphs.hpp"
#include "elementwise/backends.hpp"

namespace {

using namespace ropekit::elementwise;
using namespace support;

using X = Input<0, float>;
using Y = Input<1, float>;
using SumAndDifference = Graph<Add<X, Mul<Y, Scalar<0>>>, Sub<X, Y>>;

static_assert(std::is_same_v<Cast<float, X, Round::toward_zero>, X>, "an empty cast vanishes");

std::vector<float> counting(size_t count, float first) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

Tensor floats(std::vector<float>& memory, Tensor::Sizes sizes, int64_t first = 0) {
  return {memory.data() + first, DType::float32, sizes};
}

int square_calls = 0;
struct CountedSquare {
  float operator()(float x) const { return ++square_calls, x * x; }
};

TEST(Graphs, ASharedSubexpressionIsComputedOnce) {
  using Square = Bind<CountedSquare, X>;
  std::vector<float> x{3};
  std::vector<float> out(3);
  run<Graph<Add<Square, Square>, Neg<Square>, Neg<Square>>>(
      {}, {floats(out, {}), floats(out, {}, 1), floats(out, {}, 2)}, {floats(x, {})});
  EXPECT_EQ(out, (std::vector<float>{18, -9, -9}));
  EXPECT_EQ(square_calls, 1);
}

TEST(Graphs, LeavesAreKnownByTheirNumbersAndNotByTheirOrder) {
  using Reversed = Graph<Sub<Mul<Y, Scalar<1>>, Mul<X, Cast<float, Scalar<0, int32_t>>>>>;
  std::vector<float> values{1, 10, 0};
  run<Reversed>({}, {floats(values, {1}, 2)}, {floats(values, {1}), floats(values, {1}, 1)}, 2,
                0.5);
  EXPECT_EQ(values[2], 3);
}

TEST(Graphs, AGraphWithoutInputsFills) {
  for (const Backend backend : backends()) {
    std::vector<float> out(37);
    run_on<Graph<Scalar<0>>>(backend, {floats(out, {37})}, 4);
    EXPECT_EQ(out, std::vector<float>(37, 4));
  }
}

TEST(Graphs, OutputsMayReplaceInputsAtEveryLength) {
  for (const Backend backend : backends()) {
    for (const int64_t length : {1, 2, 3, 4, 5, 15, 16, 17, 63, 511, 512, 1023, 1024, 1025, 2051}) {
      std::vector<float> x = counting(length, 1);
      std::vector<float> y = counting(length, 5000);
      const Tensor x_view = floats(x, {length});
      const Tensor y_view = floats(y, {length});
      run_on<SumAndDifference>(backend, {y_view, x_view, x_view, y_view}, -1);
      ASSERT_EQ(y, std::vector<float>(length, -4999));
      ASSERT_EQ(x, y);
    }
  }
}

TEST(Graphs, AProductIsRoundedBeforeItIsAdded) {
  for (const Backend backend : backends()) {
    std::vector<float> x(100, -1 - 0x1p-11F);
    std::vector<float> y(100, 1 + 0x1p-12F);
    const Tensor x_view = floats(x, {100});
    const Tensor y_view = floats(y, {100});
    run_on<SumAndDifference>(backend, {x_view, y_view, x_view, y_view}, 1 + 0x1p-12F);
    EXPECT_EQ(x, std::vector<float>(100, 0));  // an FMA leaves 2^-24
  }
}

// A view with its dimensions in any order, padded, stepped or reversed. An input also broadcasts.
struct RandomView {
  std::vector<float> memory;
  Tensor view;

  RandomView(std::mt19937& random, const std::vector<int64_t>& shape, bool is_input, bool tidy) {
    const auto one_in = [&](unsigned n) { return random() % n == 0; };
    const size_t dropped = is_input && one_in(4) ? random() % (shape.size() + 1) : 0;
    view.dtype = ROPEKIT_FLOAT32;
    view.ndim = static_cast<int32_t>(shape.size() - dropped);
    std::vector<int> order(view.ndim);
    std::iota(order.rbegin(), order.rend(), 0);
    if (!tidy) std::shuffle(order.begin(), order.end(), random);
    int64_t size = tidy ? 1 : 1 + random() % 2;
    int64_t first = tidy ? 0 : random() % 4;
    for (const int dim : order) {
      view.shape[dim] = is_input && one_in(5) ? 1 : shape[dim + dropped];
      view.strides[dim] = !tidy && one_in(4) ? -size : size;
      if (view.strides[dim] < 0) first += size * (view.shape[dim] - 1);
      size *= view.shape[dim];
      if (one_in(2)) size += 4 - size % 4;
    }
    memory = counting(size + 3, static_cast<float>(random() % 1000));
    view.data = memory.data() + first;
  }

  // The place in memory of the output's n-th element, in row-major order.
  [[nodiscard]] int64_t place(const std::vector<int64_t>& shape, int64_t n) const {
    int64_t result = static_cast<float*>(view.data) - memory.data();
    for (int back = 1; back <= view.ndim; ++back) {
      const int64_t size = shape[shape.size() - back];
      result += n % size % view.shape[view.ndim - back] * view.strides[view.ndim - back];
      n /= size;
    }
    return result;
  }
};

TEST(Graphs, StridedAndBroadcastOperandsWriteOnlyTheirOwnElements) {
  std::mt19937 random(7);
  int wide_plans = 0;
  for (int trial = 0; trial < 400; ++trial) {
    std::vector<int64_t> shape(trial % (ROPEKIT_MAX_DIMS + 1));
    for (int64_t& size : shape) size = 1 + random() % (shape.size() > 4 ? 3 : 6);
    if (!shape.empty()) shape.back() = 1 + random() % (shape.size() > 2 ? 18 : 700);
    const int64_t count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    const bool tidy = trial % 2 == 0;
    const RandomView x(random, shape, true, tidy);
    const RandomView y(random, shape, true, tidy);
    for (const Backend backend : backends()) {
      const RandomView sum(random, shape, false, tidy);
      const RandomView difference(random, shape, false, tidy);
      std::vector<float> wanted_sum = sum.memory;
      std::vector<float> wanted_difference = difference.memory;
      for (int64_t n = 0; n < count; ++n) {
        const float a = x.memory[x.place(shape, n)];
        const float b = y.memory[y.place(shape, n)];
        wanted_sum[sum.place(shape, n)] = a + b * 2;
        wanted_difference[difference.place(shape, n)] = a - b;
      }
      const int lanes =
          run_on<SumAndDifference>(backend, {sum.view, difference.view, x.view, y.view}, 2);
      wide_plans += static_cast<int>(backend == Backend::gpu_plan && lanes > 1);
      ASSERT_EQ(sum.memory, wanted_sum) << "trial " << trial;
      ASSERT_EQ(difference.memory, wanted_difference) << "trial " << trial;
    }
  }
  EXPECT_GT(wide_plans, 20);
}

TEST(Graphs, ThreadsShareALargeCallAcrossRowEnds) {
  ASSERT_EQ(ropekit_set_num_threads(3), ROPEKIT_OK);
  std::vector<float> x = counting(size_t{1001} * 1003, 0);
  std::vector<float> y = counting(1003, 0);
  std::vector<float> difference(x.size());
  run<SumAndDifference>({}, {floats(x, {1001, 1003}), floats(difference, {1001, 1003})},
                        {floats(x, {1001, 1003}), floats(y, {1003})}, 1);
  ropekit_set_num_threads(0);
  for (size_t i = 0; i < x.size(); ++i) {
    ASSERT_EQ(x[i], i + i % 1003);
    ASSERT_EQ(difference[i], i - i % 1003);
  }
}

TEST(Graphs, TheGpuMovesSixteenBytesOfAnyDenseAlignedOperands) {
  std::vector<float> memory(400);
  using Negate = Graph<Neg<X>>;
  const auto plan = [](const Tensor& x) { return run_on<Negate>(Backend::gpu_plan, {x, x}); };
  EXPECT_EQ(plan(floats(memory, {3, 7, 5})), 4);
  EXPECT_EQ(plan(Tensor::strided(memory.data(), DType::float32, {3, 7, 5}, {1, 15, 3})), 4);
  EXPECT_EQ(plan(floats(memory, {3, 7, 5}, 1)), 1);
}

TEST(Graphs, TheGpuDividesExactlyBeyond32Bits) {
  for (const int64_t divisor : {1L, 3L, 1L << 31, (1L << 32) + 1, 1000000000039L}) {
    for (const int64_t value : {0L, divisor - 1, divisor, 77777 * divisor - 1, 77777 * divisor}) {
      EXPECT_EQ(detail::divide(value, divisor, UINT64_MAX / divisor), value / divisor);
    }
  }
}

// The Python tests check the values of muls. This one extends them to every back end.
template <class Muls>
void check_same_bits(DType type, int64_t element_bytes) {
  std::mt19937 random(3);
  std::vector<uint16_t> x(0x10000);
  std::iota(x.begin(), x.end(), 0);
  std::shuffle(x.begin(), x.end(), random);
  const int64_t count = 2 * std::ssize(x) / element_bytes - 1;
  for (const float scalar : {0.5F, -3.3F, 1e-4F}) {
    std::vector<uint16_t> wanted;
    for (const Backend backend : backends()) {
      std::vector<uint16_t> out(x.size());
      run_on<Muls>(backend, {Tensor(out.data(), type, {count}), Tensor(x.data(), type, {count})},
                   scalar);
      if (wanted.empty()) wanted = out;
      ASSERT_TRUE(out == wanted) << "back end " << static_cast<int>(backend);
    }
  }
}

TEST(Graphs, MulsGivesTheSameBitsOnEveryBackEnd) {
  namespace graphs = ropekit::compat::graphs;
  check_same_bits<graphs::MulsFloat<Float16>>(DType::float16, 2);
  check_same_bits<graphs::MulsFloat<BFloat16>>(DType::bfloat16, 2);
  check_same_bits<graphs::MulsInt16>(DType::int16, 2);
  check_same_bits<graphs::MulsInt32>(DType::int32, 4);
  check_same_bits<graphs::MulsInt64>(DType::int64, 8);
  check_same_bits<graphs::MulsComplex<Float16>>(DType::complex32, 4);
  check_same_bits<graphs::MulsComplex<float>>(DType::complex64, 8);
}

TEST(Graphs, NoElementsIsNoWork) {
  const Tensor empty(nullptr, DType::float32, {0, 5});
  EXPECT_NO_THROW(run<SumAndDifference>({}, {empty, empty}, {empty, empty}, 1));
}

TEST(Graphs, BadOperandsAreRefusedByNameAndNothingChanges) {
  std::vector<float> memory = counting(32, 0);
  const Tensor a = floats(memory, {2, 4});
  const Tensor b = floats(memory, {2, 4}, 8);
  const Tensor c = floats(memory, {2, 4}, 16);
  const auto error = [&](const Tensor& second_output, const Tensor& second_input,
                         Stream stream = {}) {
    return refusal([&] {
      run<SumAndDifference>(stream, {a, second_output}, {a, second_input}, 1);
    });
  };
  const auto strided = [&](Tensor::Sizes strides) {
    return Tensor::strided(b.data, DType::float32, {2, 4}, strides);
  };
  EXPECT_TRUE(mentions(error(b, {}), "input 1 must be given"));
  EXPECT_TRUE(mentions(error(b, {c.data, DType::int32, {2, 4}}), "input 1 must be float32"));
  EXPECT_TRUE(mentions(error(b, {nullptr, DType::float32, {2, 4}}), "input 1 must not be null"));
  EXPECT_TRUE(mentions(error(b, floats(memory, {3}, 16)), "input 1 must broadcast to"));
  EXPECT_TRUE(mentions(error(b, floats(memory, {1, 2, 4}, 16)), "input 1 must broadcast to"));
  EXPECT_TRUE(mentions(error(floats(memory, {4}, 8), c), "output 1 must have the shape"));
  EXPECT_TRUE(mentions(error(floats(memory, {2, -4}, 8), c), "negative"));
  EXPECT_TRUE(mentions(error(a, c), "must not overlap output 0"));
  EXPECT_TRUE(mentions(error(b, floats(memory, {2, 4}, 9)), "must not overlap input 1"));
  EXPECT_TRUE(mentions(error(b, floats(memory, {4}, 8)), "must not overlap input 1"));
  EXPECT_TRUE(mentions(error(b, strided({1, 2})), "must not overlap input 1"));
  EXPECT_TRUE(mentions(error(strided({0, 1}), c), "expanded"));
  EXPECT_TRUE(mentions(error(b, {c.data, DType::float32, {4}, ropekit::cuda_device()}), "device"));
  EXPECT_TRUE(mentions(error(b, c, {ropekit::cuda_device(), nullptr}), "stream"));
  EXPECT_EQ(memory, counting(32, 0));
}

TEST(Graphs, WithoutNvccGpuTensorsAreRefused) {
  float value = 0;
  const Tensor x(&value, DType::float32, {1}, ropekit::cuda_device());
  EXPECT_TRUE(mentions(refusal([&] { run<Graph<Neg<X>>>({}, {x}, {x}); }), "nvcc"));
}

}  // namespace
