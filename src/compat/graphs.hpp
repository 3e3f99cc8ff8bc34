// Ascend's element-wise operators, declared as graphs.
#pragma once

#include "ropekit/elementwise.hpp"

namespace ropekit::compat::graphs {

using elementwise::Add, elementwise::Bind, elementwise::Cast, elementwise::Mul, elementwise::Neg;
using elementwise::BFloat16, elementwise::Complex, elementwise::Float16, elementwise::Round;
using elementwise::Graph, elementwise::Input, elementwise::Scalar;

// ---- muls: cast_out(cast_in(x) * scalar) ----

template <class T, Round in = Round::none, class Wide = float>
using Scaled = Mul<Cast<Wide, Input<0, T>, in>, Scalar<0>>;

// Ascend's cast to int16 goes toward zero and wraps. Only an infinity gives the type's limit.
struct WrapToInt16 {
  ROPEKIT_OPERATION int16_t operator()(float value) const {
    namespace detail = elementwise::detail;
    const auto bits = detail::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & detail::kMagnitudeBits;
    // The value is significand * 2^(exponent - 150). Shifts that leave nothing in 16 bits are cut
    // short, which also makes NaN 0.
    const auto exponent = static_cast<int32_t>(magnitude >> 23);
    const int32_t up = exponent < 150 ? 0 : exponent > 166 ? 16 : exponent - 150;
    const int32_t down = exponent > 150 ? 0 : exponent < 126 ? 24 : 150 - exponent;
    const uint32_t whole = (((magnitude & 0x7fffffU) | 0x800000U) >> down) << up;
    const uint32_t negative = bits >> 31;
    return static_cast<int16_t>(detail::blend(magnitude == detail::kInfinityBits,
                                              0x7fffU + negative, negative != 0 ? -whole : whole));
  }
};

template <class T, class Wide = float>
using MulsFloat = Graph<Cast<T, Scaled<T, Round::none, Wide>, Round::ties_to_even>>;
template <class Part>
using MulsComplex = MulsFloat<Complex<Part>, Complex<float>>;
using MulsInt16 = Graph<Bind<WrapToInt16, Scaled<int16_t>>>;
using MulsInt32 = Graph<Cast<int32_t, Scaled<int32_t, Round::ties_away>, Round::toward_zero>>;
using MulsInt64 = Graph<Cast<int64_t, Scaled<int64_t, Round::ties_away>, Round::ties_away>>;

// ---- The four steps of apply_rope_manual, on bfloat16 ----

template <int k>
using Operand = Cast<float, Input<k, BFloat16>>;
template <class Node>
using Rounded = Graph<Cast<BFloat16, Node, Round::ties_to_even>>;

using Negate = Rounded<Neg<Operand<0>>>;
using Copy = Graph<Input<0, BFloat16>>;
using Multiply = Rounded<Mul<Operand<0>, Operand<1>>>;
using AddProduct = Rounded<Add<Operand<0>, Mul<Operand<1>, Operand<2>>>>;

}  // namespace ropekit::compat::graphs
