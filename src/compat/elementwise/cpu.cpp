// Feeds a graph's vector loop with contiguous rows, whatever the operands' strides.
#include <algorithm>
#include <array>
#include <cstring>

#include "compat/elementwise/loops.hpp"
#include "core/tensors.hpp"
#include "cpu/isa.hpp"
#include "cpu/threads.hpp"

namespace ropekit::compat {
namespace {

// Threads share whole tiles, so that they seldom write to one cache line.
constexpr int64_t kTile = 256;
constexpr int kMaxElementBytes = 8;

template <class T>
using PerOperand = std::array<T, ROPEKIT_DETAIL_MAX_OPERANDS>;

void copy_elements(char* to, int64_t to_stride, const char* from, int64_t from_stride,
                   int64_t element_bytes, int64_t count) {
  const auto copy = [&](auto word) {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride, from + i * from_stride, sizeof word);
    }
  };
  switch (element_bytes) {
    case 2: return copy(uint16_t{});
    case 4: return copy(uint32_t{});
    default: return copy(uint64_t{});
  }
}

class Runner {
 public:
  Runner(const ropekit_detail_graph& graph, const ropekit_detail_loops& loops)
      : graph_(graph), loops_(loops), operands_(graph.outputs + graph.inputs) {
    const cpu::Isa isa = cpu::current_isa();
    row_ = isa == cpu::Isa::avx512 ? graph.avx512
           : isa == cpu::Isa::avx2 ? graph.avx2
                                   : graph.baseline;
    for (int i = 0; i < operands_; ++i) {
      sizes_[i] = core::element_bytes(graph.dtypes[i]);
      any_staged_ = any_staged_ || is_staged(i);
    }
  }

  // Elements [begin, end), in the order of the loops.
  void run(int64_t begin, int64_t end) const {
    std::array<int64_t, ROPEKIT_MAX_DIMS> index{};
    int64_t rest = begin;
    for (int dim = 0; dim < loops_.ndim; ++dim) {
      index[dim] = rest % loops_.shape[dim];
      rest /= loops_.shape[dim];
    }
    for (int64_t done = begin; done < end;) {
      const int64_t count =
          std::min({end - done, loops_.shape[0] - index[0], any_staged_ ? kTile : end});
      PerOperand<char*> data;
      for (int i = 0; i < operands_; ++i) {
        data[i] = loops_.data[i];
        for (int dim = 0; dim < loops_.ndim; ++dim) {
          data[i] += index[dim] * loops_.byte_strides[dim][i];
        }
      }
      any_staged_ ? run_staged(data, count) : row_(data.data(), count, graph_.scalars);
      done += count;
      index[0] += count;
      for (int dim = 0; dim + 1 < loops_.ndim && index[dim] == loops_.shape[dim]; ++dim) {
        index[dim] = 0;
        ++index[dim + 1];
      }
    }
  }

 private:
  [[nodiscard]] bool is_staged(int operand) const {
    return loops_.byte_strides[0][operand] != sizes_[operand];
  }

  void run_staged(const PerOperand<char*>& data, int64_t count) const {
    alignas(64) PerOperand<std::array<char, kTile * kMaxElementBytes>> tiles;
    const int64_t* strides = loops_.byte_strides[0];
    PerOperand<char*> rows = data;
    for (int i = 0; i < operands_; ++i) {
      if (!is_staged(i)) continue;
      rows[i] = tiles[i].data();
      if (i >= graph_.outputs) {
        copy_elements(rows[i], sizes_[i], data[i], strides[i], sizes_[i], count);
      }
    }
    row_(rows.data(), count, graph_.scalars);
    for (int i = 0; i < graph_.outputs; ++i) {
      if (is_staged(i)) copy_elements(data[i], strides[i], rows[i], sizes_[i], sizes_[i], count);
    }
  }

  const ropekit_detail_graph& graph_;
  const ropekit_detail_loops& loops_;
  int operands_;
  ropekit_detail_row row_;
  PerOperand<int64_t> sizes_{};
  bool any_staged_ = false;
};

}  // namespace

void run_on_cpu(const ropekit_detail_graph& graph, const ropekit_detail_loops& loops) {
  const Runner runner(graph, loops);
  int64_t elements = 1;
  for (int dim = 0; dim < loops.ndim; ++dim) elements *= loops.shape[dim];
  const double bytes =
      static_cast<double>(elements) * static_cast<double>(core::element_bytes(graph.dtypes[0]));
  cpu::for_ranges({}, (elements - 1) / kTile + 1, bytes, [&](int64_t begin, int64_t end) {
    runner.run(begin * kTile, std::min(end * kTile, elements));
  });
}

}  // namespace ropekit::compat
