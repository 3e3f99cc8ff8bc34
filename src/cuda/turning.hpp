// The two stages of a rotation on a GPU: find a token's coefficients, then apply them to a head.
#pragma once

#include "core/pairs.hpp"
#include "cuda/seat.hpp"

namespace ropekit::cuda {

// One pair's coefficients in shared memory. A kernel that knows it has no tables keeps just a turn.
template <class Real, bool kOneTurn>
struct alignas(kWidestAccess) SharedPair {
  core::Coefficients<Real> kept;

  ROPEKIT_INLINE static SharedPair of(const core::Coefficients<Real>& all) { return {all}; }
  [[nodiscard]] ROPEKIT_INLINE core::Coefficients<Real> all() const { return kept; }
};

template <class Real>
struct alignas(2 * sizeof(Real)) SharedPair<Real, true> {
  core::Turn<Real> kept;

  ROPEKIT_INLINE static SharedPair of(const core::Coefficients<Real>& all) {
    return {{all.q_from_q, all.q_from_p}};
  }
  [[nodiscard]] ROPEKIT_INLINE core::Coefficients<Real> all() const {
    return core::coefficients(kept, kept, false);
  }
};

// What the threads of one unit and token share. The fate also pads it to an odd number of 16-byte
// words, which spreads a warp's reads over the banks.
template <int kWidth, class Call>
struct alignas(kWidestAccess) SharedUnit {
  SharedPair<typename Call::Real, Call::kTableFree> pairs[kWidth];
  core::Fate fate;

  ROPEKIT_INLINE static SharedUnit& of(const Where& where) {
    return where.shared_at<SharedUnit>(0)[where.thread.z * where.block_size.x + where.thread.x];
  }
};

// Reading a parameter by its constant-bank address takes one turn per distinct lane. Its generic
// address makes it an ordinary, coalesced load.
template <class T>
ROPEKIT_INLINE T read_by_lane(const T* parameter) {
  return *core::opaque(parameter);
}

template <class Real>
ROPEKIT_INLINE core::Coefficients<Real> table_coefficients(const core::Problem& problem,
                                                           const core::Place& place,
                                                           uint32_t pair) {
  const core::Tables& tables = problem.tables;
  const core::TableCell cell = core::table_cell(problem, place, pair);
  const auto& table = tables.of_axis[cell.axis];
  core::Turn<Real> u;
  core::Turn<Real> v;
  if (core::rarely(problem.source == core::Source::angles)) {
    const auto turn_at = [&](int64_t index) {
      return core::turn_by_angle<Real>(
          core::read_real<double>(table.cos.data, tables.dtype, index));
    };
    u = v = turn_at(cell.cos);
    if (tables.partner_step != 0) v = turn_at(cell.cos + tables.partner_step * table.cos.column);
  } else {
    core::with_data_type(tables.dtype, [&]<class T>(T) {
      const T* cos = static_cast<const T*>(table.cos.data) + cell.cos;
      const T* sin = static_cast<const T*>(table.sin.data) + cell.sin;
      const auto real = [](T value) { return static_cast<Real>(core::widen(value)); };
      u = {real(*cos), real(*sin)};
      v = {real(cos[tables.partner_step * table.cos.column]),
           real(sin[tables.partner_step * table.sin.column])};
    });
  }
  return core::coefficients(u, v, problem.window.adjoint);
}

// The first row of threads of the grid divides cu_seqlens among itself.
template <class Call>
ROPEKIT_INLINE void check_boundaries(const Call& call, const Where& where) {
  const core::Positions& positions = call.problem.positions;
  if (!core::rarely(!positions.plain) || positions.boundaries.data == nullptr) return;
  const uint32_t threads = where.block_size.x * where.block_size.z;
  if ((where.thread.y | where.block.y | where.block.z) != 0) return;
  ROPEKIT_NO_UNROLL
  for (uint64_t index =
           uint64_t{where.block.x} * threads + where.thread.z * where.block_size.x + where.thread.x;
       index <= positions.sequence_count; index += uint64_t{threads} * where.grid_size.x) {
    core::check_boundary(call.problem, static_cast<uint32_t>(index),
                         [&](const core::Fault& fault) { call.raw.faults->record(fault); });
  }
}

// Stage one, on the threads with y < kWidth. Each finds the pairs y, y + block_size.y and so on of
// its unit, and leaves them in shared memory with the token's fate.
template <int kWidth, class Call>
class PairFinder {
 public:
  // Reads nothing but parameters, so it need not wait for earlier kernels.
  ROPEKIT_INLINE PairFinder(const Call& call, const Where& where, uint32_t unit)
      : call_(call),
        where_(where),
        first_pair_(unit * kWidth),
        has_pairs_((call.tiling.regular && !Call::kFused) || unit < call.tiling.turning_units),
        first_rate_(has_pairs_ ? rate_of(where.thread.y) : 0) {}

  ROPEKIT_INLINE void share(uint32_t number) const {
    // The simplest positions get a copy of the code that has no branch to jump over.
    if (has_simple_positions()) return share_at<true>(locate_as<true>(number));
    share_at<false>(locate_as<false>(number));
  }

  // The two halves of `share`, for a caller that has loads to start between them.
  [[nodiscard]] ROPEKIT_INLINE core::Place locate(uint32_t number) const {
    return has_simple_positions() ? locate_as<true>(number) : locate_as<false>(number);
  }
  template <bool kSimple = false>
  ROPEKIT_INLINE void share_at(const core::Place& place) const {
    if (core::rarely(place.fate != core::Fate::rotate) || !has_pairs_) return;
    auto& shared = SharedUnit<kWidth, Call>::of(where_);
    uint32_t element = where_.thread.y;
    ROPEKIT_NO_UNROLL
    for (uint64_t rate = first_rate_;; rate = rate_of(element)) {
      shared.pairs[element] = shared.pairs->of(find<kSimple>(place, first_pair_ + element, rate));
      element += where_.block_size.y;
      if (element >= kWidth) return;
    }
  }

 private:
  using Real = typename Call::Real;

  [[nodiscard]] ROPEKIT_INLINE bool has_simple_positions() const {
    const core::Positions& positions = call_.problem.positions;
    return Call::kUsual && !core::rarely(!positions.plain || positions.axis_stride != 0);
  }

  template <bool kSimple>
  [[nodiscard]] ROPEKIT_INLINE core::Place locate_as(uint32_t number) const {
    if (!kSimple && Call::kTableFree) prefetch_other_axes(number);
    core::Fault fault;
    const core::Place place = core::find_position<kSimple>(
        call_.problem, number, [&](const core::Fault& found) { fault = found; });
    if (where_.thread.y == 0) SharedUnit<kWidth, Call>::of(where_).fate = place.fate;
    if (core::rarely(fault.kind != core::Fault::Kind::none) &&
        (where_.thread.x | where_.thread.y) == 0 &&
        !(Call::kFused && core::has_padding_slot(call_.raw.stages, place.token))) {
      call_.raw.faults->record(fault);
    }
    return place;
  }

  // A pair's axis is itself loaded, so the load of its position would be a second trip to memory.
  ROPEKIT_INLINE void prefetch_other_axes(uint32_t number) const {
    const core::Positions& positions = call_.problem.positions;
    const auto axis = static_cast<int32_t>(where_.thread.x + 1);
    if (!positions.plain || positions.axis_stride == 0 || axis >= positions.axis_count) return;
    const core::Indices& given = positions.given;
    const int64_t index =
        given.strides.at(call_.problem.tokens.at(number)) + axis * positions.axis_stride;
    prefetch(static_cast<const char*>(given.data) + index * (given.dtype == ROPEKIT_INT64 ? 8 : 4));
  }

  [[nodiscard]] ROPEKIT_INLINE uint64_t rate_of(uint32_t element) const {
    if (call_.problem.source != core::Source::frequencies) return 0;
    return read_by_lane(&call_.raw.frequencies.rates[first_pair_ + element]);
  }

  template <bool kSimple>
  [[nodiscard]] ROPEKIT_INLINE core::Coefficients<Real> find(const core::Place& place,
                                                             uint32_t pair, uint64_t rate) const {
    const core::Problem& problem = call_.problem;
    if (!Call::kTableFree && problem.source != core::Source::frequencies) {
      return table_coefficients<Real>(problem, place, pair);
    }
    const uint32_t axis = !kSimple && problem.positions.axis_stride != 0
                              ? read_by_lane(&call_.raw.frequencies.axis_of_pair[pair])
                              : 0;
    const core::Turn<Real> turn =
        core::turn_at_rate<Real>(problem, place, axis, rate, call_.tiling.coarse_turns);
    return core::coefficients(turn, turn, problem.window.adjoint);
  }

  const Call& call_;
  const Where& where_;
  uint32_t first_pair_;
  bool has_pairs_;
  uint64_t first_rate_;
};

// Stage two. `values` holds a unit's two packets in memory order, before and after.
template <class T, class CoefficientsOf, class Real, int kCount>
ROPEKIT_INLINE void turn_unit(const core::Window& window, const CoefficientsOf& coefficients_of,
                              Real (&values)[kCount]) {
  constexpr int kWidth = kCount / 2;
  Pair<Real> pairs[kWidth];
  const auto rotate_all = [&](const auto& settle) {
    ROPEKIT_UNROLL
    for (int e = 0; e < kWidth; ++e) {
      pairs[e] = pair_of(values, e, window.reads_adjacent);
      core::rotate(pairs[e].p, pairs[e].q, coefficients_of(e), settle);
    }
  };
  if (sizeof(T) > 2 || !core::rarely(window.eager)) {
    rotate_all([](Real product) { return product; });
  } else {
    rotate_all([](Real product) { return core::widen(core::narrow<T>(product)); });
  }
  ROPEKIT_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const Real zipped = i % 2 == 0 ? pairs[i / 2].p : pairs[i / 2].q;
    const Real halved = i < kWidth ? pairs[i % kWidth].p : pairs[i % kWidth].q;
    values[i] = window.writes_adjacent ? zipped : halved;
  }
}

// Stage two, with the coefficients that a PairFinder has shared.
template <class T, class Call, class Real, int kCount>
ROPEKIT_INLINE void turn_by_shared(const Call& call, const Where& where, Real (&values)[kCount]) {
#if defined(__CUDA_ARCH__)
  // Keeping the coefficients for the thread's next head would cost more registers than there are.
  if (!Call::kTableFree || Call::kFused) asm volatile("" ::: "memory");
#endif
  const auto& shared = SharedUnit<kCount / 2, Call>::of(where);
  const auto coefficients_of = [&](int index) {
    const auto pair = shared.pairs[index];
    return pair.all();
  };
  turn_unit<T>(call.problem.window, coefficients_of, values);
}

}  // namespace ropekit::cuda
