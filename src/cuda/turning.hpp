// The two stages of a rotation on a GPU: find a token's coefficients, then apply them to a head.
#pragma once

#include "core/pairs.hpp"
#include "cuda/seat.hpp"

namespace ropekit::cuda {

template <class Real>
struct alignas(kWidestAccess) SharedCoefficients : core::Coefficients<Real> {};

// The coefficients of the thread's unit are block_size.x apart, which avoids bank conflicts.
template <class Real, int kWidth>
ROPEKIT_INLINE SharedCoefficients<Real>* coefficients_of(const Where& where) {
  return where.shared_at<SharedCoefficients<Real>>(0) +
         (where.thread.z * kWidth * where.block_size.x + where.thread.x);
}

ROPEKIT_INLINE Verdict& verdict_of(const Parameters& call, const Where& where) {
  return where.shared_at<Verdict>(call.tiling.verdicts_at)[where.thread.z];
}

// Reading a parameter by its constant-bank address takes one turn per distinct lane. Its generic
// address makes it an ordinary, coalesced load.
template <class T>
ROPEKIT_INLINE T read_by_lane(const T* parameter) {
#if defined(__CUDA_ARCH__) && !defined(K_CONSTANT)
  asm("" : "+l"(parameter));
#endif
  return *parameter;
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

ROPEKIT_INLINE void check_boundaries(const Parameters& call, const Where& where) {
  const Dim3 size = where.block_size;
  const uint64_t threads = uint64_t{size.x} * size.z;
  const uint64_t thread = where.block.x * threads + where.thread.z * size.x + where.thread.x;
  ROPEKIT_NO_UNROLL
  for (uint64_t index = thread; index <= call.problem.positions.sequence_count;
       index += threads * where.grid_size.x) {
    core::check_boundary(call.problem, static_cast<uint32_t>(index),
                         [&](const core::Fault& fault) { call.faults->record(fault); });
  }
}

// Stage one. Leaves token `number`'s Verdict, and the coefficients of `unit`, in shared memory.
template <class Real, int kWidth, bool kFused>
ROPEKIT_INLINE void share_coefficients(const Parameters& call, const Where& where, uint32_t number,
                                       uint32_t unit) {
  const core::Problem& problem = call.problem;
  if (where.thread.y >= kWidth || number >= problem.tokens.count) return;
  const bool leads = (where.thread.x | where.thread.y) == 0;
  const auto pair_of = [&](uint32_t element) {
    const bool second_half = kWidth > 1 && element >= kWidth / 2;
    return unit * call.tiling.pair_step + element + (second_half ? call.tiling.pair_jump : 0);
  };

  const core::Place place =
      core::locate(problem, kFused ? &call.stages : nullptr, number, [&](const core::Fault& fault) {
        if (leads) call.faults->record(fault);
      });
  if (place.fate == core::Fate::rotate && unit < call.tiling.turning_units) {
    ROPEKIT_NO_UNROLL
    for (uint32_t element = where.thread.y; element < kWidth; element += where.block_size.y) {
      // The last unit of interleaved data may lack its second packet, and turns zeros there.
      const uint32_t pair = core::least(pair_of(element), problem.window.pairs - 1);
      core::Coefficients<Real> found;
      if (problem.source == core::Source::frequencies) {
        const uint64_t rate = read_by_lane(&call.frequencies.rates[pair]);
        const uint32_t axis = core::rarely(problem.positions.axis_stride != 0)
                                  ? read_by_lane(&call.frequencies.axis_of_pair[pair])
                                  : 0;
        const core::Turn<Real> turn = core::turn_at_rate<Real>(problem, place, axis, rate);
        found = core::coefficients(turn, turn, problem.window.adjoint);
      } else {
        found = table_coefficients<Real>(problem, place, pair);
      }
      coefficients_of<Real, kWidth>(where)[element * where.block_size.x] = {found};
    }
  }
  if (leads) verdict_of(call, where) = {place.fate, static_cast<int32_t>(place.slot)};
}

ROPEKIT_INLINE void check_boundaries_once(const Parameters& call, const Where& where) {
  if (core::rarely(call.problem.positions.boundaries.data != nullptr) &&
      (where.thread.y | where.block.y | where.block.z) == 0) {
    check_boundaries(call, where);
  }
}

// Stage two. `values` holds a unit's two packets in memory order, before and after.
template <class T, int kWidth, class Real>
ROPEKIT_INLINE void turn_unit(const core::Window& window, const Where& where,
                              Real (&values)[2 * kWidth]) {
  Real p[kWidth];
  Real q[kWidth];
  ROPEKIT_UNROLL
  for (int e = 0; e < kWidth; ++e) {
    p[e] = window.reads_adjacent ? values[2 * e] : values[e];
    q[e] = window.reads_adjacent ? values[2 * e + 1] : values[kWidth + e];
  }
  const SharedCoefficients<Real>* shared = coefficients_of<Real, kWidth>(where);
  const auto rotate_all = [&](const auto& settle) {
    ROPEKIT_UNROLL
    for (int e = 0; e < kWidth; ++e) {
      const SharedCoefficients<Real> by = shared[e * where.block_size.x];
      core::rotate<Real>(p[e], q[e], by, settle);
    }
  };
  if (sizeof(T) == 2 && core::rarely(window.eager)) {
    rotate_all([](Real product) { return core::widen(core::narrow<T>(product)); });
  } else {
    rotate_all([](Real product) { return product; });
  }
  ROPEKIT_UNROLL
  for (int i = 0; i < 2 * kWidth; ++i) {
    const Real zipped = i % 2 == 0 ? p[i / 2] : q[i / 2];
    values[i] = window.writes_adjacent ? zipped : i < kWidth ? p[i % kWidth] : q[i % kWidth];
  }
}

}  // namespace ropekit::cuda
