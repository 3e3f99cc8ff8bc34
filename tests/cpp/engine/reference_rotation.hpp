// The reference's positions and rotation, for one token at a time. reference.cpp builds on it.
#pragma once

#include <optional>

#include "engine/expectation.hpp"

namespace ropekit::test {

using Row = std::vector<Estimate>;  // one head

struct Token {
  int64_t batch;
  int64_t step;
  int64_t sequence;
  int64_t index;  // in its sequence
};

struct Pair {
  int64_t in_p, in_q;  // channels of the window
  int64_t out_p, out_q;
  double cos_u, sin_u, cos_v, sin_v;
  double error;  // as a share of the pair's size
};

inline std::string text_of(double integer) { return std::to_string(static_cast<int64_t>(integer)); }

class ReferenceRotation {
 protected:
  ReferenceRotation(const Case& test, Expectation& expected) : test_(test), expected_(expected) {
    if (is(Entry::shift) && window_.pairing == ROPEKIT_INTERLEAVED_TO_HALF) {
      window_.pairing = ROPEKIT_HALF;
    }
  }

  struct Operand {
    ropekit_tensor in, out, out_grad;
    double scale;  // of `out`; 0 for none
    ropekit_tensor scales;
    bool has_norm;
    ropekit_tensor weight, bias, weight_grad, bias_grad;
  };

  [[nodiscard]] bool is(Entry entry) const { return arguments_.entry == entry; }
  [[nodiscard]] double get(const ropekit_tensor& tensor, const Index& index) const {
    return test_.memory.get(tensor, index);
  }

  [[nodiscard]] std::vector<Operand> list_operands() const {
    const ropekit_gradients& grads = arguments_.gradients;
    const auto target = [](const ropekit_tensor& in, const ropekit_tensor& out,
                           const ropekit_tensor& grad) {
      return given(grad) ? grad : given(out) ? out : in;
    };
    const ropekit_norm& norm = arguments_.norm;
    std::vector<Operand> all{
        {call_.q, target(call_.q, call_.q_out, grads.q_grad), grads.q_out_grad, call_.q_out_scale,
         call_.q_out_scales,
         given(norm.q_weight) || (norm.flags & ROPEKIT_NORM_Q_WITHOUT_WEIGHT) != 0, norm.q_weight,
         norm.q_bias, grads.q_weight_grad, grads.q_bias_grad},
        {call_.k, target(call_.k, call_.k_out, grads.k_grad), grads.k_out_grad, call_.k_out_scale,
         call_.k_out_scales, arguments_.has_norm(), norm.k_weight, norm.k_bias, grads.k_weight_grad,
         grads.k_bias_grad}};
    std::erase_if(all, [](const Operand& operand) { return !given(operand.in); });
    return all;
  }

  // ---- Indexing ----

  [[nodiscard]] Index data_index(const Token& token, int64_t head, int64_t channel) const {
    Index index{};
    if (!dims_.packed()) index[dims_.batch] = token.batch;
    index[dims_.step] = token.step;
    index[dims_.head] = head;
    index[dims_.channel()] = channel;
    return index;
  }

  // A dimension of size 1 is shared.
  [[nodiscard]] double per_token(const ropekit_tensor& tensor, const Token& token,
                                 std::optional<int64_t> axis = {}) const {
    Index index{token.batch, token.step};
    if (dims_.batch > dims_.step) index = {token.step, token.batch};
    if (tensor.ndim == (axis ? 2 : 1)) index = {token.step};
    if (axis) index = {*axis, index[0], index[1]};
    for (int dim = 0; dim < tensor.ndim; ++dim) index[dim] *= tensor.shape[dim] == 1 ? 0 : 1;
    return get(tensor, index);
  }

  [[nodiscard]] std::vector<Row> read_heads(const ropekit_tensor& data, const Token& token) const {
    std::vector<Row> heads(data.shape[dims_.head], Row(data.shape[dims_.channel()]));
    for_each_channel(data, [&](int64_t head, int64_t channel) {
      heads[head][channel].value = get(data, data_index(token, head, channel));
    });
    return heads;
  }

  template <class Visit>
  void for_each_channel(const ropekit_tensor& data, const Visit& visit) const {
    for (int64_t head = 0; head < data.shape[dims_.head]; ++head) {
      for (int64_t channel = 0; channel < data.shape[dims_.channel()]; ++channel) {
        visit(head, channel);
      }
    }
  }

  [[nodiscard]] int64_t window_start(int64_t head_size) const {
    return window_.rotary_offset + (window_.rotary_offset < 0 ? head_size : 0);
  }
  [[nodiscard]] bool in_window(int64_t channel, int64_t head_size) const {
    const int64_t start = window_start(head_size);
    return channel >= start && channel < start + window_.rotary_dim;
  }

  // ---- Positions ----

  bool boundaries_are_sound(int64_t length) {
    const ropekit_tensor& boundaries = call_.cu_seqlens;
    bool sound = true;
    for (int64_t i = 0; i < boundaries.shape[0]; ++i) {
      const double value = get(boundaries, {i});
      const bool ordered = i == 0 ? value == 0 : value >= get(boundaries, {i - 1});
      if (ordered && value <= static_cast<double>(length)) continue;
      expected_.may_report(ROPEKIT_INVALID_VALUE, text_of(value));
      sound = false;
    }
    return sound;
  }

  // Malformed boundaries leave the results unspecified, but nothing else may be written.
  void allow_any_results() {
    expected_.may_report(ROPEKIT_OUT_OF_RANGE, "");
    expected_.may_report(ROPEKIT_INVALID_VALUE, "seq_len");
    expected_.may_report(ROPEKIT_INVALID_VALUE, "scale");
    std::vector<ropekit_tensor> written{arguments_.store.k_cache, arguments_.store.v_cache};
    for (const Operand& operand : operands_) {
      written.insert(written.end(), {operand.out, operand.weight_grad, operand.bias_grad});
    }
    for (const ropekit_tensor& tensor : written) {
      if (!given(tensor)) continue;
      for_each_index(tensor, [&](const Index& at) { expected_.holds(tensor, at, kUnspecified); });
    }
  }

  // Returns false for a token past the last sequence.
  bool find_sequence(Token& token) const {
    const ropekit_tensor& boundaries = call_.cu_seqlens;
    if (!given(boundaries)) return true;
    for (token.sequence = 0; token.sequence + 1 < boundaries.shape[0]; ++token.sequence) {
      token.index = token.step - static_cast<int64_t>(get(boundaries, {token.sequence}));
      if (static_cast<double>(token.step) < get(boundaries, {token.sequence + 1})) return true;
    }
    return false;
  }

  // Every integer in a case lies below 2^53, so these sums are exact.
  [[nodiscard]] double position(const Token& token, int64_t axis) const {
    if (is(Entry::shift)) {
      const ropekit_shift& shift = arguments_.shift;
      return static_cast<double>(shift.delta) +
             (given(shift.deltas) ? per_token(shift.deltas, token) : 0);
    }
    auto offset = static_cast<double>(call_.offset);
    if (given(call_.positions)) {
      const bool has_axes = !test_.axes.empty() || given(tables_.second_cos);
      if (given(call_.offsets)) offset += per_token(call_.offsets, token);
      return offset +
             per_token(call_.positions, token, has_axes ? std::optional(axis) : std::nullopt);
    }
    if (given(call_.offsets)) offset += get(call_.offsets, {token.sequence});
    const int64_t width = tables_.grid_width;
    const int64_t index = width == 0  ? token.index
                          : axis == 0 ? token.index / width
                                      : token.index % width;
    return offset + static_cast<double>(index);
  }

  [[nodiscard]] const ropekit_tensor& first_table(int64_t axis) const {
    return axis == 1 ? tables_.second_cos : given(tables_.angles) ? tables_.angles : tables_.cos;
  }

  bool position_is_sound(const Token& token) {
    const auto& axes = test_.axes;
    const int64_t highest = given(tables_.second_cos) ? 1
                            : axes.empty()            ? 0
                                                      : *std::max_element(axes.begin(), axes.end());
    if (!arguments_.rope && window_.rotary_dim == 0) return true;
    bool sound = true;
    for (int64_t axis = 0; axis <= highest; ++axis) {
      const double at = position(token, axis);
      if (arguments_.rope) {
        if (!std::isfinite(at)) {
          expected_.may_report(ROPEKIT_OUT_OF_RANGE, "finite");
        } else if (test_.max_length > 0 && at + 1 > static_cast<double>(test_.max_length)) {
          expected_.may_report(ROPEKIT_INVALID_VALUE, "seq_len");
        } else {
          continue;
        }
      } else {
        const ropekit_tensor& table = first_table(axis);
        if (at >= 0 && at < static_cast<double>(table.shape[table.ndim == 2 ? 0 : 1])) continue;
        expected_.may_report(ROPEKIT_OUT_OF_RANGE, "position " + text_of(at) + " ");
      }
      sound = false;
    }
    return sound;
  }

  // The page and row of a slot that is not negative.
  std::optional<Index> find_slot(double slot, const ropekit_tensor& cache) {
    const auto number = static_cast<int64_t>(slot);
    const int64_t page_size = cache.shape[1];
    if (number < cache.shape[0] * page_size) return Index{number / page_size, number % page_size};
    expected_.may_report(ROPEKIT_OUT_OF_RANGE, "slot " + text_of(slot) + " ");
    return {};
  }

  // ---- The rotation ----

  [[nodiscard]] double table_entry(const ropekit_tensor& table, const Token& token, int64_t axis,
                                   int64_t head, int64_t column) const {
    const auto row = static_cast<int64_t>(position(token, axis));
    if (table.ndim == 2) return get(table, {row, column});
    const int64_t sequence = table.shape[0] == 1 ? 0 : token.sequence;
    return get(table,
               table.ndim == 3 ? Index{sequence, row, column} : Index{sequence, row, head, column});
  }

  void set_from_tables(Pair& pair, const Token& token, int64_t head, int64_t number) const {
    const bool two_tables = given(tables_.second_cos);
    const int64_t channels = window_.rotary_dim / (two_tables ? 2 : 1);
    const int64_t axis = pair.out_p / channels;
    const ropekit_tensor& table = first_table(axis);
    const bool per_channel = table.shape[table.ndim - 1] == channels;
    const int64_t u = per_channel ? pair.out_p % channels : number % (channels / 2);
    const int64_t v = per_channel ? pair.out_q % channels : u;
    pair.cos_u = table_entry(table, token, axis, head, u);
    pair.cos_v = table_entry(table, token, axis, head, v);
    if (given(tables_.angles)) {
      pair.sin_u = std::sin(pair.cos_u);
      pair.sin_v = std::sin(pair.cos_v);
      pair.cos_u = std::cos(pair.cos_u);
      pair.cos_v = std::cos(pair.cos_v);
    } else {
      const ropekit_tensor& sin = axis == 1 ? tables_.second_sin : tables_.sin;
      pair.sin_u = table_entry(sin, token, axis, head, u);
      pair.sin_v = table_entry(sin, token, axis, head, v);
    }
  }

  void set_from_frequencies(Pair& pair, const Token& token, int64_t number) const {
    const double at = position(token, test_.axes.empty() ? 0 : test_.axes[number]);
    const double frequency = test_.frequencies[number];
    // The product's rounding error is a second, small angle.
    const double angle = at * frequency;
    const double rest = std::fma(at, frequency, -angle);
    const double amplitude = is(Entry::shift) ? 1 : test_.amplitude;
    pair.cos_u = pair.cos_v = amplitude * (std::cos(angle) - rest * std::sin(angle));
    pair.sin_u = pair.sin_v = amplitude * (std::sin(angle) + rest * std::cos(angle));
    if (real_ == ROPEKIT_FLOAT64) pair.error += std::abs(angle) * 0x1p-50;
  }

  [[nodiscard]] std::vector<Pair> pairs_of(const Token& token, int64_t head = 0) const {
    const int64_t block_pairs = window_.rotary_dim / 2 / window_.blocks;
    std::vector<Pair> pairs;
    for (int64_t number = 0; number < window_.rotary_dim / 2; ++number) {
      const int64_t half = number / block_pairs * 2 * block_pairs + number % block_pairs;
      const bool reads_half = window_.pairing == ROPEKIT_HALF;
      const bool writes_half = window_.pairing != ROPEKIT_INTERLEAVED;
      Pair& pair =
          pairs.emplace_back(Pair{.in_p = reads_half ? half : 2 * number,
                                  .in_q = reads_half ? half + block_pairs : 2 * number + 1,
                                  .out_p = writes_half ? half : 2 * number,
                                  .out_q = writes_half ? half + block_pairs : 2 * number + 1,
                                  .error = unit_error()});
      arguments_.rope ? set_from_frequencies(pair, token, number)
                      : set_from_tables(pair, token, head, number);
    }
    return pairs;
  }

  [[nodiscard]] double unit_error() const { return real_ == ROPEKIT_FLOAT64 ? 1e-12 : 1e-6; }

  [[nodiscard]] bool is_eager() const { return tables_.rounding == ROPEKIT_ROUND_EAGER; }

  // Rounding is monotonic, so the rounded ends bound the result. Mostly they are equal.
  [[nodiscard]] Estimate through_data_type(Estimate estimate) const {
    if (bytes_of(call_.q.dtype) > 2 || estimate.error == 0)
      return {
          round_to(bytes_of(call_.q.dtype) > 2 ? ROPEKIT_FLOAT64 : call_.q.dtype, estimate.value),
          estimate.error};
    const double low = round_to(call_.q.dtype, estimate.value - estimate.error);
    const double high = round_to(call_.q.dtype, estimate.value + estimate.error);
    return {(low + high) / 2, (high - low) / 2 + 1e-300};
  }

  // x * a + y * b. With cos and sin and exact inputs, the bits are fixed: two rounded products and
  // one rounded sum.
  [[nodiscard]] Estimate combine(const Pair& pair, Estimate x, double a, Estimate y,
                                 double b) const {
    const bool forward = !is(Entry::norm_backward);
    if (given(tables_.cos) && forward && x.error == 0 && y.error == 0) {
      const int32_t product_type = tables_.rounding == ROPEKIT_ROUND_EAGER ? call_.q.dtype : real_;
      const auto rounded = [&](double value) {
        return round_to(product_type, round_to(real_, value));
      };
      return {
          rounded(rounded(x.value * round_to(real_, a)) + rounded(y.value * round_to(real_, b)))};
    }
    const double largest = std::max(
        {std::abs(pair.cos_u), std::abs(pair.sin_u), std::abs(pair.cos_v), std::abs(pair.sin_v)});
    const double size = std::sqrt(x.value * x.value + y.value * y.value) * largest;
    if (forward && is_eager() && bytes_of(call_.q.dtype) == 2) {
      const auto product = [&](Estimate value, double factor) {
        return through_data_type(
            {value.value * factor,
             (value.error + std::abs(value.value) * 0x1p-24) * std::abs(factor)});
      };
      const Estimate first = product(x, a);
      const Estimate second = product(y, b);
      return {first.value + second.value, first.error + second.error + size * 0x1p-23};
    }
    return {x.value * a + y.value * b,
            pair.error * size + x.error * std::abs(a) + y.error * std::abs(b) + 1e-300};
  }

  [[nodiscard]] Row rotated(const Row& x, const std::vector<Pair>& pairs, bool adjoint) const {
    Row y = x;
    const int64_t start = window_start(static_cast<int64_t>(x.size()));
    for (const Pair& pair : pairs) {
      if (adjoint) {
        const Estimate p = x[start + pair.out_p];
        const Estimate q = x[start + pair.out_q];
        y[start + pair.in_p] = combine(pair, p, pair.cos_u, q, pair.sin_v);
        y[start + pair.in_q] = combine(pair, q, pair.cos_v, p, -pair.sin_u);
      } else {
        const Estimate p = x[start + pair.in_p];
        const Estimate q = x[start + pair.in_q];
        y[start + pair.out_p] = combine(pair, p, pair.cos_u, q, -pair.sin_u);
        y[start + pair.out_q] = combine(pair, q, pair.cos_v, p, pair.sin_v);
      }
    }
    return y;
  }

  const Case& test_;
  Expectation& expected_;
  const Arguments& arguments_ = test_.arguments;
  const ropekit_call& call_ = arguments_.call;
  const ropekit_tables& tables_ = arguments_.tables;
  ropekit_window window_ = test_.window;
  Dims dims_ = Dims::of(call_.layout);
  // The type that the library computes in.
  int32_t real_ = std::max({call_.q.dtype, arguments_.shift.k_cache.dtype,
                            arguments_.cos_out.dtype}) == ROPEKIT_FLOAT64
                      ? ROPEKIT_FLOAT64
                      : ROPEKIT_FLOAT32;
  std::vector<Operand> operands_ = list_operands();
};

}  // namespace ropekit::test
