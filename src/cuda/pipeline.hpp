// What happens to one head, as seen by the thread that holds a Fragment of it:
//
//   load -> partial sums -> (the kernel adds them up) -> norm -> rotate -> each output
//
// A kernel is a schedule of these steps. It decides when to load, and where the rotations come
// from: rotation_of(i) gives that of the thread's pair i.
#pragma once

#include "core/tokens.hpp"
#include "cuda/fragment_io.hpp"

namespace ropekit::gpu {

template <class T, int kWidth, class Path>
class Pipeline {
 public:
  using Real = device::Real<T>;
  using Data = device::Fragment<T, kWidth>;
  using Address = FragmentAddress<T, kWidth, Path>;
  using Values = Real[2 * kWidth];
  using Stats = core::NormStats<Real>;
  using Parameter = ParameterFragment<T, kWidth, Path>;

  ROPEKIT_INLINE Pipeline(const ProblemFor<Path>& problem, const ThreadWork& work)
      : problem_(problem), work_(work), operand_(problem.operands[work.operand]) {}

  [[nodiscard]] ROPEKIT_INLINE bool uses(core::Features any) const {
    return Path::uses(problem_, any);
  }

  // ---- Addresses. `head` counts from the thread's first. ----

  [[nodiscard]] ROPEKIT_INLINE Address input(core::Token token) const {
    return Address::in(operand_.in, token, work_.first_head, work_.in);
  }
  [[nodiscard]] ROPEKIT_INLINE Data load(const Address& input, uint32_t head) const {
    return input.ahead(operand_.in, head).load();
  }
  [[nodiscard]] ROPEKIT_INLINE Data load_or_zeros(const Address& input, int head) const {
    const bool is_present = head < work_.heads;
    if (Path::allows(kSegments)) return input.ahead(operand_.in, head).load_if(is_present);
    return is_present ? load(input, head) : Data{};
  }
  // For an output that has the data's type.
  [[nodiscard]] ROPEKIT_INLINE Address output(core::OutputIndex index, core::Token token) const {
    return Address::in(operand_.outputs[index].rows, token, work_.first_head, work_.out);
  }
  // The same as output(kCache, slot), given that of slot 0.
  [[nodiscard]] ROPEKIT_INLINE Address at_slot(Address first_slot, core::Token slot) const {
    first_slot.first += operand_.outputs[core::kCache].rows.offset_of(slot);
    return first_slot;
  }

  // ---- The norm ----

  [[nodiscard]] ROPEKIT_INLINE bool normalizes() const { return work_.normalizes; }

  // With kNormAfter, the norm sees the rotated values.
  template <class RotationOf>
  ROPEKIT_INLINE void to_norm_input(const RotationOf& rotation_of, Values& values) const {
    if (!uses(kNormAfter)) return;
    if (work_.rotates) rotate(values, rotation_of);
    if (uses(kRoundBetween) && normalizes()) round(values);
  }

  // The thread's terms of a group's sum, for LayerNorm's mean, and of its sum of squares.
  [[nodiscard]] ROPEKIT_INLINE Real sum(const Values& values) const {
    return device::sum(values, norm_pairing());
  }
  [[nodiscard]] ROPEKIT_INLINE Real sum_of_squares(Values& values, Real mean) const {
    center(values, mean);
    return device::sum_of_squares(values, norm_pairing());
  }

  ROPEKIT_INLINE void center(Values& values, Real mean) const {
    if (!uses(kLayerNorm)) return;
    const Real of_second = work_.in.has_second ? mean : 0;
    ROPEKIT_UNROLL
    for (int i = 0; i < 2 * kWidth; ++i) values[i] -= i < kWidth ? mean : of_second;
  }

  [[nodiscard]] ROPEKIT_INLINE device::NormGroup<Real> group() const {
    return operand_.norm.template group<Real>();
  }

  // `channels` are those where the norm's input lies.
  [[nodiscard]] ROPEKIT_INLINE Channels parameter_channels(Channels channels) const {
    if (!Path::allows(kPartialNorm) || operand_.norm.over != core::NormOver::unrotated)
      return channels;
    const uint32_t first = operand_.unrotated_index(channels.first);
    return {first, operand_.unrotated_index(channels.first + channels.gap) - first,
            channels.has_second};
  }
  [[nodiscard]] ROPEKIT_INLINE Channels parameter_channels() const {
    return parameter_channels(uses(kNormAfter) ? work_.out : work_.in);
  }

  // Early loads, which the two functions after these take as `loaded`. Given null, those read
  // memory.
  ROPEKIT_INLINE void load_weights(uint32_t head, Parameter& weights) const {
    if (has_weight())
      weights.load(operand_.norm.weight, offset_of(operand_.norm.weight, head),
                   parameter_channels());
  }
  ROPEKIT_INLINE void load_biases(uint32_t head, Parameter& biases) const {
    if (has_bias())
      biases.load(operand_.norm.bias, offset_of(operand_.norm.bias, head), parameter_channels());
  }

  template <class Loaded>
  ROPEKIT_INLINE void find_gains(uint32_t head, Channels channels, Loaded loaded,
                                 Values& gains) const {
    has_weight() ? get<Parameter>(operand_.norm.weight, offset_of(operand_.norm.weight, head),
                                  channels, loaded, gains)
                 : fill(gains, 1);
    // For a decode step's few values, the test would cost as much as the sums.
    if (kWidth > kDecodeWidth && !core::unlikely(!operand_.norm.gain_is_weight())) return;
    ROPEKIT_UNROLL
    for (Real& gain : gains) gain = operand_.norm.template gain<Real>(gain);
  }

  template <class Loaded>
  ROPEKIT_INLINE void normalize(uint32_t head, Stats stats, const Values& gains,
                                Loaded loaded_biases, Values& values) const {
    const auto find_biases = [&](Values& biases) {
      has_bias() ? get<Parameter>(operand_.norm.bias, offset_of(operand_.norm.bias, head),
                                  parameter_channels(), loaded_biases, biases)
                 : fill(biases, 0);
    };
    core::apply_norm<Path>(problem_, values, stats, gains, find_biases, device::RoundTo<T>{});
  }

  // ---- The rotation ----

  template <class RotationOf>
  ROPEKIT_INLINE void rotate(Values& values, const RotationOf& rotation_of) const {
    const device::Pairing from = core::input_pairing<Path>(problem_);
    const device::Pairing to = core::output_pairing<Path>(problem_);
    if (sizeof(T) == 2 && uses(kEager))
      return device::rotate(values, from, to, rotation_of, device::RoundTo<T>{});
    device::rotate(values, from, to, rotation_of);
  }

  // ---- Norm and rotation together ----

  [[nodiscard]] ROPEKIT_INLINE bool changes(core::TokenAction action) const {
    return action == core::TokenAction::rotate && (work_.rotates || normalizes());
  }

  // From the unpacked data to the values of the outputs, for heads that change. They take each step
  // together, so that it costs one branch. normalize() is to call the member above for each of
  // them, and rotations_of(head) gives a rotation_of.
  template <int kHeads, class Normalize, class RotationsOf>
  ROPEKIT_INLINE void transform(const Normalize& normalize, const RotationsOf& rotations_of,
                                Values (&values)[kHeads]) const {
    // Without segments, a head that changes has all the steps.
    const bool rotates = !Path::allows(kSegments) || work_.rotates;
    ROPEKIT_UNROLL
    for (int head = 0; head < kHeads; ++head) to_norm_input(rotations_of(head), values[head]);
    if (Path::allows(kPartialNorm) ? normalizes() : uses(kNorm)) normalize();
    if (!rotates || uses(kNormAfter)) return;
    ROPEKIT_UNROLL
    for (int head = 0; head < kHeads; ++head) rotate(values[head], rotations_of(head));
  }

  // ---- The outputs ----

  // Whether the output takes another type or a scale. If not, it takes the bits of a Data.
  [[nodiscard]] ROPEKIT_INLINE bool converts(core::OutputIndex index) const {
    return uses(index == core::kResult ? kConvertsResult : kConvertsCache);
  }
  [[nodiscard]] ROPEKIT_INLINE bool has(core::OutputIndex index) const {
    return index == core::kResult ? !Path::allows(kStore) || work_.operand != core::kV
                                  : uses(kStore) && work_.operand != core::kQ;
  }
  [[nodiscard]] ROPEKIT_INLINE bool in_place() const { return operand_.in_place; }

  // A token that is only copied keeps each channel where it was, also under interleaved_to_half.
  ROPEKIT_INLINE void store(core::OutputIndex index, Address output, uint32_t head,
                            core::TokenAction action, const Data& data) const {
    const auto& rows = operand_.outputs[index].rows;
    constexpr bool kMayMove = Path::allows(kReadsInterleaved) && !Path::needs(kReadsInterleaved);
    if (kMayMove && action != core::TokenAction::rotate) {
      char* head_start = output.first - work_.out.first * rows.template channel_stride<T>();
      output = Address::in(head_start, rows.template channel_stride<T>(), work_.in);
    }
    output.ahead(rows, head).store(data);
  }

  [[nodiscard]] ROPEKIT_INLINE RawScale<T> load_scale(core::OutputIndex index,
                                                      uint32_t head) const {
    if (!Path::allows(kScaleTensors) || Path::allows(kGenericLayout)) return {};
    return RawScale<T>::load(operand_.outputs[index].scales, work_.first_head + head);
  }
  [[nodiscard]] ROPEKIT_INLINE Real scale(core::OutputIndex index, uint32_t head,
                                          RawScale<T> loaded) const {
    const auto& output = operand_.outputs[index];
    if constexpr (Path::allows(kGenericLayout)) {
      return output.template scale_of<Real>(work_.first_head + head);
    } else if constexpr (Path::allows(kScaleTensors)) {
      const Real given = core::opaque(output.scale);
      const Real in_memory = loaded.value(core::opaque(output.scales.dtype));
      return output.scales.data == nullptr ? given : in_memory;
    } else {
      return output.scale;
    }
  }

  // Stores values / scale in the output's own type, if `is_wanted`. A bad scale stores nothing.
  ROPEKIT_INLINE void convert_and_store(core::OutputIndex index, core::Token token, uint32_t head,
                                        core::TokenAction action, bool is_wanted,
                                        const Values& values, Real scale,
                                        FaultRecord* faults) const {
    const auto& rows = operand_.outputs[index].rows;
    const bool is_valid = !Path::allows(kScaleTensors) || device::Scale<Real>::is_valid(scale);
    if (is_wanted && is_valid) {
      char* head_start = core::opaque(rows.at(token, work_.first_head + head));
      const int32_t dtype = core::opaque(rows.dtype);
      Values quotients;
      ROPEKIT_UNROLL
      for (int i = 0; i < 2 * kWidth; ++i) quotients[i] = values[i];
      if (uses(kEager)) round(quotients);
      if (Path::needs(kConvertsResult) || scale != 1) {
        const device::Scale<Real> by(scale);
        ROPEKIT_UNROLL
        for (Real& value : quotients) value = by.divide(value);
      }
      const Channels channels = action == core::TokenAction::rotate ? work_.out : work_.in;
      with_output_type(dtype, [&]<class Stored>(Stored) {
        FragmentAddress<Stored, kWidth, Path>::in(head_start,
                                                  rows.template channel_stride<Stored>(), channels)
            .store(device::Fragment<Stored, kWidth>::pack(quotients));
      });
    }
    if (core::unlikely(!is_valid) && work_.in.first == 0)
      faults->record(core::scale_fault(work_.operand, index, work_.first_head + head, scale));
  }

 private:
  template <class Body>
  ROPEKIT_INLINE static void with_output_type(int32_t dtype, const Body& body) {
    if constexpr (Path::allows(kGenericLayout)) {
      core::with_storage_type(dtype, body);
    } else {
      core::with_type<device::Float8E4M3, T, device::Float8E5M2>(dtype, body);
    }
  }

  ROPEKIT_INLINE static void fill(Values& values, Real value) {
    ROPEKIT_UNROLL
    for (Real& element : values) element = value;
  }
  ROPEKIT_INLINE static void round(Values& values) {
    ROPEKIT_UNROLL
    for (Real& value : values) value = device::round_to<T>(value);
  }

  [[nodiscard]] ROPEKIT_INLINE bool has_weight() const {
    return !Path::allows(kNoWeight) || operand_.norm.weight.data != nullptr;
  }
  [[nodiscard]] ROPEKIT_INLINE bool has_bias() const {
    return uses(kBias) && operand_.norm.bias.data != nullptr;
  }

  // The sum's order follows the pairs of the norm's input.
  [[nodiscard]] ROPEKIT_INLINE device::Pairing norm_pairing() const {
    return uses(kNormAfter) && work_.rotates ? core::output_pairing<Path>(problem_)
                                             : core::input_pairing<Path>(problem_);
  }

  [[nodiscard]] ROPEKIT_INLINE int64_t offset_of(const core::SharedValues& values,
                                                 uint32_t head) const {
    return Path::allows(kWeightPerHead) ? (work_.first_head + head) * values.head : 0;
  }

  template <class Fragment, class Loaded, class Array>
  ROPEKIT_INLINE static void get(const core::SharedValues& from, int64_t offset, Channels channels,
                                 Loaded loaded, Array& values) {
    if constexpr (std::is_null_pointer_v<Loaded>) {
      Fragment::read(from, offset, channels, values);
    } else {
      loaded->unpack(from, values);
    }
  }

  const ProblemFor<Path>& problem_;
  const ThreadWork& work_;
  const core::BasicOperand<ViewFor<Path>>& operand_;
};

}  // namespace ropekit::gpu
