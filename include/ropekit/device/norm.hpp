// RMS norm and LayerNorm, forward and backward. The values that one norm spans are a norm group.
//
// A head's sum is a balanced tree over its pairs, first within a thread and then across lanes. So
// it has the same bits however many pairs a thread holds.
#pragma once

#include "ropekit/device/fragment.hpp"

namespace ropekit::device {

// term(first) + ... + term(first + kCount - 1), as a balanced tree. With a deduced return type,
// nvcc would instantiate it for the host too, and refuse a lambda from device code.
template <int kCount, class Term>
ROPEKIT_INLINE auto tree_sum(const Term& term, int first = 0) -> decltype(term(first)) {
  if constexpr (kCount == 1) {
    return term(first);
  } else {
    return tree_sum<kCount / 2>(term, first) +
           tree_sum<kCount - kCount / 2>(term, first + kCount / 2);
  }
}

// These two take an unpacked Fragment. The pairing sets only the order of the sum.
template <class Value, int kCount>
ROPEKIT_INLINE Value sum(const Value (&values)[kCount], Pairing pairing) {
  return tree_sum<kCount / 2>([&](int index) {
    const Pair<Value> pair = pair_of(values, pairing, index);
    return pair.x + pair.y;
  });
}

template <class Value, int kCount>
ROPEKIT_INLINE Value sum_of_squares(const Value (&values)[kCount], Pairing pairing) {
  return tree_sum<kCount / 2>([&](int index) {
    const Pair<Value> pair = pair_of(values, pairing, index);
    return detail::multiply_add(pair.x, pair.x, detail::multiply(pair.y, pair.y));
  });
}

#if defined(__CUDACC__)
// Replaces each value by its sum over a run of `lanes` lanes: a power of two, aligned in the warp.
// All lanes of `mask` must call this together.
template <int kCount, class Value>
__device__ __forceinline__ void sum_across_lanes(Value* values, uint32_t lanes,
                                                 uint32_t mask = ~0U) {
#pragma unroll
  for (uint32_t distance = 1; distance < 32; distance *= 2) {
    if (distance >= lanes) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += __shfl_xor_sync(mask, values[i], distance);
  }
}

template <class Value>
__device__ __forceinline__ Value sum_across_lanes(Value value, uint32_t lanes,
                                                  uint32_t mask = ~0U) {
  sum_across_lanes<1>(&value, lanes, mask);
  return value;
}
#endif

// What a group's sums are turned into its statistics with. LayerNorm is an RMS norm of the values
// less their mean. It takes two sums, since E[x^2] - E[x]^2 cancels where the mean is large.
template <class Scalar>
struct NormGroup {
  Scalar inverse_size;  // 1 / the number of values
  Scalar eps;

  [[nodiscard]] ROPEKIT_INLINE Scalar mean(Scalar sum) const {
    return detail::multiply(sum, inverse_size);
  }

  [[nodiscard]] ROPEKIT_INLINE Scalar inverse_rms(Scalar sum_of_squares) const {
#if defined(__CUDA_ARCH__)
    return ::rsqrt(mean(sum_of_squares) + eps);
#else
    return 1 / std::sqrt(mean(sum_of_squares) + eps);
#endif
  }
};

// x / rms * weight. `round` meets the value before the weight does, as in Llama's RMSNorm.
template <class Value, class Scalar, class Round>
ROPEKIT_INLINE Value normalize(Value x, Scalar inverse_rms, Value weight, const Round& round) {
  return detail::multiply(round(detail::multiply(x, inverse_rms)), weight);
}

template <class Value, class Scalar>
ROPEKIT_INLINE Value normalize(Value x, Scalar inverse_rms, Value weight) {
  return detail::multiply(detail::multiply(x, inverse_rms), weight);
}

// The backward pass of `normalize` for one group. For LayerNorm, x is the input less its mean.
template <class Scalar>
struct NormGrad {
  Scalar inverse_rms;
  Scalar projection;  // of the weighted gradient onto x / rms
  Scalar mean_grad;   // 0 for an RMS norm

  // `dot` is the group's sum of grad * weight * x, and LayerNorm's `grad_sum` that of grad *
  // weight.
  ROPEKIT_INLINE static NormGrad of(const NormGroup<Scalar>& group, Scalar sum_of_squares,
                                    Scalar dot, Scalar grad_sum = 0) {
    const Scalar inverse = group.inverse_rms(sum_of_squares);
    return {inverse, group.mean(detail::multiply(dot, inverse)), group.mean(grad_sum)};
  }

  template <class Value>
  [[nodiscard]] ROPEKIT_INLINE Value of_input(Value x, Value grad, Value weight) const {
    using detail::multiply;
    return multiply(
        multiply(grad, weight) - mean_grad - multiply(multiply(x, inverse_rms), projection),
        inverse_rms);
  }

  // One token's term. That of a bias is `grad` itself.
  template <class Value>
  [[nodiscard]] ROPEKIT_INLINE Value of_weight(Value x, Value grad) const {
    return detail::multiply(grad, detail::multiply(x, inverse_rms));
  }
};

}  // namespace ropekit::device
