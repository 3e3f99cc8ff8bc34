// A user's kernel that is built from the device header gets the library's bits. This file is
// compiled as a user would: as C++17, with none of the library's flags.
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <gtest/gtest.h>
#include <nvrtc.h>

#include <cstring>
#include <ropekit/device.hpp>
#include <string>

#include "../../../examples/gpu_example.hpp"

namespace {

namespace rk = ropekit::device;
using namespace ropekit;  // which must not hide anything of CUDA's

constexpr int kSize = 128;
constexpr int kHeads = 4;
constexpr int64_t kOffset = 1'000'000;
constexpr float kEps = 1e-6F;
constexpr float kScale = 0.037F;

// Norm, rotation and quantisation of one head, which passes through shared memory on its way in.
template <class T, int kPairs>
__global__ void prologue(const __grid_constant__ rk::Frequencies frequencies, rk::Pairing pairing,
                         const T* in, const T* weight, T* out, __nv_fp8_e4m3* quantized) {
  using Fragment = rk::Fragment<T, kPairs>;
  __shared__ __align__(16) char tile[kSize * sizeof(T)];
  const size_t head = size_t{blockIdx.x} * kSize;
  const rk::ChannelOffsets own = Fragment::offsets(pairing, threadIdx.x, kSize / 2);
  Fragment::load(in + head, own).store(reinterpret_cast<T*>(tile), own);
  float values[2 * kPairs];
  float weights[2 * kPairs];
  Fragment::load(reinterpret_cast<const T*>(tile), own).unpack(values);
  Fragment::load(weight, own).unpack(weights);

  const float squares = rk::sum_across_lanes(rk::sum_of_squares(values, pairing), blockDim.x,
                                             ~0U >> (32 - blockDim.x));
  const float inverse_rms = rk::NormGroup<float>{1.F / kSize, kEps}.inverse_rms(squares);
  for (int i = 0; i < 2 * kPairs; ++i)
    values[i] = rk::normalize(values[i], inverse_rms, weights[i]);
  rk::rotate(values, pairing, [&](int pair) {
    return rk::rotation_by(
        rk::cos_sin_at<T>(frequencies, threadIdx.x * kPairs + pair, kOffset + blockIdx.x / kHeads));
  });
  Fragment::pack(values).store(out + head, own);
  rk::quantize<__nv_fp8_e4m3>(values, rk::Scale<float>(kScale)).store(quantized + head, own);
}

// One thread for each channel, so partners are neighbouring lanes.
__global__ void rotate_by_table(const __half* in, const float* cos, const float* sin, __half* out) {
  const size_t index = size_t{blockIdx.x} * kSize + threadIdx.x;
  const size_t row = blockIdx.x / kHeads * (kSize / 2);
  rk::CosSin<float> angle[1];
  rk::load_cos_sin(cos + row, sin + row, threadIdx.x / 2, angle);
  out[index] = rk::narrow<__half>(
      rk::rotate_across_lanes(rk::widen(in[index]), 1, rk::rotation_by(angle[0])));
}

ropekit_tensor on_gpu(const void* data, int32_t dtype, std::vector<int64_t> shape) {
  ropekit_tensor tensor =
      ropekit_dense(data, dtype, static_cast<int32_t>(shape.size()), shape.data());
  tensor.device.type = ROPEKIT_CUDA;
  return tensor;
}

template <class Struct>
Struct zeroed() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

// Few tokens run the library's decode kernel, and many its throughput kernel.
template <class T, int kPairs>
void expect_the_librarys_bits(int32_t dtype, rk::Pairing pairing, int64_t tokens) {
  const size_t count = tokens * kHeads * kSize;
  const T* in = random_array<T>(count);
  const T* weight = random_array<T>(kSize, 1);
  T* results = shared_array<T>(3 * count);
  auto* quantized = shared_array<__nv_fp8_e4m3>(2 * count);
  auto* slots = shared_array<int32_t>(tokens);
  for (int token = 0; token < tokens; ++token) slots[token] = token;

  auto scaling = zeroed<ropekit_scaling>();
  scaling.rope_type = ROPEKIT_SCALING_YARN;
  scaling.factor = 4;
  scaling.original_max_position_embeddings = 4096;
  auto settings = zeroed<ropekit_rope_settings>();
  settings.head_dim = kSize;
  settings.scaling = &scaling;
  settings.window.pairing = pairing == rk::Pairing::half ? ROPEKIT_HALF : ROPEKIT_INTERLEAVED;
  ropekit_rope* rope = nullptr;
  rk::Frequencies frequencies;
  check(ropekit_rope_create(&settings, &rope));
  check(ropekit_rope_device_frequencies(rope, 0, &frequencies));
  prologue<T, kPairs><<<tokens * kHeads, kSize / 2 / kPairs>>>(frequencies, pairing, in, weight,
                                                               results, quantized);

  auto norm = zeroed<ropekit_norm>();
  norm.q_weight = norm.k_weight = on_gpu(weight, dtype, {kSize});
  norm.eps = kEps;
  auto store = zeroed<ropekit_store>();
  store.k_cache = on_gpu(quantized + count, ROPEKIT_FLOAT8_E4M3, {1, tokens, kHeads, kSize});
  store.slots = on_gpu(slots, ROPEKIT_INT32, {tokens});
  store.k_scale = kScale;
  auto call = zeroed<ropekit_call>();
  call.q = call.k = on_gpu(in, dtype, {tokens, kHeads, kSize});
  call.q_out = on_gpu(results + count, dtype, {tokens, kHeads, kSize});
  call.k_out = on_gpu(results + 2 * count, dtype, {tokens, kHeads, kSize});
  call.offset = kOffset;
  call.norm = &norm;
  call.store = &store;
  check(ropekit_rope_apply(rope, &call));
  check(ropekit_synchronize(0));
  ropekit_rope_destroy(rope);
  EXPECT_EQ(std::memcmp(results, results + count, count * sizeof(T)), 0) << dtype << ", " << tokens;
  EXPECT_EQ(std::memcmp(quantized, quantized + count, count), 0) << dtype << ", " << tokens;
}

TEST(DeviceHeader, APrologueHasTheLibrarysBitsOnTheGpu) {
  if (!has_gpu()) GTEST_SKIP() << "needs an NVIDIA GPU";
  for (const int64_t tokens : {5, 4000}) {
    expect_the_librarys_bits<__nv_bfloat16, 8>(ROPEKIT_BFLOAT16, rk::Pairing::half, tokens);
    expect_the_librarys_bits<__half, 2>(ROPEKIT_FLOAT16, rk::Pairing::interleaved, tokens);
    expect_the_librarys_bits<float, 4>(ROPEKIT_FLOAT32, rk::Pairing::half, tokens);
  }
}

TEST(DeviceHeader, PartnersInDifferentLanesGetTheLibrarysBitsOnTheGpu) {
  if (!has_gpu()) GTEST_SKIP() << "needs an NVIDIA GPU";
  constexpr int64_t kTokens = 50;
  constexpr size_t kCount = kTokens * kHeads * kSize;
  __half* data = random_array<__half>(kCount);
  __half* out = shared_array<__half>(kCount);
  const float* cos = random_array<float>(kTokens * kSize / 2);
  const float* sin = random_array<float>(kTokens * kSize / 2);
  rotate_by_table<<<kTokens * kHeads, kSize>>>(data, cos, sin, out);

  auto tables = zeroed<ropekit_tables>();
  tables.cos = on_gpu(cos, ROPEKIT_FLOAT32, {kTokens, kSize / 2});
  tables.sin = on_gpu(sin, ROPEKIT_FLOAT32, {kTokens, kSize / 2});
  tables.window = {ROPEKIT_INTERLEAVED, 1, kSize, 0};
  auto call = zeroed<ropekit_call>();
  call.q = on_gpu(data, ROPEKIT_FLOAT16, {kTokens, kHeads, kSize});
  check(ropekit_apply(&tables, &call));
  check(ropekit_synchronize(0));
  EXPECT_EQ(std::memcmp(data, out, kCount * sizeof(__half)), 0);
}

// CUDA's own conversions also run on the host.
template <class T>
void expect_cudas_conversions() {
  for (uint32_t code = 0; code < 1U << (8 * sizeof(T)); ++code) {
    T value;
    std::memcpy(static_cast<void*>(&value), &code, sizeof value);
    const auto wide = static_cast<float>(value);
    ASSERT_EQ(std::isnan(rk::widen(value)), std::isnan(wide)) << code;
    if (std::isnan(wide)) continue;
    ASSERT_EQ(rk::widen(value), wide) << code;
    ASSERT_EQ(static_cast<float>(rk::narrow<T>(wide * 1.3F)), static_cast<float>(T(wide * 1.3F)))
        << code;
  }
}

TEST(DeviceHeader, CudasNumberTypesAreEachConvertedAsThemselves) {
  expect_cudas_conversions<__half>();
  expect_cudas_conversions<__nv_bfloat16>();
  expect_cudas_conversions<__nv_fp8_e4m3>();
  expect_cudas_conversions<__nv_fp8_e5m2>();
}

// As CuPy compiles it, with no standard library. Also for GPUs that have no FP8 instructions.
TEST(DeviceHeader, NvrtcCompilesIt) {
  const char* source = R"(
    #include <ropekit/device.hpp>
    namespace rk = ropekit::device;
    extern "C" __global__ void run(rk::Frequencies frequencies, rk::BFloat16* x, rk::Float8E4M3* y) {
      float values[8];
      rk::Fragment<rk::BFloat16, 4>::load(x, {0, 4}).unpack(values);
      const float squares = rk::sum_across_lanes(rk::sum_of_squares(values, rk::Pairing::half), 32);
      rk::rotate(values, rk::Pairing::half, [&](int pair) {
        return rk::rotation_by(pair > 0 ? rk::cos_sin_at<float>(frequencies, pair, 7) : rk::cos_sin_of_angle<float>(0.5));
      });
      const rk::Scale<float> scale(rk::NormGroup<float>{1, 0}.inverse_rms(squares) + rk::widen(*y));
      rk::quantize<rk::Float8E4M3>(values, scale).store(y, {0, 4});
    })";
  for (const char* architecture : {"-arch=sm_80", "-arch=sm_90"}) {
    const char* options[] = {"-std=c++17", architecture, "-I" ROPEKIT_INCLUDE_FOLDER};
    nvrtcProgram program = nullptr;
    ASSERT_EQ(nvrtcCreateProgram(&program, source, "user.cu", 0, nullptr, nullptr), NVRTC_SUCCESS);
    const nvrtcResult result = nvrtcCompileProgram(program, 3, options);
    size_t size = 0;
    nvrtcGetProgramLogSize(program, &size);
    std::string log(size, '\0');
    nvrtcGetProgramLog(program, log.data());
    EXPECT_EQ(result, NVRTC_SUCCESS) << log;
    nvrtcDestroyProgram(&program);
  }
}

}  // namespace
