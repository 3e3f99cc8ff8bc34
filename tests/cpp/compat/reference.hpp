// The rotation as the vendors define it, one head at a time, apart from the engine.
#pragma once

#include <random>

#include "elementwise/support.hpp"

namespace support {

using Floats = std::vector<float>;

inline Floats random_floats(int64_t count) {
  static std::mt19937 generator(11);
  std::uniform_real_distribution<float> uniform(-2, 2);
  Floats values(count);
  for (float& value : values) value = uniform(generator);
  return values;
}

struct Turn {
  int64_t width;
  bool interleaved = false;
  bool per_pair = false;
  bool adjoint = false;

  // Rotates `width` channels in place, by one row of each table.
  void operator()(float* x, const float* cos, const float* sin) const {
    for (int64_t j = 0; j < width / 2; ++j) {
      const int64_t p = interleaved ? 2 * j : j;
      const int64_t q = interleaved ? 2 * j + 1 : j + width / 2;
      const int64_t u = per_pair ? j : p;
      const int64_t v = per_pair ? j : q;
      const double first = x[p];
      const double second = x[q];
      x[p] = static_cast<float>(first * cos[u] + second * (adjoint ? sin[v] : -sin[u]));
      x[q] = static_cast<float>(second * cos[v] + first * (adjoint ? -sin[u] : sin[v]));
    }
  }
};

inline testing::AssertionResult close(const Floats& got, const Floats& wanted,
                                      float tolerance = 4e-6F) {
  if (got.size() != wanted.size()) return testing::AssertionFailure() << "the sizes differ";
  for (size_t i = 0; i < got.size(); ++i) {
    if (!(std::abs(got[i] - wanted[i]) <= tolerance)) {
      return testing::AssertionFailure() << "[" << i << "] is " << got[i] << ", not " << wanted[i];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace support
