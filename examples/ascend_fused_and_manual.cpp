// Rotates one layer of Qwen3-235B with Ascend's fused and manual forms, and compares them.
#include <bit>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "ropekit/compat/ascend.hpp"

namespace {

constexpr int64_t kTokens = 5, kQueryHeads = 64, kKeyHeads = 4, kHeadSize = 128;
using BFloat16s = std::vector<uint16_t>;

uint16_t truncated(double value) {
  return std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16;
}
double widened(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

BFloat16s random_heads(int64_t heads) {
  std::mt19937 generator(heads);
  std::normal_distribution<double> normal;
  BFloat16s values(kTokens * heads * kHeadSize);
  for (uint16_t& value : values) value = truncated(normal(generator));
  return values;
}

double relative_l2(const BFloat16s& values, const BFloat16s& reference) {
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    difference += std::pow(widened(values[i]) - widened(reference[i]), 2);
    size += std::pow(widened(reference[i]), 2);
  }
  return std::sqrt(difference / size);
}

}  // namespace

int main() try {
  BFloat16s cos;
  BFloat16s sin;
  for (int position = 0; position < kTokens; ++position) {
    for (int channel = 0; channel < kHeadSize; ++channel) {
      const int pair = channel % (int{kHeadSize} / 2);
      const double angle = position * std::pow(1e6, -2.0 * pair / kHeadSize);
      cos.push_back(truncated(std::cos(angle)));
      sin.push_back(truncated(std::sin(angle)));
    }
  }
  BFloat16s q_fused = random_heads(kQueryHeads);
  BFloat16s k_fused = random_heads(kKeyHeads);
  BFloat16s q_manual = q_fused;
  BFloat16s k_manual = k_fused;
  BFloat16s scratch(q_manual.size());

  // For pointers to GPU memory, give {ropekit::cuda_device(0), your_cuda_stream}.
  const ropekit::Stream stream{};
  namespace ascend = ropekit::compat::ascend;
  ascend::apply_rope_fused(stream, q_fused.data(), 1, kTokens, kQueryHeads, kHeadSize,
                           k_fused.data(), kKeyHeads, cos.data(), sin.data());
  ascend::apply_rope_manual(stream, q_manual.data(), 1, kTokens, kQueryHeads, kHeadSize,
                            k_manual.data(), kKeyHeads, cos.data(), sin.data(), scratch.data());

  const double q_difference = relative_l2(q_manual, q_fused);
  const double k_difference = relative_l2(k_manual, k_fused);
  std::printf("manual against fused, relative L2: q %.2e, k %.2e\n", q_difference, k_difference);
  return q_difference < 1e-2 && k_difference < 1e-2 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
