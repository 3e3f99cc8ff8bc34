// The entry points of kernels.cpp, which is built once for each instruction set.
#pragma once

#include "core/norm_backward.hpp"
#include "cpu/plan.hpp"

namespace ropekit::cpu {

// Each works on the tokens [begin, end), whose positions and slots have been checked.
struct Kernels {
  // `scratch` holds the plan's arrays, and is null if they fit on the stack.
  void (*rotate)(const core::Job& job, const Plan& plan, void* scratch, uint32_t begin,
                 uint32_t end);
  // Adds the parameters' gradients to one row of the workspace.
  void (*norm_backward)(const core::Job& job, const core::NormBackward& backward, void* row,
                        uint32_t begin, uint32_t end);
};

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

}  // namespace ropekit::cpu
