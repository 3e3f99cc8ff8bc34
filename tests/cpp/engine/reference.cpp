// The operation as the documentation defines it, one element at a time. It reads only the C ABI's
// description of a call, and shares no code with the library.
#include <map>
#include <optional>
#include <set>

#include "engine/reference_norm.hpp"

namespace ropekit::test {
namespace {

class Reference : ReferenceNorm {
 public:
  Reference(const Case& test, Expectation& expected) : ReferenceNorm(test, expected) {}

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
    for (size_t i = 0; i < operands_.size(); ++i) {
      expect_parameter_grad(operands_[i].weight_grad, parameter_grads_[i].weight);
      expect_parameter_grad(operands_[i].bias_grad, parameter_grads_[i].bias);
    }
  }

 private:
  // float64 may pass through float32 on its way to a narrower type.
  [[nodiscard]] Estimate converted(Estimate estimate, int32_t dtype) const {
    if (real_ == ROPEKIT_FLOAT64 && bytes_of(dtype) < 4) {
      estimate.error += std::abs(estimate.value) * 0x1p-24;
    }
    return estimate;
  }

  void expect_parameter_grad(const ropekit_tensor& grad, Row& sums) {
    if (!given(grad)) return;
    sums.resize(element_count(grad));
    auto next = sums.begin();
    for_each_index(grad, [&](const Index& index) {
      expected_.holds(grad, index, converted({next->value, next->error + 1e-300}, grad.dtype));
      ++next;
    });
  }

  // Nothing for a bad one, which leaves that head of its output as it was.
  std::optional<double> scale_of(double number, const ropekit_tensor& tensor, int64_t head) {
    if (!given(tensor)) return number == 0 ? 1 : number;
    const double scale = get(tensor, nth_index(tensor, element_count(tensor) == 1 ? 0 : head));
    if (std::isfinite(scale) && scale != 0) return scale;
    expected_.may_report(ROPEKIT_INVALID_VALUE, "scale must be finite");
    return {};
  }

  // index_of(head, channel) gives an element of `output`. With no heads, it only checks the scales.
  template <class IndexOf>
  void expect_output(const ropekit_tensor& data, const Heads* heads, const ropekit_tensor& output,
                     double number, const ropekit_tensor& scales, const IndexOf& index_of) {
    const double division_error = real_ == ROPEKIT_FLOAT64 ? 0x1p-51 : 0x1p-22;
    for (int64_t h = 0; h < data.shape[dims_.head]; ++h) {
      const std::optional<double> scale = scale_of(number, scales, h);
      for (int64_t c = 0; scale && heads != nullptr && c < data.shape[dims_.channel()]; ++c) {
        const Estimate held = is_eager() ? through_data_type((*heads)[h][c]) : (*heads)[h][c];
        const double value = held.value / *scale;
        const double error = held.error / std::abs(*scale) +
                             (scale == 1 ? 0 : std::abs(value) * division_error + 1e-300);
        expected_.holds(output, index_of(h, c), converted({value, error}, output.dtype));
      }
    }
  }

  // `changes(channel)` says whether a channel was normalised or rotated. The others keep their
  // bits.
  template <class Changes>
  void expect_result(const Operand& operand, const ropekit_tensor& from, const Token& token,
                     const Heads& heads, const Changes& changes) {
    const auto index_of = [&](int64_t head, int64_t channel) {
      return data_index(token, head, channel);
    };
    if (operand.out.dtype != from.dtype || (operand.scale != 0 && operand.scale != 1) ||
        given(operand.scales)) {
      return expect_output(from, &heads, operand.out, operand.scale, operand.scales, index_of);
    }
    for_each_channel(from, [&](int64_t head, int64_t channel) {
      if (changes(channel))
        return expected_.holds(operand.out, index_of(head, channel), heads[head][channel]);
      expected_.copies(from, operand.out, index_of(head, channel));
    });
  }

  void expect_transformed(const Operand& operand, const ropekit_tensor& from, const Token& token,
                          const Heads& heads) {
    expect_result(operand, from, token, heads, [&](int64_t channel) {
      return is_normalised(operand, channel) || in_window(channel, from.shape[dims_.channel()]);
    });
  }

  void pass_through(const Token& token) {
    for (const Operand& operand : operands_) {
      const ropekit_tensor& from = is(Entry::rotate) ? operand.in : operand.out_grad;
      expect_result(operand, from, token, read_heads(from, token), [](int64_t) { return false; });
    }
    cache(token, nullptr, {});
  }

  void rotate_heads(Heads& heads, const Token& token, bool adjoint) const {
    std::vector<Pair> pairs;
    for (size_t head = 0; head < heads.size(); ++head) {
      if (head == 0 || first_table(0).ndim == 4 || tables_.second_cos.ndim == 4)
        pairs = pairs_of(token, static_cast<int64_t>(head));
      heads[head] = rotated(heads[head], pairs, adjoint);
    }
  }

  Heads forward(const Operand& operand, const Token& token) {
    Heads heads = read_heads(operand.in, token);
    const bool after = has_flag(ROPEKIT_NORM_AFTER);
    if (operand.has_norm && !after) normalise(operand, heads);
    rotate_heads(heads, token, (call_.flags & ROPEKIT_ADJOINT) != 0);
    if (after && has_flag(ROPEKIT_NORM_ROUND_BETWEEN)) {
      for_each_channel(operand.in, [&](int64_t h, int64_t c) {
        if (is_normalised(operand, c)) heads[h][c] = through_data_type(heads[h][c]);
      });
    }
    if (operand.has_norm && after) normalise(operand, heads);
    expect_transformed(operand, operand.in, token, heads);
    return heads;
  }

  void backward(size_t number, const Token& token) {
    const Operand& operand = operands_[number];
    const bool after = has_flag(ROPEKIT_NORM_AFTER);
    Heads x = read_heads(operand.in, token);
    Heads grad = read_heads(operand.out_grad, token);
    after ? rotate_heads(x, token, false) : rotate_heads(grad, token, true);
    if (operand.has_norm) normalise_backward(operand, x, grad, parameter_grads_[number]);
    if (after) rotate_heads(grad, token, true);
    expect_transformed(operand, operand.out_grad, token, grad);
  }

  // With no keys, the token is not cached.
  void cache(const Token& token, const Heads* keys, const Index& slot) {
    const ropekit_store& store = arguments_.store;
    const auto index_of = [&](int64_t head, int64_t channel) {
      return Index{slot[0], slot[1], head, channel};
    };
    if (given(store.k_cache))
      expect_output(call_.k, keys, store.k_cache, store.k_scale, store.k_scales, index_of);
    if (!given(store.v)) return;
    const Heads values = read_heads(store.v, token);
    expect_output(store.v, keys != nullptr ? &values : nullptr, store.v_cache, store.v_scale,
                  store.v_scales, index_of);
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

    for (size_t number = 0; number < operands_.size(); ++number) {
      if (is(Entry::norm_backward)) {
        backward(number, token);
        continue;
      }
      const Heads heads = forward(operands_[number], token);
      if (number == 1) cache(token, slot ? &heads : nullptr, slot.value_or(Index{}));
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
      row = rotated(row, pairs, false);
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

  std::array<ParameterGrads, 2> parameter_grads_;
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
