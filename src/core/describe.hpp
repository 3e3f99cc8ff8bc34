// Validation: each function turns a description from the C ABI into a Job, or refuses it. None of
// them reads a tensor's memory.
#pragma once

#include "core/problem.hpp"

namespace ropekit::core {

// Where a call's angles come from: the caller's tables, or a rope's geometry and spectrum.
struct Angles {
  const ropekit_tables* tables = nullptr;
  const Geometry* geometry = nullptr;
  const Spectrum* spectrum = nullptr;
  int64_t max_length = 0;  // the longest sequence that the spectrum is right for; 0 for any
};

void describe_rotation(const Angles& angles, const ropekit_call& call, Job& job);
void describe_shift(const Angles& angles, const ropekit_shift& shift, Job& job);
TableOutput describe_table_output(const Angles& angles, const ropekit_tensor& positions,
                                  const ropekit_tensor& cos, const ropekit_tensor& sin, Job& job);
NormBackward describe_norm_backward(const Angles& angles, const ropekit_call& call,
                                    const ropekit_gradients& gradients, Job& job);
size_t shift_workspace_bytes(const ropekit_shift& shift);
size_t norm_backward_workspace_bytes(const ropekit_call& call);

}  // namespace ropekit::core
