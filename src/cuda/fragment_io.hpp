// Loads and stores of a thread's Channels in global memory.
#pragma once

#include <array>

#include "cuda/hints.hpp"
#include "cuda/thread_work.hpp"

namespace ropekit::gpu {

// The first of a thread's Vecs in one head, and the way to its second.
template <class Element, int kWidth, class Path>
struct FragmentAddress {
  using Data = device::Fragment<Element, kWidth>;
  using Vec = device::Vec<Element, kWidth>;

  // A call with a norm keeps its wide Vecs in any layout, so the general kernels test each address.
  static constexpr bool kMayBeScattered = kWidth > 1 &&
                                          Path::allows(kGenericLayout) && Path::allows(kNorm);
  static constexpr bool kMayBeStrided = kWidth == 1 || kMayBeScattered;
  using Stride = std::conditional_t<kMayBeStrided, int64_t, uint32_t>;

  char* first;
  uint32_t gap;  // in channels
  Stride channel_stride;
  bool has_second;

  ROPEKIT_INLINE static FragmentAddress in(char* head, int64_t stride, Channels channels) {
    const Stride step = kMayBeStrided ? stride : sizeof(Element);
    return {head + int64_t{channels.first} * step, channels.gap, step, channels.has_second};
  }
  template <class View>
  ROPEKIT_INLINE static FragmentAddress in(const View& view, core::Token token, uint32_t head,
                                           Channels channels) {
    return in(view.at(token, head), view.template channel_stride<Element>(), channels);
  }

  // The same channels, `heads` heads further on.
  template <class View>
  [[nodiscard]] ROPEKIT_INLINE FragmentAddress ahead(const View& view, uint32_t heads) const {
    return {first + int64_t{heads} * view.head, gap, channel_stride, has_second};
  }

  // An absent Vec reads as zeros.
  [[nodiscard]] ROPEKIT_INLINE Data load() const {
    Data data{load_vec(0), {}};
    if (has_second) data.second = load_vec(gap);
    return data;
  }
  // With two flat conditions the loads are predicated. Nested ones would become branches.
  [[nodiscard]] ROPEKIT_INLINE Data load_if(bool is_present) const {
    Data data{};
    if (is_present) data.first = load_vec(0);
    if (core::opaque(uint32_t{is_present && has_second}) != 0) data.second = load_vec(gap);
    return data;
  }
  ROPEKIT_INLINE void prefetch() const {
    prefetch_to_l2(elements(0));
    if (has_second) prefetch_to_l2(elements(gap));
  }
  ROPEKIT_INLINE void store(const Data& data) const {
    store_vec(0, data.first);
    if (has_second) store_vec(gap, data.second);
  }

 private:
  [[nodiscard]] ROPEKIT_INLINE Element* elements(uint32_t channels) const {
    // In 32 bits, a gap that all threads share stays in a uniform register.
    const Stride bytes = channels * (kMayBeStrided ? channel_stride : Stride{sizeof(Element)});
    return core::in_global_memory(reinterpret_cast<Element*>(first + bytes));
  }
  [[nodiscard]] ROPEKIT_INLINE bool is_scattered(uint32_t channel) const {
    return channel_stride != sizeof(Element) ||
           reinterpret_cast<uintptr_t>(elements(channel)) % alignof(Vec) != 0;
  }

  [[nodiscard]] ROPEKIT_INLINE Vec load_vec(uint32_t channel) const {
    if constexpr (kMayBeScattered) {
      if (core::unlikely(is_scattered(channel))) {
        Element parts[kWidth];
        ROPEKIT_NO_UNROLL
        for (int i = 0; i < kWidth; ++i) parts[i] = *elements(channel + i);
        return core::bit_cast<Vec>(parts);
      }
    }
    return Vec::load(elements(channel));
  }
  ROPEKIT_INLINE void store_vec(uint32_t channel, const Vec& vec) const {
    if constexpr (kMayBeScattered) {
      if (core::unlikely(is_scattered(channel))) {
        const auto parts = core::bit_cast<std::array<Element, kWidth>>(vec);
        ROPEKIT_NO_UNROLL
        for (int i = 0; i < kWidth; ++i) *elements(channel + i) = parts[i];
        return;
      }
    }
    vec.store(elements(channel));
  }
};

// A norm's weight or bias. It has the data's type T or another, known only at run time.
// A kernel that is bound by latency loads it early and unpacks it late. One that is short of
// registers reads it where it is used.
template <class T, int kWidth, class Path>
class ParameterFragment {
 public:
  using Real = device::Real<T>;

  ROPEKIT_INLINE static void read(const core::SharedValues& from, int64_t offset, Channels channels,
                                  Real (&values)[2 * kWidth]) {
    const auto read_as = [&]<class Stored>(Stored) {
      load_as<Stored>(from, offset, channels).unpack(values);
    };
    if constexpr (Path::allows(kGenericLayout)) {
      core::with_data_type(from.dtype, read_as);
    } else {
      is_own(from) ? read_as(T{}) : read_as(Real{});
    }
  }

  ROPEKIT_INLINE void load(const core::SharedValues& from, int64_t offset, Channels channels) {
    static_assert(!Path::allows(kGenericLayout));
    if (is_own(from)) own_ = load_as<T>(from, offset, channels);
    if (!is_own(from)) float32_ = load_as<Real>(from, offset, channels);
  }
  ROPEKIT_INLINE void unpack(const core::SharedValues& from, Real (&values)[2 * kWidth]) const {
    is_own(from) ? own_.unpack(values) : float32_.unpack(values);
  }

 private:
  ROPEKIT_INLINE static bool is_own(const core::SharedValues& from) {
    return !Path::allows(kFloat32Parameters) || sizeof(T) == sizeof(float) ||
           from.dtype != ROPEKIT_FLOAT32;
  }
  template <class Stored>
  ROPEKIT_INLINE static auto load_as(const core::SharedValues& from, int64_t offset,
                                     Channels channels) {
    return FragmentAddress<Stored, kWidth, Path>::in(from.data + offset, from.channel, channels)
        .load();
  }

  device::Fragment<T, kWidth> own_;
  device::Fragment<Real, kWidth> float32_;
};

// A scale of the type T or float32, loaded in halves with no branch on the type.
template <class T>
struct RawScale {
  uint32_t low;
  uint32_t high;

  ROPEKIT_INLINE static RawScale load(const core::SharedValues& from, uint32_t head) {
    const auto* halves = reinterpret_cast<const uint16_t*>(
        core::opaque(from.data) + head * core::opaque(static_cast<uint32_t>(from.head)));
    const uint16_t* second = halves + (core::opaque(from.dtype) == ROPEKIT_FLOAT32 ? 1 : 0);
    if (from.data == nullptr) return {};
    return {*core::in_global_memory(halves), *core::in_global_memory(second)};
  }
  [[nodiscard]] ROPEKIT_INLINE float value(int32_t dtype) const {
    const auto wide = core::bit_cast<float>(high << 16 | low);
    if constexpr (sizeof(T) == 2) {
      const float narrow = device::widen(core::bit_cast<T>(static_cast<uint16_t>(low)));
      return dtype == ROPEKIT_FLOAT32 ? wide : narrow;
    }
    return wide;
  }
};

}  // namespace ropekit::gpu
