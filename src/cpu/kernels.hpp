// The entry points of kernels.cpp, which is built once for each instruction set.
#pragma once

#include "core/norm_backward.hpp"

namespace ropekit::cpu {

// Each works on the tokens [begin, end), whose positions and slots have been checked.
struct Kernels {
  void (*rotate)(const core::Job& job, uint32_t begin, uint32_t end);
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
