// Loads and stores of a thread's Channels in global memory.
#pragma once

#include "cuda/thread_work.hpp"

namespace ropekit::gpu {

// The first of a thread's Vecs in one head, and the way to its second.
template <class Element, int kWidth>
struct FragmentAddress {
  using Data = device::Fragment<Element, kWidth>;
  using Vec = device::Vec<Element, kWidth>;

  // Only single elements are ever strided.
  using Stride = std::conditional_t<kWidth == 1, int64_t, uint32_t>;

  char* first;
  uint32_t gap;  // in channels
  Stride channel_stride;
  bool has_second;

  ROPEKIT_INLINE static FragmentAddress in(char* head, int64_t stride, Channels channels) {
    const Stride step = kWidth == 1 ? stride : sizeof(Element);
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
    Data data{Vec::load(elements(0)), {}};
    if (has_second) data.second = Vec::load(elements(gap));
    return data;
  }
  ROPEKIT_INLINE void store(const Data& data) const {
    data.first.store(elements(0));
    if (has_second) data.second.store(elements(gap));
  }

 private:
  [[nodiscard]] ROPEKIT_INLINE Element* elements(uint32_t channels) const {
    return core::in_global_memory(reinterpret_cast<Element*>(
        first + int64_t{channels} * (kWidth == 1 ? channel_stride : int64_t{sizeof(Element)})));
  }
};

// A norm's weight or bias, or a scale. It has the data's type T or another, known only at run time.
// A kernel that is bound by latency loads it early and unpacks it late. One that is short of
// registers reads it where it is used.
template <class T, int kWidth, bool kMayBeFloat32, bool kMayBeAny>
class ParameterFragment {
 public:
  using Real = device::Real<T>;

  ROPEKIT_INLINE static void read(const core::SharedValues& from, int64_t offset, Channels channels,
                                  Real (&values)[2 * kWidth]) {
    const auto read_as = [&]<class Stored>(Stored) {
      load_as<Stored>(from, offset, channels).unpack(values);
    };
    if constexpr (kMayBeAny) {
      core::with_data_type(from.dtype, read_as);
    } else {
      is_own(from) ? read_as(T{}) : read_as(Real{});
    }
  }

  ROPEKIT_INLINE void load(const core::SharedValues& from, int64_t offset, Channels channels) {
    static_assert(!kMayBeAny);
    if (is_own(from)) own_ = load_as<T>(from, offset, channels);
    if (!is_own(from)) float32_ = load_as<Real>(from, offset, channels);
  }
  ROPEKIT_INLINE void unpack(const core::SharedValues& from, Real (&values)[2 * kWidth]) const {
    is_own(from) ? own_.unpack(values) : float32_.unpack(values);
  }

 private:
  ROPEKIT_INLINE static bool is_own(const core::SharedValues& from) {
    return !kMayBeFloat32 || sizeof(T) == sizeof(float) || from.dtype != ROPEKIT_FLOAT32;
  }
  template <class Stored>
  ROPEKIT_INLINE static auto load_as(const core::SharedValues& from, int64_t offset,
                                     Channels channels) {
    return FragmentAddress<Stored, kWidth>::in(from.data + offset, from.channel, channels).load();
  }

  device::Fragment<T, kWidth> own_;
  device::Fragment<Real, kWidth> float32_;
};

// Unlike a load, this holds no register, and no later load waits for it.
ROPEKIT_INLINE void prefetch([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

template <class T>
ROPEKIT_INLINE T load_parameter_by_lane(const T* parameter) {
  return *device::detail::as_generic(parameter);
}

}  // namespace ropekit::gpu
