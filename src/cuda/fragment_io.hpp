// Loads and stores of a thread's Channels in global memory.
#pragma once

#include "cuda/thread_work.hpp"

namespace ropekit::gpu {

// The first of a thread's Vecs in one head, and the way to its second.
template <class Element, int kWidth>
struct FragmentAddress {
  using Data = device::Fragment<Element, kWidth>;
  using Vec = device::Vec<Element, kWidth>;

  char* first;
  int64_t gap;  // in bytes
  bool has_second;

  // Only single elements are ever strided.
  ROPEKIT_INLINE static FragmentAddress in(char* head, int64_t channel_stride, Channels channels) {
    const int64_t stride = kWidth == 1 ? channel_stride : sizeof(Element);
    return {head + channels.first * stride, channels.gap * stride, channels.has_second};
  }
  template <class View>
  ROPEKIT_INLINE static FragmentAddress in(const View& view, core::Token token, uint32_t head,
                                           Channels channels) {
    return in(view.at(token, head), view.template channel_stride<Element>(), channels);
  }

  [[nodiscard]] ROPEKIT_INLINE FragmentAddress moved(int64_t bytes) const {
    return {first + bytes, gap, has_second};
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
  [[nodiscard]] ROPEKIT_INLINE Element* elements(int64_t offset) const {
    return core::in_global_memory(reinterpret_cast<Element*>(first + offset));
  }
};

// Values that have the data's type T or another one, which is known only at run time. Loading and
// unpacking are separate steps, so that a thread need not wait in between.
template <class T, int kWidth, bool kMayBeFloat32, bool kMayBeAny>
struct PendingFragment {
  using Real = device::Real<T>;
  device::Fragment<T, kWidth> own;
  device::Fragment<Real, kWidth> other;

  ROPEKIT_INLINE void load(char* head, int32_t dtype, int64_t channel_stride, Channels channels) {
    if (is_own(dtype)) {
      own = FragmentAddress<T, kWidth>::in(head, channel_stride, channels).load();
    } else if constexpr (kMayBeAny) {
      Real values[2 * kWidth];
      core::with_data_type(dtype, [&]<class Stored>(Stored) {
        FragmentAddress<Stored, kWidth>::in(head, channel_stride, channels).load().unpack(values);
      });
      other = other.pack(values);
    } else {
      other = FragmentAddress<Real, kWidth>::in(head, channel_stride, channels).load();
    }
  }

  ROPEKIT_INLINE void unpack(int32_t dtype, Real (&values)[2 * kWidth]) const {
    is_own(dtype) ? own.unpack(values) : other.unpack(values);
  }

 private:
  ROPEKIT_INLINE static bool is_own(int32_t dtype) {
    return !kMayBeAny && (!kMayBeFloat32 || sizeof(T) == sizeof(float) || dtype != ROPEKIT_FLOAT32);
  }
};

// Unlike a load, this holds no register, and no later load waits for it.
ROPEKIT_INLINE void prefetch([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

// Constant-memory loads serialise when lanes read different addresses. A generic pointer to the
// kernel's parameter makes this one coalesced load.
template <class T>
ROPEKIT_INLINE T load_parameter_by_lane(const T* parameter) {
  return *core::opaque(parameter);
}

}  // namespace ropekit::gpu
