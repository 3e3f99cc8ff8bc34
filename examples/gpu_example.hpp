// What the CUDA examples share: random data, arrays on the GPU, and a verdict.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <ropekit/ropekit.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

inline constexpr int kSkipped = 77;

inline bool has_gpu() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

inline void check(bool succeeded, const char* reason) {
  if (succeeded) return;
  std::fprintf(stderr, "%s\n", reason);
  std::exit(1);
}
inline void check(cudaError_t status) { check(status == cudaSuccess, cudaGetErrorString(status)); }
inline void check(ropekit_status status) { check(status == ROPEKIT_OK, ropekit_last_error()); }

// Both the host and the GPU can address it, until the program ends.
template <class T>
T* shared_array(size_t count) {
  T* data = nullptr;
  check(cudaMallocHost(&data, count * sizeof(T)));
  return data;
}

template <class T>
T* random_array(size_t count, float mean = 0) {
  static std::mt19937 random(0);
  T* data = shared_array<T>(count);
  for (size_t i = 0; i < count; ++i) data[i] = T(std::normal_distribution<float>(mean)(random));
  return data;
}

// The plain data that the device header takes, for a RoPE of `rotary_dim` channels.
inline ropekit_device_frequencies frequencies_for(int rotary_dim, double theta) {
  ropekit_rope_settings settings{};
  settings.struct_size = sizeof settings;
  settings.head_dim = rotary_dim;
  settings.theta = theta;
  ropekit_rope* rope = nullptr;
  ropekit_device_frequencies frequencies;
  check(ropekit_rope_create(&settings, &rope));
  check(ropekit_rope_device_frequencies(rope, 0, &frequencies));
  ropekit_rope_destroy(rope);
  return frequencies;
}

// The reference: half pairing of the first `rotary_dim` channels, in float64.
inline void rotate_exactly(std::vector<double>& head, int rotary_dim, double theta,
                           double position) {
  for (int pair = 0, half = rotary_dim / 2; pair < half; ++pair) {
    const double angle = position * std::pow(theta, -2.0 * pair / rotary_dim);
    const double x = head[pair];
    const double y = head[half + pair];
    head[pair] = x * std::cos(angle) - y * std::sin(angle);
    head[half + pair] = y * std::cos(angle) + x * std::sin(angle);
  }
}

inline std::vector<double> in_float64(const __nv_bfloat16* values, int count) {
  std::vector<double> result;
  for (int i = 0; i < count; ++i) result.push_back(__bfloat162float(values[i]));
  return result;
}
