// A sum of any number of vectors, whose rounding error does not grow with that number.
#pragma once

#include "cpu/vector/simd.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {

// Short runs are added in the vectors' own type, and the runs' sums in float64.
template <class Real>
class LongSum {
 public:
  ROPEKIT_INLINE void add(Vector<Real> terms) {
    if (core::unlikely(count_++ == kRun)) {
      earlier_runs_ += sum_of_lanes<Real>(run_);
      run_ = Vector<Real>{};
      count_ = 1;
    }
    run_ += terms;
  }

  [[nodiscard]] ROPEKIT_INLINE Real total() const {
    return static_cast<Real>(earlier_runs_ + sum_of_lanes<Real>(run_));
  }

 private:
  static constexpr uint32_t kRun = 16;

  Vector<Real> run_{};
  double earlier_runs_ = 0;
  uint32_t count_ = 0;
};

}  // namespace ropekit::cpu::ROPEKIT_ISA
