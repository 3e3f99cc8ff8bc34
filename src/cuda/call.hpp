// What a kernel is given, and what it may assume about it.
//
// A test for a rare option costs registers, and delays the loads behind it. So each kernel is
// compiled for AnyCall, and again for the UsualCalls of real models. The source is the same. A
// UsualCall reads a copy of the parameters in which the rare options are pinned to constants, and
// the compiler drops their code. The host uses the same pins to decide whether a call is usual, so
// the two cannot disagree.
#pragma once

#include "cuda/fault_record.hpp"
#include "cuda/plan.hpp"

namespace ropekit::cuda {

// It travels by value, so a captured graph needs nothing to stay alive.
struct Parameters {
  Tiling tiling;
  core::Problem problem;
  FaultRecord* faults;
  core::Stages stages;
  core::Frequencies frequencies;
};

template <bool kHasStages>
struct AnyCall {
  static constexpr bool kUsual = false;
  static constexpr bool kFused = kHasStages;
  static constexpr bool kTableFree = false;
};

template <bool kHasStages, bool kAdjacent, core::Source kAngles>
struct UsualCall {
  static constexpr bool kUsual = true;
  static constexpr bool kFused = kHasStages;
  static constexpr bool kInterleaved = kAdjacent;
  static constexpr core::Source kSource = kAngles;
  static constexpr bool kTableFree = kSource == core::Source::frequencies;
};

// Each function names the assumptions about one struct, as pin(field, value).
template <class T, class Kind, class Pin>
struct Assumptions {
  Pin pin;

  // A 32-bit stride needs one multiplication, and not three.
  ROPEKIT_INLINE void narrow(int64_t& stride) const {
    pin(stride, core::opaque(static_cast<uint32_t>(stride)));
  }
  ROPEKIT_INLINE void one_of(int32_t& dtype, int32_t other) const {
    pin(dtype, dtype == other ? other : core::kDtypeOf<T>);
  }

  ROPEKIT_INLINE void operator()(core::TokenStrides& strides) const {
    narrow(strides.outer);
    narrow(strides.inner);
  }
  ROPEKIT_INLINE void operator()(core::Heads& heads) const {
    (*this)(heads.token);
    narrow(heads.head);
  }
  ROPEKIT_INLINE void operator()(core::Operand& operand) const {
    (*this)(operand.in);
    (*this)(operand.out);
  }
  ROPEKIT_INLINE void operator()(core::Table& table) const {
    narrow(table.sequence);
    narrow(table.row);
    pin(table.column, 1);
  }
  ROPEKIT_INLINE void operator()(core::Norm& norm) const {
    narrow(norm.head);
    one_of(norm.dtype, ROPEKIT_FLOAT32);
  }
  ROPEKIT_INLINE void operator()(core::Cache& cache) const {
    (*this)(cache.rows);
    one_of(cache.dtype, ROPEKIT_FLOAT8_E4M3);
  }
  ROPEKIT_INLINE void operator()(core::Stages& stages) const {
    (*this)(stages.slots.strides);
    pin(stages.data_is_paged, false);
  }
  ROPEKIT_INLINE void operator()(Tiling& tiling) const {
    pin(tiling.regular, true);
    pin(tiling.unit_steps, 1);
    pin(tiling.row_steps, 1);
    pin(tiling.coarse_turns, sizeof(T) == 2);
  }
  ROPEKIT_INLINE void operator()(core::Problem& problem) const {
    pin(problem.source, Kind::kSource);
    pin(problem.window.reads_adjacent, Kind::kInterleaved);
    pin(problem.window.writes_adjacent, Kind::kInterleaved);
    pin(problem.window.has_blocks, false);
    if (Kind::kTableFree || Kind::kFused) pin(problem.window.eager, false);

    core::Positions& positions = problem.positions;
    pin(positions.fractional, false);
    pin(positions.on_grid, false);
    pin(positions.ignores_index, false);
    (*this)(positions.given.strides);
    narrow(positions.axis_stride);
    narrow(positions.boundaries.strides.outer);
    if (Kind::kTableFree) return;

    pin(problem.tables.one_per_block, false);
    one_of(problem.tables.dtype, ROPEKIT_FLOAT32);
    (*this)(problem.tables.of_axis[0].cos);
    (*this)(problem.tables.of_axis[0].sin);
  }
};

inline bool has_narrow_strides(const core::Heads& heads) {
  return static_cast<uint64_t>(heads.token.outer | heads.token.inner | heads.head) <= UINT32_MAX;
}

// Whether the assumptions of a UsualCall hold.
template <class T, class Kind>
bool suits(const Parameters& call) {
  bool holds = true;
  const auto compare = [&]<class Field>(const Field& field, auto value) {
    holds &= field == static_cast<Field>(value);
  };
  const auto check = [&](auto copy) { Assumptions<T, Kind, decltype(compare)>{compare}(copy); };
  check(call.tiling);
  check(call.problem);
  if (Kind::kFused) check(call.stages);
  for (uint32_t index = 0; index < core::kOperandCount; ++index) {
    check(call.problem.operands[index]);
    if (call.stages.norms[index].weight != nullptr) check(call.stages.norms[index]);
    if (call.stages.caches[index].rows.data != nullptr) check(call.stages.caches[index]);
  }
  return holds;
}

// A kernel's view of its parameters. The copies cost nothing: only the fields in use are ever read.
template <class T, class Kind, class Raw = Parameters>
class CallView {
  struct Assign {
    template <class Field, class Value>
    ROPEKIT_INLINE void operator()(Field& field, Value value) const {
      field = static_cast<Field>(value);
    }
  };
  template <class Part>
  using Seen = std::conditional_t<Kind::kUsual, const Part, const Part&>;

 public:
  using Real = core::RealFor<T>;
  static constexpr bool kUsual = Kind::kUsual;
  static constexpr bool kFused = Kind::kFused;
  static constexpr bool kTableFree = Kind::kTableFree;

  template <class Part>
  ROPEKIT_INLINE static Seen<Part> see(const Part& part) {
    if constexpr (Kind::kUsual) {
      Part copy = part;
      Assumptions<T, Kind, Assign>{}(copy);
      return copy;
    } else {
      return part;
    }
  }

  ROPEKIT_INLINE explicit CallView(const Raw& parameters)
      : raw(parameters),
        tiling(see(raw.tiling)),
        problem(see(raw.problem)),
        stages(see(raw.stages)) {}

  // An array that threads index differently is read from `raw`, or its copy would leave the
  // registers.
  [[nodiscard]] ROPEKIT_INLINE Seen<core::Operand> operand(uint32_t index) const {
    return see(raw.problem.operands[index]);
  }
  [[nodiscard]] ROPEKIT_INLINE Seen<core::Norm> norm(uint32_t index) const {
    return see(raw.stages.norms[index]);
  }
  [[nodiscard]] ROPEKIT_INLINE Seen<core::Cache> cache(uint32_t index) const {
    return see(raw.stages.caches[index]);
  }

  const Raw& raw;
  Seen<Tiling> tiling;
  Seen<core::Problem> problem;
  Seen<core::Stages> stages;
};

}  // namespace ropekit::cuda
