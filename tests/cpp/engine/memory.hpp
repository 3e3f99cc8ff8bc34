// The memory of one test case: every tensor, with junk between and around them. Until a case is
// bound to an address, a tensor's `data` holds its offset in this memory.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "ropekit/ropekit.h"
#include "support/numbers.hpp"
#include "support/random.hpp"

namespace ropekit::test {

using Index = std::array<int64_t, 4>;
using Shape = std::vector<int64_t>;

inline bool given(const ropekit_tensor& tensor) { return tensor.dtype != ROPEKIT_NO_DTYPE; }

inline int64_t offset_of(const ropekit_tensor& tensor, const Index& index = {}) {
  int64_t elements = 0;
  for (size_t dim = 0; dim < index.size(); ++dim) elements += index[dim] * tensor.strides[dim];
  return reinterpret_cast<intptr_t>(tensor.data) + elements * bytes_of(tensor.dtype);
}

inline void set_offset(ropekit_tensor& tensor, int64_t offset) {
  tensor.data = reinterpret_cast<void*>(offset);  // NOLINT(performance-no-int-to-ptr)
}

inline Shape shape_of(const ropekit_tensor& tensor) {
  return {tensor.shape, tensor.shape + tensor.ndim};
}

inline int64_t element_count(const ropekit_tensor& tensor) {
  int64_t count = 1;
  for (int dim = 0; dim < tensor.ndim; ++dim) count *= tensor.shape[dim];
  return count;
}

// In row-major order.
inline Index nth_index(const ropekit_tensor& tensor, int64_t number) {
  Index index{};
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    index[dim] = number % tensor.shape[dim];
    number /= tensor.shape[dim];
  }
  return index;
}

template <class Visit>
void for_each_index(const ropekit_tensor& tensor, const Visit& visit) {
  Index index{};
  for (int64_t left = element_count(tensor); left > 0; --left) {
    visit(index);
    for (int dim = tensor.ndim - 1; dim >= 0 && ++index[dim] == tensor.shape[dim]; --dim) {
      index[dim] = 0;
    }
  }
}

inline ropekit_tensor slice(ropekit_tensor tensor, int dim, int64_t first, int64_t count) {
  set_offset(tensor, offset_of(tensor) + first * tensor.strides[dim] * bytes_of(tensor.dtype));
  tensor.shape[dim] = count;
  return tensor;
}

class Memory {
 public:
  struct Range {
    int64_t first;
    int64_t bytes;
  };

  // Returns the offset of `bytes` of junk, `skew` bytes past the start of a cache line.
  int64_t reserve(int64_t bytes, int64_t skew, Random& random) {
    const int64_t first = size() + kLineBytes + skew;
    while (size() < first + bytes + kLineBytes) {
      for (uint64_t& word : lines_.emplace_back().words) word = random.bits();
    }
    reserved_.push_back({first, bytes});
    return first;
  }

  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(lines_.size()) * kLineBytes; }
  [[nodiscard]] const std::vector<Range>& reserved() const { return reserved_; }
  std::byte* at(int64_t offset) { return reinterpret_cast<std::byte*>(lines_.data()) + offset; }
  [[nodiscard]] const std::byte* at(int64_t offset) const {
    return reinterpret_cast<const std::byte*>(lines_.data()) + offset;
  }

  [[nodiscard]] double get(const ropekit_tensor& tensor, const Index& index) const {
    return load(tensor.dtype, at(offset_of(tensor, index)));
  }
  void set(const ropekit_tensor& tensor, const Index& index, double value) {
    store(tensor.dtype, at(offset_of(tensor, index)), value);
  }
  template <class Draw>
  void fill(const ropekit_tensor& tensor, const Draw& draw) {
    for_each_index(tensor, [&](const Index& index) { set(tensor, index, draw()); });
  }

 private:
  static constexpr int64_t kLineBytes = 64;
  struct alignas(kLineBytes) Line {
    std::array<uint64_t, kLineBytes / sizeof(uint64_t)> words;
  };

  std::vector<Line> lines_;
  std::vector<Range> reserved_;
};

}  // namespace ropekit::test
