// One head of a few tokens, in the registers where a tensor core leaves its product.
//
// Four lanes, a quad, share each row. Of every 8 columns, a lane holds two:
//
//   channel   0 1 2 3 4 5 6 7   8 9 10 11 12 13 14 15   ...
//   lane      0 0 1 1 2 2 3 3   0 0  1  1  2  2  3  3
//   value     0 1               2 3                     (in lane 0)
//
// So a lane has both channels of its pairs in either pairing, and its values of a window are an
// unpacked Fragment. The rotation takes no shuffle, and a norm's sum takes two.
//
// A warp has its scheduler to itself, so nothing hides its waits. Each step therefore takes all the
// rows together, and loads what they share once.
#pragma once

#include "ropekit/epilogue/angles.hpp"

namespace ropekit::epilogue {

// A Quad has `lane`, from 0 to 3, and read(value, lane), which gives that lane's value. All four
// lanes take every step together.
template <class T, int kHeadSize, int kRows, class Quad>
class Head {
 public:
  static constexpr int kValues = kHeadSize / 4;  // of one row
  static constexpr int64_t kNotStored = INT64_MIN;
  using Frequencies = LaneFrequencies<kHeadSize>;

  // `index` is the head's number in its operand. Each two rows are `stride` after the two before.
  ROPEKIT_INLINE Head(const float* accumulators, int stride, uint32_t index, const Quad& quad)
      : index_(index), quad_(quad) {
    for_values([&](int row, int i) {
      values_[row][i] = accumulators[row / 2 * stride + i / 2 * 4 + row % 2 * 2 + i % 2];
    });
  }

  ROPEKIT_INLINE void add(const Parameter& bias) {
    bool all[kRows];
    ROPEKIT_UNROLL
    for (bool& wanted : all) wanted = true;
    add(bias, all);
  }

  ROPEKIT_INLINE void normalize(const Norm& norm, const bool (&wanted)[kRows]) {
    if (norm.kind == NormKind::none) return;
    const device::NormGroup<float> group{1.F / kHeadSize, norm.eps};
    float sums[kRows];
    if (norm.kind == NormKind::layer) {
      sum_rows(sums, [](float value, float sum) { return value + sum; });
      ROPEKIT_UNROLL
      for (int row = 0; row < kRows; ++row) sums[row] = wanted[row] ? group.mean(sums[row]) : 0;
      for_values([&](int row, int i) { values_[row][i] -= sums[row]; });
    }

    Part gains;
    load(norm.weight, 0, gains);
    sum_rows(sums, [](float value, float sum) {
      return device::detail::multiply_add(value, value, sum);
    });
    float inverse_rms[kRows];
    ROPEKIT_UNROLL
    for (int row = 0; row < kRows; ++row) inverse_rms[row] = group.inverse_rms(sums[row]);
    ROPEKIT_UNROLL
    for (int first = 0; first < kValues; first += kPart) {
      if (first > 0) load(norm.weight, first, gains);
      unpack(norm.weight, gains);
      ROPEKIT_UNROLL
      for (float& gain : gains) gain += norm.weight_offset;
      for_part(first, wanted, [&](float& value, int row, int i) {
        value = device::normalize(value, inverse_rms[row], gains[i]);
      });
    }
    add(norm.bias, wanted);
  }

  // `first` are the lane's first frequencies, and lane r's position_on(axis) is that of row r. Each
  // axis takes a pass, in which the pairs of the other axes turn by nothing.
  template <class PositionOn>
  ROPEKIT_INLINE void rotate(const Window& window, const Frequencies& first,
                             const PositionOn& position_on, const bool (&wanted)[kRows]) {
    if (window.pairs == 0) return;
    if (window.amplitude != 1) {
      for_values([&](int row, int i) {
        const uint32_t quarter_start = i / (kValues / 4) * (kHeadSize / 4);
        const bool is_inside = quarter_start - window.start < 2 * window.pairs;
        values_[row][i] *= wanted[row] && is_inside ? window.amplitude : 1;
      });
    }
    uint32_t axis = 0;
    ROPEKIT_NO_UNROLL
    do {
      int64_t positions[kRows];
      share(position_on(axis), positions);
      rotate_from<0>(window, first, axis, positions, wanted);
    } while (++axis < window.axis_count);
  }

  // Lane r's `place` is that of row r, among the rows of the output's pages. A negative one is not
  // stored.
  ROPEKIT_INLINE void store(const Output& output, int32_t place) {
    const device::PageAndRow at = device::page_and_row(output.page_size, place < 0 ? 0 : place);
    const int64_t offset =
        at.page * output.page_stride + at.row * output.row_stride + index_ * output.head_stride;
    int64_t offsets[kRows];
    share(place < 0 ? kNotStored : offset, offsets);

    const float scale = output.scale_of<T>(index_);
    if (scale != 1) {
      if (!device::Scale<float>::is_valid(scale)) return;
      const device::Scale<float> by(scale);
      for_values([&](int row, int i) { values_[row][i] = by.divide(values_[row][i]); });
    }
    if (output.format == device::Format::e4m3) return store_as<device::Float8E4M3>(output, offsets);
    if (output.format == device::Format::e5m2) return store_as<device::Float8E5M2>(output, offsets);
    store_as<T>(output, offsets);
  }

  // Gives every lane the value of lane r as that of row r.
  template <class Value, class Shared>
  ROPEKIT_INLINE void share(Value own, Shared (&of_row)[kRows]) const {
    ROPEKIT_UNROLL
    for (int row = 0; row < kRows; ++row) of_row[row] = static_cast<Shared>(quad_.read(own, row));
  }

 private:
  // There are registers for the parameters of this many values.
  static constexpr int kPart = kValues < 32 ? kValues : 32;
  static constexpr int kBatch = Frequencies::kCount;
  using Part = float[kPart];

  template <class Body>
  ROPEKIT_INLINE static void for_values(const Body& body) {
    ROPEKIT_UNROLL
    for (int i = 0; i < kRows * kValues; ++i) body(i / kValues, i % kValues);
  }
  template <class Body>
  ROPEKIT_INLINE void for_part(int first, const bool (&wanted)[kRows], const Body& body) {
    ROPEKIT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (!wanted[row]) continue;
      ROPEKIT_UNROLL
      for (int i = 0; i < kPart; ++i) body(values_[row][first + i], row, i);
    }
  }

  ROPEKIT_INLINE void add(const Parameter& bias, const bool (&wanted)[kRows]) {
    if (bias.data == nullptr) return;
    ROPEKIT_UNROLL
    for (int first = 0; first < kValues; first += kPart) {
      Part terms;
      load(bias, first, terms);
      unpack(bias, terms);
      for_part(first, wanted, [&](float& value, int, int i) { value += terms[i]; });
    }
  }

  // The rows' sums are chains that run side by side.
  template <class AddTo>
  ROPEKIT_INLINE void sum_rows(float (&sums)[kRows], const AddTo& add_to) const {
    ROPEKIT_UNROLL
    for (float& sum : sums) sum = 0;
    for_values([&](int row, int i) { sums[row] = add_to(values_[row][i], sums[row]); });
    ROPEKIT_UNROLL
    for (uint32_t distance = 1; distance <= 2; ++distance) {
      ROPEKIT_UNROLL
      for (float& sum : sums) sum += quad_.read(sum, quad_.lane ^ distance);
    }
  }

  // Unpacking waits for the loads, so it is a step of its own. Until then, two values of type T lie
  // in the bits of the first of their two floats. A parameter that is not given is 1.
  ROPEKIT_INLINE void load(const Parameter& parameter, int first, Part& part) const {
    ROPEKIT_UNROLL
    for (float& value : part) value = 1;
    if (parameter.data == nullptr) return;
    parameter.is_float32 ? load(parameter.of_head<float>(index_) + 4 * first, part)
                         : load(parameter.of_head<T>(index_) + 4 * first, part);
  }
  template <class Element>
  ROPEKIT_INLINE void load(const Element* channels, Part& part) const {
    ROPEKIT_UNROLL
    for (int i = 0; i < kPart; i += 2) {
      const auto two = device::Vec<Element, 2>::load(channels + 2 * quad_.lane + 4 * i);
      part[i] = device::detail::bit_cast<float>(two.words[0]);
      if constexpr (sizeof(Element) == sizeof(float)) part[i + 1] = two.words[1];
    }
  }
  ROPEKIT_INLINE static void unpack(const Parameter& parameter, Part& part) {
    if (parameter.data == nullptr || parameter.is_float32) return;
    ROPEKIT_UNROLL
    for (int i = 0; i < kPart; i += 2)
      device::Vec<T, 2>{{device::detail::bit_cast<uint32_t>(part[i])}}.unpack(part + i);
  }

  // Rotates this lane's pairs from kFrom on.
  template <int kFrom>
  ROPEKIT_INLINE void rotate_from(const Window& window, const Frequencies& of_all_axes,
                                  uint32_t axis, const int64_t (&positions)[kRows],
                                  const bool (&wanted)[kRows]) {
    const Frequencies turns = of_all_axes.on_axis(axis, window, quad_.lane, kFrom);
    if (window.pairing == device::Pairing::half) {
      rotate_halves<kFrom>(window, turns, positions, wanted);
    } else {
      rotate_pairs<kBatch, 2 * kFrom, 2, 1>(turns, positions, wanted);
    }
    if constexpr (constexpr int kNext = kFrom + kBatch; kNext < kValues / 2)
      rotate_from<kNext>(window, {window, quad_.lane, kNext}, axis, positions, wanted);
  }

  // Walks through the windows that `allows_window` lists, the widest first, until one matches.
  template <int kFrom, int kFirst = 0, int kQuarters = 4>
  ROPEKIT_INLINE void rotate_halves(const Window& window, const Frequencies& turns,
                                    const int64_t (&positions)[kRows],
                                    const bool (&wanted)[kRows]) {
    if (window.start == kFirst * kHeadSize / 4 && window.pairs == kQuarters * kHeadSize / 8) {
      constexpr int kPairs = kQuarters * kValues / 8;
      constexpr int kCount = kPairs - kFrom < kBatch ? kPairs - kFrom : kBatch;
      rotate_pairs<kCount, kFirst * kValues / 4 + kFrom, 1, kPairs>(turns, positions, wanted);
    } else if constexpr (kQuarters > 1) {
      rotate_halves<kFrom, kFirst, kQuarters - 1>(window, turns, positions, wanted);
    } else if constexpr (kFirst < 3) {
      rotate_halves<kFrom, kFirst + 1, 3 - kFirst>(window, turns, positions, wanted);
    }
  }

  // Pair i is value kStart + i * kStep and the one kDistance after it. Unlike device::rotate, this
  // fuses a product with the sum, since no other processor has to match its bits.
  template <int kCount, int kStart, int kStep, int kDistance>
  ROPEKIT_INLINE void rotate_pairs(const Frequencies& turns, const int64_t (&positions)[kRows],
                                   const bool (&wanted)[kRows]) {
    ROPEKIT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (!wanted[row]) continue;
      ROPEKIT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const device::CosSin<float> angle = turns.cos_sin(i, positions[row]);
        float& x = values_[row][kStart + i * kStep];
        float& y = values_[row][kStart + i * kStep + kDistance];
        const float x_sin = x * angle.sin;
        x = device::detail::multiply_add(x, angle.cos, -(y * angle.sin));
        y = device::detail::multiply_add(y, angle.cos, x_sin);
      }
    }
  }

  // Lane i's word j changes places with lane j's word i.
  ROPEKIT_INLINE void transpose(uint32_t (&words)[4]) const {
    ROPEKIT_UNROLL
    for (int distance = 1; distance <= 2; ++distance) {
      const bool is_upper = (quad_.lane & distance) != 0;
      ROPEKIT_UNROLL
      for (int low = 0; low < 4; ++low) {
        if ((low & distance) != 0) continue;
        const int high = low + distance;
        const uint32_t got = quad_.read(is_upper ? words[low] : words[high], quad_.lane ^ distance);
        words[low] = is_upper ? got : words[low];
        words[high] = is_upper ? words[high] : got;
      }
    }
  }

  // After a transposition each lane has 8 consecutive channels, so the quad's store fills whole
  // sectors. That needs no shared memory, which leaves the main loop another stage.
  template <class Stored>
  ROPEKIT_INLINE void store_as(const Output& output, const int64_t (&offsets)[kRows]) const {
    constexpr int kStores = kValues / 8;  // of one row
    device::Vec<Stored, 8> channels[kRows * kStores];
    ROPEKIT_UNROLL
    for (int n = 0; n < kRows * kStores; ++n) {
      const float* values = values_[n / kStores] + n % kStores * 8;
      uint32_t words[4];
      ROPEKIT_UNROLL
      for (int i = 0; i < 4; ++i) words[i] = device::Vec<Stored, 2>::pack(values + 2 * i).words[0];
      transpose(words);
      ROPEKIT_UNROLL
      for (int i = 0; i < 2 * int{sizeof(Stored)}; ++i)
        channels[n].words[i] =
            sizeof(Stored) == 2 ? words[i] : words[2 * i] | words[2 * i + 1] << 16;
    }
    ROPEKIT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (offsets[row] == kNotStored) continue;
      auto* head = reinterpret_cast<Stored*>(static_cast<char*>(output.data) + offsets[row]);
      ROPEKIT_UNROLL
      for (int i = 0; i < kStores; ++i)
        channels[row * kStores + i].store(head + 8 * quad_.lane + 32 * i);
    }
  }

  uint32_t index_;
  const Quad& quad_;
  float values_[kRows][kValues];
};

}  // namespace ropekit::epilogue
