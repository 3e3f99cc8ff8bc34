// The operation as the documentation defines it, one element at a time. It reads only the C ABI's
// description of a call, and shares no code with the library.
#include <map>
#include <optional>
#include <set>

#include "engine/reference_rotation.hpp"

namespace ropekit::test {
namespace {

class Reference : ReferenceRotation {
 public:
  Reference(const Case& test, Expectation& expected) : ReferenceRotation(test, expected) {}

  void run() {
    const ropekit_tensor& model = is(Entry::shift)    ? arguments_.shift.slots
                                  : is(Entry::tables) ? arguments_.cos_out
                                                      : call_.q;
    const int64_t batch = dims_.packed() ? 1 : model.shape[dims_.batch];
    const int64_t length = model.shape[dims_.step];
    if (!boundaries_are_sound(length)) return allow_any_results();
    for (int64_t number = 0; is(Entry::shift) && number < batch * length; ++number) {
      const Token token{number / length, number % length};
      deltas_of_slot_[per_token(model, token)].insert(position(token, 0));
    }
    for (int64_t b = 0; b < batch; ++b) {
      for (int64_t s = 0; s < length; ++s) {
        const Token token{b, s, b, s};
        is(Entry::shift) ? shift(token) : is(Entry::tables) ? write_tables(token) : rotate(token);
      }
    }
    for (size_t i = 0; i < operands_.size(); ++i) expect_weight_grad(i);
  }

 private:
  // ---- The norm ----

  [[nodiscard]] bool has_weight_per_head(const Operand& operand) const {
    return operand.weight.ndim == 2 || operand.weight.shape[0] != operand.in.shape[dims_.channel()];
  }

  [[nodiscard]] bool spans_heads(const Operand& operand) const {
    const auto over = arguments_.norm.over;
    return over == ROPEKIT_OVER_DEFAULT ? has_weight_per_head(operand) : over == ROPEKIT_OVER_HEADS;
  }

  // In row-major order.
  [[nodiscard]] int64_t weight_number(const Operand& operand, int64_t head, int64_t channel) const {
    return (has_weight_per_head(operand) ? head * operand.in.shape[dims_.channel()] : 0) + channel;
  }

  [[nodiscard]] double weight(const Operand& operand, int64_t head, int64_t channel) const {
    return get(operand.weight, nth_index(operand.weight, weight_number(operand, head, channel))) +
           arguments_.norm.weight_offset;
  }

  // For each head, the mean of term(head, channel) over the values under its root.
  template <class Term>
  [[nodiscard]] std::vector<double> means(const Operand& operand, const Term& term) const {
    std::vector<double> result(operand.in.shape[dims_.head]);
    const auto size = static_cast<double>(operand.in.shape[dims_.channel()]);
    double overall = 0;
    for_each_channel(operand.in, [&](int64_t head, int64_t channel) {
      const double share = term(head, channel) / size;
      result[head] += share;
      overall += share / static_cast<double>(result.size());
    });
    if (spans_heads(operand)) std::fill(result.begin(), result.end(), overall);
    return result;
  }

  [[nodiscard]] std::vector<double> inverse_roots(const Operand& operand,
                                                  const std::vector<Row>& x) const {
    std::vector<double> scales =
        means(operand, [&](int64_t h, int64_t c) { return x[h][c].value * x[h][c].value; });
    for (double& scale : scales) scale = 1 / std::sqrt(scale + arguments_.norm.eps);
    return scales;
  }

  void normalise(const Operand& operand, std::vector<Row>& x) const {
    const std::vector<double> scales = inverse_roots(operand, x);
    for_each_channel(operand.in, [&](int64_t h, int64_t c) {
      const double value = x[h][c].value * scales[h] * weight(operand, h, c);
      x[h][c] = {value, unit_error() * std::abs(value) + 1e-300};
    });
  }

  void backward(size_t number, const Token& token, const std::vector<Pair>& pairs) {
    const Operand& operand = operands_[number];
    std::vector<Row> x = read_heads(operand.in, token);
    std::vector<Row> dy = read_heads(operand.out_grad, token);
    for (Row& head : dy) head = turn(head, pairs, true);
    const std::vector<double> scales = inverse_roots(operand, x);
    Row& weight_grad = weight_grads_[number];
    weight_grad.resize(element_count(operand.weight));
    for_each_channel(operand.in, [&](int64_t h, int64_t c) {
      const double unit = x[h][c].value *= scales[h];
      Estimate& grad = dy[h][c];
      grad.error += 2 * unit_error() * std::abs(grad.value);
      Estimate& sum = weight_grad[weight_number(operand, h, c)];
      sum = {sum.value + grad.value * unit, sum.error + grad.error * std::abs(unit)};
      const double factor = weight(operand, h, c);
      grad = {grad.value * factor, grad.error * std::abs(factor)};
    });
    const auto pulls =
        means(operand, [&](auto h, auto c) { return dy[h][c].value * x[h][c].value; });
    const auto slack =
        means(operand, [&](auto h, auto c) { return dy[h][c].error * std::abs(x[h][c].value); });
    for_each_channel(operand.in, [&](int64_t h, int64_t c) {
      const double unit = x[h][c].value;
      expected_.holds(operand.out, data_index(token, h, c),
                      {scales[h] * (dy[h][c].value - unit * pulls[h]),
                       scales[h] * (dy[h][c].error + std::abs(unit) * slack[h]) + 1e-300});
    });
  }

  void expect_weight_grad(size_t number) {
    const ropekit_tensor& grad = operands_[number].weight_grad;
    if (!given(grad)) return;
    Row& sums = weight_grads_[number];
    sums.resize(element_count(grad));
    auto next = sums.begin();
    for_each_index(grad, [&](const Index& index) {
      expected_.holds(grad, index, converted({next->value, next->error + 1e-300}, grad.dtype));
      ++next;
    });
  }

  // ---- The calls ----

  // float64 may pass through float32 on its way to a narrower type.
  [[nodiscard]] Estimate converted(Estimate estimate, int32_t dtype) const {
    if (real_ == ROPEKIT_FLOAT64 && bytes_of(dtype) < 4) {
      estimate.error += std::abs(estimate.value) * 0x1p-24;
    }
    return estimate;
  }

  void cache(const ropekit_tensor& data, const std::vector<Row>& heads, const ropekit_tensor& rows,
             double scale, const Index& slot) {
    const double division_error = real_ == ROPEKIT_FLOAT64 ? 0x1p-51 : 0x1p-22;
    for_each_channel(data, [&](int64_t h, int64_t c) {
      const double value = heads[h][c].value / scale;
      const double error =
          heads[h][c].error / std::abs(scale) + (scale == 1 ? 0 : std::abs(value) * division_error);
      expected_.holds(rows, {slot[0], slot[1], h, c}, converted({value, error}, rows.dtype));
    });
  }

  void pass_through(const Token& token) {
    for (const Operand& operand : operands_) {
      const ropekit_tensor& from = is(Entry::rotate) ? operand.in : operand.out_grad;
      for_each_channel(from, [&](int64_t head, int64_t channel) {
        expected_.copies(from, operand.out, data_index(token, head, channel));
      });
    }
  }

  std::vector<Row> forward(const Operand& operand, const Token& token,
                           const std::vector<Pair>& pairs) {
    std::vector<Row> heads = read_heads(operand.in, token);
    if (given(operand.weight)) normalise(operand, heads);
    for (Row& head : heads) head = turn(head, pairs, (call_.flags & ROPEKIT_ADJOINT) != 0);
    for_each_channel(operand.in, [&](int64_t head, int64_t channel) {
      const Index index = data_index(token, head, channel);
      if (given(operand.weight) || in_window(channel, operand.in.shape[dims_.channel()])) {
        expected_.holds(operand.out, index, heads[head][channel]);
      } else {
        expected_.copies(operand.in, operand.out, index);
      }
    });
    return heads;
  }

  void rotate(Token token) {
    if (!find_sequence(token)) {
      if ((call_.flags & ROPEKIT_TOKENS_END_AT_CU_SEQLENS) == 0) pass_through(token);
      return;
    }
    const ropekit_store& store = arguments_.store;
    std::optional<Index> slot;
    if (given(store.slots)) {
      if (per_token(store.slots, token) < 0) return pass_through(token);
      slot = find_slot(per_token(store.slots, token), store.k_cache);
    }
    if (!position_is_sound(token)) return pass_through(token);

    const std::vector<Pair> pairs = pairs_of(token);
    for (size_t number = 0; number < operands_.size(); ++number) {
      if (is(Entry::norm_backward)) {
        backward(number, token, pairs);
        continue;
      }
      const std::vector<Row> heads = forward(operands_[number], token, pairs);
      if (slot && number == 1) cache(call_.k, heads, store.k_cache, store.k_scale, *slot);
    }
    if (slot && given(store.v)) {
      cache(store.v, read_heads(store.v, token), store.v_cache, store.v_scale, *slot);
    }
  }

  void shift(const Token& token) {
    const ropekit_tensor& keys = arguments_.shift.k_cache;
    const double number = per_token(arguments_.shift.slots, token);
    const std::optional<Index> slot = number < 0 ? std::nullopt : find_slot(number, keys);
    if (!slot) return;
    if (deltas_of_slot_[number].size() > 1) {
      return expected_.may_report(ROPEKIT_INVALID_VALUE, "slot " + text_of(number) + " ");
    }
    if (!shifted_.insert(number).second) return;
    const std::vector<Pair> pairs = pairs_of(token);
    const int64_t size = keys.shape[3];
    for (int64_t head = 0; head < keys.shape[2]; ++head) {
      const auto at = [&](int64_t channel) { return Index{(*slot)[0], (*slot)[1], head, channel}; };
      Row row(size);
      for (int64_t c = 0; c < size; ++c) row[c].value = get(keys, at(c));
      row = turn(row, pairs, false);
      for (int64_t c = 0; c < size; ++c) {
        if (in_window(c, size)) expected_.holds(keys, at(c), row[c]);
      }
    }
  }

  void write_tables(const Token& token) {
    const bool sound = position_is_sound(token);
    int64_t number = 0;
    for (const Pair& pair : pairs_of(token)) {
      const Index index =
          dims_.packed() ? Index{token.step, number++} : Index{token.batch, token.step, number++};
      const double error = sound ? pair.error * test_.amplitude : kInfinity;
      expected_.holds(arguments_.cos_out, index, {pair.cos_u, error});
      expected_.holds(arguments_.sin_out, index, {pair.sin_u, error});
    }
  }

  std::array<Row, 2> weight_grads_;
  std::map<double, std::set<double>> deltas_of_slot_;
  std::set<double> shifted_;
};

}  // namespace

Expectation expect(const Case& test) {
  Expectation expected(test);
  if (test.refusal == ROPEKIT_OK) {
    Reference(test, expected).run();
  } else {
    expected.may_report(test.refusal, test.refusal_words);
    // The case may also hold a position past its tables, which the host can find first.
    if (!test.arguments.rope) expected.may_report(ROPEKIT_OUT_OF_RANGE, "position");
    if (test.max_length > 0) expected.may_report(ROPEKIT_INVALID_VALUE, "seq_len");
  }
  return expected;
}

}  // namespace ropekit::test
