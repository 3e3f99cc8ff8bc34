// The operation as the documentation defines it, one element at a time. It reads only the C ABI's
// description of a call, and shares no code with the library.
#include <optional>

#include "engine/expectation.hpp"

namespace ropekit::test {
namespace {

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

std::string text_of(double integer) { return std::to_string(static_cast<int64_t>(integer)); }

class Reference {
 public:
  Reference(const Case& test, Expectation& expected) : test_(test), expected_(expected) {
    if (is(Entry::shift) && window_.pairing == ROPEKIT_INTERLEAVED_TO_HALF) {
      window_.pairing = ROPEKIT_HALF;
    }
  }

  void run() {
    const ropekit_tensor& model = is(Entry::shift)    ? arguments_.shift.slots
                                  : is(Entry::tables) ? arguments_.cos_out
                                                      : call_.q;
    const int64_t batch = dims_.packed() ? 1 : model.shape[dims_.batch];
    const int64_t length = model.shape[dims_.step];
    if (!boundaries_are_sound(length)) return allow_any_results();
    for (int64_t b = 0; b < batch; ++b) {
      for (int64_t s = 0; s < length; ++s) {
        const Token token{b, s, b, s};
        is(Entry::shift) ? shift(token) : is(Entry::tables) ? write_tables(token) : rotate(token);
      }
    }
    for (size_t i = 0; i < operands_.size(); ++i) expect_weight_grad(i);
  }

 private:
  struct Operand {
    ropekit_tensor in, out, weight, out_grad, weight_grad;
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
    std::vector<Operand> all{{call_.q, target(call_.q, call_.q_out, grads.q_grad),
                              arguments_.norm.q_weight, grads.q_out_grad, grads.q_weight_grad},
                             {call_.k, target(call_.k, call_.k_out, grads.k_grad),
                              arguments_.norm.k_weight, grads.k_out_grad, grads.k_weight_grad}};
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
    std::vector<ropekit_tensor> written{arguments_.store.k_cache, arguments_.store.v_cache};
    for (const Operand& operand : operands_) {
      written.insert(written.end(), {operand.out, operand.weight_grad});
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
    bool sound = true;
    for (int64_t axis = 0; axis <= highest; ++axis) {
      const double at = position(token, axis);
      if (arguments_.rope) {
        if (std::isfinite(at)) continue;
        expected_.may_report(ROPEKIT_OUT_OF_RANGE, "finite");
      } else {
        const ropekit_tensor& table = first_table(axis);
        if (at >= 0 && at < static_cast<double>(table.shape[table.ndim - 2])) continue;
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
                                   int64_t column) const {
    const auto row = static_cast<int64_t>(position(token, axis));
    if (table.ndim == 2) return get(table, {row, column});
    return get(table, {table.shape[0] == 1 ? 0 : token.sequence, row, column});
  }

  void set_from_tables(Pair& pair, const Token& token, int64_t number) const {
    const bool two_tables = given(tables_.second_cos);
    const int64_t channels = window_.rotary_dim / (two_tables ? 2 : 1);
    const int64_t axis = pair.out_p / channels;
    const ropekit_tensor& table = first_table(axis);
    const bool per_channel = table.shape[table.ndim - 1] == channels;
    const int64_t u = per_channel ? pair.out_p % channels : number % (channels / 2);
    const int64_t v = per_channel ? pair.out_q % channels : u;
    pair.cos_u = table_entry(table, token, axis, u);
    pair.cos_v = table_entry(table, token, axis, v);
    if (given(tables_.angles)) {
      pair.sin_u = std::sin(pair.cos_u);
      pair.sin_v = std::sin(pair.cos_v);
      pair.cos_u = std::cos(pair.cos_u);
      pair.cos_v = std::cos(pair.cos_v);
    } else {
      const ropekit_tensor& sin = axis == 1 ? tables_.second_sin : tables_.sin;
      pair.sin_u = table_entry(sin, token, axis, u);
      pair.sin_v = table_entry(sin, token, axis, v);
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

  [[nodiscard]] std::vector<Pair> pairs_of(const Token& token) const {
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
                      : set_from_tables(pair, token, number);
    }
    return pairs;
  }

  [[nodiscard]] double unit_error() const { return real_ == ROPEKIT_FLOAT64 ? 1e-12 : 1e-6; }

  // x * a + y * b. With cos and sin and no norm, the bits are fixed: two rounded products and one
  // rounded sum.
  [[nodiscard]] Estimate combine(const Pair& pair, Estimate x, double a, Estimate y,
                                 double b) const {
    if (given(tables_.cos) && !given(arguments_.norm.q_weight)) {
      const int32_t settled = tables_.rounding == ROPEKIT_ROUND_EAGER ? call_.q.dtype : real_;
      const auto settle = [&](double value) { return round_to(settled, round_to(real_, value)); };
      return {settle(settle(x.value * round_to(real_, a)) + settle(y.value * round_to(real_, b)))};
    }
    const double largest = std::max(
        {std::abs(pair.cos_u), std::abs(pair.sin_u), std::abs(pair.cos_v), std::abs(pair.sin_v)});
    const double size = std::sqrt(x.value * x.value + y.value * y.value) * largest;
    return {x.value * a + y.value * b,
            pair.error * size + x.error * std::abs(a) + y.error * std::abs(b) + 1e-300};
  }

  [[nodiscard]] Row turn(const Row& x, const std::vector<Pair>& pairs, bool adjoint) const {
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

  // ---- The norm ----

  [[nodiscard]] bool spans_heads(const Operand& operand) const {
    return operand.weight.ndim == 2 || operand.weight.shape[0] != operand.in.shape[dims_.channel()];
  }

  // In row-major order.
  [[nodiscard]] int64_t weight_number(const Operand& operand, int64_t head, int64_t channel) const {
    return (spans_heads(operand) ? head * operand.in.shape[dims_.channel()] : 0) + channel;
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
  std::array<Row, 2> weight_grads_;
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
  }
  return expected;
}

}  // namespace ropekit::test
