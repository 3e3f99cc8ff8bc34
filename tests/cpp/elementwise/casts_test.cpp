// Each cast against its definition: pick between the two neighbours of the exact value.
#include <bit>
#include <random>

#include "elementwise/support.hpp"
#include "ropekit/elementwise.hpp"

namespace {

using namespace ropekit::elementwise;
using support::decode;
using Exact = long double;  // holds any int64

template <class Check>
void for_each_mode(const Check& check) {
  check(std::integral_constant<Round, Round::none>{});
  check(std::integral_constant<Round, Round::ties_to_even>{});
  check(std::integral_constant<Round, Round::ties_away>{});
  check(std::integral_constant<Round, Round::toward_zero>{});
}

// To a multiple of `step`.
Exact rounded(Exact value, Exact step, Round mode) {
  const Exact steps = value / step;
  return step * (mode == Round::toward_zero ? std::trunc(steps)
                 : mode == Round::ties_away ? std::round(steps)
                                            : std::rint(steps));
}

// To a float with this many significant bits, whose subnormals are 2^least apart.
Exact rounded_to_digits(Exact value, int digits, int least, Round mode) {
  if (value == 0 || !std::isfinite(value)) return value;
  return rounded(value, std::ldexp(1.0L, std::max(std::ilogb(value) + 1 - digits, least)), mode);
}

testing::AssertionResult same(Exact got, Exact wanted) {
  if (std::isnan(wanted) ? std::isnan(got)
                         : got == wanted && std::signbit(got) == std::signbit(wanted)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << got << " is not " << wanted;
}

// Every sign, exponent and leading fraction, at and around the ties of both 16-bit types.
std::vector<float> tricky_floats() {
  std::vector<float> values;
  for (uint32_t high = 0; high < 0x10000; ++high) {
    for (const uint32_t low :
         {0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xf000}) {
      if (low == 0 || high % 4 != 1) values.push_back(std::bit_cast<float>(high << 16 | low));
    }
  }
  return values;
}

template <class Narrow>
void check_16_bit_float(int fraction_bits, int least, uint16_t largest_bits) {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    const Narrow value{static_cast<uint16_t>(bits)};
    ASSERT_TRUE(
        same(detail::convert<float, Round::none>(value), decode(value.bits, fraction_bits)));
  }
  const Exact largest = decode(largest_bits, fraction_bits);
  const std::vector<float> values = tricky_floats();
  for_each_mode([&](auto mode) {
    for (const float value : values) {
      Exact wanted = rounded_to_digits(value, fraction_bits + 1, least, mode);
      if (std::isfinite(value) && std::abs(wanted) > largest) {
        wanted = std::copysign(mode == Round::toward_zero ? largest : INFINITY, wanted);
      }
      const Narrow got = detail::convert<Narrow, decltype(mode)::value>(value);
      ASSERT_TRUE(same(decode(got.bits, fraction_bits), wanted)) << std::hexfloat << value;
    }
  });
}

TEST(Casts, Float16FollowsEachMode) { check_16_bit_float<Float16>(10, -24, 0x7bff); }
TEST(Casts, BFloat16FollowsEachMode) { check_16_bit_float<BFloat16>(7, -133, 0x7f7f); }

template <class Integer, class Float>
void check_to_integer() {
  using Limits = std::numeric_limits<Integer>;
  std::vector<Float> values{NAN, INFINITY, -INFINITY, 0, 0.49999997F, -0.49999997F};
  for (int exponent = -2; exponent < 70; ++exponent) {
    for (const double step : {-1.5, -1.0, -0.5, -0.25, 0.0, 0.25, 0.5, 0.75, 1.5, 2.5}) {
      const auto value = static_cast<Float>(std::ldexp(1.0, exponent) + step);
      values.insert(values.end(), {value, -value, std::nextafter(value, Float{0})});
    }
  }
  for_each_mode([&](auto mode) {
    for (const Float value : values) {
      const Exact whole = std::clamp<Exact>(rounded(value, 1, mode), Limits::min(), Limits::max());
      ASSERT_EQ((detail::convert<Integer, decltype(mode)::value>(value)),
                std::isnan(value) ? 0 : static_cast<Integer>(whole))
          << value;
    }
  });
}

TEST(Casts, FloatsRoundToIntegersAndSaturate) {
  check_to_integer<int16_t, float>();
  check_to_integer<int32_t, float>();
  check_to_integer<int64_t, float>();
  check_to_integer<int32_t, double>();
  check_to_integer<int64_t, double>();
}

template <class Float, class Integer>
void check_from_integer() {
  constexpr int kDigits = std::numeric_limits<Float>::digits;
  std::vector<Integer> values{0, std::numeric_limits<Integer>::min(),
                              std::numeric_limits<Integer>::max()};
  std::mt19937_64 random(1);
  for (int top = 0; top < std::numeric_limits<Integer>::digits; ++top) {
    const int64_t tie = top >= kDigits ? int64_t{1} << (top - kDigits) : 0;
    const auto any = static_cast<int64_t>(random() % (uint64_t{1} << top));
    for (const int64_t rest : {tie - 1, tie, tie + 1, 3 * tie - 1, 3 * tie, any}) {
      const auto value = static_cast<Integer>((int64_t{1} << top) + rest);
      values.insert(values.end(), {value, static_cast<Integer>(-value)});
    }
  }
  for_each_mode([&](auto mode) {
    for (const Integer value : values) {
      ASSERT_TRUE(same(detail::convert<Float, decltype(mode)::value>(value),
                       rounded_to_digits(value, kDigits, 0, mode)))
          << value;
    }
  });
}

TEST(Casts, IntegersRoundToFloats) {
  check_from_integer<float, int16_t>();
  check_from_integer<float, int32_t>();
  check_from_integer<float, int64_t>();
  check_from_integer<double, int64_t>();
}

TEST(Casts, NarrowingAnIntegerSaturates) {
  EXPECT_EQ((detail::convert<int16_t, Round::none>(int64_t{1} << 40)), 32767);
  EXPECT_EQ((detail::convert<int16_t, Round::none>(-40000)), -32768);
  EXPECT_EQ((detail::convert<int64_t, Round::none>(int16_t{-5})), -5);
}

TEST(Casts, ModesHaveTheVendorsNumbers) {
  std::vector<int> numbers;
  for_each_mode([&](auto mode) { numbers.push_back(static_cast<int>(mode())); });
  EXPECT_EQ(numbers, (std::vector{0, 1, 4, 5}));
}

}  // namespace
