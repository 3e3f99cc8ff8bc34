// Decode attention over a cache of keys that were never rotated. The kernel rotates q and each key
// as it loads them, so tokens can be dropped or moved by changing their positions alone.
#include <ropekit/device.hpp>

#include "gpu_example.hpp"

namespace rk = ropekit::device;

constexpr int kHeadSize = 128;
constexpr int kPairs = 2;  // for each of a warp's 32 lanes
using Fragment = rk::Fragment<__nv_bfloat16, kPairs>;
using Values = float[2 * kPairs];

__device__ void load_rotated(const __nv_bfloat16* head, const rk::Frequencies& frequencies,
                             int64_t position, Values& values) {
  Fragment::load(head, Fragment::offsets(rk::Pairing::half, threadIdx.x, kHeadSize / 2))
      .unpack(values);
  rk::rotate(values, rk::Pairing::half, [&](int pair) {
    return rk::rotation_by(
        rk::cos_sin_at<__nv_bfloat16>(frequencies, threadIdx.x * kPairs + pair, position));
  });
}

// One warp for each head. Keys and values are [tokens, heads, kHeadSize], and q is the last token.
__global__ void attend(const __grid_constant__ rk::Frequencies frequencies, const __nv_bfloat16* q,
                       const __nv_bfloat16* keys, const __nv_bfloat16* values,
                       const int64_t* positions, int tokens, __nv_bfloat16* out) {
  const rk::ChannelOffsets own = Fragment::offsets(rk::Pairing::half, threadIdx.x, kHeadSize / 2);
  Values query, key, value, result = {};
  load_rotated(q + blockIdx.x * kHeadSize, frequencies, positions[tokens - 1], query);

  float largest = -INFINITY, total = 0;  // of the online softmax
  for (int token = 0; token < tokens; ++token) {
    const size_t row = (size_t{gridDim.x} * token + blockIdx.x) * kHeadSize;
    load_rotated(keys + row, frequencies, positions[token], key);
    Fragment::load(values + row, own).unpack(value);
    const float dot = rk::tree_sum<2 * kPairs>([&](int i) { return query[i] * key[i]; });
    const float score = rk::sum_across_lanes(dot, 32) * rsqrtf(kHeadSize);
    const float decay = expf(largest - fmaxf(largest, score));
    largest = fmaxf(largest, score);
    const float weight = expf(score - largest);
    total = total * decay + weight;
    for (int i = 0; i < 2 * kPairs; ++i) result[i] = result[i] * decay + weight * value[i];
  }
  rk::quantize<__nv_bfloat16>(result, rk::Scale<float>(total))
      .store(out + blockIdx.x * kHeadSize, own);
}

int main() {
  if (!has_gpu()) return kSkipped;
  constexpr int kHeads = 4, kTokens = 300;
  constexpr double kTheta = 1e6;
  const auto* q = random_array<__nv_bfloat16>(kHeads * kHeadSize);
  const auto* keys = random_array<__nv_bfloat16>(kTokens * kHeads * kHeadSize);
  const auto* values = random_array<__nv_bfloat16>(kTokens * kHeads * kHeadSize);
  auto* positions = shared_array<int64_t>(kTokens);
  auto* out = shared_array<__nv_bfloat16>(kHeads * kHeadSize);
  for (int token = 0; token < kTokens; ++token)
    positions[token] = token < 4 ? token : 1'000'000 + token;

  attend<<<kHeads, 32>>>(frequencies_for(kHeadSize, kTheta), q, keys, values, positions, kTokens,
                         out);
  check(cudaDeviceSynchronize());

  double worst = 0;
  for (int head = 0; head < kHeads; ++head) {
    std::vector<double> query = in_float64(q + head * kHeadSize, kHeadSize), sum(kHeadSize);
    rotate_exactly(query, kHeadSize, kTheta, positions[kTokens - 1]);
    double total = 0;
    for (int token = 0; token < kTokens; ++token) {
      const int row = (token * kHeads + head) * kHeadSize;
      std::vector<double> key = in_float64(keys + row, kHeadSize);
      rotate_exactly(key, kHeadSize, kTheta, positions[token]);
      double score = 0;
      for (int i = 0; i < kHeadSize; ++i) score += query[i] * key[i] / std::sqrt(kHeadSize);
      total += std::exp(score);
      for (int i = 0; i < kHeadSize; ++i)
        sum[i] += std::exp(score) * __bfloat162float(values[row + i]);
    }
    for (int i = 0; i < kHeadSize; ++i) {
      const double exact = sum[i] / total;
      const double error = std::abs(__bfloat162float(out[head * kHeadSize + i]) - exact) /
                           (std::abs(exact) / 256 + 1e-5);
      worst = error <= worst ? worst : error;
      check(error <= 1, "the result differs from float64 attention by more than its rounding");
    }
  }
  std::printf("the largest error is %.2f of one rounding to bfloat16\n", worst);
}
