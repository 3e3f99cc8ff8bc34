// `make run`: rotates Qwen3-235B's q and k on the best back end present. It prints the error
// against float64, and the bandwidth as a share of that of a plain copy of as many bytes.
#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "ropekit/ropekit.hpp"

#if ROPEKIT_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

constexpr int64_t kTokens = 8192, kQueryHeads = 64, kKeyHeads = 4, kHeadSize = 128;
constexpr int64_t kPairs = kHeadSize / 2, kFirstPosition = 1'000'000;
constexpr double kTheta = 1e6;
// One buffer holds q, and then k.
constexpr int64_t kKeyStart = kTokens * kQueryHeads * kHeadSize;
constexpr int64_t kElements = kKeyStart + kTokens * kKeyHeads * kHeadSize;
constexpr size_t kBytes = kElements * sizeof(uint16_t);

using BFloat16s = std::vector<uint16_t>;
using Buffer = std::shared_ptr<uint16_t[]>;

struct Backend {
  std::string name;
  ropekit::Device device;
  Buffer (*allocate)();
  void (*copy)(uint16_t* to, const uint16_t* from);
  void (*wait)();
  int calls_per_timing;
};

Backend cpu_backend() {
  const ropekit_info info = ropekit::info();
  return {
      .name =
          "CPU, " + std::string(info.cpu_isa) + ", threads: " + std::to_string(info.num_threads),
      .device = ropekit::cpu_device,
      .allocate = [] { return Buffer(new uint16_t[kElements]); },
      .copy =
          [](uint16_t* to, const uint16_t* from) {
            const int64_t parts = ropekit::info().num_threads;
#ifdef _OPENMP
#pragma omp parallel for
#endif
            for (int64_t part = 0; part < parts; ++part) {
              const int64_t begin = kElements * part / parts, end = kElements * (part + 1) / parts;
              std::copy(from + begin, from + end, to + begin);
            }
          },
      .wait = [] {},
      .calls_per_timing = 1,
  };
}

#if ROPEKIT_HAS_CUDA
void succeed(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

Backend gpu_backend() {
  cudaDeviceProp properties{};
  succeed(cudaGetDeviceProperties(&properties, 0));
  return {
      .name = "CUDA, " + std::string(properties.name),
      .device = ropekit::cuda_device(0),
      .allocate =
          [] {
            void* memory = nullptr;
            succeed(cudaMalloc(&memory, kBytes));
            return Buffer(static_cast<uint16_t*>(memory), cudaFree);
          },
      .copy =
          [](uint16_t* to, const uint16_t* from) {
            succeed(cudaMemcpy(to, from, kBytes, cudaMemcpyDefault));
          },
      .wait = [] { ropekit::synchronize(0); },
      .calls_per_timing = 50,
  };
}
#endif

Backend best_backend() {
#if ROPEKIT_HAS_CUDA
  if (ropekit::info().cuda_devices > 0) return gpu_backend();
#endif
  return cpu_backend();
}

// With `from` equal to `to`, the call is in place.
void rotate(const ropekit::Rope& rope, ropekit::Device device, uint16_t* to, const uint16_t* from) {
  const auto view = [&](const uint16_t* data, int64_t heads) {
    return ropekit::Tensor(data, ropekit::DType::bfloat16, {kTokens, heads, kHeadSize}, device);
  };
  ropekit::apply(rope, {.q = view(from, kQueryHeads),
                        .k = view(from + kKeyStart, kKeyHeads),
                        .q_out = view(to, kQueryHeads),
                        .k_out = view(to + kKeyStart, kKeyHeads),
                        .offset = kFirstPosition});
}

BFloat16s random_values() {
  std::minstd_rand generator;
  std::uniform_real_distribution<float> uniform(-4, 4);
  BFloat16s values(kElements);
  for (uint16_t& value : values) value = std::bit_cast<uint32_t>(uniform(generator)) >> 16;
  return values;
}

double widened(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// The largest difference from the formula in float64, in bfloat16 steps at the pair's length.
double largest_error(const BFloat16s& input, const BFloat16s& output) {
  double largest = 0;
  for (int64_t token = 0; token < kTokens; ++token) {
    for (int64_t pair = 0; pair < kPairs; ++pair) {
      const double frequency = std::pow(kTheta, -static_cast<double>(pair) / kPairs);
      const double angle = static_cast<double>(kFirstPosition + token) * frequency;
      const double cos = std::cos(angle), sin = std::sin(angle);
      for (int64_t head = 0; head < kQueryHeads + kKeyHeads; ++head) {
        const int64_t row = head < kQueryHeads
                                ? token * kQueryHeads + head
                                : kTokens * kQueryHeads + token * kKeyHeads + head - kQueryHeads;
        const int64_t p = row * kHeadSize + pair, q = p + kPairs;
        const double x = widened(input[p]), y = widened(input[q]);
        const double step = std::ldexp(1, std::ilogb(std::sqrt(x * x + y * y) + 1e-30) - 7);
        for (const double error :
             {widened(output[p]) - (x * cos - y * sin), widened(output[q]) - (y * cos + x * sin)}) {
          if (std::isnan(error)) return error;
          largest = std::max(largest, std::abs(error) / step);
        }
      }
    }
  }
  return largest;
}

// The median, counting bytes read and bytes written.
double gigabytes_per_second(const Backend& backend, const std::function<void()>& call) {
  std::array<double, 11> seconds{};
  for (double& elapsed : seconds) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < backend.calls_per_timing; ++i) call();
    backend.wait();
    elapsed = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(seconds.begin(), seconds.end());
  return 2e-9 * kBytes * backend.calls_per_timing / seconds[seconds.size() / 2];
}

}  // namespace

int main() try {
  const Backend backend = best_backend();
  const ropekit::Rope rope({.head_dim = kHeadSize, .theta = kTheta});
  const Buffer from = backend.allocate(), to = backend.allocate();
  const auto copy = [&] { backend.copy(to.get(), from.get()); };
  const auto out_of_place = [&] { rotate(rope, backend.device, to.get(), from.get()); };
  const auto in_place = [&] { rotate(rope, backend.device, to.get(), to.get()); };

  const BFloat16s input = random_values();
  BFloat16s output(kElements);
  backend.copy(from.get(), input.data());
  out_of_place();
  backend.copy(output.data(), to.get());
  const double error = largest_error(input, output);

  std::printf("Qwen3-235B's q and k: %d + %d heads of %d, bfloat16, %d tokens from position %d\n",
              int{kQueryHeads}, int{kKeyHeads}, int{kHeadSize}, int{kTokens}, int{kFirstPosition});
  std::printf("back end      %s\n", backend.name.c_str());
  std::printf("error         at most %.3f ulp from float64 (rounding alone gives 0.5)\n", error);
  const double ceiling = gigabytes_per_second(backend, copy);
  std::printf("plain copy    %6.1f GB/s\n", ceiling);
  const auto report = [&](const char* name, const std::function<void()>& call) {
    const double speed = gigabytes_per_second(backend, call);
    std::printf("%-13s %6.1f GB/s, %.0f%% of the copy's\n", name, speed, 100 * speed / ceiling);
  };
  report("out of place", out_of_place);
  report("in place", in_place);
  return error <= 1 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
