// An engine's own CUTLASS GEMM, with ropekit's epilogue in place of CUTLASS's. One kernel then
// projects, normalises q and k, rotates them, and writes k and v to a paged cache.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <ropekit/epilogue.hpp>

#include "gpu_example.hpp"

namespace rk = ropekit::device;
namespace epilogue = ropekit::epilogue;

constexpr int kHeadSize = 128;
constexpr int kQHeads = 3;
constexpr int kKHeads = 1;
constexpr int kChannels = (kQHeads + 2 * kKHeads) * kHeadSize;
constexpr int kHidden = 256;
constexpr int kTokens = 200;
constexpr int kPageSize = 16;
constexpr int kSlots = 256;
constexpr float kEps = 1e-6F;
constexpr double kTheta = 1e6;

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, cutlass::bfloat16_t,
    cutlass::layout::RowMajor, 8, cutlass::bfloat16_t, cutlass::layout::ColumnMajor, 8, float,
    cute::Shape<cute::_64, cute::_128, cute::_64>, cute::Shape<cute::_1, cute::_1, cute::_1>,
    cutlass::gemm::collective::StageCount<4>,
    cutlass::gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;
using Qkv = epilogue::Qkv<__nv_bfloat16, kHeadSize>;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<cutlass::gemm::kernel::GemmUniversal<
    cute::Shape<int, int, int, int>, Mainloop, epilogue::Collective<Qkv>>>;

// [tokens, heads, head size], or with a page size [pages, page size, heads, head size].
epilogue::Output dense(__nv_bfloat16* data, int heads, int page_size = 0) {
  epilogue::Output output;
  output.data = data;
  output.by_slot = page_size > 0;
  output.page_size = rk::Divider::by(page_size);
  output.head_stride = kHeadSize * sizeof *data;
  output.row_stride = heads * output.head_stride;
  output.page_stride = output.page_size.divisor * output.row_stride;
  return output;
}

// One head of one token, in float64. Without a norm's weight, it is one of v.
std::vector<double> exact_head(const __nv_bfloat16* x, const __nv_bfloat16* weight,
                               const __nv_bfloat16* norm_weight, double position) {
  std::vector<double> head(kHeadSize);
  double mean_square = 0;
  for (int i = 0; i < kHeadSize; ++i) {
    for (int j = 0; j < kHidden; ++j) head[i] += double(x[j]) * double(weight[i * kHidden + j]);
    mean_square += head[i] * head[i] / kHeadSize;
  }
  if (norm_weight == nullptr) return head;
  for (int i = 0; i < kHeadSize; ++i)
    head[i] *= double(norm_weight[i]) / std::sqrt(mean_square + kEps);
  rotate_exactly(head, kHeadSize, kTheta, position);
  return head;
}

int main() {
  cudaDeviceProp gpu;
  if (!has_gpu() || cudaGetDeviceProperties(&gpu, 0) != cudaSuccess || gpu.major != 9)
    return kSkipped;
  const auto* x = random_array<__nv_bfloat16>(kTokens * kHidden);
  const auto* weight = random_array<__nv_bfloat16>(kChannels * kHidden);
  const auto* q_weight = random_array<__nv_bfloat16>(kHeadSize, 1);
  const auto* k_weight = random_array<__nv_bfloat16>(kHeadSize, 1);
  auto* q = shared_array<__nv_bfloat16>(kTokens * kQHeads * kHeadSize);
  auto* k_cache = shared_array<__nv_bfloat16>(kSlots * kKHeads * kHeadSize);
  auto* v_cache = shared_array<__nv_bfloat16>(kSlots * kKHeads * kHeadSize);
  auto* positions = shared_array<int64_t>(kTokens);
  auto* slots = shared_array<int64_t>(kTokens);
  for (int token = 0; token < kTokens; ++token)
    positions[token] = 1601 * token, slots[token] = 37 * token % kSlots;

  const auto rms_norm = [](const __nv_bfloat16* gain) {
    return epilogue::Norm{epilogue::NormKind::rms, kEps, 0, {gain}, {}};
  };
  Qkv qkv;
  qkv.arguments.operands[epilogue::kQ] = {kQHeads, {}, rms_norm(q_weight), dense(q, kQHeads)};
  qkv.arguments.operands[epilogue::kK] = {
      kKHeads, {}, rms_norm(k_weight), dense(k_cache, kKHeads, kPageSize)};
  qkv.arguments.operands[epilogue::kV] = {kKHeads, {}, {}, dense(v_cache, kKHeads, kPageSize)};
  qkv.arguments.window =
      epilogue::Window::of(frequencies_for(kHeadSize, kTheta), rk::Pairing::half);
  qkv.tokens = {positions, kTokens, slots, kSlots};

  const Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                                  {kTokens, kChannels, kHidden, 1},
                                  {reinterpret_cast<const cutlass::bfloat16_t*>(x),
                                   {kHidden, {}, 0},
                                   reinterpret_cast<const cutlass::bfloat16_t*>(weight),
                                   {kHidden, {}, 0}},
                                  qkv};
  check(Gemm::can_implement(arguments) == cutlass::Status::kSuccess,
        "the GEMM refuses its arguments");
  check(Gemm().run(arguments) == cutlass::Status::kSuccess, "the GEMM did not start");
  check(cudaDeviceSynchronize());

  for (int token = 0; token < kTokens; ++token) {
    const __nv_bfloat16* rows = weight;
    const auto compare = [&](const __nv_bfloat16* found, int heads, const __nv_bfloat16* gain) {
      for (int head = 0; head < heads; ++head, rows += kHeadSize * kHidden) {
        for (const double exact : exact_head(x + token * kHidden, rows, gain, positions[token])) {
          check(std::abs(double(*found++) - exact) <= std::abs(exact) / 256 + 1e-3,
                "a value is off by more than its rounding to bfloat16");
        }
      }
    };
    compare(q + token * kQHeads * kHeadSize, kQHeads, q_weight);
    compare(k_cache + slots[token] * kKHeads * kHeadSize, kKHeads, k_weight);
    compare(v_cache + slots[token] * kKHeads * kHeadSize, kKHeads, nullptr);
  }
  std::printf("q, k and v of %d tokens agree with float64 to within one rounding\n", kTokens);
}
