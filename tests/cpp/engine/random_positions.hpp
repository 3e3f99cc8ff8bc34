// Draws a rope, and the positions of the tokens.
#pragma once

#include "engine/random_stages.hpp"
#include "ropekit/error.hpp"

namespace ropekit::test {

class PositionDrawer : protected StageDrawer {
 protected:
  using StageDrawer::StageDrawer;

  [[nodiscard]] ropekit_window given_window() const {
    ropekit_window window = window_;
    if (window.rotary_dim == 0) window.rotary_dim = ROPEKIT_NO_ROTATION;
    return window;
  }

  void make_rope() {
    const auto pairs = static_cast<size_t>(window_.rotary_dim / 2);
    std::vector<double>& frequencies = test_.frequencies;
    frequencies.resize(pairs);
    ropekit_rope_settings settings{
        .struct_size = sizeof settings, .head_dim = q_.size, .window = given_window()};
    const ropekit_scaling yarn{.struct_size = sizeof yarn,
                               .rope_type = ROPEKIT_SCALING_YARN,
                               .factor = 4,
                               .original_max_position_embeddings = 4096,
                               .attention_factor = 1.3};
    const ropekit_scaling dynamic{.struct_size = sizeof dynamic,
                                  .rope_type = ROPEKIT_SCALING_DYNAMIC,
                                  .factor = 2,
                                  .max_position_embeddings = random_.pick({40, 1 << 17, 1 << 30})};
    if (pairs > 1 && q_.count > 0 && random_.percent(12)) {
      settings.scaling = &dynamic;
      test_.max_length = is(Entry::shift) ? 0 : dynamic.max_position_embeddings;
      call_.seq_len = arguments_.shift.seq_len =
          random_.between(1, dynamic.max_position_embeddings);
    } else if (pairs > 0 && random_.percent(40)) {
      for (double& frequency : frequencies) frequency = random_.real(0, 1);
      settings.inv_freq = frequencies.data();
      settings.inv_freq_count = pairs;
    } else {
      settings.theta = random_.pick({100.0, 1e4, 1e6});
      settings.scaling = pairs > 0 && random_.percent(30) ? &yarn : nullptr;
      test_.amplitude = settings.scaling != nullptr ? yarn.attention_factor : 1;
    }
    if (pairs > 0 && (form_ == Form::axes || sometimes(30))) {
      const int64_t highest = random_.between(0, 3);
      test_.axes.resize(pairs);
      for (int32_t& axis : test_.axes) axis = static_cast<int32_t>(random_.between(0, highest));
      std::ranges::sort(frequencies, std::greater{});  // or the rope would need positions
      settings.axes = test_.axes.data();
      settings.axes_count = pairs;
      axis_count_ = *std::max_element(test_.axes.begin(), test_.axes.end()) + 1;
    }
    ropekit_rope* rope = nullptr;
    detail::throw_if_failed(ropekit_rope_create(&settings, &rope));
    arguments_.rope.reset(rope, ropekit_rope_destroy);
    detail::throw_if_failed(ropekit_rope_frequencies(rope, 0, frequencies.data(), pairs));
  }

  void add_boundaries() {
    sequences_ = random_.percent(3) ? 0 : random_.between(1, 9);
    const int64_t end = sequences_ == 0       ? 0
                        : random_.percent(60) ? length_
                                              : random_.between(0, length_);
    std::vector<int64_t> boundaries(sequences_ + 1);
    for (int64_t& boundary : boundaries) boundary = random_.between(0, end);
    std::sort(boundaries.begin(), boundaries.end());
    boundaries.front() = 0;
    boundaries.back() = end;
    call_.cu_seqlens = place(index_type(), {sequences_ + 1});
    auto next = boundaries.begin();
    test_.memory.fill(call_.cu_seqlens, [&] { return static_cast<double>(*next++); });
    if (faulty(8)) {
      const double far = far_index(call_.cu_seqlens.dtype);
      spoil_one(call_.cu_seqlens,
                random_.pick({-1.0, 1.0, static_cast<double>(length_ + 1), far, -far}));
    }
  }

  // They lie in [least, least + range).
  void add_positions(int32_t dtype, int64_t least, int64_t range) {
    const bool may_share = !is(Entry::tables);
    const bool shared = may_share && call_.layout != ROPEKIT_SBHD && random_.percent(25);
    Shape shape = token_shape(shared ? 1 : batch_, length_);
    if (axis_count_ > 0) {
      shape.insert(shape.begin(), random_.percent(85) ? axis_count_ : 1);
    } else if (may_share && random_.percent(20)) {
      shape = {length_};
    }
    if (is_integer(dtype)) {
      call_.positions = integers(dtype, shape, least, least + range - 1);
    } else {
      call_.positions = filled(place(dtype, shape), -1e5, 1e5);
    }

    // Any integer is a position for a rope.
    if (arguments_.rope && is_integer(dtype)) return;
    const auto junk = [&] {
      if (!is_integer(dtype)) return random_.pick({kInfinity, -kInfinity, kNan});
      return random_.pick({static_cast<double>(least - 1), static_cast<double>(least + range),
                           far_index(dtype), -far_index(dtype)});
    };
    if (faulty(10)) spoil_one(call_.positions, junk());
    const ropekit_tensor& slots = arguments_.store.slots;
    if (!given(slots) || shape_of(slots) != shape || q_.count == 0) return;
    for_each_index(slots, [&](const Index& index) {
      if (test_.memory.get(slots, index) < 0) test_.memory.set(call_.positions, index, junk());
    });
  }

  // Returns how many rows a table needs. Large parts of a position cancel in its sum.
  int64_t draw_places() {
    const bool has_rope = arguments_.rope != nullptr;
    const auto base = [&](int32_t dtype) {
      const int64_t most = int64_t{1} << (dtype == ROPEKIT_INT64 ? 40 : 29);
      return is_integer(dtype) && random_.percent(25) ? random_.between(-most, most) : 0;
    };
    int64_t rows = length_;
    if (dims_.packed() && !is_simple_ && sometimes(55)) add_boundaries();
    if (form_ == Form::axes || random_.percent(55)) {
      const int32_t dtype = has_rope && unusually(25)
                                ? random_.pick({ROPEKIT_FLOAT32, ROPEKIT_FLOAT64})
                                : index_type();
      const int64_t least = base(dtype);
      rows = has_rope ? random_.pick({50, 1 << 17, 1 << 30}) : random_.between(1, 12);
      add_positions(dtype, least, rows);
      call_.offset -= least;
    }
    if (sometimes(30)) {
      const int32_t dtype = index_type();
      const int64_t least = base(dtype);
      const int64_t batch = random_.percent(70) ? batch_ : 1;
      const Shape per_token = token_shape(batch, random_.percent(70) ? length_ : 1);
      call_.offsets =
          integers(dtype, given(call_.positions) ? per_token : Shape{sequences_}, least, least + 3);
      call_.offset -= least;
      rows += 3;
    }
    const int64_t extra = !random_.percent(30) ? 0
                          : has_rope           ? random_.between(-(1 << 30), 1 << 30)
                                               : random_.between(1, 3);
    call_.offset += extra;
    return rows + extra;
  }
};

}  // namespace ropekit::test
