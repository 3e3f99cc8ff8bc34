// One head of two tokens, in the registers where a tensor core leaves its product.
//
// Four lanes, a quad, share each row. Of every 8 columns, a lane holds two:
//
//   channel   0 1 2 3 4 5 6 7   8 9 10 11 12 13 14 15   ...
//   lane      0 0 1 1 2 2 3 3   0 0  1  1  2  2  3  3
//   value     0 1               2 3                     (in lane 0)
//
// So a lane has both channels of its pairs in either pairing, and its values of a window are an
// unpacked Fragment. The rotation takes no shuffle, and a norm's sum takes two.
#pragma once

#include "ropekit/epilogue/arguments.hpp"

namespace ropekit::epilogue {

// A Quad has `lane`, from 0 to 3, and read(value, lane), which gives that lane's value. All four
// lanes take every step together.
template <class T, int kHeadSize, class Quad>
class Head {
 public:
  static constexpr int kRows = 2;
  static constexpr int kValues = kHeadSize / 4;  // of one row
  static constexpr int kAccumulators = kRows * kValues;

  // `index` is the head's number in its operand.
  ROPEKIT_INLINE Head(const float* accumulators, uint32_t index, const Quad& quad)
      : index_(index), quad_(quad) {
    ROPEKIT_UNROLL
    for (int i = 0; i < kAccumulators; ++i) values_[i / 2 % 2][i / 4 * 2 + i % 2] = accumulators[i];
  }

  ROPEKIT_INLINE void add(const Parameter& bias, const bool (&wanted)[kRows]) {
    if (bias.data == nullptr) return;
    Values terms;
    load(bias, terms);
    for_rows(wanted, [&](int row) {
      ROPEKIT_UNROLL
      for (int i = 0; i < kValues; ++i) values_[row][i] += terms[i];
    });
  }

  ROPEKIT_INLINE void normalize(const Norm& norm, const bool (&wanted)[kRows]) {
    if (norm.kind == NormKind::none) return;
    Values gains;
    ROPEKIT_UNROLL
    for (float& gain : gains) gain = 1;
    if (norm.weight.data != nullptr) load(norm.weight, gains);

    const device::NormGroup<float> group{1.F / kHeadSize, norm.eps};
    float inverse_rms[kRows];
    ROPEKIT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (norm.kind == NormKind::layer) {
        const float mean = group.mean(sum_in_quad(device::sum(values_[row], kAnyPairing)));
        ROPEKIT_UNROLL
        for (float& value : values_[row]) value -= wanted[row] ? mean : 0;
      }
      inverse_rms[row] =
          group.inverse_rms(sum_in_quad(device::sum_of_squares(values_[row], kAnyPairing)));
    }
    ROPEKIT_UNROLL
    for (float& gain : gains) gain += norm.weight_offset;
    for_rows(wanted, [&](int row) {
      ROPEKIT_UNROLL
      for (int i = 0; i < kValues; ++i)
        values_[row][i] = device::normalize(values_[row][i], inverse_rms[row], gains[i]);
    });
    add(norm.bias, wanted);
  }

  // position(row, axis) is called by all four lanes together.
  template <class Position>
  ROPEKIT_INLINE void rotate(const Window& window, const Position& position,
                             const bool (&wanted)[kRows]) {
    const uint32_t first = window.start / (kHeadSize / 4);
    const uint32_t quarters = window.pairs / (kHeadSize / 8);
    // Row by row, since a head of 256 leaves no registers for the phases of both.
    ROPEKIT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Phases phases;
      find_phases<true>(window, 0, position(row, 0), phases);
      ROPEKIT_NO_UNROLL
      for (uint32_t axis = 1; axis < window.axis_count; ++axis)
        find_phases<false>(window, axis, position(row, axis), phases);
      if (!wanted[row]) continue;

      const auto rotation_of = [&](int pair) {
        return device::rotation_by(
            device::scaled(device::fast_cos_sin_of_phase(phases[pair]), window.amplitude));
      };
      if (window.pairing == device::Pairing::half) {
        rotate_window<device::Pairing::half>(first, quarters, rotation_of, values_[row]);
      } else {
        rotate_window<device::Pairing::interleaved>(first, quarters, rotation_of, values_[row]);
      }
    }
  }

  // `places` count the rows of the output's pages. A negative one is not stored.
  ROPEKIT_INLINE void store(const Output& output, const int32_t (&places)[kRows]) {
    const float scale = output.scale_of<T>(index_);
    if (scale != 1) {
      if (!device::Scale<float>::is_valid(scale)) return;
      const device::Scale<float> by(scale);
      ROPEKIT_UNROLL
      for (int i = 0; i < kAccumulators; ++i)
        values_[i / kValues][i % kValues] = by.divide(values_[i / kValues][i % kValues]);
    }
    if (output.format == device::Format::e4m3) return store_as<device::Float8E4M3>(output, places);
    if (output.format == device::Format::e5m2) return store_as<device::Float8E5M2>(output, places);
    store_as<T>(output, places);
  }

 private:
  using Values = float[kValues];
  using Phases = uint32_t[kValues / 2];

  // A pairing sets only the order of a sum.
  static constexpr device::Pairing kAnyPairing = device::Pairing::interleaved;

  template <class Body>
  ROPEKIT_INLINE static void for_rows(const bool (&wanted)[kRows], const Body& body) {
    ROPEKIT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (wanted[row]) body(row);
    }
  }

  [[nodiscard]] ROPEKIT_INLINE float sum_in_quad(float term) const {
    term += quad_.read(term, quad_.lane ^ 1);
    return term + quad_.read(term, quad_.lane ^ 2);
  }

  template <class Element>
  ROPEKIT_INLINE void load(const Element* head, Values& values) const {
    ROPEKIT_UNROLL
    for (int i = 0; i < kValues; i += 2)
      device::Vec<Element, 2>::load(head + 2 * quad_.lane + 4 * i).unpack(values + i);
  }
  ROPEKIT_INLINE void load(const Parameter& parameter, Values& values) const {
    parameter.is_float32 ? load(parameter.of_head<float>(index_), values)
                         : load(parameter.of_head<T>(index_), values);
  }

  // The first axis sets every phase, and each later one replaces its own.
  template <bool kIsFirst>
  ROPEKIT_INLINE void find_phases(const Window& window, uint32_t axis, int64_t position,
                                  Phases& phases) const {
    // The two pairs that this lane has of every eight.
    const bool half = window.pairing == device::Pairing::half;
    const uint32_t own[2] = {half ? 2 * quad_.lane : quad_.lane,
                             half ? 2 * quad_.lane + 1 : quad_.lane + 4};
    const Window* by_lane = device::detail::as_generic(&window);
    ROPEKIT_UNROLL
    for (int pair = 0; pair < kValues / 2; ++pair) {
      const uint32_t phase =
          device::phase_at(position, (by_lane->turns + own[pair % 2])[pair / 2 * 8]);
      if (kIsFirst || (by_lane->axis + own[pair % 2])[pair / 2 * 8] == axis) phases[pair] = phase;
    }
  }

  // Walks through the windows that `allows_window` lists, the widest first, until one matches.
  template <device::Pairing kPairing, int kFirst = 0, int kQuarters = 4, class RotationOf>
  ROPEKIT_INLINE static void rotate_window(uint32_t first, uint32_t quarters,
                                           const RotationOf& rotation_of, Values& values) {
    if (first == kFirst && quarters == kQuarters) {
      constexpr int kStart = kFirst * kValues / 4;
      constexpr int kCount = kQuarters * kValues / 4;
      float fragment[kCount];
      ROPEKIT_UNROLL
      for (int i = 0; i < kCount; ++i) fragment[i] = values[kStart + i];
      device::rotate(fragment, kPairing, rotation_of);
      ROPEKIT_UNROLL
      for (int i = 0; i < kCount; ++i) values[kStart + i] = fragment[i];
    } else if constexpr (kQuarters > 1) {
      rotate_window<kPairing, kFirst, kQuarters - 1>(first, quarters, rotation_of, values);
    } else if constexpr (kFirst < 3) {
      rotate_window<kPairing, kFirst + 1, 3 - kFirst>(first, quarters, rotation_of, values);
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
  ROPEKIT_INLINE void store_as(const Output& output, const int32_t (&places)[kRows]) const {
    ROPEKIT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const bool is_wanted = places[row] >= 0;
      const device::PageAndRow at =
          device::page_and_row(output.page_size, is_wanted ? places[row] : 0);
      const int64_t offset =
          at.page * output.page_stride + at.row * output.row_stride + index_ * output.head_stride;
      ROPEKIT_UNROLL
      for (int first = 0; first < kValues; first += 8) {
        uint32_t words[4];
        ROPEKIT_UNROLL
        for (int i = 0; i < 4; ++i)
          words[i] = device::Vec<Stored, 2>::pack(values_[row] + first + 2 * i).words[0];
        transpose(words);
        device::Vec<Stored, 8> channels;
        ROPEKIT_UNROLL
        for (int i = 0; i < 2 * int{sizeof(Stored)}; ++i)
          channels.words[i] =
              sizeof(Stored) == 2 ? words[i] : words[2 * i] | words[2 * i + 1] << 16;
        if (!is_wanted) continue;
        auto* head = reinterpret_cast<Stored*>(static_cast<char*>(output.data) + offset);
        channels.store(head + 8 * quad_.lane + 4 * first);
      }
    }
  }

  uint32_t index_;
  const Quad& quad_;
  Values values_[kRows];
};

}  // namespace ropekit::epilogue
