// Every code of the 16-bit types through the kernels' conversions, and float32 at every boundary
// between two narrower values.
#include <gtest/gtest.h>

#include "engine/backends.hpp"

namespace ropekit::test {
namespace {

constexpr int64_t kCodes = 1 << 16;
constexpr int64_t kHeadSize = 128;

void fill_with_every_code(Case& test, const ropekit_tensor& tensor) {
  uint16_t code = 0;
  for_each_index(tensor, [&](const Index& index) {
    store_as(test.memory.at(offset_of(tensor, index)), code++);
  });
}

// For each code of `narrow`: the midpoint to its neighbour, and the float32 on either side of that.
void fill_with_near_ties(Case& test, const ropekit_tensor& tensor, int32_t narrow) {
  const NarrowFormat format = NarrowFormat::of(narrow);
  uint32_t next = 0;
  test.memory.fill(tensor, [&] {
    const uint32_t number = next++;
    const double value = format.decode(number / 3 % (2 * format.sign));
    if (!std::isfinite(value)) return value;
    const double half_step = std::ldexp(0.5, format.exponent_of(value) - format.mantissa_bits);
    const auto tie = static_cast<float>(value + std::copysign(half_step, value));
    return double{std::nextafter(tie, std::array{-HUGE_VALF, tie, HUGE_VALF}[number % 3])};
  });
}

// One token of cos and sin, and q with `heads` heads.
Case plain_case(int32_t dtype, int64_t heads, double cos, ropekit_device device) {
  Case test{.window = {.blocks = 1, .rotary_dim = kHeadSize}};
  ropekit_tables& tables = test.arguments.tables;
  test.arguments.call.q = test.add_dense(dtype, {1, heads, kHeadSize}, device);
  tables.cos = test.add_dense(ROPEKIT_FLOAT32, {1, kHeadSize}, device);
  tables.sin = test.add_dense(ROPEKIT_FLOAT32, {1, kHeadSize}, device);
  test.memory.fill(test.arguments.call.q, [] { return 0; });
  test.memory.fill(tables.cos, [=] { return cos; });
  test.memory.fill(tables.sin, [] { return 0; });
  return test;
}

// The values in v go to the cache with no arithmetic in between.
Case store_case(int32_t dtype, int64_t values, int32_t cached, ropekit_device device) {
  Case test = plain_case(dtype, 1, 1, device);
  ropekit_store& store = test.arguments.store;
  test.arguments.call.k = test.add_dense(dtype, {1, 0, kHeadSize}, device);
  store.k_cache = test.add_dense(cached, {1, 1, 0, kHeadSize}, device);
  store.v = test.add_dense(dtype, {1, values / kHeadSize, kHeadSize}, device);
  store.v_cache = test.add_dense(cached, {1, 1, values / kHeadSize, kHeadSize}, device);
  store.slots = test.add_dense(ROPEKIT_INT32, {1}, device);
  store.k_scale = store.v_scale = 1;
  test.memory.set(store.slots, {}, 0);
  return test;
}

class Conversions : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    backend_ = GetParam() == "Cpu"   ? cpu_backend()
               : GetParam() == "Gpu" ? gpu_backend()
                                     : host_runner_backend();
    if (!backend_) GTEST_SKIP() << "needs an NVIDIA GPU";
  }
  [[nodiscard]] ropekit_device device() const { return backend_->device(); }
  void check(const Case& test) { EXPECT_EQ(complaint_about(test, *backend_), "") << test; }

 private:
  std::unique_ptr<Backend> backend_;
};

TEST_P(Conversions, Every16BitValueReachesEveryCacheType) {
  for (const int32_t dtype : {ROPEKIT_BFLOAT16, ROPEKIT_FLOAT16}) {
    for (const int32_t cached : {ROPEKIT_FLOAT8_E4M3, ROPEKIT_FLOAT8_E5M2, ROPEKIT_BFLOAT16,
                                 ROPEKIT_FLOAT16, ROPEKIT_FLOAT32, ROPEKIT_FLOAT64}) {
      Case test = store_case(dtype, kCodes, cached, device());
      fill_with_every_code(test, test.arguments.store.v);
      check(test);
    }
  }
}

TEST_P(Conversions, Float32RoundsToNearestEvenAtEveryBoundary) {
  for (const int32_t cached :
       {ROPEKIT_FLOAT8_E4M3, ROPEKIT_FLOAT8_E5M2, ROPEKIT_BFLOAT16, ROPEKIT_FLOAT16}) {
    const int64_t codes = int64_t{2} * NarrowFormat::of(cached).sign;
    Case test = store_case(ROPEKIT_FLOAT32, 3 * codes, cached, device());
    fill_with_near_ties(test, test.arguments.store.v, cached);
    check(test);
  }
}

// Each code has zero for a partner. The factors make ties, subnormals and overflows.
TEST_P(Conversions, Every16BitValueSurvivesARotation) {
  for (const int32_t dtype : {ROPEKIT_BFLOAT16, ROPEKIT_FLOAT16}) {
    for (const double cos : {1.0, 1.5, -0.0013}) {
      Case test = plain_case(dtype, 2 * kCodes / kHeadSize, cos, device());
      fill_with_every_code(test, slice(test.arguments.call.q, 2, 0, kHeadSize / 2));
      check(test);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Conversions, testing::Values("Cpu", "HostRunner", "Gpu"),
                         [](const auto& instance) { return instance.param; });

}  // namespace
}  // namespace ropekit::test
