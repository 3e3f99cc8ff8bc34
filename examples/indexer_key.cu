// The key of DeepSeek-V3.2's indexer in one pass: LayerNorm, a rotation of the first 64 channels, a
// Hadamard transform, and FP8 with a scale of its own, written to a paged cache.
#include <cuda_fp8.h>

#include <ropekit/device.hpp>

#include "gpu_example.hpp"

namespace rk = ropekit::device;

constexpr int kSize = 128, kRotaryDim = 64, kPageSize = 64;
constexpr int kPairs = 2, kCount = 2 * kPairs;  // for each of a warp's 32 lanes
constexpr float kEps = 1e-6F, kLargestFp8 = 448;

struct Page {
  __nv_fp8_e4m3 keys[kPageSize][kSize];
  float scales[kPageSize];
};

// One warp for each token. Lanes 0 to 15 hold the window, and the others the rest in the same way.
__global__ void store_key(const __grid_constant__ rk::Frequencies frequencies,
                          const __nv_bfloat16* keys, const float* weight, const float* bias,
                          const int64_t* positions, const int32_t* slots, rk::Divider page_size,
                          Page* cache) {
  const int token = blockIdx.x, lane = threadIdx.x, start = lane / 16 * kRotaryDim;
  const auto own =
      rk::Fragment<float, kPairs>::offsets(rk::Pairing::half, lane % 16, kRotaryDim / 2);
  float x[kCount], weights[kCount], biases[kCount];
  rk::Fragment<__nv_bfloat16, kPairs>::load(keys + token * kSize + start, own).unpack(x);
  rk::Fragment<float, kPairs>::load(weight + start, own).unpack(weights);
  rk::Fragment<float, kPairs>::load(bias + start, own).unpack(biases);

  const rk::NormGroup<float> group{1.F / kSize, kEps};
  const float mean = group.mean(rk::sum_across_lanes(rk::sum(x, rk::Pairing::half), 32));
  for (float& value : x) value -= mean;
  const float inverse_rms =
      group.inverse_rms(rk::sum_across_lanes(rk::sum_of_squares(x, rk::Pairing::half), 32));
  for (int i = 0; i < kCount; ++i) x[i] = rk::normalize(x[i], inverse_rms, weights[i]) + biases[i];

  if (start == 0) {
    rk::rotate(x, rk::Pairing::half, [&](int pair) {
      return rk::rotation_by(
          rk::cos_sin_at<__nv_fp8_e4m3>(frequencies, lane * kPairs + pair, positions[token]));
    });
  }

  // One butterfly for each bit of a channel's number: two within the lane, and five across lanes.
  const float even = x[0] + x[1], odd = x[0] - x[1], far_even = x[2] + x[3], far_odd = x[2] - x[3];
  x[0] = even + far_even, x[1] = odd + far_odd, x[2] = even - far_even, x[3] = odd - far_odd;
  float largest = 1e-4F;
  for (float& value : x) {
    for (int bit = 1; bit < 32; bit *= 2)
      value = __shfl_xor_sync(~0U, value, bit) + ((lane & bit) != 0 ? -value : value);
    value *= rsqrtf(kSize);
    largest = fmaxf(largest, fabsf(value));
  }
  for (int bit = 1; bit < 32; bit *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, bit));

  const float scale = largest / kLargestFp8;
  const auto [page, row] = rk::page_and_row(page_size, slots[token]);
  rk::quantize<__nv_fp8_e4m3>(x, rk::Scale<float>(scale)).store(cache[page].keys[row] + start, own);
  if (lane == 0) cache[page].scales[row] = scale;
}

// In float64, with the Hadamard matrix written out.
std::vector<double> exact_key(std::vector<double> x, const float* weight, const float* bias,
                              double position) {
  double mean = 0, variance = 0;
  for (const double value : x) mean += value / kSize;
  for (const double value : x) variance += (value - mean) * (value - mean) / kSize;
  for (int i = 0; i < kSize; ++i)
    x[i] = (x[i] - mean) / std::sqrt(variance + kEps) * weight[i] + bias[i];
  rotate_exactly(x, kRotaryDim, 1e4, position);
  std::vector<double> result(kSize);
  for (int i = 0; i < kSize; ++i) {
    for (int j = 0; j < kSize; ++j)
      result[i] += (__builtin_parity(i & j) != 0 ? -x[j] : x[j]) / std::sqrt(kSize);
  }
  return result;
}

int main() {
  if (!has_gpu()) return kSkipped;
  constexpr int kTokens = 100;
  const auto* keys = random_array<__nv_bfloat16>(kTokens * kSize, 3);
  const auto* weight = random_array<float>(kSize, 1);
  const auto* bias = random_array<float>(kSize);
  auto* positions = shared_array<int64_t>(kTokens);
  auto* slots = shared_array<int32_t>(kTokens);
  auto* cache = shared_array<Page>(2);
  for (int token = 0; token < kTokens; ++token)
    positions[token] = 1601 * token, slots[token] = 37 * token % (2 * kPageSize);

  store_key<<<kTokens, 32>>>(frequencies_for(kRotaryDim, 1e4), keys, weight, bias, positions, slots,
                             rk::Divider::by(kPageSize), cache);
  check(cudaDeviceSynchronize());

  for (int token = 0; token < kTokens; ++token) {
    const std::vector<double> exact =
        exact_key(in_float64(keys + token * kSize, kSize), weight, bias, positions[token]);
    const Page& page = cache[slots[token] / kPageSize];
    const int row = slots[token] % kPageSize;
    for (int i = 0; i < kSize; ++i) {
      const double stored = float(page.keys[row][i]) * page.scales[row];
      check(std::abs(stored - exact[i]) <= std::abs(exact[i]) / 16 + page.scales[row] / 256,
            "a key is off by more than its rounding to FP8");
    }
  }
  std::printf("%d keys agree with float64 to within their rounding to FP8\n", kTokens);
}
