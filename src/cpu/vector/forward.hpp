// The forward pass over a range of tokens: plain heads go straight through Tile::turn, and the
// others through the same loop with a norm before it and a cache after it.
#pragma once

#include "cpu/vector/tile.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// weight + weight_offset, for one head.
template <class Real>
struct Weights {
  AnyRow<Real> row;
  Real offset;

  Weights(const core::Norm& norm, uint32_t head)
      : row{const_cast<void*>(norm.weight), norm.dtype, head * norm.head, norm.channel},
        offset(static_cast<Real>(norm.weight_offset)) {}

  [[nodiscard]] ROPEKIT_INLINE Vector<Real> read(uint32_t channel, uint32_t count) const {
    return row.read(channel, count) + offset;
  }
};

// Calls body(begin, end) for the heads under each root of the norm.
template <class Body>
ROPEKIT_INLINE void for_roots(const core::Operand& operand, const core::Norm& norm,
                              const Body& body) {
  const uint32_t step = norm.across_heads ? operand.heads : 1;
  for (uint32_t head = 0; head < operand.heads; head += step) body(head, head + step);
}

template <class T>
class Forward {
 public:
  explicit Forward(const core::Job& job)
      : job_(job),
        head_major_(is_plain(core::kQ) && core::is_head_major(job.problem)),
        tile_(job, head_major_) {}

  void run(uint32_t begin, uint32_t end) {
    while (begin < end) {
      const uint32_t tokens = tile_.take(begin, end);
      for (uint32_t index = 0; index < core::kOperandCount; ++index) {
        const core::Operand& operand = job_.problem.operands[index];
        if (operand.heads == 0) continue;
        if (!is_plain(index)) {
          for (uint32_t token = 0; token < tokens; ++token) general_heads(index, token);
        } else {
          plain_heads(operand, tokens);
        }
      }
      begin += tokens;
    }
  }

 private:
  using Real = core::RealFor<T>;
  using Values = Vector<Real>;

  [[nodiscard]] bool is_plain(uint32_t index) const {
    const core::Operand& operand = job_.problem.operands[index];
    return operand.in.channel == 1 && operand.out.channel == 1 &&
           job_.stages.norms[index].weight == nullptr &&
           job_.stages.caches[index].rows.data == nullptr;
  }

  [[nodiscard]] ROPEKIT_INLINE core::Token address_of(const core::Place& place) const {
    return job_.stages.data_is_paged ? core::page_and_row(job_.stages, place.slot) : place.token;
  }

  void plain_heads(const core::Operand& operand, uint32_t tokens) {
    for (uint32_t head = 0; head < operand.heads; ++head) {
      for (uint32_t token = 0; token < tokens; ++token) {
        const core::Place& place = tile_.place(token);
        if (place.fate == core::Fate::skip) continue;
        const core::Token at = address_of(place);
        copy_unchanged<T>(operand, at, head, place.fate == core::Fate::pass);
        if (place.fate == core::Fate::pass) continue;
        tile_.turn(token, operand.window_start, DenseRow<T>{operand.in.row<T>(at, head)},
                   DenseRow<T>{operand.out.row<T>(at, head)});
      }
    }
  }

  struct Source {
    AnyRow<Real> data;
    Weights<Real> weights;
    Real scale;

    [[nodiscard]] ROPEKIT_INLINE Values read(uint32_t channel, uint32_t count) const {
      const Values values = data.read(channel, count);
      return weights.row.data == nullptr ? values : values * scale * weights.read(channel, count);
    }
  };

  struct Sink {
    AnyRow<Real> out;
    AnyRow<Real> cache;
    Real cache_scale;
    bool eager;

    ROPEKIT_INLINE void write(uint32_t channel, uint32_t count, Values values) const {
      if (out.data != nullptr) out.write(channel, count, values);
      if (cache.data == nullptr) return;
      if (eager) values = settled<T>(values);
      cache.write(channel, count, cache_scale == 1 ? values : values / cache_scale);
    }
  };

  [[nodiscard]] Real sum_of_squares(const core::Operand& operand, core::Token at, uint32_t begin,
                                    uint32_t end) const {
    Values total{};
    for (uint32_t head = begin; head < end; ++head) {
      const auto row = AnyRow<Real>::of(operand.in, job_.problem.dtype, at, head);
      Values sum{};
      for_vectors<Real>(0, operand.head_size, [&](uint32_t channel, uint32_t count) {
        const Values values = row.read(channel, count);
        sum += values * values;
      });
      total += sum;
    }
    return sum_of_lanes<Real>(total);
  }

  void general_heads(uint32_t index, uint32_t token) {
    const core::Operand& operand = job_.problem.operands[index];
    const core::Norm& norm = job_.stages.norms[index];
    const core::Place& place = tile_.place(token);
    if (place.fate == core::Fate::skip) return;
    const core::Token at = address_of(place);
    const bool normalises = norm.weight != nullptr && place.fate == core::Fate::rotate;
    for_roots(operand, norm, [&](uint32_t begin, uint32_t end) {
      const Real scale =
          normalises ? core::inverse_rms(norm, sum_of_squares(operand, at, begin, end)) : 1;
      for (uint32_t head = begin; head < end; ++head) {
        if (!normalises) copy_unchanged<T>(operand, at, head, place.fate == core::Fate::pass);
        if (place.fate == core::Fate::rotate) general_head(index, token, head, scale);
      }
    });
  }

  void general_head(uint32_t index, uint32_t token, uint32_t head, Real scale) {
    const core::Problem& problem = job_.problem;
    const core::Operand& operand = problem.operands[index];
    const core::Norm& norm = job_.stages.norms[index];
    const core::Cache& cache = job_.stages.caches[index];
    const core::Place& place = tile_.place(token);
    const core::Token at = address_of(place);
    const Source source{AnyRow<Real>::of(operand.in, problem.dtype, at, head), {norm, head}, scale};
    Sink sink{AnyRow<Real>::of(operand.out, problem.dtype, at, head),
              {},
              static_cast<Real>(cache.scale),
              problem.window.eager};
    if (cache.rows.data != nullptr) {
      sink.cache = AnyRow<Real>::of(cache.rows, cache.dtype,
                                    core::page_and_row(job_.stages, place.slot), head);
    }
    if (operand.window_width > 0) tile_.turn(token, operand.window_start, source, sink);

    if (norm.weight == nullptr) sink.out.data = nullptr;  // those channels are copied bit for bit
    if (sink.out.data == nullptr && sink.cache.data == nullptr) return;
    for_other_channels<Real>(operand, [&](uint32_t channel, uint32_t count) {
      sink.write(channel, count, source.read(channel, count));
    });
  }

  const core::Job& job_;
  const bool head_major_;
  Tile<T> tile_;
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
