// Draws valid calls, and then puts faults in the indices of some.
#include "engine/case.hpp"
#include "engine/random_positions.hpp"

namespace ropekit::test {
namespace {

class Generator : PositionDrawer {
 public:
  Generator(uint64_t seed, Size size, ropekit_device device)
      : PositionDrawer(seed, device), size_(size) {}

  Case generate() {
    const int64_t draw = random_.between(0, 99);
    arguments_.entry = draw < 70   ? Entry::rotate
                       : draw < 90 ? Entry::norm_backward
                       : draw < 96 ? Entry::shift
                                   : Entry::tables;
    const bool on_tokens = is(Entry::rotate) || is(Entry::norm_backward);
    is_usual_ = !is(Entry::tables) && random_.percent(45);
    dtype_ =
        is_usual_
            ? random_.pick({ROPEKIT_BFLOAT16, ROPEKIT_BFLOAT16, ROPEKIT_FLOAT16, ROPEKIT_FLOAT32})
            : data_type();
    if (is(Entry::shift) && random_.percent(35))
      dtype_ = random_.pick({ROPEKIT_FLOAT8_E4M3, ROPEKIT_FLOAT8_E5M2});
    is_simple_ = is_usual_ && random_.percent(50);
    if (is_usual_ && is(Entry::rotate) && random_.percent(is_simple_ ? 55 : 40)) {
      form_ = static_cast<Form>(random_.between(1, static_cast<int>(Form::quantized)));
      is_simple_ = true;
    }
    const bool has_rope =
        form_ == Form::none ? !on_tokens || random_.percent(45) : form_ != Form::tables_per_head;
    if (form_ != Form::none) dtype_ = random_.pick({ROPEKIT_BFLOAT16, ROPEKIT_FLOAT16});
    const int64_t grain_bytes = is_usual_ ? 16 : random_.pick({16, 16, 8, 1});
    grain_ = std::max<int64_t>(grain_bytes / bytes_of(dtype_), 1);
    call_.layout = on_tokens ? random_.pick({ROPEKIT_BSHD, ROPEKIT_SBHD, ROPEKIT_BHSD, ROPEKIT_THD,
                                             ROPEKIT_THD, ROPEKIT_HTD, ROPEKIT_NO_LAYOUT})
                             : random_.pick({ROPEKIT_BSHD, ROPEKIT_THD});
    dims_ = Dims::of(call_.layout);

    draw_window(has_rope);
    draw_counts(has_rope);
    if (has_rope) make_rope();
    if (on_tokens) draw_call();
    if (is(Entry::shift)) draw_shift();
    if (is(Entry::tables)) draw_table_output();
    if (is(Entry::norm_backward)) add_gradients();
    if (size_ == Size::small && random_.percent(12)) break_a_rule(test_, random_);
    return std::move(test_);
  }

 private:
  [[nodiscard]] Shape data_shape(HeadShape heads) const {
    Shape shape(dims_.channel() + 1, heads.size);
    if (!dims_.packed()) shape[dims_.batch] = batch_;
    shape[dims_.step] = length_;
    shape[dims_.head] = heads.count;
    return shape;
  }

  // Separate tensors, or slices of one buffer: along its heads, or along each token's row.
  std::vector<ropekit_tensor> place_data(const std::vector<HeadShape>& parts) {
    HeadShape joined{0, parts[0].size};
    int64_t row = grains(0, 1);
    bool alike = true;
    for (const HeadShape& part : parts) {
      joined.count += part.count;
      row += part.count * part.size;
      alike = alike && part.size == joined.size;
    }
    const bool packed = random_.percent(35);
    const bool by_heads = alike && random_.percent(50);
    const HeadShape whole_shape = by_heads ? joined : HeadShape{1, row};
    const ropekit_tensor whole =
        packed ? place(dtype_, data_shape(whole_shape), false) : ropekit_tensor{};

    std::vector<ropekit_tensor> result;
    int64_t first = 0;
    for (const HeadShape& part : parts) {
      if (!packed) {
        result.push_back(place(dtype_, data_shape(part)));
      } else if (by_heads) {
        result.push_back(slice(whole, dims_.head, first, part.count));
      } else {
        ropekit_tensor& view = result.emplace_back(slice(whole, dims_.channel(), first, part.size));
        view.shape[dims_.head] = part.count;
        view.strides[dims_.head] = part.size * view.strides[dims_.channel()];
      }
      first += part.count * (by_heads ? 1 : part.size);
    }
    return result;
  }

  // ---- Sizes ----

  void draw_window(bool has_rope) {
    window_.pairing = random_.pick({ROPEKIT_HALF, ROPEKIT_HALF, ROPEKIT_INTERLEAVED,
                                    ROPEKIT_INTERLEAVED, ROPEKIT_INTERLEAVED_TO_HALF});
    window_.blocks = unusually(43) ? random_.pick({2, 2, 3}) : 1;
    const int64_t most_pairs = !random_.percent(6) ? random_.pick({8, 40, 64})
                               : has_rope          ? 256
                                                   : 1300;
    int64_t block_pairs = grains(1, std::max<int64_t>(most_pairs / window_.blocks / grain_, 1));
    // Interleaved data can be an odd number of packets wide.
    if (window_.pairing == ROPEKIT_INTERLEAVED && random_.percent(30)) {
      block_pairs = std::max<int64_t>(block_pairs - grain_ / 2, 1);
    }
    if (is_usual_ && random_.percent(70)) block_pairs = random_.pick({4, 16, 64, 128});
    window_.rotary_dim = 2 * block_pairs * window_.blocks;

    const bool rotates = is(Entry::shift) || is(Entry::tables) || !random_.percent(4);
    const int64_t width = window_.rotary_dim;
    if (!rotates) window_.rotary_dim = 0;

    const auto margin = [&](int chance) {
      if (is_usual_ && random_.percent(6)) return width * random_.pick({1, 3});
      return sometimes(chance) ? grains(1, random_.percent(8) ? 150 : 5) : 0;
    };
    const int64_t before = form_ == Form::latent ? 2 * width : margin(25);
    const int64_t after = margin(30) + width - window_.rotary_dim;
    const bool from_the_end = random_.percent(20);
    window_.rotary_offset = from_the_end ? -window_.rotary_dim - after : before;
    q_.size = before + window_.rotary_dim + after;
    k_.size = from_the_end ? margin(70) + window_.rotary_dim + after : q_.size;
    v_.size = !unusually(30) ? k_.size : grains(1, random_.percent(10) ? 200 : 12);
  }

  void draw_counts(bool has_rope) {
    const auto heads = [&](int64_t size) {
      if (random_.percent(2)) return int64_t{0};
      const int64_t most = random_.percent(16) ? random_.pick({40, 130, 1100}) : 7;
      return random_.between(1, std::clamp<int64_t>(14000 / size, 1, most));
    };
    q_.count = heads(q_.size);
    k_.count = heads(k_.size);
    has_tables_per_head_ =
        form_ == Form::tables_per_head || (!has_rope && random_.percent(is_simple_ ? 15 : 10));
    if (has_tables_per_head_) k_.count = q_.count = std::min(q_.count, k_.count);
    v_.count = random_.percent(70) && v_.size <= k_.size ? k_.count : heads(v_.size);

    const bool large = size_ == Size::large;
    const int64_t row = (q_.count + 1) * q_.size + k_.count * k_.size;
    const int64_t budget = large ? 1'200'000 : random_.pick({1000, 4000, 12000});
    const int64_t tokens = std::clamp<int64_t>(budget / row, 2, large ? 40000 : 200);
    batch_ = dims_.packed() ? 1 : random_.between(1, std::min<int64_t>(tokens, 5));
    length_ = random_.between(large ? tokens / batch_ / 2 : 1, tokens / batch_);
    if (!large && random_.percent(2)) {
      (dims_.packed() || random_.percent(50) ? length_ : batch_) = 0;
    }
    if (is_usual_ && batch_ > 1 && (form_ != Form::none || random_.percent(50))) length_ = 1;
    sequences_ = batch_;
  }

  // ---- Tables ----

  // Cosines and sines are unrelated numbers, so that no identity between them can hide a mistake.
  void add_tables(int64_t rows) {
    ropekit_tables& tables = arguments_.tables;
    tables.window = given_window();
    if (window_.rotary_dim == 0) return;
    const bool two_tables = axis_count_ == 2;
    const bool angles = !two_tables && unusually(25);
    const bool eager =
        !angles &&
        (arguments_.has_norm()
             ? (arguments_.norm.flags & ROPEKIT_NORM_ROUND_BETWEEN) != 0 && random_.percent(70)
             : random_.percent(25));
    const int32_t dtype = eager ? dtype_ : type_beside_data();
    const int64_t width = window_.rotary_dim / (two_tables ? 2 : 1) / random_.between(1, 2);
    const auto make = [&](ropekit_tensor& first, ropekit_tensor* second) {
      Shape shape{std::max<int64_t>(rows + (faulty(4) ? -2 : random_.pick({0, 0, 2})), 0), width};
      if (has_tables_per_head_) shape.insert(shape.begin() + 1, q_.count);
      if (has_tables_per_head_ ||
          ((!dims_.packed() || given(call_.cu_seqlens)) && random_.percent(40))) {
        shape.insert(shape.begin(), random_.percent(75) ? sequences_ : 1);
      }
      const double most = angles ? random_.pick({4.0, 6e4}) : 1.2;
      first = filled(maybe_expanded(place(dtype, shape)), -most, most);
      if (second != nullptr) *second = filled(maybe_expanded(place(dtype, shape)), -most, most);
    };
    angles ? make(tables.angles, nullptr) : make(tables.cos, &tables.sin);
    if (two_tables) make(tables.second_cos, &tables.second_sin);
    if (two_tables && !given(call_.positions)) tables.grid_width = random_.between(0, 7);
    tables.rounding = eager ? ROPEKIT_ROUND_EAGER : ROPEKIT_ROUND_ONCE;
    if (width == q_.size && random_.percent(50)) tables.window.rotary_dim = 0;
    if (window_.blocks == 1 && random_.percent(50)) tables.window.blocks = 0;
  }

  // ---- Calls ----

  // In a plain call, the channels outside the window keep their junk, NaNs and all.
  void fill_data(ropekit_tensor& data, bool fused, bool only_read) {
    if (only_read && fused) data = maybe_expanded(data);
    const int channel = dims_.channel();
    const int64_t start =
        window_.rotary_offset + (window_.rotary_offset < 0 ? data.shape[channel] : 0);
    const double most = random_.pick({0.1, 2.0, 50.0});
    filled(fused ? data : slice(data, channel, start, window_.rotary_dim), -most, most);
    if (only_read && !fused && random_.percent(8)) {
      data.strides[random_.between(0, channel - 1)] = 0;
    }
  }

  void draw_call() {
    const bool forward = is(Entry::rotate);
    const bool has_norm =
        !forward || window_.rotary_dim == 0 || random_.percent(form_ == Form::none ? 38 : 90);
    const bool has_store = forward && !(is_simple_ && has_tables_per_head_) && random_.percent(30);
    const bool has_k = has_store || random_.percent(75);
    const bool has_v = has_store && random_.percent(70);
    const bool fused = has_norm || has_store;
    const bool may_stay = window_.pairing != ROPEKIT_INTERLEAVED_TO_HALF;
    const bool in_place = forward && may_stay && form_ != Form::quantized && random_.percent(45);
    const bool converts =
        forward && !in_place && (form_ == Form::quantized || (!is_simple_ && random_.percent(25)));

    std::vector<HeadShape> parts{q_, k_, v_};
    parts.resize(has_v ? 3 : has_k ? 2 : 1);
    const std::vector<ropekit_tensor> inputs = place_data(parts);
    const auto add = [&](size_t index, ropekit_tensor& in, ropekit_tensor& out, double& scale,
                         ropekit_tensor& scales) {
      const bool own_output = forward && !in_place && may_stay && random_.percent(10);
      fill_data(in = inputs[index], fused || converts, !in_place && !own_output);
      if (forward && !in_place)
        out = own_output ? in : place(converts ? output_type() : dtype_, shape_of(in));
      if (converts && random_.percent(70)) draw_scale(scale, scales, parts[index].count);
    };
    add(0, call_.q, call_.q_out, call_.q_out_scale, call_.q_out_scales);
    if (has_k) add(1, call_.k, call_.k_out, call_.k_out_scale, call_.k_out_scales);
    if (has_v) fill_data(arguments_.store.v = inputs[2], true, true);
    if (has_norm) add_norm(has_k);
    if (has_store) add_store();

    if (!arguments_.rope && window_.blocks == 2 && window_.rotary_dim > 0 && random_.percent(60))
      axis_count_ = 2;
    const int64_t rows = draw_places();
    if (!arguments_.rope) add_tables(rows);
    if (!fused && random_.percent(30)) call_.flags |= ROPEKIT_ADJOINT;
    if (!fused && !converts && given(call_.cu_seqlens) && random_.percent(25)) {
      call_.flags |= ROPEKIT_TOKENS_END_AT_CU_SEQLENS;
    }
  }

  void add_gradients() {
    ropekit_gradients& gradients = arguments_.gradients;
    const auto add = [&](const ropekit_tensor& input, const ropekit_tensor& weight,
                         ropekit_tensor& out_grad, ropekit_tensor& grad,
                         ropekit_tensor& weight_grad) {
      if (!given(input)) return;
      const bool in_place = window_.pairing != ROPEKIT_INTERLEAVED_TO_HALF && random_.percent(15);
      fill_data(out_grad = place(dtype_, shape_of(input)), true, !in_place);
      grad = in_place ? out_grad : place(dtype_, shape_of(input));
      if (given(weight) && random_.percent(85)) weight_grad = place(data_type(), shape_of(weight));
    };
    add(call_.q, arguments_.norm.q_weight, gradients.q_out_grad, gradients.q_grad,
        gradients.q_weight_grad);
    add(call_.k, arguments_.norm.k_weight, gradients.k_out_grad, gradients.k_grad,
        gradients.k_weight_grad);

    const ropekit_norm& norm = arguments_.norm;
    if (given(norm.q_bias) && random_.percent(85))
      gradients.q_bias_grad = place(data_type(), shape_of(norm.q_bias));
    if (given(norm.k_bias) && random_.percent(85))
      gradients.k_bias_grad = place(data_type(), shape_of(norm.k_bias));

    ropekit_call forward = call_;
    forward.norm = &norm;
    detail::throw_if_failed(ropekit_norm_backward_workspace(&forward, &gradients.workspace_bytes));
    gradients.workspace = place_workspace(gradients.workspace_bytes);
  }

  // Its size depends on the device, so it must not use up this case's draws.
  void* place_workspace(size_t bytes) {
    Random junk(random_.bits());
    ropekit_tensor workspace{};
    set_offset(workspace, test_.memory.reserve(static_cast<int64_t>(bytes), 16, junk));
    return workspace.data;
  }

  void draw_shift() {
    ropekit_shift& shift = arguments_.shift;
    const Shape pages = add_slots(shift.slots);
    const int64_t size = random_.percent(50) && q_.count <= k_.count ? k_.size : q_.size;
    shift.k_cache = filled(place(dtype_, {pages[0], pages[1], q_.count, size}), -2, 2);
    const int64_t most = random_.pick({10, 1 << 30});
    if (random_.percent(50)) {
      shift.deltas = integers(index_type(), shape_of(shift.slots), -most, most);
    }
    if (random_.percent(70)) shift.delta = random_.between(-most, most);
    const int64_t count = element_count(shift.slots);
    const bool conflicts = faulty(15);
    // Expanded deltas can conflict by accident, and a call with no heads must have no fault.
    const bool has_repeats = random_.percent(50) && q_.count > 0;
    for (int64_t repeats = has_repeats ? count / 2 : 0; repeats > 0; --repeats) {
      const Index from = nth_index(shift.slots, random_.between(0, count - 1));
      const Index to = nth_index(shift.slots, random_.between(0, count - 1));
      test_.memory.set(shift.slots, to, test_.memory.get(shift.slots, from));
      if (given(shift.deltas) && !conflicts) {
        test_.memory.set(shift.deltas, to, test_.memory.get(shift.deltas, from));
      }
    }
    if (random_.percent(70)) {
      detail::throw_if_failed(ropekit_rope_shift_workspace(&shift, &shift.workspace_bytes));
      shift.workspace = place_workspace(shift.workspace_bytes);
    }
  }

  void draw_table_output() {
    const int64_t most = random_.pick({100, 2147483647});
    add_positions(random_.pick({ROPEKIT_INT32, ROPEKIT_INT64, ROPEKIT_FLOAT32, ROPEKIT_FLOAT64}),
                  -most, 2 * most);
    Shape shape = token_shape(batch_, length_);
    shape.push_back(window_.rotary_dim / 2);
    arguments_.cos_out = place(dtype_, shape);
    arguments_.sin_out = place(dtype_, shape);
  }

  Size size_;
  bool has_tables_per_head_ = false;
};

}  // namespace

Case random_case(uint64_t seed, Size size, ropekit_device device) {
  return Generator(seed, size, device).generate();
}

}  // namespace ropekit::test
