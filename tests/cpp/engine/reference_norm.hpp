// The reference's norm, forward and backward, for one token's heads. reference.cpp builds on it.
#pragma once

#include "engine/reference_rotation.hpp"

namespace ropekit::test {

using Heads = std::vector<Row>;

class ReferenceNorm : protected ReferenceRotation {
 protected:
  using ReferenceRotation::ReferenceRotation;

  struct ParameterGrads {
    Row weight;
    Row bias;
  };

  [[nodiscard]] bool has_flag(uint64_t flag) const { return (norm_.flags & flag) != 0; }

  [[nodiscard]] bool is_normalised(const Operand& operand, int64_t channel) const {
    return operand.has_norm &&
           (norm_.over != ROPEKIT_OVER_UNROTATED || !in_window(channel, head_size(operand)));
  }

  void normalise(const Operand& operand, Heads& x) const {
    standardise(operand, x);
    for_each_normalised(operand, [&](int64_t h, int64_t c) {
      Estimate value = x[h][c];
      if (has_flag(ROPEKIT_NORM_ROUND_BEFORE_WEIGHT)) {
        value = through_data_type(
            {value.value, value.error + unit_error() * std::abs(value.value) + 1e-300});
      }
      const double factor = gain(operand, h, c);
      const double bias = given(operand.bias) ? parameter(operand, operand.bias, h, c) : 0;
      value = {value.value * factor + bias,
               value.error * std::abs(factor) +
                   unit_error() * (std::abs(value.value * factor) + std::abs(bias)) + 1e-300};
      x[h][c] = has_flag(ROPEKIT_NORM_ROUND_BETWEEN) && !has_flag(ROPEKIT_NORM_AFTER)
                    ? through_data_type(value)
                    : value;
    });
  }

  // Turns the gradient of the norm's result into that of its input `x`.
  void normalise_backward(const Operand& operand, Heads x, Heads& grad,
                          ParameterGrads& sums) const {
    const Row scales = standardise(operand, x);
    const auto add = [&](Row& row, const ropekit_tensor& model, int64_t h, int64_t c,
                         Estimate term) {
      if (!given(model)) return;
      row.resize(element_count(model));
      Estimate& sum = row[parameter_number(operand, model, h, c)];
      sum = {sum.value + term.value, sum.error + term.error};
    };
    // The errors' own product counts where both values are 0, as in LayerNorm of a constant head.
    const auto times = [](Estimate a, Estimate b) {
      return Estimate{a.value * b.value,
                      a.error * (std::abs(b.value) + b.error) + b.error * std::abs(a.value)};
    };
    for_each_normalised(operand, [&](int64_t h, int64_t c) {
      Estimate& dy = grad[h][c];
      dy.error += 2 * unit_error() * std::abs(dy.value);
      add(sums.weight, operand.weight, h, c, times(dy, x[h][c]));
      add(sums.bias, operand.bias, h, c, dy);
      dy = times(dy, {gain(operand, h, c)});
    });
    const Row projections =
        means(operand, [&](auto h, auto c) { return times(grad[h][c], x[h][c]); });
    const Row centres =
        means(operand, [&](auto h, auto c) { return is_layer_norm() ? grad[h][c] : Estimate{}; });
    for_each_normalised(operand, [&](int64_t h, int64_t c) {
      const Estimate along = times(x[h][c], projections[h]);
      Estimate& dy = grad[h][c];
      dy = times({dy.value - centres[h].value - along.value,
                  dy.error + centres[h].error + along.error + 1e-300},
                 scales[h]);
    });
  }

 private:
  [[nodiscard]] bool is_layer_norm() const { return norm_.kind == ROPEKIT_LAYER_NORM; }
  [[nodiscard]] int64_t head_size(const Operand& operand) const {
    return operand.in.shape[dims_.channel()];
  }
  [[nodiscard]] int64_t skipped_channels() const {
    return norm_.over == ROPEKIT_OVER_UNROTATED ? window_.rotary_dim : 0;
  }

  template <class Visit>
  void for_each_normalised(const Operand& operand, const Visit& visit) const {
    for_each_channel(operand.in, [&](int64_t head, int64_t channel) {
      if (is_normalised(operand, channel)) visit(head, channel);
    });
  }

  [[nodiscard]] bool is_per_head(const Operand& operand, const ropekit_tensor& values) const {
    return given(values) &&
           (values.ndim == 2 || values.shape[0] != head_size(operand) - skipped_channels());
  }

  // In row-major order.
  [[nodiscard]] int64_t parameter_number(const Operand& operand, const ropekit_tensor& values,
                                         int64_t head, int64_t channel) const {
    const int64_t size = head_size(operand) - skipped_channels();
    return (is_per_head(operand, values) ? head * size : 0) + channel -
           (channel < window_start(head_size(operand)) ? 0 : skipped_channels());
  }

  [[nodiscard]] double parameter(const Operand& operand, const ropekit_tensor& values, int64_t head,
                                 int64_t channel) const {
    return get(values, nth_index(values, parameter_number(operand, values, head, channel)));
  }

  [[nodiscard]] double gain(const Operand& operand, int64_t head, int64_t channel) const {
    return (given(operand.weight) ? parameter(operand, operand.weight, head, channel) : 1) +
           norm_.weight_offset;
  }

  // For each head, the mean of term(head, channel) over its norm group.
  template <class Term>
  [[nodiscard]] Row means(const Operand& operand, const Term& term) const {
    const bool spans_heads = norm_.over == ROPEKIT_OVER_DEFAULT
                                 ? is_per_head(operand, operand.weight)
                                 : norm_.over == ROPEKIT_OVER_HEADS;
    Row result(operand.in.shape[dims_.head]);
    const double size = static_cast<double>(head_size(operand) - skipped_channels()) *
                        static_cast<double>(spans_heads ? result.size() : 1);
    for_each_normalised(operand, [&](int64_t head, int64_t channel) {
      const Estimate value = term(head, channel);
      Estimate& mean = result[spans_heads ? 0 : head];
      mean = {mean.value + value.value / size, mean.error + value.error / size};
    });
    if (spans_heads && !result.empty()) std::fill(result.begin() + 1, result.end(), result[0]);
    return result;
  }

  // Subtracts LayerNorm's mean and divides by the root mean square. Returns each head's 1 / root.
  Row standardise(const Operand& operand, Heads& x) const {
    if (is_layer_norm()) {
      const Row centres = means(operand, [&](int64_t h, int64_t c) {
        return Estimate{x[h][c].value, x[h][c].error + unit_error() * std::abs(x[h][c].value)};
      });
      for_each_normalised(operand, [&](int64_t h, int64_t c) {
        x[h][c] = {x[h][c].value - centres[h].value, x[h][c].error + centres[h].error};
      });
    }
    Row scales = means(operand, [&](int64_t h, int64_t c) {
      const auto [value, error] = x[h][c];
      return Estimate{value * value, (2 * std::abs(value) + error) * error};
    });
    for (Estimate& scale : scales) {
      const double inverse = 1 / std::sqrt(scale.value + norm_.eps);
      scale = {inverse,
               1 / std::sqrt(std::max(scale.value - scale.error, 0.0) + norm_.eps) - inverse};
    }
    for_each_normalised(operand, [&](int64_t h, int64_t c) {
      const auto [value, error] = x[h][c];
      x[h][c] = {value * scales[h].value,
                 error * (scales[h].value + scales[h].error) + std::abs(value) * scales[h].error};
    });
    return scales;
  }

  const ropekit_norm& norm_ = arguments_.norm;
};

}  // namespace ropekit::test
