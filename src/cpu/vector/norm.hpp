// The norm of one operand in the forward pass: its statistics, its parameters and its result.
#pragma once

#include <array>

#include "cpu/plan.hpp"
#include "cpu/vector/convert.hpp"
#include "cpu/vector/plain.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// The heads that take a pass together.
inline constexpr uint32_t kMaxChunkHeads = 32;

template <class Body>
ROPEKIT_INLINE void for_chunks(uint32_t heads, uint32_t chunk_heads, const Body& body) {
  for (uint32_t head = 0; head < heads; head += chunk_heads)
    body(Range{head, core::min(head + chunk_heads, heads)});
}

// Adds term(vector, row) over some channels to each row's sum. Short runs are added in the vectors'
// own type, and the runs' sums in float64, so that the rounding error does not grow with the size.
template <class T, class Term>
ROPEKIT_INLINE void add_to_sums(double* sums, size_t rows, DenseRows<T> values, Range channels,
                                const Term& term) {
  using Real = device::Real<T>;
  constexpr uint32_t kStep = 2 * kLanes<Real>;
  while (channels.size() >= kStep) {
    const size_t size = core::min(channels.size() / kStep, 16U) * kStep;
    DenseRows<T> run = values.from(channels.begin);
    for (size_t row = 0; row < rows; ++row) {
      const DenseRow<T> in = run.next();
      Vector<Real> even = term(in.read(0, kLanes<Real>), row);
      Vector<Real> odd = term(in.read(kLanes<Real>, kLanes<Real>), row);
      for (size_t channel = kStep; channel != size; channel += kStep) {
        even += term(in.read(channel, kLanes<Real>), row);
        odd += term(in.read(channel + kLanes<Real>, kLanes<Real>), row);
      }
      sums[row] += sum_of_lanes<Real>(even + odd);
    }
    channels.begin += size;
  }
  for_vectors<Real>(
      channels.begin, channels.end, [&](size_t channel, uint32_t count) ROPEKIT_INLINE_LAMBDA {
        for (int64_t row = 0; row < static_cast<int64_t>(rows); ++row)
          sums[row] +=
              sum_of_lanes<Real>(first_lanes(term(values[row].read(channel, count), row), count));
      });
}

// For the channels [begin, end), which are not rotated.
template <class T>
[[gnu::noinline]] void normalize_run(uint32_t begin, uint32_t end,
                                     const Run<T, NormalizedRows<T>>& run) {
  using Real = device::Real<T>;
  NormalizedRows<T> ins{run.in.data.from(begin), run.in.gains.from(begin), run.in.inverse_rms,
                        run.in.for_later};
  DenseRows<T> outs = run.out.from(begin);
  for (uint32_t rows = run.rows; rows > 0; --rows) {
    const auto in = ins.next();
    const DenseRow<T> out = outs.next();
    map_vectors<Real>(
        end - begin,
        [&](size_t channel, uint32_t count) ROPEKIT_INLINE_LAMBDA {
          in.prefetch(channel, kLanes<Real>);
          return in.read(channel, count);
        },
        [&](size_t channel, uint32_t count, Vector<Real> values)
            ROPEKIT_INLINE_LAMBDA { out.write(channel, count, values); });
  }
}

template <class Real>
class OperandNorm {
 public:
  // `gains` and `biases` are scratch arrays of `capacity` channels.
  OperandNorm(const core::Problem& problem, const core::Operand& operand, Real* gains, Real* biases,
              uint32_t capacity)
      : problem_(problem), operand_(operand), gains_(gains), biases_(biases), capacity_(capacity) {}

  // Calls finish(heads, rows) for chunks of at most `most` heads, once their statistics and their
  // parameters are ready. input_of(heads) gives the DenseRows that the norm applies to.
  template <class InputOf, class Finish>
  ROPEKIT_INLINE void run(uint32_t most, const InputOf& input_of, const Finish& finish) {
    if (varies_by_head()) most = core::min(most, capacity_ / operand_.head_size);
    const bool is_one_group = operand_.norm.over == core::NormOver::heads;
    if (is_one_group) {
      measure(kMaxChunkHeads, [&](Sum kind) {
        double total = 0;
        for_chunks(operand_.heads, most, [&](Range heads) {
          sum_rows(kind, heads.size(), input_of(heads));
          for (uint32_t row = 0; row < heads.size(); ++row) total += sums_[row];
        });
        for (double& sum : sums_) sum = total;
      });
    }
    for_chunks(operand_.heads, most, [&](Range heads) {
      const auto rows = input_of(heads);
      if (!is_one_group)
        measure(heads.size(), [&](Sum kind) { sum_rows(kind, heads.size(), rows); });
      if (varies_by_head() || !has_parameters_) load_parameters(heads);
      finish(heads, rows);
    });
  }

  // These two are for `finish`. The first knows no option of the norm.
  template <class T>
  [[nodiscard]] NormalizedRows<T> as_they_load(const DenseRows<T>& rows,
                                               const std::array<DenseRows<T>, 3>& for_later) const {
    return {rows, parameter_rows(gains_), inverse_rms_, for_later};
  }

  [[gnu::noinline]] void apply(uint32_t rows, const DenseRows<Real>& values) const {
    const core::ProblemSettings problem = problem_;  // a copy, which no store can change
    DenseRows<Real> gains = parameter_rows(gains_);
    DenseRows<Real> biases = parameter_rows(biases_);
    const auto normalize = [&](Vector<Real> input, int64_t row, size_t channel,
                               uint32_t count) ROPEKIT_INLINE_LAMBDA {
      Vector<Real> value[] = {input};
      const Vector<Real> gain[] = {gains[row].read(channel, count)};
      core::apply_norm<core::AnyPath>(
          problem, value, core::NormStats<Real>{means_[row], inverse_rms_[row]}, gain,
          [&](auto& bias) ROPEKIT_INLINE_LAMBDA { bias[0] = biases[row].read(channel, count); },
          [&](Vector<Real> x) ROPEKIT_INLINE_LAMBDA { return round_to_dtype(problem.dtype, x); });
      return value[0];
    };
    for_parts([&](Range part) ROPEKIT_INLINE_LAMBDA {
      map_rows(rows, part.size(), values.from(part.begin), values.from(part.begin), normalize);
      gains = gains.from(part.size());
      biases = biases.from(part.size());
    });
  }

 private:
  enum class Sum { values, squares, squares_about_mean };

  // Calls body(channels) for each run of a head's channels that the norm spans.
  template <class Body>
  ROPEKIT_INLINE void for_parts(const Body& body) const {
    const bool skips_window = operand_.norm.over == core::NormOver::unrotated;
    const uint32_t stop = skips_window ? operand_.window_start : 0;
    const uint32_t resume = skips_window ? stop + operand_.window_width : 0;
    const Range parts[] = {{0, stop}, {resume, operand_.head_size}};
#pragma GCC unroll 1
    for (const Range part : parts) {
      if (part.size() > 0) body(part);
    }
  }

  // sum(kind) puts that sum for each row in sums_.
  template <class SumRows>
  ROPEKIT_INLINE void measure(uint32_t rows, const SumRows& sum) {
    const device::NormGroup<Real> group = operand_.norm.group<Real>();
    const bool centers = problem_.uses(core::kLayerNorm);
    if (centers) sum(Sum::values);
    for (size_t row = 0; row < rows; ++row)
      means_[row] = centers ? group.mean(static_cast<Real>(sums_[row])) : 0;
    sum(centers ? Sum::squares_about_mean : Sum::squares);
    for (size_t row = 0; row < rows; ++row)
      inverse_rms_[row] = group.inverse_rms(static_cast<Real>(sums_[row]));
  }

  template <class T>
  [[gnu::noinline]] void sum_rows(Sum kind, uint32_t rows, const DenseRows<T> values) {
    using Values = Vector<Real>;
    for (size_t row = 0; row < rows; ++row) sums_[row] = 0;
    for_parts([&](Range part) ROPEKIT_INLINE_LAMBDA {
      // LayerNorm is always staged, so only scratch rows meet it.
      if (kind == Sum::squares || !std::is_same_v<T, Real>)
        return add_to_sums(sums_, rows, values, part, [](Values x, size_t) { return x * x; });
      add_to_sums(sums_, rows, values, part, [&](Values x, size_t row) {
        return kind == Sum::values ? x : (x - means_[row]) * (x - means_[row]);
      });
    });
  }

  [[nodiscard]] bool varies_by_head() const {
    return (operand_.norm.weight.head | operand_.norm.bias.head) != 0;
  }
  [[nodiscard]] DenseRows<Real> parameter_rows(Real* array) const {
    return {{array}, varies_by_head() ? int64_t{sizeof(Real)} * operand_.head_size : 0};
  }

  [[gnu::noinline]] void load_parameters(Range heads) {
    const core::Norm& norm = operand_.norm;
    const uint32_t rows = varies_by_head() ? heads.size() : 1;
    const uint32_t width =
        norm.over == core::NormOver::unrotated ? operand_.visited_unrotated() : operand_.head_size;
    const auto load_or = [&](const core::SharedValues& given, Real absent, Real* array) {
      if (given.data != nullptr) {
        return widen_rows(rows, width, {row_of<AnyRow<Real>>(given, heads.begin), given.head},
                          parameter_rows(array));
      }
      for (size_t i = 0; i < size_t{rows} * operand_.head_size; ++i) array[i] = absent;
    };
    load_or(norm.weight, 1, gains_);
    if (problem_.uses(core::kBias)) load_or(norm.bias, 0, biases_);
    if (!norm.gain_is_weight()) {
      map_rows(rows, width, parameter_rows(gains_), parameter_rows(gains_),
               [norm](Vector<Real> weight, auto...) { return norm.gain<Real>(weight); });
    }
    has_parameters_ = true;
  }

  const core::Problem& problem_;
  const core::Operand& operand_;
  Real* const gains_;
  Real* const biases_;
  const uint32_t capacity_;
  bool has_parameters_ = false;
  // For each head of the chunk.
  double sums_[kMaxChunkHeads];
  Real means_[kMaxChunkHeads];
  Real inverse_rms_[kMaxChunkHeads];
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
