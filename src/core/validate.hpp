// Validation: each function turns a call of the C ABI into a Job, or refuses it. None of them reads
// a tensor's memory.
#pragma once

#include "core/angles.hpp"
#include "core/norm_backward.hpp"
#include "core/projection.hpp"

namespace ropekit::core {

// Where a call's angles come from: the caller's tables, or a rope's geometry and frequencies.
struct AngleSource {
  const ropekit_tables* tables = nullptr;
  const Geometry* geometry = nullptr;
  const Frequencies* frequencies = nullptr;
  int64_t max_length = 0;  // the longest sequence that the frequencies are right for; 0 for any
};

void validate_rotation(const AngleSource& source, const ropekit_call& call, Job& job);
void validate_shift(const AngleSource& source, const ropekit_shift& shift, Job& job);
TableOutput validate_table_output(const AngleSource& source, const ropekit_tensor& positions,
                                  const ropekit_tensor& cos, const ropekit_tensor& sin, Job& job);
NormBackward validate_norm_backward(const AngleSource& source, const ropekit_call& call,
                                    const ropekit_gradients& gradients, Job& job);
Projection validate_projection(const AngleSource& source, const ropekit_projection& projection,
                               const ropekit_call& call, Job& job);
size_t shift_workspace_bytes(const ropekit_shift& shift);
size_t norm_backward_workspace_bytes(const ropekit_call& call);

}  // namespace ropekit::core
