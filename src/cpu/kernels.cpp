// Compiled once for each instruction set, with ROPEKIT_ISA naming its namespace.
#include "cpu/kernels.hpp"

#include "cpu/vector/backward.hpp"
#include "cpu/vector/forward.hpp"

namespace ropekit::cpu::ROPEKIT_ISA {
namespace {

void rotate(const core::Job& job, const Plan& plan, void* scratch, uint32_t begin, uint32_t end) {
  // An FP8 cache is shifted by float32's staged loop.
  core::with_type<device::BFloat16, device::Float16, double, float>(
      job.problem.dtype, [&]<class T>(T) {
        using Real = device::Real<T>;
        alignas(kLineBytes)
            Real on_stack[Plan::kScratchArrays * Plan::array_size(Plan::kStackChannels)];
        Forward<T>(job, plan, scratch != nullptr ? static_cast<Real*>(scratch) : on_stack)
            .run(begin, end);
      });
}

void norm_backward(const core::Job& job, const core::NormBackward& backward, void* row,
                   uint32_t begin, uint32_t end) {
  core::with_data_type(job.problem.dtype, [&]<class T>(T) {
    using Real = device::Real<T>;
    Backward<Real>(job, backward, static_cast<Real*>(row)).run(begin, end);
  });
}

}  // namespace

const Kernels kernels{rotate, norm_backward};

}  // namespace ropekit::cpu::ROPEKIT_ISA
