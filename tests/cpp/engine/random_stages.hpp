// Draws the stages around the rotation: the norm, the results and the caches.
#pragma once

#include "engine/random_tensors.hpp"

namespace ropekit::test {

struct HeadShape {
  int64_t count;
  int64_t size;
};

class StageDrawer : protected TensorDrawer {
 protected:
  using TensorDrawer::TensorDrawer;

  [[nodiscard]] bool is(Entry entry) const { return arguments_.entry == entry; }

  int32_t type_beside_data() {
    return is_usual_ ? random_.pick<int32_t>({dtype_, ROPEKIT_FLOAT32}) : data_type();
  }

  [[nodiscard]] Shape token_shape(int64_t batch, int64_t length) const {
    if (dims_.packed()) return {length};
    return dims_.batch < dims_.step ? Shape{batch, length} : Shape{length, batch};
  }

  // A GPU launches nothing for a call with no data, and so cannot see that call's faults.
  bool faulty(int chance) { return q_.count * batch_ * length_ > 0 && random_.percent(chance); }

  void add_norm(bool has_k) {
    ropekit_norm& norm = arguments_.norm;
    norm.eps = random_.pick({1e-6, 0.25});
    norm.weight_offset = random_.pick({0.0, 0.0, 1.0});
    if (form_ == Form::none && random_.percent(55))
      norm.over = random_.percent(50) ? ROPEKIT_OVER_HEADS : ROPEKIT_OVER_HEAD;
    const bool is_rms_before = is_simple_ || random_.percent(55);
    const auto maybe = [&](int chance) { return !is_rms_before && random_.percent(chance); };
    const bool only_k = has_k && (form_ == Form::latent || maybe(25));
    const bool has_unrotated =
        (only_k || q_.size > window_.rotary_dim) && (!has_k || k_.size > window_.rotary_dim);
    if (has_unrotated && (form_ == Form::latent || maybe(50))) norm.over = ROPEKIT_OVER_UNROTATED;
    if (form_ == Form::layer_norm || maybe(45)) norm.kind = ROPEKIT_LAYER_NORM;
    if (form_ == Form::norm_after || maybe(40)) norm.flags |= ROPEKIT_NORM_AFTER;
    if (random_.percent(arguments_.rope ? 3 : 20)) norm.flags |= ROPEKIT_NORM_ROUND_BEFORE_WEIGHT;
    if (random_.percent(arguments_.rope ? 3 : 30)) norm.flags |= ROPEKIT_NORM_ROUND_BETWEEN;

    const bool usually_per_head = form_ == Form::weight_per_head || (!is_simple_ && sometimes(45));
    const auto add = [&](HeadShape heads, ropekit_tensor& weight, ropekit_tensor& bias,
                         uint64_t without_weight) {
      const int64_t size =
          heads.size - (norm.over == ROPEKIT_OVER_UNROTATED ? window_.rotary_dim : 0);
      const bool has_weight = !maybe(20);
      const bool per_head = has_weight && usually_per_head != unusually(15);
      const bool flat = norm.over == ROPEKIT_OVER_DEFAULT || random_.percent(30);
      const Shape shape = !per_head ? Shape{size}
                          : flat    ? Shape{heads.count * size}
                                    : Shape{heads.count, size};
      const auto draw = [&](double least, double most) {
        const int32_t type = form_ == Form::float32_weights               ? ROPEKIT_FLOAT32
                             : form_ != Form::none || random_.percent(70) ? dtype_
                                                                          : type_beside_data();
        return filled(maybe_expanded(place(type, shape)), least, most);
      };
      if (has_weight) weight = draw(0.4 - norm.weight_offset, 1.6 - norm.weight_offset);
      if (!has_weight) norm.flags |= without_weight;
      if (form_ == Form::layer_norm || maybe(40)) bias = draw(-1, 1);
    };
    if (!only_k) add(q_, norm.q_weight, norm.q_bias, ROPEKIT_NORM_Q_WITHOUT_WEIGHT);
    if (has_k) add(k_, norm.k_weight, norm.k_bias, ROPEKIT_NORM_K_WITHOUT_WEIGHT);
  }

  int32_t output_type() {
    return random_.pick<int32_t>({dtype_, is_usual_ ? dtype_ : data_type(),
                                  is_usual_ ? dtype_ : data_type(), ROPEKIT_FLOAT8_E4M3,
                                  ROPEKIT_FLOAT8_E5M2});
  }

  void draw_scale(double& number, ropekit_tensor& tensor, int64_t heads) {
    number = random_.pick({1.0, 1.0, 0.37, -2.0, 0.003, 3e-5, 300.0});
    if ((is_simple_ && form_ != Form::quantized) || !random_.percent(35)) return;
    number = 1;
    const Shape shape = random_.percent(40)   ? Shape{1}
                        : random_.percent(70) ? Shape{heads}
                                              : Shape{heads, 1};
    tensor = filled(place(type_beside_data(), shape), 0.01, 3);
    if (heads > 0 && faulty(10)) spoil_one(tensor, random_.pick({0.0, kInfinity, kNan}));
  }

  // Distinct slots, some of them padding, in a cache of the returned [pages, page_size].
  Shape add_slots(ropekit_tensor& slots) {
    const int64_t page_size = random_.pick({1, 2, 3, 16});
    const int64_t pages = (batch_ * length_ + page_size - 1) / page_size + random_.between(0, 1);
    std::vector<double> unused(pages * page_size);
    std::iota(unused.begin(), unused.end(), 0);
    random_.shuffle(std::span(unused));
    slots = place(index_type(), token_shape(batch_, length_));
    const int padding = random_.pick({0, 25});
    test_.memory.fill(slots, [&] {
      const double slot = unused.back();
      unused.pop_back();
      return random_.percent(padding) ? random_.pick({-1.0, -far_index(slots.dtype)}) : slot;
    });
    if (faulty(8)) {
      spoil_one(slots,
                random_.pick({static_cast<double>(pages * page_size), far_index(slots.dtype)}));
    }
    return {pages, page_size};
  }

  void add_store() {
    ropekit_store& store = arguments_.store;
    const Shape pages = add_slots(store.slots);
    const bool converts = !is_usual_ || random_.percent(35);
    const auto make = [&](ropekit_tensor& cache, double& scale, ropekit_tensor& scales,
                          HeadShape heads) {
      cache =
          place(converts ? output_type() : dtype_, {pages[0], pages[1], heads.count, heads.size});
      scale = 1;
      if (converts) draw_scale(scale, scales, heads.count);
    };
    make(store.k_cache, store.k_scale, store.k_scales, k_);
    if (given(store.v)) make(store.v_cache, store.v_scale, store.v_scales, v_);
  }

  Arguments& arguments_ = test_.arguments;
  ropekit_call& call_ = arguments_.call;
  ropekit_window& window_ = test_.window;

  int32_t dtype_ = 0;
  Dims dims_{};
  int64_t batch_ = 0;
  int64_t length_ = 0;
  int64_t sequences_ = 0;
  int64_t axis_count_ = 0;
  HeadShape q_{};
  HeadShape k_{};
  HeadShape v_{};
};

}  // namespace ropekit::test
